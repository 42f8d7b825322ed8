"""`repair` on a group that follows a server of another service, or whose Sentinels watch one."""

import pytest

from remedis.sandbox.broken import watched_group
from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import HOST, wait_until
from remedis.server.info import as_dict
from tests.support.cli import remedis
from tests.support.repair import Patient
from tests.support.servers import client

pytestmark = pytest.mark.any_server


@pytest.fixture
def other(sandbox):
    server = sandbox.server(name="other")
    server.call("SET", "theirs", 1)
    return server


def replica_of_shop(sandbox, followed, name="shop-b"):
    replica = sandbox.replica(followed, name=name)
    replica.variables["redis_replica_of"] = "shop"
    return replica


def repair(sandbox, tmp_path, *more, **groups):
    flags = ["--limit", "ours", "--archive", tmp_path / "saved.ndjson", "--accept-loss", "--json", "--yes"]
    return remedis("repair", "-i", sandbox.inventory(True, **groups), *flags, *more)


@pytest.mark.parametrize("is_listed", [True, False])
def test_another_service_does_not_pass_for_a_dead_primary(sandbox, tmp_path, other, is_listed):
    primary, replica = start_shop(sandbox), replica_of_shop(sandbox, other)
    primary.stop()
    outcome = repair(sandbox, tmp_path, ours=[primary, replica], theirs=[other] * is_listed)
    assert outcome.code == 1
    assert "may be another service" in outcome.result["message"]
    assert client(replica).info("replication")["role"] == "slave"


@pytest.mark.parametrize("has_primary_died", [True, False])
def test_no_login_is_given_for_another_service(sandbox, tmp_path, other, has_primary_died):
    primary = start_shop(sandbox)
    replica = replica_of_shop(sandbox, primary)
    if has_primary_died:
        primary.stop()
    mistaken = replica if has_primary_died else primary
    mistaken.call("CONFIG", "SET", "masterauth", "only-for-shop")
    mistaken.call("REPLICAOF", HOST, other.port)
    outcome = repair(sandbox, tmp_path, ours=[primary, replica], theirs=[other])
    assert outcome.code == 1
    assert "may be another service" in outcome.result["message"]
    assert client(mistaken).dbsize() == 500


def test_no_replica_is_sent_after_one_that_follows_another_service(sandbox, tmp_path, other):
    primary = start_shop(sandbox)
    faithful, mistaken = replica_of_shop(sandbox, primary), replica_of_shop(sandbox, other, "shop-c")
    primary.stop()
    wait_until(lambda: client(faithful).info("replication")["master_link_status"] == "down", "it has no link", 60)
    outcome = repair(sandbox, tmp_path, "--to", "other", ours=[primary, faithful, mistaken], theirs=[other])
    assert outcome.code == 1
    assert client(faithful).info("replication")["master_port"] == primary.port
    assert client(faithful).dbsize() == 500


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["shop-b", "other"])
def test_inventory_groups_alone_keep_two_services_apart(sandbox, tmp_path, other, chosen):
    primary = start_shop(sandbox)
    faithful, mistaken = (sandbox.replica(primary, name=name) for name in ("shop-b", "shop-c"))
    mistaken.call("CONFIG", "SET", "masterauth", "only-for-shop")
    mistaken.call("REPLICAOF", HOST, other.port)
    primary.stop()
    wait_until(lambda: client(faithful).info("replication")["master_link_status"] == "down", "it has no link", 60)
    outcome = repair(sandbox, tmp_path, "--to", chosen, ours=[primary, faithful, mistaken], theirs=[other])
    assert "may be another service" in outcome.result["message"]
    assert client(other).keys() == [b"theirs"]
    assert client(mistaken).dbsize() == 500


def test_a_promoted_replica_in_other_inventory_groups_is_no_other_service(sandbox, tmp_path):
    primary = start_shop(sandbox)
    replica, promoted = (replica_of_shop(sandbox, primary, name) for name in ("shop-b", "shop-c"))
    primary.stop()
    promoted.call("REPLICAOF", "NO", "ONE")
    replica.call("REPLICAOF", HOST, promoted.port)
    wait_until(lambda: client(replica).info("replication")["master_link_status"] == "up", "it has its link", 60)
    outcome = repair(sandbox, tmp_path, ours=[primary, replica], far_site=[promoted])
    assert outcome.code == 0, outcome.text


