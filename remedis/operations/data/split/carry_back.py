"""`rollback --carry-back`: the application's changes to the targets, written into the source."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from remedis.core.errors import Failure
from remedis.core.results import Finding, Severity
from remedis.core.text import count, show
from remedis.framework.events import Changes, Event, Progress, Tally
from remedis.keyspace.conditional import ConditionalWrite, write_conditionally
from remedis.keyspace.keyspace import Keyspace
from remedis.operations.data.split.comparer import FieldState
from remedis.operations.data.split.journal import SeenRows
from remedis.operations.data.split.json_objects import LayoutMismatch, bare_members, object_of
from remedis.operations.data.split.layouts import Content, fingerprint
from remedis.operations.data.split.limits import many_are_gone
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.rules import UNKNOWN, Row, Verdict
from remedis.operations.data.split.survey import unknown_fields
from remedis.operations.data.split.target_reader import UNRECOGNISED
from remedis.operations.data.split.targets import size_of
from remedis.toolkit.keys.headroom import Headroom
from remedis.toolkit.keys.reading.elements import element_is, write_element
from remedis.toolkit.keys.transfer.whole_key import outlives

_SHOWN = 200  # bytes of a value, in a conflict
_TYPE_SAMPLES = 200  # fields


class CarryBack:
    """Finds the targets that differ from their fields, and writes each field that has not changed itself."""

    def __init__(self, split: SplitRun, source_key: bytes) -> None:
        """Open the source at `source_key`, and note whether a dual-write split has handed over to the targets.

        Then clear the comparer's `lead`, so that its verdicts favour neither side.
        """
        self._split = split
        self._keyspace = split.keyspace
        self._layout = split.layout
        self._journal = split.journal
        self._comparer = split.comparer
        self._source = split.comparer.open(source_key)
        self._batches = split.keyspace.session.batches(limit=512)
        # Between the hand-over and the cutover the journal is behind on dual writes, and the targets are the truth.
        # Only a forecast meets that, since the rollback brings the journal up to date.
        self._from_targets = self._comparer.lead == "targets"
        self._comparer.lead = None
        self._usual_types: dict[bytes, bool] | None = None

    def forecast(self) -> Generator[Event, None, int]:
        """Yield the conflicts and a warning of deletions, and return how many fields a carry-back would change.

        Raise Failure if so many targets are gone that they may have been evicted, unless --prefer target accepts it.
        With --prefer target, raise it if many more are gone than the approved plan saw.
        Also raise it for a value that would stall the server. Fields that cannot be compared get a finding.
        """
        changes = deletions = lost = 0
        for states in self._differing():
            for state in states:
                if self._should_carry_back(state):
                    self._comparer.values.require_gentle(self._source.key, size_of(state.held))
                    changes += 1
                    deletions += state.held is None
                elif state.verdict is not Verdict.WRITE or self._from_targets:
                    lost += state.lost and state.held is None
                    yield self._conflict(state)
            yield Progress("looking at the targets")
        yield from not_compared(self._split, "info" if self._split.prefer == "source" else "critical")
        if self._split.prefer == "target":
            self._split.approval.require_targets(deletions, self._source.length)
        elif many_are_gone(deletions + lost, self._source.length):
            raise Failure(
                f"{count(deletions + lost, 'target')} are gone, so nothing is carried back. If the application has "
                "deleted them, add --prefer target. If they were evicted, roll back without --carry-back."
            )
        if deletions:
            message = (
                f"loses {count(deletions, 'field')} without a target, which new code is taken to have deleted. A field "
                "that old code alone has added since the hand-over looks the same, and so does an evicted target"
            )
            yield Finding("targets-gone", "warning", show(self._source.key), message)
        return changes

    def run(self, keyspace: Keyspace) -> Iterator[Event]:
        """Write the application's changes to the targets into the source, and yield the changes and progress.

        A field whose target is gone is deleted. Yield a critical finding for each field that cannot be written, and
        raise Failure if memory is short.
        """
        headroom = Headroom(keyspace)
        for states in self._differing():
            planned = []
            for state in filter(self._should_carry_back, states):
                try:
                    planned.append((state, self._value_of(state)))
                except LayoutMismatch as misfit:
                    yield Finding("misfit", "critical", show(state.cell.place.key), f"not carried back: {misfit}")
            for batch in self._batches.split(planned, lambda pair: len(pair[1] or b"") + len(pair[0].value or b"")):
                if headroom.matters:
                    headroom.require(sum(len(value or b"") for _, value in batch))
                yield from self._write(keyspace, batch)
            yield Progress("carrying back")

    def _write(self, keyspace: Keyspace, batch: Sequence[tuple[FieldState, bytes | None]]) -> Iterator[Event]:
        """Write the fields by compare-and-set, wait for the replicas, update the journal, and yield the changes.

        `batch` pairs each field with its new value, or with None to delete it. A field also gets its target's TTL, if
        that ends sooner. One that has changed meanwhile is left alone, with a critical finding.
        """
        kind, key = self._layout.type, self._source.key
        field_expiries = self._field_expiries([state for state, value in batch if value is not None])
        writes = []
        for state, value in batch:
            commands = [write_element(kind, key, state.name, value)]
            if state.name in field_expiries:
                commands.append(("HPEXPIREAT", key, field_expiries[state.name], "FIELDS", 1, state.name))
            writes.append(ConditionalWrite(key, [element_is(kind, key, state.name, state.value)], commands))
        made = write_conditionally(keyspace, writes)
        keyspace.await_replicas()
        rows: dict[bytes, Row | None] = {}
        for (state, value), was_made in zip(batch, made, strict=True):
            if not was_made:
                yield Finding(
                    "conflict", "critical", show(state.name), "not carried back: the field has just been written"
                )
            elif value is None:
                rows[state.name] = None
            else:
                expires_at = field_expiries.get(state.name, self._source.expires_at)
                # A target that we never wrote may be another program's, so the cleanup must not take it for ours.
                is_ours = state.row is not None and state.row.written != UNKNOWN
                rows[state.name] = Row(fingerprint(value), expires_at, state.held_fingerprint if is_ours else UNKNOWN)
        self._journal.put(rows)
        if written := [name for name, row in rows.items() if row is not None]:
            yield Changes(written, "the field as it was", "its target's value")
        if deleted := [name for name, row in rows.items() if row is None]:
            yield Changes(deleted, "the field as it was", None)
        yield Tally(carried_back=len(rows))

    def _field_expiries(self, states: Sequence[FieldState]) -> dict[bytes, int]:
        """Return, by field, the expiry time of each target that expires before the source.

        It is empty unless the source is a hash, on a server that has TTLs for fields.
        """
        if self._layout.type != "hash" or not self._keyspace.offers("hpexpireat"):
            return {}
        expiries = self._comparer.targets.expiries_at([state.cell.place for state in states])
        return {
            state.name: at
            for state, at in zip(states, expiries, strict=True)
            if at and outlives(self._source.expires_at, at)
        }

    def _differing(self) -> Iterator[list[FieldState]]:
        """Yield, in batches, the states of the fields that differ from their targets.

        The journal's fields come first. Then come those that only a target shows, and those that only the source has.
        """
        for names in chain(
            SeenRows(self._journal).unseen(), unknown_fields(self._split), self._fields_of_dual_writes()
        ):
            for batch, fields in self._source.read(names):
                compared = self._comparer.compare(batch, fields)
                yield [s for s in compared if isinstance(s, FieldState) and s.held_fingerprint != s.wanted.written]

    def _fields_of_dual_writes(self) -> Iterator[list[bytes]]:
        """Yield, in pages, the names of the source's fields that have no journal row and no target.

        They count as written to both sides since the hand-over, and then deleted from the targets. Yield nothing unless
        the targets are the truth.
        """
        if self._from_targets:
            for page in self._source.pages():
                compared = self._comparer.compare(self._not_in_journal(list(page)), page)
                yield [state.name for state in compared if isinstance(state, FieldState) and state.held is None]

    def _not_in_journal(self, names: list[bytes]) -> list[bytes]:
        """Return those of the fields for which the journal has no row."""
        known = self._journal.rows(names)
        return [name for name in names if name not in known]

    def _should_carry_back(self, state: FieldState) -> bool:
        """Return whether a target's value is to be written into its field in the source.

        It is if only the target has changed, and with --prefer target also if both have.
        After a hand-over the target wins, but an untouched one overwrites a changed field only with --prefer target.
        A target that may have lost our write in a restart needs --prefer target too.
        """
        if state.held is UNRECOGNISED or (state.lost and self._split.prefer != "target"):
            return False
        if state.verdict is Verdict.WRITE:  # old code has written the field, or new code has put a value back
            return self._from_targets and (state.held is None or self._split.prefer == "target")
        field_is_unchanged = (state.row.source if state.row else None) == state.wanted.source
        return field_is_unchanged or self._from_targets or self._split.prefer == "target"

    def _value_of(self, state: FieldState) -> bytes | None:
        """Return the value to write into a field from its target: a hash becomes JSON, and a missing target None.

        A JSON member is quoted or not as in the field's present value, or else as in a sample of the source. Raise
        LayoutMismatch if the hash holds bytes that are not UTF-8.
        """
        if not isinstance(state.held, dict):
            return state.held
        own = bare_members(state.value) if state.value else {}
        return object_of(state.held, own | {name: bare for name, bare in self._types().items() if name not in own})

    def _types(self) -> dict[bytes, bool]:
        """Return, by JSON member name, whether the source writes its value without quotes.

        The first call reads about 200 of the source's fields to find out, and later calls reuse the result.
        """
        if self._usual_types is None:
            self._usual_types = {}
            for _, fields in self._source.read(self._journal.sample(_TYPE_SAMPLES)):
                for value, _ in fields.values():
                    with suppress(ValueError, AttributeError, RecursionError):
                        self._usual_types |= bare_members(value)
        return self._usual_types

    def _conflict(self, state: FieldState) -> Finding:
        """Return the finding that a field and its target may both have changed, with the two values.

        It is critical, unless --prefer source is given.
        """
        message = (
            f"both may have changed. Field {show(state.name)} has {_shown(state.value)}, and its target has "
            f"{_shown(state.held)}. --prefer target carries it back, and --prefer source keeps the field"
        )
        severity: Severity = "info" if self._split.prefer == "source" else "critical"
        return Finding("conflict", severity, show(state.cell.place.key), message)


def not_compared(split: SplitRun, severity: Severity) -> Iterator[Finding]:
    """Yield a finding if the last pass skipped fields as misfits, so that changes to their targets went unseen."""
    if skipped := split.comparer.problems["misfits"]:
        message = (
            f"it may lack changes to the targets of {count(skipped, 'field')}. Those were not compared, since "
            "redis_protect covers the targets, or the values do not fit the layout"
        )
        yield Finding("not-checked", severity, show(split.key), message)


def _shown(content: Content | None) -> str:
    """Return the first 200 bytes of a field's or a target's value as text for a message, or 'nothing' for None."""
    if content is None:
        return "nothing"
    if content is UNRECOGNISED:
        return UNRECOGNISED[b""].decode()
    text = b", ".join(map(b"=".join, content.items())) if isinstance(content, dict) else content
    return show(text[:_SHOWN]) + ("..." if len(text) > _SHOWN else "")
