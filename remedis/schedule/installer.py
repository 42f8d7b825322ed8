"""Puts a job's files on a machine, and starts its timer."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from remedis.core.errors import Failure
from remedis.core.results import Change, Diff, Finding, Result
from remedis.schedule.jobs import ENVIRONMENT_FILE, OWN_ENVIRONMENT_FILE, Format, ScheduledJob
from remedis.server.machine import Machine

_ENABLE = """
[ -d /run/systemd/system ] || { echo absent; exit; }
[ "$3" = same ] && systemctl $1 is-enabled -q "$2" && systemctl $1 is-active -q "$2" && { echo already; exit; }
systemctl $1 daemon-reload && systemctl $1 enable -q "$2" && systemctl $1 restart "$2" && systemctl $1 is-active -q "$2"
"""


@dataclass(frozen=True)
class Installer:
    """Writes a job's files, where they differ, and starts its timer."""

    machine: Machine
    format: Format
    out: Path | None  # in place of the scheduler's own folder
    check: bool

    def require(self, paths: Iterable[str]) -> None:
        """Raise Failure unless each of these paths exists on the machine, or is a program on its PATH."""
        if missing := self.machine.missing(paths):
            raise Failure(f"{self.machine.name} lacks {missing[0]}; copy it there, or see --program")

    def write(self, job: ScheduledJob, files: dict[str, str], result: Result) -> None:
        """Write the job's files that differ on the machine, and add their diffs to the result. A check writes none.

        `files` has each file's text by its name. Raise Failure if one does not read back as it was written.
        """
        folder = self.out or self._usual_folder(job)
        for name, text in files.items():
            path = str(PurePosixPath(folder) / name)
            old = "" if self.machine.missing([path]) else self.machine.read(path).decode(errors="replace")
            if old == text:
                continue
            if not self.check:
                self.machine.run('mkdir -p -- "$1"', folder)
                self.machine.replace(path, text.encode())
                if self.machine.read(path) != text.encode():
                    raise Failure(f"{path} does not read back as it was written")
            lines = difflib.unified_diff(old.splitlines(), text.splitlines(), path, path, n=0, lineterm="")
            result.diffs.append(Diff(path, list(lines)))
            result.changes.append(Change(path, "an older job" if old else None, "written"))

    def start(self, job: ScheduledJob, result: Result) -> None:
        """Enable and start the job's systemd timer, and add that change to `result`. Do nothing for cron or in a check.

        Add a warning if systemd is not running or the files went to --out, so that the timer is not started.
        A user's timer also gets a warning that it runs only while that user is logged in.
        """
        if self.format != "systemd" or self.check:
            return
        timer = f"{job.name}.timer"
        scope = "--system" if job.system_wide else "--user"
        files = "new" if result.changes else "same"
        state = b"absent" if self.out else self.machine.run(_ENABLE, scope, timer, files).strip()
        if state == b"absent":
            cause = "its files are not in systemd's folder" if self.out else "systemd is not running there"
            result.findings.append(Finding("not-started", "warning", timer, f"is not started, since {cause}"))
        elif state != b"already":
            result.changes.append(Change(timer, None, "enabled and started"))
        if not job.system_wide:
            message = (
                "runs only while you are logged in, unless you run `loginctl enable-linger`. "
                f"Put its passwords in ~/{OWN_ENVIRONMENT_FILE}, unless you may read {ENVIRONMENT_FILE}"
            )
            result.findings.append(Finding("user-timer", "warning", timer, message))

    def _usual_folder(self, job: ScheduledJob) -> Path:
        """Return where the job's file belongs: cron's folder, or systemd's for the system or for the user."""
        if self.format == "cron":
            return Path("/etc/cron.d")
        return Path("/etc/systemd/system") if job.system_wide else Path("~/.config/systemd/user").expanduser()
