"""One attempt at a cluster: close what is open, measure, plan, move, and measure again."""

from collections.abc import Collection, Generator, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from remedis.errors import Disrupted, Failure
from remedis.fleet.cluster import SLOTS
from remedis.operations.base import Target
from remedis.operations.events import Effect, Event, Pause, Step, Tally
from remedis.operations.headroom import Memory
from remedis.operations.rebalance import atomic, checks, journal, loads, outcome, planner, recovery, repair
from remedis.operations.rebalance.meter import Meter
from remedis.operations.rebalance.mover import Mover, moved
from remedis.operations.rebalance.nodes import AGREEMENT_TIMEOUT, Cluster, Peer, agreement, spans
from remedis.operations.rebalance.replicas import ReplicaWatch
from remedis.operations.rebalance.spool import Spool
from remedis.operations.rebalance.work import Events, Work
from remedis.results import Change, Finding
from remedis.text import count

if TYPE_CHECKING:
    from remedis.operations.rebalance.operation import Rebalance


_PATIENCE = 5.0  # seconds for gossip, before a disagreement that we found is a refusal


class Balancer:
    """One attempt at a cluster. After a fault a new one starts from what the nodes and the journal say."""

    def __init__(self, options: "Rebalance", target: Target) -> None:
        self._options = options
        self._target = target
        self._keyspace = target.keyspace
        self._record = journal.load(target)
        self._contents = loads.Contents()
        self._meter = Meter(options, target, self._record)
        self._mover = Mover(options, target, self._record, self._contents)
        self.cluster = Cluster(self._keyspace)

    @property
    def resuming(self) -> bool:
        return bool(self._record.ranges)

    def recover(self) -> Events:
        """Make good what an earlier attempt or another tool left: slots without an owner, lost keys, open slots."""
        self._target.done_writing = False
        while any(atomic.busy(peer.server) for peer in self.cluster.primaries):
            yield Pause(0.2, "for an atomic migration that is under way")
            self.cluster = Cluster(self._keyspace)
        were_open = self.cluster.open_slots
        yield from self._assign_unowned_slots()
        if self._target.run.check and not all(self.cluster.owners) and self._record.transfers:
            return
        repair.require_live_owners(self.cluster)
        for peer, corrections in repair.misinformed(self.cluster).items():
            yield Step(Work(partial(repair.inform, peer, corrections)))
        for spool in Spool.left_behind(self._target):
            yield from self._settle(spool)
        yield from self._close_open_slots()
        yield from self._account(were_open)

    def _assign_unowned_slots(self) -> Events:
        for owner, slots in repair.new_owners(self.cluster, self._record.transfers).items():
            effects: list[Effect] = [
                Change(f"slots {spans(slots)}", "no owner", owner.name),
                Tally(repaired=len(slots)),
            ]
            yield Step(Work(partial(repair.assign, self.cluster, owner, slots, effects)), effects)
            self.cluster = Cluster(self._keyspace)

    def _settle(self, spool: Spool) -> Events:
        self._target.session.require_fenced()  # a late MIGRATE would move keys that are in no spool
        successor = spool.before.successor(self.cluster)
        if recovery.needs_restore(spool, successor):
            change = Change(f"up to {count(len(spool.keys), 'key')}", "lost in a failover", "restored")
            yield Step(Work(recovery.SpoolRestore(self.cluster, spool, successor).run), [change])
            self.cluster = Cluster(self._keyspace)
        if not self._target.run.check:
            if successor:
                yield from self._await_replicas(successor)
            spool.remove(self._target.run.state.folder)

    def _await_replicas(self, peer: Peer) -> Iterator[Event]:
        if not self._target.run.check:
            yield from ReplicaWatch(self._keyspace, peer).hold()

    def _account(self, were_open: Collection[int] = ()) -> Iterator[Event]:
        for transfer in self._record.transfers:
            yield from recovery.account(self.cluster, transfer, were_open)

    def _close_open_slots(self) -> Events:
        suspects: Collection[int] = range(SLOTS) if self._options.repair else self._record.slots
        if foreign := sorted(self.cluster.open_slots - set(suspects)):
            raise Failure(
                f"another move has left {count(len(foreign), 'slot')} open ({spans(foreign)}). If nothing is at "
                f"work on them, close them with `{self._target.command('rebalance', repair=True)}`."
            )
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
                if fix.source:
                    yield from self._await_replicas(fix.target)
                change = Change(f"slot {fix.slot}", "open", f"on {fix.target.name}")
                yield Step(Work(partial(self._mover.mend, self.cluster, fix, change)), [change, Tally(repaired=1)])
            if self._target.run.check:
                return
            yield from agreement(self._keyspace)
            suspects, self.cluster = [fix.slot for fix in fixes], Cluster(self._keyspace)
        raise Failure(f"slots {spans(list(suspects))} keep opening; is another tool moving them?")

    def balance(self) -> Events:
        options, resuming = self._options, self.resuming
        if not all(self.cluster.owners):
            repair_command = self._target.command("rebalance", repair=True)
            raise Failure(f"some slots have no owner, so nothing is moved. Give them one with `{repair_command}`.")
        self.cluster.require_health(resuming=resuming)
        yield from agreement(self._keyspace, AGREEMENT_TIMEOUT if resuming else _PATIENCE)
        cluster = self.cluster = Cluster(self._keyspace)
        owners, weights = cluster.owners, (yield from options.weights(cluster, self._target))
        keys, load = yield from self._meter.measure(cluster, self._contents)
        plan = yield from self._plan(owners, load, weights)
        moves = plan.moves(owners)
        for source, target in moves:
            pair = cluster.peers[source], cluster.peers[target]
            checks.require_fit(*pair)
            yield from checks.risks(*pair, is_atomic=self._mover.is_atomic(*pair), method=options.method)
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
            yield from self._account()
            after = self.cluster.owners, (yield from self._meter.measure(self.cluster, loads.Contents()))[1]
            yield outcome.bars(cluster.peers, weights, before, after)
        yield from outcome.verdict(options, cluster.peers, *after, weights, reachable=plan.balanced)

    def finish(self) -> Events:
        if self._record != journal.Record() and not self._target.run.check:
            self._target.done_writing = True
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
                yield from self._await_replicas(taker)
                if by_key or taker.has_replicas or Memory.of(taker.server).limit:
                    yield from self._contents.scan(giver, may_read_keys=self._target.may_read_keys)
                if not by_key:
                    continue
                for slot in self._contents.notable.keys() & set(slots) - cleared:
                    finding = self._mover.stall(giver, slot)
                    (pinned if finding and not self._options.allow_stall else cleared).add(slot)
                    if finding:
                        yield finding
            if len(pinned) == known:
                return plan
