"""Settings that a task changes for a while. None is saved to a file, and after a kill the next run puts them back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Step
from remedis.framework.steps import Action
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config.live import read_live, set_live

# Whoever borrows, changes or saves a server's settings has this turn on it.
SETTINGS_TURN = "settings"
_RECORD = "borrowed"


class CannotBorrow(Failure):
    """The server has refused a setting."""


@dataclass
class GiveBack(Action):
    """Puts back the settings that a killed run has left on one server."""

    server: ReadOnlyServer
    changes: Sequence[Change]

    def effects(self) -> Sequence[Effect]:
        """Return the change of each borrowed setting back to the server's own value."""
        return self.changes

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Put the server's borrowed settings back."""
        yield from give_back(context, self.server)


@contextmanager
def borrowing(context: ApplyContext, server: ReadOnlyServer, wanted: Mapping[str, str]) -> Iterator[None]:
    """Set these live values for the block, then put the old ones back. Raise CannotBorrow if one is refused."""
    with context.turn(SETTINGS_TURN, [server]):
        try:
            borrow(context, server, wanted)
            yield
        finally:
            try:
                give_back(context, server)
            except TransientError:
                give_back(context, server)  # on a new connection; writing a setting twice does no harm


def borrow(context: ApplyContext, server: ReadOnlyServer, wanted: Mapping[str, str]) -> None:
    """Set these live values, and record the old ones for `give_back`. Raise CannotBorrow if one is refused.

    Settings that are still borrowed from before are put back first.
    """
    with context.turn(SETTINGS_TURN, [server]):
        give_back(context, server)
        borrowed = {name: (own, wanted[name]) for name, own in read_live(server, wanted).items() if own != wanted[name]}
        context.records.put(server, _RECORD, borrowed)
        for name, (_, ours) in borrowed.items():
            if objection := set_live(context.writable(server), name, ours):
                raise CannotBorrow(objection)


def still_borrowed(context: PlanContext, server: ReadOnlyServer) -> list[Change]:
    """Return the changes that would restore the settings which `borrow` has set on a server. Nothing is changed.

    A setting that someone else has changed since is left out.
    """
    changes = []
    for record in context.records.starting_with(server, _RECORD):
        live = read_live(server, record.value)
        changes += [Change(name, ours, own) for name, (own, ours) in record.value.items() if live.get(name) == ours]
    return changes


def giving_back(context: PlanContext, servers: Iterable[ReadOnlyServer], name: str) -> Iterator[Step[Action]]:
    """Yield a step that puts a setting back, for each of these servers on which it is still borrowed."""
    for server in servers:
        if changes := [each for each in still_borrowed(context, server) if each.subject == name]:
            yield GiveBack(server, changes).as_step()


def give_back(context: ApplyContext, server: ReadOnlyServer) -> list[Change]:
    """Put the borrowed settings back to their old values, and return those changes. Raise Failure if that fails.

    A setting that someone else has changed since stays as it is.
    Afterwards the record of what was borrowed is removed.
    """
    if not (records := context.records.starting_with(server, _RECORD)):
        return []
    with context.turn(SETTINGS_TURN, [server]):
        changes = still_borrowed(context, server)
        for change in reversed(changes):
            name = change.subject
            own = str(change.after)
            if set_live(context.writable(server), name, own) or read_live(server, [name])[name] != own:
                raise Failure(f"{name} is still {change.before}; set it back to {own}")
        for record in records:
            context.records.remove_by_id(record.id)
    return changes


def rewrite_config(context: ApplyContext, server: ReadOnlyServer) -> None:
    """Put any borrowed settings back, so that they are not saved, and then send CONFIG REWRITE."""
    with context.turn(SETTINGS_TURN, [server]):
        give_back(context, server)
        context.writable(server).call("CONFIG", "REWRITE")
