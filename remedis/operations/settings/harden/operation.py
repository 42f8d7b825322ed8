"""The options and the plan of `harden`."""

import os
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from remedis.core.errors import CommandError, Failure, UsageError
from remedis.core.options import Metavar, Text
from remedis.core.results import Change, Finding
from remedis.core.text import count, did_you_mean, is_secret
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Bookkeeping, Event, Step, Summary, subjects
from remedis.framework.operation import Behaviour, Impact, Operation
from remedis.framework.views import Layout
from remedis.inventory.host import Host
from remedis.operations.settings.harden.at_restart import (
    check_comeback,
    check_undone_files,
    check_values,
    require_files_that_stay,
)
from remedis.operations.settings.harden.connections import require_a_listener, require_free_connections
from remedis.operations.settings.harden.disk import (
    require_loadable_aof,
    require_working_snapshots,
    wait_for_aof,
    warn_of_first_snapshots,
    warn_of_skipped_writes,
)
from remedis.operations.settings.harden.passwords import current_requirepass, require_no_lockout
from remedis.operations.settings.harden.persistence import (
    BlindRewrite,
    CheckedRewrite,
    FileEdit,
    LiveOnly,
    PersistOutcome,
)
from remedis.operations.settings.harden.replicas import (
    require_replicas,
    warn_of_new_address,
    warn_of_refused_reads,
    warn_of_refused_writes,
)
from remedis.operations.settings.harden.side_effects import (
    require_aof_in_place,
    require_usable_limits,
    warn_of_side_effects,
)
from remedis.operations.settings.harden.undo import Reversal, apply_undo, plan_undo
from remedis.operations.settings.harden.unguard import note_guard
from remedis.server.conf import canonical
from remedis.server.connection import ReadOnlyServer
from remedis.state.history import UndoBy
from remedis.toolkit.config import buffer_limits, guard, ledger, neighbours
from remedis.toolkit.config.at_start import DATA_FILES, awaits_restart, needs_restart
from remedis.toolkit.config.borrowed import SETTINGS_TURN, GiveBack, still_borrowed
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.config.goals import BASELINE, Goal, goals_for, read_settings, shown
from remedis.toolkit.config.ledger import HardenRecord, Undo
from remedis.toolkit.config.live import (
    DATA_PLACES,
    MEMORY_SETTINGS,
    PORTS,
    read_live,
    require_room,
    set_live,
    setting_order,
)


@dataclass
class SettingsChange:
    """The wanted settings of one server, its live values, and the way to persist them."""

    goals: list[Goal]
    live: dict[str, str]
    persistence: LiveOnly
    unsaved: list[str]  # by earlier runs
    file_only: Collection[str] = ()  # the names of those that are not set live


HardenWork = SettingsChange | Reversal | GiveBack


