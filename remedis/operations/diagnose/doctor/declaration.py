"""All that doctor needs to know about one check."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from remedis.framework.events import Event
from remedis.operations.diagnose.doctor.check import CheckContext

_CODE = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_GAUGE = re.compile(r"[a-z][a-z0-9_]*")


class Urgency(IntEnum):
    """The order of findings of one severity. A cause comes before its effects."""

    CAUSE_OF_OUTAGE = auto()
    OUTAGE = auto()  # clients get errors now
    SLOW = auto()  # clients wait now
    RECENT = auto()  # it has happened, and may be over
    RISK = auto()  # the next failure will hurt
    WASTE = auto()  # memory or traffic goes on nothing
    SETTINGS = auto()


@dataclass(frozen=True)
class Check:
    """One check of each server. `run` yields its findings, and raises Failure if it cannot tell."""

    name: str
    run: Callable[[CheckContext], Iterable[Event]]
    codes: Mapping[str, Urgency]  # of its findings
    # For each of its codes, the codes that are only symptoms of it: on the same server, and anywhere in its group.
    explains: Mapping[str, Sequence[str]] = field(default_factory=dict)
    explains_in_group: Mapping[str, Sequence[str]] = field(default_factory=dict)
    gauges: Mapping[str, str] = field(default_factory=dict)  # the help of each that it puts in `metrics`
    names_hosts: bool = False  # whether a finding's subject can be another server, which then has the problem

    def __post_init__(self) -> None:
        """Raise ValueError or TypeError if a code, a gauge's name or an urgency is not valid."""
        if wrong := [code for code in self.codes if not _CODE.fullmatch(code)]:
            raise ValueError(f"a code is lower-case words with hyphens, and {wrong[0]!r} is not")
        if wrong := [name for name in self.gauges if not _GAUGE.fullmatch(name)]:
            raise ValueError(f"a gauge's name is lower-case words with underscores, and {wrong[0]!r} is not")
        if unknown := sorted({*self.explains, *self.explains_in_group} - set(self.codes)):
            raise ValueError(f"{unknown[0]} explains other codes, and is not among this check's own")
        if not all(isinstance(urgency, Urgency) for urgency in self.codes.values()):
            raise TypeError("each code needs an Urgency")
