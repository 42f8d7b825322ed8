"""Which replica is to take over a cluster's shard."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import count
from remedis.keyspace.members import Member
from remedis.operations.topology.repair.case import Case
from remedis.operations.topology.repair.fitness import drawbacks_of


def freshest(replicas: Sequence[Member], case: Case) -> Member:
    """Return the replica that --to names, or else one that has every write of the others.

    Among several, it is the one with the least `drawbacks_of`.
    An empty replica counts only if all are empty. Raise Failure if none is seen to have every write, as when one has
    restarted from an AOF, which holds no offset.
    """
    holding = [replica for replica in replicas if replica.keys] or replicas
    if chosen := next((replica for replica in holding if replica.name == case.to), None):
        return chosen
    if complete := [replica for replica in holding if not with_other_writes(replica, holding, case)]:
        return min(complete, key=lambda replica: drawbacks_of(replica, replicas))
    states = "; ".join(f"{each.name} has {count(each.keys, 'key')} at offset {each.offset:,}" for each in holding)
    raise Failure(f"it cannot be told which replica has the newer data: {states}. Choose with --to")


def erased_replicas(successor: Member, replicas: Sequence[Member], case: Case) -> Iterator[Finding]:
    """Yield a warning for each replica that may have writes which the chosen successor lacks."""
    for other in with_other_writes(successor, replicas, case):
        message = f"may have writes that {successor.name} lacks, and loses them in its next sync. Copy its dump first"
        yield Finding("replica-replaced", "warning", other.name, message)


def with_other_writes(replica: Member, replicas: Sequence[Member], case: Case) -> list[Member]:
    """Return those of `replicas` that may have writes which `replica` lacks."""
    role = case.roles[replica.name]
    return [other for other in replicas if other is not replica and not role.has_all_of(case.roles[other.name])]


def swap_roles(case: Case, primary: str, successor: str) -> None:
    """Update `case.roles` to show `successor` as the primary, with `primary` and its other replicas following it.

    If `primary` does not answer, it is only marked as serving no slots. No server is changed.
    """
    for name, role in case.roles.items():
        if name == successor:
            case.roles[name] = replace(role, primary=None, healthy=True)
        elif name == primary and not case.group.member(name).connection:
            case.roles[name] = replace(role, serves=False)
        elif primary in (name, role.primary):
            case.roles[name] = replace(role, primary=successor, healthy=bool(case.group.member(name).connection))
