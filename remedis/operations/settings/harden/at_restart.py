"""--at-restart: settings that go into the file alone. No CONFIG SET vouches for them, so the server's program does."""

from collections.abc import Iterator, Mapping, Sequence

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import is_secret
from remedis.framework.context import PlanContext
from remedis.server.conf import join_words
from remedis.toolkit.config.at_start import awaits_restart, data_left_behind, harm_at_start
from remedis.toolkit.config.goals import Goal
from remedis.toolkit.config.loading import WITH_SIDE_EFFECTS, missing_path


def plan_at_restart(
    context: PlanContext, goals: Sequence[Goal], live: Mapping[str, str], *, allow_eviction: bool
) -> Iterator[Finding]:
    """Yield a finding for each setting that awaits a restart.

    Raise Failure if the server would not start with one, or if that start would do harm, such as losing data.
    """
    program = context.server.about.get("executable", "")
    for goal in goals:
        if goal.met_by(live[goal.name]):
            continue
        if (harm := harm_at_start(context.server, goal.name, goal.value)) and not (
            allow_eviction and goal.name == "maxmemory"
        ):
            raise Failure(f"{harm}. Nothing was changed.")
        if _has_data_on_disk_alone(context) and (harm := data_left_behind(context.server, goal.name, goal.value)):
            raise Failure(f"{harm}. Change that live, or while the server is a replica. Nothing was changed.")
        if why := missing_path(context.machine, goal.name, goal.value):
            raise Failure(f"the server would not start with this {goal.name}: {why}. Nothing was changed.")
        if goal.name not in WITH_SIDE_EFFECTS:
            several = " " in live[goal.name] or goal.name in ("save", "bind")
            line = join_words([goal.name, *((goal.value.split() or [""]) if several else [goal.value])])
            if objection := context.machine.objection_to(program, [line]):
                said = "its value is refused" if is_secret(goal.name) else objection.reason
                raise Failure(f"the server would not start with this {goal.name}: {said}. Nothing was changed.")
        yield awaits_restart(context, goal.name, live[goal.name], goal.value)


def _has_data_on_disk_alone(context: PlanContext) -> bool:
    """Return whether this job's server is a primary with keys that it saves to disk.

    After a restart it gets them back only from its own files.
    """
    server = context.server
    saves = server.setting("save") or server.setting("appendonly") == "yes"
    return bool(saves and context.members[0].is_primary and server.databases())
