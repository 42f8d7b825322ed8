"""The harden task."""

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from remedis.errors import Failure, Refused, UsageError
from remedis.fleet.host import Host
from remedis.operations.base import Operation, Run, Scope, Target
from remedis.operations.events import Event, Step, Summary
from remedis.operations.harden import guard, ledger
from remedis.operations.harden.goals import BASELINE, Goal, is_secret, shown
from remedis.operations.harden.ledger import Record, Undo
from remedis.operations.harden.live import read_live, require_room, set_live
from remedis.operations.harden.persistence import BlindRewrite, CheckedRewrite, FileEdit, LiveOnly, Outcome
from remedis.operations.harden.undo import Reversal, apply_undo, plan_undo
from remedis.options import Metavar, Text, as_pairs, as_written
from remedis.results import Change, Finding
from remedis.server.conf import canonical
from remedis.server.connection import Server
from remedis.text import count, did_you_mean


def _settings(given: object) -> dict[str, str]:
    settings = {}
    for name, value in as_pairs(given).items():
        if not re.fullmatch(r"[A-Za-z][\w.-]*", name):
            raise ValueError("a setting's name holds only letters, digits and dashes")
        if canonical(name) == "replicaof":
            raise ValueError(f"{name} is a role, not a setting; change it with REPLICAOF or a failover")
        if value is None:
            raise ValueError(f'{name} has no value; write "" for an empty one')
        words = value if isinstance(value, list) else [value]
        # YAML reads yes and no as booleans.
        text = " ".join(("yes" if word else "no") if isinstance(word, bool) else as_written(word) for word in words)
        quoted = len(text) > 1 and text[0] == text[-1] == '"' and not is_secret(name)
        settings[name.lower()] = text[1:-1] if quoted else text
    return settings


@dataclass
class Work:
    goals: list[Goal]
    live: dict[str, str]
    persistence: LiveOnly
    unsaved: list[str]  # by earlier runs


