"""The fleet that `remedis sandbox` starts."""

from pathlib import Path

from remedis.sandbox.incidents import PROFILES, load_incident_a, load_incident_b, load_small_keys
from remedis.sandbox.servers import Sandbox

SUGGESTIONS = (
    "remedis doctor",
    "remedis top",
    "remedis timeline",
    "remedis bigkeys",
    "remedis harden --check",
    "remedis trim --limit shop --match 'rank:*' --keep-highest 10000",
    "remedis rebalance --limit wallet",
)


def start_practice_fleet(sandbox: Sandbox, scale: float = 0.2) -> Path:
    """Start a server, a pair and a cluster with the incidents' data, and return the path of their inventory.

    `scale` is the share of the incidents' real numbers of keys and elements to load.
    """
    shop = sandbox.server(name="shop")
    load_incident_a(shop, scale)
    shop.call("HGETALL", PROFILES)  # a stall, for doctor and slowlog to find
    cache = sandbox.server(name="cache-a")
    load_small_keys(cache, int(100_000 * scale))
    replica = sandbox.replica(cache, name="cache-b")
    wallet = sandbox.cluster(name="wallet")
    load_incident_b(wallet, int(175_000 * scale))
    wallet[0].client.each(("PERSIST",), wallet[0].call("SCAN", 0)[1][:3])
    return sandbox.inventory(file_access=True, standalone=[shop], cache=[cache, replica], wallet=wallet)
