"""What to do about a big key. A command that could remove data is a check, and chooses no loss for the operator."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple
from zlib import crc32

from remedis.core.options import flag
from remedis.core.text import command_line
from remedis.toolkit.advice.queues import shape_of

_EVERYTHING = 1_000_000_000  # elements to keep, where the length is not known
_TRIMS = {"list": "keep_last", "stream": "keep_last", "zset": "keep_highest"}


class Advice(NamedTuple):
    """A command, if one fits, and what the operator must know to use it."""

    remedy: str
    note: str = ""

    def after(self, message: str) -> str:
        """Return a message with this advice's note after it."""
        return f"{message}. {self.note}" if self.note else message


def advise(
    key: bytes,
    kind: str,
    elements: int | None,
    db: int,
    selector: Mapping[str, str],
    exists: Callable[[bytes], bool] | None = None,
) -> Advice:
    """Return the advice for a big key: a trim, split or delete with --check, or only a note where no task fits.

    `kind` is its type, and `elements` its length if known. `selector` has the flags that choose the host.
    `exists(name)` says whether another key exists, which helps to recognise a job queue. A queue is left whole.
    Lists, streams and sorted sets get `trim`, hashes and sets `split`, and strings `delete`.
    """
    where: dict[str, object] = {"db": db or None, "check": True, **selector}
    if retired := re.fullmatch(rb"\{([^{}]+)\}:remedis-retired", key):
        return Advice(command_line("split", key=retired[1], phase="cleanup", **where))
    if (shape := shape_of(key, kind, exists)) and shape.holds_jobs:
        return Advice("", f"It holds jobs of {shape.library}, so leave it whole: {shape.cure}")
    slug = re.sub(rb"[^A-Za-z0-9]+", b"-", key[:60]).strip(b"-").decode() or f"key-{crc32(key):08x}"
    archive = f"{slug}.ndjson"
    if goal := _TRIMS.get(kind):
        remedy = command_line("trim", key=key, **{goal: elements or _EVERYTHING}, archive=archive, **where)
        return Advice(remedy, f"The number after {flag(goal)} is yours to choose; this one keeps all")
    if kind in ("hash", "set") and elements != 1:
        return Advice(command_line("split", key=key, **where))
    if kind == "string":
        return Advice(command_line("delete", key=key, archive=archive, **where), "Delete it only if nothing needs it")
    return Advice("", "No task can shrink it; store it in smaller parts")
