"""The command that restarts a server: whose process it is, which release it starts, and what it and the server say."""

import re
import shlex
from contextlib import suppress
from pathlib import PurePosixPath

from remedis.core.errors import Failure, FileAccessError, UsageError
from remedis.core.text import HIDDEN, is_secret
from remedis.framework.context import ApplyContext, PlanContext
from remedis.inventory.host import Host
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import Release
from remedis.server.machine import ReadOnlyMachine

_TIMEOUT = 900.0  # seconds; a server may first have to save a large dump
_QUOTED_LINES = 5
# The command comes on standard input, since it may hold a password. Its output goes to a file, since a server that it
# leaves running would keep a pipe open.
_RUN = """
trap '' HUP; command=$(cat); said=$(mktemp) || exit 1
(eval "$command") </dev/null >"$said" 2>&1; echo $?
tail -n 20 "$said"; rm -f "$said"
"""


def restart_script(host: Host) -> str | None:
    """Return the shell command that restarts a host: redis_restart_command, or systemctl for redis_service."""
    if command := host.text("redis_restart_command"):
        return command
    return f"systemctl restart -- {shlex.quote(unit)}" if (unit := unit_of(host)) else None


def unit_of(host: Host) -> str | None:
    """Return the systemd unit that restarts a host, unless it has redis_restart_command."""
    return None if host.text("redis_restart_command") else host.text("redis_service")


def require_own_command(context: PlanContext, host: Host, server: ReadOnlyServer | None) -> None:
    """Raise Failure if the host's restart command would restart another server. `server` is None if it is stopped.

    Its systemd unit may run another process, or another host on its machine may have the same command.
    The mistake is easy to make, since a group's variable reaches its Sentinels too.
    """
    unit = unit_of(host)
    if unit and not server and (main := context.machine_of(host).unit_properties(unit).get("MainPID", "0")) != "0":
        raise Failure(f"{host.name} does not answer, but its redis_service, {unit}, runs process {main}")
    if unit and server:
        machine = context.machine_of(host)
        own = server.about.get("process_id", "")
        try:
            main = machine.unit_properties(unit).get("MainPID", "0")
        except FileAccessError as error:
            raise Failure(f"cannot tell whether the unit {unit} runs {host.name}: {error}") from None
        if main != own and not (main != "0" and machine.runs(server.about) and main == machine.parent_of(own)):
            whose = "is not running" if main == "0" else f"runs process {main}"
            raise Failure(
                f"{host.name} is process {own}, but its redis_service, {unit}, {whose}. Name this host's own unit, or "
                "for a container give a redis_restart_command"
            )
        return
    for other in context.fleet.usable:
        if _runs_the_same(host, other) and other.endpoint.identity != host.endpoint.identity:
            raise Failure(
                f"{host.name} and {other.name} have the same redis_restart_command on one machine, so it would "
                "restart the wrong server, or both. Give each its own"
            )


def _runs_the_same(host: Host, other: Host) -> bool:
    """Return whether two hosts are restarted by the same command on one machine."""
    with suppress(UsageError):
        return share_a_machine(host, other) and restart_script(host) == restart_script(other)
    return False


def share_a_machine(host: Host, other: Host) -> bool:
    """Return whether remedis reaches the files of two hosts on one machine."""
    if not (host.file_access and other.file_access):
        return False
    ours = host.file_access.ssh
    theirs = other.file_access.ssh
    return (ours and (ours.host, ours.port)) == (theirs and (theirs.host, theirs.port))


def installed_release(context: PlanContext, host: Host, server: ReadOnlyServer) -> Release | None:
    """Return the release of the program that a restart would start, or None if that cannot be seen.

    It asks the program for its version: the one in the systemd unit's ExecStart, or else the server's executable.
    """
    machine = context.machine_of(host)
    program = server.about.get("executable")
    with suppress(FileAccessError):
        if not (program and machine.runs(server.about)):
            return None
        if unit := unit_of(host):
            started = re.search(
                r"path=(\S*(?:redis|valkey)-server)\s", machine.unit_properties(unit).get("ExecStart", "")
            )
            program = started[1] if started else program
        if found := re.match(r"(\w+)(?: server)? v=([\d.]+)", machine.version_of(program)):
            return Release("redis" if found[1] == "Redis" else "valkey", tuple(map(int, found[2].split("."))))
    return None


def run_command(context: ApplyContext, host: Host) -> str | None:
    """Run the host's restart command. Return None if it exits with 0, and else a message with its last output."""
    script = (restart_script(host) or "").encode()
    code, _, said = context.machine_of(host).run(_RUN, stdin=script, timeout=_TIMEOUT).partition(b"\n")
    if code == b"0":
        return None
    output = last_lines(said.decode(errors="replace"))
    is_about_rights = re.search(r"(?i)denied|authentication required|not permitted", output)
    cure = ". Set ansible_become" if is_about_rights and host.file_access and not host.file_access.become else ""
    return f"the restart command of {host.name} failed with exit code {code.decode()}: {output or 'no output'}{cure}"


class ServerLog:
    """The place where a server logs, noted while it still runs."""

    def __init__(self, context: PlanContext, host: Host, server: ReadOnlyServer) -> None:
        """Ask the server for its log file, or else see where its output goes. That needs access to its machine."""
        self._machine: ReadOnlyMachine = context.machine_of(host)
        self._unit = unit_of(host)
        self._path: str | None = None
        with suppress(FileAccessError):
            if self._machine.runs(server.about):
                named = server.setting("logfile")
                output = f"/proc/{server.about['process_id']}/fd/1"
                folder = PurePosixPath(server.setting("dir") or "/")
                self._path = str(folder / named) if named else self._machine.link_target(output)

    def quote(self) -> str:
        """Return a sentence with the log's last lines, to append to a message, or '' if they cannot be read."""
        with suppress(Failure):
            text = self._machine.tail(self._path) if self._path and self._path.startswith("/") else ""
            if lines := last_lines(text or (self._machine.journal_of(self._unit) if self._unit else "")):
                return f". Its log ends: {lines}"
        return ""


def last_lines(text: str) -> str:
    """Return the last few lines of a log as one line, without timestamps.

    A server quotes the line of its config file that it cannot read, so a secret in such a quote is hidden.
    """
    lines = [re.sub(r"^\d+:[A-Z] \d.*?\d\d:\d\d:\d\d\.\d+ . ", "", line).strip() for line in text.splitlines()]
    return " | ".join([_without_secret(line)[:300] for line in lines if line][-_QUOTED_LINES:])


def _without_secret(line: str) -> str:
    """Return a line of a server's log, with stars for a quoted config line that may hold a secret."""
    quoted = re.match(r">>> '(\S+) ", line)
    is_hidden = quoted and (is_secret(quoted[1]) or quoted[1] in ("user", "sentinel", "loadmodule", "rename-command"))
    return f">>> '{quoted[1]} {HIDDEN}'" if quoted and is_hidden else line
