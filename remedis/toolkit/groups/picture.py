"""The picture of a group: its members, their links, and what each Sentinel and cluster node believes.

A group is a primary with its replicas, or a cluster. The picture takes nothing for granted, so it can also hold a
group with no primary, with two, or with members that are down.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from remedis.core.errors import TransientError
from remedis.keyspace.cluster import SLOTS, Node
from remedis.keyspace.members import Address, Member, address_in
from remedis.toolkit.groups.planner import UNKNOWN, Holding, Role
from remedis.toolkit.groups.sentinels import Entry, Sentinel, is_down


@dataclass(frozen=True, eq=False)
class Group:
    """A group at one moment. It sends nothing to a server."""

    members: Mapping[str, Member]  # by name
    is_cluster: bool
    sentinels: Sequence[Sentinel] = ()
    # Whom an address stands for, by the name of the server or Sentinel that uses it.
    names: Mapping[tuple[str, Address], str] = field(default_factory=dict)
    clones: Sequence[Member] = ()  # further servers with the node id of a member

    def member(self, name: str) -> Member:
        """Return the member with this name. Raise TransientError if it is missing, as it can be during a restart."""
        if name not in self.members:
            raise TransientError(f"{name} does not answer")
        return self.members[name]

    def find(self, word: str) -> Member | None:
        """Return the member with this name, address or node id."""
        for member in self.members.values():
            has_address = not member.node or member.node.has_address
            if word in (member.name, has_address and member.host.endpoint.address, member.node and member.id):
                return member
        return None

    @cached_property
    def live(self) -> list[Member]:
        """The members that answer."""
        return [member for member in self.members.values() if member.connection]

    @cached_property
    def by_id(self) -> dict[str, Member]:
        """The members that answer, by node id or run id."""
        return {member.id: member for member in self.live}

    @cached_property
    def primaries(self) -> list[Member]:
        """The members that answer, and call themselves primaries."""
        return [member for member in self.live if (member.node or member).is_primary]

    @property
    def absent(self) -> list[Member]:
        """The members that do not answer. Loading ones are left out, and so are the old entries of replaced nodes."""
        return [each for each in self.members.values() if not (each.connection or each.is_loading or is_ghost(each))]

    def primary_of(self, member: Member) -> str | None:
        """Return the name of the server that a member follows: None for a primary, and UNKNOWN if that is no member."""
        if member.is_primary:
            return None
        if member.node:
            followed = (other for other in self.members.values() if other.id == member.own.primary_id)
            return next((other.name for other in followed), UNKNOWN)
        if "master_host" in member.info:
            return self.names.get((member.name, member.followed_address), UNKNOWN)
        listing = (namer for (namer, _), name in self.names.items() if name == member.name and namer in self.members)
        leading = (self.members[name] for name in listing if self.members[name].has_replicas)
        # The middle of a chain names its primary too.
        above = (each for each in leading if "master_host" not in each.info or self.primary_of(each) != member.name)
        return next((each.name for each in above), UNKNOWN)

    def replicas_of(self, primary: Member) -> list[Member]:
        """Return the members that answer, and follow this one directly."""
        return [member for member in self.live if self.primary_of(member) == primary.name]

    def chain_below(self, top: Member) -> list[Member]:
        """Return the members that answer and follow this one at any depth. Its full sync gives them one too."""
        chain = [top]
        for member in chain:
            chain += [each for each in self.replicas_of(member) if each not in chain]
        return chain[1:]

    def roles(self) -> dict[str, Role]:
        """Return each member's Role by name: whom it follows, its health, priority, release and data."""
        return {name: self._role(member) for name, member in self.members.items()}

    @property
    def live_sentinels(self) -> list[Sentinel]:
        """The Sentinels that answer."""
        return [sentinel for sentinel in self.sentinels if sentinel.connection]

    @property
    def sentinels_needed(self) -> int:
        """How many Sentinels a failover needs: the quorum or a majority of all known ones, whichever is more."""
        quorums = (int(sentinel.primary["quorum"]) for sentinel in self.live_sentinels)
        voters = max([len(self.sentinels), *(len(sentinel.others) + 1 for sentinel in self.sentinels)])
        return max([voters // 2 + 1, *quorums])

    def named_in(self, sentinel: Sentinel, entry: Entry) -> str:
        """Return the name of the member that one of a Sentinel's entries is about, or else the entry's address."""
        address = address_in(entry)
        return self.names.get((sentinel.name, address), f"{address[0]}:{address[1]}")

    def believed_primary(self, sentinel: Sentinel) -> str:
        """Return the name of the server that a Sentinel takes for the primary."""
        return self.named_in(sentinel, sentinel.primary)

    def known_to(self, sentinel: Sentinel) -> dict[str, Entry]:
        """Return a Sentinel's entry for each server that it watches, by the server's name.

        If it has two entries for one server, the one that is not down counts.
        """
        replicas = sorted(sentinel.replicas, key=is_down, reverse=True)
        return {self.named_in(sentinel, entry): entry for entry in (*replicas, sentinel.primary)}

    @property
    def is_failing_over(self) -> bool:
        """Whether a Sentinel is in a failover, and knows a live replica. Without one, its failover is in vain."""
        live = {member.name for member in self.live}
        busy = (sentinel for sentinel in self.live_sentinels if sentinel.is_failing_over)
        return any(self.named_in(sentinel, entry) in live for sentinel in busy for entry in sentinel.replicas)

    def is_watched(self, name: str) -> bool:
        """Return whether a live Sentinel knows this member. In a group without a live Sentinel, return True."""
        return not self.live_sentinels or any(name in self.known_to(sentinel) for sentinel in self.live_sentinels)

    @property
    def named_primary(self) -> str | None:
        """The name of the server that over half of the live Sentinels take for the primary, or None."""
        votes = Counter(map(self.believed_primary, self.live_sentinels))
        return next((name for name, number in votes.items() if 2 * number > votes.total()), None)

    @cached_property
    def owners(self) -> list[str]:
        """The id of the node that claims each slot, or '' where none does."""
        owners = [""] * SLOTS
        for primary in self.primaries:
            for first, last in primary.own.ranges:
                owners[first : last + 1] = [primary.id] * (last - first + 1)
        return owners

    @property
    def open_slots(self) -> set[int]:
        """The slots that some primary is migrating or importing."""
        return {slot for primary in self.primaries for slot in (*primary.own.migrating, *primary.own.importing)}

    def open_on_replicas_alone(self, primary: Member) -> set[int]:
        """Return the slots that a replica of this primary is migrating or importing, while the primary is not.

        Valkey runs SETSLOT on the replicas first, and never on the primary if its client leaves meanwhile. Once
        promoted, such a replica sends clients to a node that sends them back.
        """
        marks = (replica.own for replica in self.replicas_of(primary) if replica.nodes)
        slots = {slot for node in marks for slot in (*node.migrating, *node.importing)}
        return slots.difference(primary.own.migrating, primary.own.importing)

    def is_dead(self, member: Member) -> bool:
        """Return whether a node does not answer us, and every live node also sees it as failing or has no link to it.

        One that is loading, or that refuses us, is not dead.
        """
        seen = [node for other in self.live for node in other.nodes if node.id == member.id]
        is_alive = member.connection or member.is_loading or member.refuses_us
        return not is_alive and all(node.failing or not node.linked for node in seen)

    def disagreement(self) -> str | None:
        """Return a message on the first live node or Sentinel with a wrong view of roles or slots, or None.

        A Sentinel in the middle of a failover counts too.
        """
        for member in self.live if self.is_cluster else ():
            seen = {node.id: node for node in member.nodes}
            for other in self.live:
                if not (node := seen.get(other.id)) or _claim(node) != _claim(other.own) or node.failing:
                    return f"{member.name} has not heard the news of {other.name}"
        for sentinel in self.live_sentinels:
            if sentinel.is_failing_over:
                return f"{sentinel.name} is in the middle of a failover"
            if (believed := self.believed_primary(sentinel)) not in (primary.name for primary in self.primaries):
                return f"{sentinel.name} takes {believed} for the primary"
        return None

    def _role(self, member: Member) -> Role:
        """Return a member's Role for the planner: whom it follows, its health, priority, release and data."""
        primary, node = self.primary_of(member), member.node
        priority = int(member.info.get("slave_priority", 100))
        return Role(
            member.name,
            member.host.location if member.connection or not node or node.has_address else "unknown",
            primary,
            healthy=member.is_healthy,
            serves=bool(not node or node.ranges or primary),
            shard=(primary or member.name) if node else "",
            priority=(1000 if "nofailover" in node.flags else 100) if node else priority,
            diverged=bool(primary and int(member.info.get("unexpected_error_replies", 0))),
            release=member.server.release if member.connection else None,
            holding=_holding(member, primary) if member.connection else None,
        )


def _holding(member: Member, primary: str | None) -> Holding:
    """Return a server's key count and replication positions. `primary` is the name of the server that it follows.

    A linked replica of another group counts no keys.
    """
    info = member.info
    own = member.replication_id, member.offset
    earlier = [(history, int(info["second_repl_offset"]) - 1) for history in member.histories[1:]]
    if member.is_primary or member.is_detached:
        return Holding(member.keys, (own, *earlier))
    if primary == UNKNOWN and member.is_healthy:
        return Holding(0, (own,))  # all that it has is a copy of another group's data
    return Holding(member.keys, (own, *earlier), _positions(member))


def _positions(member: Member) -> tuple[tuple[str, int], ...]:
    """Return the pairs of replication id and offset at which a server's data stands now.

    A primary without a backlog has none, since it does not count its writes.
    """
    info = member.info
    offset = member.offset
    is_counting = info.get("repl_backlog_active") == "1"  # without a backlog, a primary does not count its writes
    if not is_counting and (member.is_primary or member.is_detached):
        return ()
    has_not_moved = is_counting and int(info["second_repl_offset"]) - 1 == offset
    earlier = member.histories[1:] if has_not_moved else []
    return tuple((history, offset) for history in (member.replication_id, *earlier))


def has_every_write_of(holder: Member, other: Member) -> bool:
    """Return whether replication ids and offsets show that `holder` has received all that `other` holds now."""
    reached = dict(_holding(holder, None).reached)
    return any(offset <= reached.get(history, -1) for history, offset in _positions(other))


def may_lose_keys(replica: Member, primary: Member) -> bool:
    """Return whether a replica may hold a key that it would lose by following this primary.

    A replica with keys is safe only if both are at the same replication id and offset, it has no more keys, and neither
    is a writable replica. A primary that is ahead proves nothing, since a later write may be a FLUSHALL.
    """
    is_level = {*_positions(replica)} & {*_positions(primary)} and primary.keys >= replica.keys
    return bool(replica.keys) and (either_takes_own_writes(replica, primary) or not is_level)


def is_only_behind(replica: Member, primary: Member) -> bool:
    """Return whether a replica's data looks like just an earlier state of the primary's, which --accept-loss may drop.

    It does if it has at most twice the primary's keys, and neither is a writable replica.
    With more keys, it may be a copy from before a flush.
    """
    return not either_takes_own_writes(replica, primary) and replica.keys <= 2 * primary.keys


def takes_own_writes(replica: Member) -> bool:
    """Return whether clients may write to a replica. No offset counts those writes."""
    return not replica.node and replica.info.get("slave_read_only", replica.info.get("replica_read_only")) == "0"


def either_takes_own_writes(replica: Member, primary: Member) -> bool:
    """Return whether a replica, or the one that is to be its primary, is writable. Their offsets then prove nothing."""
    return takes_own_writes(replica) or takes_own_writes(primary)


def is_ghost(member: Member) -> bool:
    """Return whether a member is only a stale entry in CLUSTER NODES, with no address and no slots.

    Such an entry is left when a new node takes an old one's address.
    """
    return bool(member.node and not member.node.has_address and not member.node.ranges)


def _claim(node: Node) -> object:
    """Return what all nodes must agree on about a node: its primary, its slots, and its epoch if it has slots."""
    return node.primary_id, node.ranges, node.epoch if node.ranges else None
