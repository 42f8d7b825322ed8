"""Takes the measure that --by asks for, turning slot statistics on only for as long as that needs."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from remedis.core.errors import CommandError, Failure
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Event, Progress, Step
from remedis.framework.steps import Action, Actions
from remedis.keyspace.cluster import SLOTS
from remedis.toolkit.config.borrowed import CannotBorrow, borrowing, giving_back
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots import journal, loads
from remedis.toolkit.groups.slots.options import RebalanceOptions


class LoadMeter:
    """Measures the load of each slot."""

    def __init__(self, options: RebalanceOptions, context: PlanContext) -> None:
        self._options = options
        self._context = context

    def measure(
        self, cluster: Group, contents: loads.Contents
    ) -> Generator[Step[Action] | Event, None, tuple[list[int], list[int]]]:
        """Return two lists by slot: the number of keys, and the load that --by asks for. Yield progress and steps.

        With --by slots, or with no load at all, each slot counts 1. --by bytes may scan key sizes into `contents`.
        With --by ops, raise Failure if there was no traffic.
        """
        primaries = cluster.primaries
        by = self._options.by
        keys = load = yield from loads.keys_by_slot(primaries)
        if by == "bytes":
            load = yield from loads.bytes_by_slot(primaries, contents, may_read_keys=self._context.may_read_keys)
        elif by == "ops":
            load = []
            if self._context.run.check:
                load += yield from loads.ops_by_slot(primaries, self._options.sample_for)
            else:
                yield SampleWithStatistics(cluster, self._options.sample_for, load).as_step()
            if not any(load):
                raise Failure("there was no traffic to measure; try a longer --sample-for, or --by keys")
        return keys, list(load) if by != "slots" and any(load) else [1] * SLOTS


@dataclass
class SampleWithStatistics(Action):
    """Borrow the servers' slot statistics, and add each slot's CPU time to `load`."""

    cluster: Group
    seconds: float
    load: list[int]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Watch the traffic for `seconds`, and fill `load` with each slot's CPU time, or else its count in MONITOR.

        Where the servers offer cluster-slot-stats-enabled, it is turned on meanwhile.
        """
        primaries = self.cluster.primaries
        with ExitStack() as borrowed:
            if all(peer.server.offers("cluster|slot-stats") for peer in primaries):
                for peer in (peer for peer in primaries if peer.server.setting(loads.STATS_SETTING) == "no"):
                    value = "yes" if peer.server.release.engine == "valkey" else "cpu"
                    with suppress(CannotBorrow, CommandError):  # MONITOR will do
                        borrowed.enter_context(borrowing(context, peer.server, {loads.STATS_SETTING: value}))
            self.load += yield from loads.ops_by_slot(primaries, self.seconds)


def settings_left_behind(context: PlanContext, cluster: Group) -> Actions:
    """Yield the steps that put back cluster-slot-stats-enabled where a killed run has left it on."""
    return giving_back(context, [peer.server for peer in cluster.live], loads.STATS_SETTING)


@dataclass
class CloseRecord(Action):
    """End a run: empty the journal, and turn off the statistics that an earlier release has noted there."""

    cluster: Group
    record: journal.RebalanceRecord

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Turn off the slot statistics that the journal says were turned on, and empty the journal."""
        for peer in filter(None, map(self.cluster.by_id.get, self.record.stats_turned_on)):
            context.writable(peer.server).attempt("CONFIG", "SET", loads.STATS_SETTING, "no")
        journal.save(context, journal.RebalanceRecord())
        yield Progress("closing the journal")
