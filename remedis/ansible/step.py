"""One step of an Ansible play, on one of its hosts.

Ansible runs a step in a process of its own for each host, and none of them can wait for the others to start. So they
take turns, as the batches of `serial` do, and a file tells each what the earlier ones have done.
"""

import fcntl
import hashlib
import json
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from remedis.core.results import Report, Result
from remedis.core.secrets import without_secrets
from remedis.framework.context import Scope
from remedis.framework.operation import Impact, Operation, Order
from remedis.inventory.fleet import Fleet
from remedis.inventory.host import localhost
from remedis.output.delivery import ReportSender
from remedis.output.lines import result_lines
from remedis.playbook.outcomes import Outcome, results_by_host
from remedis.runnable import OneTask
from remedis.runner.engine import Engine
from remedis.runner.report_files import ReportFiles
from remedis.runner.request import Request
from remedis.runner.rollout import Rollout
from remedis.runner.settings import Settings

# Ansible itself says which inventory to use, and whether to write.
_SET_BY_ANSIBLE = ("inventory", "url", "vault_password_file", "ask_vault_pass", "check", "save_plan", "yes")
SHARED_OPTIONS = [name for name in Settings.model_fields if name not in _SET_BY_ANSIBLE]
_GROUP_SCOPES = (Scope.GROUP, Scope.ANY_GROUP)
# A later step may remove what these were to copy, check or move away from. So they fail if they run out of time.
_MUST_FINISH = ("apply", "backup", "compare", "copy", "failover", "remove-node", "restore", "split")

Answer = dict[str, Any]  # what a module returns to Ansible


@dataclass(frozen=True)
class HostStep:
    """What Ansible asks for on one host."""

    host: str
    operation: Operation[Any]
    settings: Settings
    fleet: Fleet
    item: str  # of the loop, as text
    play_hosts: Sequence[str]
    # The hosts that are at this step now. It is empty where they go at their own pace, as under `strategy: free`.
    batch: Sequence[str]
    # Returns what the step would do on another host, or None if it would not run there or that is not known.
    predict: Callable[[str], Operation[Any] | None]


@dataclass
class Round:
    """What has been done for the hosts that give the step the same options."""

    rollout: Rollout = field(default_factory=partial(Rollout, kept=None))
    runs: dict[str, str | None] = field(default_factory=dict)  # for each host that did work: its run in the history
    answers: dict[Hashable, Answer] = field(default_factory=dict)  # that wait for hosts whose turn is still to come
    failed_host: str | None = None


@dataclass
class Ledger:
    """What one step has done so far, on all hosts."""

    visits: Counter[Hashable] = field(default_factory=Counter)
    rounds: dict[Hashable, Round] = field(default_factory=partial(defaultdict, Round))
    # For each item of the loop: `spent` and `foreseen` of a rollout. A bound spans hosts with different options.
    bounds: dict[Hashable, tuple[Counter[str], Counter[str]]] = field(default_factory=dict)
    # For each item of the loop. A report's file spans hosts with different options too.
    files: dict[Hashable, ReportFiles] = field(default_factory=partial(defaultdict, ReportFiles))

    def visit(self, host: str, subject: Hashable) -> Hashable:
        """Count one more visit of `host` to `subject`, and return the key (subject, number of this host's visits).

        `subject` stands for a step's options or a loop's item. Hosts share the work of their nth visit by this key.
        A retry, or an equal item later in a loop, is another visit and so new work.
        """
        self.visits[host, subject] += 1
        return subject, self.visits[host, subject]


def take_turn(step: HostStep, folder: Path, step_id: str) -> Answer:
    """Do this host's part of the step, one host at a time under a file lock, and return its result for Ansible.

    The hosts share a ledger in `folder`, which must be private, and last as long as the playbook runs.
    """
    with _locked_ledger(folder / f"remedis-{_digest(step_id)}") as ledger:
        options = _digest(repr([dict(step.operation), step.settings.limit, step.settings.check]))
        round_ = ledger.rounds[ledger.visit(step.host, options)]
        item = ledger.visit(step.host, ("item", _digest(step.item)))
        round_.rollout.files = ledger.files[item]
        turn = _Turn(step, round_)
        is_first = item not in ledger.bounds
        turn.share_bounds(*ledger.bounds.setdefault(item, (Counter(), Counter())), foresee=is_first)
        return turn.answer()


