"""A replica on another machine is never led to its own loopback."""

import multiprocessing
import subprocess
from concurrent.futures import ProcessPoolExecutor

import pytest
import redis

from remedis.sandbox.servers import find_server, wait_until
from tests.generators.networks import Namespaces, enter_own_network, why_no_namespaces
from tests.support.cli import remedis


def start_server(network, place, port, folder, *flags):
    """Start a server on a machine of the network, and return a client once it answers."""
    flags += ("--protected-mode", "no", "--save", "", "--repl-diskless-sync-delay", "0")
    files = ("--dir", folder, "--dbfilename", f"{place.address}-{port}.rdb")
    process = subprocess.Popen(
        [*place.launcher, find_server(), "--port", str(port), *files, *flags], stdout=subprocess.PIPE
    )
    network.callback(process.communicate)
    network.callback(process.kill)
    while b"Ready to accept" not in (line := process.stdout.readline()):
        assert line, "the server has ended"
    return redis.Redis(place.address, port, protocol=2)


def add_a_replica_beside_another_service(folder):
    """Return the exit code of `add-node` and the new replica's keys. The process enters a network of its own."""
    enter_own_network()
    with Namespaces(None) as network:
        here, there = network.new_place(), network.new_place()
        primary = start_server(network, here, 6379, folder)
        primary.set("ours", 1)
        neighbour = start_server(network, here, 6380, folder, "--replicaof", "127.0.0.1", "6379")
        start_server(network, there, 6379, folder).set("theirs", 1)
        new = start_server(network, there, 6380, folder)
        wait_until(lambda: neighbour.info()["master_link_status"] == "up", "it is in sync")
        (inventory := folder / "hosts.ini").write_text(
            f"primary ansible_host={here.address}\n"
            f"neighbour ansible_host={here.address} redis_port=6380\n"
            f"new ansible_host={there.address} redis_port=6380 redis_replica_of=primary\n"
        )
        outcome = remedis("add-node", "-i", inventory, "--limit", "new", "--yes", "--max-runtime", "60s")
        return outcome.code, new.keys()


@pytest.mark.needs_server
def test_a_new_replica_is_not_given_the_loopback_address_that_an_old_one_uses(tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        code, keys = process.submit(add_a_replica_beside_another_service, tmp_path).result()
    assert keys == [b"ours"]
    assert code == 0
