"""Which slots should move where. A pure function of owners, loads and weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from remedis.keyspace.cluster import as_ranges

# Aim inside the threshold, so that ordinary traffic does not undo the balance at once.
_AIM = 0.8
_MAX_ROUNDS = 30
_HEAVY = 8  # times the mean of its node's slots: worth a range of its own
_BRIDGE = 16  # empty slots that go along to keep a range whole


@dataclass(frozen=True)
class SlotPlan:
    """The owner that each slot is to have, and whether that meets the threshold."""

    owners: list[str]  # by slot
    balanced: bool

    def moves(self, before: Sequence[str]) -> dict[tuple[str, str], list[int]]:
        """Return the slots to move, by the ids of source and target. `before` has each slot's present owner.

        A node that swaps all its slots for others takes before it gives, since without a slot it turns into a replica.
        """
        moves: dict[tuple[str, str], list[int]] = {}
        for slot, pair in enumerate(zip(before, self.owners, strict=True)):
            if pair[0] != pair[1]:
                moves.setdefault(pair, []).append(slot)
        keepers = {owner for owner, planned in zip(before, self.owners, strict=True) if owner == planned}
        must_wait = set(self.owners) - keepers
        pending = sorted(moves, key=lambda pair: pair[0])
        ordered = {}
        while pending:
            pending.remove(pair := next((pair for pair in pending if pair[0] not in must_wait), pending[0]))
            must_wait.discard(pair[1])
            ordered[pair] = moves[pair]
        return ordered


def shares(owners: Sequence[str], loads: Sequence[float], weights: Mapping[str, float]) -> dict[str, float]:
    """Return each node's load divided by its fair share, so that 1.0 is even.

    `owners` and `loads` are by slot. A node of weight 0 is measured as if it had weight 1.
    """
    totals = dict.fromkeys(weights, 0.0)
    for owner, load in zip(owners, loads, strict=True):
        totals[owner] += load
    unit = sum(loads) / sum(weights.values())
    return {node: total / (unit * (weights[node] or 1)) if unit else 0.0 for node, total in totals.items()}


def plan(
    owners: Sequence[str],
    loads: Sequence[float],
    weights: Mapping[str, float],
    threshold: float,
    pinned: Collection[int] = (),
) -> SlotPlan:
    """Return a SlotPlan with each slot's owner after as few moves as it finds to even out the load.

    `owners` and `loads` are by slot, and `weights` by node id. `threshold` is the fraction by which a node may miss
    its fair share. A node of weight 0 is drained, and a slot in `pinned` stays where it is.
    The plan's `balanced` is False if it misses the threshold, or leaves a slot on a node of weight 0.
    """
    loads = loads if any(loads) else [1.0] * len(owners)
    best = _Assignment(owners, loads, weights, threshold, pinned)
    best.drain()
    while not best.balanced:
        trial = _Assignment(best.owners, loads, weights, threshold, pinned)
        for _ in range(_MAX_ROUNDS):
            if trial.balanced or not (trial.level() or trial.nudge()):
                break
        # Where the goal is out of reach, moving data is worth it only if the worst node gains clearly.
        if not trial.balanced and trial.worst > best.worst - threshold:
            break
        best = trial
    return SlotPlan(best.owners, best.balanced and not any(best.slots[node] for node in weights if not weights[node]))


class _Assignment:
    """Slots and their owners while a plan is worked out."""

    def __init__(
        self,
        owners: Sequence[str],
        loads: Sequence[float],
        weights: Mapping[str, float],
        threshold: float,
        pinned: Collection[int],
    ) -> None:
        """Index the slots by owner, and work out each node's fair load from `weights`, which is by node id.

        `owners` and `loads` are by slot. `threshold` is the fraction by which a node may miss its fair load.
        The slots in `pinned` never move.
        """
        self.owners = list(owners)
        self.loads = loads
        self.threshold = threshold
        self.pinned = pinned
        self.slots: dict[str, set[int]] = {node: set() for node in weights}
        self.load = dict.fromkeys(weights, 0.0)
        for slot, owner in enumerate(owners):
            self.slots[owner].add(slot)
            self.load[owner] += loads[slot]
        stuck = sum(loads[slot] for slot in pinned if not weights[owners[slot]])
        unit = (sum(loads) - stuck) / sum(weights.values())
        self.fair = {node: max(unit * weight, 1e-9) for node, weight in sorted(weights.items()) if weight}
        self._idle = not unit

    def share(self, node: str) -> float:
        """Return the node's load divided by its fair load: 1 when it is balanced."""
        return self.load[node] / self.fair[node]

    @property
    def worst(self) -> float:
        """How far the most uneven node is from its fair share, as a fraction of that share."""
        return 0.0 if self._idle else max(abs(self.share(node) - 1) for node in self.fair)

    @property
    def balanced(self) -> bool:
        """Whether every node is within the threshold of its fair share."""
        return self.worst <= self.threshold + 1e-9

    def drain(self) -> None:
        """Reassign the slots of the nodes of weight 0, except pinned ones, to the nodes with the most room."""
        for node in [node for node in sorted(self.slots) if node not in self.fair]:
            receiver = ""
            for slot, heavy in self._in_order(node, None):
                if heavy or not receiver or (self.loads[slot] and self.share(receiver) >= 1):
                    receiver = max(self.fair, key=lambda other: self.fair[other] - self.load[other])
                self._move(slot, receiver)

    def level(self) -> bool:
        """Reassign slots from the nodes above their fair share to those below it, and return whether any has moved.

        It moves just enough load to bring each node within the threshold. No node both gives and takes.
        """
        band = self.threshold * _AIM
        give, take = self._quotas(band)
        receivers = sorted(take, key=take.__getitem__)
        moved = False
        for donor in sorted(give, key=give.__getitem__, reverse=True):
            gap: list[int] = []
            last: int | None = None
            for slot, heavy in self._in_order(donor, receivers[-1] if receivers else None):
                if give[donor] <= 0 or not receivers or len(self.slots[donor]) <= len(gap) + 1:
                    break
                if not (load := self.loads[slot]):
                    gap = [*gap, slot] if len(gap) <= _BRIDGE else gap
                    continue
                receiver = receivers[-1]
                too_much = load > (give[donor] if heavy else self.load[donor] - self.fair[donor] * (1 - band))
                if not too_much and self.load[receiver] + load <= self.fair[receiver] * (1 + band):
                    bridged: list[int] = gap if last is not None and abs(slot - last) == len(gap) + 1 else []
                    for each in (*bridged, slot):
                        self._move(each, receiver)
                    give[donor] = give[donor] - load
                    take[receiver] = take[receiver] - load
                    last = slot
                    moved = True
                    if take[receiver] <= 0:
                        receivers.pop()
                gap = []
        return moved

    def nudge(self) -> bool:
        """Move one slot each from the fullest nodes to the emptiest, and return whether any has moved.

        It is for slots that are too coarse for `level`.
        """
        receivers = sorted(self.fair, key=self.share, reverse=True)
        moved = False
        for donor in list(receivers):
            if not receivers or self.share(donor) <= self.share(receiver := receivers[-1]):
                break
            if max(self.share(donor) - 1, 1 - self.share(receiver)) <= self.threshold:
                break
            # The load that would leave the two with equal shares. Anything below twice that brings them closer.
            even = (self.share(donor) - self.share(receiver)) / (1 / self.fair[donor] + 1 / self.fair[receiver])
            useful = [slot for slot in self._movable(donor) if 0 < self.loads[slot] < 1.999 * even]
            if useful and len(self.slots[donor]) > 1:
                self._move(min(useful, key=lambda slot: (abs(self.loads[slot] - even), slot)), receivers.pop())
                moved = True
        return moved

    def _quotas(self, band: float) -> tuple[dict[str, float], dict[str, float]]:
        """Return two maps by node: the load that each full node is to give, and that each light node is to take.

        Afterwards every node is within the fraction `band` of its fair share.
        """

        def beyond(sign: int, margin: float) -> dict[str, float]:
            """Return, by node, how much its load is above (`sign` 1) or below (`sign` -1) its fair load.

            Only the part beyond the fraction `margin` of that fair load counts. Nodes within it are left out.
            """
            excess = {node: sign * (self.load[node] - fair) - margin * fair for node, fair in self.fair.items()}
            return {node: amount for node, amount in excess.items() if amount > 0}

        def widened(sign: int, total: float) -> dict[str, float]:
            """Return, by node, the load to give (`sign` 1) or to take (`sign` -1), so that the sum reaches `total`.

            It searches for the widest margin, up to `band`, at which the amounts from `beyond` add up to that.
            """
            low, high = 0.0, band
            for _ in range(30):
                middle = (low + high) / 2
                low, high = (middle, high) if sum(beyond(sign, middle).values()) >= total else (low, middle)
            return beyond(sign, low)

        total = max(sum(beyond(sign, band).values()) for sign in (1, -1))
        return widened(1, total), widened(-1, total)

    def _in_order(self, donor: str, receiver: str | None) -> Iterator[tuple[int, bool]]:
        """Yield (slot, is_heavy) for a donor's movable slots, in the order in which to give them away.

        Heavy slots, those with many times the donor's mean load, come first. Then come whole ranges: first those that
        border on the slots of `receiver`, from that end, and short ones before long ones.
        """
        movable = self._movable(donor)
        limit = _HEAVY * self.load[donor] / max(1, len(self.slots[donor]))
        # In a sparse cluster every slot with a key would look heavy.
        limit = max(limit, self.load[donor] / 200)
        heavy = {slot for slot in movable if self.loads[slot] > limit}
        yield from ((slot, True) for slot in sorted(heavy, key=lambda slot: (-self.loads[slot], slot)))
        theirs = self.slots[receiver] if receiver else set()
        ranges = as_ranges(movable)
        for first, last in sorted(ranges, key=lambda r: (not {r[0] - 1, r[1] + 1} & theirs, r[1] - r[0])):
            slots = range(last, first - 1, -1) if last + 1 in theirs else range(first, last + 1)
            yield from ((slot, False) for slot in slots if self.owners[slot] == donor)

    def _movable(self, node: str) -> list[int]:
        """Return a node's slots that are not pinned to it."""
        return [slot for slot in self.slots[node] if slot not in self.pinned]

    def _move(self, slot: int, receiver: str) -> None:
        """Give a slot to another node, and update both nodes' loads."""
        donor, load = self.owners[slot], self.loads[slot]
        self.slots[donor].remove(slot)
        self.slots[receiver].add(slot)
        self.load[donor] -= load
        self.load[receiver] += load
        self.owners[slot] = receiver
