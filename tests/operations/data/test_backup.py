import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis
from tests.support.exact import restore
from tests.support.proxy import Proxy
from tests.support.servers import await_replicas, cluster_client

pytestmark = pytest.mark.any_server
DISKLESS = "repl-diskless-sync yes"


@pytest.fixture
def server(sandbox):
    return sandbox.server(DISKLESS)


@pytest.fixture
def into(tmp_path):
    return tmp_path / "backups"


def backup(server, into, *flags):
    return remedis("backup", "--url", server.url, "--into", into, "--json", *flags)


def forks(server):
    return int(server.client.info("stats")["total_forks"])


def test_a_primary_forks_only_if_allowed_and_never_beside_a_healthy_replica(sandbox, server, db, into):
    db.set("a", 1)
    assert "--allow-fork" in backup(server, into).result["message"]
    assert forks(server) == 0
    replica = sandbox.replica(server, DISKLESS)
    await_replicas(server)
    before = forks(server)
    assert backup(server, into, "--allow-fork").result["counts"]["saved_keys"] == 1
    assert forks(server) == before
    assert forks(replica) == 1


def test_a_cluster_has_a_dump_for_each_shard_and_goes_into_one_server(sandbox, server, db, into):
    nodes = sandbox.cluster(DISKLESS)
    application = cluster_client(nodes)
    for number in range(50):
        application.set(f"key:{number}", number)
    assert "not-one-instant" in backup(nodes[0], into, "--allow-fork").findings
    (manifest,) = into.glob("*/manifest.json")
    assert len(json.loads(manifest.read_text())["shards"]) == 3
    assert restore(server, "--backup", into).code == 0
    assert db.dbsize() == 50


def test_a_copy_that_was_stranded_on_another_shard_is_not_restored(sandbox, server, db, into):
    owner, holder, _ = sandbox.cluster(DISKLESS)
    slot = owner.call("CLUSTER", "KEYSLOT", "{b}")
    owner.call("SET", "{b}balance", "current")
    holder.call("CLUSTER", "SETSLOT", slot, "IMPORTING", owner.call("CLUSTER", "MYID"))
    for key in ("{b}balance", "{b}deleted"):
        holder.client.pipeline([("ASKING",), ("SET", key, "old")])
    holder.call("CLUSTER", "SETSLOT", slot, "STABLE")
    assert backup(owner, into, "--allow-fork").code == 0
    outcome = restore(server, "--backup", into, "--replace", "--yes")
    assert db.get("{b}balance") == b"current"
    assert not db.exists("{b}deleted")
    assert "left out 2 keys" in outcome.findings["keys-stranded"]["message"]
    assert outcome.code == 0


def test_keep_removes_only_this_keyspaces_backups_and_only_after_a_good_one(sandbox, server, db, into):
    other = sandbox.server(DISKLESS)
    backup(other, into, "--allow-fork")
    for number in range(3):
        db.set("version", number)
        assert backup(server, into, "--allow-fork", "--keep", 2).code == 0
    kept = sorted(into.iterdir())
    assert len(kept) == 3
    with Proxy(server) as proxy:
        proxy.rewrite(b"version", b"versiom")
        assert "checksum" in backup(proxy, into, "--allow-fork", "--keep", 1).result["message"]
    assert sorted(into.iterdir()) == kept

    db.flushall()
    assert "empty-backup" in backup(server, into, "--allow-fork", "--keep", 1).findings
    assert set(kept) < set(into.iterdir())


@pytest.mark.parametrize("full", [dict.fromkeys(range(100), 1), {"big": random.Random(1).randbytes(50_000)}], ids=len)
def test_keep_spares_the_last_backup_that_is_far_fuller(server, db, into, full):
    db.mset(full)
    backup(server, into, "--allow-fork")
    backup(server, into, "--allow-fork")
    last_full = max(into.iterdir())
    db.flushall()
    db.set("begun anew", 1)
    for _ in range(2):
        outcome = backup(server, into, "--allow-fork", "--keep", 1)
    assert sorted(into.iterdir())[:-1] == [last_full]
    assert f"rm -r {last_full}" in outcome.findings["fuller-backup"]["message"]
    db.mset(full)
    backup(server, into, "--allow-fork", "--keep", 1)
    assert len(list(into.iterdir())) == 1


