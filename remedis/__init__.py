"""Repair Redis and Valkey fleets while they serve traffic. The Python API is in docs/scripting.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from invoke.collection import Collection

    from remedis.api import play as play
    from remedis.api import run as run
    from remedis.core.errors import Failure as Failure
    from remedis.core.errors import UsageError as UsageError
    from remedis.core.results import Change as Change
    from remedis.core.results import Finding as Finding
    from remedis.core.results import Report as Report
    from remedis.core.results import Result as Result
    from remedis.core.results import Table as Table
    from remedis.framework.context import ApplyContext as ApplyContext
    from remedis.framework.context import PlanContext as PlanContext
    from remedis.framework.context import Scope as Scope
    from remedis.framework.events import Changes as Changes
    from remedis.framework.events import Progress as Progress
    from remedis.framework.events import Step as Step
    from remedis.framework.events import Tally as Tally
    from remedis.framework.operation import Impact as Impact
    from remedis.framework.operation import Operation as Operation
    from remedis.framework.operation import PlanAgain as PlanAgain
    from remedis.operations.cleanup.delete import Delete as Delete
    from remedis.operations.cleanup.expire import Expire as Expire
    from remedis.operations.cleanup.prune import Prune as Prune
    from remedis.operations.cleanup.reclaim import Reclaim as Reclaim
    from remedis.operations.cleanup.trim import Trim as Trim
    from remedis.operations.data.backup import Backup as Backup
    from remedis.operations.data.compare import Compare as Compare
    from remedis.operations.data.copy import Copy as Copy
    from remedis.operations.data.restore import Restore as Restore
    from remedis.operations.data.split import Split as Split
    from remedis.operations.diagnose.bigkeys import Bigkeys as Bigkeys
    from remedis.operations.diagnose.clients import Clients as Clients
    from remedis.operations.diagnose.doctor import Doctor as Doctor
    from remedis.operations.diagnose.doctor.check import CheckContext as CheckContext
    from remedis.operations.diagnose.doctor.check import NotApplicable as NotApplicable
    from remedis.operations.diagnose.doctor.declaration import Check as Check
    from remedis.operations.diagnose.doctor.declaration import Urgency as Urgency
    from remedis.operations.diagnose.hosts import Hosts as Hosts
    from remedis.operations.diagnose.slowlog import Slowlog as Slowlog
    from remedis.operations.diagnose.timeline import Timeline as Timeline
    from remedis.operations.diagnose.top import Top as Top
    from remedis.operations.runs.apply import Apply as Apply
    from remedis.operations.runs.history import History as History
    from remedis.operations.runs.redis import Redis as Redis
    from remedis.operations.runs.undo import Undo as Undo
    from remedis.operations.settings.harden import Harden as Harden
    from remedis.operations.settings.rotate import Rotate as Rotate
    from remedis.operations.settings.users import Users as Users
    from remedis.operations.topology.add_node import AddNode as AddNode
    from remedis.operations.topology.failover import Failover as Failover
    from remedis.operations.topology.rebalance import Rebalance as Rebalance
    from remedis.operations.topology.remove_node import RemoveNode as RemoveNode
    from remedis.operations.topology.repair import Repair as Repair
    from remedis.operations.topology.restart import Restart as Restart
    from remedis.toolkit.keys.operation import KeyOperation as KeyOperation

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "api": ("run", "play"),
    "core.errors": ("Failure", "UsageError"),
    "core.results": ("Change", "Finding", "Report", "Result", "Table"),
    "framework.context": ("ApplyContext", "PlanContext", "Scope"),
    "framework.events": ("Changes", "Progress", "Step", "Tally"),
    "framework.operation": ("Impact", "Operation", "PlanAgain"),
    "operations.diagnose.doctor.check": ("CheckContext", "NotApplicable"),
    "operations.diagnose.doctor.declaration": ("Check", "Urgency"),
    "toolkit.keys.operation": ("KeyOperation",),
}


def collection() -> "Collection":
    """Return every task as an Invoke collection, to add to a team's own."""
    from remedis.cli.invocation import collection

    return collection()


def __getattr__(name: str) -> Any:
    """Return a public name or a task's class, imported on first use so that the program starts at once."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"remedis.{module}"), name)
    registry = import_module("remedis.framework.registry")
    for task in registry.BUILT_IN:
        if registry.class_name(task) == name:
            return registry.load(task)
    raise AttributeError(f"module 'remedis' has no attribute {name!r}")
