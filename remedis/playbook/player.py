"""Runs a playbook's plays, blocks and includes, in the order of Ansible's linear strategy."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from remedis.core.errors import UsageError
from remedis.core.results import Result, worst_of
from remedis.inventory.host import Host
from remedis.inventory.templating import ValueNotKnown
from remedis.operations.diagnose.hosts import Hosts
from remedis.playbook.book import Book
from remedis.playbook.facts import Facts, IncludeArguments
from remedis.playbook.model import Block, Entry, Include, Play, steps_in
from remedis.playbook.outcomes import Outcome
from remedis.playbook.rendering import call_of, items_of, partial_title, with_item, with_unknown
from remedis.playbook.serial_play import SerialPlay
from remedis.playbook.step_runner import StepRunner, stops_before
from remedis.runner.engine import Engine
from remedis.runner.serial import in_batches
from remedis.state.plan import Plan

Failures = dict[Host, list[Result]]


class _Inclusion(NamedTuple):
    """One file with one item of a loop, and the hosts that include it."""

    item: Any
    steps: list[Entry]
    hosts: list[Host]
    position: int | None  # in the loop, if the item may be another in the next batch of hosts


class Player:
    """One run of a playbook that has been validated."""

    def __init__(self, book: Book, engine: Engine) -> None:
        """Prepare the run. With a plan, now() in templates is fixed at the time when the plan was made."""
        self._book = book
        self._engine = engine
        plan = engine.request.saved or engine.request.approved or engine.request.planned
        self._facts = Facts(book, plan.made_at if plan else None)
        self._check_only: set[str] = set()
        self._serial: SerialPlay | None = None
        # The hosts that have failed and are not rescued, each with the primaries of the keyspace whose work it did.
        self._failed: dict[Host, set[str]] = {}

    def play(self) -> None:
        """Run all plays, batch by batch. End early at a stop, a failure under `serial`, or if a whole batch fails.

        After the last play, report each host of a saved plan that no play has selected as failed.
        """
        book, engine = self._book, self._engine
        engine.fleet = book.fleet
        engine.request = engine.request.with_settings(serial=None)  # each play makes its own batches
        engine.begin(writes=False)
        engine.report.has_work = True  # reports are written, and some conditions hold, only in the real run
        for warning in book.fleet.warnings:
            engine.warn(warning)
        failed: Failures = {}
        for play in book.plays:
            batches = list(self._batches(play))
            self._serial = SerialPlay() if len(batches) > 1 else None
            for number, batch in enumerate(batches, 1):
                engine.observer.play(play.name)
                if self._serial:
                    later = [host for each in batches[number:] for host in each if host not in failed]
                    self._serial.begin_batch(later)
                now = self._run(play, play.items, [host for host in batch if host not in failed], IncludeArguments())
                failed |= now
                if engine.report.stopped:
                    return
                if now and (book.settings.serial or "serial" in play.source):
                    engine.warn(f"{play.name}: a host failed, so no later batch or play was started")
                    return
                if len(now) == len(batch):  # as in Ansible
                    if play is not book.plays[-1]:
                        engine.warn(f"{play.name}: all its hosts failed, so no later play was started")
                    return
        if engine.request.saved and not (failed or book.settings.narrowed):
            self._report_missed_hosts(engine.request.saved)

    def _report_missed_hosts(self, saved: Plan) -> None:
        """Add a failed result for each host whose work in the saved plan was not reached, since no play selects it."""
        engine = self._engine
        selected = {host.name for play in self._book.plays for host in self._book.hosts(play)}
        missed = {section.host for section in saved.sections if section.counts and not section.used} - selected
        if any(result.status == "skipped" and not result.same_as for result in engine.report.results):
            # A server that only another one names goes by its address, and a condition may have skipped that other.
            missed = {name for name in missed if ":" not in name}
        if missed:
            engine.observer.task("apply", engine.settings.check)
        for name in sorted(missed):
            engine.add_result(Result("apply", name, "failed", "not done: no play selects it any more"))

    def _batches(self, play: Play) -> Iterator[list[Host]]:
        """Return the play's hosts in the batches of `serial`, with replicas before their primary.

        With several batches, it connects to the hosts to ask for their roles, unless no step needs a server.
        """
        hosts = self._book.hosts(play)
        sizes = self._book.batch_sizes(play, len(hosts))
        if sizes[0] < len(hosts) and not all(step.is_local for step in steps_in(play.items)):
            order = self._engine.rolling_order(dict.fromkeys(hosts, Hosts()))
            ranks = {name: rank for rank, name in enumerate(order)}
            hosts.sort(key=lambda host: ranks[host.name])
        return in_batches(hosts, sizes)

    def _run(self, play: Play, items: Sequence[Entry], hosts: Sequence[Host], arguments: IncludeArguments) -> Failures:
        """Run the steps, blocks and includes that the tags choose, and return the failed hosts with their results.

        A host that fails skips the rest, and gets ansible_failed_task and ansible_failed_result for a `rescue`.
        """
        failed: Failures = {}
        for item in items:
            if not (hosts := [host for host in hosts if host not in failed]):
                break
            if isinstance(item, Block):
                failed |= self._block(play, item, hosts, arguments)
                continue
            step = item.step if isinstance(item, Include) else item
            if not self._book.is_chosen(step):
                continue
            if stops_before(self._engine, step, hosts):
                break
            if isinstance(item, Include):
                failed |= self._include(play, item, hosts, arguments)
                continue
            self._engine.request = replace(self._engine.request, failed_hosts=self._left_out(hosts))
            self._engine.primaries_used.clear()
            runner = StepRunner(self._engine, self._facts, self._check_only, play, step, arguments, self._serial)
            now = runner.run(hosts)
            for host, results in now.items():
                self._facts.register(host, "ansible_failed_task", {"name": step.name, "action": step.task})
                self._facts.register(host, "ansible_failed_result", Outcome(results).as_registered())
                used = (self._engine.primaries_used.get(result.host, ()) for result in results if result.failed)
                self._failed.setdefault(host, set()).update(*used)
            failed |= now
        return failed

    def _left_out(self, hosts: Sequence[Host]) -> frozenset[str]:
        """Return the names of the hosts that failed earlier, and of the primaries that they were working on.

        `hosts` are those of the next step. Their own failures do not count, since `always` runs on failed hosts.
        """
        failed = self._failed.keys() - hosts
        return frozenset(name for host in failed for name in (host.name, *self._failed[host]))

    def _block(self, play: Play, block: Block, hosts: Sequence[Host], arguments: IncludeArguments) -> Failures:
        """Run a block, then `rescue` on its failed hosts, then `always`. Return the hosts that are still failed.

        As in Ansible, a host that cannot be reached gets neither `rescue` nor `always`.
        """
        failed = self._run(play, block.steps, hosts, arguments)
        has_rescue = any(map(self._book.is_chosen, steps_in(block.rescue)))  # the tags may have left it empty
        if has_rescue and not self._engine.control.reason:
            rescued = [host for host in hosts if host in failed and not _is_unreachable(failed[host])]
            for result in (result for host in rescued for result in failed.pop(host)):
                result.rescued |= result.failed
            for host in rescued:
                self._failed.pop(host, None)
            failed |= self._run(play, block.rescue, rescued, arguments)
        reachable = [host for host in hosts if not _is_unreachable(failed.get(host, []))]
        for host, results in self._run(play, block.always, reachable, arguments).items():
            failed[host] = failed.get(host, []) + results
        return failed

    def _include(self, play: Play, include: Include, hosts: Sequence[Host], arguments: IncludeArguments) -> Failures:
        """Run an include, and return the hosts that have failed.

        Hosts that include the same file with the same item go through it together.
        Each host gets a result in the report: which files it includes, that it has none, or why that is not known.
        """
        engine = self._engine
        step = include.step
        title = partial_title(step, self._facts.variables(play, step, hosts[0], arguments))
        engine.observer.task(title, engine.settings.check)
        failed: Failures = {}
        wanted: dict[tuple[str, str, int], _Inclusion] = {}
        for host in hosts:
            try:
                files = list(self._files(play, include, host, arguments))
            except UsageError as error:
                failed[host] = [engine.add_result(Result(step.task, host.name, "failed", str(error)))]
                self._failed.setdefault(host, set())
                continue
            if not files:
                engine.add_result(Result(step.task, host.name, "skipped", "nothing to include"))
            seen: Counter[tuple[str, str]] = Counter()
            by_position = bool(arguments.positions) or self._loops_over_result(play, include, host, arguments)
            for position, (name, item, items) in enumerate(files):
                seen[name, repr(item)] += 1
                key = name, repr(item), seen[name, repr(item)]
                wanted.setdefault(key, _Inclusion(item, items, [], position if by_position else None)).hosts.append(
                    host
                )
                engine.add_result(Result(step.task, host.name, "ok", f"included {name}"))
        for item, items, together, place in wanted.values():
            remaining = [host for host in together if host not in failed]
            failed |= self._run(play, items, remaining, arguments.entering(step, item, place))
        return failed

    def _loops_over_result(self, play: Play, include: Include, host: Host, arguments: IncludeArguments) -> bool:
        """Return whether an include loops over a result that was read from a keyspace, in a play with several batches.

        An earlier batch of hosts may have changed that data, so the items may differ between batches.
        """
        if not (self._serial and self._serial.from_keyspaces):
            return False
        variables = self._facts.variables(play, include.step, host, arguments)
        try:
            items_of(include.step, with_unknown(variables, self._serial.from_keyspaces))
        except (ValueNotKnown, UsageError):
            return True
        return False

    def _files(
        self, play: Play, include: Include, host: Host, arguments: IncludeArguments
    ) -> Iterator[tuple[str, Any, list[Entry]]]:
        """Yield the name, the loop's item and the steps of each file that a host includes.

        There is one for each item of the include's loop, except where its `when` is false.
        """
        variables = self._facts.variables(play, include.step, host, arguments)
        for item in items_of(include.step, variables):
            turn = with_item(variables, item)
            if call_of(include.step, turn, self._check_only).runs is not False:
                name, items = self._book.included(include, turn)
                yield name, item, items


def _is_unreachable(results: Sequence[Result]) -> bool:
    """Return whether the worst of these results is that the host could not be reached."""
    return worst_of(results).status == "unreachable"
