"""One attempt at a cluster: close what is open, measure, plan, move, and measure again."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from remedis.errors import Disrupted, Failure
from remedis.fleet.cluster import SLOTS, as_ranges
from remedis.operations.base import Target
from remedis.operations.bigkeys.remedies import remedy_for
from remedis.operations.events import Effect, Event, Pause, Progress, Step, Tally
from remedis.operations.headroom import Memory
from remedis.operations.measure import Scales
from remedis.operations.rebalance import atomic, checks, classic, journal, loads, planner, repair
from remedis.operations.rebalance.nodes import Cluster, Peer, agreement
from remedis.results import Change, Finding, Table, Value
from remedis.text import count, show
from remedis.units import format_duration, format_size

if TYPE_CHECKING:
    from remedis.operations.rebalance.operation import Rebalance


@dataclass
class Work:
    run: Callable[[], Iterator[Event]]
    tries: int = 0


Events = Iterator[Step[Work] | Event]
_PATIENCE = 5.0  # seconds for gossip, before a disagreement that we found is a refusal


class Balancer:
    def __init__(self, options: "Rebalance", target: Target) -> None:
        self._options = options
        self._target = target
        self._keyspace = target.keyspace
        self._record = journal.load(target)
        self._contents = loads.Contents()
        self.cluster = Cluster(self._keyspace)

    def close_open_slots(self) -> Events:
        while any(atomic.busy(peer.server) for peer in self.cluster.primaries):
            yield Pause(0.2, "for an atomic migration that is under way")
            self.cluster = Cluster(self._keyspace)
        suspects: Collection[int] = range(SLOTS) if self._options.repair else self._record.slots
        if foreign := sorted(self.cluster.open_slots - set(suspects)):
            raise Failure(
                f"{count(len(foreign), 'slot')} ({_spans(foreign)}) stand open from another move. If nothing is at "
                f"work on them, close them with `{self._target.command('rebalance', repair=True)}`."
            )
        while fixes := (yield from repair.diagnose(self.cluster, suspects)):
            for fix in fixes:
                change = Change(f"slot {fix.slot}", "open", f"on {fix.target.name}")
                yield Step(Work(partial(self._mend, fix, change)), [change, Tally(repaired=1)])
            if self._target.run.check:
                return
            yield from agreement(self._keyspace)
            suspects, self.cluster = [fix.slot for fix in fixes], Cluster(self._keyspace)

    def balance(self) -> Events:
        options, resuming = self._options, bool(self._record.ranges)
        self.cluster.require_health(resuming=resuming)
        yield from agreement(self._keyspace, *() if resuming else (_PATIENCE,))
        cluster = self.cluster = Cluster(self._keyspace)
        owners, weights = cluster.owners, (yield from options.weights(cluster, self._target))
        keys, load = yield from self._measure()
        plan = yield from self._plan(owners, load, weights)
        moves = plan.moves(owners)
        for source, target in moves:
            pair = cluster.peers[source], cluster.peers[target]
            checks.require_fit(*pair, classic=not self._atomic(*pair))
        checks.require_memory(cluster, moves, keys, self._contents)
        yield from checks.resyncs(cluster, [p for p in cluster.primaries if p.own.ranges and p.id not in plan.owners])
        before = planner.shares(owners, load, weights)
        yield self._table(weights, owners, before, plan.owners, load)
        total, done = sum(map(len, moves.values())), 0
        for (source, target), slots in moves.items():
            pair = cluster.peers[source], cluster.peers[target]
            yield Step(Work(partial(self._move, *pair, slots, keys, done, total)), _moved(*pair, slots, keys))
            done += len(slots)
        after = plan.owners
        if moves and not self._target.run.check:
            names, self._contents = cluster.peers, loads.Contents()
            self.cluster = Cluster(self._keyspace)
            after, (_, load) = self.cluster.owners, (yield from self._measure())
            if not set(after) <= weights.keys():
                raise Disrupted("a primary has changed")
            self.cluster.peers |= {node: peer for node, peer in names.items() if node not in self.cluster.peers}
            yield self._table(weights, owners, before, after, load)
        yield from self._verdict(after, load, weights, reachable=plan.balanced)

    def finish(self) -> Events:
        if self._record != journal.Record() and not self._target.run.check:
            yield Step(Work(self._put_back_settings))
            journal.save(self._target, journal.Record())

    def _measure(self) -> Generator[Step[Work] | Event, None, tuple[list[int], list[int]]]:
        """Keys in each slot, and the load that --by asks for."""
        primaries, by = self.cluster.primaries, self._options.by
        keys = load = yield from loads.keys_by_slot(primaries)
        if by == "bytes":
            load = yield from loads.bytes_by_slot(primaries, self._contents)
        elif by == "ops":
            load = []
            if self._target.run.check:
                load += yield from loads.ops_by_slot(primaries, self._options.sample_for)
            else:
                yield Step(Work(partial(self._sample_with_statistics, load)))
            if not any(load):
                raise Failure("there was no traffic to measure; try a longer --sample-for, or --by keys")
        return keys, list(load) if by != "slots" and any(load) else [1] * SLOTS

    def _sample_with_statistics(self, load: list[int]) -> Iterator[Event]:
        setting, primaries = loads.STATS_SETTING, self.cluster.primaries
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
            list(self._put_back_settings())

    def _put_back_settings(self) -> Iterator[Event]:
        for node in self._record.stats_turned_on:
            if peer := self.cluster.peers.get(node):
                peer.server.attempt("CONFIG", "SET", loads.STATS_SETTING, "no")
        self._record.stats_turned_on = []
        journal.save(self._target, self._record)
        yield from ()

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
                by_key = not self._atomic(giver, taker)
                if by_key or Memory.of(taker.server).limit:
                    yield from self._contents.scan(giver)
                for slot in self._contents.notable.keys() & set(slots) - cleared if by_key else ():
                    finding = self._stall(giver, slot)
                    (pinned if finding and not self._options.allow_stall else cleared).add(slot)
                    yield from [finding] if finding else ()
            if len(pinned) == known:
                return plan

    def _stall(self, peer: Peer, slot: int) -> Finding | None:
        key, size = self._contents.notable[slot], self._contents.largest[slot]
        kind, seconds = checks.stall_of(peer.server, key, size)
        if seconds <= self._options.stall_limit:
            return None
        cost = f"moving its {format_size(size)} stalls {peer.name} for about {format_duration(seconds)}"
        if self._options.allow_stall:
            return Finding("stall", "warning", show(key), cost)
        message = f"pins slot {slot}: {cost}. Shrink it, or add --allow-stall"
        return Finding(
            "pinned", "warning", show(key), message, remedy_for(key, kind, None, 0, self._target.host.selector)
        )

    def _atomic(self, source: Peer, target: Peer) -> bool:
        if self._options.method == "classic":
            return False
        if (obstacle := atomic.obstacle(source, target)) and self._options.method == "atomic":
            raise Failure(f"--method atomic is not possible: {obstacle}")
        return not obstacle

    def _mover(self, source: Peer, target: Peer) -> classic.ClassicMover:
        options = self._options
        return classic.ClassicMover(
            source, target, self._contents, allow_stall=options.allow_stall, prefer=options.prefer
        )

    def _move(
        self, source: Peer, target: Peer, slots: list[int], keys: list[int], done: int, total: int
    ) -> Iterator[Event]:
        self._note_slots(slots)
        if self._atomic(source, target):
            move = partial(atomic.move, source, target)
            most = atomic.TASK_RANGES if len(as_ranges(slots)) > atomic.TASK_RANGES else atomic.TASK_SLOTS
            windows = classic.windows(slots, keys, most, atomic.TASK_KEYS)
        else:
            move = partial(self._mover(source, target).move)
            windows = classic.windows(slots, keys, classic.WINDOW, classic.WINDOW_KEYS)
        label, moved = f"{source.name} to {target.name}", 0
        for window in windows:
            yield from move(window, Progress(label, done + moved, total, "slots", safe=False))
            moved += len(window)
            yield Progress(label, done + moved, total, "slots", _moved(source, target, slots[:moved], keys))
        # A node that takes slots before it has heard of the last move can leave the nodes with different maps.
        yield from agreement(self._keyspace)

    def _mend(self, fix: repair.Fix, change: Change) -> Iterator[Event]:
        slot, target = fix.slot, fix.target
        self._note_slots([slot])
        if source := fix.source:
            checks.require_fit(source, target, classic=False)
            names = source.server.call("CLUSTER", "GETKEYSINSLOT", slot, 10_000)
            self._contents.note(names, Scales(source.server).weigh(names))
            if (
                slot in self._contents.notable
                and (stall := self._stall(source, slot))
                and not self._options.allow_stall
            ):
                raise Failure(f"slot {slot} stays open, since {stall.subject} {stall.message}")
            yield from self._mover(source, target).move([slot], Progress(f"closing slot {slot}", safe=False))
        elif slot not in target.own.slots:
            classic.set_slots(target.server, [slot], "NODE", target.id)
        for peer in self.cluster.primaries:
            if (peer is not source and slot in (*peer.own.migrating, *peer.own.importing)) and peer.server.info(
                "replication"
            )["role"] == "master":
                classic.set_slots(peer.server, [slot], "STABLE")
        yield Progress(f"closing slot {slot}", so_far=[change, Tally(repaired=1)])

    def _note_slots(self, slots: Sequence[int]) -> None:
        self._record.ranges = [list(span) for span in as_ranges({*self._record.slots, *slots})]
        journal.save(self._target, self._record)

    def _table(
        self, weights: dict[str, float], owners: list[str], before: dict[str, float], after: list[str], load: list[int]
    ) -> Table:
        shares = planner.shares(after, load, weights)
        rows: list[list[Value]] = [
            [
                self.cluster.peers[node].name,
                f"{weight:g}",
                owners.count(node),
                before[node],
                after.count(node),
                shares[node],
            ]
            for node, weight in weights.items()
        ]
        return Table(
            "nodes",
            {
                "node": "text",
                "weight": "text",
                "slots": "count",
                "before": "bar",
                "slots_after": "count",
                "after": "bar",
            },
            rows,
        )

    def _verdict(self, owners: list[str], load: list[int], weights: dict[str, float], *, reachable: bool) -> Events:
        shares, by, peers = planner.shares(owners, load, weights), self._options.by, self.cluster.peers
        worst = max((node for node in weights if weights[node]), key=lambda node: abs(shares[node] - 1))
        fullest = max(shares[node] for node in weights if weights[node])
        yield Tally(fullest_permille=round(fullest * 1000))
        for node in weights:
            if not weights[node] and (left := owners.count(node)):
                yield Finding("not-drained", "critical", peers[node].name, f"big keys pin {count(left, 'slot')} here")
        if abs(shares[worst] - 1) * 100 <= self._options.threshold + 1e-6:
            return
        heaviest = max(range(SLOTS), key=load.__getitem__)
        part = load[heaviest] / sum(load)
        if reachable:
            cause = "the load has shifted during the move; run it again"
        elif part * sum(weights.values()) * 100 > self._options.threshold:
            keys = peers[owners[heaviest]].server.call("CLUSTER", "GETKEYSINSLOT", heaviest, 1)
            example = f", such as {show(keys[0])}," if keys else ""
            cause = f"the keys of slot {heaviest}{example} make {part:.0%} of all {by}, and a slot cannot be divided"
        else:
            cause = "big keys pin the slots that would have to move"
        yield Finding(
            "unbalanced", "warning", peers[worst].name, f"has {shares[worst]:.2f} times its share of {by}: {cause}"
        )


def _moved(source: Peer, target: Peer, slots: Sequence[int], keys: Sequence[int]) -> list[Effect]:
    moving = sum(map(keys.__getitem__, slots))
    subject = f"{count(len(slots), 'slot')} with {count(moving, 'key')} ({_spans(slots)})"
    return [Change(subject, source.name, target.name), Tally(slots=len(slots), keys=moving)]


def _spans(slots: Sequence[int]) -> str:
    ranges = as_ranges(slots)
    return ", ".join(f"{first}-{last}" if first < last else str(first) for first, last in ranges[:6]) + ", ..." * (
        len(ranges) > 6
    )
