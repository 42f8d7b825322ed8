"""Lending a primary's role to a replica, where nothing tells the clients. They cannot write until it is back."""

from collections.abc import Iterator
from dataclasses import dataclass

from remedis.core.results import Finding
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Event
from remedis.operations.topology.restart.goal import LENT_ROLE, RestartGoal
from remedis.toolkit.groups.handover import HandOver
from remedis.toolkit.groups.picture import Group


@dataclass
class HandOverUntold(HandOver):
    """A hand-over that nothing tells clients of: it lends the primary's role to a replica, or gives it back."""

    goal: RestartGoal
    _is_back: bool = False

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Hand over. If that gives the role back, clear the job's outage and the record of the lent role."""
        try:
            yield from super().run(context)
        finally:
            if self._is_back:
                context.job.outage = None
        if self._is_back:
            context.records.remove(context.keyspace, LENT_ROLE)

    def _switch(self, context: ApplyContext, group: Group) -> None:
        """Record whose role is lent, switch the roles, and note in `_is_back` whether that primary has its role again.

        If it has not, set `job.outage`. The job then neither pauses nor stops, and reports that finding if it fails.
        """
        context.records.put(context.keyspace, LENT_ROLE, self.goal.lent_role())
        super()._switch(context, group)
        self._is_back = self.replica == self.goal.primary
        if not self._is_back:
            context.job.outage = outage_of(context, self.goal, self.replica)


def outage_of(context: PlanContext, goal: RestartGoal, stand_in: str) -> Finding:
    """Return the critical finding to report if the job fails while `stand_in` still has the primary's role."""
    keep = context.command("failover", to=stand_in)
    message = (
        f"{stand_in} still has its role, so its clients cannot write. The next restart gives the role back. To keep "
        f"{stand_in} as the primary, point the clients there and run `{keep}`"
    )
    return Finding("role-not-returned", "critical", goal.primary or "", message)
