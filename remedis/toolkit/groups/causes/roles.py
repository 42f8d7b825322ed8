"""Causes in who follows whom, outside a cluster."""

from collections.abc import Iterator

from remedis.core.text import first_few
from remedis.framework.context import PlanContext
from remedis.toolkit.groups.causes.cause import Cause
from remedis.toolkit.groups.picture import Group


def no_primary(group: Group, _: PlanContext) -> Iterator[Cause]:
    if group.is_cluster or group.primaries or group.absent or not group.live:
        return
    follows = first_few([f"{member.name} follows {group.primary_of(member)}" for member in group.live])
    yield Cause("no-primary", group.live[0].name, f"no server takes writes: {follows}", ["replica-lag"])
