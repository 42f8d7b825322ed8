"""What harden remembers of each server between runs. It holds no secret value."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from uuid import uuid4

from remedis.core.text import is_secret
from remedis.framework.context import PlanContext
from remedis.keyspace.records import Records
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config import buffer_limits
from remedis.toolkit.config.goals import Goal


@dataclass
class Undo:
    """The last run that changed something. It is written before the change, so a kill loses nothing."""

    live: dict[str, list[str | None]] = field(default_factory=dict)  # name: before, after; None if secret
    saved: dict[str, str | None] = field(default_factory=dict)  # name: the value written to a file
    files: dict[str, list[str]] = field(default_factory=dict)  # path: its backup, the SHA-256 of the new text
    guarded: dict[str, list[str]] = field(default_factory=dict)  # a guard's name: the rights that it left its user
    rewritten: bool = False  # by CONFIG REWRITE, unseen
    complete: bool = False  # if not, the next run is its second half
    runs: list[str] = field(default_factory=list)  # their ids in the history
    id: str = field(default_factory=lambda: uuid4().hex)

    def note_saved(self, goals: Iterable[Goal]) -> None:
        """Note in `saved` the goals' values, which are being written to a config file. A secret is noted as None."""
        for goal in goals:
            value = buffer_limits.after_both(goal.name, self.saved.get(goal.name), goal.value)
            self.saved[goal.name] = None if is_secret(goal.name) else value


@dataclass
class HardenRecord:
    """Which settings of one server may not survive a restart, and how to undo the last change."""

    run_id: str = ""  # of the process that the two lists are about
    unsaved: list[str] = field(default_factory=list)  # set live, and not known to be in a file
    unproven: list[str] = field(default_factory=list)  # saved, but something unseen may override them
    overridden: list[str] = field(default_factory=list)  # saved, and yet a restart lost them
    undo: Undo | None = None
    at_restart: dict[str, str] = field(default_factory=dict)  # values that are in the file alone; secrets are hidden


def load(context: PlanContext) -> HardenRecord:
    """Return what `harden` has recorded about this server: its unsaved settings and last undo. At first it is empty."""
    stored = context.records.get(context.server, "harden") or {}
    undo = stored.pop("undo", None)
    return HardenRecord(**stored, undo=Undo(**undo) if undo else None)


def save(records: Records, server: ReadOnlyServer, record: HardenRecord) -> None:
    """Store what `harden` has done on a server, and its undo record under that record's id."""
    if record.undo and record.undo.runs:
        records.put(server, f"harden-undo:{record.undo.id}", asdict(record.undo))
    records.put(server, "harden", asdict(record))


def undos_of_run(context: PlanContext, run_id: str) -> list[Undo]:
    """Return a run's undo records, the newest first. A playbook may have hardened the server in several steps."""
    found = [Undo(**record.value) for record in context.records.starting_with(context.server, "harden-undo:")]
    return [undo for undo in found if run_id in undo.runs]
