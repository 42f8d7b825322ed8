"""Whether a cluster's clients can follow a redirection to the node that has their slots, or takes them over."""

from collections.abc import Sequence
from contextlib import closing, suppress

from remedis.core.errors import Failure
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.keyspace.cluster import Node
from remedis.keyspace.members import Address, Member, identify
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.settings import read_settings

_ENDPOINT_TYPE = "cluster-preferred-endpoint-type"
_HOSTNAME = "cluster-announce-hostname"


def require_hostname(owner: Member, taker: Member) -> None:
    """Raise Failure if clients are sent to the owner by its host name, and the taker has none."""
    ours, theirs = read_settings(owner), read_settings(taker)
    if ours.get(_ENDPOINT_TYPE) == "hostname" and ours.get(_HOSTNAME) and theirs and not theirs.get(_HOSTNAME):
        raise Failure(_without_hostname(owner.name, taker.name))


def missing_hostname(owners: Sequence[Member]) -> str | None:
    """Return a message if one of these slot owners redirects clients by host name and one has none. Else None."""
    settings = {owner.name: read_settings(owner) for owner in owners}
    sender = next((name for name, its in settings.items() if its.get(_ENDPOINT_TYPE) == "hostname"), None)
    nameless = next((name for name, its in settings.items() if its and not its.get(_HOSTNAME)), None)
    return _without_hostname(sender, nameless) if sender and nameless else None


def _without_hostname(sender: str, target: str) -> str:
    """Return the message for a node that announces no host name, though clients are sent to it by one."""
    return (
        f"{sender} sends clients to nodes by host name, and {target} announces none, so they would be sent to `?`. "
        f"Set its {_HOSTNAME}"
    )


def require_reachable(context: PlanContext, owner: Member, taker: Member) -> None:
    """Raise Failure if clients could not reach `taker`, which is to get slots of `owner`.

    It may lack a host name, or not answer at its announced address. If the owner does not answer at its own either,
    we are outside the clients' network and cannot tell, so that passes.
    """
    require_hostname(owner, taker)
    announced = (value for name, value in read_settings(taker).items() if name.startswith("cluster-announce-"))
    if all(value in ("", "0") for value in announced):
        return  # clients get the address at which the other nodes reach it
    ours, theirs = _redirection(owner, owner), _redirection(owner, taker)
    if ours and theirs and not answers_at(context, taker, theirs) and answers_at(context, owner, ours):
        raise Failure(
            f"clients would be sent to {theirs[0]}:{theirs[1]} for {taker.name}, and it does not answer there. "
            "Correct its cluster-announce-* settings"
        )


def unusable_address(cluster: Group) -> str | None:
    """Return a message if an owner of slots lacks a host name that clients need, or gives another node's address."""
    owners = [primary for primary in cluster.primaries if primary.nodes and primary.own.ranges]
    return missing_hostname(owners) or _shared_address(owners, cluster.live)


def _shared_address(owners: Sequence[Member], nodes: Sequence[Member]) -> str | None:
    """Return a message if clients get the same address for an owner of slots and for another node, or else None.

    `owners` are the primaries with slots. `nodes` are all live nodes, whose inventory addresses are compared too.
    """
    if not (owners and (settings := read_settings(owners[0]))):
        return None  # only the settings say whether clients get an IP address or a host name
    kind = settings.get(_ENDPOINT_TYPE, "ip")
    endpoints = {node.name: node.host.endpoint for node in nodes}
    reached = {(each.host, each.port): name for name, each in endpoints.items() if not each.tunnel}
    for sender in owners:  # Redis 6.2 does not show itself the port that it has begun to announce
        # The address of a node that has moved, or is not heard from, may be out of date.
        heard = {node.id: node for node in sender.nodes if node.linked and node.port and not node.failing}
        names = dict(reached)
        for owner in owners:
            address = _address_for_clients(heard.get(owner.id), kind)
            if address and (twin := names.setdefault(address, owner.name)) != owner.name:
                return (
                    f"{address[0]}:{address[1]} is the address for both {twin} and {owner.name}, so clients cannot "
                    "reach the slots of one. Correct its cluster-announce-* settings"
                )
    return None


def _redirection(sender: Member, target: Member) -> Address | None:
    """Return the address to which `sender` redirects clients for the slots of `target`, or None if it has none."""
    node = next((node for node in sender.nodes if node.id == target.id), None)
    return _address_for_clients(node, read_settings(sender).get(_ENDPOINT_TYPE, "ip"))


def _address_for_clients(node: Node | None, kind: str) -> Address | None:
    """Return the host and port to which clients are redirected for a node, or None if it has no such host.

    `kind` is the value of cluster-preferred-endpoint-type, such as 'ip' or 'hostname'.
    """
    host = node and {"ip": node.host, "hostname": node.hostname}.get(kind)
    return (host, node.port) if node and host else None


def answers_at(context: PlanContext, member: Member, address: Address) -> bool:
    """Return whether this very server answers at an address that clients are given."""
    host = context.fleet.locate(member.host, *address)
    # A wrong address can cost a timeout, and a rebalance asks for each pair of nodes.
    return host.name == member.name or context.job.kept(_node_id_at, host, context.session.network) == member.id


def _node_id_at(host: Host, network: Network) -> str | None:
    """Return the id of the server at a host's address, or None if none answers."""
    with closing(Session(network)) as session, suppress(Failure):
        return identify(host, session.connect(host.endpoint)).id
    return None
