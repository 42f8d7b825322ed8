"""Checks of the configuration."""

from collections.abc import Iterator
from contextlib import suppress

from remedis.core.errors import Failure, FileAccessError
from remedis.core.results import Finding
from remedis.core.text import command_line, first_few, is_secret
from remedis.framework.events import Event
from remedis.keyspace.members import replica_addresses
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable
from remedis.toolkit.config import ledger
from remedis.toolkit.config.at_start import (
    Harm,
    awaits_restart,
    harms_at_start,
    return_as_replica,
    skipped_transactions,
)
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.config.goals import BASELINE, Goal, goals_for, same, shown
from remedis.toolkit.config.live import read_live
from remedis.toolkit.config.neighbours import shared_data_file

# After a failover, a replica's own values of these decide how it behaves.
_SHARED = (*(goal.name for goal in BASELINE), "maxmemory", "maxmemory-policy")
_OFTEN_AT_RESTART = ("io-threads", "databases", "tcp-backlog", "cluster-enabled")  # also where a person edited the file


def hardening(check: CheckContext) -> Iterator[Event]:
    """Yield one warning that lists the live settings which miss the baseline or redis_config."""
    if wrong := [
        f"{goal.name} is {shown(goal.name, value)}" for goal, value in _goals(check) if not goal.met_by(value)
    ]:
        listed = first_few(wrong)
        yield check.finding("not-hardened", "warning", "settings", listed, "harden")


def drift(check: CheckContext) -> Iterator[Event]:
    """Yield a warning for each replica that differs from this server in a hardened setting or its memory limits.

    It connects to each replica, and allows the differences that the inventory asks for. The remedy copies this server's
    values, or hardens this server if those are wrong. Raise NotApplicable if it has no replicas.
    """
    context = check.context
    if not replica_addresses(check.member.replication):
        raise NotApplicable
    goals = _goals(check)
    names = [*_SHARED, *(goal.name for goal, _ in goals if not is_secret(goal.name))]
    ours = read_live(check.server, dict.fromkeys(names))
    unhardened = {goal.name for goal, value in goals if not goal.met_by(value)}
    for replica in check.member.replicas(context.fleet):
        theirs = read_live(context.session.connect(replica.endpoint), ours)
        # The inventory can set a replica apart, as when it alone keeps an AOF or has another priority.
        own = {goal.name: goal for goal in goals_for(replica) if goal.exact}
        alike = {name for name in ours if (own[name].met_by(ours[name]) if name in own else name in _SHARED)}
        alike |= {goal.name for goal, _ in goals if own.get(goal.name) == goal}
        if different := {name: value for name, value in theirs.items() if name in alike and value != ours[name]}:
            evidence = ", ".join(
                f"{name} is {value} there and {ours[name]} here" for name, value in list(different.items())[:3]
            )
            # Where it is the primary that is wrong, its values are no example to follow.
            if copied := [f"{name}={ours[name]}" for name in different if name not in unhardened]:
                remedy: str = command_line("harden", set=copied, discover=not replica.listed, **replica.selector)
            else:
                remedy = context.command("harden")
            yield Finding("replica-differs", "warning", replica.name, evidence, remedy)


def persistence(check: CheckContext) -> Iterator[Event]:
    """Yield findings if a restart would lose data or settings that are right now, or if a saved setting awaits one.

    Without file access, it knows only the settings that `harden` could not save. If there are none, raise Failure,
    since it cannot tell. `hardening` checks the settings that are wrong now.
    """
    context = check.context
    right = [goal for goal, value in _goals(check) if goal.met_by(value)]
    if context.host.file_access:
        files = ConfigFiles(context)
        yield from _lost_at_restart(check, files)
        yield from _awaiting_restart(check, files)
        edit = files.plan(right)
        lost = dict.fromkeys((goal.name for goal in edit.goals), "the config file says otherwise") | edit.obstacles
    else:
        record = ledger.load(context)
        known = record.unsaved + record.overridden if record.run_id == check.server.about.get("run_id") else []
        if not (lost := {goal.name: "harden could not save it" for goal in right if goal.name in known}):
            raise Failure("the config file cannot be seen without ansible_connection")
    if lost:
        message = f"would not survive a restart: {next(iter(lost.values()))}"
        yield check.finding("not-persisted", "warning", ", ".join(lost), message, "harden")


def _lost_at_restart(check: CheckContext, files: ConfigFiles) -> Iterator[Finding]:
    """Yield a critical finding if a restart with the present config files would lose data.

    It names only the first cause: a failed start, data files that are missed or shared, a return as a replica, or
    skipped transactions. Files that cannot be read give no finding.
    """
    server = check.server
    saves = server.setting("save") or server.setting("appendonly") == "yes"
    with suppress(FileAccessError):  # which the check of the settings reports
        holds_data = bool(check.is_primary and server.databases())
        harms = list(harms_at_start(files, server, has_the_only_copy=holds_data and bool(saves)))
        harms += return_as_replica(files) if holds_data and not check.member.has_replicas else ()
        harms += skipped_transactions(files, server) if holds_data else ()
        if holds_data and saves and (shared := shared_data_file(check.context, check.context.host, server)):
            harms.append(Harm(f"{shared.neighbour} saves to {shared.path} too. Give each its own dir"))
        for harm in harms[:1]:
            remedy = check.context.command("harden", only=True, set=[harm.cure]) if harm.cure else ""
            message = f"any restart would cost data: {harm.text}"
            yield Finding("restart-would-lose", "critical", "config file", message, remedy)


def _awaiting_restart(check: CheckContext, files: ConfigFiles) -> Iterator[Finding]:
    """Yield a finding for each restart-only setting whose value in the file is not live yet."""
    if not files.main:
        return
    configuration = files.load()
    names = dict.fromkeys([*ledger.load(check.context).at_restart, *_OFTEN_AT_RESTART])
    saved = {name: value for name in names if (value := files.saved(configuration, name)) is not None}
    for name, live in read_live(check.server, saved).items():
        if not same(name, saved[name], live) and not files.on_command_line(name):
            yield awaits_restart(check.context, name, live, saved[name])


def _goals(check: CheckContext) -> list[tuple[Goal, str]]:
    """Return each wanted setting of the baseline and redis_config that the server has, with its live value.

    Raise Failure if CONFIG GET shows none of them.
    """
    goals = goals_for(check.context.host)
    live = read_live(check.server, [goal.name for goal in goals])
    if not live:
        raise Failure("CONFIG GET shows none of the settings")
    return [(goal, live[goal.name]) for goal in goals if goal.name in live]
