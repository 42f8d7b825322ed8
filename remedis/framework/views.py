"""How a task's results are shown to a person. The JSON document is the same in every case."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from remedis.core.results import Severity


class Layout(Enum):
    """What is shown of each host."""

    EACH_HOST = auto()  # its result, as soon as it has one
    FOLDED = auto()  # at the end, each result once, with all the hosts that have it
    OVERVIEW = auto()  # only its failure; the task ends with one view of them all


@dataclass(frozen=True)
class Problem:
    """One kind of finding, on all the hosts that have it."""

    code: str
    severity: Severity
    hosts: Sequence[str]
    evidence: Sequence[str]
    remedy: str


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


View = Digest | Tree
