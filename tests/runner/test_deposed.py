"""A run that names a server, and no Sentinel, does not leave its work on a primary that Sentinel has replaced."""

import json
import signal

import pytest

from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import wait_until
from tests.support.cleanup import hold_midway, run
from tests.support.cli import finish, start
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


def watched_pair(sandbox, replicas=1):
    """Return a primary, its replicas and their Sentinel, which is ready to fail over."""
    primary = sandbox.server()
    others = [sandbox.replica(primary) for _ in range(replicas)]
    sentinel = sandbox.sentinel(primary, "cache", replicas=replicas)
    sentinel.call("SENTINEL", "SET", "cache", "down-after-milliseconds", 60_000)
    wait_until(lambda: "cmdstat_publish" in client(primary).info("commandstats"), "Sentinel has greeted")
    return primary, others, sentinel


def fail_over(sentinel, replicas):
    """Have Sentinel promote one of the replicas, and return that one."""
    wait_until(lambda: sentinel.call("SENTINEL", "FAILOVER", "cache"), "Sentinel agrees")
    wait_until(lambda: any(each.call("ROLE")[0] == b"master" for each in replicas), "a replica is promoted")
    return next(each for each in replicas if each.call("ROLE")[0] == b"master")


@pytest.mark.parametrize(
    ("replicas", "flags"), [(1, ()), (2, ()), (1, ("--follow", "--until-quiet", "200ms"))], ids=["one", "two", "follow"]
)
def test_a_copy_ends_on_the_new_primary_of_its_target(sandbox, server, tmp_path, replicas, flags):
    load_small_keys(server, 3000)
    primary, others, sentinel = watched_pair(sandbox, replicas)
    words = ("copy", "--url", server.url, "--to", primary.url, "--match", "*", *flags)
    process = hold_midway(primary, tmp_path / "pause", *words)
    promoted = fail_over(sentinel, others)
    (tmp_path / "pause").unlink()
    assert finish(process).code == 0
    assert promoted.call("DBSIZE") == 3000


@pytest.mark.parametrize("is_source", [True, False], ids=["source", "target"])
def test_a_comparison_reads_the_new_primary(sandbox, server, is_source):
    primary, others, sentinel = watched_pair(sandbox)
    fail_over(sentinel, others).call("SET", "new", 1)
    source, target = (primary, server) if is_source else (server, primary)
    assert run("compare", source, "--to", target.url).code == 3


def test_a_backup_is_of_the_new_primary(sandbox, tmp_path):
    primary, others, sentinel = watched_pair(sandbox)
    fail_over(sentinel, others).call("SET", "new", 1)
    outcome = run("backup", primary, "--into", tmp_path / "backups", "--allow-fork")
    assert outcome.result["counts"]["saved_keys"] == 1


def test_following_ends_on_the_new_primary_of_its_source(sandbox, server, db):
    primary, others, sentinel = watched_pair(sandbox)
    primary.call("SET", "old", 1)
    words = ("--to", server.url, "--match", "*", "--follow", "--until-quiet", "3s", "--yes", "--json")
    process = start("copy", "--url", primary.url, *words)
    wait_until(lambda: db.exists("old"), "it follows")
    fail_over(sentinel, others).call("SET", "new", 1)
    assert finish(process).code == 0
    assert db.exists("new")


def loop_across_a_failover(sandbox, tmp_path, step):
    """Run a step for 300 keys, and fail over after the first ten. Return the outcome and the new primary."""
    primary, others, sentinel = watched_pair(sandbox)
    keys = [f"k{number}" for number in range(300)]
    client(primary).mset(dict.fromkeys(keys, 1))
    await_replicas(primary)
    playbook = tmp_path / "loop.yml"
    playbook.write_text(json.dumps([{"hosts": "all", "tasks": [{**step, "loop": keys}]}]))
    process = start("play", playbook, "--url", primary.url, "--yes", "--json")
    wait_until(lambda: not others[0].call("EXISTS", "k9"), "ten items are done")
    process.send_signal(signal.SIGSTOP)
    try:
        promoted = fail_over(sentinel, others)
    finally:
        process.send_signal(signal.SIGCONT)
    return finish(process), promoted


def test_a_loop_goes_on_with_the_new_primary(sandbox, tmp_path):
    outcome, promoted = loop_across_a_failover(sandbox, tmp_path, {"delete": {"key": "{{ item }}"}})
    assert outcome.code == 0, outcome.text
    assert promoted.call("DBSIZE") == 0


def test_a_command_that_only_the_old_primary_has_run_fails(sandbox, tmp_path):
    outcome, promoted = loop_across_a_failover(sandbox, tmp_path, {"redis": {"command": ["DEL", "{{ item }}"]}})
    assert outcome.code == 1 or promoted.call("DBSIZE") == 0
