"""A run that names a server, and no Sentinel, does not leave its work on a primary that Sentinel has replaced."""

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cleanup import run
from tests.support.servers import await_replicas, client

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("reconnecting", [False, True])
def test_the_work_is_done_on_the_new_primary(sandbox, server, db, reconnecting):
    replica = sandbox.replica(server)
    sentinel = sandbox.sentinel(server, "cache")
    sentinel.call("SENTINEL", "SET", "cache", "down-after-milliseconds", 60_000)
    db.mset({"old:1": 1, "old:2": 1})
    await_replicas(server)
    wait_until(lambda: "cmdstat_publish" in db.info("commandstats"), "Sentinel has greeted")
    wait_until(lambda: sentinel.call("SENTINEL", "FAILOVER", "cache"), "Sentinel agrees")
    wait_until(lambda: not db.info("replication")["connected_slaves"], "the replica is promoted")
    if reconnecting:
        db.client_kill_filter(_type="pubsub")
    outcome = run("delete", server, "--match", "old:*")
    assert outcome.code == 0
    assert "sentinel-not-asked" not in outcome.findings
    assert client(replica).dbsize() == 0


def test_a_watched_primary_needs_no_replica(sandbox, server, db):
    sandbox.sentinel(server, "cache", replicas=0)
    db.set("old:1", 1)
    assert run("delete", server, "--match", "old:*").code == 0
    assert db.dbsize() == 0


def test_a_sentinel_that_cannot_be_asked_gets_a_warning(sandbox, server, db):
    sentinel = sandbox.sentinel(server, "cache", replicas=0)
    sentinel.call("ACL", "SETUSER", "default", "-sentinel")
    wait_until(lambda: db.pubsub_numsub("__sentinel__:hello")[0][1], "Sentinel listens")
    outcome = run("delete", server, "--match", "old:*")
    assert outcome.code == 0
    assert "sentinel-not-asked" in outcome.findings
