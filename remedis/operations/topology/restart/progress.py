"""Which servers a rolling restart has done. A server is done once it is another process than the round began with."""

import time
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from remedis.core.errors import Failure
from remedis.keyspace.records import Records
from remedis.server.connection import ReadOnlyServer
from remedis.state.folder import State

_KEPT_FOR = 86_400  # seconds; a run that comes later means a new round


class RestartNote(NamedTuple):
    """What the journal has of one server."""

    run_id: str  # when the round began
    was_primary: bool
    sent_at: float = 0.0  # when its command was started, in seconds since 1970


class Round:
    """One rolling restart of some servers, which may take several runs."""

    def __init__(self, state: State, servers: Mapping[str, ReadOnlyServer], primaries: Collection[str]) -> None:
        self._journal = Records(state)
        self.record_ids: dict[str, int] = {}
        stored = {name: self._journal.get(server, "restart", _KEPT_FOR) for name, server in servers.items()}
        self.notes = {
            name: RestartNote(*stored[name]) if stored[name] else RestartNote(_run_id(server), name in primaries)
            for name, server in servers.items()
        }
        self.done = {name for name, server in servers.items() if _run_id(server) != self.notes[name].run_id}
        self.resumed = any(stored.values())

    def save(self, servers: Mapping[str, ReadOnlyServer]) -> None:
        for name, server in servers.items():
            self.record_ids[name] = self._journal.put(server, "restart", self.notes[name])

    def note_sent(self, name: str, server: ReadOnlyServer) -> None:
        self.notes[name] = self.notes[name]._replace(sent_at=time.time())
        self.save({name: server})

    def is_restarted(self, name: str, server: ReadOnlyServer) -> bool:
        return _run_id(server) != self.notes[name].run_id


def end_rounds(state: State, record_ids: Iterable[int]) -> None:
    """The next run begins anew."""
    for record_id in record_ids:
        Records(state).remove_by_id(record_id)


def _run_id(server: ReadOnlyServer) -> str:
    if not (run_id := server.about.get("run_id")):
        raise Failure(f"{server.endpoint.address} has no run id, so its restart could not be verified")
    return run_id
