"""How a task's results are shown to a person. The JSON document is the same in every case."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from remedis.core.results import Severity, Table
from remedis.framework.events import Progress


class Layout(Enum):
    """How the screen arranges the hosts' results."""

    EACH_HOST = auto()  # its result, as soon as it has one
    FOLDED = auto()  # at the end, each result once, with all the hosts that have it
    OVERVIEW = auto()  # only its failure; the task ends with one view of them all
    REPORT = auto()  # as FOLDED, without the hosts that another's result covers, and without a recap


@dataclass(frozen=True)
class Problem:
    """One kind of finding, on all the hosts that have it."""

    code: str
    severity: Severity
    hosts: Sequence[str]
    evidence: Sequence[str]
    remedy: str
    explains: Sequence[str] = ()  # the codes of its symptoms, which are not shown apart
    found_on: Sequence[str] = ()  # the hosts whose results have its findings


@dataclass(frozen=True)
class Digest:
    """What is wrong with a fleet, the most urgent first."""

    problems: Sequence[Problem]
    summary: str


@dataclass
class Branch:
    """A row of a tree."""

    cells: Sequence[str]
    children: list["Branch"] = field(default_factory=list)


@dataclass(frozen=True)
class Tree:
    """Rows that belong under each other."""

    header: Sequence[str]
    roots: Sequence[Branch]
    numbers: Collection[str] = ()  # the columns to align on the right
    dispensable: Sequence[str] = ()  # the columns to leave out, in this order, while a row is too wide


@dataclass(frozen=True)
class Sentence:
    """A line of a sheet, which a terminal may break between words."""

    text: str
    tone: Severity | Literal["", "heading", "note", "command"] = ""


@dataclass(frozen=True)
class Sheet:
    """Sentences and tables, in the order in which a person is to read them."""

    parts: Sequence[Sentence | Table]


@dataclass(frozen=True, slots=True)
class Redraw(Progress):
    """The progress of a task that shows a live screen. The sheet takes the place of the last one."""

    sheet: Sheet = field(default_factory=lambda: Sheet(()))


View = Digest | Tree | Sheet