def test_each_keyspace_gets_its_own_newest_backup_back(sandbox, into):
    servers = [sandbox.server(DISKLESS) for _ in range(2)]
    fleet = ["-i", sandbox.inventory(cache=servers), "--json"]
    for version in ("old", "new"):
        for server in servers:
            server.call("SET", "who", f"{version} {server.name}")
        assert remedis("backup", *fleet, "--into", into, "--allow-fork").code == 0
    for server in servers:
        server.restart()
    assert remedis("restore", *fleet, "--backup", into).code == 0
    assert [server.call("GET", "who").decode() for server in servers] == [f"new {server.name}" for server in servers]
    assert "several keyspaces" in restore(sandbox.server(), "--backup", into).result["message"]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("shard-1.rdb", b"REDIS0009\xff" + bytes(8), "not the dump that was saved"),
        ("manifest.json", b"{}", "damaged"),
        ("manifest.json", b'{"format": "remedis-backup", "version": 99}', "newer remedis"),
    ],
)
def test_a_damaged_backup_is_refused(server, db, into, file, content, words):
    db.set("a", 1)
    backup(server, into, "--allow-fork")
    next(into.glob(f"*/{file}")).write_bytes(content)
    outcome = restore(server, "--backup", into)
    assert outcome.code == 2
    assert words in outcome.text


def test_a_check_makes_nothing_and_a_killed_runs_folder_is_cleared(server, into):
    assert backup(server, into, "--allow-fork", "--check").code == 0
    assert not into.exists()
    (into / ".unfinished-killed").mkdir(parents=True)
    backup(server, into, "--allow-fork")
    assert [path.name for path in into.glob(".*")] == []


def test_a_copy_that_was_seeded_by_replication_has_backups_of_its_own(sandbox, server, db, into):
    clone = sandbox.replica(server, DISKLESS)
    await_replicas(server)
    clone.call("REPLICAOF", "NO", "ONE")
    wait_until(lambda: int(clone.client.info("server")["uptime_in_seconds"]) >= 2, "both are older than the backups")
    for each in (server, clone):
        each.call("SET", "who", each.name)
        assert backup(each, into, "--allow-fork").code == 0
    before = set(into.iterdir())
    clone.stop()
    db.flushall()
    assert restore(server, "--backup", into).code == 0
    assert db.get("who").decode() == server.name
    assert backup(server, into, "--allow-fork", "--keep", 1).code == 0
    assert len(before & set(into.iterdir())) == 1


@pytest.mark.parametrize("rejoins", [False, True], ids=["stays apart", "rejoins"])
def test_a_detached_replicas_backup_does_not_hide_its_former_primarys(sandbox, server, db, into, rejoins):
    staging = sandbox.replica(server, DISKLESS)
    await_replicas(server)
    db.set("who", "production")
    assert backup(server, into).code == 0
    staging.call("REPLICAOF", "NO", "ONE")
    staging.call("SET", "who", "staging")
    earlier = set(into.iterdir())
    assert backup(staging, into, "--allow-fork", "--keep", 1).code == 0
    (of_staging,) = set(into.iterdir()) - earlier
    if rejoins:
        staging.call("REPLICAOF", "127.0.0.1", server.port)
        wait_until(lambda: staging.client.info("replication")["master_link_status"] == "up", "it is a replica again")
        await_replicas(server)
    db.delete("who")
    assert restore(server, "--backup", into).code == 0
    assert db.get("who") == b"production"
    assert "several keyspaces" in restore(sandbox.server(), "--backup", into).result["message"]
    assert backup(server, into, "--allow-fork", "--keep", 1).result["counts"]["removed_backups"] == 1
    assert of_staging.exists()


