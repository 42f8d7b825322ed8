"""Whether config lines would load: the server's own program reads them, and the paths that they name must exist."""

import os
from collections.abc import Iterator
from pathlib import PurePosixPath

from remedis.core.text import is_secret
from remedis.server.conf import Configuration, Directive, lines_of
from remedis.server.connection import ReadOnlyServer
from remedis.server.machine import ReadOnlyMachine
from remedis.toolkit.config.files import ConfigFiles

WITH_SIDE_EFFECTS = ("logfile", "dir", "include")  # reading their line opens or enters a path
_NO_SETTINGS = (*WITH_SIDE_EFFECTS, "rename-command", "user", "loadmodule", "replicaof")
_MUST_EXIST = ("dir", "loadmodule", "aclfile", "tls-cert-file", "tls-key-file", "tls-ca-cert-file")
_MADE_BY_THE_SERVER = ("logfile", "unixsocket")  # so only their folders must exist
_ONLY_THE_LAST_COUNTS = ("unixsocket", "aclfile", "tls-cert-file", "tls-key-file", "tls-ca-cert-file")
_UNKNOWN_NAME = "Bad directive"
_LONGEST_SOCKET = 107  # bytes of a path, on Linux


def missing_path(machine: ReadOnlyMachine, name: str, value: str) -> str | None:
    """Return "PATH does not exist" if the setting `name` needs a file or a folder that the machine lacks, or None.

    A server would not start then. Only an absolute path in `value` is checked.
    """
    if name not in (*_MUST_EXIST, *_MADE_BY_THE_SERVER) or not value.startswith("/"):
        return None
    needed = value if name in _MUST_EXIST else str(PurePosixPath(value).parent)
    return f"{needed} does not exist" if machine.lacks(needed) else None


def refused_lines(files: ConfigFiles, server: ReadOnlyServer) -> Iterator[str]:
    """Yield a sentence for each config line that would stop the server's start, with its place and the reason.

    Its program may refuse the line, a path may be missing or too long, or a user may be defined beside an aclfile.
    """
    if not files.main:
        return
    configuration = files.as_first_read
    acl_file = files.acl_file(configuration)
    lines = [line for line in configuration.directives if line.path != acl_file]
    yield from _objections(files, server, lines)
    if files.at_start("aclfile") and (user := next((line for line in lines if line.name == "user"), None)):
        yield f"{user.place} defines a user beside an aclfile"
    socket = files.at_start("unixsocket") or ""
    if len(os.fsencode(socket)) > _LONGEST_SOCKET and socket != server.setting("unixsocket"):
        yield f"the path of a unixsocket has at most {_LONGEST_SOCKET} bytes"
    for line in lines:
        is_unused = line.name in _ONLY_THE_LAST_COUNTS and [files.at_start(line.name)] != line.arguments
        is_unused |= line.name.startswith("tls-") and files.at_start("tls-port") in (None, "0")
        if line.arguments and not is_unused and (why := missing_path(files.machine, line.name, line.arguments[0])):
            yield f"{line.place} sets {line.name}, and {why}"


def _objections(files: ConfigFiles, server: ReadOnlyServer, lines: list[Directive]) -> Iterator[str]:
    """Have the server's executable parse these config lines, and yield a sentence with the place of one it refuses.

    From release 8 on, also yield one for each unknown setting. A reason that may quote a password is left out.
    """
    program = server.about.get("executable", "")
    written = _as_written(files.as_first_read, [line for line in lines if line.name not in WITH_SIDE_EFFECTS])
    if objection := files.machine.objection_to(program, [text for text, _ in written]):
        line = dict(written).get(objection.line)
        may_hold_a_password = not line or line.name == "user" or is_secret(line.name)
        yield f"{line.place if line else 'a line'} is refused" + (
            "" if may_hold_a_password else f": {objection.reason}"
        )
    has_modules = files.as_first_read.all("loadmodule") or files.command_line.all("loadmodule")
    if has_modules or server.release.version < (8,) or not (known := server.config("*")):
        return
    # Newer programs keep an unknown setting for a module to claim, and stop only later. Its name alone they refuse.
    for text, line in written:
        name = text.split()[0].lower()
        if name in known or line.name in _NO_SETTINGS or server.config(name):
            continue
        if (said := files.machine.objection_to(program, [name])) and _UNKNOWN_NAME in said.reason:
            yield f"{line.place} names a setting that the server does not have"


def _as_written(configuration: Configuration, lines: list[Directive]) -> list[tuple[str, Directive]]:
    """Pair each directive with its text, since an older program does not know every canonical name."""
    texts = {path: lines_of(text) for path, text in configuration.texts.items()}
    return [(texts[line.path][line.index].strip(" \t\r\n"), line) for line in lines]
