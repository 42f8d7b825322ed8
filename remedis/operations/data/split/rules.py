"""The three-way rule: what to do about one field, given the source, the target and the journal."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple


class Status(IntEnum):
    """Who has written a target, as far as the journal knows."""

    OURS = 0  # we wrote `written` to the target
    IN_DOUBT = 1  # we set out to; the target holds that or `previous`
    THEIRS = 2  # the application has written the target, so we never will


class Row(NamedTuple):
    """What the journal knows of one field: fingerprints of it and of its target. None stands for absence."""

    source: int | None
    expires_at: int | None
    written: int | None
    previous: int | None = None  # what the target held before our last write
    status: Status = Status.OURS


class Verdict(Enum):
    """Which side has changed since the journal's row was written."""

    CURRENT = auto()  # the target is as we left it, and the source has not changed
    THEIRS = auto()  # only the target has changed
    AGREED = auto()  # both have changed, to the same
    WRITE = auto()  # only the source has changed
    CONFLICT = auto()


UNKNOWN = 0  # a fingerprint or an expiry that equals no other


def resolve(row: Row | None, target: int | None) -> Row | None:
    """Return a journal row with any unconfirmed write settled by `target`, the fingerprint of the target now.

    A row without such a write is returned unchanged. Return None where the field is to have no row.
    """
    if row is None or row.status != Status.IN_DOUBT:
        return row
    if target is None and None in (row.written, row.previous):
        return None
    if target == row.written:
        # Where a write changes only the TTL, the value does not show whether it happened.
        return Row(row.source, UNKNOWN if target == row.previous else row.expires_at, target, row.previous)
    # The write did not happen, or the application has written since. Either way the source counts as changed.
    return Row(UNKNOWN, UNKNOWN, row.previous)


def has_expired(row: Row, wanted: Row, target: int | None, now_ms: int) -> bool:
    """Return whether the target has expired by the TTL that we gave it, while its field's TTL has changed since.

    `row` is the journal's row, `wanted` the row that a write would leave, and `target` the target's fingerprint.
    """
    due = bool(row.expires_at and row.expires_at <= now_ms)
    renewed = wanted.source is not None and wanted.expires_at != row.expires_at
    return target is None and row.status == Status.OURS and due and renewed


def judge(row: Row | None, wanted: Row, target: int | None) -> Verdict:
    """Return the verdict on a field: whether it, its target or both have changed since the journal's `row`.

    `row` has been through `resolve`. `wanted` is the row that a write would leave.
    `target` is the target's fingerprint, or None if it is absent.
    """
    known = row or Row(None, None, None)
    untouched = target == known.written and known.status == Status.OURS
    if (known.source, known.expires_at) == (wanted.source, wanted.expires_at):
        return Verdict.CURRENT if untouched else Verdict.THEIRS
    if target is None and wanted.written is None:
        return Verdict.AGREED
    if untouched:
        return Verdict.WRITE
    # A new TTL alone is no reason to stop the migration over a target that is the application's now.
    return Verdict.AGREED if target == wanted.written or known.source == wanted.source else Verdict.CONFLICT


def while_source_leads(verdict: Verdict, row: Row | None, wanted: Row, target: int | None, *, copied: bool) -> Verdict:
    """Return `judge`'s verdict, adjusted for a dual-write deploy in which the application still reads the source.

    A target that differs is overwritten whoever wrote it, unless it predates the copy, which is a conflict. The other
    arguments are `judge`'s. `copied` says that a pass has ended, and the target's key is not older than the split.
    """
    if target == wanted.written:
        return verdict if verdict in (Verdict.CURRENT, Verdict.WRITE) else Verdict.AGREED
    was_there_before = target is not None and (row.status == Status.THEIRS if row else not copied)
    return Verdict.CONFLICT if was_there_before else Verdict.WRITE


def once_targets_lead(verdict: Verdict, target: int | None, *, saw_dual_writes: bool) -> Verdict:
    """Return `judge`'s verdict, adjusted for after the hand-over, when code may write a target alone.

    A conflict counts as agreed. A change to the field alone stays a difference, since old code may be left.
    With `saw_dual_writes`, a new field without a target (`target` is None) counts as written to both, then deleted.
    """
    if verdict is Verdict.CONFLICT or (verdict is Verdict.WRITE and target is None and saw_dual_writes):
        return Verdict.AGREED
    return verdict
