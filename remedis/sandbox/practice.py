"""The fleet that `remedis sandbox` starts."""

from pathlib import Path

from remedis.sandbox.incidents import load_incident_a, load_incident_b, load_small_keys
from remedis.sandbox.servers import Sandbox

SUGGESTIONS = (
    "remedis doctor",
    "remedis bigkeys",
    "remedis harden --check",
    "remedis trim --limit shop --match 'rank:*' --keep-highest 10000",
    "remedis rebalance --limit wallet",
)


def start_practice_fleet(sandbox: Sandbox) -> Path:
    """Returns its inventory."""
    shop = sandbox.server(name="shop")
    load_incident_a(shop, scale=0.2)
    cache = sandbox.server(name="cache-a")
    load_small_keys(cache, 20_000)
    replica = sandbox.replica(cache, name="cache-b")
    wallet = sandbox.cluster(name="wallet")
    load_incident_b(wallet, 35_000)
    return sandbox.inventory(file_access=True, standalone=[shop], cache=[cache, replica], wallet=wallet)
