"""Checks a playbook for every host, and then runs it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from remedis.core.documents import read_text
from remedis.core.errors import UsageError
from remedis.core.results import Result
from remedis.core.text import did_you_mean
from remedis.framework.context import Scope
from remedis.framework.operation import Impact, Operation, spans_hosts
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import LOCALHOST, Host, localhost
from remedis.inventory.templating import Variables
from remedis.operations.hosts import Hosts
from remedis.playbook.model import INVENTORY_ONLY, Play, PlaybookStep, load_playbook
from remedis.playbook.options import PlayOptions, split_tags
from remedis.playbook.rendering import Call, Pending, calls, ignores_errors
from remedis.runner.dispatcher import Assignment
from remedis.runner.engine import Engine
from remedis.runner.request import Request
from remedis.runner.serial import batch_sizes, in_batches
from remedis.runner.settings import Settings

Registered = dict[str, dict[str, Any]]  # by host, then by name


class Player:
    """One playbook on one inventory."""

    def __init__(self, options: PlayOptions, settings: Settings) -> None:
        self._options = options
        self._settings = settings
        self._unsure: set[str] = set()  # results that a check has registered after a step that would change something
        self._extra = options.definitions
        self.plays = load_playbook(options.file)
        known = {tag for play in self.plays for step in play.steps for tag in step.tags} | {"all", "always", "never"}
        if options.only:
            names = [play.name for play in self.plays]
            if options.only not in names:
                raise UsageError(f"{options.file} has no play named {options.only}.{did_you_mean(options.only, names)}")
            self.plays = [play for play in self.plays if play.name == options.only]
        self._tags, self._skipped_tags = split_tags(options.tags), split_tags(options.skip_tags)
        if tag := min((self._tags | self._skipped_tags) - known, default=None):
            raise UsageError(f"no step of {options.file} has the tag {tag}.{did_you_mean(tag, known)}")
        self.fleet = Fleet(settings.inventory, settings.url, options.file.parent)

    def validate(self) -> bool:
        """Refuse whatever can be refused now. Returns whether the playbook needs confirming."""
        pending: Registered = {}
        written: set[Path] = set()
        confirm = False
        self._validate_extra_variables()
        if not any([self.hosts(play) for play in self.plays]):  # noqa: C419
            raise UsageError(f"--limit {self._settings.limit} leaves no host for any play")
        with Engine(Request(self._settings), self.fleet) as engine:
            for play in self.plays:
                hosts = self.hosts(play)
                self._batch_sizes(play, len(hosts))
                for step in self._steps(play):
                    files: set[Path] = set()
                    for host in hosts:
                        variables = self._variables(play, step, host, pending)
                        ignores_errors(step, variables)
                        for call in calls(step, variables):
                            operation = call.operation
                            confirm |= operation.needs_confirmation if operation else call.undecided and step.may_remove
                            paths = {value for _, value in operation or () if isinstance(value, Path)}
                            # A file that an earlier step is to write cannot be looked at yet.
                            if operation and not call.undecided and not paths & written:
                                self._validate_call(engine, step, host, operation)
                            files |= paths
                        if step.register:
                            pending.setdefault(host.name, {})[step.register] = Pending()
                    written |= files
        return confirm

    def play(self, engine: Engine) -> None:
        registered: Registered = {}
        failed: set[str] = set()
        engine.fleet, engine.request = self.fleet, engine.request.with_settings(serial=None)
        engine.begin(writes=False)
        engine.report.has_work = True  # reports are written, and some conditions hold, only in the real run
        for play in self.plays:
            for batch in self._batches(play, engine):
                engine.observer.play(play.name)
                failed_before = len(failed)
                for step in self._steps(play):
                    if hosts := [host for host in batch if host.name not in failed]:
                        if _stops_before(engine, step, hosts):
                            return
                        failed |= self._run_step(engine, play, step, hosts, registered)
                if len(failed) > failed_before and (self._settings.serial or "serial" in play.source):
                    engine.warn(f"{play.name}: a host failed, so no later batch or play was started")
                    return

    def hosts(self, play: Play) -> list[Host]:
        place = play.source.place("hosts")
        pattern = self.render(play, "hosts", play.hosts)
        pattern = ",".join(map(str, pattern)) if isinstance(pattern, list) else str(pattern)
        if pattern == LOCALHOST and LOCALHOST not in self.fleet.names:
            return [localhost()]
        limit = self._settings.limit
        if limit is not None:
            self.fleet.select(limit)  # a mistake in it is not the play's
        try:
            return self.fleet.select(pattern, limit)
        except UsageError as error:
            raise error.at(place) from None

    def render(self, play: Play, keyword: str, value: Any) -> Any:
        """A keyword of the play, which sees no host's variables."""
        variables = Variables({**play.variables, **self._extra}, {"groups": self.fleet.groups})
        return variables.render(value, play.source.place(keyword), keyword)

    def _validate_extra_variables(self) -> None:
        """With a misspelt --var, the default would decide how much is removed."""
        if not self._extra:
            return
        inherited = {  # by identity, since hosts share their groups' values
            id(definition.value): definition.value
            for play in self.plays
            for host in self.hosts(play)
            for definition in host.variables.defined.values()
        }
        templates = [read_text(self._options.file), *(text for text in map(str, inherited.values()) if "{" in text)]
        words = set(re.findall(r"\w+", " ".join(templates)))
        for name in self._extra:
            if INVENTORY_ONLY.fullmatch(name):
                raise UsageError(f"--var {name} has an effect only in the inventory; set it there")
            if name not in words:
                declared = {each for play in self.plays for each in play.variables}
                hint = did_you_mean(name, declared) or did_you_mean(name, words)
                raise UsageError(f"--var {name}: {self._options.file} uses no such variable.{hint}")

    def _steps(self, play: Play) -> Iterator[PlaybookStep]:
        for step in play.steps:
            asked_for = step.tags & {*self._tags, "always"}
            by_default = "never" not in step.tags and (not self._tags or "all" in self._tags)
            skipped = step.tags & self._skipped_tags or ("all" in self._skipped_tags and "always" not in step.tags)
            if (asked_for or by_default) and not skipped:
                yield step

    def _variables(self, play: Play, step: PlaybookStep, host: Host, registered: Registered) -> Variables:
        facts = {"playbook_dir": str(self._options.file.parent.absolute()), "ansible_check_mode": self._settings.check}
        defined = {**play.variables, **step.variables, **self._extra}
        results = {name: value for name, value in registered.get(host.name, {}).items() if name not in self._extra}
        return host.variables.extended(defined, facts | results)

    def _batch_sizes(self, play: Play, hosts: int) -> list[int]:
        serial = self._settings.serial or self.render(play, "serial", play.source.get("serial", "100%"))
        try:
            return batch_sizes(serial, hosts)
        except UsageError as error:
            raise error.at(play.source.place("serial")) from None

    def _batches(self, play: Play, engine: Engine) -> Iterator[list[Host]]:
        hosts = self.hosts(play)
        sizes = self._batch_sizes(play, len(hosts))
        if sizes[0] < len(hosts):
            order = {name: rank for rank, name in enumerate(engine.rolling_order(dict.fromkeys(hosts, Hosts())))}
            hosts.sort(key=lambda host: order[host.name])
        return in_batches(hosts, sizes)

    def _validate_call(self, engine: Engine, step: PlaybookStep, host: Host, operation: Operation[Any]) -> None:
        try:
            if host.name not in self.fleet.names and operation.behaviour.scope is not Scope.LOCAL:
                raise UsageError(f"{step.task} needs a server, and {host.name} is not in the inventory")
            engine.validate({host: operation})
        except UsageError as error:
            raise error.at(step.source.place(step.task)) from None

    def _run_step(
        self, engine: Engine, play: Play, step: PlaybookStep, hosts: Sequence[Host], registered: Registered
    ) -> set[str]:
        """Returns the hosts that have failed."""
        turns: dict[Host, list[Call]] = {}
        outcomes: dict[Host, list[tuple[Call, list[Result]]]] = {host: [] for host in hosts}
        ignoring = set()
        for host in hosts:
            variables = self._variables(play, step, host, registered)
            try:
                turns[host] = list(calls(step, variables, self._unsure))
                ignoring |= {host} if ignores_errors(step, variables) else set()
            except UsageError as error:  # from a registered result; by now data may have changed
                outcomes[host].append(
                    (Call(None, step.name), [engine.add_result(Result(step.task, host.name, "failed", str(error)))])
                )
        if idle := [host for host, some in turns.items() if not some]:
            engine.observer.task(step.name, engine.settings.check)
            for host in idle:
                engine.add_result(Result(step.task, host.name, "skipped", "its loop has no items"))
        for turn in zip_longest(*turns.values()):
            due = {host: call for host, call in zip(turns, turn, strict=True) if call}
            if _stops_before(engine, step, due):
                break
            for host, results in self._run_turn(engine, step, due).items():
                outcomes[host].append((due[host], results))
        if engine.settings.check and step.register:
            would_change = any(result.status == "changed" for result in engine.report.results)
            if would_change or step.operation.impact is not Impact.REPORTS:
                self._unsure.add(step.register)
        return _record(step, outcomes, ignoring, registered)

    def _run_turn(self, engine: Engine, step: PlaybookStep, due: dict[Host, Call]) -> dict[Host, list[Result]]:
        first = next(iter(due.values()))
        title = first.name
        if "loop" in step.source and "item" not in step.name:
            title += f" ({first.item})"
        if any(call.undecided for call in due.values()):
            title += " (may run: its condition is not known yet)"
        groups: dict[str, dict[Host, Operation[Any]]] = {}
        for host, call in due.items():
            if operation := call.operation:
                # Hosts share a report only if they ask for the same one.
                groups.setdefault(repr(dict(operation)) if spans_hosts(operation) else "", {})[host] = operation
        answers: dict[Host, list[Result]] = {}
        for assigned in groups.values():
            answers |= _run_group(engine, step, assigned, title, may_run=any(due[host].undecided for host in assigned))
        if not groups:
            engine.observer.task(title, engine.settings.check)
        for host in due:
            if host not in answers:
                why = "may run, but cannot be planned yet" if due[host].undecided else "its condition is false"
                answers[host] = [engine.add_result(Result(step.task, host.name, "skipped", why))]
        return answers