class _Turn(OneTask):
    """One host's turn at a step, which is one run in the history."""

    def __init__(self, step: HostStep, round_: Round) -> None:
        """Prepare to run the step's task on its one host. `round_` has what is done already for the other hosts."""
        super().__init__(step.operation)
        self._step = step
        self._round = round_
        self._reports = step.operation.behaviour.impact is Impact.REPORTS
        self._is_local = step.operation.behaviour.scope is Scope.LOCAL
        self._later: Sequence[str] = ()
        self._origins: Mapping[str, str] = {}

    def share_bounds(self, spent: Counter[str], foreseen: Counter[str], *, foresee: bool) -> None:
        """Make this turn use the counters that all hosts share for limits such as max_keys.

        `spent` counts what is used so far, and `foreseen` what is planned.
        With `foresee` and no `limit`, the play's other hosts will be planned too, before the first change.
        """
        self._round.rollout.spent = spent
        self._round.rollout.foreseen = foreseen
        if foresee and not self._step.settings.limit:
            self._later = [name for name in self._step.play_hosts if name != self._step.host]

    def answer(self) -> Answer:
        """Run the task for this host, and return its result for Ansible.

        The run's id, any failure and the results for other hosts are kept in the shared `Round` for later turns.
        Nothing runs if an earlier host's run has left a result for this one.
        The host fails unstarted if an earlier one has failed, and the task is one that stops at a failure.
        """
        step, answers = self._step, self._round.answers
        if waiting := answers.get(self._answer_key(step.host)):
            return {name: value for name, value in waiting.items() if name != "diff"}  # which has been shown
        if self._round.failed_host and step.operation.order is Order.UNTIL_A_FAILURE:
            message = f"not started, since {self._round.failed_host} failed"
            return Outcome([Result(self.name, step.host, "failed", message)]).as_registered()
        self._round.rollout.begin_batch()
        settings = step.settings.model_copy(update={"limit": step.settings.limit or ",".join(self._hosts())})
        report = self.perform(Request(settings, ReportSender()))
        self._round.runs |= {result.host: report.run for result in report.results if not result.same_as}
        if any(result.failed for result in report.results):
            self._round.failed_host = step.host
        made = {name: self._as_answer(results, report) for name, results in self._by_host(report, settings).items()}
        if step.batch or not self._reports:  # a report must not wait for a host that comes at some later time
            answers |= {self._answer_key(name): answer for name, answer in made.items()}
        return made[step.host]

    def _answer_key(self, host: str) -> Hashable:
        """Return the key under which a host's result for Ansible is kept until its turn: (host, batch).

        With `limit`, the host is None, since all share one result. The batch is empty unless the task is read-only.
        """
        return None if self._step.settings.limit else host, tuple(self._step.batch) if self._reports else ()

    def _hosts(self) -> list[str]:
        """Return the names of the hosts to run on in this turn, which is usually this host alone.

        A read-only task on servers also takes the batch's hosts that have the same options and no result yet.
        """
        step = self._step
        if not self._reports or self._is_local:
            return [step.host]
        waiting = [name for name in step.batch if self._answer_key(name) not in self._round.answers]
        return [name for name in waiting if name == step.host or step.predict(name) == step.operation] or [step.host]

    def _run(self, engine: Engine) -> None:
        """Run the task on this turn's hosts, as one batch of the step's rollout.

        The rollout is told of the play's other hosts where a limit such as max_keys or the task itself needs them.
        Afterwards it stores which selected host each result was found through, for `_by_host`.
        """
        step, rollout = self._step, self._round.rollout
        engine.fleet = step.fleet
        hosts = [localhost()] if self._is_local else step.fleet.select(engine.settings.limit)
        if any(map(step.operation.bounds, hosts)):
            predicted = {name: step.predict(name) for name in self._later}
            rollout.later = {step.fleet.host(name): operation for name, operation in predicted.items() if operation}
        if step.operation.behaviour.scope in _GROUP_SCOPES and not (rollout.hosts or step.settings.limit):
            rollout.hosts = set(filter(step.predict, step.play_hosts))  # some tasks need a whole group to be selected
        if step.operation.depends_on_selection and not (rollout.hosts or step.settings.limit):
            rollout.hosts = {name for name in step.play_hosts if step.predict(name) == step.operation}
        rollout.is_last_batch = True
        try:
            engine.run(dict.fromkeys(hosts, step.operation), rollout=rollout)
        finally:
            rollout.later = {}  # hosts hold passwords, which the ledger must not
        self._origins = engine.origins

    def _by_host(self, report: Report, settings: Settings) -> dict[str, list[Result]]:
        """Return the results by host name, for each host of this turn.

        A host whose work another host did in an earlier turn gets those earlier results too.
        With `limit`, or for a task that uses no server, all results go to the step's own host.
        """
        step = self._step
        if step.settings.limit or self._is_local:
            return {step.host: report.results}
        # A host that had its own turn at a group needs no result of an earlier one.
        own = {result.host for result in report.results if not result.same_as}
        earlier = [result for result in self._round.rollout.earlier_results if result.host not in own]
        by_host = results_by_host(step.fleet.select(settings.limit), [*earlier, *report.results], self._origins)
        return {host.name: results for host, results in by_host.items()}

    def _as_answer(self, results: list[Result], report: Report) -> Answer:
        """Return a host's results as a dict for Ansible, with the run's id, tables, warnings and diff, and no secrets.

        Unfinished work counts as failed for the tasks in _MUST_FINISH, such as backup and copy.
        """
        answer = Outcome(results).as_registered()
        if answer["unfinished"] and not answer["failed"] and self.name in _MUST_FINISH:
            left = next(result for result in results if result.unfinished)
            answer.update(status="failed", failed=True, skipped=False, msg=left.message)
        answer["tables"] |= report.to_dict()["tables"]
        answer["run"] = self._round.runs.get(answer["host"])
        answer["warnings"] = report.warnings
        if shown := [result for result in report.results if result.changes or result.diffs]:
            lines = [line.text for result in shown for line in result_lines(result, tables=False)]
            answer["diff"] = {"prepared": "\n".join(lines) + "\n"}
        return dict(json.loads(json.dumps(without_secrets(answer))))  # Ansible takes only plain types


@contextmanager
def _locked_ledger(path: Path) -> Iterator[Ledger]:
    """Lock the file and yield its ledger, or a new one. Write it back however the block ends."""
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        ledger = pickle.loads(stored) if (stored := file.read()) else Ledger()
        try:
            yield ledger
        finally:  # also after Ansible's `timeout`, or another member would send the same write again
            stored = pickle.dumps(ledger)
            file.truncate(0)
            file.write(stored)


def _digest(text: str) -> str:
    """Return a text's SHA-256 in hex, which can name a file or go into the ledger without showing a secret."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
