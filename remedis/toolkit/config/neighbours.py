"""Files that a server shares with another listed server on its machine."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import PurePosixPath

from remedis.core.errors import Failure, UsageError
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config.at_start import DATA_FILES
from remedis.toolkit.config.restart_command import share_a_machine

DATA_FILE_SETTINGS = frozenset({"appendonly", *DATA_FILES})


def data_file(server: ReadOnlyServer, changed: Mapping[str, str] | None = None) -> PurePosixPath:
    """Return the file that a server loads at its start, its AOF or else its dump, once these settings have changed."""

    def setting(name: str) -> str:
        return (changed or {}).get(name) or server.setting(name) or ""

    names = ("appenddirname", "appendfilename") if setting("appendonly").lower() == "yes" else ("dbfilename",)
    return PurePosixPath(*map(setting, ("dir", *names)))


def neighbour_that_loads(context: PlanContext, host: Host, server: ReadOnlyServer, path: PurePosixPath) -> str | None:
    """Return another listed server on this one's machine that loads this file at its start."""
    return _neighbour(context, host, server, lambda other: data_file(other) == path) if path.is_absolute() else None


def neighbour_with_its_config(
    context: PlanContext, host: Host, server: ReadOnlyServer, but: Collection[str] = ()
) -> str | None:
    """Return another listed server that has started from this one's config file, other than those in `but`."""
    path = server.about.get("config_file")
    return (
        _neighbour(context, host, server, lambda other: other.about.get("config_file") == path, but) if path else None
    )


def _neighbour(
    context: PlanContext,
    host: Host,
    server: ReadOnlyServer,
    shares: Callable[[ReadOnlyServer], bool],
    but: Collection[str] = (),
) -> str | None:
    """Return the first other server on this one's machine of which `shares` is true."""
    for other in context.fleet.usable:
        with suppress(Failure, UsageError):  # one that does not answer cannot be asked
            if other.name != host.name and other.name not in but and share_a_machine(host, other):
                theirs = None if other.sentinel_service else context.session.connect(other.endpoint)
                if theirs and theirs.link.run_id != server.link.run_id and shares(theirs):
                    return other.name
    return None
