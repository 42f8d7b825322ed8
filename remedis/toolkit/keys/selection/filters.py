"""The filters that ask the server: type, TTL, idle time and size. They are checked again when a key is written."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from remedis.core.results import Finding
from remedis.framework.context import PlanContext
from remedis.keyspace.conditional_script import OneOf
from remedis.keyspace.keyspace import Readable
from remedis.server.pacing import Batches
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.round_trips import ask_each
from remedis.toolkit.keys.removal.begun import BegunKeys
from remedis.toolkit.keys.selection.choice import KeyChoice, KeyFilters
from remedis.toolkit.keys.selection.idle import IdleCheck
from remedis.toolkit.keys.sizing.sizer import KeySizer

NO_TTL = -1
_FRESH = 0.05  # seconds for which a look at the replicas and the sizes still counts


class Selected(NamedTuple):
    """The keys that pass, and those of which that cannot be told."""

    keys: list[bytes]
    undecided: list[bytes]
    too_small: int = 0


class ServerFilters:
    """One rule's filters on one database."""

    def __init__(self, choice: KeyChoice, context: PlanContext) -> None:
        """Set up the filters, and decide whether keys may be read, since on some servers that resets idle times."""
        self._choice = choice
        self._context = context
        self._keyspace = context.keyspace
        self._batches = context.session.batches(start=64)
        self._idle = IdleCheck(context, choice.idle, trust_promoted=choice.trust_idle) if choice.idle else None
        self._selected_at = 0.0
        # Where our own read would hide whether a key is in use, it is put off until the write.
        self.reading_hides_use = bool(self._idle and self._idle.reading_resets)
        self.may_read_keys = context.may_read_keys and not (self.reading_hides_use and context.run.check)
        self.sizer = KeySizer(self._keyspace, may_read_keys=self.may_read_keys and not self.reading_hides_use)
        self.begun = BegunKeys(choice, context, may_read_keys=self.may_read_keys)

    @property
    def has_conditions(self) -> bool:
        """Whether a key must still pass --type, --no-ttl or --idle at the moment of its write."""
        return bool(self._choice.type or self._choice.no_ttl or self._idle)

    def select(self, keys: list[bytes]) -> Selected:
        """Apply --type, --no-ttl, --idle and --min-size to a new page of keys, by asking the servers.

        Return the keys that pass, those that cannot be judged, and the number that are too small.
        What `note_read` has recorded for earlier pages is forgotten.
        """
        if self._idle:
            self._idle.forget_reads()
        self._selected_at = time.monotonic()
        return self._passing(keys, untouched=True)

    def recheck(self, keys: list[bytes], *, untouched: bool = True, at_once: bool = False) -> list[bytes]:
        """Return the keys that still pass the filters.

        Just after `select` it returns them all without asking the server. `at_once` makes it ask anyway.
        Pass `untouched=False` for keys that we have written to: --min-size and the replicas are then left out.
        """
        if at_once or time.monotonic() - self._selected_at > _FRESH:
            return self._passing(keys, untouched=untouched).keys
        return keys

    def conditions(self, key: bytes) -> list[tuple[Command, Any]]:
        """Return the guards for --idle, --no-ttl and --type, each as (command, expected reply).

        The primary checks them together with a write to this key.
        """
        choice = self._choice
        conditions = self._idle.conditions(key) if self._idle else []
        if choice.no_ttl:
            conditions.append((("PTTL", key), NO_TTL))
        if choice.type:
            conditions.append((("TYPE", key), OneOf(tuple(kind.encode() for kind in choice.type))))
        return conditions

    def note_read(self, keys: Iterable[bytes]) -> None:
        """Note that we have read these keys, so that --idle does not take that for the application's use."""
        if self._idle:
            self._idle.note_read(keys)

    def _passing(self, keys: list[bytes], *, untouched: bool) -> Selected:
        """Return the keys that pass the filters, those that cannot be judged, and the number that are too small.

        Sizes and replicas are asked about only if the keys are `untouched`.
        A key that is below --min-size only because a stopped run has half removed it still passes.
        If measuring would reset their idle times, none passes, and a critical finding is reported.
        """
        choice = self._choice
        undecided: list[bytes] = []
        keys = with_type_and_ttl(choice, self._keyspace, self._batches, keys)
        if self._idle:
            keys, undecided = self._idle.judge(keys, ask_replicas=untouched)
        if not (choice.min_size and untouched and keys):
            return Selected(keys, undecided)
        sizes = self.sizer.measure_against(keys, choice.min_size)
        if not self.sizer.knows_sizes:
            if not self.reading_hides_use:  # a check, which lists them all; the run measures them
                return Selected(keys, undecided)
            message = "its keys stay: without MEMORY USAGE, measuring a key would reset its idle time"
            self._context.report(Finding("idle-unknown", "critical", self._context.host.name, message))
            return Selected([], undecided + keys)
        shrunk = self.begun.as_left(key for key, size in sizes.items() if 0 < size < choice.min_size)
        self.note_read(shrunk if self.may_read_keys else ())
        large = [key for key, size in sizes.items() if size >= choice.min_size] + shrunk
        return Selected(large, undecided, sum(map(bool, sizes.values())) - len(large))


def with_type_and_ttl(filters: KeyFilters, where: Readable, batches: Batches, keys: list[bytes]) -> list[bytes]:
    """Return the keys that pass --type and --no-ttl. Neither question resets an idle time."""
    if filters.type:
        wanted = {kind.encode() for kind in filters.type}
        types = ask_each(where, batches, ("TYPE",), keys)
        keys = [key for key, kind in zip(keys, types, strict=True) if kind in wanted]
    if filters.no_ttl:
        ttls = ask_each(where, batches, ("PTTL",), keys)
        keys = [key for key, ttl in zip(keys, ttls, strict=True) if ttl == NO_TTL]
    return keys
