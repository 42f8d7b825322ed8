"""Closing slots that a move left open, or whose keys it left on two nodes."""

from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Progress, Tally
from remedis.framework.steps import Action
from remedis.keyspace.cluster import SLOTS, read_nodes
from remedis.keyspace.members import Member
from remedis.server.protocol import Command
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.journal import Transfer
from remedis.toolkit.groups.slots.nodes import count_keys, send_slot_commands, set_slots, spans


@dataclass(frozen=True)
class Fix:
    """The cure of one slot. With a `source` it finishes the move. Without, only the flags are wrong."""

    slot: int
    source: Member | None
    target: Member

    @property
    def has_stranded_keys(self) -> bool:
        """Whether the target has keys that no client could reach, since the source does not send clients there."""
        return bool(self.source and self.source.own.migrating.get(self.slot) != self.target.id)


def misinformed(cluster: Group) -> dict[Member, list[Command]]:
    """Return, by node, the SETSLOT commands that tell it the true owners of the slots that it imports.

    A node ignores gossip about a slot that it imports. After its source's failover, it takes the cluster for down
    until it is told.
    """
    owners = cluster.owners
    corrections: dict[Member, list[Command]] = {}
    for peer in cluster.primaries:
        believed = {slot: node.id for node in peer.nodes for slot in node.slots} if peer.own.importing else {}
        if wrong := [slot for slot in peer.own.importing if owners[slot] not in ("", peer.id, believed.get(slot))]:
            corrections[peer] = [("CLUSTER", "SETSLOT", slot, "NODE", owners[slot]) for slot in wrong]
    return corrections


@dataclass
class InformNode(Action):
    """Tell an importing node who has taken over from its source."""

    node: Member
    corrections: list[Command]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Send the node the CLUSTER SETSLOT NODE commands that tell it the true owners of the slots that it imports."""
        send_slot_commands(context.writable(self.node.server), self.corrections)
        yield Progress(f"telling {self.node.name} of a failover")


@dataclass
class CloseOnReplicas(Action):
    """Close slots that are open on a primary's replicas alone. They take SETSLOT only through their primary."""

    primary: Member
    slots: Sequence[int]

    def effects(self) -> Sequence[Effect]:
        """Return the change of these slots from open on a replica to closed, and a count of repaired slots."""
        subject = f"slots {spans(self.slots)}"
        return [Change(subject, f"open on a replica of {self.primary.name}", "closed"), Tally(repaired=len(self.slots))]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Send SETSLOT STABLE to the primary, which waits until its replicas have run it."""
        set_slots(context.writable(self.primary.server), self.slots, "STABLE")
        yield from self.effects()


def new_owners(cluster: Group, transfers: Sequence[Transfer]) -> dict[Member, list[int]]:
    """Return, by primary, the unowned slots that it is to get because a move's target has failed over.

    The target took those slots just before it failed, and the replica that took over had not heard of that.
    """
    owners = cluster.owners
    assigned: dict[Member, list[int]] = {}
    for transfer in transfers:
        unowned = [slot for slot in transfer.slots if not owners[slot]]
        holders = _holders(cluster, unowned)
        # A slot that is still with a dead source is for that node's replica to take.
        slots = [slot for slot in unowned if transfer.source not in holders[slot]]
        if slots and (successor := transfer.confirmed.successor(cluster)):
            shard = {transfer.confirmed.node, *transfer.confirmed.replicas}
            assigned.setdefault(successor, []).extend(slot for slot in slots if holders[slot] <= shard)
    return {peer: slots for peer, slots in assigned.items() if slots}


@dataclass
class AssignSlots(Action):
    """Give slots that no live node claims to one node."""

    cluster: Group
    owner: Member
    slots: Sequence[int]

    def effects(self) -> Sequence[Effect]:
        """Return the change of these slots from no owner to their new one, and their number as the count `repaired`."""
        return [Change(f"slots {spans(self.slots)}", "no owner", self.owner.name), Tally(repaired=len(self.slots))]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Give the slots to their new owner, first on that node and then on every other primary, and yield progress.

        The owner also gets CLUSTER BUMPEPOCH, so that its claim beats that of a dead node.
        """
        owner = self.owner
        for peer in sorted(self.cluster.primaries, key=lambda peer: peer is not owner):
            server = context.writable(peer.server)
            # Valkey waits for its replicas in each SETSLOT. A slot that a node has no owner for needs only a claim.
            nodes = read_nodes(server)
            known = {slot for node in nodes for slot in node.slots} | self.cluster.open_slots
            settled = {slot for node in nodes if node.id == owner.id for slot in node.slots} - self.cluster.open_slots
            free = [slot for slot in self.slots if slot not in known]
            if free and peer is owner:
                send_slot_commands(server, [("CLUSTER", "ADDSLOTS", *free)])
            for batch in context.session.batches(start=8).split(sorted(known.intersection(self.slots) - settled)):
                set_slots(server, batch, "NODE", owner.id)
                yield Progress(f"giving slots to {owner.name}", so_far=self.effects(), safe=False)
            if peer is owner:
                send_slot_commands(server, [("CLUSTER", "BUMPEPOCH")])  # so that its claim beats the dead node's
        yield Progress(f"giving slots to {owner.name}", so_far=self.effects(), safe=False)


