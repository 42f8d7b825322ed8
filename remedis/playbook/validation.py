"""Checks every step of a playbook for every host, before the first one runs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from remedis.core.errors import UsageError
from remedis.core.text import did_you_mean
from remedis.framework.context import Scope
from remedis.framework.operation import Operation
from remedis.inventory.host import Host
from remedis.inventory.templating import Definition, MaybeDefined, ValueNotKnown, Variables
from remedis.playbook.book import Book
from remedis.playbook.facts import Facts, IncludeArguments
from remedis.playbook.local_steps import work_out
from remedis.playbook.model import INVENTORY_ONLY, Block, Entry, Include, Play, PlaybookStep, conditions_of
from remedis.playbook.rendering import Call, UnknownValue, call_of, holds, is_on, items_of, number_of, with_item
from remedis.runner.engine import Engine
from remedis.runner.request import Request


def validate(book: Book) -> bool:
    """Check every chosen step for every host without running it, and return whether the playbook needs confirming.

    Raise UsageError at the first mistake, which may also be an unused --var or an unknown tag.
    """
    hosts_by_play = [book.hosts(play) for play in book.plays]  # which raises for a bad pattern in any
    if not any(hosts_by_play):
        raise UsageError(f"--limit {book.settings.limit} leaves no host for any play")
    with Engine(Request(book.settings), book.fleet) as engine:
        validator = _Validator(book, engine)
        try:
            for play, hosts in zip(book.plays, hosts_by_play, strict=True):
                book.batch_sizes(play, len(hosts))
                validator.walk(play, play.items, hosts, IncludeArguments(), is_certain=True)
        except UsageError:
            if not any("{{" in text for text in book.loader.texts.values() if "include_tasks" in text):
                _require_used_variables(book)  # a misspelt --var explains an undefined one
            raise
    _require_used_variables(book)
    if tag := min((book.tags | book.skipped_tags) - book.loader.tags, default=None):
        raise UsageError(f"no step of {book.options.file} has the tag {tag}.{did_you_mean(tag, book.loader.tags)}")
    return validator.needs_confirmation


class _Validator:
    """A pass through the steps that runs none of them, with stand-ins for their results."""

    def __init__(self, book: Book, engine: Engine) -> None:
        """Start with facts of its own, no file noted as written, and no need of confirmation."""
        self._book = book
        self._engine = engine
        self._facts = Facts(book)
        self._written: set[Path] = set()  # files that a step is to write, and that cannot be looked at yet
        self.needs_confirmation = False

    def walk(
        self,
        play: Play,
        items: Sequence[Entry],
        hosts: Sequence[Host],
        arguments: IncludeArguments,
        *,
        is_certain: bool,
    ) -> None:
        """Validate these steps, blocks and includes for each host. Raise UsageError at the first mistake.

        `is_certain` is false where a host may skip them and go on, as in `rescue`. What they set may then be undefined.
        """
        for item in items:
            if isinstance(item, Block):
                may_be_cut_short = bool(item.rescue or item.always)
                self.walk(play, item.steps, hosts, arguments, is_certain=is_certain and not may_be_cut_short)
                if may_be_cut_short:
                    for host in hosts:
                        self._leave_open(host, ["ansible_failed_task", "ansible_failed_result"])
                self.walk(play, item.rescue, hosts, arguments, is_certain=False)
                self.walk(play, item.always, hosts, arguments, is_certain=is_certain)
            elif isinstance(item, Include):
                if self._book.is_chosen(item.step):
                    for host in hosts:
                        self._check_include(play, item, host, arguments, is_certain)
            elif self._book.is_chosen(item):
                self._check_step(play, item, hosts, arguments, is_certain)

    def _turns(
        self, play: Play, step: PlaybookStep, host: Host, arguments: IncludeArguments
    ) -> Iterator[tuple[Any, Variables, Call]]:
        """Yield (item, variables, call) for each item of the step's loop that may run on a host.

        A step without a loop counts as one item. A loop whose items are not known yet gets one stand-in.
        """
        variables = self._facts.variables(play, step, host, arguments)
        try:
            items = items_of(step, variables)
        except ValueNotKnown:
            # A test such as `item is string` gives an answer for the stand-in that says nothing of the real items.
            item: Any = UnknownValue()
            unknown = with_item(variables, item)
            by_item = any("item" in str(condition.expression) for condition in step.inherited.conditions)
            call = call_of(step, unknown)
            if call.runs is not False or by_item:
                yield item, unknown, Call(call.name, None, call.operation if call.runs is not False else None)
            return
        for item in items:
            if step.is_local:  # an earlier item may have set a fact
                variables = self._facts.variables(play, step, host, arguments)
            turn = with_item(variables, item)
            if (call := call_of(step, turn)).runs is not False:
                yield item, turn, call

    def _check_include(
        self, play: Play, include: Include, host: Host, arguments: IncludeArguments, is_certain: bool
    ) -> None:
        """Validate the steps of an included file, for each item of the include's loop on one host.

        If not `is_certain`, the include may be skipped, so the variables that its steps set may be undefined later.
        """
        for item, variables, call in self._turns(play, include.step, host, arguments):
            _, items = self._book.included(include, variables)
            inside = arguments.entering(include.step, item)
            self.walk(play, items, [host], inside, is_certain=is_certain and not call.undecided)

    def _check_step(
        self, play: Play, step: PlaybookStep, hosts: Sequence[Host], arguments: IncludeArguments, is_certain: bool
    ) -> None:
        """Validate a step on each host, and set `needs_confirmation` if the step needs it.

        Its registered variable gets a stand-in, which may be undefined if the step is not certain to run.
        The files that it names are noted, since a later step cannot be checked against a file that is not written yet.
        """
        files: set[Path] = set()
        for host in hosts:
            variables = self._facts.variables(play, step, host, arguments)
            is_on(step, "ignore_errors", variables)
            only_checks = is_on(step, "check_mode", variables)
            is_shared = "run_once" in step.inherited.switches
            for _, turn, call in self._turns(play, step, host, arguments):
                _check_keywords(step, turn, call)
                _require_inventorys_policy(step, host, turn)
                if step.is_local:
                    self._check_local_step(
                        step, host, turn, is_certain=is_certain and not call.undecided and not is_shared
                    )
                    continue
                needs_yes = call.operation.needs_confirmation if call.operation else step.may_remove
                self.needs_confirmation |= needs_yes and not only_checks
                paths = {value for _, value in call.operation or () if isinstance(value, Path)}
                if call.operation and not call.undecided and not paths & self._written:
                    self._check_operation(step, host, call.operation)
                files |= paths
            if is_shared and step.task == "set_fact":
                self._leave_open(host, list(step.options))
            if step.register and is_certain:
                self._facts.register(host, step.register, UnknownValue())
            elif step.register:
                self._leave_open(host, [step.register])
        self._written |= files

    def _check_local_step(self, step: PlaybookStep, host: Host, variables: Variables, *, is_certain: bool) -> None:
        """Validate a step that needs no server, and set its facts.

        If it is not certain to run, its facts are only marked as perhaps set.
        """
        try:
            facts = work_out(step, variables).facts
        except ValueNotKnown:
            facts = {}
            is_certain = False
        if is_certain:
            self._facts.set(host, facts)
        elif step.task == "set_fact":
            self._leave_open(host, list(step.options))

    def _leave_open(self, host: Host, names: Sequence[str]) -> None:
        """Record that these variables may or may not be set on the host."""
        self._facts.set(host, dict.fromkeys(names, Definition(MaybeDefined(), "")))

    def _check_operation(self, step: PlaybookStep, host: Host, operation: Operation[Any]) -> None:
        """Raise UsageError at the step's line if the task refuses its inputs, or needs a host that is not listed."""
        try:
            if host.name not in self._book.fleet.names and operation.behaviour.scope is not Scope.LOCAL:
                raise UsageError(f"{step.task} needs a server, and {host.name} is not in the inventory")
            self._engine.validate({host: operation})
        except UsageError as error:
            raise error.at(step.source.place(step.task)) from None


