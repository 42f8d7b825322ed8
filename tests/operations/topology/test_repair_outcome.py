"""`repair` foresees what it cannot cure, and reports the group as it has left it."""

import pytest

from remedis.sandbox.broken import watched_group
from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import HOST, wait_until
from remedis.server.info import as_dict
from tests.support.cli import remedis
from tests.support.repair import Patient
from tests.support.servers import client


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.any_server
def test_a_promoted_replica_that_will_refuse_writes_is_foreseen(sandbox):
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, "min-replicas-to-write 1", name="shop-b")
    primary.stop()
    patient = Patient(sandbox, [primary, replica])
    check = patient.repair("--accept-loss", "--check")
    assert check.code == 1
    assert "min-replicas-to-write 1" in check.findings["not-repaired"]["message"]
    outcome = patient.repair("--accept-loss")
    assert outcome.code == 1
    assert "gave up" not in outcome.text
    assert "no-primary is repaired" in outcome.findings["no-primary"]["message"]
    assert patient.primaries() == [replica]


@pytest.mark.any_server
def test_a_sentinel_that_is_listed_as_a_server_is_told_what_it_lacks(sandbox):
    servers, sentinels = watched_group(sandbox)
    del sentinels[0].variables["redis_sentinel_master"]
    outcome = Patient(sandbox, [*servers, *sentinels]).repair()
    assert "Set redis_sentinel_master" in outcome.text


@pytest.mark.any_server
@pytest.mark.parametrize("is_promoted", [False, True])
def test_only_a_primary_that_has_been_a_replica_is_warned_of_its_old_role(sandbox, is_promoted):
    first = start_shop(sandbox)
    primary = sandbox.replica(first, name="promoted") if is_promoted else first
    orphan = sandbox.replica(primary, name="orphan")
    orphan.call("REPLICAOF", HOST, sandbox.free_port())
    if is_promoted:
        first.stop()
        primary.call("REPLICAOF", "NO", "ONE")
    primary.config_file.unlink()
    outcome = Patient(sandbox, [primary, orphan]).repair("--archive", "orphan.ndjson")
    assert outcome.code == 0, outcome.text
    assert ("role-not-persisted" in outcome.findings) == is_promoted


@pytest.mark.slow
@pytest.mark.any_server
def test_it_does_not_wait_for_sentinels_that_are_down(sandbox):
    servers, sentinels = watched_group(sandbox)
    for server in (*sentinels[1:], servers[0]):
        server.stop()

    def is_missed():
        return b"s_down" in as_dict(sentinels[0].call("SENTINEL", "MASTER", "shop"))["flags"]

    wait_until(is_missed, "the last Sentinel misses the primary", 60)
    patient = Patient(sandbox, [*servers, *sentinels])
    outcome = patient.repair("--accept-loss")
    assert "too few Sentinels" in outcome.result["message"]
    assert "gave up" not in outcome.text
    assert patient.application().dbsize() == 500


@pytest.mark.slow
@pytest.mark.any_server
def test_a_hand_over_that_the_sentinels_have_missed_is_finished(sandbox):
    (old, new), sentinels = watched_group(sandbox)
    for sentinel in sentinels:  # so that they do not notice by themselves
        sentinel.call("SENTINEL", "SET", "shop", "down-after-milliseconds", 600_000)
    application = client(old).client()
    connection = application.client_id()
    old.call("FAILOVER", "TO", HOST, new.port)
    wait_until(lambda: old.client.info("replication").get("master_link_status") == "up", "the roles are swapped", 60)
    outcome = Patient(sandbox, [old, new, *sentinels]).repair()
    assert outcome.code == 0, outcome.text
    assert f"replicaof {HOST} {new.port}" in old.config_file.read_text()
    assert "replicaof" not in new.config_file.read_text()
    assert not client(old).client_list(client_id=[str(connection)])


def test_a_full_primary_whose_keys_have_no_ttl_to_be_evicted_by_is_not_called_sound(sandbox):
    primary = sandbox.server("maxmemory-policy volatile-lru")
    primary.call("SET", "lasting", bytes(4 * 2**20))
    primary.call("CONFIG", "SET", "maxmemory", "3mb")
    outcome = remedis("repair", "--url", primary.url, "--yes")
    assert outcome.code == 1
    assert "over its maxmemory" in outcome.text


@pytest.mark.slow
@pytest.mark.any_server
def test_sentinels_that_share_one_id_have_not_passed(sandbox):
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, name="shop-b")
    sentinels = sandbox.sentinels(primary, "shop")
    for sentinel in sentinels:
        sentinel.stop()
    for sentinel in sentinels:
        lines = sentinel.config_file.read_text().splitlines()
        kept = [line for line in lines if not line.startswith(("sentinel myid", "sentinel known-sentinel"))]
        sentinel.config_file.write_text("\n".join([*kept, f"sentinel myid {'ab' * 20}", ""]))
        sentinel.start()
    outcome = Patient(sandbox, [primary, replica, *sentinels]).repair()
    assert outcome.code == 1
    assert "none is in touch with enough of the others" in outcome.text


@pytest.mark.any_server
def test_it_does_not_wait_for_a_sentinel_that_does_not_watch_the_service(sandbox):
    servers, sentinels = watched_group(sandbox)
    sentinels[0].call("SENTINEL", "REMOVE", "shop")
    servers[1].call("REPLICAOF", HOST, sandbox.free_port())
    patient = Patient(sandbox, [*servers, *sentinels])
    check = patient.repair("--archive", "orphan.ndjson", "--check")
    assert "it does not watch shop" in check.findings["not-repaired"]["message"]
    outcome = patient.repair("--archive", "orphan.ndjson")
    assert outcome.code == 1
    assert "gave up" not in outcome.text
    assert "it does not watch shop" in outcome.result["message"]
    assert client(servers[1]).info("replication")["master_port"] == servers[0].port
