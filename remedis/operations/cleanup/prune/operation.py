"""The options and the plan of `prune`, and its report by rule."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from remedis.core.documents import parse_yaml, read_text
from remedis.core.errors import Failure, UsageError
from remedis.core.options import File, Metavar
from remedis.core.results import ColumnKind, Finding, Table, Value
from remedis.core.text import count
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Effect, Event, Progress, Step, Summary, Tally
from remedis.framework.operation import Bound, Impact, Operation
from remedis.inventory.host import Host
from remedis.operations.cleanup.prune.policy import PolicyRule, parse_policy
from remedis.toolkit.keys.operation import KeyOperation, left_alone
from remedis.toolkit.keys.selection.selector import KeySelector

_VARIABLE = "redis_retention"
_COLUMNS: dict[str, ColumnKind] = {
    "rule": "count",
    "name": "text",
    "task": "hidden",
    "keys": "count",
    "elements": "hidden",
    "bytes": "bytes",
    "result": "detail",
}


@dataclass
class RuleWork:
    """A step of one rule, and that rule's counts."""

    operation: KeyOperation[Any]
    work: Any
    counts: Counter[str]
    _counted: Counter[str] = field(default_factory=Counter)

    def note_progress(self, so_far: Sequence[Effect]) -> None:
        """Update the rule's counts with all that this step has done so far, replacing what it reported before."""
        self.counts.subtract(self._counted)
        self._counted = Counter()
        _add(self._counted, so_far)
        self.counts.update(self._counted)


def _rules(value: object) -> object:
    """Return the value of --rules, parsed as YAML if it is a text."""
    return parse_yaml(value, Path("--rules")) if isinstance(value, str) else value


