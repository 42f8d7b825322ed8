"""What an operation yields to the runner."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from remedis.core.results import Change, Diff, Finding, Table, Value
from remedis.core.text import parse_name
from remedis.keyspace.records import Records
from remedis.state.history import UndoBy

Work = TypeVar("Work")


@dataclass(frozen=True, slots=True)
class Changes:
    """The same change to a page of keys, without an object for each."""

    keys: Sequence[bytes]
    before: Value
    after: Value


class Tally(dict[str, int]):
    """Numbers to add to the result's counts."""


@dataclass(frozen=True, slots=True)
class Summary:
    """The result's message, where counts cannot tell it."""

    text: str


@dataclass(frozen=True, slots=True)
class Reply:
    """What a server has answered, as plain values."""

    value: object


Effect = Change | Changes | Tally | Diff


@dataclass(frozen=True, slots=True)
class Progress:
    """The event that a batch is done. The runner paces, pauses and stops here.

    `so_far` is what the current step has done. The last one is recorded however the step ends,
    so an interrupted run still reports its work.
    """

    label: str
    done: int = 0
    total: int | None = None
    unit: str = "keys"
    so_far: Sequence[Effect] = ()
    safe: bool = True  # False in the middle of something that must not be left half done


@dataclass(frozen=True, slots=True)
class Pause:
    """The event that has the runner wait for a while. A signal still stops the run."""

    seconds: float
    reason: str


@dataclass(frozen=True, slots=True)
class Bookkeeping:
    """A write to the state folder that a plan asks for. The runner makes it, unless the run is a check."""

    write: Callable[[Records], object]


@dataclass(frozen=True, slots=True)
class Step(Generic[Work]):
    """Work for `apply`, and the effects that --check shows in its place."""

    work: Work
    effects: Sequence[Effect] = ()
    idempotent: bool = True  # if not, a fault in the middle of it is followed by a new plan, and not by a retry
    undo_by: UndoBy | None = None  # for `remedis undo`; without it, the step cannot be taken back
    # What an approved plan must list for this step to run. By default, the subjects of its effects.
    items: Sequence[bytes] | None = None
    # A name for the step. Once it is done, the runner skips any step of that name in the job's later plans.
    once: Hashable = None

    def plan_items(self) -> Sequence[bytes]:
        """Return what a saved plan must list for this step to run: its items, or else the subjects of its effects."""
        return subjects(self.effects) if self.items is None else self.items


def subjects(effects: Iterable[Effect]) -> list[bytes]:
    """Return the names of the keys, settings and files that these effects change, as bytes."""
    found: list[bytes] = []
    for effect in effects:
        if isinstance(effect, Changes):
            found += effect.keys
        elif isinstance(effect, Change):
            found.append(parse_name(effect.subject))
        elif isinstance(effect, Diff):
            found.append(parse_name(effect.path))
    return found


@dataclass(frozen=True)
class CsvFile:
    """Rows to write as CSV."""

    path: Path
    header: Sequence[str]
    rows: Iterable[Sequence[Value]]


@dataclass(frozen=True)
class HtmlFile:
    """A page to render from a template."""

    path: Path
    template: str
    values: Mapping[str, object]


@dataclass(frozen=True)
class MetricsFile:
    """Gauges for Prometheus: name, help, labels and value."""

    path: Path
    samples: Sequence[tuple[str, str, Mapping[str, str], float]]


@dataclass(frozen=True)
class TextFile:
    """A file whose text is ready."""

    path: Path
    text: str


@dataclass(frozen=True)
class Notice:
    """A message for chats, mail or webhooks."""

    urls: Sequence[str]
    title: str
    lines: Sequence[str]
    critical: bool


# Things that leave the program. Operations describe them, and the output layer sends them.
Delivery = CsvFile | HtmlFile | MetricsFile | TextFile | Notice
Deliver = Callable[[Delivery], None]
Event = Effect | Finding | Table | Summary | Reply | Progress | Pause | Bookkeeping