def _check_keywords(step: PlaybookStep, variables: Variables, call: Call) -> None:
    """Raise UsageError if failed_when, until, retries or delay is invalid, or would send a `redis` write again."""
    if step.repeats and step.task == "redis" and (not call.operation or call.operation.needs_confirmation):
        raise UsageError(f"{step.source.place()}: a write is never sent again, so until and retries are for reads")
    afterwards = variables.extended(facts={step.register: UnknownValue()}) if step.register else variables
    for keyword in ("failed_when", "until"):
        holds(conditions_of(step.source, keyword), afterwards, keyword)
    for keyword in {"retries", "delay"} & step.source.keys():
        with suppress(ValueNotKnown):
            number_of(step.source, keyword, variables, 0)


def _require_inventorys_policy(step: PlaybookStep, host: Host, variables: Variables) -> None:
    """Raise UsageError if `prune` would enforce the inventory's redis_retention, though the playbook sets another."""
    if step.task == "prune" and not step.options:
        seen, used = (each.defined.get("redis_retention") for each in (variables, host.variables))
        if seen and seen.value != (used and used.value):
            cure = 'to use another, give it rules: "{{ redis_retention }}"'
            raise UsageError(f"{step.source.place()}: prune reads only the inventory's redis_retention; {cure}")


def _require_used_variables(book: Book) -> None:
    """Raise UsageError for a --var that nothing uses, or that has an effect only in the inventory.

    With a misspelt --var, the variable's default would decide how much is removed.
    """
    if not (given := [name for name in book.options.var if not name.startswith("@")]):
        return
    sources = [host.variables.defined for play in book.plays for host in book.hosts(play)]
    # By identity, since hosts share their groups' values.
    values = {id(value): value for defined in (*sources, *book.vars_files.values()) for value, _ in defined.values()}
    templates = [*book.loader.texts.values(), *(text for text in map(str, values.values()) if "{" in text)]
    words = set(re.findall(r"\w+", " ".join(templates)))
    for name in given:
        if INVENTORY_ONLY.fullmatch(name):
            raise UsageError(f"--var {name} has an effect only in the inventory; set it there")
        if name not in words:
            declared = {each for play in book.plays for each in play.variables}
            hint = did_you_mean(name, declared) or did_you_mean(name, words)
            raise UsageError(f"--var {name}: {book.options.file} uses no such variable.{hint}")