def _stops_before(engine: Engine, step: PlaybookStep, hosts: Iterable[Host]) -> bool:
    """A run that stops between two steps has work left, although each step that it began is done."""
    engine.report.stopped = reason = engine.control.reason
    if reason and not any(result.unfinished for result in engine.report.results):
        engine.observer.task(step.name, engine.settings.check)
        for host in hosts:
            engine.add_result(
                Result(step.task, host.name, "skipped", f"not started: stopped by {reason}", unfinished=True)
            )
    return bool(reason)


def _covering(hosts: Iterable[Host], results: Sequence[Result], engine: Engine) -> dict[Host, list[Result]]:
    """A member of a keyspace shares the outcome of the member that did the work, failure included."""
    same_as: dict[str, set[str]] = defaultdict(set)
    positions: dict[str | None, set[int]] = defaultdict(set)
    for position, result in enumerate(results):
        if result.same_as:
            same_as[result.host].add(result.same_as)
        else:
            positions[result.host].add(position)
            positions[engine.origins.get(result.host)].add(position)
    covering = {}
    for host in hosts:
        names = {host.name}
        for _ in range(3):  # a Sentinel names a primary, which may be one of several names for a server
            names |= {other for name in names for other in same_as[name]}
        names.add(LOCALHOST)  # where a report that could not be delivered is recorded
        covering[host] = [results[at] for at in sorted({at for name in names for at in positions[name]})]
    return covering


