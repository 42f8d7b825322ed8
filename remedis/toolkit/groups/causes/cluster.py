"""Causes in a cluster: nodes that have lost each other, shards without a primary, and what others have left behind."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from remedis.core.errors import CommandError
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext
from remedis.keyspace.cluster import SLOTS, Node, read_nodes
from remedis.keyspace.members import Address, Member
from remedis.toolkit.groups.causes.cause import Cause
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.slots.bus import bus_address, out_of_touch
from remedis.toolkit.groups.slots.claims import lost_claims
from remedis.toolkit.groups.slots.nodes import spans
from remedis.toolkit.groups.slots.repair import abandoned_slots, moves_to_silent_nodes
from remedis.toolkit.groups.successor import libraries_of

_OUTAGE = ("cluster-down", "writes-refused", "node-down", "replica-lag", "no-replica", "open-slots", "ghost-node")
_MOST_SILENCE = 15  # seconds; an idle primary pings its replicas every ten


def cloned_nodes(cluster: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield a `split-brain` cause for each pair of servers with one node id, as after a copy of nodes.conf.

    The cluster takes the two for one node, and never parts them.
    """
    for clone in cluster.clones:
        one, other = sorted([clone.name, cluster.by_id[clone.id].name])
        evidence = (
            f"{one} and {other} are two servers with one node id, as after a copy of nodes.conf. As primaries, both "
            "take writes for the same slots. Choose the one that is to go, send it SAVE and stop it. Keep its dump for "
            "`remedis restore --rdb`, and start it again only without its data and its nodes.conf"
        )
        # Their cures go by node id, and so might act on the wrong one of the two.
        explains = ("moved-nodes", "majority-lost", "no-primary", "open-slots", "ghost-node")
        yield Cause("split-brain", clone.name, evidence, explains, task=None)


