"""Clusters that are broken, or hold a trap. A cause returns the servers for the inventory."""

from collections.abc import Sequence
from functools import partial

from remedis.keyspace.cluster import read_nodes
from remedis.sandbox.incidents import load_incident_b
from remedis.sandbox.servers import LocalServer, Sandbox, wait_until

Servers = Sequence[LocalServer]
LIBRARY = "#!lua name=wallet\nredis.register_function('pay', function(keys) return redis.call('INCR', keys[1]) end)"


def moved_nodes(sandbox: Sandbox) -> Servers:
    """Start a cluster, and restart every node on a new port, so that no node can reach another."""
    nodes = start_wallet(sandbox)
    move(sandbox, nodes)
    return nodes


def majority_lost(sandbox: Sandbox) -> Servers:
    """Start a cluster, and stop two of its three primaries."""
    nodes = start_wallet(sandbox)
    lose(nodes[:2], nodes[2:])
    return nodes


def functions_differ(sandbox: Sandbox) -> Servers:
    """Start a cluster in which one shard has a function that the others lack.

    FUNCTION LOAD reaches one shard only. It needs Redis 7.
    """
    nodes = sandbox.cluster(name="wallet")
    nodes[0].call("FUNCTION", "LOAD", LIBRARY)
    return nodes


BROKEN_CLUSTERS = (moved_nodes, majority_lost, functions_differ)


def start_wallet(sandbox: Sandbox, *lines: str) -> list[LocalServer]:
    """Start a cluster with keys and these config lines. Return its three primaries, and then a replica of each."""
    nodes = sandbox.cluster(*lines, replicas=1, name="wallet")
    load_incident_b(nodes[:3], 900, skew=1)
    wait_until(lambda: all(node.call("WAIT", 1, 100) for node in nodes[:3]), "the replicas have the keys", 60)
    return nodes


def move(sandbox: Sandbox, nodes: Servers) -> None:
    """Restart these cluster nodes at new ports with their data, and wait until each marks the others as failing.

    Those that run are saved first.
    """
    for node in (each for each in nodes if each.process and each.process.poll() is None):
        wait_until(partial(node.call, "SAVE"), "the fork for the replica's sync has ended")
    for node in nodes:
        node.stop()
    for node in nodes:
        old = node.port
        node.port = sandbox.free_port()
        node.config_file.write_text(node.config_file.read_text().replace(f"port {old}\n", f"port {node.port}\n"))
        node.restart()
    await_missed(nodes, nodes)


def lose(lost: Servers, others: Servers) -> None:
    """Kill the `lost` cluster nodes, and wait until each of the `others` marks them as failing."""
    for node in lost:
        node.stop()
    await_missed(lost, others)


def await_missed(lost: Servers, others: Servers) -> None:
    """Wait until each of the `others` marks the `lost` cluster nodes as failing.

    Only the number of failing nodes is compared. A node that is in both lists need not miss itself.
    """

    def misses_them(other: LocalServer) -> bool:
        """Return whether this node marks at least as many nodes as failing as were lost, apart from itself."""
        return sum(node.failing for node in read_nodes(other.client)) >= len({*lost} - {other})

    wait_until(lambda: all(map(misses_them, others)), "the nodes miss each other", 60)
