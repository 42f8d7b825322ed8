"""Plain and Sentinel groups that are broken. A cause returns the servers for the inventory."""

from collections.abc import Callable, Sequence

from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import LocalServer, Sandbox, wait_until

Servers = Sequence[LocalServer]


def no_primary(sandbox: Sandbox) -> Servers:
    primary, *replicas = servers = _group(sandbox)
    primary.stop()
    wait_until(lambda: all(_link(replica) == "down" for replica in replicas), "the replicas miss their primary")
    return servers


BROKEN_GROUPS: list[Callable[[Sandbox], Servers]] = []


def _group(sandbox: Sandbox, *lines: str) -> list[LocalServer]:
    primary = start_shop(sandbox, *lines)
    return [primary, *(sandbox.replica(primary, *lines, name=f"shop-{letter}") for letter in "bc")]


def _link(replica: LocalServer) -> str:
    return replica.client.info("replication")["master_link_status"]
