"""The `rebalance` task."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from remedis.core.errors import Failure
from remedis.core.text import count
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event
from remedis.framework.operation import Impact, Operation
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.toolkit.groups.slots.balancer import Balancer
from remedis.toolkit.groups.slots.drain import resolve_drains
from remedis.toolkit.groups.slots.nodes import read_weight
from remedis.toolkit.groups.slots.options import RebalanceOptions
from remedis.toolkit.groups.survey import look


class Rebalance(RebalanceOptions, Operation[Action]):
    """Even out a cluster by keys, bytes or traffic.

    A node's share follows its redis_weight. Ctrl-C finishes the open slots, and after a kill or a failover
    the next run finishes the work.
    """

    scope: ClassVar[Scope] = Scope.TOPOLOGY
    impact: ClassVar[Impact] = Impact.REMOVES
    keeps_its_goal: ClassVar[bool] = True  # a failover or a restart does not call a drain off
    no_undo: ClassVar[str] = "it has lost nothing; another rebalance moves slots again"
    example: ClassVar[str] = "remedis rebalance --limit wallet --by bytes --check"

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if a host's redis_weight is not valid."""
        for host in hosts:
            host.get("redis_weight", read_weight)

    def resolve_goal(self, context: PlanContext, earlier: Any) -> Any:
        """Return the shards to drain, by --drain or a redis_weight of 0, or None. Raise Failure outside a cluster.

        The goal holds shards and not hosts, so that a failover does not take one off the list.
        """
        if not context.keyspace.is_cluster:
            raise Failure("this server is not part of a cluster; choose one with --limit")
        cluster = look(context)
        weightless = [host.name for host in context.member_hosts if host.get("redis_weight", read_weight) == 0]
        known = {*(earlier or ()), *(peer.name for peer in cluster.primaries)}
        return resolve_drains(cluster, [*self.drain, *(name for name in weightless if name in known)], earlier) or None

    def plan(self, context: PlanContext) -> Actions:
        """Yield the steps that close open slots and move slots to their new owners."""
        yield from Balancer(self, context, context.goal or {}).plan()

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        """Run one step of the plan, such as a move of slots, and return its events."""
        return work.run(context)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return the open slots closed, the keys restored, the slots moved, and how full the fullest node is."""
        parts = []
        if counts["repaired"] or self.repair:
            parts.append(f"{'would close' if check else 'closed'} {count(counts['repaired'], 'open slot')}")
        if counts["restored"]:
            parts.append(f"restored {count(counts['restored'], 'key')}")
        if counts["slots"]:
            parts.append(
                f"{'would move' if check else 'moved'} {count(counts['slots'], 'slot')} "
                f"with {count(counts['keys'], 'key')}"
            )
        if fullest := counts["fullest_permille"]:
            parts.append(
                f"the fullest node {'would have' if check and counts['slots'] else 'has'} "
                f"{fullest / 1000:.2f} times its share of {self.by}"
            )
        return "; ".join(parts)
