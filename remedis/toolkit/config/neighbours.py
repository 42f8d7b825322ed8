"""Files that a server shares with another listed server on its machine."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from remedis.core.errors import Failure, UsageError
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config.restart_command import share_a_machine

# With these variables alike, a task gives two hosts the same lines.
_WANTED_IN_FILES = ("redis_config", "redis_users")


class SharedFile(NamedTuple):
    """A file that a server has in common with a neighbour."""

    neighbour: str
    path: PurePosixPath


class _DataFiles(NamedTuple):
    """The dump that a server writes for a snapshot or a sync, and the file that it loads: its AOF, or that dump."""

    dump: PurePosixPath
    loaded: PurePosixPath

    @classmethod
    def of(cls, server: ReadOnlyServer, changed: Mapping[str, str]) -> "_DataFiles":
        """Return the paths of the dump that a server writes and of the file that it loads, once `changed` is set."""

        def setting(name: str) -> str:
            """Return a setting's new value from `changed`, or else its live value on the server, or else ''."""
            return changed.get(name) or server.setting(name) or ""

        dump = PurePosixPath(setting("dir"), setting("dbfilename"))
        aof = PurePosixPath(setting("dir"), setting("appenddirname"), setting("appendfilename"))
        return cls(dump, aof if setting("appendonly").lower() == "yes" else dump)


def shared_data_file(
    context: PlanContext, host: Host, server: ReadOnlyServer, planned: Callable[[Host], Mapping[str, str]] | None = None
) -> SharedFile | None:
    """Return a data file that this server shares with another listed server on its machine, or None.

    A file is shared if one loads it at its start and the other writes it.
    `planned` gives the settings that this run changes on a host.
    """
    ours = _DataFiles.of(server, planned(host) if planned else {})
    for other, connection in _neighbours(context, host, server) if ours.dump.is_absolute() else ():
        theirs = _DataFiles.of(connection, planned(other) if planned else {})
        if ours.loaded in theirs or theirs.loaded in ours:
            return SharedFile(other.name, ours.loaded if ours.loaded in theirs else theirs.loaded)
    return None


def neighbours_with_file(context: PlanContext, host: Host, server: ReadOnlyServer, path: str) -> list[Host]:
    """Return the other listed servers on this machine that have this file as their config file or their ACL file."""
    return [
        other
        for other, connection in _neighbours(context, host, server)
        if path in (connection.about.get("config_file"), connection.setting("aclfile"))
    ]


def is_changed_alike(context: PlanContext, host: Host, other: Host) -> bool:
    """Return whether this run covers the other host too, and wants the same settings and users there."""
    is_alike = all(host.get(name, repr) == other.get(name, repr) for name in _WANTED_IN_FILES)
    return is_alike and other.name in context.run.selection


def _neighbours(context: PlanContext, host: Host, server: ReadOnlyServer) -> Iterator[tuple[Host, ReadOnlyServer]]:
    """Yield each other listed server on this one's machine that answers, with a connection to it.

    One that does not answer is remembered, and is not tried again by this task.
    """
    silent = context.run.shared(_silent_hosts)
    for other in context.fleet.usable:
        if other.name == host.name or other.name in silent or other.sentinel_service:
            continue
        if share_a_machine(host, other):
            try:
                connection = context.session.connect(other.endpoint)
                connection.setting("dir")  # an open connection shows nothing
            except (Failure, UsageError):
                silent.add(other.name)
                continue
            if connection.link.run_id != server.link.run_id:
                yield other, connection


def _silent_hosts() -> set[str]:
    """Return an empty set for the neighbours that have not answered, so that each costs a run only one timeout."""
    return set()
