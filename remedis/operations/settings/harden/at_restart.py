"""--at-restart: settings that go into the file alone. No CONFIG SET vouches for them, so the server's program does."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from remedis.core.errors import Failure, FileAccessError
from remedis.core.results import Finding
from remedis.core.text import first_few, is_secret
from remedis.framework.context import PlanContext
from remedis.server.conf import join_words
from remedis.toolkit.config.at_start import (
    DATA_FILES,
    DATABASES,
    data_files_at_start,
    data_left_behind,
    harm_at_start,
    needs_restart,
)
from remedis.toolkit.config.files import ConfigFiles, Edit
from remedis.toolkit.config.goals import Goal
from remedis.toolkit.config.loading import WITH_SIDE_EFFECTS, missing_path
from remedis.toolkit.config.logins import unsaved_logins
from remedis.toolkit.groups.comeback import moves_at_restart, obstacles_to_comeback

# A server's program reads any value of these, and tries it only later in its start. CONFIG SET tries it at once.
_TRIED_LATE = ("tls-", "locale-collate")
_FILES = ("logfile", "unixsocket", "aclfile")


def check_values(
    context: PlanContext, goals: Sequence[Goal], live: Mapping[str, str], *, allow_eviction: bool
) -> Iterator[Finding]:
    """Check each goal that its `live` value does not meet, and yield a warning if a start with it would miss data.

    Raise Failure if the server would not start with one, if that cannot be checked, or if the start would lose data.
    With `allow_eviction`, a maxmemory below the memory in use is accepted.
    """
    program = context.server.about.get("executable", "")
    for goal in goals:
        if goal.met_by(live[goal.name]):
            continue
        yield from _check_data(context, goal, allow_eviction=allow_eviction)
        if goal.name.startswith(_TRIED_LATE) and not needs_restart(goal.name, context.server):
            raise Failure(
                f"only the running server can tell whether it would start with this {goal.name}. Set it without "
                "--at-restart. Nothing was changed."
            )
        if not goal.value.startswith("/") and (goal.name == "dir" or (goal.name in _FILES and "/" in goal.value)):
            raise Failure(f"a relative {goal.name} cannot be checked. Give an absolute path. Nothing was changed.")
        if why := missing_path(context.machine, goal.name, goal.value):
            raise Failure(f"the server would not start with this {goal.name}: {why}. Nothing was changed.")
        if goal.name not in WITH_SIDE_EFFECTS:
            several = " " in live[goal.name] or goal.name in ("save", "bind")
            line = join_words([goal.name, *((goal.value.split() or [""]) if several else [goal.value])])
            if objection := context.machine.objection_to(program, [line]):
                said = "its value is refused" if is_secret(goal.name) else objection.reason
                raise Failure(f"the server would not start with this {goal.name}: {said}. Nothing was changed.")


def check_undone_files(
    context: PlanContext, texts: Mapping[str, str], names: Iterable[str], *, allow_eviction: bool
) -> Iterator[Finding]:
    """Raise Failure if a start from the config files that --undo restores would lose data. Warn of a lesser risk.

    `texts` has those files by path, and `names` the settings to check. `allow_eviction` accepts a low maxmemory.
    The server may have restarted with the new value since, and its data may need that now.
    """
    then = ConfigFiles(context).after(Edit(new=dict(texts)))
    for name in names:
        if value := then.at_start(name) or DATA_FILES.get(name) or DATABASES.get(name):
            yield from _check_data(context, Goal(name, value), allow_eviction=allow_eviction)


def _check_data(context: PlanContext, goal: Goal, *, allow_eviction: bool) -> Iterator[Finding]:
    """Raise Failure if a start with this goal would fail, evict keys, or not find a primary's saved data.

    If the server has keys but is a replica or saves nothing, data that is not found gives only a warning.
    With `allow_eviction`, a maxmemory below the memory in use is accepted.
    """
    is_accepted = allow_eviction and goal.name == "maxmemory"
    if not is_accepted and (harm := harm_at_start(context.server, goal.name, goal.value)):
        raise Failure(f"{harm}. Nothing was changed.")
    if not (harm := data_left_behind(context.server, goal.name, goal.value)):
        return
    if _has_data_on_disk_alone(context):
        live_or = "live, or " if _can_move_its_data_live(context, goal.name) else ""
        raise Failure(f"{harm}. Change that {live_or}while the server is a replica. Nothing was changed.")
    if context.server.databases():
        message = f"{harm}. Restart it before it becomes a primary that saves its data"
        yield Finding("restart-would-lose", "warning", goal.name, message)


def check_comeback(context: PlanContext, goals: Sequence[Goal]) -> Iterator[Finding]:
    """Raise Failure if these goals, once in the files, would stop the server's start or lose a login.

    Yield a warning if it would come back with another address or cluster setting.
    That can be meant, but `restart` refuses it.
    Only faults that the edit adds count, and not those that the files have already. Nothing is written.
    """
    server = context.server
    # Without CONFIG there are only the baseline's settings, and nothing to compare the files with.
    if not (goals and server.config("port")):
        return
    now = ConfigFiles(context)
    if not (edit := now.plan(goals)).new:
        return
    then = now.after(edit)
    member = replace(context.members[0], connection=server)
    try:
        known = set(obstacles_to_comeback(now, member))
        moves = [each for each in moves_at_restart(then, member) if each not in known]
        obstacles = [each for each in obstacles_to_comeback(then, member) if each not in {*known, *moves}]
        if then.users_at_start() != now.users_at_start():
            unsaved = unsaved_logins(server, context.host.name, now.users_at_start())
            lost = unsaved_logins(server, context.host.name, then.users_at_start())
            if lost := [each for each in lost if each not in unsaved]:
                obstacles.append(f"it would lose {first_few(lost)}. `remedis rotate` and `remedis users` change logins")
    except FileAccessError as error:
        obstacles = [str(error)]
    if obstacles:
        raise Failure(f"`restart` would refuse the new file: {obstacles[0]}. Nothing was changed.")
    if moves:
        message = f"{moves[0]}. `restart` refuses that, so move its clients and restart it by hand"
        yield Finding("moves-at-restart", "warning", context.host.name, message)


def require_files_that_stay(context: PlanContext, new: Mapping[str, str]) -> None:
    """Raise Failure if the `new` settings turn the AOF or snapshots on, and a restart would look for them elsewhere.

    That is so if the config files give `dir` or a data file's name another value than the live one.
    """
    read = ["dir", "appendfilename", "appenddirname"] if new.get("appendonly", "").lower() == "yes" else []
    if new.get("save", "").strip('" ') and context.server.setting("save") == "":
        read += ["dir", "dbfilename"]
    with suppress(FileAccessError):
        if not (read and context.host.file_access) or (files := ConfigFiles(context)).arguments is None:
            return
        for name, value in data_files_at_start(files):
            if name in read and name not in new and (live := context.server.setting(name)) not in (None, value):
                raise Failure(
                    f"it would save its data with `{name} {live}`, and look for it with `{name} {value}` after a "
                    f"restart. Restart it first, or add --set {shlex.quote(f'{name}={live}')}. Nothing was changed."
                )


def _can_move_its_data_live(context: PlanContext, name: str) -> bool:
    """Return whether `harden` can change this setting of the data's files on the running server.

    It cannot if the setting needs a restart, or if it is `dir` and the server has an AOF, which would stay behind.
    """
    leaves_an_aof = name == "dir" and context.server.setting("appendonly") == "yes"
    return not (leaves_an_aof or needs_restart(name, context.server))


def _has_data_on_disk_alone(context: PlanContext) -> bool:
    """Return whether this job's server is a primary with keys that it saves to disk.

    After a restart it gets them back only from its own files.
    """
    server = context.server
    saves = server.setting("save") or server.setting("appendonly") == "yes"
    return bool(saves and context.members[0].is_primary and server.databases())