class Harden(Operation[Work | Reversal]):
    """Turn on lazy freeing and a finer slowlog, and make the settings survive a restart.

    A value that is already stricter than the baseline stays. The inventory's redis_config, and then
    --set, are exact and win. Replicas go before their primaries.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    example: ClassVar[str] = "remedis harden --limit cache --set maxmemory-policy=allkeys-lru --check"

    set: Annotated[dict[str, str], BeforeValidator(_settings), Metavar("NAME=VALUE")] = Field(
        {}, repr=False, description="A setting beside the baseline, or in place of its value. Repeatable."
    )
    persist: Literal["auto", "rewrite", "edit", "none"] = Field(
        "auto",
        description="auto edits the config file where remedis can reach it, "
        "and else runs CONFIG REWRITE unless that looks unsafe.",
    )
    discover: bool = Field(False, description="Include replicas and cluster peers that the inventory lacks.")
    guard_user: Annotated[Text, Metavar("USER")] | None = Field(
        None, description="Take KEYS, FLUSHALL and FLUSHDB away from this ACL user."
    )
    allow_eviction: bool = Field(False, description="Also set a maxmemory that is below the memory in use.")
    undo: bool = Field(False, description="Restore what the last run changed, unless someone has changed it since.")

    @model_validator(mode="after")
    def _undo_alone(self) -> Self:
        if self.undo and (self.set or self.guard_user):
            raise ValueError("--undo restores the last run as a whole, and takes no --set or --guard-user")
        return self

    @property
    def discovers(self) -> bool:
        return self.discover

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        for host in hosts:
            self.goals(host)
            if self.persist != "none" and not host.file_access and self.persist == "edit":
                raise UsageError(f"--persist edit needs ansible_connection (local or ssh), which {host.name} lacks")

    def goals(self, host: Host) -> list[Goal]:
        asked = {**(host.get("redis_config", _settings) or {}), **self.set}
        goals = [*BASELINE, *(Goal(name, value, exact=True) for name, value in asked.items())]
        return list({canonical(goal.name): goal for goal in goals}.values())

    def plan(self, target: Target) -> Iterator[Step[Work | Reversal] | Event]:
        if self.undo:
            for event in plan_undo(target, force_rewrite=self.persist == "rewrite"):
                if isinstance(event, Step) and not self.allow_eviction:
                    require_room(target.server, event.work.changes)
                yield Step(event.work, event.effects) if isinstance(event, Step) else event
            return
        goals = self.goals(target.host)
        try:
            live = read_live(target.server, [goal.name for goal in goals])
        except Refused as refusal:
            yield from _managed(refusal, goals)
            return
        if not live:  # some services answer every CONFIG GET with nothing
            yield _config_hidden(goals)
            return
        yield from self._unlisted_peers(target)
        goals = yield from self._possible_goals(target.server, goals, live)
        live |= read_live(target.server, [goal.name for goal in goals if guard.user_of(goal.name)])
        unmet = [goal for goal in goals if not goal.met_by(live[goal.name])]
        record = _current_record(target, goals, unmet)
        unsaved, record.unsaved = record.unsaved, sorted({*record.unsaved, *(goal.name for goal in unmet)})
        persistence = self._persistence(target, record)
        outcome = persistence.plan(goals)
        changes = [_change(goal.name, live[goal.name], goal.value) for goal in unmet]
        if not self.allow_eviction:
            require_room(target.server, changes)
        if target.run.check or not (changes or outcome.effects):
            yield from _report(len(changes), outcome, would=target.run.check)
        if changes or outcome.effects:
            yield Step(Work(goals, live, persistence, unsaved), [*changes, *outcome.effects])

    def _possible_goals(
        self, server: Server, goals: Sequence[Goal], live: Mapping[str, str]
    ) -> Generator[Finding, None, list[Goal]]:
        """The settings that this server has, and the guard."""
        for goal in (goal for goal in goals if goal.name not in live):
            if goal.exact:
                hint = did_you_mean(goal.name, server.config("*"))
                raise Failure(f"{server.release} has no setting {goal.name}; nothing was changed.{hint}")
            yield Finding("not-available", "info", goal.name, f"skipped: {server.release} lacks this setting")
        possible = [goal.vetted(live[goal.name]) for goal in goals if goal.name in live]
        if self.guard_user:
            turns_aof_on = any(goal.name == "appendonly" and goal.met_by("yes") for goal in possible)
            whole = guard.guard_goal(self.guard_user, server)
            if safe := (yield from guard.safe_for_aof(whole, server, turns_aof_on=turns_aof_on)):
                possible.append(safe)
        return possible

    def apply(self, work: Work | Reversal, target: Target) -> Iterator[Event]:
        if isinstance(work, Reversal):
            yield from apply_undo(work, target)
            return
        record, goals, changed = work.persistence.record, [], 0
        last_undo = record.undo
        unmet = [goal for goal in work.goals if not goal.met_by(work.live[goal.name])]
        undo = _record_undo(target, record, unmet, work.live)
        for goal in work.goals:
            if goal in unmet:
                try:
                    objection = set_live(target.server, goal.name, goal.value)
                except Refused as refusal:
                    yield from _managed(refusal, unmet)
                    return
                now = read_live(target.server, [goal.name])[goal.name]
                if now != work.live[goal.name]:
                    changed += 1
                    yield _change(goal.name, work.live[goal.name], now)
                elif goal.name not in work.unsaved:
                    record.unsaved.remove(goal.name)
                if objection:  # and so it must stay out of the file, where it would stop the start
                    yield Finding("refused", "critical", goal.name, objection)
                    continue
                if not goal.met_by(now):
                    message = f"the server turned the value into {shown(goal.name, now)}"
                    yield Finding("adjusted", "warning", goal.name, message)
                    goal = Goal(goal.name, now, exact=True)
                    undo.live[goal.name][1] = undo.live[goal.name][1] and now
            goals.append(goal)
        outcome = work.persistence.apply(goals, undo)
        undo.complete = not outcome.obstacles
        if not (changed or outcome.effects):  # --undo is still about the last run that changed something
            record.undo = last_undo
        ledger.save(target, record)
        yield from outcome.effects
        yield from _report(changed, outcome, would=False)

    def _persistence(self, target: Target, record: Record) -> LiveOnly:
        if self.persist == "none":
            return LiveOnly(target, record)
        if not target.host.file_access:
            return BlindRewrite(target, record, forced=self.persist == "rewrite")
        return (CheckedRewrite if self.persist == "rewrite" else FileEdit)(target, record)

    def _unlisted_peers(self, target: Target) -> Iterator[Finding]:
        for peer in target.members[0].peers(target.fleet):
            first_to_say = target.run.first_time(("unlisted", peer.name))
            if not peer.listed and peer.name not in target.selected and first_to_say:
                message = "shares this data but is not in the inventory, and settings do not replicate"
                yield Finding("unlisted-peer", "warning", peer.name, message, self._again(target))

    def _again(self, target: Target) -> str:
        """This run's command with --discover, less any password."""
        pairs = [f"{name}={value}" for name, value in self.set.items() if not is_secret(name)]
        persist = None if self.persist == "auto" else self.persist
        return target.command("harden", discover=True, set=pairs, persist=persist, guard_user=self.guard_user)


