"""`verify` in a dual-write deploy. Once it passes, the reads may move, and nothing copies the source any more.

`follow` has to stop before any code writes a target alone: from then on the source can hold the older value, and
no comparison tells which of two values is the newer. So the hand-over comes a whole deploy earlier. It is made only
if the targets stay right while `follow` stands by, which shows that every writer writes both forms.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from remedis.core.results import Finding
from remedis.core.text import count, parse_name, show
from remedis.core.units import format_duration
from remedis.framework.context import ApplyContext
from remedis.framework.events import Bookkeeping, Effect, Event, Pause, Progress, Summary, Tally
from remedis.framework.steps import Action, Actions
from remedis.operations.data.split.comparer import FieldState
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.reconciler import SECOND_WRITE
from remedis.operations.data.split.rules import Verdict
from remedis.operations.data.split.survey import find_orphans
from remedis.operations.data.split.verification import STALE

_MOST_LISTED = 1000
_MOST_SUSPECTS = 50_000
_LOOKS = 5


@dataclass
class _Comparison:
    """One look at every field. A difference counts only if it lasts, since a dual write may be half done."""

    equal: int = 0
    dual_writes: bool = False
    suspects: dict[bytes, Finding] = field(default_factory=dict)
    orphans: set[bytes] = field(default_factory=set)  # fields that only their targets tell of
    others: int = 0  # differences beyond those that are looked at again
    has_ttls: bool = False  # whether the source or one of its fields expires

    @property
    def differences(self) -> int:
        """The number of fields that differ from their targets."""
        return len(self.suspects) + self.others

    def add(self, compared: FieldState | Finding) -> None:
        """Count one compared field as equal to its target, or record it as a difference.

        A Finding stands for a field that does not fit the layout, and is a difference.
        A field that is equal now is taken off the differences that an earlier look has recorded.
        An equal field also sets `dual_writes` if both sides have changed alike, and `has_ttls` if it expires.
        """
        if isinstance(compared, Finding):
            self.suspects[parse_name(compared.subject)] = compared
        elif compared.held_fingerprint == compared.wanted.written:
            self.suspects.pop(compared.name, None)
            self.equal += compared.held is not None
            self.dual_writes |= compared.verdict is Verdict.AGREED
            self.has_ttls |= bool(compared.cell.expires_at)
        elif len(self.suspects) < _MOST_SUSPECTS or compared.name in self.suspects:
            message = f"the target of field {show(compared.name)} {STALE[compared.action]}"
            self.suspects[compared.name] = Finding("difference", "critical", show(compared.cell.place.key), message)
        else:
            self.others += 1


def plan_handover(split: SplitRun, quiet_for: float) -> Actions:
    """Compare all fields, and yield the step that makes the targets the truth if none differs.

    That also needs a dual write to have been seen. Otherwise report why not, and record that in the journal.
    `quiet_for` is the seconds for which that step first watches the dual writes, with `follow` paused.
    """
    marks = split.journal.marks
    found = yield from _compare(split)
    if found.differences:
        yield Bookkeeping(lambda _: marks.set("look_at_all", True))
        cure = "`follow` mends them now" if marks.follower else "--phase follow mends them"
        if found.orphans & found.suspects.keys():
            cure = "--phase follow with --prefer source mends them, which deletes the targets that have no field"
        yield from _report(found, f"{cure}, and then verify again")
    elif not (found.dual_writes or marks.get("dual_writes")):
        yield Bookkeeping(lambda _: marks.set("lead", "unproven"))
        message = (
            "no dual write has been seen, so do not move the reads yet. Verify again once the new code has written"
        )
        yield Finding("no-dual-write", "warning", show(split.key), message)
        yield from _report(found, "not handed over")
    else:
        yield _summary(found, "without --check, verify would try the hand-over")
        yield HandOver(split, quiet_for, [_tally(found)]).as_step()


class HandOver(Action):
    """Make the targets the truth, if they stay right while `follow` stands by. It writes only to the journal."""

    def __init__(self, split: SplitRun, quiet_for: float, effects: Sequence[Effect]) -> None:
        """Keep the split and the `effects` that the plan shows. `quiet_for` is the seconds to watch the dual writes."""
        self._split = split
        self._quiet_for = quiet_for
        self._effects = effects

    def effects(self) -> Sequence[Effect]:
        """Return the counts of verified fields that the plan has found. The step changes no key."""
        return self._effects

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Pause `follow` and compare all fields. If none differs, make the targets the truth, so that reads may move.

        If any differs, report that old code still writes the source alone.
        After a hand-over, warn if the source has TTLs, since `follow` renews those of the targets no more.
        """
        yield Summary("not handed over")
        found = yield from _trial(self._split, self._quiet_for)
        if found.differences:
            message = "the targets fell behind without `follow`, so some code still writes the source alone"
            yield Finding("old-code-writes", "critical", show(self._split.key), message)
            yield from _report(found, "not handed over")
        else:
            if found.has_ttls:
                message = (
                    "the targets have its TTLs, and `follow` renews them no more. If the application renews those of "
                    "the source, it must renew those of all targets from now on, or they expire before their fields"
                )
                yield Finding("targets-expire", "warning", show(self._split.key), message)
            yield from _report(found, "handed over: the reads may move to the new keys now")