class Harden(Operation[HardenWork]):
    """Turn on lazy freeing and a finer slowlog, and make the settings survive a restart.

    A value that is already stricter than the baseline stays. The inventory's redis_config, and then
    --set, are exact and win. Replicas go before their primaries.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.CHANGES
    no_undo: ClassVar[str] = "it was an undo itself; run harden again"
    example: ClassVar[str] = "remedis harden --limit cache --set maxmemory-policy=allkeys-lru --check"

    set: Annotated[dict[str, str], BeforeValidator(read_settings), Metavar("NAME=VALUE")] = Field(
        {}, repr=False, description="A setting beside the baseline, or in place of its value. Repeatable."
    )
    persist: Literal["auto", "rewrite", "edit", "none"] = Field(
        "auto",
        description="auto edits the config file where remedis can reach it, "
        "and else runs CONFIG REWRITE unless that looks unsafe.",
    )
    only: bool = Field(False, description="Change only --set and --masterauth: not the baseline, nor redis_config.")
    discover: bool = Field(False, description="Include replicas and cluster peers that the inventory lacks.")
    guard_user: Annotated[Text, Metavar("USER")] | None = Field(
        None, description="Take KEYS, FLUSHALL and FLUSHDB away from this ACL user."
    )
    at_restart: bool = Field(False, description="Write --set and redis_config to the file only, for the next restart.")
    masterauth: bool = Field(False, description="Set masterauth to the server's own password, where it has none.")
    allow_eviction: bool = Field(
        False, description="Also set a maxmemory, policy or backlog with which the server evicts or refuses writes."
    )
    undo: bool = Field(False, description="Restore what the last run changed, unless someone has changed it since.")
    run: Text | None = Field(None, description="With --undo: this run, and not the last one.")

    @model_validator(mode="after")
    def _undo_alone(self) -> Self:
        """Raise ValueError for options that do not go with --undo or --at-restart, and for --run without --undo."""
        if self.undo and (self.set or self.guard_user):
            raise ValueError("--undo restores the last run as a whole, and takes no --set or --guard-user")
        if self.at_restart and (self.persist not in ("auto", "edit") or self.guard_user or self.undo):
            raise ValueError("--at-restart edits the file, and goes with no other --persist, --guard-user or --undo")
        if self.run and not self.undo:
            raise ValueError("--run goes with --undo")
        return self

    @property
    def behaviour(self) -> Behaviour:
        """The task's scope and impact. With --discover it also covers the members that the inventory lacks."""
        return Behaviour(Scope.SERVER_AND_PEERS if self.discover else self.scope, self.impact)

    def output_layout(self, check: bool) -> Layout:
        """Return FOLDED with --check, so that the same plan on several hosts is shown once, and else EACH_HOST."""
        return Layout.FOLDED if check else Layout.EACH_HOST

    def work_for(self, host: Host) -> dict[str, Any]:
        """Return the options, and with them the host's redis_config unless --only or --undo ignores it."""
        if self.only or self.undo:
            return dict(self)
        return dict(self) | {"redis_config": host.get("redis_config", read_settings) or {}}

    def turn_name(self, host: Host) -> str:
        """Return SETTINGS_TURN, so that the job waits while another borrows, changes or saves the server's settings."""
        return SETTINGS_TURN

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Refuse a bad redis_config, and an option that edits files where a host has no ansible_connection."""
        for host in hosts:
            goals_for(host, self.set)
            if not host.file_access and (self.persist == "edit" or self.at_restart):
                editing = "--at-restart" if self.at_restart else "--persist edit"
                raise UsageError(f"{editing} needs ansible_connection (local or ssh), which {host.name} lacks")

    def plan(self, context: PlanContext) -> Iterator[Step[HardenWork] | Event]:
        """Yield the steps that give back borrowed settings, and then make and save the wanted ones, or undo a run.

        Raise Failure if a change would do harm, or the server lacks a setting that was asked for.
        Yield findings for peers that the inventory lacks, and for a server that hides CONFIG.
        """
        if borrowed := still_borrowed(context, context.server):  # or they would pass for the server's own
            yield Step(GiveBack(context.server, borrowed), borrowed, idempotent=False, undo_by=UndoBy("settings"))
        if self.undo:
            for event in plan_undo(context, self.run, force_rewrite=self.persist == "rewrite"):
                if isinstance(event, Step):
                    yield from self._check_reversal(context, event.work)
                yield Step(event.work, event.effects, idempotent=False) if isinstance(event, Step) else event
            return
        goals = goals_for(context.host, self.set)
        try:
            live = read_live(context.server, [goal.name for goal in goals])
        except CommandError as refusal:
            if refusal.code != "ERR":
                raise
            live = {}
        if not live:  # some services answer every CONFIG GET with nothing
            yield from self._plan_without_config(context, goals)
            return
        yield from self._unlisted_peers(context)
        if self.only:
            goals = [goal for goal in goals if goal.name in self.set]
        goals = yield from self._possible_goals(context.server, goals, live)
        yield from self._plan_goals(context, goals, live)

    def _check_reversal(self, context: PlanContext, reversal: Reversal) -> Iterator[Finding]:
        """Raise Failure if an undo's live values or restored files would do harm, and warn of side effects."""
        restored = [Goal(change.subject, str(change.after)) for change in reversal.changes]
        require_no_lockout(context, restored, {}, only=True)
        self._require_harmless(context, reversal.changes)
        self._require_own_data_files(context, {goal.name: goal.value for goal in restored})
        yield from _warnings(context.server, reversal.changes)
        if reversal.texts:
            texts = {path: restored for path, (_, restored) in reversal.texts.items()}
            file_only = sorted(reversal.undo.saved.keys() - {change.subject for change in reversal.changes})
            yield from check_undone_files(context, texts, file_only, allow_eviction=self.allow_eviction)

    def _plan_without_config(self, context: PlanContext, goals: list[Goal]) -> Iterator[Step[HardenWork] | Event]:
        """Plan for a server that hides CONFIG: yield findings that say what to set by hand or with --at-restart.

        With --at-restart and file access, yield the step that writes the file, for the baseline's settings only.
        """
        if not (context.host.file_access and context.server.about.get("config_file")):
            yield _config_hidden(goals)
            return
        goals = [goal for goal in goals if goal.name in self.set or not self.only]
        harmless = [goal for goal in goals if any(goal.name == each.name for each in BASELINE)]
        by_hand = [goal.name for goal in goals if goal not in harmless]
        by_hand += [flag for flag, on in (("--guard-user", self.guard_user), ("--masterauth", self.masterauth)) if on]
        if by_hand:
            message = "is renamed or disabled, so remedis cannot tell what these would do. Set them in the file by hand"
            yield Finding("config-hidden", "critical", "CONFIG", f"{message}: {', '.join(by_hand)}")
        if self.at_restart:
            yield from self._plan_goals(context, harmless, {goal.name: "unknown" for goal in harmless})
            yield Summary("CONFIG is hidden, so the live settings are not known")
        elif harmless:
            yield _restart_needed(context, harmless)

    def _plan_goals(
        self, context: PlanContext, goals: list[Goal], live: dict[str, str]
    ) -> Iterator[Step[HardenWork] | Event]:
        """Compare the goals with the server and its files, and yield one step that sets and saves those that differ.

        `live` has the server's present values, and gets those that it lacks. --masterauth adds a goal.
        Raise Failure if a change would lock someone out, block writes or connections, or lose data.
        Yield findings on side effects and values that await a restart. With --check or no work, yield the summary too.
        If the server has restarted since the last run, also have its record updated.
        """
        goals = [*goals, *self._masterauth_goal(context, goals)]
        unread = [goal.name for goal in goals if goal.name not in live or guard.user_of(goal.name)]
        live |= read_live(context.server, unread)
        goals.sort(key=lambda goal: setting_order(goal.name, live[goal.name], goal.value))
        goals, file_only = yield from self._split_by_restart(context, goals, live)
        differing = [goal for goal in goals if not goal.met_by(live[goal.name])]
        require_no_lockout(context, differing, self.set, only=self.only)
        unmet = [goal for goal in differing if goal.name not in file_only]
        for_restart = [goal for goal in differing if goal.name in file_only]
        record = yield from _current_record(context, goals, unmet)
        unsaved = record.unsaved
        record.unsaved = sorted({*record.unsaved, *(goal.name for goal in unmet)})
        persistence = self._persistence(context, record)
        outcome = persistence.plan(goals)
        changes = [_change(goal.name, live[goal.name], goal.value) for goal in unmet]
        yield from self._check_goals(context, goals, live, unmet, for_restart)
        for goal in for_restart:
            if goal.name not in outcome.obstacles:
                yield awaits_restart(context, goal.name, live[goal.name], goal.value)
        if context.run.check or not (changes or outcome.effects):
            yield from _report(len(changes), outcome, would=context.run.check)
        if changes or outcome.effects:
            items = [os.fsencode(f"{change.subject} = {change.after}") for change in changes]
            items += subjects(outcome.effects)
            work = SettingsChange(goals, live, persistence, unsaved, file_only)
            undo_by = UndoBy("settings")
            yield Step(work, [*changes, *outcome.effects], idempotent=False, undo_by=undo_by, items=items)

    def _check_goals(
        self,
        context: PlanContext,
        goals: Sequence[Goal],
        live: Mapping[str, str],
        unmet: Sequence[Goal],
        for_restart: Sequence[Goal],
    ) -> Iterator[Finding]:
        """Raise Failure if the new values would do harm, now or at the next restart, and warn of their side effects.

        Of all the `goals`, `unmet` are to be set live, and `for_restart` go into the file alone.
        `live` has the server's present values.
        """
        now = [_change(goal.name, live[goal.name], goal.value) for goal in unmet]
        # A value does the same harm when a restart sets it. Only the data's files have other rules then.
        later = [_change(goal.name, live[goal.name], goal.value) for goal in for_restart if goal.name not in DATA_FILES]
        self._require_harmless(context, now + later)
        self._require_own_data_files(context, {goal.name: goal.value for goal in (*unmet, *for_restart)})
        places = DATA_FILES.keys() - {"appendonly"}
        require_files_that_stay(
            context, {each.name: each.value for each in goals if each in unmet or each.name in places}
        )
        yield from check_comeback(context, for_restart)
        yield from _warnings(context.server, now, later)

    def _require_harmless(self, context: PlanContext, changes: Sequence[Change]) -> None:
        """Raise Failure if the changes would block writes or connections, evict keys, or spoil the AOF's next load.

        --allow-eviction skips the check of the memory settings.
        """
        changes = _by_canonical_names(changes)
        require_a_listener(context.server, changes)
        require_replicas(context.server, changes)
        require_working_snapshots(context.server, changes)
        require_free_connections(context.server, changes)
        require_usable_limits(changes)
        require_aof_in_place(context.server, changes)
        require_loadable_aof(context.server, changes)
        if not self.allow_eviction:
            require_room(context.server, changes)

    def _require_own_data_files(self, context: PlanContext, new: Mapping[str, str]) -> None:
        """Raise Failure if with these new settings the server would write a neighbour's data file, or load it."""

        def planned(host: Host) -> Mapping[str, str]:
            """Return the settings that this run is to give a host."""
            if host.name == context.host.name:
                return new
            if self.undo or host.name not in context.run.selection:
                return {}
            return self.set if self.only else {goal.name: goal.value for goal in goals_for(host, self.set)}

        starts_to_save = new.get("save", "").strip('" ')
        if not (starts_to_save or new.keys() & DATA_FILES):
            return
        if shared := neighbours.shared_data_file(context, context.host, context.server, planned):
            raise Failure(
                f"it would share {shared.path} with {shared.neighbour}, and overwrite or load its data; nothing was "
                "changed. Give each its own dir"
            )

    def _possible_goals(
        self, server: ReadOnlyServer, goals: Sequence[Goal], live: Mapping[str, str]
    ) -> Generator[Finding, None, list[Goal]]:
        """Return the goals for the settings that this server has, and the goal for --guard-user.

        Raise Failure if it lacks a setting of --set or redis_config. For one of the baseline, yield a finding.
        A setting counts as present if it is in `live`, the server's present values.
        """
        for goal in (goal for goal in goals if goal.name not in live):
            if goal.exact:
                hint = did_you_mean(goal.name, server.config("*"))
                raise Failure(f"{server.release} has no setting {goal.name}; nothing was changed.{hint}")
            yield Finding("not-available", "info", goal.name, f"skipped: {server.release} lacks this setting")
        possible = [goal.as_the_server_spells_it(live[goal.name]) for goal in goals if goal.name in live]
        if self.guard_user:
            turns_aof_on = any(goal.name == "appendonly" and goal.met_by("yes") for goal in possible)
            whole = guard.guard_goal(self.guard_user, server)
            if safe := (yield from guard.safe_for_aof(whole, server, turns_aof_on=turns_aof_on)):
                possible.append(safe)
        return possible

    def _masterauth_goal(self, context: PlanContext, goals: Sequence[Goal]) -> Iterator[Goal]:
        """With --masterauth, yield a goal that sets an empty masterauth to the server's requirepass.

        Without a requirepass, use our own password if we log in as the default user. Otherwise raise Failure.
        Also raise it if `goals` changes requirepass, since the copy would be outdated at once.
        A masterauth that an earlier run has left unsaved gets a goal too. Yield nothing if `goals` has one for it.
        """
        if not self.masterauth or any(canonical(goal.name) == "masterauth" for goal in goals):
            return
        live = context.server.setting("masterauth")
        if live and "masterauth" in ledger.load(context).unsaved:
            yield Goal("masterauth", live, exact=True)
        elif live == "":
            accepted = None if context.host.endpoint.username else context.server.link.password
            if not (password := current_requirepass(context.server) or accepted):
                raise Failure("it has no requirepass to copy; set masterauth and masteruser in its redis_config")
            if any(goal.name == "requirepass" and not goal.met_by(password) for goal in goals):
                raise Failure("--masterauth would copy the password that this run replaces; use --set masterauth")
            yield Goal("masterauth", password, exact=True)

    def _split_by_restart(
        self, context: PlanContext, goals: list[Goal], live: Mapping[str, str]
    ) -> Generator[Finding, None, tuple[list[Goal], list[str]]]:
        """Return the goals to work on, and the names of those among them that go into the file alone.

        With --at-restart, only the goals of --set and redis_config stay. Raise Failure if one is unsafe to start with.
        Without it, a goal that needs a restart is dropped, and a finding is yielded for it.
        """
        if self.at_restart:
            asked = [goal for goal in goals if goal.exact]
            yield from check_values(context, asked, live, allow_eviction=self.allow_eviction)
            return asked, [goal.name for goal in asked if not goal.met_by(live[goal.name])]
        fixed = [
            goal for goal in goals if not goal.met_by(live[goal.name]) and needs_restart(goal.name, context.server)
        ]
        for goal in fixed:
            if (
                context.host.file_access
                and not (edit := ConfigFiles(context).plan([goal])).goals
                and not edit.obstacles
            ):
                yield awaits_restart(context, goal.name, live[goal.name], goal.value)
            else:
                remedy = context.command("harden", set=[f"{goal.name}={goal.value}"], at_restart=True)
                yield Finding(
                    "refused", "critical", goal.name, "it cannot be set on a running server; add --at-restart", remedy
                )
        return [goal for goal in goals if goal not in fixed], []

    def apply(self, work: HardenWork, context: ApplyContext) -> Iterator[Event]:
        """Give back borrowed settings, undo a run, or change and save settings."""
        if isinstance(work, GiveBack):
            yield from work.run(context)
        elif isinstance(work, Reversal):
            yield from apply_undo(work, context)
        else:
            yield from self._change(work, context)

    def _change(self, work: SettingsChange, context: ApplyContext) -> Iterator[Event]:
        """Store the undo record, set the unmet goals live, and persist those that the server has accepted.

        Yield each change, a finding for each value that the server refuses or adjusts, and a summary.
        Before saving, wait for a newly enabled AOF to be written. At the end, store the server's updated record.
        """
        record = work.persistence.record
        goals = []
        changed = 0
        last_undo = record.undo
        unmet = [
            goal for goal in work.goals if not goal.met_by(work.live[goal.name]) and goal.name not in work.file_only
        ]
        undo = _record_undo(context, record, unmet, work.live)
        held_back: dict[str, str] = {}
        for goal in work.goals:
            if goal in unmet:
                try:
                    objection = held_back.get(goal.name) or set_live(context.server, goal.name, goal.value)
                except CommandError as refusal:
                    yield from _explain_refusal(refusal, unmet)
                    return
                now = read_live(context.server, [goal.name])[goal.name]
                if now != work.live[goal.name]:
                    changed += 1
                    note_guard(context, record, goal.name)
                    yield _change(goal.name, work.live[goal.name], now)
                elif goal.name not in work.unsaved:
                    record.unsaved.remove(goal.name)
                if objection:  # and so it must stay out of the file, where it would stop the start
                    yield Finding("refused", "critical", goal.name, objection)
                    held_back = _held_back_by(goal.name) | held_back
                    continue
                if not goal.met_by(now):
                    message = f"the server turned the value into {shown(goal.name, now)}"
                    yield Finding("adjusted", "warning", goal.name, message)
                    goal = Goal(goal.name, now, exact=True)
                    undo.live[goal.name][1] = undo.live[goal.name][1] and now
            goals.append(goal)
        # A CONFIG REWRITE also saves what an earlier run has set.
        if self.persist != "none" and "appendonly" in {*record.unsaved, *(goal.name for goal in goals)}:
            yield from wait_for_aof(context.server)
        outcome = work.persistence.apply(goals, undo, context)
        record.at_restart |= {
            goal.name: shown(goal.name, goal.value) or ""
            for goal in goals
            if goal.name in work.file_only and goal.name not in outcome.obstacles
        }
        undo.complete = not outcome.obstacles
        if not (changed or outcome.effects):  # --undo is still about the last run that changed something
            record.undo = last_undo
        ledger.save(context.records, context.server, record)
        yield from outcome.effects
        yield from _report(changed, outcome, would=False)

    def _persistence(self, context: PlanContext, record: HardenRecord) -> LiveOnly:
        """Return the way to persist settings that fits --persist and the access to the host's files.

        That is LiveOnly for `none`, and else BlindRewrite without file access.
        With file access it is CheckedRewrite for `rewrite`, and else FileEdit.
        """
        if self.persist == "none":
            return LiveOnly(context, record)
        if not context.host.file_access:
            return BlindRewrite(context, record, forced=self.persist == "rewrite")
        return (CheckedRewrite if self.persist == "rewrite" else FileEdit)(context, record)

    def _unlisted_peers(self, context: PlanContext) -> Iterator[Finding]:
        """Yield a warning, once in a run, for each peer that is neither in the inventory nor selected."""
        for peer in context.members[0].peers(context.fleet):
            first_to_say = context.run.shared(_unlisted_by).setdefault(peer.name, context.host) is context.host
            if not peer.listed and peer.name not in context.selected and first_to_say:
                message = "shares this data but is not in the inventory, and settings do not replicate"
                yield Finding("unlisted-peer", "warning", peer.name, message, self._discover_command(context))

    def _discover_command(self, context: PlanContext) -> str:
        """Return this run's command with --discover added, and without any --set of a secret."""
        pairs = [f"{name}={value}" for name, value in self.set.items() if not is_secret(name)]
        return context.command("harden", **{**self.as_flags(), "set": pairs, "discover": True})