def _current_record(target: Target, goals: Sequence[Goal], unmet: Sequence[Goal]) -> Record:
    """A restart is the real test of what an earlier run saved."""
    record, run_id = ledger.load(target), target.server.about.get("run_id", "")
    wrong = [goal.name for goal in unmet]
    if record.run_id != run_id:
        wanted_then = record.undo.live if record.undo else {}
        same_goal = {goal.name for goal in goals if goal.met_by(wanted_then.get(goal.name, [None, goal.value])[1])}
        lost = {*record.unproven, *record.overridden} & same_goal & set(wrong)
        earlier, record = record, Record(run_id, overridden=sorted(lost), undo=record.undo)
        if earlier.run_id and not target.run.check:  # else a later CONFIG SET would look like the restart's doing
            ledger.save(target, record)
    return record


def _record_undo(target: Target, record: Record, unmet: Sequence[Goal], live: Mapping[str, str]) -> Undo:
    """Before the first change, so that a kill loses nothing."""
    undo = record.undo = record.undo if record.undo and not record.undo.complete else Undo()
    for goal in unmet:
        before = undo.live.get(goal.name, [live[goal.name]])[0]
        undo.live[goal.name] = [None, None] if is_secret(goal.name) else [before, goal.value]
    ledger.save(target, record)
    return undo


def _change(name: str, before: str, after: str) -> Change:
    return Change(name, shown(name, before), shown(name, after))


def _report(changes: int, outcome: Outcome, *, would: bool) -> Iterator[Event]:
    verdict = "not persisted" if outcome.obstacles else outcome.verdict
    if would and outcome.effects and not outcome.obstacles:
        verdict = "to be persisted"
    yield Summary(f"{count(changes, 'setting') if changes else 'the live settings are right'}, {verdict}")
    yield from outcome.findings()


def _managed(refusal: Refused, goals: Sequence[Goal]) -> Iterator[Finding]:
    if refusal.code != "ERR":
        raise refusal
    yield _config_hidden(goals)


def _config_hidden(goals: Sequence[Goal]) -> Finding:
    wanted: Mapping[str, object] = {goal.name: shown(goal.name, goal.value) for goal in goals}
    message = "is renamed or disabled, as on a managed service. Set these parameters in its console: "
    return Finding("config-hidden", "critical", "CONFIG", message + ", ".join(f"{n}={v}" for n, v in wanted.items()))
