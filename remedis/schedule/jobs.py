"""The files that make a scheduler run a play."""

import json
import re
import shlex
from dataclasses import dataclass
from typing import Literal
from zlib import crc32

from remedis.core.assets import render
from remedis.core.cron import on_calendar, portable
from remedis.core.errors import UsageError

Format = Literal["systemd", "cron", "kubernetes"]
ENVIRONMENT_FILE = "/etc/remedis/env"
OWN_ENVIRONMENT_FILE = ".config/remedis/env"  # in the home folder, for a job that may not read the other
VAULT_PASSWORD_IN_POD = "/vault/password"
_LONGEST_CRON_COMMAND = 998
_GRACE = 300  # seconds past --max-runtime, before the scheduler kills the job


@dataclass(frozen=True)
class ScheduledJob:
    """A command, and when and as whom to run it."""

    name: str
    title: str
    schedule: str
    command: list[str]
    folder: str
    user: str
    seconds: int
    image: str
    system_wide: bool
    other_files: tuple[str, ...] = ()  # the paths in a pod of the files that flags name

    def files(self, format: Format) -> dict[str, str]:
        """Return the text of each file that the scheduler needs, by its name.

        Raise UsageError if the command, folder or title has a control character.
        """
        if not all(text.isprintable() for text in (*self.command, self.folder, self.title)):
            raise UsageError(f"the job {self.name} would hold a line break or another control character")
        if format == "kubernetes":
            return {f"{self.name}.yaml": self._cronjob()}
        if format == "cron":
            return {self.name: self._cron_entry()}
        return self._units()

    def _cronjob(self) -> str:
        """Return the YAML of a Kubernetes CronJob."""
        program, *arguments = (word.replace("$", "$$") for word in self.command)  # Kubernetes expands $(NAME)
        return self._render(
            "cronjob.yaml.j2",
            schedule=portable(self.schedule, for_kubernetes=True),
            program=json.dumps(program),
            arguments=json.dumps(arguments),
            has_vault=any(VAULT_PASSWORD_IN_POD in word for word in arguments),
        )

    def _cron_entry(self) -> str:
        """Return the text of a file for cron.d. Raise UsageError if the command is too long for cron."""
        schedule = portable(self.schedule, for_kubernetes=False)
        command = " ".join(map(_cron_word, self.command))
        entry = self._render("cron.j2", schedule=schedule, command=command, folder=_cron_word(self.folder))
        if len(entry.splitlines()[-1].removeprefix(schedule).encode()) > _LONGEST_CRON_COMMAND:
            raise UsageError(
                f"cron takes a command of at most {_LONGEST_CRON_COMMAND} bytes, and that of {self.name} is "
                "longer; move its --var values into the playbook"
            )
        return entry

    def _units(self) -> dict[str, str]:
        """Return the text of the systemd service and of its timer, by file name."""
        title = self.title.replace("%", "%%").rstrip("\\")
        folder = self.folder.replace("%", "%%")
        command = " ".join(map(_unit_word, self.command))
        return {
            f"{self.name}.service": self._render("systemd.service.j2", title=title, folder=folder, command=command),
            f"{self.name}.timer": self._render("systemd.timer.j2", title=title, calendars=on_calendar(self.schedule)),
        }

    def _render(self, template: str, **values: object) -> str:
        """Render a bundled template with `values`, this job, its time limit and the paths of its environment files."""
        return render(
            template,
            job=self,
            limit=self.seconds + _GRACE,
            environment_file=ENVIRONMENT_FILE,
            own_environment_file=OWN_ENVIRONMENT_FILE,
            **values,
        )


def job_name(play: str) -> str:
    """Return the job's name for the play of this name, such as remedis-nightly-trim.

    It is valid for a systemd unit, a file in cron.d, and a CronJob, which allows 52 characters.
    """
    slug = re.sub(r"[^a-z0-9]+", "-", play.lower())[:44].strip("-")
    return f"remedis-{slug or format(crc32(play.encode()), '08x')}"


def _cron_word(word: str) -> str:
    """Return a word of a command, quoted for cron and its shell.

    A % is escaped, since cron turns a bare one into a line break.
    The quoting ends after each backslash, since some crons turn two backslashes in a row into one.
    """
    pieces = filter(None, re.split(r"(%)|(?<=\\)", word))
    return "".join("\\%" if piece == "%" else shlex.quote(piece) for piece in pieces) or "''"


def _unit_word(word: str) -> str:
    """Return a word quoted and escaped for a systemd unit's command line."""
    escaped = word.replace("%", "%%").replace("$", "$$")
    return escaped if re.fullmatch(r"[\w@%+=:,./-]+", word) else json.dumps(escaped, ensure_ascii=False)
