"""The base of the tasks that change who is what."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import ClassVar

from remedis.core.errors import UsageError
from remedis.core.options import flag
from remedis.core.results import Table
from remedis.core.text import did_you_mean
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event
from remedis.framework.operation import Impact, Operation
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.toolkit.groups.group import ServerGroup
from remedis.toolkit.groups.picture import topology_table
from remedis.toolkit.groups.planner import Reboot, Roles, Transition, roles_after

# Released as rebalance's own. A change of roles must not meet a move of slots, so they share it.
TOPOLOGY_LOCK = "rebalance"
# The record of the last `failover`, which overrules an unfinished restart's wish to give a role back.
CHOSEN_PRIMARY = "failover"


class GroupOperation(Operation[Action]):
    """Works on each primary with its replicas, and on each cluster."""

    scope: ClassVar[Scope] = Scope.GROUP
    impact: ClassVar[Impact] = Impact.REMOVES

    def lock_name(self) -> str | None:
        return TOPOLOGY_LOCK

    def plan(self, context: PlanContext) -> Actions:
        with closing(ServerGroup(context)) as group:
            yield from self.plan_group(group, context)

    def plan_group(self, group: ServerGroup, context: PlanContext) -> Actions:
        raise NotImplementedError

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        return work.run(context)


def picture(group: ServerGroup, context: PlanContext, before: Roles, plan: Sequence[Transition]) -> Table:
    """For a check, what the plan leads to. After a run, what the servers say."""
    restarted = [transition.server for transition in plan if isinstance(transition, Reboot)]
    if context.run.check:
        return topology_table(before, roles_after(before, *plan), restarted)
    group.look()
    return topology_table(before, group.roles(), restarted)


def require_known(run: Run, option: str, words: Iterable[str]) -> None:
    """A misspelt host would otherwise be "in no selected group", and the run a success."""
    names = run.fleet.names if run.fleet else {}
    for word in words:
        if word not in names and not re.fullmatch(r".+:[0-9]+|[0-9a-f]{40}", word):
            raise UsageError(f"{flag(option)}: there is no host {word}.{did_you_mean(word, names)}")


def host_called(context: PlanContext, word: str) -> Host | None:
    """By its name or its address."""
    if word in context.fleet.names:
        return context.fleet.host(word)
    address, _, port = word.rpartition(":")
    return context.fleet.locate(context.host, address, int(port)) if address and port.isdecimal() else None