class Prune(Operation[RuleWork]):
    """Enforce a retention policy, in one scan.

    A policy is a list of trim, delete and expire steps, written as in a playbook. The first that selects a key
    takes it. Without --policy, each host's is its redis_retention in the inventory.
    """

    scope: ClassVar[Scope] = Scope.KEYSPACE
    impact: ClassVar[Impact] = Impact.REMOVES
    takes_keys_from_plan: ClassVar[bool] = True
    example: ClassVar[str] = "remedis prune --policy retention.yml --check"

    policy: File | None = Field(None, description="The file that holds the policy.")
    rules: Annotated[list[dict[str, Any]], BeforeValidator(_rules), Metavar("YAML")] | None = Field(
        None, description="The policy itself, for a playbook or Python."
    )

    @model_validator(mode="after")
    def _refuse_two_policies(self) -> Self:
        """Raise ValueError if both --policy and --rules are given."""
        if self.policy and self.rules is not None:
            raise ValueError("give --policy or --rules, not both")
        return self

    def bounds(self, host: Host) -> Mapping[int, Bound]:
        """Return a Bound (the rule's place in the policy, and its max_keys) by rule number, for rules with max_keys."""
        rules = enumerate(self._policy(host), 1)
        limits = ((number, rule, rule.operation.max_keys) for number, rule in rules)
        return {number: Bound(f"{rule.place} {number}", most) for number, rule, most in limits if most is not None}

    def turn_name(self, host: Host) -> str | None:
        """Return the name of the lock to wait for before planning, or None if no rule of this host needs one.

        A rule with `archive` needs one, so that two archiving runs do not overlap on a server.
        """
        return next(filter(None, (rule.operation.turn_name(host) for rule in self._policy(host))), None)

    def options_for(self, host: Host) -> dict[str, Any]:
        """Return the rules of this host's policy, so that a saved plan or a cursor is valid only for those."""
        return {"rules": [{rule.operation.task(): rule.operation.as_given()} for rule in self._policy(host)]}

    def work_for(self, host: Host) -> dict[str, Any]:
        """Return {"rules": [(task, options), ...]} for this host's policy.

        Under a play's `serial`, a keyspace is skipped if an earlier batch of hosts ran the same rules on it.
        """
        return {"rules": [(rule.operation.task(), rule.operation.work_for(host)) for rule in self._policy(host)]}

    def database(self, host: Host) -> int:
        """Return the database in the host's URL, or else 0."""
        return host.db or 0

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Prepare each rule of each host's policy. Raise UsageError if a policy is invalid, or there is none at all.

        That checks each rule's database, and opens its archive if it has one.
        """
        policies = {host: self._policy(host) for host in hosts}
        if not any(policies.values()) and not self.policy and self.rules is None:
            raise UsageError(f"there is no policy: give --policy FILE, or set {_VARIABLE} in the inventory")
        for host, rules in policies.items():
            for rule in rules:
                rule.operation.prepare(run, [host])

    def plan(self, context: PlanContext) -> Iterator[Step[RuleWork] | Event]:
        """Scan the keyspace once, and yield each rule's steps and events. A key goes to the first rule that selects it.

        Warn if a rule skips keys that later rules then never see. Report a table by rule, even if the run is stopped.
        """
        if not (rules := self._policy_of_keyspace(context)):
            yield Summary("no rule for this host")
            return
        counts = {number: Counter[str]() for number in range(len(rules) + 1)}
        selector = KeySelector([rule.operation for rule in rules], context, self.options_for(context.host))
        try:
            with closing(selector.run()) as events:
                for number, event in events:
                    if isinstance(event, Step):
                        _add(counts[number], event.effects if context.run.check else ())
                        yield replace(event, work=RuleWork(rules[number - 1].operation, event.work, counts[number]))
                    else:
                        _add(counts[number], [event])
                        yield event
            for number in range(1, len(rules)):
                if skipped := counts[number]["skipped_keys"]:
                    yield _kept_from_later_rules(number, skipped)
        finally:  # a run that is stopped reports by rule too
            rows = [_row(number, rule, counts[number], context.run.check) for number, rule in enumerate(rules, 1)]
            context.report(Table("rules", _COLUMNS, rows))

    def apply(self, work: RuleWork, context: ApplyContext) -> Iterator[Event]:
        """Apply a step by its rule's own task, and add its counts to that rule's."""
        for event in work.operation.apply(work.work, context):
            if isinstance(event, Progress) and event.so_far:
                work.note_progress(event.so_far)
            _add(work.counts, [event])
            yield event

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return how many keys were changed, the memory freed, and how many keys were skipped or left alone."""
        keys = counts["keys"] + counts["unread_keys"]
        said = f"{'would change' if check else 'changed'} {count(keys, 'key')}" if keys else "nothing to prune"
        if counts["bytes"]:
            said += f", and {'free' if check else 'freed'} {format_size(counts['bytes'])}"
        if skipped := counts["skipped_keys"]:
            said += f"; skipped {count(skipped, 'key')} of another type"
        return said + left_alone(counts)

    def _policy(self, host: Host) -> list[PolicyRule]:
        """Parse and return a host's rules: from --policy, --rules, or else its redis_retention. It may have none."""
        if self.policy:
            return parse_policy(parse_yaml(read_text(self.policy), self.policy), f"{self.policy}:1", host.variables)
        if self.rules is not None:
            return parse_policy(self.rules, "rules", host.variables)
        written = host.variables.defined.get(_VARIABLE)
        return parse_policy(written.value, written.place, host.variables) if written and written.value else []

    def _policy_of_keyspace(self, context: PlanContext) -> list[PolicyRule]:
        """Return the host's rules. Raise Failure if another server with the same data has different ones.

        The work is done once, so members that disagree would make it depend on which of them is the primary.
        """
        own = self.options_for(context.host)
        for member in context.members:
            if (other := self.options_for(member.host)) != own and other["rules"]:
                names = f"{context.host.name} and {member.host.name}"
                raise Failure(f"{names} hold the same data, and differ in {_VARIABLE}; set it for their group")
        return self._policy(context.host)


def _add(counts: Counter[str], events: Iterable[object]) -> None:
    """Add the numbers of each Tally among these events to `counts`, and ignore the other events."""
    for event in events:
        if isinstance(event, Tally):
            counts.update(event)


def _kept_from_later_rules(number: int, keys: int) -> Finding:
    """Return the warning that rule `number` took `keys` keys of a type that it skips, hiding them from later rules."""
    message = (
        f"it takes {count(keys, 'key')} of a type that its goal does not fit, and no later rule sees such a key. "
        "Give this rule a `type` to pass them on"
    )
    return Finding("wrong-type", "warning", f"rule {number}", message)


def _row(number: int, rule: PolicyRule, counts: Counter[str], check: bool) -> list[Value]:
    """Return a rule's table row: its number, name, task, keys, elements, bytes, and its task's summary."""
    result = rule.operation.summarise(counts, check)
    keys = counts["keys"] + counts["unread_keys"]
    return [number, rule.name, rule.operation.task(), keys, counts["elements"], counts["bytes"], result]
