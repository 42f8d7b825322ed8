"""What moving slots needs of a cluster's nodes."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from remedis.core.errors import CommandError, Failure, TransientError
from remedis.core.options import as_written
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Progress
from remedis.keyspace.cluster import as_ranges
from remedis.keyspace.members import Address, Member
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.info import as_dict
from remedis.server.protocol import Argument, Command
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.survey import look

AGREEMENT_TIMEOUT = 30.0
_BUS_OFFSET = 10_000
_FIRST_NAMES = 8  # these show how long a slot's names are
_NAME_OVERHEAD = 16  # bytes in a reply


class SlotListing(NamedTuple):
    """Names of keys in one slot, and whether the slot may have more."""

    keys: list[bytes]
    is_partial: bool


def migration_address(source: Member, target: Member) -> Address:
    """Return the address that the source's MIGRATE needs for the target, with the right TLS or plain port.

    CLUSTER NODES gives the port for our own kind of connection, which the nodes may not use among themselves.
    """
    node = next(node for node in source.nodes if node.id == target.id)
    setting = source.server.setting("tls-cluster")
    if setting and (setting == "yes") == bool(source.host.endpoint.tls):
        return node.host, node.port
    ports = _ports_of(source, target)
    if setting:
        return node.host, ports.get("tls-port" if setting == "yes" else "port") or node.port
    usual = node.bus_port - _BUS_OFFSET
    return node.host, usual if usual in ports.values() else node.port


def _ports_of(source: Member, target: Member) -> dict[str, int]:
    """Return the target's port and tls-port, by the source's CLUSTER SHARDS or else by the target's own settings."""
    names = ("port", "tls-port")
    (shards,) = source.server.pipeline([("CLUSTER", "SHARDS")], allow=("ERR", "NOPERM"))
    if not isinstance(shards, list):
        return {name: int(target.server.config(name).get(name, 0)) for name in names}
    nodes = [as_dict(node) for shard in shards for node in as_dict(shard)["nodes"]]
    return {name: node.get(name, 0) for node in nodes if node["id"].decode() == target.id for name in names}


def require_health(cluster: Group, *, resuming: bool) -> None:
    """Raise Failure if a node is down or seen as failing, and TransientError if a primary says the cluster is down.

    With `resuming`, only a failing node that has slots counts, so that a run goes on after a failover.
    """
    if cluster.absent and not resuming:
        absent = cluster.absent[0]
        raise Failure(
            f"cannot reach {absent.name}, so nothing is moved: {absent.problem} Bring it back, or remove it with "
            "`remedis remove-node --dead`."
        )
    for peer in cluster.primaries:
        if b"cluster_state:ok" not in peer.server.call("CLUSTER", "INFO"):
            raise TransientError(f"{peer.name} says that the cluster is down")
        counted = [node for node in peer.nodes if node.ranges or (node.has_address and not resuming)]
        if failing := [node for node in counted if node.failing]:
            raise Failure(f"{peer.name} sees {failing[0].host}:{failing[0].port} as failing, so nothing is moved")


def await_agreement(context: PlanContext, seconds: float = AGREEMENT_TIMEOUT) -> Iterator[Event]:
    """Wait until all live nodes have the same map of slots. Raise Failure if that takes longer than `seconds`.

    Raise TransientError at once if they differ while an owner of slots is down.
    """
    started = time.monotonic()
    while disagreeing := _with_another_map(cluster := look(context)):
        if owners := [member for member in cluster.absent if member.own.ranges]:
            raise TransientError(owners[0].problem)
        if (waited := time.monotonic() - started) > seconds:
            raise Failure(f"the nodes disagree about who has which slots: {', '.join(disagreeing[:5])}. Run `doctor`.")
        time.sleep(min(0.2, 0.005 + waited / 4))
        yield Progress("waiting for all nodes to agree")


def _with_another_map(cluster: Group) -> list[str]:
    """Return the names of the live nodes whose map of slots differs from what the primaries themselves claim."""
    claims = {peer.id: peer.own.ranges for peer in cluster.primaries if peer.own.ranges}
    return [
        peer.name for peer in cluster.live if {node.id: node.ranges for node in peer.nodes if node.ranges} != claims
    ]


def count_keys(peer: Member, slots: Sequence[int]) -> Iterator[dict[int, int]]:
    """Yield dicts of slot to number of keys on this node, summed over its databases, one for each batch of `slots`."""
    databases = peer.databases()
    for batch in peer.server.session.batches(start=256).split(slots):
        numbers = [b"%d" % slot for slot in batch]
        counts = [server.each(("CLUSTER", "COUNTKEYSINSLOT"), numbers) for server in databases]
        yield dict(zip(batch, map(sum, zip(*counts, strict=True)), strict=True))


def list_keys(server: ReadOnlyServer, slots: Sequence[int], most: int) -> list[SlotListing]:
    """Return up to `most` key names for each slot, with `is_partial` set where the slot may have more.

    On a nearly full cache it asks slot by slot, for only as many names as make it evict nothing.
    """
    if allowance := server.link.recent_memory().for_traffic:
        counts = server.pipeline([("CLUSTER", "COUNTKEYSINSLOT", slot) for slot in slots])
        if sum(counts) > _FIRST_NAMES:
            return [
                _list_within(server, slot, most, allowance) if count else SlotListing([], is_partial=False)
                for slot, count in zip(slots, counts, strict=True)
            ]
    listed = server.pipeline([("CLUSTER", "GETKEYSINSLOT", slot, most) for slot in slots])
    return [SlotListing(keys, len(keys) == most) for keys in listed]


def _list_within(server: ReadOnlyServer, slot: int, most: int, allowance: int) -> SlotListing:
    """Return up to `most` key names of one slot, with `is_partial` set if it may have more.

    A first request for a few names shows their length. A second asks for as many as fit in `allowance` bytes.
    """
    count = min(most, _FIRST_NAMES)
    keys = server.call("CLUSTER", "GETKEYSINSLOT", slot, count)
    if len(keys) == count:
        count = min(most, max(count, allowance // (max(map(len, keys)) + _NAME_OVERHEAD)))
        keys = server.call("CLUSTER", "GETKEYSINSLOT", slot, count)
    return SlotListing(keys, len(keys) == count)


def set_slots(server: Server, slots: Sequence[int], *state: Argument) -> None:
    """Send CLUSTER SETSLOT with this state for each of the slots."""
    send_slot_commands(server, [("CLUSTER", "SETSLOT", slot, *state) for slot in slots])


def send_slot_commands(server: Server, commands: Sequence[Command]) -> list[Any]:
    """Send the commands and return their replies. Raise TransientError for an ERR that is not about rights."""
    try:
        return server.pipeline(commands)
    except CommandError as refusal:
        if refusal.code != "ERR" or refusal.forbidden:
            raise
        # The slot's owner or a node's role is not what we saw.
        raise TransientError(f"{server.endpoint.address}: {refusal}") from None


def spans(slots: Sequence[int], most: int | None = 6) -> str:
    """Return slots as text, such as '0-5, 9'. After `most` ranges it ends in '...'."""
    ranges = [f"{first}-{last}" if first < last else str(first) for first, last in as_ranges(slots)]
    return ", ".join([*ranges[:most], "..."] if most and len(ranges) > most else ranges)


def read_weight(value: object) -> float:
    """Return a redis_weight as a number. Raise ValueError unless it is from 0 to 1,000,000."""
    text = as_written(value).strip()
    if not text.replace(".", "", 1).isdecimal() or float(text) > 10**6:
        raise ValueError(f"expected a number from 0 to 1,000,000, not {text!r}")
    return float(text)
