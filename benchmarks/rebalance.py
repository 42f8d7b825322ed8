"""Draining a node, and planning for a big cluster."""

import random
from functools import partial

from benchmarks.harness import Figure, clocked, faster, matrix_server, medians, program, remedis, timed
from remedis.keyspace.cluster import SLOTS
from remedis.sandbox.incidents import load_incident_b
from remedis.sandbox.pinger import pinging
from remedis.sandbox.servers import HOST, Sandbox
from remedis.toolkit.groups.slots.planner import plan

_KEYS = 450_000  # a third of them on the node that is drained


def _drain(server, method):
    with Sandbox(server) as sandbox:
        nodes = sandbox.cluster("cluster-allow-replica-migration no", "cluster-node-timeout 15000")
        load_incident_b(nodes, _KEYS, skew=1)
        address, identity = f"{HOST}:{nodes[0].port}", nodes[0].call("CLUSTER", "MYID").decode()
        with pinging(nodes[0], nodes[1]) as pause:
            if method:
                flags = ["--drain", address, "--method", method, "--duty", 100, "--yes"]
                cost = remedis(sandbox, "rebalance", "--url", nodes[1].url, *flags)
            else:
                cost = timed(
                    program("redis-cli", server), "--cluster", "rebalance", address, "--cluster-weight", f"{identity}=0"
                )
        assert nodes[1].call("DBSIZE") + nodes[2].call("DBSIZE") == _KEYS
        cost.pause = pause.worst
        return cost


def bench_drain():
    server = matrix_server("redis-8.8")
    peer, classic, atomic = medians(*(partial(_drain, server, way) for way in (None, "classic", "atomic")))
    for method, ours, least in (("classic", classic, 4), ("atomic", atomic, 25)):
        work = f"rebalance, {method}: drain 5,461 slots with 150,000 keys, on Redis 8.8"
        yield faster(work, ours, "redis-cli", peer, least)
        measured = f"{ours.pause * 1000:.0f} ms; under redis-cli {peer.pause * 1000:.0f} ms"
        yield Figure("the same: a pinging client's worst pause", measured)


def bench_planner():
    chance = random.Random(1)
    owners = [f"n{slot * 1000 // SLOTS}" for slot in range(SLOTS)]
    loads = [chance.randint(50, 150) * (2 if slot < SLOTS // 3 else 1) for slot in range(SLOTS)]
    seconds = clocked(lambda: plan(owners, loads, dict.fromkeys(owners, 1), 0.05))
    yield Figure("rebalance: plan for 1,000 nodes", f"{seconds:.2f} s", "within 2 s", seconds <= 2)
