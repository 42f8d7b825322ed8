"""A fresh dump, fetched as a replica would fetch it."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Finding
from remedis.core.units import format_size
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Pause, Progress
from remedis.inventory.host import Host
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.protocol import ErrorReply, pack
from remedis.server.refusals import explain
from remedis.server.replication_stream import NO_PORT
from remedis.toolkit.keys.headroom import check_backlog

_MARK_LENGTH = 40
_SPARE = 256 * 2**20  # disk that is never used
_SILENCE = 60.0  # a server sends a newline every second while it saves


class Download(NamedTuple):
    """A dump to fetch. It makes the server fork, so a plan cannot do it."""

    server: ReadOnlyServer
    file: BinaryIO


def announce(context: PlanContext, host: Host, server: ReadOnlyServer, into: Path | None = None) -> Iterator[Event]:
    """Yield a finding that the server will fork, how much it will send, and whether it writes to its own disk first.

    `into` is the local folder that will keep the dump.
    Raise Failure if a disk or the server's memory is too small,
    or if the dump would be left on the disk of a server without persistence.
    Outside a check, a Pause of no length shows the same words. `check_backlog` may add a warning or refuse too.
    """
    yield from check_backlog(host.name, server)
    # A dump is nearly always smaller than the data in memory.
    most = int(server.info("memory")["used_memory"])
    place = (into or context.run.state.folder).absolute()
    folder = next(path for path in (place, *place.parents) if path.exists())
    _require_room(
        shutil.disk_usage(folder).free,
        most,
        f"{folder} here; choose another with {'--into' if into else '--state-dir'}",
    )
    cost = f"forks, and sends up to {format_size(most)}" + ("" if into else f", which {place} holds while it is read")
    room_is_known = True
    if server.setting("repl-diskless-sync") != "yes":
        _require_no_stale_dump(host, server, "First set" if into else "Scan it live, or first set")
        there = server.setting("dir")
        disk = f"its own disk, in {there}" if there else "its own disk"
        cost += f". It first writes the dump to {disk} (repl-diskless-sync is off)"
        if there and host.file_access:
            _require_room(context.machine_of(host).free_space(there), most, f"{there} on {host.name}")
        else:
            room_is_known = False
            cost += "; the room there is not verified"
    yield Finding("snapshot", "info" if room_is_known else "warning", host.name, cost)
    if not context.run.check:
        yield Pause(0, f"{host.name} {cost}")


def _require_no_stale_dump(host: Host, server: ReadOnlyServer, cure: str) -> None:
    """Raise Failure if a snapshot would leave a dump on the disk of a server without persistence.

    The server would load that dump at its next start, however old it is by then.
    `cure` is the first words of the advice in the error, such as "First set".
    """
    names = ("save", "appendonly", "rdb-del-sync-files", "repl-diskless-load")
    save, appendonly, deletes_dump, diskless_load = (server.setting(name) for name in names)
    # A replica has the dump of its last full sync on disk anyway.
    has_dump = server.info("replication").get("role") != "master" and diskless_load in ("disabled", None)
    if save or appendonly == "yes" or deletes_dump == "yes" or has_dump:
        return
    doubt = "saves no dumps" if save == "" else "may save no dumps (CONFIG GET is not available)"
    raise Failure(
        f"{host.name} {doubt}, and this one would stay on its disk and bring deleted keys back at a restart. "
        f"{cure} repl-diskless-sync or rdb-del-sync-files to yes."
    )


def fetch(server: Server, file: BinaryIO, into: Path | None = None) -> Iterator[Event]:
    """Write a fresh dump to `file` by SYNC, yield the progress, and close the connection.

    Raise TransientError if it breaks off, and Failure if the server refuses or the disk is nearly full.
    `into` only names the file's folder in errors. None stands for the state folder.
    """
    wire = server.wire()
    try:
        options = [("listening-port", str(NO_PORT)), ("capa", "eof"), ("rdb-only", "1")]
        if server.release.engine == "valkey":
            # Else it writes its oldest format, and breaks off at a hash with TTLs on its fields.
            options.append(("version", server.release.number))
        wire.send(pack([("REPLCONF", *option) for option in options]))
        wire.receive(len(options))  # Redis 6.0 does not know rdb-only, and only goes on to send what we do not read
        wire.send(pack([("SYNC",)]))
        wire.socket.settimeout(_SILENCE)
        with wire.socket.makefile("rb") as stream:
            while (line := stream.readline(200)) == b"\n":
                yield Progress("waiting for the dump")
            if line.startswith(b"-"):
                raise explain(ErrorReply(line[1:].decode(errors="replace").strip()), server.endpoint)
            # The length comes first, or else a mark that comes again at the end.
            mark = line[5 : 5 + _MARK_LENGTH] if line.startswith(b"$EOF:") else None
            total = None if mark else int(line[1:] or -1)
            done = 0
            tail = b""
            while tail != mark and done != total:
                if not (data := stream.read1(2**20 if total is None else max(0, min(2**20, total - done)))):
                    raise TransientError(f"{server.endpoint.address} broke off the dump")
                _write(file, data, into)
                done = done + len(data)
                tail = (tail + data[-_MARK_LENGTH:])[-_MARK_LENGTH:]
                yield Progress("fetching the dump", done, total, "bytes")
    except OSError as error:
        raise TransientError(f"lost the dump from {server.endpoint.address}: {error.strerror or error}") from None
    finally:
        server.close()
    file.truncate(done - (_MARK_LENGTH if mark else 0))


def _write(file: BinaryIO, data: bytes, into: Path | None) -> None:
    """Write and flush a part of the dump. Raise Failure if the disk is nearly full, or the write fails.

    `into` only names the file's folder in errors. None stands for the state folder.
    """
    disk = os.fstatvfs(file.fileno())
    _require_room(
        disk.f_bavail * disk.f_frsize, len(data), str(into or "the state folder; choose another with --state-dir")
    )
    try:
        file.write(data)
        file.flush()
    except OSError as error:
        raise Failure(f"cannot keep the dump in {into or 'the state folder'}: {error.strerror}") from None


def _require_room(free: int, needed: int, where: str) -> None:
    """Raise Failure unless `free` bytes of disk hold `needed` bytes and a reserve. `where` names the folder."""
    if free - _SPARE < needed:
        raise Failure(f"the dump may take {format_size(needed)}, and only {format_size(free)} is free in {where}")
