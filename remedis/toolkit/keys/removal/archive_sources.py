"""Which of an archive's sources are the keyspace at hand."""

from collections.abc import Mapping

from remedis.archive.format import ArchiveSource
from remedis.framework.context import PlanContext
from remedis.keyspace.identity import KeyspaceIdentity


def identified_sources(
    sources: Mapping[str, ArchiveSource], identity: KeyspaceIdentity, context: PlanContext
) -> list[str]:
    """Return the names of the archive's sources whose recorded identity matches this keyspace."""
    return [name for name, source in sources.items() if identity.match(_recorded(name, source), context.keyspace)]


def named_sources(sources: Mapping[str, ArchiveSource], identity: KeyspaceIdentity, context: PlanContext) -> list[str]:
    """Return this keyspace's sources in an archive of format 1, by their host names in today's inventory.

    This says where the operator means the data to go. It proves nothing about what is there.
    """
    fleet = context.fleet
    own_names = member_names(context)
    found = []
    for name, source in sources.items():
        if source.identity is None and own_names & {name, *source.names}:
            primary = {fleet.host(name).endpoint.identity: ""} if name in fleet.names else {}
            ours = [address.partition(" ")[0] for address in identity.addresses]
            if name in own_names or identity.match(KeyspaceIdentity.from_version_1(ours, primary), context.keyspace):
                found.append(name)
    return found


def member_names(context: PlanContext) -> set[str]:
    """Return the names of the known servers and Sentinels of the job's keyspace."""
    return {host.name for host in context.member_hosts}


def other_hosts(context: PlanContext) -> set[str]:
    """Return the names of the selected hosts outside this job's keyspace, over all batches of a play's `serial`."""
    return {*context.selected, *context.run.selection} - member_names(context)


def selects_other_keyspaces(context: PlanContext) -> bool:
    """Return whether the run has hosts outside this job's keyspace."""
    return bool(other_hosts(context))


def _recorded(name: str, source: ArchiveSource) -> KeyspaceIdentity:
    """Return the identity of the keyspace that an archive calls `name`.

    An archive of format 1 records none, so there it is made from the host names.
    """
    if source.identity is None:
        return KeyspaceIdentity.from_version_1(source.names, {name: ""})
    return KeyspaceIdentity.from_json(source.identity)
