"""Takes the measure that --by asks for, turning slot statistics on only for as long as that needs."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

from remedis.core.errors import Failure
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Event, Progress, Step
from remedis.framework.steps import Action
from remedis.keyspace.cluster import SLOTS
from remedis.toolkit.groups.cluster_view import ClusterView
from remedis.toolkit.groups.slots import journal, loads
from remedis.toolkit.groups.slots.options import RebalanceOptions


class LoadMeter:
    """Measures the load of each slot."""

    def __init__(self, options: RebalanceOptions, context: PlanContext, record: journal.RebalanceRecord) -> None:
        self._options = options
        self._context = context
        self._record = record

    def measure(
        self, cluster: ClusterView, contents: loads.Contents
    ) -> Generator[Step[Action] | Event, None, tuple[list[int], list[int]]]:
        """Keys in each slot, and the load that --by asks for."""
        primaries, by = cluster.primaries, self._options.by
        keys = load = yield from loads.keys_by_slot(primaries)
        if by == "bytes":
            load = yield from loads.bytes_by_slot(primaries, contents, may_read_keys=self._context.may_read_keys)
        elif by == "ops":
            load = []
            if self._context.run.check:
                load += yield from loads.ops_by_slot(primaries, self._options.sample_for)
            else:
                yield SampleWithStatistics(cluster, self._record, self._options.sample_for, load).as_step()
            if not any(load):
                raise Failure("there was no traffic to measure; try a longer --sample-for, or --by keys")
        return keys, list(load) if by != "slots" and any(load) else [1] * SLOTS


@dataclass
class SampleWithStatistics(Action):
    """Turn the servers' slot statistics on, add each slot's CPU time to `load`, and turn them off again."""

    cluster: ClusterView
    record: journal.RebalanceRecord
    seconds: float
    load: list[int]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        primaries = self.cluster.primaries
        if all(peer.server.offers("cluster|slot-stats") for peer in primaries):
            off = [peer for peer in primaries if peer.server.setting(loads.STATS_SETTING) == "no"]
            self.record.stats_turned_on += [peer.id for peer in off]
            journal.save(context, self.record)
            for peer in off:
                value = "yes" if peer.server.release.engine == "valkey" else "cpu"
                context.writable(peer.server).attempt("CONFIG", "SET", loads.STATS_SETTING, value)
        try:
            self.load += yield from loads.ops_by_slot(primaries, self.seconds)
        finally:
            _turn_statistics_off(context, self.cluster, self.record)


@dataclass
class CloseRecord(Action):
    """End a run: put back the settings that a killed one has left, and empty the journal."""

    cluster: ClusterView
    record: journal.RebalanceRecord

    def run(self, context: ApplyContext) -> Iterator[Event]:
        _turn_statistics_off(context, self.cluster, self.record)
        journal.save(context, journal.RebalanceRecord())
        yield Progress("putting settings back")


def _turn_statistics_off(context: ApplyContext, cluster: ClusterView, record: journal.RebalanceRecord) -> None:
    for node in record.stats_turned_on:
        if peer := cluster.peers.get(node):
            context.writable(peer.server).attempt("CONFIG", "SET", loads.STATS_SETTING, "no")
    record.stats_turned_on = []
    journal.save(context, record)
