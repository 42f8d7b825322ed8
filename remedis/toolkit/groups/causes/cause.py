"""The record of one cause."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from remedis.core.results import Severity
from remedis.framework.context import PlanContext
from remedis.toolkit.groups.picture import Group


@dataclass(frozen=True)
class Cause:
    """One reason why a group is broken, or would break."""

    code: str
    host: str  # the server or Sentinel that has the problem
    evidence: str  # what each side believes. Where no command cures it, this ends with what to do
    explains: Sequence[str] = ()  # the codes of its symptoms, anywhere in the group: findings, and later causes
    # The task that cures it, and that task's flags. The flags that select the group are added.
    task: str | None = "repair"
    flags: Mapping[str, object] = field(default_factory=dict)
    severity: Severity = "critical"
    details: Any = None  # whatever its cure needs to know
    may_pass: float = 0.0  # the seconds for which `repair` first waits, since the group may heal itself


def unused_archive(server: str) -> str:
    """Return a file name, such as `SERVER.ndjson`, that the current folder does not have yet. No file is made.

    A remedy suggests it as the archive of the server's keys.
    """
    names = (f"{server.replace(':', '-')}{f'-{n}' * (n > 1)}.ndjson" for n in count(1))
    return next(name for name in names if not Path(name).exists())


# Reads the causes off a picture. It needs the context only for what a picture lacks, such as a log.
Finder = Callable[[Group, PlanContext], Iterable[Cause]]
