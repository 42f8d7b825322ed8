"""For work that must reach every member and Sentinel of a group, or none."""

from collections.abc import Iterator
from contextlib import closing, suppress

from remedis.core.errors import Failure
from remedis.core.text import command_line, first_few
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host, is_port
from remedis.keyspace.members import Member, identify
from remedis.server.network import Network
from remedis.server.session import Session
from remedis.toolkit.groups.picture import Group, is_ghost
from remedis.toolkit.groups.survey import Survey


def hosts_of(group: Group) -> list[Host]:
    """Return the hosts of a group's members and Sentinels, without the entries of replaced nodes."""
    members = [member.host for member in group.members.values() if not is_ghost(member)]
    return [*members, *(sentinel.host for sentinel in group.sentinels)]


def command_for(context: PlanContext, group: Group, task: str, **flags: object) -> str:
    """Return the `remedis` command line that runs `task` with `flags`, with any --limit set to the group's hosts."""
    selector = dict(context.host.selector)
    if "limit" in selector:
        selector["limit"] = ",".join(host.name for host in hosts_of(group) if host.listed) or selector["limit"]
    return command_line(task, **flags, **selector)


def look_at_all(context: PlanContext) -> Group:
    """Survey the whole group and return it, including the selected replicas whose link is down.

    Raise Failure if a listed member or Sentinel is not selected, or if a selected host that may be a member does not
    answer.
    """
    survey = Survey.of(context)
    group = survey.look()
    # Outside a cluster, nothing but the inventory may know of a replica that has no link.
    for host in () if group.is_cluster else list(_neighbours(context, group)):
        if not (member := context.run.shared(_identity_of, host, context.session.network)):
            raise Failure(
                f"{host.name} does not answer, and may be of this group. If it is not, leave it out by --limit"
            )
        if not member.is_primary and member.info.get("master_link_status") != "up":
            survey.consider(host)
            group = survey.look()
    if left_out := [host.name for host in hosts_of(group) if host.listed and host.name not in context.run.selection]:
        raise Failure(f"the whole group must be selected, so add {first_few(left_out, 10)} to --limit")
    return group


def absentee(group: Group) -> str | None:
    """Return a message that names a member, a Sentinel or a watched server that does not answer, or None."""
    silent = [each.name for each in group.members.values() if not (each.connection or is_ghost(each))]
    if silent := [*silent, *(each.name for each in group.sentinels if not each.connection)]:
        return f"{silent[0]} does not answer"
    for sentinel in group.sentinels:
        for entry in (sentinel.primary, *sentinel.replicas):
            if is_port(int(entry["port"])) and (name := group.named_in(sentinel, entry)) not in group.members:
                return f"{name} does not answer (if it is gone for good, send {sentinel.name} SENTINEL RESET)"
    return None


def _neighbours(context: PlanContext, group: Group) -> Iterator[Host]:
    """Yield the selected servers that are not known as members, but are in a member's smallest inventory group."""
    fleet = context.fleet
    names = set()
    for member in (each for each in group.members.values() if each.host.listed):
        smallest = min(member.host.groups, key=lambda name: len(fleet.groups.get(name, ())), default="all")
        names |= set(fleet.groups.get(smallest, ()))
    hosts = map(fleet.host, sorted((names & set(context.run.selection)) - group.members.keys()))
    return (host for host in hosts if not host.sentinel_service)


def _identity_of(host: Host, network: Network) -> Member | None:
    """Connect to a server and return its role and ids as a Member, or None if it is down, loading or refuses us."""
    with suppress(Failure), closing(Session(network)) as session:
        return identify(host, session.connect(host.endpoint))
    return None