def _warnings(server: ReadOnlyServer, now: Sequence[Change], later: Sequence[Change] = ()) -> Iterator[Finding]:
    """Yield the warnings for the changes that are made live `now`, and for those that a restart makes `later`.

    They are about known side effects, an address that is given up, first snapshots, refused reads or writes, and
    writes that an AOF's load would skip.
    """
    both = [*now, *later]
    yield from warn_of_side_effects(both)
    yield from warn_of_new_address(server, both)
    yield from warn_of_first_snapshots(server, both)
    yield from warn_of_refused_reads(server, _by_canonical_names(now))
    yield from warn_of_refused_writes(server, _by_canonical_names(both))
    yield from warn_of_skipped_writes(server, now)


def _unlisted_by() -> dict[str, Host]:
    """Return an empty map from an unlisted peer to the host that reports it. `Run.shared` keeps it."""
    return {}


def _current_record(
    context: PlanContext, goals: Sequence[Goal], unmet: Sequence[Goal]
) -> Generator[Bookkeeping, None, HardenRecord]:
    """Return the record of what `harden` has done on this server, or a new one if it has restarted since.

    A restart tests what an earlier run saved. So the new record lists each saved setting that is `unmet` again
    as overridden. A yielded event stores that record.
    """
    record = ledger.load(context)
    run_id = context.server.about.get("run_id", "")
    wrong = [goal.name for goal in unmet]
    if record.run_id != run_id:
        wanted_then = record.undo.live if record.undo else {}
        same_goal = {goal.name for goal in goals if goal.met_by(wanted_then.get(goal.name, [None, goal.value])[1])}
        lost = {*record.unproven, *record.overridden} & same_goal & set(wrong)
        earlier = record
        record = HardenRecord(run_id, overridden=sorted(lost), undo=record.undo)
        if earlier.run_id:  # else a later CONFIG SET would look like the restart's doing
            yield Bookkeeping(lambda records: ledger.save(records, context.server, record))
    return record


