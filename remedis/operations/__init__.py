"""The tasks. Each is one module that holds one `Operation`, named after it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from remedis.operations.base import Operation

# The summaries are here so that `remedis --help` can answer without importing a task.
CATALOG = {
    "hosts": "List the selected hosts, with their engine, version and role.",
    "harden": "Turn on lazy freeing and a finer slowlog, and make the settings survive a restart.",
    "trim": "Shrink lists, sorted sets, hashes, sets and streams in small batches.",
    "delete": "Remove keys without stalling the server.",
    "expire": "Give a TTL to keys that have none.",
    "restore": "Put back what trim or delete saved with --archive.",
    "bigkeys": "Find big keys and families of keys, on running servers or in a dump file.",
    "split": "Split a big hash into many keys while the application writes to it.",
    "rebalance": "Even out a cluster by keys, bytes or traffic.",
    "slowlog": "Digest the fleet's slow commands, and ship them as events.",
    "doctor": "Say what is wrong with the fleet, and which command cures it.",
}


def load(name: str) -> "type[Operation[Any]]":
    operation: type[Operation[Any]] = getattr(import_module(f"{__name__}.{name}"), name.title())
    return operation
