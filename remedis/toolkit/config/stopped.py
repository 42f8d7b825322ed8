"""A server that does not answer, as its files show it: why its last start failed, and where its AOF is damaged."""

import re
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

from remedis.core.errors import Failure, FileAccessError
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.server.conf import Configuration, split_words
from remedis.server.machine import MAX_FILE_SIZE
from remedis.toolkit.config.restart_command import last_lines, unit_of

DAMAGED_AOF = "it found its AOF damaged"
# What a server logs as it gives up, and what that means. Nothing else is quoted, since a line may hold a secret.
_FATAL = {
    r"(Bad file format|Unexpected end of file) reading the append only file": DAMAGED_AOF,
    r"Unknown command .* reading the append only file": "its AOF has a command that it lacks. Start the release, "
    "with the modules and the rename-command lines, that wrote the file",
    r"Can't handle RDB format version": "a newer release has written its dump. Start that release",
    r"Wrong RDB checksum|Short read or OOM loading DB|Internal error in RDB reading|Wrong signature": "its dump is "
    "damaged, which no tool mends. Put a backup in its place; for a replica, move the file away",
    r"[Cc]orrupted cluster config file": "its cluster-config-file is damaged. Put a backup in its place, or move the "
    "file away and join the node anew with `remedis add-node`",
    r"configured to handle more than": "its data has more databases than its config file allows. Raise `databases`",
    r"Address already in use": "another process has its port. End that one",
    r"Permission denied|Read-only file system": "it may not use one of its files. See to their owner and mode",
}
_BEGINNING = re.compile(r"oO0OoO0OoO0Oo \w+ is starting|\*\*\* FATAL CONFIG FILE ERROR")
_ANALYSIS = re.compile(rb"AOF analyzed:.* size=(\d+), ok_up_to=(\d+),")
_COMMAND = re.compile(rb"\*\d{1,12}\r\n\$\d+\r\n([A-Za-z][\w.]*)\r\n")
_LENGTH = re.compile(rb"\$(\d{1,12})\r\n")
_LOG_LINES = 300
_CHECK_TIMEOUT = 900.0  # seconds; the tool reads the whole file


class Damage(NamedTuple):
    """The first damage in an AOF."""

    path: str
    sound: int  # the bytes before it
    lost: int  # the bytes from there on, in this file and the later ones
    is_at_the_end: bool  # so that a cut loses no complete write