def _record_undo(context: ApplyContext, record: HardenRecord, unmet: Sequence[Goal], live: Mapping[str, str]) -> Undo:
    """Store and return the undo record, with each unmet goal's old and new value. Passwords are not stored.

    It extends an incomplete earlier record. This comes before the first change, so that a kill loses nothing.
    """
    undo = record.undo = record.undo if record.undo and not record.undo.complete else Undo()
    undo.runs = list(dict.fromkeys([*undo.runs, context.run.state.run_id]))
    for goal in unmet:
        before, earlier = undo.live.get(goal.name, [live[goal.name], None])
        after = buffer_limits.after_both(goal.name, earlier, goal.value)
        undo.live[goal.name] = [None, None] if is_secret(goal.name) else [before, after]
    ledger.save(context.records, context.server, record)
    return undo


def _held_back_by(refused: str) -> dict[str, str]:
    """Return the settings that must stay as they are once the server has refused this one, each with the reason.

    The memory settings were found safe only together, and so were the ports.
    Saving was found safe only in the new place, since the old one may be a neighbour's.
    So the result has all memory settings, or both ports, or dir, dbfilename, save and appendonly, or else nothing.
    """
    names: Sequence[str] = next((together for together in (MEMORY_SETTINGS, PORTS) if refused in together), ())
    if refused in DATA_PLACES:
        names = (*DATA_PLACES, "save", "appendonly")
    return dict.fromkeys(names, f"left as it is, since {refused} was refused")


