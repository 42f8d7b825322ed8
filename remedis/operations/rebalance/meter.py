"""Takes the measure that --by asks for, turning slot statistics on only for as long as that needs."""

from collections.abc import Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING

from remedis.errors import Failure
from remedis.fleet.cluster import SLOTS
from remedis.operations.base import Target
from remedis.operations.events import Event, Progress, Step
from remedis.operations.rebalance import journal, loads
from remedis.operations.rebalance.nodes import Cluster
from remedis.operations.rebalance.work import Work

if TYPE_CHECKING:
    from remedis.operations.rebalance.operation import Rebalance


class Meter:
    def __init__(self, options: "Rebalance", target: Target, record: journal.Record) -> None:
        self._options = options
        self._target = target
        self._record = record

    def measure(
        self, cluster: Cluster, contents: loads.Contents
    ) -> Generator[Step[Work] | Event, None, tuple[list[int], list[int]]]:
        """Keys in each slot, and the load that --by asks for."""
        primaries, by = cluster.primaries, self._options.by
        keys = load = yield from loads.keys_by_slot(primaries)
        if by == "bytes":
            load = yield from loads.bytes_by_slot(primaries, contents, may_read_keys=self._target.may_read_keys)
        elif by == "ops":
            load = []
            if self._target.run.check:
                load += yield from loads.ops_by_slot(primaries, self._options.sample_for)
            else:
                yield Step(Work(partial(self._sample_with_statistics, cluster, load)))
            if not any(load):
                raise Failure("there was no traffic to measure; try a longer --sample-for, or --by keys")
        return keys, list(load) if by != "slots" and any(load) else [1] * SLOTS

    def tidy_up(self, cluster: Cluster) -> Iterator[Event]:
        """After a run that was killed while it sampled."""
        self._put_back_settings(cluster)
        yield Progress("putting settings back")

    def _sample_with_statistics(self, cluster: Cluster, load: list[int]) -> Iterator[Event]:
        setting, primaries = loads.STATS_SETTING, cluster.primaries
        if all(peer.server.offers("cluster|slot-stats") for peer in primaries):
            off = [peer for peer in primaries if peer.server.config(setting).get(setting) == "no"]
            self._record.stats_turned_on += [peer.id for peer in off]
            journal.save(self._target, self._record)
            for peer in off:
                peer.server.attempt(
                    "CONFIG", "SET", setting, "yes" if peer.server.release.engine == "valkey" else "cpu"
                )
        try:
            load += yield from loads.ops_by_slot(primaries, self._options.sample_for)
        finally:
            self._put_back_settings(cluster)

    def _put_back_settings(self, cluster: Cluster) -> None:
        for node in self._record.stats_turned_on:
            if peer := cluster.peers.get(node):
                peer.server.attempt("CONFIG", "SET", loads.STATS_SETTING, "no")
        self._record.stats_turned_on = []
        journal.save(self._target, self._record)
