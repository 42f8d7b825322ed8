"""Getting the last write of a server without a replica onto its disk. Its restart may well end in SIGKILL."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import PurePosixPath

from remedis.core.errors import Failure
from remedis.framework.context import ApplyContext
from remedis.framework.events import Pause
from remedis.keyspace.members import Member
from remedis.server.session import Session
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.survey import wait_for

_PAUSE_MS = 30_000  # it ends by itself if we are killed
_RENEW_EVERY = 1.0  # seconds


@contextmanager
def holding_writes(context: ApplyContext, member: Member) -> Iterator[bool]:
    """Pause the writes of this process for the block. Yield False on Redis 6.0, which cannot."""
    with closing(Session(context.session.network)) as session:
        server, stopping = context.writable(session.connect(member.host.endpoint)), threading.Event()

        def renew() -> None:
            while not stopping.wait(_RENEW_EVERY):
                with suppress(Failure):  # the link refuses a new process
                    server.call("CLIENT", "PAUSE", _PAUSE_MS, "WRITE")

        if member.server.release.version < (6, 2):
            yield False
            return
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            server.call("CLIENT", "PAUSE", _PAUSE_MS, "WRITE")
            yield True
        finally:
            stopping.set()
            renewer.join()
            with suppress(Failure):
                server.call("CLIENT", "UNPAUSE")


def save(context: ApplyContext, name: str, *, is_held: bool) -> Iterator[Pause]:
    """Wait until the server's files have all its writes."""

    def is_busy(group: Group) -> str | None:
        info = group.member(name).info
        is_writing = "1" in (info["rdb_bgsave_in_progress"], info["aof_rewrite_in_progress"])
        return f"{name} is saving its data" if is_writing or int(info.get("aof_buffer_length", 0)) * is_held else None

    member = (yield from wait_for(context, is_busy)).member(name)
    if member.info["aof_enabled"] == "1":
        if not _has_its_aof_on_disk(context, member):
            context.writable(member.server).call("BGREWRITEAOF")
            if (yield from wait_for(context, is_busy)).member(name).info["aof_last_bgrewrite_status"] != "ok":
                raise Failure(f"{name} is not restarted: its AOF on disk lacks writes, and could not be written anew")
        return
    context.writable(member.server).call("BGSAVE")
    info = (yield from wait_for(context, is_busy)).member(name).info
    if info["rdb_last_bgsave_status"] != "ok" or (is_held and info["rdb_changes_since_last_save"] != "0"):
        raise Failure(f"{name} is not restarted, since it could not save its data")


def _has_its_aof_on_disk(context: ApplyContext, member: Member) -> bool:
    """Return whether its folder holds all of the AOF that it has written. It appends to a deleted file all the same."""
    folder, subfolder, name = (member.server.setting(each) or "" for each in ("dir", "appenddirname", "appendfilename"))
    path = str(PurePosixPath(folder, subfolder, name))
    machine = context.machine_of(member.host)
    if any(file.startswith(path) for file in machine.process(member.server.about["process_id"]).deleted_files()):
        return False
    sizes = machine.sizes(path)
    if subfolder and not sizes.pop(f"{path}.manifest", 0):
        return False
    return (sum(sizes.values()) if subfolder else sizes.get(path, 0)) >= int(member.info["aof_current_size"])