def _by_canonical_names(changes: Sequence[Change]) -> list[Change]:
    """Return the changes with an alias such as min-slaves-to-write replaced by the name that the checks know."""
    return [each if guard.user_of(each.subject) else replace(each, subject=canonical(each.subject)) for each in changes]


def _change(name: str, before: str, after: str) -> Change:
    """Return the change of one setting, with stars for a secret value."""
    return Change(name, shown(name, before), shown(name, after))


def _report(changes: int, outcome: PersistOutcome, *, would: bool) -> Iterator[Event]:
    """Yield the summary of how many settings change and whether they are persisted, then the outcome's findings.

    `would` words the summary for --check.
    """
    verdict = "not persisted" if outcome.obstacles else outcome.verdict
    if would and outcome.effects and not outcome.obstacles:
        verdict = "to be persisted"
    yield Summary(f"{count(changes, 'setting') if changes else 'no live setting to change'}, {verdict}")
    yield from outcome.findings()


def _explain_refusal(refusal: CommandError, goals: Sequence[Goal]) -> Iterator[Finding]:
    """Yield the finding that CONFIG is hidden, with the goals to set by hand. Raise `refusal` if it is no ERR."""
    if refusal.code != "ERR":
        raise refusal
    yield _config_hidden(goals)


def _config_hidden(goals: Sequence[Goal]) -> Finding:
    """Return the finding that CONFIG is hidden, with the settings to make by hand."""
    wanted: Mapping[str, object] = {goal.name: shown(goal.name, goal.value) for goal in goals}
    message = "is renamed or disabled, as on a managed service. Set these parameters in its console: "
    return Finding("config-hidden", "critical", "CONFIG", message + ", ".join(f"{n}={v}" for n, v in wanted.items()))


def _restart_needed(context: PlanContext, goals: Sequence[Goal]) -> Finding:
    """Return the finding for a server that hides CONFIG: critical until its file has the goals, then a warning."""
    edit = ConfigFiles(context).plan(goals)
    missing = [f"{goal.name}={goal.value}" for goal in goals if goal in edit.goals or goal.name in edit.obstacles]
    if not missing:
        message = "is renamed or disabled. The file has the settings, and the server has them once it has restarted"
        return Finding("config-hidden", "warning", "CONFIG", message)
    message = "is renamed or disabled, so nothing can be set live. Write the file with --at-restart, and then restart"
    remedy = context.command("harden", at_restart=True, only=True, set=missing)
    return Finding("config-hidden", "critical", "CONFIG", message, remedy)
