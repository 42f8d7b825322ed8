"""Plans a new cluster: which hosts are primaries, with which slots and replicas. It does no I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from remedis.core.errors import UsageError
from remedis.core.text import count
from remedis.keyspace.cluster import SLOTS

Machines = Mapping[str, str]  # by host, in the inventory's order


@dataclass(frozen=True)
class NewShard:
    """A primary with its slots, both ends included, and its replicas."""

    primary: str
    slots: tuple[int, int]
    replicas: Sequence[str]


def plan_layout(machines: Machines, replicas: int) -> list[NewShard]:
    """Divide the hosts into shards, each with one primary, `replicas` replicas and an equal range of slots.

    `machines` maps each host to its machine. Each shard, and the primaries, are spread over as many as possible.
    Raise UsageError if hosts are left over.
    """
    number, left_over = divmod(len(machines), replicas + 1)
    if left_over:
        raise UsageError(
            f"--replicas {replicas} takes {replicas + 1} hosts for each primary, which does not divide the "
            f"{count(len(machines), 'selected host')}"
        )
    sizes = Counter(machines.values())
    order = [machine for machine, _ in sizes.most_common()]
    # Dealt out like cards, two hosts of a machine meet in a shard only if it has more hosts than there are shards.
    deck = sorted(machines, key=lambda name: order.index(machines[name]))
    hands = [deck[first::number] for first in range(number)]
    primaries = _spread_primaries(hands, machines)
    followed = {name: primary for hand, primary in zip(hands, primaries, strict=True) for name in hand}
    return stated_layout({name: followed[name] for name in machines})


def stated_layout(followed: Mapping[str, str]) -> list[NewShard]:
    """Return shards with equal ranges of slots, from a map of each host to its primary. A primary maps to itself.

    Raise UsageError if a host follows one that is no primary in the map.
    """
    primaries = [name for name, primary in followed.items() if name == primary]
    for name, primary in followed.items():
        if primary not in primaries:
            raise UsageError(f"{name} has redis_replica_of={primary}, which is none of the selected primaries")
    return [
        NewShard(
            primary,
            (SLOTS * index // len(primaries), SLOTS * (index + 1) // len(primaries) - 1),
            [name for name in followed if followed[name] == primary != name],
        )
        for index, primary in enumerate(primaries)
    ]


def _spread_primaries(hands: Sequence[Sequence[str]], machines: Machines) -> list[str]:
    """Return one host of each shard as its primary, with as few primaries on one machine as possible.

    `hands` has the hosts of each shard. If most primaries share a machine, its loss leaves too few to elect new ones.
    """
    chosen: dict[int, str] = {}
    most = 1

    def choose(shard: int, tried: set[str]) -> bool:
        """Put a primary for this shard in `chosen`, and return whether a machine had room for it.

        A machine has room for `most` primaries. Another shard's primary may be moved to make room. `tried` has the
        machines that this search has visited, and is added to.
        """
        loads = Counter(machines[name] for other, name in chosen.items() if other != shard)
        for name in sorted(hands[shard], key=lambda name: loads[machines[name]]):
            if (machine := machines[name]) in tried:
                continue
            tried.add(machine)
            rivals = [other for other, primary in chosen.items() if machines[primary] == machine]
            if len(rivals) < most or any(choose(rival, tried) for rival in rivals):
                chosen[shard] = name
                return True
        return False

    for shard in range(len(hands)):
        while not choose(shard, set()):
            most += 1
    return [chosen[shard] for shard in range(len(hands))]
