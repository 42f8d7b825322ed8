"""Valkey runs SETSLOT on the replicas first, so a killed move can leave a slot open on a replica alone."""

import os
import signal

import pytest

from remedis.sandbox.servers import Sandbox, wait_until
from tests.operations.topology.test_rebalance import own
from tests.support.cli import remedis
from tests.support.fleets import program_of

pytestmark = [pytest.mark.any_server, pytest.mark.needs_server, pytest.mark.slow]


@pytest.fixture
def marked():
    """Yield the inventory flags of a cluster, and a replica on which alone slot 0 is migrating."""
    with Sandbox(str(program_of("valkey-9.1"))) as sandbox:
        servers = sandbox.cluster(replicas=1)
        primary, target, replica = servers[0], servers[1], servers[3]
        wait_until(lambda: primary.client.info("replication").get("slave0", "").count("online"), "it has its replica")
        os.kill(replica.process.pid, signal.SIGSTOP)
        opening = "CLUSTER", "SETSLOT", 0, "MIGRATING", own(target).id, "TIMEOUT", 1
        primary.client.pipeline([opening], allow=("NOREPLICAS",))
        os.kill(replica.process.pid, signal.SIGCONT)
        wait_until(lambda: own(replica).migrating, "the replica has opened the slot")
        assert not own(primary).migrating
        yield ["-i", sandbox.inventory(wallet=servers), "--yes"], replica


def test_it_is_reported_keeps_the_replica_from_promotion_and_is_closed(marked):
    flags, replica = marked
    assert "open on its replica alone" in remedis("doctor", *flags).text
    assert "slot 0 is on its way" in remedis("failover", *flags, "--to", replica.name).text
    assert remedis("rebalance", *flags, "--repair").code == 0
    assert not own(replica).migrating


def test_repair_closes_it(marked):
    flags, replica = marked
    outcome = remedis("repair", *flags)
    assert outcome.code == 0, outcome.text
    assert not own(replica).migrating
