"""Whether a new server answers at the address that it announces to clients."""

from collections.abc import Iterator

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.toolkit.groups.addresses import announced_address
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.redirects import answers_at


def require_announced_address(context: PlanContext, group: Group, newcomer: Member) -> None:
    """Raise Failure if the newcomer announces another port than its own, and does not answer there.

    Nothing is raised unless every primary of the group answers at the address that it announces.
    """
    if (problem := _wrong_port(context, newcomer)) and all(_answers_there(context, each) for each in group.primaries):
        raise Failure(problem)


def doubtful_addresses(context: PlanContext, cluster: Group) -> Iterator[Finding]:
    """Yield a warning for each node that announces another port than its own, and does not answer there.

    Behind NAT, that can be right.
    """
    for node in cluster.live:
        if problem := _wrong_port(context, node):
            yield Finding("announced-address", "warning", node.name, f"{problem}, unless only clients can reach that")


def _wrong_port(context: PlanContext, member: Member) -> str | None:
    """Return an error text if the server announces a port other than its own, and does not answer there. Else None."""
    host, port = announced_address(member.host, member.server)
    is_usual = port in (member.host.endpoint.port, int(member.server.about.get("tcp_port", 0)))
    if is_usual or _answers_there(context, member):
        return None
    setting = "cluster-announce-port" if member.nodes else "replica-announce-port"
    return f"it announces {host}:{port} to clients, and does not answer there. Correct its {setting}"


def _answers_there(context: PlanContext, member: Member) -> bool:
    """Return whether a node answers at the address that it announces."""
    return answers_at(context, member, announced_address(member.host, member.server))