def _trial(split: SplitRun, quiet_for: float) -> Generator[Event, None, _Comparison]:
    """Pause `follow` for `quiet_for` seconds, then compare all fields, and return the comparison.

    If nothing differs, record in the journal that the targets are the truth.
    """
    marks = split.journal.marks
    try:
        for event in _watch_without_follow(split, quiet_for, found := _Comparison()):
            marks.beat("trial", time.time())
            yield event
        if not found.differences:
            split.confirm_replicas()
            marks.set("presumed", False)
            marks.set("lead", "targets")
        return found
    finally:
        marks.set("trial", None)


def _watch_without_follow(split: SplitRun, quiet_for: float, found: _Comparison) -> Iterator[Event]:
    """Wait for `quiet_for` seconds, then compare all fields with their targets and store the outcome in `found`.

    Yield pauses and progress. The caller keeps `follow` paused meanwhile.
    """
    until = time.monotonic() + quiet_for
    yield Pause(0, "")
    while (left := until - time.monotonic()) > 0:
        yield Pause(
            min(left, 0.5), f"{format_duration(quiet_for)} without follow, to see that every writer writes both forms"
        )
    yield from _compare(split, found)


def _compare(split: SplitRun, found: _Comparison | None = None) -> Generator[Event, None, _Comparison]:
    """Compare all fields with their targets, and return the comparison. If `found` is given, fill in that one.

    Without --prefer target, also look for targets whose field is in neither the source nor the journal.
    Differences are read again, so that only lasting ones count.
    The result has the count of equal fields, the differences, and whether a dual write or a TTL was seen.
    """
    found = found or _Comparison()
    comparer = split.comparer
    source = split.open_source()
    for compared in comparer.compare_all(source, "verifying"):
        if isinstance(compared, Progress):
            yield compared
        else:
            found.add(compared)
    if split.prefer != "target":
        orphans = yield from find_orphans(split, source)
        found.orphans.update(orphans)
        for orphan in comparer.look_up(source, orphans, Progress("verifying")):
            if isinstance(orphan, Progress):
                yield orphan
            else:
                found.add(orphan)
    for _ in range(_LOOKS):
        if not found.suspects or found.others:
            break
        yield Pause(SECOND_WRITE / _LOOKS, "")
        for compared_again, _moving in comparer.steady(source, list(found.suspects)):
            for each in compared_again:
                found.add(each)
    return found


def _report(found: _Comparison, outcome: str) -> Iterator[Event]:
    """Yield up to 1,000 differences as critical findings, then the counts, and a summary that ends with `outcome`."""
    for finding in islice(found.suspects.values(), _MOST_LISTED):
        yield replace(finding, severity="critical")
    yield _tally(found)
    yield _summary(found, outcome)


def _tally(found: _Comparison) -> Tally:
    """Return a Tally of the fields that are equal to their targets ("verified", "current") and of the differences."""
    return Tally(verified=found.equal, current=found.equal, differences=found.differences)


def _summary(found: _Comparison, outcome: str) -> Summary:
    """Return the result's message: the counts of differences and of verified fields, then the text `outcome`."""
    return Summary(f"{count(found.differences, 'difference')}; {count(found.equal, 'field')} verified; {outcome}")