def moved_nodes(cluster: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield one `moved-nodes` cause if there are two nodes that each look for the other at an old address.

    If only one of the two is wrong, the other tells it the new address, so that is no cause.
    The cure needs --accept-loss if a node would erase keys once they meet.
    """
    missed = {member: out_of_touch(member, cluster.live) for member in cluster.live if cluster.is_cluster}
    apart = [(one, other) for one, other in combinations(missed, 2) if other in missed[one] and one in missed[other]]
    addresses = {member: bus_address(member)[:2] for member in {member for pair in apart for member in pair}}

    def old_address(seeker: Member, sought: Member) -> Address | None:
        """Return the outdated host and port that `seeker` has for `sought` in its CLUSTER NODES.

        Return None if it has no entry for that node, if the entry is current, or if a third node reaches it there.
        """
        lines = [(each, node) for each in cluster.live for node in each.nodes if node.id == sought.id]
        if not (line := next((node for each, node in lines if each is seeker), None)):
            return None
        address = line.host, line.port
        # The bus may use another network than we do. An address by which a third node has it is not old.
        is_in_use = any(
            each is not sought and sought not in missed[each] and (node.host, node.port) == address
            for each, node in lines
        )
        is_current = line.host == addresses[sought][0] and line.bus_port == sought.own.bus_port
        return None if is_in_use or is_current else address

    if not (moved := [(one, other) for one, other in apart if old_address(one, other) and old_address(other, one)]):
        return
    seeker, sought = moved[0]
    host, port = old_address(seeker, sought) or ("", 0)
    belief = f"looks for {sought.name} at {host}:{port}" if port else f"has found another node where {sought.name} was"
    evidence = (
        f"{count(len({member for pair in moved for member in pair}), 'node')} have new addresses, and do not find each "
        f"other: {seeker.name} {belief}, but the node with that id is at {sought.host.endpoint.address}"
    )
    harms = [claim.harm for claim in lost_claims(cluster) if claim.keys_at_stake]
    flags = {"accept_loss": True, "check": True} if harms else {}
    explains = [*_OUTAGE, "moved-nodes", "majority-lost", "no-primary"]
    yield Cause("moved-nodes", seeker.name, ". Once they meet, ".join([evidence, *harms[:1]]), explains, flags=flags)


def mixed_up_epochs(cluster: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield a `moved-nodes` cause for the first primary whose config epoch another node believes to be too high."""
    for primary, other in overrated_epochs(cluster)[:1]:
        evidence = (
            f"{other.name} has a higher epoch for {primary.name} than that node has, as happens when nodes trade "
            "addresses. It would refuse its vote in a failover of that shard"
        )
        yield Cause("moved-nodes", primary.name, evidence, severity="warning")


def lost_shards(cluster: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield one cause, `no-primary` or `majority-lost`, if primaries are gone and their replicas have lost them.

    Where `repair` can cure it, `details` has the names of those primaries.
    """
    gone, voters = lost_primaries(cluster), slot_owners(cluster)
    if not (replaceable := [primary for primary in gone if _is_lost_to_its_replicas(cluster, primary)]):
        return
    names, flags = [primary.name for primary in replaceable], {"accept_loss": True, "check": True}
    replicas = [replica for primary in replaceable for replica in cluster.replicas_of(primary)]
    beliefs = first_few([f"{replica.name} has lost {cluster.primary_of(replica)}" for replica in replicas])
    if has_majority(cluster):
        bars = [bar_to_election(replica) for replica in replicas]
        outlook = f"No election is to be expected: {bars[0]}" if all(bars) else "The cluster has yet to elect another"
        if not has_votes(cluster, replaceable[0]):
            outlook = f"No election is to be expected: too few primaries still know {names[0]}"
        evidence = f"slots {spans(_unserved(cluster, replaceable))} have no primary: {beliefs}. {outlook}"
        yield Cause("no-primary", names[0], evidence, _OUTAGE, flags=flags, details=names)
        return
    evidence = f"{len(gone)} of {len(voters)} primaries are gone, and an election needs the votes of most: {beliefs}"
    if 2 * (len(gone) - len(replaceable)) < len(voters):
        yield Cause("majority-lost", names[0], evidence, _OUTAGE, flags=flags, details=names)
    else:
        alone = first_few([primary.name for primary in gone if primary not in replaceable])
        evidence += f". No replica can stand in for {alone}. Bring those shards back, or list their new addresses"
        yield Cause("majority-lost", names[0], evidence, _OUTAGE, task=None)


def open_slots(cluster: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield one `open-slots` cause if slots are open on a primary or on a replica alone, or if no node claims some.

    `rebalance --repair` cures it. If their keys may be on a forgotten node, it takes `repair --accept-loss`, and
    `details` has those slots.
    """
    if not cluster.is_cluster:
        return
    # A node that answers has the last word on its own slots. The others do not notice when it drops one.
    lines = [node for each in cluster.live for node in each.nodes if node.id == each.id or node.id not in cluster.by_id]
    assigned = {span for node in lines for span in node.ranges}
    unassigned = SLOTS - len({slot for first, last in assigned for slot in range(first, last + 1)})
    if slots := sorted(cluster.open_slots):
        holder = next(primary for primary in cluster.primaries if primary.own.migrating or primary.own.importing)
        evidence = f"{count(len(slots), 'slot')} open, such as {slots[0]}; unless a move is running, it was cut off"
    elif marked := next(filter(cluster.open_on_replicas_alone, cluster.primaries), None):
        holder = marked
        slots = sorted(cluster.open_on_replicas_alone(marked))
        evidence = f"slots {spans(slots)} are open on its replica alone, and would take no new keys after a failover"
    elif 0 < unassigned < SLOTS and len(cluster.members) > 1:
        holder, evidence = cluster.live[0], f"no node claims {count(unassigned, 'slot')}"
    else:
        return
    if abandoned := abandoned_slots(cluster):
        evidence += f". The keys of slots {spans(abandoned)} may be on a node that the cluster has forgotten"
    if warning := moves_to_silent_nodes(cluster):
        evidence += f". Also, {warning}"
    if abandoned or warning:
        flags = {"accept_loss": True, "check": True}
        yield Cause("open-slots", holder.name, evidence, flags=flags, severity="warning", details=abandoned)
    else:
        yield Cause("open-slots", holder.name, evidence, task="rebalance", flags={"repair": True}, severity="warning")


def retired_nodes(cluster: Group, context: PlanContext) -> Iterator[Cause]:
    """Yield one `ghost-node` cause for the dead nodes that will not return, with their names in `details`.

    Yield none if one of them has slots or replicas. Yield none either while another node is down and may return,
    since its gossip would bring the forgotten nodes back.
    """
    absent = [member for member in cluster.members.values() if not member.connection]
    if cluster.is_cluster and absent and all(is_retired(cluster, member, context) for member in absent):
        # Forgetting a node also closes the slots that are moving to it.
        if any(member.own.ranges or cluster.replicas_of(member) for member in absent) or moves_to_silent_nodes(cluster):
            return
        names = [member.name for member in absent]
        evidence = f"the cluster still counts {first_few(names)}, which is gone and owns no slots"
        flags = {"dead": True}
        yield Cause("ghost-node", names[0], evidence, ["ghost-node"], "remove-node", flags, "warning", names)


def functions_differ(cluster: Group, _: PlanContext) -> Iterator[Cause]:
    """Yield a cause for each library of functions that some primaries lack, or that has different code on them.

    Where it is only lacking, `details` has its name, its code and the primaries that lack it.
    """
    try:
        held = {each: libraries_of(each) for each in cluster.primaries if cluster.is_cluster and each.is_healthy}
    except CommandError as refusal:
        if refusal.forbidden:
            return
        raise
    for library in sorted({name for libraries in held.values() for name in libraries}):
        versions = {libraries[library]: primary for primary, libraries in held.items() if library in libraries}
        lacking = [primary.name for primary, libraries in held.items() if library not in libraries]
        (code, holder), *others = versions.items()
        name = library.decode(errors="replace")
        if others:
            evidence = (
                f"{holder.name} and {others[0][1].name} have different code in the library {name}. Only you know which "
                "is right: send it to each primary with FUNCTION LOAD REPLACE"
            )
            yield Cause("functions-differ", holder.name, evidence, task=None, severity="warning")
        elif lacking:
            evidence = f"FCALL fails for the keys of {first_few(lacking)}: {holder.name} has the library {name}"
            evidence += ", and functions do not replicate between shards"
            yield Cause("functions-differ", lacking[0], evidence, severity="warning", details=(library, code, lacking))


def slot_owners(cluster: Group) -> list[Member]:
    """Return the primaries that have a vote: those with slots, by their own word or else by that of any other node."""
    away = [member for member in cluster.members.values() if member.node and not member.connection]
    return [each for each in cluster.primaries if each.node and each.own.ranges] + [
        member for member in away if _unserved(cluster, [member])
    ]


def lost_primaries(cluster: Group) -> list[Member]:
    """Return the owners of slots that do not answer us, and that no live node hears from."""
    silent = [owner for owner in slot_owners(cluster) if not (owner.connection or owner.is_loading or owner.refuses_us)]
    return [
        owner
        for owner in silent
        if all(node.failing or node.awaits_pong or not node.linked for node in _lines_about(cluster, owner))
    ]


def is_given_up(cluster: Group, member: Member) -> bool:
    """Return whether a member does not answer us, and every live node flags it as failing in CLUSTER NODES.

    A node does so once it has missed the member for its whole cluster-node-timeout.
    """
    return cluster.is_dead(member) and all(node.failing for node in _lines_about(cluster, member))


def has_majority(cluster: Group) -> bool:
    """Return whether over half of the primaries with slots still answer us, or are heard from by a live node."""
    return 2 * len(lost_primaries(cluster)) < len(slot_owners(cluster))


def has_votes(cluster: Group, primary: Member) -> bool:
    """Return whether a majority of the slots' owners could vote for a replica of this primary.

    An owner that is lost, or that has forgotten this primary, gives no vote.
    """
    owners, lost = slot_owners(cluster), lost_primaries(cluster)
    unaware = [each for each in owners if each.nodes and all(node.id != primary.id for node in each.nodes)]
    return 2 * len({*lost, *unaware}) < len(owners)


def bar_to_election(replica: Member) -> str | None:
    """Return why a replica that has lost its primary will not start a failover, or None if nothing bars it.

    The causes are cluster-replica-no-failover, another node at its primary's address, and data that is too old.
    """
    if "nofailover" in replica.own.flags:
        return f"{replica.name} has cluster-replica-no-failover yes"
    if any(node.id == replica.own.primary_id and not node.has_address for node in replica.nodes):
        return f"{replica.name} has found another node at its primary's address"
    settings = replica.server.config("cluster-*") | replica.server.config("repl-ping-*")
    factor = int(settings.get("cluster-replica-validity-factor", 10))
    timeout = int(settings.get("cluster-node-timeout", 15_000)) / 1000
    oldest = int(settings.get("repl-ping-replica-period", 10)) + timeout * (factor + 1)
    if factor and silence_of(replica) > oldest:
        return f"{replica.name} takes its data for too old, by cluster-replica-validity-factor"
    return None


def silence_of(replica: Member) -> float:
    """Return the seconds since a replica last heard from its primary. Infinite, if it has not since it started."""
    is_up = replica.info.get("master_link_status") == "up"
    seconds = int(replica.info.get("master_last_io_seconds_ago" if is_up else "master_link_down_since_seconds", -1))
    return seconds if 0 <= seconds <= int(replica.info.get("uptime_in_seconds", seconds)) + 1 else float("inf")


def overrated_epochs(cluster: Group) -> list[tuple[Member, Member]]:
    """Return pairs of a primary and a node that believes the primary's config epoch to be higher than it is.

    A primary is left out if the nodes disagree about its slots.
    """
    found = []
    for primary in (each for each in cluster.primaries if each.node and each.own.ranges):
        lines = {other: node for other in cluster.live for node in other.nodes if node.id == primary.id}
        other = max(lines, key=lambda other: lines[other].epoch)
        if lines[other].epoch > primary.own.epoch and all(n.ranges == primary.own.ranges for n in lines.values()):
            own = next(node for node in read_nodes(primary.server) if node.id == primary.id)  # it may just have risen
            found += [(primary, other)] if lines[other].epoch > own.epoch else []
    return found


def has_lost_its_address(cluster: Group, member: Member) -> bool:
    """Return whether no live node has an address for this member, as when a new node has taken that address.

    The member's replicas then copy the new node.
    """
    return not any(node.has_address for node in _lines_about(cluster, member))


def is_retired(cluster: Group, member: Member, context: PlanContext) -> bool:
    """Return whether a node that does not answer is gone for good.

    It is if another node has its address, or if all nodes see it as failing and the inventory lists just the live ones.
    """
    if has_lost_its_address(cluster, member):
        return True
    groups = {group for each in cluster.live for group in each.host.groups}
    listed = {host.name for host in context.fleet.usable if groups & {*host.groups}}
    is_left_out = not member.host.listed and listed == {each.name for each in cluster.live}
    return is_left_out and is_given_up(cluster, member)


def _lines_about(cluster: Group, member: Member) -> list[Node]:
    """Return the line that each live node has for this member in CLUSTER NODES."""
    return [node for other in cluster.live for node in other.nodes if node.id == member.id]


def _is_lost_to_its_replicas(cluster: Group, primary: Member) -> bool:
    """Return whether a primary has replicas, and all have lost it.

    A link that is up but silent counts as lost, since a link to a frozen primary stays up.
    """
    replicas = cluster.replicas_of(primary)
    is_silent = all(not each.is_healthy or silence_of(each) > _MOST_SILENCE for each in replicas)
    return bool(replicas) and (is_silent or has_lost_its_address(cluster, primary))


def _unserved(cluster: Group, primaries: Sequence[Member]) -> list[int]:
    """Return the slots that some live node lists for one of these primaries, and that no live primary claims."""
    ranges = {span for primary in primaries for node in _lines_about(cluster, primary) for span in node.ranges}
    return sorted({slot for first, last in ranges for slot in range(first, last + 1) if not cluster.owners[slot]})
