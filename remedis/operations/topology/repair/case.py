"""What a cure is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from remedis.framework.context import PlanContext
from remedis.framework.steps import Actions
from remedis.toolkit.groups.causes import Cause
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.planner import Role

UNSAVED_ROLE = "unsaved-role"  # a record on a server, from before its role changes until its file has the new one
UNSAVED_COPY = "unsaved-copy"  # a record on a stray, from when it is detached until its keys are in the archive


@dataclass
class Case:
    """One plan's picture of the group, and what the operator has allowed."""

    context: PlanContext
    group: Group
    roles: dict[str, Role]  # as the steps planned so far will leave them
    to: str | None  # the member that --to names, if it is in this group
    archive: Path | None
    accept_loss: bool
    named_primary: str | None = None  # the server that a step of this plan has the Sentinels name
    passed_over: list[str] = field(default_factory=list)  # silent servers, in whose absence a step promotes another


Cure = Callable[[Cause, Case], Actions]
