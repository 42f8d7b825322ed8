"""A second look at the keys that an approved plan has found on the target already, and so does not list."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from remedis.core.results import Finding
from remedis.core.text import parse_name, show
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Progress, Step

_OUTDATED = "is missing or different on the target now, and the approved plan does not have it. Make a new plan"


def plan_found_keys_there(context: PlanContext) -> bool:
    """Return whether this run applies an approved plan that left out some keys since the target had them already."""
    return bool(context.approved and not context.run.check and context.approved.section.seen.get("present_keys"))


def outside_the_plan(
    events: Iterable[Step[Any] | Event],
    context: PlanContext,
    keys_of: Callable[[Any], Sequence[bytes]] = lambda work: work.keys,
) -> Iterator[Finding | Progress]:
    """Yield a critical finding for each key that a new plan would write or fails on, and the approved plan lacks.

    No step is passed on, so nothing is written. `keys_of` gives the keys of a step's work.
    """
    assert context.approved
    for event in events:
        if isinstance(event, Progress):
            yield event
        elif isinstance(event, Step):
            keys = keys_of(event.work)
            for key in sorted(set(keys) - context.approved.listed(keys, context.database)):
                yield Finding("plan-outdated", "critical", show(key), _OUTDATED)
        elif isinstance(event, Finding) and event.severity == "critical":
            is_listed = context.approved.listed([parse_name(event.subject)], context.database)
            yield from () if is_listed else [event]