def test_a_whole_group_may_mirror_another_service(sandbox, tmp_path, other):
    head = sandbox.replica(other, name="shop")
    outcome = repair(sandbox, tmp_path, ours=[head, replica_of_shop(sandbox, head)], theirs=[other])
    assert outcome.code == 0, outcome.text


def watch_instead(sentinel, server):
    sentinel.call("SENTINEL", "REMOVE", "shop")
    sentinel.call("SENTINEL", "MONITOR", "shop", HOST, server.port, 2)
    if server.password:
        sentinel.call("SENTINEL", "SET", "shop", "auth-pass", server.password)
    wait_until(lambda: as_dict(sentinel.call("SENTINEL", "MASTER", "shop"))["runid"], "it sees that server", 60)


@pytest.mark.parametrize(("mistaken", "is_listed"), [(1, True), (1, False), (2, True)])
def test_a_mistaken_sentinel_does_not_merge_two_services(sandbox, tmp_path, other, mistaken, is_listed):
    servers, sentinels = watched_group(sandbox)
    other.call("MSET", *(word for number in range(500) for word in (f"theirs:{number}", 1)))
    for sentinel in sentinels[:mistaken]:
        watch_instead(sentinel, other)
    outcome = repair(sandbox, tmp_path, ours=[*servers, *sentinels], theirs=[other] * is_listed)
    assert outcome.code == 1
    assert "may be another service" in outcome.result["message"]
    assert client(other).info("replication")["role"] == "master"
    assert client(servers[0]).info("replication")["role"] == "master"


def test_a_mistaken_sentinel_does_not_merge_replicated_services_that_are_listed_together(sandbox, tmp_path, other):
    servers, sentinels = watched_group(sandbox)
    theirs = [other, sandbox.replica(other, name="other-b")]
    watch_instead(sentinels[0], other)
    outcome = repair(sandbox, tmp_path, ours=[*servers, *sentinels, *theirs])
    assert outcome.code == 1
    assert client(other).get("theirs")


def test_a_server_that_a_sentinel_names_rejoins_if_the_inventory_says_so(sandbox, tmp_path, other):
    servers, sentinels = watched_group(sandbox)
    watch_instead(sentinels[0], other)
    other.variables["redis_replica_of"] = "shop"
    outcome = repair(sandbox, tmp_path, ours=[*servers, *sentinels], theirs=[other])
    assert outcome.code == 0, outcome.text
    assert client(other).info("replication")["master_port"] == servers[0].port


def test_a_former_replica_that_sentinel_remembers_may_serve_another_service(sandbox, tmp_path):
    (primary, reused), sentinels = watched_group(sandbox)
    reused.call("CONFIG", "SET", "requirepass", "only-for-theirs")
    reused.password = reused.variables["redis_password"] = "only-for-theirs"
    for kind in ("normal", "pubsub"):
        client(reused).client_kill_filter(_type=kind)
    client(reused).replicaof("NO", "ONE")
    client(reused).set("theirs", 1)

    def is_locked_out(sentinel):
        entry = as_dict(sentinel.call("SENTINEL", "SLAVES", "shop")[0])
        return int(entry["last-ok-ping-reply"]) > 5000

    wait_until(lambda: all(map(is_locked_out, sentinels)), "the Sentinels miss it", 60)
    outcome = repair(sandbox, tmp_path, ours=[primary, *sentinels], theirs=[reused])
    assert outcome.code == 1
    assert client(reused).get("theirs")


@pytest.fixture
def restarted_successor(sandbox):
    """Return an old primary, the replica that took over and has restarted since, and a replica that has lost that."""
    old = start_shop(sandbox)
    promoted, replica = (sandbox.replica(old, name=name) for name in ("shop-b", "shop-c"))
    replica.call("REPLICAOF", HOST, promoted.port)
    wait_until(lambda: client(replica).info("replication")["master_link_status"] == "up", "it has its link", 60)
    promoted.call("REPLICAOF", "NO", "ONE")
    promoted.call("CONFIG", "REWRITE")
    promoted.call("SET", "newer", 1)
    wait_until(lambda: client(replica).get("newer"), "it follows the new primary", 60)
    promoted.call("SAVE")
    replica.call("CONFIG", "SET", "masterauth", "outdated")
    promoted.stop()
    promoted.start()
    return old, promoted, replica


