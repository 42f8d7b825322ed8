"""Where one server reaches another, which need not be where we do."""

import socket
from collections.abc import Iterator
from contextlib import suppress

from remedis.core.errors import Failure
from remedis.inventory.host import Host, is_ip_address, is_loopback
from remedis.keyspace.members import Address, Member, address_in, mode_of, replica_addresses
from remedis.server.connection import ReadOnlyServer
from remedis.server.ssh_config import look_up
from remedis.toolkit.groups.picture import Group


def listed_address(group: Group, primary: Member, replica: Member) -> Address:
    """Return the address that a primary lists for its replica. FAILOVER takes no other, and connects to it.

    Raise Failure unless there is exactly one, and it does not lead back to the primary itself.
    """
    listed = replica_addresses(primary.info)
    fitting = [address for address in listed if group.names.get((primary.name, address)) == replica.name]
    if len(fitting) == 1:
        host, port = fitting[0]
        # A sidecar hands on each connection from the loopback, where that port is the primary's own.
        if not _is_own_loopback(primary, (host, port)):
            return host, port
    raise Failure(
        f"{primary.name} has no address of its own for {replica.name}, so it could not follow it. Set "
        f"replica-announce-ip and replica-announce-port on {replica.name}"
    )


def address_for(follower: Member, target: Member, group: Group) -> Address:
    """Return the address to give a server that is to follow the target, with the TLS or plain port that it needs.

    Raise Failure if the target has no port of that kind, or only a loopback address for a follower on another machine.
    An address by which others know the target already is preferred. Otherwise it is the one that the target announces.
    """
    is_tls = _replicates_by_tls(follower.server)
    settings = target.server.config("*port")
    wanted, other = (int(settings.get(name, 0)) for name in (("tls-port", "port") if is_tls else ("port", "tls-port")))
    if settings and not wanted:
        raise Failure(
            f"{target.name} has no {'tls-port' if is_tls else 'plain port'}, and its new replica has "
            f"tls-replication {'yes' if is_tls else 'no'}"
        )
    usable = (address for address in _addresses_in_use(target, group) if not _misleads(follower, target, address))
    host, port = next(usable, None) or announced_address(target.host, target.server)
    if _misleads(follower, target, (host, port)):
        raise Failure(
            f"{follower.name} is on another machine than {target.name}, so {host} would lead it to its own. Set "
            f"replica-announce-ip on {target.name} to an address at which {follower.name} reaches it"
        )
    return host, wanted if port == other else port


def address_for_sentinels(target: Member, group: Group) -> Address:
    """Return the address by which to name a new primary to the Sentinels.

    They reject a host name unless they have resolve-hostnames. So where they know the present primary by its IP
    address, a name is resolved here. Raise Failure if that fails.
    """
    host, port = address_for(target, target, group)
    if is_ip_address(host) or not any(is_ip_address(address_in(each.primary)[0]) for each in group.live_sentinels):
        return host, port
    if not (address := _resolved(host)):
        raise Failure(f"the Sentinels need an IP address for {target.name}, and {host} does not resolve here")
    return address, port


def announced_address(host: Host, server: ReadOnlyServer) -> Address:
    """Return the IP address and port at which other servers should reach this one.

    Its announce settings come first, and then its resolved host name. Raise Failure if it has neither.
    """
    settings = server.config("*-announce-*")
    prefix = "cluster" if mode_of(server) == "cluster" else "replica"
    port = int(settings.get(f"{prefix}-announce-port") or 0) or int(server.about.get("tcp_port") or 0)
    if not (address := settings.get(f"{prefix}-announce-ip") or _own_address(host, server)):
        raise Failure(
            f"cannot resolve {_name_of(host)} to an address at which other servers reach {host.name}. Set its "
            f"{prefix}-announce-ip, or give that address as its ansible_host"
        )
    return address, port or host.endpoint.port