def test_a_replica_that_is_behind_makes_no_dump(sandbox, server, db, into):
    stalled = sandbox.replica(server, DISKLESS)
    await_replicas(server)
    stalled.call("CLIENT", "PAUSE", 600_000, "WRITE")
    db.set("a", 1)
    refused = backup(server, into)
    assert refused.code == 1
    assert "no replica that catches up" in refused.result["message"]
    sandbox.replica(server, DISKLESS)
    wait_until(lambda: "state=online" in server.client.info("replication").get("slave1", ""), "the second is online")
    assert backup(server, into).result["counts"]["saved_keys"] == 1
    assert forks(stalled) == 0
    stalled.call("CLIENT", "UNPAUSE")


def test_a_replica_that_lacks_keys_makes_no_dump(sandbox, server, db, into):
    damaged = sandbox.replica(server, DISKLESS, "replica-read-only no")
    keys = [f"key:{number}" for number in range(100)]
    db.mset(dict.fromkeys(keys, 1))
    await_replicas(server)
    damaged.call("DEL", *keys[1:])
    refused = backup(server, into)
    assert refused.code == 1
    assert f"{damaged.port} lacks keys" in refused.result["message"]
    allowed = backup(server, into, "--allow-fork")
    assert allowed.result["counts"]["saved_keys"] == 100
    assert "replica-lacks-keys" in allowed.findings


def test_a_replica_whose_keys_come_and_go_makes_the_dump(sandbox, server, db, into):
    replica = sandbox.replica(server, DISKLESS)
    await_replicas(server)
    done = threading.Event()

    def churn():
        for number in count():
            db.mset({f"{number}:{each}": 1 for each in range(20)})
            db.delete(*(f"{number - 1}:{each}" for each in range(20)))
            db.set(f"short:{number}", 1, px=5)
            if done.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(churn)
        try:
            outcome = backup(server, into)
        finally:
            done.set()
        writer.result()
    assert outcome.code == 0
    assert forks(replica) == 1


def two_backups(server, into):
    """Return the folders of two backups, the older first. The key `version` is 0 in one and 1 in the other."""
    for number in range(2):
        server.call("SET", "version", number)
        backup(server, into, "--allow-fork")
    server.call("DEL", "version")
    return sorted(into.iterdir())


def test_an_older_backup_does_not_stand_in_for_one_without_its_manifest(server, db, into):
    _, newest = two_backups(server, into)
    (newest / "manifest.json").unlink()
    outcome = restore(server, "--backup", into)
    assert outcome.code == 2
    assert newest.name in outcome.text
    assert db.dbsize() == 0


def test_anothers_newer_backup_does_not_hide_a_damaged_one(sandbox, server, db, into):
    _, newest = two_backups(server, into)
    backup(sandbox.server(DISKLESS), into, "--allow-fork")
    (newest / "manifest.json").unlink()
    assert newest.name in restore(server, "--backup", into).text
    assert db.dbsize() == 0


@pytest.mark.parametrize("is_new", [False, True], ids=["same server", "new server"])
def test_a_damaged_older_backup_does_not_block_the_newest(sandbox, server, into, is_new):
    older, _ = two_backups(server, into)
    (older / "manifest.json").write_text("{")
    target = sandbox.server() if is_new else server
    assert restore(target, "--backup", into).code == 0
    assert target.call("GET", "version") == b"1"


def test_keep_names_a_folder_that_stays_for_anothers_file(server, into):
    older, _ = two_backups(server, into)
    server.call("SET", "version", 2)
    (older / "notes.txt").write_text("mine")
    outcome = backup(server, into, "--allow-fork", "--keep", 2)
    assert outcome.findings["folder-stays"]["subject"] == str(older)
    assert [path.name for path in older.iterdir()] == ["notes.txt"]
