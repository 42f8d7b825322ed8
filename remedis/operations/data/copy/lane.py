"""Makes named keys of one database in the target what they are in the source."""

from collections.abc import Callable, Generator, Mapping

from remedis.core.errors import CommandError
from remedis.core.key_page import KeyPage
from remedis.core.results import Finding
from remedis.core.text import parse_name, show
from remedis.framework.context import PlanContext
from remedis.framework.events import Changes, Event
from remedis.operations.data.copy.journal import CopiedKeys
from remedis.operations.data.copy.patches import Patch
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.transfer.reader import KeyReader, LiveKey
from remedis.toolkit.keys.transfer.sink import KeyspaceSink, Planned
from remedis.toolkit.keys.transfer.writes import effects_of, is_key_change

# For each key: the names of the elements that have changed, or None if any part of it may have.
Changed = Mapping[bytes, set[bytes] | None]


def protected_finding(key: bytes) -> Finding:
    """Return the critical finding that the target's redis_protect keeps a key from being copied.

    Whoever then empties the source would lose that key.
    """
    message = "not copied: the target's redis_protect covers it. Leave it out with --exclude"
    return Finding("protected", "critical", show(key), message)


class Lane:
    """A database of the source, that of the target, and the journal's part for the two."""

    def __init__(self, source: PlanContext, sink: KeyspaceSink, claims: CopiedKeys, guard: Callable[[], None]) -> None:
        """Set up the copy of one database. `sink` writes the target, and `claims` is the journal of the copied keys.

        `guard` is called between reading the source and writing the target. It raises to stop that write.
        """
        self.source = source
        self.reader = KeyReader(source.keyspace, allow_stall=sink.options.allow_stall)
        self.sink = sink
        self.claims = claims
        sink.guard = guard

    def carry_over(
        self, changed: Changed, *, with_big_keys: bool = False, removes: bool = False
    ) -> Generator[Event, None, list[bytes]]:
        """Copy changed keys, and return those left for later: keys written too often, and big ones to copy whole.

        Without `with_big_keys`, a big key is only patched in place.
        With `removes`, also delete our copies of the keys that the source no longer has.
        Each key that the target protects gets a critical finding.
        `changed` has, by key, the names of its changed elements, or None if any part may have changed.
        """
        absent = set(changed)
        later = list[bytes]()
        for found in self.reader.read(list(changed)):
            keys = found.keys if isinstance(found, KeyPage) else [found.key]
            absent.difference_update(keys)
            if protected := self.sink.context.protected:
                yield from map(protected_finding, filter(protected.fullmatch, keys))
            self.sink.guard()
            if isinstance(found, KeyPage) or with_big_keys:
                later += yield from self._write(self.sink.plan(found, self.claims))
            elif not (yield from self._patch(found, changed[found.key])):
                later.append(found.key)
        if removes and (departed := list(self.claims.of(sorted(absent)))):
            self.sink.guard()
            yield from self._write(self.sink.plan_removal(departed, self.claims))
            # A copy that could not be removed is still ours, so that a later pass tries again.
            staying = self.sink.reader.existing([key for key in departed if not self.sink.context.protects(key)])
            self.claims.forget(sorted(set(departed) - staying))
        return later

    def _write(self, planned: Planned) -> Generator[Event, None, list[bytes]]:
        """Carry out the planned writes on the target, and return the keys that changed too often to be copied.

        Yield the events of the writes, and a warning that each of those busy keys lags.
        In the journal, confirm the rewritten keys, and forget those in conflict.
        """
        busy: list[bytes] = []
        rewritten: list[bytes] = []
        for event in self.sink.carry_out(planned):
            if isinstance(event, Finding) and event.code in ("too-busy", "draft-lost"):
                busy.append(parse_name(event.subject))
                message = "it is written too often to be copied in one piece, and lags until its writers pause"
                yield Finding("lagging", "warning", event.subject, message)
                continue
            if isinstance(event, Finding) and event.code == "conflict":
                self.claims.forget([parse_name(event.subject)])
            if isinstance(event, Changes) and event.before:
                rewritten += event.keys
            yield event
        self.claims.confirm(rewritten)
        return busy

    def _patch(self, source: LiveKey, names: set[bytes] | None) -> Generator[Event, None, bool]:
        """Update a big key on the target in place. Return False if it must be copied whole instead.

        `names` are its changed fields or members. None means that any part may have changed, which no patch covers.
        """
        key = source.key
        claimed = self.claims.of([key]).get(key, ())
        if names is None or len(claimed) != 1 or source.is_opaque or self.sink.context.protects(key):
            return False
        held = self.sink.reader.whole_key(key)
        if not held or held.type != source.type:
            return False
        try:
            is_done = yield from Patch(source, held, self.sink, self.claims, *claimed).run(sorted(names))
        except ElementTooLarge:
            return False
        except CommandError as refusal:
            if not is_key_change(refusal):
                raise
            return False
        self.claims.confirm([key])
        if is_done:
            yield from effects_of([key], existed=True, exists=True, foreign=False)
        return is_done
