"""`repair` changes nothing more, and fails, once a member has gone down in the middle of it."""

import pytest

from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import wait_until
from tests.support.cli import finish, start

pytestmark = [pytest.mark.slow, pytest.mark.any_server]


def put_off_full_syncs(primary):
    primary.call("CONFIG", "SET", "repl-diskless-sync", "yes")
    primary.call("CONFIG", "SET", "repl-diskless-sync-delay", 600)


def start_repair(sandbox, servers, *flags):
    inventory = sandbox.inventory(True, practice=servers)
    return start("repair", "-i", inventory, "--json", "--yes", "--archive", sandbox.folder / "saved", *flags)


def await_following(replica, primary):
    wait_until(lambda: replica.client.info("replication").get("master_port") == str(primary.port), "it follows", 120)


def test_a_primary_that_restarts_during_the_repair_fails_it(sandbox):
    primary = start_shop(sandbox)
    stray = sandbox.replica(primary, name="shop-b")
    stray.client.pipeline([("REPLICAOF", "NO", "ONE"), ("SET", "own", 1)])
    put_off_full_syncs(primary)
    process = start_repair(sandbox, [primary, stray], "--to", "shop")
    await_following(stray, primary)
    primary.restart()
    outcome = finish(process)
    assert outcome.code == 1
    assert "shop has restarted during the repair" in outcome.text


def test_consent_to_one_loss_does_not_cover_the_loss_of_the_successor(sandbox):
    primary = start_shop(sandbox, "repl-ping-replica-period 3600")  # a ping could put one replica ahead
    successor = sandbox.replica(primary, name="shop-b")
    other = sandbox.replica(primary, "replica-read-only no", name="shop-c")  # which therefore gets a full sync
    put_off_full_syncs(successor)
    primary.stop()
    process = start_repair(sandbox, [primary, successor, other], "--accept-loss", "--recover-for", "10s")
    await_following(other, successor)
    successor.stop()
    assert "shop-b has stopped answering during the repair" in finish(process).text
    assert other.client.info("replication")["role"] == "slave"
