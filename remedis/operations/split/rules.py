"""The three-way rule: what to do about one field, given the source, the target and the journal."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple


class Status(IntEnum):
    OURS = 0  # we wrote `written` to the target
    IN_DOUBT = 1  # we set out to; the target holds that or `previous`
    THEIRS = 2  # the application has written the target, so we never will


class Row(NamedTuple):
    """Fingerprints. None stands for absence."""

    source: int | None
    expires_at: int | None
    written: int | None
    previous: int | None = None
    status: Status = Status.OURS


class Verdict(Enum):
    CURRENT = auto()  # the target is as we left it, and the source has not changed
    THEIRS = auto()  # only the target has changed
    AGREED = auto()  # both have changed, to the same
    WRITE = auto()  # only the source has changed
    CONFLICT = auto()


_UNKNOWN = 0


def resolve(row: Row | None, target: int | None) -> Row | None:
    """Settle a write that was cut off, by what the target holds."""
    if row is None or row.status != Status.IN_DOUBT:
        return row
    if target == row.written:
        return None if target is None else Row(row.source, row.expires_at, target)
    if target is None and row.previous is None:
        return None
    # The write did not happen, or the application has written since. Either way the source counts as changed.
    return Row(_UNKNOWN, _UNKNOWN, row.previous)


def judge(row: Row | None, wanted: Row, target: int | None) -> Verdict:
    """`wanted` is the row that a write would leave, and `row` has been resolved."""
    known = row or Row(None, None, None)
    untouched = target == known.written and known.status == Status.OURS
    if (known.source, known.expires_at) == (wanted.source, wanted.expires_at):
        return Verdict.CURRENT if untouched else Verdict.THEIRS
    if untouched:
        return Verdict.WRITE
    # A new TTL alone is no reason to stop the migration over a target that is the application's now.
    return Verdict.AGREED if target == wanted.written or known.source == wanted.source else Verdict.CONFLICT
