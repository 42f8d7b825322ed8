"""A split whose targets fail over."""

import pytest

from tests.faults.stages import Cluster
from tests.faults.victim import Victim
from tests.support.cli import remedis
from tests.support.servers import cluster_client


@pytest.mark.slow
def test_a_write_that_no_replica_confirmed_is_made_again_after_a_failover(sandbox, state_dir):
    stage = Cluster(sandbox)
    holder = stage.primaries[1]  # of the target `u:1`, and not of the source
    copy = ["split", "-i", stage.inventory, "--key", "source", "--into", "u:*", "--layout", "string", "--yes"]
    copy += ["--state-dir", state_dir]
    cluster_client(stage.primaries).hset("source", "1", "first value")
    stage.await_replicas()
    assert remedis(*copy).code == 0
    cluster_client(stage.primaries).hset("source", "1", "second value")
    victim = Victim([*copy, "--recover-for", "2s"], {0}, only=b"second value")
    assert victim.halts()
    stage.cut_link(holder)
    victim.resume()
    assert not victim.halts()
    victim.outcome()
    assert holder.call("GET", "u:1") == b"second value"
    holder.stop()
    stage.fail_over(holder)
    stage.await_healthy()
    assert remedis(*copy).code == 0
    assert stage.primaries[1].call("GET", "u:1") == b"second value"
