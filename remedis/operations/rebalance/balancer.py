"""One attempt at a cluster: close what is open, measure, plan, move, and measure again."""

from collections.abc import Collection, Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from remedis.errors import Disrupted, Failure
from remedis.fleet.cluster import SLOTS
from remedis.operations.base import Target
from remedis.operations.events import Event, Pause, Step, Tally
from remedis.operations.headroom import Memory
from remedis.operations.rebalance import atomic, checks, journal, loads, outcome, planner, repair
from remedis.operations.rebalance.meter import Meter
from remedis.operations.rebalance.mover import Mover, moved, spans
from remedis.operations.rebalance.nodes import AGREEMENT_TIMEOUT, Cluster, agreement
from remedis.operations.rebalance.work import Events, Work
from remedis.results import Change, Finding
from remedis.text import count

if TYPE_CHECKING:
    from remedis.operations.rebalance.operation import Rebalance


_PATIENCE = 5.0  # seconds for gossip, before a disagreement that we found is a refusal


class Balancer:
    def __init__(self, options: "Rebalance", target: Target) -> None:
        self._options = options
        self._target = target
        self._keyspace = target.keyspace
        self._record = journal.load(target)
        self._contents = loads.Contents()
        self._meter = Meter(options, target, self._record)
        self._mover = Mover(options, target, self._record, self._contents)
        self.cluster = Cluster(self._keyspace)

    def close_open_slots(self) -> Events:
        while any(atomic.busy(peer.server) for peer in self.cluster.primaries):
            yield Pause(0.2, "for an atomic migration that is under way")
            self.cluster = Cluster(self._keyspace)
        suspects: Collection[int] = range(SLOTS) if self._options.repair else self._record.slots
        if foreign := sorted(self.cluster.open_slots - set(suspects)):
            raise Failure(
                f"another move has left {count(len(foreign), 'slot')} open ({spans(foreign)}). If nothing is at "
                f"work on them, close them with `{self._target.command('rebalance', repair=True)}`."
            )
        for peer, corrections in repair.misinformed(self.cluster).items():
            yield Step(Work(partial(repair.inform, peer, corrections)))
        if suspects and (hiders := repair.hiders(self.cluster)):
            yield Step(Work(partial(repair.reveal, self.cluster, suspects)))
            self.cluster = Cluster(self._keyspace)
            if self._target.run.check:
                message = "hides keys that are stranded in other nodes' slots; only the real run can look for them"
                yield Finding("not-checked", "info", hiders[0].name, message)
        # A slot whose keys are on several other nodes takes a round for each.
        for _ in range(len(self.cluster.primaries) + 2):
            if not (fixes := (yield from repair.diagnose(self.cluster, suspects))):
                return
            for fix in fixes:
                change = Change(f"slot {fix.slot}", "open", f"on {fix.target.name}")
                yield Step(Work(partial(self._mover.mend, self.cluster, fix, change)), [change, Tally(repaired=1)])
            if self._target.run.check:
                return
            yield from agreement(self._keyspace)
            suspects, self.cluster = [fix.slot for fix in fixes], Cluster(self._keyspace)
        raise Failure(f"slots {spans(list(suspects))} keep opening; is another tool moving them?")

    def balance(self) -> Events:
        options, resuming = self._options, bool(self._record.ranges)
        self.cluster.require_health(resuming=resuming)
        yield from agreement(self._keyspace, AGREEMENT_TIMEOUT if resuming else _PATIENCE)
        cluster = self.cluster = Cluster(self._keyspace)
        owners, weights = cluster.owners, (yield from options.weights(cluster, self._target))
        keys, load = yield from self._meter.measure(cluster, self._contents)
        plan = yield from self._plan(owners, load, weights)
        moves = plan.moves(owners)
        for source, target in moves:
            pair = cluster.peers[source], cluster.peers[target]
            checks.require_fit(*pair, classic=not self._mover.is_atomic(*pair))
        checks.require_memory(cluster, moves, keys, self._contents)
        yield from checks.resyncs(cluster, [p for p in cluster.primaries if p.own.ranges and p.id not in plan.owners])
        before, after = (owners, load), (plan.owners, load)
        if self._target.run.check or not moves:  # else a run that is stopped would show its plan as its result
            yield outcome.bars(cluster.peers, weights, before, after)
        total, done = sum(map(len, moves.values())), 0
        for (source, target), slots in moves.items():
            pair = cluster.peers[source], cluster.peers[target]
            yield Step(Work(partial(self._mover.move, *pair, slots, keys, done, total)), moved(*pair, slots, keys))
            done += len(slots)
        if moves and not self._target.run.check:
            self.cluster = Cluster(self._keyspace)
            if not set(self.cluster.owners) <= weights.keys():
                raise Disrupted("a primary has changed")
            after = self.cluster.owners, (yield from self._meter.measure(self.cluster, loads.Contents()))[1]
            yield outcome.bars(cluster.peers, weights, before, after)
        yield from outcome.verdict(options, cluster.peers, *after, weights, reachable=plan.balanced)

    def finish(self) -> Events:
        if self._record != journal.Record() and not self._target.run.check:
            yield Step(Work(partial(self._meter.tidy_up, self.cluster)))
            journal.save(self._target, journal.Record())

    def _plan(
        self, owners: list[str], load: Sequence[int], weights: dict[str, float]
    ) -> Generator[Event, None, planner.Plan]:
        """Only the nodes that are to give slots are scanned for big keys, so plan, look, and plan again."""
        pinned: set[int] = set()
        cleared: set[int] = set()
        while True:
            plan = planner.plan(owners, load, weights, self._options.threshold / 100, pinned)
            known = len(pinned)
            for (source, target), slots in plan.moves(owners).items():
                giver, taker = self.cluster.peers[source], self.cluster.peers[target]
                by_key = not self._mover.is_atomic(giver, taker)
                if by_key or Memory.of(taker.server).limit:
                    yield from self._contents.scan(giver)
                for slot in self._contents.notable.keys() & set(slots) - cleared if by_key else ():
                    finding = self._mover.stall(giver, slot)
                    (pinned if finding and not self._options.allow_stall else cleared).add(slot)
                    yield from [finding] if finding else ()
            if len(pinned) == known:
                return plan
