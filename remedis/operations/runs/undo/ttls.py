"""Taking back the TTLs that a run gave or shortened, where they are still as it left them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import ClassVar

from remedis.core.options import Text
from remedis.core.results import Finding
from remedis.core.text import count
from remedis.framework.context import ApplyContext, PlanContext, Scope
from remedis.framework.events import Changes, Effect, Event, Progress, Step, Tally
from remedis.framework.operation import Impact, Operation
from remedis.keyspace.conditional import ConditionalWrite, still_expires, write_conditionally
from remedis.keyspace.identity import KeyspaceIdentity
from remedis.operations.runs.undo.net_ttls import EXACT_MS, net_ttls
from remedis.server.protocol import Command
from remedis.state.history import GivenTtls
from remedis.toolkit.keys.operation import left_alone

# MIGRATE, and replication before 7.0, pass a TTL on as the time that is left. So each such trip shifts its end.
_DRIFT_MS = 5000
_MOST_SUPERSEDED = 200_000  # keys to keep in memory; any more count as changed by someone else
_LEFT_UNDONE = {
    "gone_keys": ("expired", "some of its keys have expired or were deleted since, and cannot come back"),
    "protected_keys": ("protected", "some of its keys keep their TTL, since redis_protect covers them"),
    "spared_keys": ("changed-since", "some of its keys keep their TTL, which someone has changed since"),
}


class UndoTtls(Operation[GivenTtls]):
    """The part of `undo` that takes back the TTLs of `expire`: those that still end at the recorded time."""

    scope: ClassVar[Scope] = Scope.KEYSPACE
    impact: ClassVar[Impact] = Impact.REMOVES
    takes_keys_from_plan: ClassVar[bool] = True
    no_undo: ClassVar[str] = "it was an undo itself; run expire again"

    run: Text

    @classmethod
    def task(cls) -> str:
        """Return `undo`: this is a part of that task, and has no name of its own."""
        return "undo"

    def plan(self, context: PlanContext) -> Iterator[Step[GivenTtls] | Event]:
        """Yield the steps that take back the TTLs which the run has set in this keyspace.

        Yield critical findings if keys are gone, are protected, or have had their TTL changed since.
        It reads the run's records from the history, and switches to each record's database.
        """
        keyspace = context.keyspace
        history = context.run.history
        identity = context.identity()
        records = (record for record in history.find(self.run).undo_records if record.undo_by.kind == "ttls")
        recorded = [(each.host, KeyspaceIdentity.from_json(each.identity)) for each in records]
        hosts = {host: then for host, then in recorded if identity.match(then, keyspace)}
        may_have_moved = keyspace.is_cluster or any(then.run_ids != identity.run_ids for then in hosts.values())
        batches = context.session.batches()
        # After a lost reply, a failover or a restart, the run gave these another time, which a later record has.
        superseded: set[tuple[int, bytes]] = set()
        drift_ms = _DRIFT_MS if may_have_moved else 0
        read = partial(history.given_ttls, self.run, hosts)
        for db, given in net_ttls(read, drift_ms) if history.has_shortened_ttls(self.run) else read():
            if db != keyspace.db:
                keyspace.use(db)
            for keys in batches.split(list(given.expiries)):
                yield from self._plan_batch(context, keys, given, drift_ms, superseded)
                yield Progress("looking at TTLs")
        yield from self._left(Counter(spared_keys=len(superseded)))

    def _plan_batch(
        self,
        context: PlanContext,
        keys: Sequence[bytes],
        given: GivenTtls,
        drift_ms: int,
        superseded: set[tuple[int, bytes]],
    ) -> Iterator[Step[GivenTtls] | Event]:
        """Yield the step for the keys that still have the run's TTL, and findings for those that cannot be undone.

        `given` is the run's record of the expiries that it set. `drift_ms` is how far one may have shifted by itself,
        as after MIGRATE. A key with another TTL goes into `superseded` as (database, key), since a later record of the
        run may match it.
        """
        keyspace = context.keyspace
        left = Counter[str]()
        listed = context.approved.listed(keys, keyspace.db) if context.approved else set(keys)
        slack_ms = given.slack_ms + drift_ms
        ours = {}
        for key, at, exists in zip(keys, keyspace.expiries(keys), keyspace.each(("EXISTS",), keys), strict=True):
            superseded.discard((keyspace.db, key))
            if not exists:
                left["gone_keys"] += 1
            elif not at and key in given.earlier:
                left["spared_keys"] += 1
            elif not at or _is_back(
                at, given.earlier.get(key), min(slack_ms, EXACT_MS + drift_ms), given.expiries[key]
            ):
                continue
            elif context.protects(key):
                left["protected_keys"] += 1
            elif abs(at - given.expiries[key]) <= slack_ms and key in listed:
                ours[key] = given.expiries[key]
            elif given.slack_ms > EXACT_MS or len(superseded) < _MOST_SUPERSEDED:
                superseded.add((keyspace.db, key))
            else:
                left["spared_keys"] += 1
        yield from self._left(left)
        if ours:
            yield Step(GivenTtls(ours, slack_ms, given.earlier), _effects(list(ours), given.earlier))

    def _left(self, left: Counter[str]) -> Iterator[Event]:
        """Yield the tally of the keys whose TTL is not taken back, and a critical finding for each reason.

        `left` counts them by reason: "gone_keys", "protected_keys", and "spared_keys" for a TTL changed since.
        """
        yield Tally(+left)
        for reason in +left:
            code, message = _LEFT_UNDONE[reason]
            yield Finding(code, "critical", f"run {self.run}", message)

    def apply(self, work: GivenTtls, context: ApplyContext) -> Iterator[Event]:
        """Remove each TTL or give the earlier one back, by compare-and-set, so that a TTL changed since stays.

        Yield the changes, and a critical finding if any TTL stays or any key has gone meanwhile.
        """
        keyspace = context.keyspace
        writes = [
            ConditionalWrite(key, [still_expires(keyspace, key, at, work.slack_ms)], [_as_it_was(key, work.earlier)])
            for key, at in work.expiries.items()
        ]
        done = list(compress(work.expiries, write_conditionally(keyspace, writes)))
        # After a lost reply, a key may be as it was already.
        refused = list(work.expiries.keys() - set(done))
        left = Counter[str]()
        for key, at in zip(refused, keyspace.expiries(refused) if refused else (), strict=True):
            if at:
                left["spared_keys"] += not _is_back(at, work.earlier.get(key), work.slack_ms, work.expiries[key])
            elif not keyspace.call("EXISTS", key):
                left["gone_keys"] += 1
            elif key in work.earlier:
                left["spared_keys"] += 1
        yield from self._left(left)
        yield Progress("taking TTLs back", so_far=_effects(done, work.earlier))

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return how many keys got an earlier TTL back or lost theirs, and how many were gone or left alone."""
        lengthened = counts["lengthened_keys"]
        parts = []
        if lengthened:
            parts.append(f"{'would give' if check else 'gave'} {count(lengthened, 'key')} the earlier TTL back")
        if taken := counts["keys"] - lengthened:
            parts.append(f"{'would take' if check else 'took'} the TTL from {count(taken, 'key')}")
        said = "; ".join(parts) or "no TTL to take away"
        if counts["gone_keys"]:
            said += f"; {counts['gone_keys']:,} gone already"
        return said + left_alone(counts)


def _is_back(at: int, earlier: int | None, slack_ms: int, given: int) -> bool:
    """Return whether a key's present expiry `at` is back at `earlier`, its expiry before the run, within `slack_ms`.

    `at` must also be no closer to `given`, the expiry that the run set. All three are milliseconds since 1970.
    """
    return earlier is not None and abs(at - earlier) <= min(slack_ms, abs(at - given))


def _as_it_was(key: bytes, earlier: Mapping[bytes, int]) -> Command:
    """Return PEXPIREAT with the key's expiry before the run, or PERSIST if `earlier` has none for it."""
    return ("PEXPIREAT", key, earlier[key]) if key in earlier else ("PERSIST", key)


def _effects(keys: list[bytes], earlier: Mapping[bytes, int]) -> list[Effect]:
    """Return the changes and the counts for putting these keys' TTLs back.

    `earlier` has their expiries before the run, and is empty if they had no TTL.
    """
    if earlier:  # one record is of keys that all had a TTL, or that all had none
        return [Changes(keys, "a shortened TTL", "its earlier TTL"), Tally(keys=len(keys), lengthened_keys=len(keys))]
    return [Changes(keys, "a TTL", "no TTL"), Tally(keys=len(keys))]
