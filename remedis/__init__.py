"""Repair Redis and Valkey fleets while they serve traffic. The Python API is in docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from remedis.api import play as play
    from remedis.api import run as run
    from remedis.errors import UsageError as UsageError
    from remedis.operations.bigkeys import Bigkeys as Bigkeys
    from remedis.operations.delete import Delete as Delete
    from remedis.operations.doctor import Doctor as Doctor
    from remedis.operations.expire import Expire as Expire
    from remedis.operations.harden import Harden as Harden
    from remedis.operations.hosts import Hosts as Hosts
    from remedis.operations.rebalance import Rebalance as Rebalance
    from remedis.operations.restore import Restore as Restore
    from remedis.operations.slowlog import Slowlog as Slowlog
    from remedis.operations.split import Split as Split
    from remedis.operations.trim import Trim as Trim
    from remedis.results import Change as Change
    from remedis.results import Finding as Finding
    from remedis.results import Report as Report
    from remedis.results import Result as Result

__version__ = "0.1.0"

_HOMES = {"run": "api", "play": "api", "UsageError": "errors"} | dict.fromkeys(
    ["Change", "Finding", "Report", "Result"], "results"
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that the program starts at once."""
    if name in _HOMES:
        return getattr(import_module(f"remedis.{_HOMES[name]}"), name)
    operations = import_module("remedis.operations")
    if name.istitle() and name.lower() in operations.CATALOG:
        return operations.load(name.lower())
    raise AttributeError(f"module 'remedis' has no attribute {name!r}")