def require_live_owners(cluster: Group) -> None:
    """Raise TransientError if a slot belongs to a node that is down.

    A slot is never taken from a node that is down, since its keys may come back with that node or its replica.
    """
    owners = cluster.owners
    holders = _holders(cluster, [slot for slot in range(SLOTS) if not owners[slot]])
    primaries = {peer.id for peer in cluster.primaries}
    if stuck := [slot for slot, nodes in holders.items() if nodes - primaries]:
        down = holders[stuck[0]] - primaries
        node = next(node for peer in cluster.primaries for node in peer.nodes if node.id in down)
        problem = f"slots {spans(stuck)} are with {node.host}:{node.port}, which is down"
        if any(peer.own.primary_id in down or peer.id in down for peer in cluster.by_id.values()):
            raise TransientError(f"{problem}, and no replica has taken over")
        raise TransientError(f"{problem}. Bring it back, or give it up with CLUSTER FORGET and run --repair")


def abandoned_slots(cluster: Group) -> list[int]:
    """Return the slots of which no primary knows an owner, a move or a key, as after CLUSTER FORGET of their node."""
    holders = _holders(cluster, [slot for slot, owner in enumerate(cluster.owners) if not owner])
    slots = {slot for slot, nodes in holders.items() if not nodes} - cluster.open_slots
    for peer in cluster.primaries if slots else ():
        for counts in count_keys(peer, sorted(slots)):
            slots -= {slot for slot, keys in counts.items() if keys}
    return sorted(slots)


def moves_to_silent_nodes(cluster: Group) -> str | None:
    """Return a warning if a slot is migrating to a node that does not answer, and no other node has keys of it.

    The keys that have moved are then on that node alone. Closing the slot makes them read as missing.
    """
    for source in cluster.primaries:
        for slot, node_id in source.own.migrating.items():
            others = (peer for peer in cluster.primaries if peer is not source)
            if node_id in cluster.by_id or any(counts[slot] for peer in others for counts in count_keys(peer, [slot])):
                continue
            target = cluster.find(node_id)
            return (
                f"slot {slot} was moving to {target.name if target else node_id}, which does not answer. Once the "
                "slot is closed, any keys that only that node has read as missing"
            )
    return None


def require_known_targets(cluster: Group, fixes: Sequence[Fix]) -> None:
    """Raise Failure if a fix would finish a move to a node that some primary has forgotten."""
    for target in {fix.target: None for fix in fixes if fix.source}:
        if peer := next(
            (each for each in cluster.primaries if target.id not in {node.id for node in each.nodes}), None
        ):
            raise Failure(
                f"{target.name} has keys of an open slot, and {peer.name} has forgotten it. Send {peer.name} CLUSTER "
                "MEET with its address, a minute or more after the CLUSTER FORGET, and run again"
            )


def _holders(cluster: Group, slots: Sequence[int]) -> dict[int, set[str]]:
    """Return, by slot, the nodes that any primary takes for its owner."""
    holders: dict[int, set[str]] = {slot: set() for slot in slots}
    if holders:
        for node in chain.from_iterable(peer.nodes for peer in cluster.primaries):
            for slot in holders.keys() & node.slots:
                holders[slot].add(node.id)
    return holders


def nodes_hiding_keys(cluster: Group) -> list[Member]:
    """Return the primaries whose release would not show keys in other nodes' slots, whether or not they have any."""
    return [peer for peer in cluster.primaries if hides_keys(peer)]


def hides_keys(node: Member) -> bool:
    """Return whether a node's release hides the keys of slots which are not its own, whether or not it has any.

    With its atomic migration, Redis began to hide the keys of a slot that the node neither owns nor imports.
    """
    return node.server.offers("cluster|migration")


