"""Runs one step on its hosts: its loop, its retries, and what it registers."""

import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from remedis.core.errors import UsageError
from remedis.core.results import Result, Status
from remedis.core.text import HIDDEN
from remedis.framework.context import Scope
from remedis.framework.operation import Impact, Operation, spans_hosts
from remedis.inventory.host import Host
from remedis.inventory.templating import ValueNotKnown, Variables
from remedis.playbook.facts import Facts, IncludeArguments
from remedis.playbook.local_steps import LocalOutcome, work_out
from remedis.playbook.model import Play, PlaybookStep, conditions_of
from remedis.playbook.outcomes import Outcome, results_by_host
from remedis.playbook.rendering import (
    NO_ITEM,
    Call,
    call_of,
    holds,
    is_on,
    items_of,
    labels_of,
    number_of,
    operation_of,
    partial_title,
    with_item,
    with_unknown,
)
from remedis.playbook.serial_play import SerialPlay
from remedis.runner.control import Stopped
from remedis.runner.engine import Engine
from remedis.runner.observer import HeldBack
from remedis.runner.report_files import ReportFiles
from remedis.runner.rollout import Rollout

_RETRIES, _DELAY = 3, 5  # Ansible's defaults


class StepRunner:
    """One run of one step, on all its hosts."""

    def __init__(
        self,
        engine: Engine,
        facts: Facts,
        check_only: set[str],
        play: Play,
        step: PlaybookStep,
        arguments: IncludeArguments,
        serial: SerialPlay | None,
    ) -> None:
        """Set up the step. `check_only` names the variables that a check has set, which may differ in a real run."""
        self._engine = engine
        self._facts = facts
        self._check_only = check_only
        self._play = play
        self._step = step
        self._arguments = arguments
        self._serial = serial
        self._index = 0  # of the loop's item
        self._turns: dict[Host, list[tuple[Any, Outcome]]] = {}
        self._labels: dict[int, str] = {}  # by the identity of a loop's item
        self._files: dict[int, ReportFiles] = {}  # by the index of an item whose hosts have different options
        self._sharing: Sequence[Host] = ()  # under run_once: all hosts, which get what the first one sets

    def run(self, hosts: Sequence[Host]) -> dict[Host, list[Result]]:
        """Run the step and register its result. Return the hosts whose failure is not ignored, with their results.

        A pause or a run_once step runs on the first host only, and its outcome counts for all.
        """
        engine, step = self._engine, self._step
        start = len(engine.report.results)
        if step.task == "pause" or self._is_on("run_once", hosts[0]):
            self._sharing = hosts
            hosts = hosts[:1]
        self._turns = {host: [] for host in hosts}
        with self._check_mode(), engine.keeping_connections(when="loop" in step.source):
            with self._facts.at(time.time()):
                items = self._items(hosts)
            self._loop(items)
        for result in engine.report.results[start:]:
            result.step = start + 1
        self._mark_result_check_only()
        failed = {}
        for host, turns in self._turns.items():
            results = [result for _, outcome in turns for result in outcome.results]
            if any(result.status == "failed" for result in results) and self._is_on("ignore_errors", host):
                for result in results:
                    result.ignored |= result.status == "failed"
            for receiver in self._sharing or [host]:
                if step.register:
                    self._facts.register(receiver, step.register, self._registered(turns, results))
                if any(result.failed and not result.ignored for result in results):
                    failed[receiver] = results
        engine.record_results()
        return failed

    def _variables(self, host: Host, item: Any = NO_ITEM) -> Variables:
        """Return the variables that the step sees on a host, for one item of its loop."""
        return with_item(self._facts.variables(self._play, self._step, host, self._arguments), item)

    def _is_on(self, keyword: str, host: Host) -> bool | None:
        """Return whether ignore_errors, check_mode or run_once is on for a host, or None if it is unset or not known.

        For a bad value, warn and return the safe choice: on for check_mode, and off for the others.
        """
        try:
            return is_on(self._step, keyword, self._variables(host))
        except UsageError as error:
            self._engine.warn(str(error))
            return keyword == "check_mode"  # the safe value of each

    @contextmanager
    def _check_mode(self) -> Iterator[None]:
        """Run the `with` block as a check if the step has `check_mode: true` on any host.

        Under --check, `check_mode: false` makes a read-only task run for real. It never lets a task change a server.
        """
        engine, request = self._engine, self._engine.request
        check_modes = {self._is_on("check_mode", each) for each in self._turns}
        if True in check_modes:  # it needs no approval, and is left out of a saved plan
            engine.request = replace(request.with_settings(check=True), planned=None, approved=None)
        elif False in check_modes and request.settings.check and not self._step.is_local:
            if self._step.operation.impact is Impact.REPORTS:
                engine.request = request.with_settings(check=False)
            elif self._step.task != "redis":
                engine.warn(f"{self._step.source.place()}: check_mode: false lets no step change a server in a check")
        try:
            yield
        finally:
            engine.request = request

    def _items(self, hosts: Sequence[Host]) -> dict[Host, Sequence[Any]]:
        """Return each host's items of the loop.

        Report a host as skipped if its loop is empty, and as failed if its loop cannot be rendered.
        Also keep a label for each item, with secrets hidden, for the step's heading.
        """
        items: dict[Host, Sequence[Any]] = {}
        ends: dict[Host, tuple[Status, str]] = {}
        for host in hosts:
            try:
                items[host] = items_of(self._step, self._variables(host))
                self._labels |= labels_of(self._step, items[host], self._variables(host))
                if not items[host]:
                    ends[host] = "skipped", "its loop has no items"
            except UsageError as error:  # from a registered result; by now data may have changed
                ends[host] = "failed", str(error)
        if ends:
            title = partial_title(self._step, self._variables(next(iter(ends))))
            self._engine.observer.task(title, self._engine.settings.check)
        for host, (status, message) in ends.items():
            self._turns[host].append((NO_ITEM, self._outcome(host, status, message)))
        return items

    def _loop(self, items: Mapping[Host, Sequence[Any]]) -> None:
        """Run the step for the first item of every host, then for the second, and so on, and store the outcomes.

        End early if the run is stopped.
        """
        for index in range(max(map(len, items.values()), default=0)):
            self._index = index
            due = {host: some[index] for host, some in items.items() if index < len(some)}
            if stops_before(self._engine, self._step, list(due)):
                return
            has_conditions = self._step.repeats or "failed_when" in self._step.source
            outcomes = self._run_item_with_retries(due) if has_conditions else self._run_item(due)
            for host, outcome in outcomes.items():
                self._turns[host].append((due[host], outcome))

    def _run_item_with_retries(self, due: Mapping[Host, Any]) -> dict[Host, Outcome]:
        """Run one item of the loop, with failed_when, until and retries. Return each host's last outcome.

        `due` maps each host to its item. An attempt is shown only after its conditions are tested.
        An attempt that is retried stays in the report as "changed" if it changed something, and is dropped otherwise.
        Once a retry has succeeded, the goals that earlier attempts have stored are removed.
        """
        engine = self._engine
        outcomes: dict[Host, Outcome] = {}
        as_run: dict[Host, list[Result]] = {}  # the last attempt's results, before failed_when can hide a failure
        engine.goals_left.clear()
        for attempt in count(1):
            with engine.observed_by(HeldBack(engine.observer)) as held:
                outcomes |= self._run_item(due)
            as_run |= {host: [replace(result) for result in outcomes[host].results] for host in due}
            ran = {host: item for host, item in due.items() if not outcomes[host].skipped}
            for host in ran:
                outcomes[host].more["attempts"] = attempt
            self._apply_failed_when(ran, outcomes)
            verdicts = {host: self._retry_delay(host, item, outcomes[host], attempt) for host, item in ran.items()}
            due = {host: due[host] for host, delay in verdicts.items() if delay is not None}
            superseded = [result for host in due for result in outcomes[host].results]
            cause = next((f" ({result.message})" for result in superseded if result.failed), "")
            without_effect = [result for result in superseded if not result.changes]
            engine.withdraw(without_effect)
            if self._serial:
                self._serial.rollouts[self._key].forget(superseded)
            held.show(without=without_effect)
            for result in superseded:
                if result.changes:  # it stays in the report, where only the last attempt may fail the run
                    result.message = f"a failed attempt: {result.message}" if result.failed else result.message
                    result.status = "changed"
            if not due:
                if attempt > 1:  # a failed attempt has kept the goals of all its hosts
                    engine.drop_goals(engine.goals_left, [result for results in as_run.values() for result in results])
                break
            engine.observer.note(
                f"{self._step.name}: not there yet on {', '.join(host.name for host in due)}{cause}; trying again"
            )
            with suppress(Stopped):
                engine.control.sleep(max(delay or 0 for delay in verdicts.values()))
            if stops_before(engine, self._step, list(due)):
                break
        return outcomes

    def _apply_failed_when(self, ran: Mapping[Host, Any], outcomes: Mapping[Host, Outcome]) -> None:
        """Set or clear the failure of each host's outcome, as failed_when says. `ran` maps a host to its loop item.

        The members of a keyspace share a result. So all are tested before any is changed, and a failure wins.
        """
        if "failed_when" not in self._step.source:
            return
        causes = {}
        for host, item in ran.items():
            try:
                causes[host] = "failed_when is true" if self._holds("failed_when", host, item, outcomes[host]) else ""
            except UsageError as error:
                causes[host] = str(error)
        for host in sorted(causes, key=causes.__getitem__):
            outcomes[host].overrule(failed=bool(causes[host]), why=causes[host])

    def _holds(self, keyword: str, host: Host, item: Any, outcome: Outcome) -> bool | None:
        """Return whether the step's failed_when or until (`keyword`) holds on a host, or None if that is not known yet.

        The conditions see `outcome` under the step's `register` name, and the loop's `item`.
        """
        result = {self._step.register: outcome.as_registered()} if self._step.register else {}
        variables = self._variables(host, item).extended(facts=result)
        return holds(conditions_of(self._step.source, keyword), variables, keyword)

    def _retry_delay(self, host: Host, item: Any, outcome: Outcome, attempt: int) -> float | None:
        """Test `until` on an attempt. Return the seconds to wait before a retry, or None for no retry.

        The outcome fails when the retries are used up. A check does not retry once any step would change something.
        """
        source = self._step.source
        if not self._step.repeats:
            return None
        try:
            if self._holds("until", host, item, outcome) if "until" in source else not outcome.failed:
                return None
            if self._engine.report.check and self._would_change():  # what it waits for cannot happen in a check
                return None
            if attempt <= number_of(source, "retries", self._variables(host, item), _RETRIES):
                return number_of(source, "delay", self._variables(host, item), _DELAY)
            outcome.overrule(failed=True, why=f"until is still false at attempt {attempt}")
        except UsageError as error:
            outcome.overrule(failed=True, why=str(error))
        return None

    def _run_item(self, due: Mapping[Host, Any]) -> dict[Host, Outcome]:
        """Run the step once on each host in `due`, which maps a host to its item of the loop. Return their outcomes.

        now() gives all hosts the same time. Otherwise the members of a keyspace would differ, and each repeat the work.
        Under `serial`, that time is recorded for the later batches of hosts.
        """
        moment = time.time()
        with self._facts.at(moment):
            outcomes = self._run_calls(due)
        if self._serial:
            self._serial.times[self._key].append(moment)
        return outcomes

    def _run_calls(self, due: Mapping[Host, Any]) -> dict[Host, Outcome]:
        """Render and run the step for each host in `due`, which maps a host to its loop item. Return their outcomes.

        A host is skipped if its condition is false, and fails if the step cannot be rendered for it.
        Under `serial`, first tell the step's rollout which options now() would have given in the earlier batches.
        """
        variables = {host: self._variables(host, item) for host, item in due.items()}
        calls: dict[Host, Call] = {}
        errors: dict[Host, str] = {}
        for host in due:
            try:
                calls[host] = call_of(self._step, variables[host], () if self._step.is_local else self._check_only)
            except UsageError as error:
                calls[host] = Call(self._step.name, False)
                errors[host] = str(error)
        title = self._title(calls, *next(iter(due.items())))
        if self._serial:
            self._serial.rollouts[self._key].at_earlier_times = {
                id(call.operation): self._at_times(self._serial.times[self._key], call.operation, host, due[host])
                for host, call in calls.items()
                if call.operation and call.operation.behaviour.scope.has_keyspace
            }
        outcomes = self._run_operations(calls, title)
        if not outcomes:
            self._engine.observer.task(title, self._engine.settings.check)
        for host, call in calls.items():
            if host in errors:
                outcomes[host] = self._outcome(host, "failed", errors[host])
            elif self._step.is_local and call.runs:
                outcomes[host] = self._run_locally(host, variables[host])
            elif host not in outcomes:
                why = "may run, but cannot be planned yet" if call.undecided else "its condition is false"
                outcomes[host] = self._outcome(host, "skipped", why)
        return outcomes

    def _at_times(
        self, times: Sequence[float], operation: Operation[Any], host: Host, item: Any
    ) -> list[Operation[Any]]:
        """Render the step with now() at each of `times`, and return the operations, up to one that equals `operation`.

        `times` are when earlier batches of hosts ran the step. The list is empty if the options do not depend on now().
        """
        others = []
        for moment in times:
            with self._facts.at(moment), suppress(UsageError):
                if (other := operation_of(self._step, self._variables(host, item))) in (None, operation):
                    break  # time makes no difference from here on
                others.append(other)
        return list(filter(None, others))

    def _title(self, calls: Mapping[Host, Call], host: Host, item: Any) -> str:
        """Return the step's heading, with the loop's item, and a note if its condition is not known yet."""
        title = calls[host].name
        if item is not NO_ITEM and "item" not in self._step.name:
            title += f" ({self._labels.get(id(item), HIDDEN)})"
        if any(call.undecided for call in calls.values()):
            title += " (may run: its condition is not known yet)"
        return title

    def _run_operations(self, calls: Mapping[Host, Call], title: str) -> dict[Host, Outcome]:
        """Run the calls that have an operation, and return each host's outcome.

        Hosts run together if their operations have the same scope. For a report across hosts, the options must match.
        """
        groups: dict[object, dict[Host, Operation[Any]]] = {}
        for host, call in calls.items():
            if operation := call.operation:
                # Hosts share a report only if they ask for the same one.
                kind = repr(dict(operation)) if spans_hosts(operation) else operation.behaviour.scope
                groups.setdefault(kind, {})[host] = operation
        outcomes: dict[Host, Outcome] = {}
        if len(groups) > 1:
            self._files.setdefault(self._index, ReportFiles())
        for assigned in groups.values():
            outcomes |= self._run_group(assigned, title, may_run=any(calls[host].undecided for host in assigned))
        return outcomes

    def _run_group(self, assigned: Mapping[Host, Operation[Any]], title: str, *, may_run: bool) -> dict[Host, Outcome]:
        """Run these hosts' operations as one task, and return each host's outcome. A UsageError fails them all.

        `may_run` says that a check cannot tell if the step will run. Each message then starts with "may run:".
        """
        engine = self._engine
        host, operation = next(iter(assigned.items()))
        is_local = operation.behaviour.scope is Scope.LOCAL
        start = len(engine.report.results)
        rollout = self._rollout(assigned)
        try:
            engine.run({host: operation} if is_local else assigned, title, rollout, self._files.get(self._index))
        except UsageError as error:
            for each in assigned:
                self._outcome(each, "failed", str(error))
        results = engine.report.results[start:]
        if may_run:
            for result in results:
                result.message = f"may run: {result.message}"
        if is_local:
            return {host: Outcome(results) for host in assigned}
        by_host = results_by_host(assigned, [*(rollout.earlier_results if rollout else ()), *results], engine.origins)
        return {host: Outcome(some) for host, some in by_host.items()}

    @property
    def _key(self) -> Hashable:
        """The key of this step and loop item in SerialPlay's rollouts. It is the same in every batch of hosts."""
        return id(self._step), self._arguments.positions or repr(self._arguments.item), self._index

    def _rollout(self, assigned: Mapping[Host, Operation[Any]]) -> Rollout | None:
        """Return the Rollout that tracks this step and loop item across the batches of `serial`, or None for one batch.

        First add the hosts of this batch and of later ones to it, so that limits such as max_keys cover them all.
        Also note whether the step uses a result that was read from a keyspace, and whether it registers one.
        """
        if not self._serial:
            return None
        rollout = self._serial.rollouts[self._key]
        rollout.hosts |= {host.name for host in (*assigned, *self._serial.later)}
        rollout.is_last_batch = not self._serial.later or bool(self._sharing)
        rollout.uses_results |= self._uses_any(self._serial.from_keyspaces, next(iter(assigned)))
        if any(each.behaviour.scope.has_keyspace for each in assigned.values()) and self._step.register:
            self._serial.from_keyspaces.add(self._step.register)
        if not (rollout.foreseen or self._sharing) and any(each.bounds(host) for host, each in assigned.items()):
            rollout.later = dict(self._later_operations(self._serial.later))
        return rollout

    def _uses_any(self, names: set[str], host: Host) -> bool:
        """Return whether the step's loop or options need one of these variables on this host.

        They are rendered with those variables unknown. Any failure to render them counts as True.
        """
        if not names:
            return False
        variables = with_unknown(self._variables(host), names | {"item"} if self._arguments.positions else names)
        try:
            item = items_of(self._step, variables)[self._index]
            return operation_of(self._step, with_item(variables, item)) is None
        except (ValueNotKnown, UsageError, IndexError):
            return True

    def _later_operations(self, hosts: Sequence[Host]) -> Iterator[tuple[Host, Operation[Any]]]:
        """Yield each of these later hosts with the operation that the step will run there.

        Leave out a host whose options need a result that it lacks so far. It is counted in its own batch.
        """
        for host in hosts:
            with suppress(UsageError, IndexError):
                item = items_of(self._step, self._variables(host))[self._index]
                if operation := call_of(self._step, self._variables(host, item)).operation:
                    yield host, operation

    def _run_locally(self, host: Host, variables: Variables) -> Outcome:
        """Run a debug, assert, fail, set_fact or pause step on a host. Add its result to the report, and return it.

        The host's passwords are hidden in the message. A fact that is made from a check's or a keyspace's result
        is marked as such a result too: it may differ in the real run, or in a later batch of hosts.
        """
        try:
            local = work_out(self._step, variables)
        except UsageError as error:
            return self._outcome(host, "failed", str(error))
        for receiver in self._sharing or [host]:
            self._facts.set(receiver, local.facts)
        for names in (self._check_only, self._serial.from_keyspaces if self._serial else None):
            if local.facts and names:
                self._add_facts_made_from(names, local, variables)
        more = self._pause(local)
        message = local.message
        if host.name in self._engine.fleet.names and self._step.task != "set_fact":
            for password in filter(None, (host.endpoint.password, host.endpoint.old_password)):
                message = message.replace(password, HIDDEN)
        return replace(self._outcome(host, local.status, message), more=more)

    def _pause(self, local: LocalOutcome) -> dict[str, Any]:
        """Wait or ask, if the step is a pause and this is no check. Return the `user_input` field to register.

        For any other step, return {}.
        """
        engine = self._engine
        if self._step.task != "pause":
            return {}
        if engine.report.check:
            local.message += " (a check does not wait)"
        elif local.asks:
            if (answer := engine.observer.ask(local.message)) is not None:
                return {"user_input": answer}
            engine.warn(f"{self._step.source.place()}: there is no terminal to ask in, so the pause does not wait")
        else:
            with suppress(Stopped):
                engine.control.sleep(local.pause)
        return {"user_input": ""}

    def _outcome(self, host: Host, status: Status, message: str) -> Outcome:
        """Add a result for a host to the report, and return it as an outcome."""
        return Outcome([self._engine.add_result(Result(self._step.task, host.name, status, message))])

    def _registered(self, turns: Sequence[tuple[Any, Outcome]], results: list[Result]) -> dict[str, Any]:
        """Return the value for `register` on one host. For a loop, `results` in it has an entry for each item.

        `turns` are the host's (loop item, outcome) pairs, and `results` are the results of all those outcomes.
        """
        if "loop" not in self._step.source and turns:
            return turns[0][1].as_registered()
        each = [{**outcome.as_registered(), "item": item} for item, outcome in turns if item is not NO_ITEM]
        return Outcome(results, {"results": each}).as_registered()

    def _would_change(self) -> bool:
        """Return whether any step of the run so far has reported `changed`, which in a check means "would change"."""
        return any(result.status == "changed" for result in self._engine.report.results)

    def _mark_result_check_only(self) -> None:
        """In a check, mark the step's registered variable as one that may differ in the real run.

        That is so if its task can write, or if any step so far would change something.
        """
        step = self._step
        if self._engine.report.check and step.register and not step.is_local:
            writes = step.operation.impact is not Impact.REPORTS and step.task != "redis"
            if writes or self._would_change():
                self._check_only.add(step.register)

    def _add_facts_made_from(self, names: set[str], local: LocalOutcome, variables: Variables) -> None:
        """Add the names of the facts that the step sets to `names`, if the step depends on a variable in `names`."""
        without_them = with_unknown(variables, names)
        try:
            work_out(self._step, without_them)
            depends = holds(self._step.inherited.conditions, without_them) is None
        except (ValueNotKnown, UsageError):
            depends = True
        if depends:
            names.update(local.facts)


def stops_before(engine: Engine, step: PlaybookStep, hosts: Sequence[Host]) -> bool:
    """Return whether a signal or --max-runtime has stopped the run, so that this step must not start.

    If no result is unfinished yet, report the step as unfinished on `hosts`, to show that work is left.
    """
    engine.report.stopped = reason = engine.control.reason
    if reason and not any(result.unfinished for result in engine.report.results):
        engine.observer.task(step.name, engine.settings.check)
        for host in hosts:
            message = f"not started: stopped by {reason}"
            engine.add_result(Result(step.task, host.name, "skipped", message, unfinished=True))
    return bool(reason)
