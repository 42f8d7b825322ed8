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

    def files(self, format: Format) -> dict[str, str]:
        """By file name."""
        if not all(text.isprintable() for text in (*self.command, self.folder, self.title)):
            raise UsageError(f"the job {self.name} would hold a line break or another control character")
        values = {"job": self, "limit": self.seconds + _GRACE, "environment_file": ENVIRONMENT_FILE}
        if format == "kubernetes":
            # Kubernetes expands $(NAME) in arguments.
            arguments = json.dumps([word.replace("$", "$$") for word in self.command[1:]])
            schedule = portable(self.schedule, for_kubernetes=True)
            values["has_vault"] = VAULT_PASSWORD_IN_POD in arguments
            return {f"{self.name}.yaml": render("cronjob.yaml.j2", **values, schedule=schedule, arguments=arguments)}
        if format == "cron":
            command, folder = " ".join(map(_cron_word, self.command)), _cron_word(self.folder)
            schedule = portable(self.schedule, for_kubernetes=False)
            entry = render("cron.j2", **values, schedule=schedule, command=command, folder=folder)
            if len(entry.splitlines()[-1].removeprefix(schedule).encode()) > _LONGEST_CRON_COMMAND:
                raise UsageError(
                    f"cron takes a command of at most {_LONGEST_CRON_COMMAND} bytes, and that of {self.name} is "
                    "longer; move its --var values into the playbook"
                )
            return {self.name: entry}
        text = {"title": self.title.replace("%", "%%").rstrip("\\"), "folder": self.folder.replace("%", "%%")}
        return {
            f"{self.name}.service": render(
                "systemd.service.j2", **values, **text, command=" ".join(map(_unit_word, self.command))
            ),
            f"{self.name}.timer": render("systemd.timer.j2", **text, calendars=on_calendar(self.schedule)),
        }


def job_name(play: str) -> str:
    """Valid for a unit, for a file in cron.d, and for a CronJob, which allows 52 characters."""
    slug = re.sub(r"[^a-z0-9]+", "-", play.lower())[:44].strip("-")
    return f"remedis-{slug or format(crc32(play.encode()), '08x')}"


def _cron_word(word: str) -> str:
    """cron turns a bare % into a line break. Some crons also halve two backslashes, so a quote follows each one."""
    pieces = filter(None, re.split(r"(%)|(?<=\\)", word))
    return "".join("\\%" if piece == "%" else shlex.quote(piece) for piece in pieces) or "''"


def _unit_word(word: str) -> str:
    escaped = word.replace("%", "%%").replace("$", "$$")
    return escaped if re.fullmatch(r"[\w@%+=:,./-]+", word) else json.dumps(escaped, ensure_ascii=False)