class StoppedServer:
    """One host's files. It needs file access, and redis_config_file, redis_log_file or redis_service."""

    def __init__(self, context: PlanContext, host: Host) -> None:
        """Prepare to read files and run commands on the host's machine. The host must have file access."""
        assert host.file_access
        self._host = host
        self._machine = context.machine_of(host)
        self._shell = host.file_access.shell(context.session.network)

    @cached_property
    def configuration(self) -> Configuration:
        """The files that redis_config_file leads to. Raises Failure if the inventory names none."""
        if not (main := self._host.text("redis_config_file")):
            raise Failure(f"{self._host.name} needs redis_config_file in the inventory, to find its files")
        return Configuration.load(main, self._read, self._machine.expand, str(PurePosixPath(main).parent))

    def last_failure(self) -> str | None:
        """Return why the server's last start failed, by its log. None if it succeeded, or no known cause shows."""
        log = self._log()
        last_start = log[max((found.start() for found in _BEGINNING.finditer(log)), default=len(log)) :]
        if re.search("(?i)ready to accept connections", last_start):
            return None
        if "FATAL CONFIG FILE ERROR" in last_start:
            quoted = "\n".join(last_start.splitlines()[1:4])
            return f"it rejects its config file. Mend the line: {last_lines(quoted)}"
        return next((cause for phrase, cause in _FATAL.items() if re.search(phrase, last_start)), None)

    def damage(self) -> Damage | None:
        """Return the first damage that redis-check-aof finds in the AOF, or None. Raise Failure if it cannot tell.

        The Damage has the file, the bytes before it and from there on, and whether it is only an unfinished last write.
        """
        files = [str(self.folder / file) for file in self._aof_files() if not file.endswith((".rdb", ".manifest"))]
        for number, path in enumerate(files):
            # Each file by itself: given the manifest, valkey-check-aof 9.1 takes a sound base file for garbage.
            said = self._shell.run('"$1" "$2" 2>&1 </dev/null; true', self.tool, path, timeout=_CHECK_TIMEOUT)
            if not (analysis := _ANALYSIS.search(said)):
                if b" is empty" in said or b"Empty file" in said:
                    continue
                raise Failure(f"{self.tool} cannot read {path}: {last_lines(said.decode(errors='replace')[-200:])}")
            size, sound = map(int, analysis.groups())
            if sound < size:
                later = sum(self._machine.sizes(each).get(each, 0) for each in files[number + 1 :])
                script = 'tail -c "+$2" -- "$1" | tr -s "\\000" | head -c "$3"'
                rest = self._shell.run(script, path, sound + 1, MAX_FILE_SIZE)
                is_at_the_end = not later and len(rest) < MAX_FILE_SIZE and is_torn_write(rest)
                return Damage(path, sound, size - sound + later, is_at_the_end)
        return None

    @cached_property
    def tool(self) -> str:
        """The program that checks an AOF on this machine. Raises Failure if there is none."""
        names = [named] if (named := self._host.text("redis_check_aof")) else ["redis-check-aof", "valkey-check-aof"]
        if not (found := [name for name in names if name not in self._machine.missing(names)]):
            raise Failure(f"{self._machine.name} has no {' or '.join(names)}. Name the server's own in redis_check_aof")
        return found[-1] if "valkey-check-aof" in self._log() else found[0]

    def data_files(self) -> list[str]:
        """Return the server's AOF files and dump, those that exist, as paths relative to its working folder."""
        files = [*self._aof_files(), self.configuration.value("dbfilename") or "dump.rdb"]
        missing = self._machine.missing(str(self.folder / file) for file in files)
        return [file for file in files if str(self.folder / file) not in missing]

    def _aof_files(self) -> list[str]:
        """Return the AOF's manifest, if any, and its files in load order, relative to the working folder.

        Raise Failure if the manifest is damaged.
        """
        name = self.configuration.value("appendfilename") or "appendonly.aof"
        folder = PurePosixPath(self.configuration.value("appenddirname") or "appendonlydir")
        if self._machine.missing([manifest := str(self.folder / folder / f"{name}.manifest")]):
            return [name]
        try:
            lines = [split_words(line) for line in self._read(manifest).splitlines()]
            parts = [dict(zip(words[::2], words[1::2], strict=True)) for words in lines if words]
            loaded = [part["file"] for kind in "bi" for part in parts if part["type"] == kind]
        except (ValueError, KeyError):
            raise Failure(f"{manifest} is damaged, which no tool mends") from None
        return [str(folder / file) for file in (f"{name}.manifest", *loaded)]

    @property
    def folder(self) -> PurePosixPath:
        """The server's `dir`. A relative one is taken as relative to the folder of the config file."""
        return PurePosixPath(self.configuration.main).parent / (self.configuration.value("dir") or "")

    def _log(self) -> str:
        """Return the end of its log file, and then its unit's journal since the last start, as far as readable."""
        path = self._host.text("redis_log_file")
        text = ""
        with suppress(Failure):
            if not path and (named := self.configuration.value("logfile")):
                path = str(self.folder / named)
        with suppress(FileAccessError):
            text = self._machine.tail(path, _LOG_LINES) if path else ""
        # A server that rejects its config file has not opened its log, and tells only its supervisor.
        with suppress(FileAccessError):
            journal = self._machine.journal_of(unit, _LOG_LINES) if (unit := unit_of(self._host)) else ""
            text += re.split(r"(?m)^Start(?:ing|ed) .*", journal)[-1]
        return text

    def _read(self, path: str) -> str:
        """Return the text of a file on the server's machine."""
        return self._machine.read(path).decode(errors="surrogateescape")


def is_torn_write(rest: bytes) -> bool:
    """Return whether the bytes after the last sound command are only a write that was never finished.

    That is one command or one transaction that breaks off, and whatever the file system has filled in.
    """
    if rest.startswith((b"REDIS", b"VALKEY")):  # a dump at the start of the file, which the tool does not know
        return False
    found = list(_COMMAND.finditer(rest))
    if not found or found[0].start():
        return not found
    names = [each[1].upper() for each in found]
    if len(found) > 1 and (names[0] != b"MULTI" or b"EXEC" in names):
        return False
    return all(_is_whole(rest[one.start() : other.start()]) for one, other in pairwise(found))


def _is_whole(command: bytes) -> bool:
    """Return whether the bytes are exactly one complete command in RESP."""
    head, _, rest = command.partition(b"\r\n")
    position = 0
    for _number in range(int(head[1:])):
        if not (length := _LENGTH.match(rest, position)):
            return False
        position = length.end() + int(length[1]) + 2
    return position == len(rest) and rest.endswith(b"\r\n")