def _registered(results: Sequence[Result]) -> dict[str, Any]:
    """The worst of the results as --json has it, with Ansible's usual fields."""
    order = ["skipped", "ok", "changed", "failed", "unreachable"]
    worst = max(results, key=lambda result: order.index(result.status), default=Result("", "", "skipped"))
    return worst.to_dict() | {
        "findings": [finding for result in results for finding in result.to_dict()["findings"]],
        "msg": worst.message,
        "changed": any(result.status == "changed" for result in results),
        "failed": worst.failed,
        "skipped": worst.status == "skipped",
    }


def _record(
    step: PlaybookStep,
    outcomes: dict[Host, list[tuple[Call, list[Result]]]],
    ignoring: set[Host],
    registered: Registered,
) -> set[str]:
    failed = set()
    for host, done in outcomes.items():
        results = [result for _, some in done for result in some]
        for result in results:
            result.ignored |= result.status == "failed" and host in ignoring
        failed |= {host.name} if any(result.failed and not result.ignored for result in results) else set()
        if step.register:
            value = _registered(results)
            if "loop" in step.source:
                value["results"] = [{**_registered(some), "item": call.item} for call, some in done]
            registered.setdefault(host.name, {})[step.register] = value
    return failed


def _run_group(
    engine: Engine, step: PlaybookStep, assigned: Assignment, title: str, *, may_run: bool
) -> dict[Host, list[Result]]:
    host, operation = next(iter(assigned.items()))
    local, start = operation.behaviour.scope is Scope.LOCAL, len(engine.report.results)
    try:
        engine.run({host: operation} if local else assigned, title)
    except UsageError as error:
        for each in assigned:
            engine.add_result(Result(step.task, each.name, "failed", str(error)))
    results = engine.report.results[start:]
    if may_run:
        for result in results:
            result.message = f"may run: {result.message}"
    return dict.fromkeys(assigned, results) if local else _covering(assigned, results, engine)