def test_a_replica_is_not_taken_from_a_successor_that_has_restarted(sandbox, tmp_path, restarted_successor):
    _, promoted, replica = restarted_successor
    outcome = repair(sandbox, tmp_path, ours=list(restarted_successor))
    assert outcome.code == 1, outcome.text
    assert "redis_replica_of=shop" in outcome.text
    assert client(replica).info("replication")["master_port"] == promoted.port


def test_a_successor_that_has_restarted_is_found_if_the_inventory_says_so(sandbox, tmp_path, restarted_successor):
    old, promoted, _ = restarted_successor
    promoted.variables["redis_replica_of"] = "shop"
    outcome = repair(sandbox, tmp_path, "--to", "shop-b", ours=list(restarted_successor))
    assert outcome.code == 0, outcome.text
    assert client(old).get("newer")


@pytest.fixture
def two_pairs(sandbox, other):
    """Return two primaries with a replica each. Nothing shows whether they were one service once."""
    shop = start_shop(sandbox)
    return shop, sandbox.replica(shop, name="shop-b"), other, sandbox.replica(other, name="other-b")


def test_primaries_that_are_listed_together_are_named(sandbox, tmp_path, two_pairs):
    outcome = repair(sandbox, tmp_path, ours=list(two_pairs))
    assert outcome.code == 0, outcome.text
    assert outcome.text.count("other-primary") == 1
    assert "keep other, set redis_replica_of=other for shop" in outcome.findings["other-primary"]["message"]
    assert "keep shop, set redis_replica_of=shop for other" in outcome.findings["other-primary"]["message"]


@pytest.mark.parametrize(("kept", "given_up"), [(0, 2), (2, 0)])
def test_the_advice_for_two_halves_keeps_either_one(sandbox, tmp_path, two_pairs, kept, given_up):
    primary, stray = two_pairs[kept], two_pairs[given_up]
    stray.variables["redis_replica_of"] = primary.name
    outcome = repair(sandbox, tmp_path, "--to", primary.name, ours=list(two_pairs))
    assert outcome.code == 0, outcome.text
    assert Patient(sandbox, two_pairs).primaries() == [primary]


def test_groups_that_the_inventory_states_are_separate_services(sandbox, tmp_path, two_pairs):
    _, ours, _, theirs = two_pairs
    ours.variables["redis_replica_of"] = "shop"
    theirs.variables["redis_replica_of"] = "other"
    assert "other-primary" not in repair(sandbox, tmp_path, ours=list(two_pairs)).findings


def test_a_chosen_primary_is_not_left_with_another_beside_it(sandbox, tmp_path, two_pairs):
    outcome = repair(sandbox, tmp_path, "--to", "shop", ours=list(two_pairs))
    assert outcome.code == 1
    assert "nothing ties it to shop" in outcome.text
    assert client(two_pairs[2]).get("theirs")


def test_a_promotion_beside_an_untied_primary_needs_a_choice(sandbox, tmp_path, two_pairs):
    shop, replica, _, _ = two_pairs
    shop.stop()
    refused = repair(sandbox, tmp_path, ours=list(two_pairs))
    assert refused.code == 1
    assert "add --to shop-b" in refused.text
    assert client(replica).info("replication")["role"] == "slave"
    patient = Patient(sandbox, two_pairs)
    chosen = patient.paste(patient.doctor().findings["no-primary"])
    assert chosen.code == 0, chosen.text
    assert "other-primary" in chosen.findings
    assert client(replica).info("replication")["role"] == "master"


@pytest.mark.slow
def test_no_replica_is_sent_to_another_service_by_a_wrong_announced_port(sandbox, tmp_path, other):
    primary = start_shop(sandbox, f"replica-announce-port {other.port}")
    orphan = replica_of_shop(sandbox, primary)
    orphan.call("REPLICAOF", HOST, sandbox.free_port())
    outcome = repair(sandbox, tmp_path, ours=[primary, orphan], theirs=[other])
    assert "Correct its replica-announce-port" in outcome.result["message"]
    assert client(orphan).dbsize() == 500
