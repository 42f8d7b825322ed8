"""Taking away the TTLs that a run gave, where they are still as it left them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import ClassVar

from remedis.core.options import Text
from remedis.core.results import Finding
from remedis.core.text import count
from remedis.framework.context import ApplyContext, PlanContext, Scope
from remedis.framework.events import Changes, Effect, Event, Progress, Step, Tally
from remedis.framework.operation import Impact, Operation
from remedis.keyspace.conditional import ConditionalWrite, write_conditionally
from remedis.keyspace.conditional_script import Between
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.keyspace.keyspace import Keyspace
from remedis.server.protocol import Command
from remedis.state.history import GivenTtls
from remedis.toolkit.keys.operation import left_alone


class UndoTtls(Operation[GivenTtls]):
    """A part of `undo`. A TTL is the run's own if it still ends at the recorded time."""

    scope: ClassVar[Scope] = Scope.KEYSPACE
    impact: ClassVar[Impact] = Impact.REMOVES
    takes_keys_from_plan: ClassVar[bool] = True
    no_undo: ClassVar[str] = "it was an undo itself; run expire again"

    run: Text

    @classmethod
    def task(cls) -> str:
        return "undo"

    def plan(self, context: PlanContext) -> Iterator[Step[GivenTtls] | Event]:
        keyspace, history, identity = context.keyspace, context.run.history, context.identity()
        records = (record for record in history.find(self.run).undo_records if record.undo_by.kind == "ttls")
        hosts = {each.host for each in records if identity.match(KeyspaceIdentity.from_json(each.identity), keyspace)}
        batches = context.session.batches()
        for db, given in chain.from_iterable(history.given_ttls(self.run, host) for host in sorted(hosts)):
            if db != keyspace.db:
                keyspace.use(db)
            for keys in batches.split(list(given.expiries)):
                yield from self._plan_batch(context, keys, given)
                yield Progress("looking at TTLs")

    def _plan_batch(
        self, context: PlanContext, keys: Sequence[bytes], given: GivenTtls
    ) -> Iterator[Step[GivenTtls] | Event]:
        keyspace, left = context.keyspace, Counter[str]()
        listed = context.approved.listed(keys, keyspace.db) if context.approved else set(keys)
        ours = {}
        for key, at, exists in zip(keys, keyspace.expiries(keys), keyspace.each(("EXISTS",), keys), strict=True):
            if not exists:
                left["gone_keys"] += 1
            elif context.protects(key):
                left["protected_keys"] += 1
            elif at and abs(at - given.expiries[key]) <= given.slack_ms and key in listed:
                ours[key] = given.expiries[key]
            elif at:
                left["spared_keys"] += 1
        yield Tally(left)
        if left["gone_keys"]:
            message = "some of its keys have expired or were deleted since, and cannot come back"
            yield Finding("expired", "warning", f"run {self.run}", message)
        if ours:
            yield Step(GivenTtls(ours, given.slack_ms), _effects(list(ours)))

    def apply(self, work: GivenTtls, context: ApplyContext) -> Iterator[Event]:
        keyspace = context.keyspace
        writes = [
            ConditionalWrite(key, [_still_ends(keyspace, key, at, work.slack_ms)], [("PERSIST", key)])
            for key, at in work.expiries.items()
        ]
        done = list(compress(work.expiries, write_conditionally(keyspace, writes)))
        yield Progress("taking TTLs away", so_far=_effects(done))

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        said = "no TTL to take away"
        if counts["keys"]:
            said = f"{'would take' if check else 'took'} the TTL from {count(counts['keys'], 'key')}"
        if counts["gone_keys"]:
            said += f"; {counts['gone_keys']:,} gone already"
        return said + left_alone(counts)


def _still_ends(keyspace: Keyspace, key: bytes, at: int, slack_ms: int) -> tuple[Command, Between]:
    if keyspace.offers("pexpiretime"):
        return ("PEXPIRETIME", key), Between(at - slack_ms, at + slack_ms)
    left = at - keyspace.primary_of(key).now_ms()
    return ("PTTL", key), Between(max(0, left - slack_ms - 1000), left + slack_ms)  # time passes until the write


def _effects(keys: list[bytes]) -> list[Effect]:
    return [Changes(keys, "a TTL", "no TTL"), Tally(keys=len(keys))]