def follows_itself(replica: Member) -> bool:
    """Return whether a replica was given its own address as that of its primary."""
    address, endpoint = replica.followed_address, replica.host.endpoint
    is_listed_so = address == (endpoint.host, endpoint.port) and not is_loopback(endpoint.host)
    return is_listed_so or _is_own_loopback(replica, address)


def is_machine_of(address: str, member: Member) -> bool:
    """Return whether a host name or IP address is that of the machine on which we reach this member."""
    return _resolved(address) == _own_address(member.host, member.server)


def _misleads(follower: Member, target: Member, address: Address) -> bool:
    """Return whether this is the target's port on the loopback, and the follower runs on another machine.

    Any other port on the loopback may be a sidecar's, which leads to the target from every machine.
    """
    host, port = address
    return is_loopback(host) and port in target.ports and _is_remote(target, follower)


def _is_remote(target: Member, follower: Member) -> bool:
    """Return whether the addresses of two servers' hosts show that they run on different machines."""
    ours, theirs = (_own_address(each.host, each.server) for each in (target, follower))
    if not (ours and theirs) or ours == theirs:
        return False
    if is_loopback(ours):
        return not _is_this_machine(theirs)
    # One machine can have several addresses, and a server that listens on the loopback alone is reached by none.
    return not all(map(is_loopback, _bound(target.server)))


def _is_this_machine(address: str) -> bool:
    """Return whether an IP address belongs to the machine that remedis runs on."""
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return True
    return is_loopback(address)


def _name_of(host: Host) -> str:
    """Return a server's host name or, if we reach it by a tunnel or a Unix socket, the name of its machine.

    A tunnel's own address is the loopback, which is of no use to other servers.
    """
    return host.location if host.endpoint.tunnel or host.endpoint.socket else host.endpoint.host


def _own_address(host: Host, server: ReadOnlyServer) -> str | None:
    """Return the IP address of a server's host name, or None if there is none that other servers could use.

    Behind a tunnel, a name that does not resolve is also looked up as an alias in ssh_config.
    """
    endpoint = host.endpoint
    if (address := _resolved(_name_of(host))) or not endpoint.tunnel:
        return address
    if (address := _resolved(endpoint.host)) and not is_loopback(address):
        return address  # the tunnel may end at a bastion
    address = _resolved(look_up(endpoint.tunnel).hostname)
    # A HostName on the loopback is usually a forwarded port, and would lead each server to its own machine.
    if address and is_loopback(address) and not all(map(is_loopback, _bound(server))):
        return None
    return address


def _resolved(name: str) -> str | None:
    """Return the IP address of a name, IPv4 if it has one, or None if it does not resolve."""
    try:
        return str(min(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))[4][0])
    except OSError:
        return None


def _addresses_in_use(target: Member, group: Group) -> Iterator[Address]:
    """Yield the addresses by which other servers already know the target, the most reliable first.

    First come those that its linked replicas follow, then the Sentinels', then any other that a member uses.
    """
    yield from (member.followed_address for member in group.replicas_of(target) if member.is_healthy)
    for sentinel in group.live_sentinels:
        entries = (sentinel.primary, *sentinel.replicas)
        yield from (address_in(entry) for entry in entries if group.named_in(sentinel, entry) == target.name)
    yield from (address for (_, address), name in group.names.items() if name == target.name)


def _replicates_by_tls(server: ReadOnlyServer) -> bool:
    """Return whether a server has `tls-replication yes`, and so connects to its primary by TLS."""
    return server.setting("tls-replication") == "yes"


def _is_own_loopback(member: Member, address: Address) -> bool:
    """Return whether this is a loopback address and port on which the server itself listens."""
    host, port = address
    return is_loopback(host) and port in member.ports and bool({"*", "0.0.0.0", host} & _bound(member.server))


def _bound(server: ReadOnlyServer) -> set[str]:
    """Return the addresses in a server's `bind` setting."""
    return set((server.setting("bind") or "*").replace("-", "").split())