@dataclass
class RevealHiddenKeys(Action):
    """Have each node that hides keys import each slot for a moment, and go on importing those in which it has keys."""

    cluster: Group
    suspects: Collection[int]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Set each suspect slot to IMPORTING on the primaries that hide keys, and count its keys there.

        A slot with keys stays open, and any other is closed at once. A node's own slots and open slots are skipped, and
        so are those of a dead node. Progress is yielded.
        """
        owners = self.cluster.owners
        primaries = {peer.id for peer in self.cluster.primaries}
        holders = _holders(self.cluster, [slot for slot in self.suspects if not owners[slot]])
        # A slot that is still with a dead node is for that node's replica to take.
        suspects = [slot for slot in sorted(self.suspects) if holders.get(slot, set()) <= primaries]
        for peer in nodes_hiding_keys(self.cluster):
            flagged = {*peer.own.importing, *peer.own.migrating}
            slots = [slot for slot in suspects if owners[slot] != peer.id and slot not in flagged]
            anyone = min(primaries - {peer.id}, default=peer.id)  # IMPORTING needs a source, also where none owns it
            for batch in peer.server.session.batches(start=16, limit=256).split(slots):
                opening = {slot: ("CLUSTER", "SETSLOT", slot, "IMPORTING", owners[slot] or anyone) for slot in batch}
                probes = [
                    (opening[slot], ("CLUSTER", "COUNTKEYSINSLOT", slot), ("CLUSTER", "SETSLOT", slot, "STABLE"))
                    for slot in batch
                ]
                counts = send_slot_commands(context.writable(peer.server), list(chain.from_iterable(probes)))[1::3]
                if holding := list(compress(opening.values(), counts)):
                    send_slot_commands(context.writable(peer.server), holding)
                yield Progress(f"looking for hidden keys on {peer.name}")


def diagnose(cluster: Group, suspects: Collection[int]) -> Generator[Event, None, list[Fix]]:
    """Return a Fix for each open slot, and each slot in `suspects` that has no owner or has keys on another node.

    Nothing is changed, and progress is yielded. It never picks an owner by counting keys: every key is kept.
    """
    owners = cluster.owners
    slots = sorted({*suspects, *cluster.open_slots})
    strays: dict[int, list[Member]] = {}
    for peer in cluster.primaries:
        for counts in count_keys(peer, [slot for slot in slots if owners[slot] != peer.id]):
            for slot in filter(counts.__getitem__, counts):
                strays.setdefault(slot, []).append(peer)
            yield Progress(f"looking for stray keys on {peer.name}")
    unclaimed = _holders(cluster, [slot for slot in slots if not owners[slot]])
    return [
        _fix(cluster, slot, cluster.by_id.get(owners[slot]), strays.get(slot, []), unclaimed.get(slot, ()))
        for slot in sorted({*strays, *cluster.open_slots, *unclaimed})
    ]


def without_last_slots(fixes: Sequence[Fix]) -> list[Fix]:
    """Return the fixes, except those whose source would be left without any slot once all the fixes are made.

    Such a node becomes a replica, which erases any keys that it has in the slots of the other fixes.
    """
    leaving = {fix.slot for fix in fixes if fix.source}
    return [fix for fix in fixes if not (fix.source and leaving.issuperset(fix.source.own.slots))]


def _neighbour(cluster: Group, slot: int, believed: Collection[str]) -> Member:
    """Choose the primary that is to own a slot without keys: the one that has the nearest slot.

    A node in `believed`, the ids that some primary takes for the slot's owner, comes first.
    """

    def distance(peer: Member) -> int:
        """Return how far the slot is from the nearest end of this primary's ranges, or SLOTS if it has none."""
        return min((abs(slot - end) for span in peer.own.ranges for end in span), default=SLOTS)

    return min(cluster.primaries, key=lambda peer: (peer.id not in believed, distance(peer)))


def _fix(cluster: Group, slot: int, owner: Member | None, strays: list[Member], believed: Collection[str]) -> Fix:
    """Return the Fix for a slot: move it from `owner` to the node that it is migrating to, or that has keys in it.

    If there is no such node, the owner keeps it. An unowned slot goes to the node that has keys in it or imports it, or
    else to the owner of the nearest slot. If several fit for that, raise Failure. `strays` are the non-owners that have
    keys in it. `believed` are the ids that some primary takes for its owner.
    """
    importers = [peer for peer in cluster.primaries if slot in peer.own.importing and peer is not owner]
    if not owner:  # the source was told that the move is over, and the target was not
        if len(candidates := strays or importers or [_neighbour(cluster, slot, believed)]) != 1:
            raise Failure(
                f"no node claims slot {slot}, and it is not clear which should; assign it with CLUSTER SETSLOT"
            )
        return Fix(slot, None, candidates[0])
    # While both flags are up, a client can make a key on the target at any moment, so the only safe way is on.
    under_way = [peer for peer in importers if owner.own.migrating.get(slot) == peer.id]
    return Fix(slot, owner, (under_way or strays)[0]) if under_way or strays else Fix(slot, None, owner)
