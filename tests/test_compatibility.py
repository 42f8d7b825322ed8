"""What was released keeps working. The files in samples/ are never changed, only added to."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from remedis.state.cursors import open_cursor
from remedis.state.folder import State
from remedis.state.plan_file import load_plan
from tests.support.cli import remedis
from tests.support.interface import public_names
from tests.support.samples import load_archived, load_split, node_id
from tests.support.servers import client, snapshot

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def stored(state_dir):
    """Put a sample in the state folder, as if it had been made on this server."""

    def store(name, server, node=""):
        script = (SAMPLES / name).read_text().replace("sample:6379", f"127.0.0.1:{server.port}")
        script = script.replace("RUN_ID", server.client.about["run_id"]).replace("NODE_ID", node)
        (path := state_dir / script.split()[1]).parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as database:
            database.executescript(script)
        return path

    return store


def run(server, *words):
    return remedis(*words, "--url", server.url, "--yes", "--json")


def test_every_public_name_is_still_there_and_every_new_one_is_listed():
    released, now = set(json.loads((SAMPLES / "interface.json").read_text())), set(public_names())
    assert released - now == set(), "these were released, and scripts depend on them"
    assert now - released == set(), "add these to samples/interface.json"


def test_an_archive_restores(server, db):
    load_archived(original := client(server, 1))
    assert run(server, "restore", "--archive", SAMPLES / "archive-1.ndjson").code == 0
    assert snapshot(db) == snapshot(original)
    assert db.xpending("stream", "billing") == original.xpending("stream", "billing")


@pytest.mark.parametrize("version", [1, 2])
def test_a_restore_journal_keeps_a_list_from_being_restored_twice(stored, server, db, version):
    db.rpush("log", "pushed since", *range(10))
    stored(f"restore-{version}.sql", server)
    assert run(server, "restore", "--archive", SAMPLES / "archive-1-trim.ndjson").result["status"] == "ok"
    assert db.llen("log") == 11


@pytest.mark.parametrize("version", [1, 3])
def test_an_undo_record_undoes(stored, server, db, version):
    db.config_set("hz", 20)
    stored(f"harden-{version}.sql", server)
    assert run(server, "harden", "--undo").code == 0
    assert db.config_get("hz") == {"hz": "10"}


def test_a_split_goes_on_from_its_journal(stored, server, db):
    load_split(db)
    db.hset("user:1", mapping={"name": "Ann", "tags": "[1]"})
    db.hset("user:2", "name", "Bob")
    db.hset("users", "1", '{"name":"Anna"}')
    stored("split-1.sql", server)
    counts = run(server, "split", "--key", "users").result["counts"]
    assert counts["updated"] == 1
    assert counts["fields"] == 2
    assert db.hgetall("user:1") == {b"name": b"Anna"}


@pytest.mark.parametrize("version", [1, 2])
def test_a_slowlog_cursor_keeps_entries_from_being_shipped_again(stored, server, db, tmp_path, version):
    db.config_set("slowlog-log-slower-than", 0)
    db.keys()
    db.config_set("slowlog-log-slower-than", 10**7)
    stored(f"slowlog-{version}.sql", server)
    outcome = run(server, "slowlog", "--ndjson", tmp_path / "events.ndjson")
    assert outcome.code == 0
    assert outcome.result["counts"]["entries"] == 2
    assert (tmp_path / "events.ndjson").read_text() == ""


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_report_gives_growth(stored, server, db, version):
    db.rpush("log", *[b"x" * 1000] * 100)
    stored(f"bigkeys-{version}.sql", server)
    (row,) = run(server, "bigkeys", "--min-size", 0).json["tables"]["keys"]
    assert 0 < row["size"] - row["growth"] < 1000


@pytest.mark.parametrize("version", [1, 2])
def test_a_rebalance_closes_the_slots_in_its_journal(stored, cluster, version):
    journal = stored(f"rebalance-{version}.sql", cluster[0], node_id(cluster[0]))
    with closing(sqlite3.connect(journal)) as database:
        slot = json.loads(database.execute("SELECT record FROM unfinished").fetchone()[0])["ranges"][0][0]
    cluster[1].call("CLUSTER", "SETSLOT", slot, "IMPORTING", node_id(cluster[0]))
    assert run(cluster[0], "rebalance").result["counts"]["repaired"] == 1


def test_a_spool_gives_back_the_key_that_its_target_lost(cluster, state_dir):
    spool = (SAMPLES / "rebalance-1.spool").read_bytes()
    header = json.loads(spool.splitlines()[0])
    source = node_id(cluster[0])
    state_dir.mkdir()
    path = state_dir / f"rebalance-{source}-{header['before']['node']}.spool"
    path.write_bytes(spool.replace(header["source"].encode(), source.encode()))
    assert "keys-restored" in run(cluster[0], "rebalance").findings
    assert cluster[0].call("GET", "{b}cart") == b"two pears"
    assert not path.exists()


@pytest.mark.parametrize("version", [1, 2])
def test_the_audit_log_keeps_its_old_lines_and_their_fields(server, db, state_dir, version):
    state_dir.mkdir()
    (log := state_dir / "audit.ndjson").write_text(old := (SAMPLES / f"audit-{version}.ndjson").read_text())
    db.mset({"a": 1, "b": 2, "c": 3, "d": 4})
    run(server, "delete", "--key", "c", "--key", "d")
    run(server, "delete", "--key", "a")
    run(server, "delete", "--match", "b")
    new = [json.loads(line) for line in log.read_text().removeprefix(old).splitlines()]
    assert log.read_text().startswith(old)
    assert all(any(json.loads(line).keys() <= entry.keys() for entry in new) for line in old.splitlines())


def test_a_format_from_the_future_is_refused(stored, server):
    with closing(sqlite3.connect(stored("harden-1.sql", server))) as database:
        database.execute("PRAGMA user_version=99")
    assert "newer remedis" in run(server, "harden", "--undo").result["message"]


def test_a_history_lists_its_run_and_undoes_its_ttls(stored, server, db):
    if not server.client.offers("pexpiretime"):
        pytest.skip("the sample has expiries to the millisecond, which this server cannot tell")
    db.mset({"a": 1, "b": 2})
    db.pexpireat("a", 3526371220240)
    db.expire("b", 600)
    stored("history-1.sql", server)
    (past,) = remedis("history", "--json").result["tables"]["runs"]
    assert past["who"] == "ops@bastion"
    assert run(server, "undo", past["run"]).code == 1  # b has another TTL
    assert db.ttl("a") == -1
    assert db.ttl("b") > 0


def test_a_saved_plan_opens_whole():
    plan, source = load_plan(SAMPLES / "plan-1.txt")
    keys = [key for page in plan.pages(plan.sections[0], 0) for key in page.items]
    assert source.task == "delete"
    assert keys == [b"old:1", b"old:\xff"]


def test_a_cursor_opens(stored, server, state_dir):
    stored("cursors-1.sql", server)
    with open_cursor(State(state_dir), ["sample"]) as cursor:
        assert cursor.position == [0, 0, 42, 10]


def test_an_archived_group_restores(server, db):
    db.xadd("events", {"n": 1}, id="1-1")
    assert run(server, "restore", "--archive", SAMPLES / "archive-1-group.ndjson").code == 0
    assert db.xpending("events", "billing")["pending"] == 1


def test_a_borrowed_setting_is_put_back(stored, server, db):
    db.config_set("active-defrag-cycle-min", 25)
    stored("borrowed-2.sql", server)
    assert run(server, "reclaim").code == 0
    assert server.client.setting("active-defrag-cycle-min") == "1"


def test_a_restart_that_was_cut_off_knows_its_server_as_done(stored, sandbox, server):
    stored("roles-2.sql", server)
    server.variables["redis_restart_command"] = "false"
    outcome = remedis("restart", "-i", sandbox.inventory(True, cache=[server]), "--yes", "--json")
    assert outcome.result["status"] == "ok"
    assert "resumed" in outcome.findings


def test_a_dual_write_split_goes_on_from_its_journal(stored, server, db):
    load_split(db)
    stored("split-3.sql", server)
    (status,) = run(server, "split", "--key", "users", "--phase", "status").result["tables"]["status"]
    assert status["deploy"] == "dual-write"
    assert status["stage"] == "copied"
    assert status["fields"] == 2


def test_the_one_store_opens(stored, server, db):
    db.config_set("hz", 20)
    stored("records-1.sql", server)
    assert run(server, "harden", "--undo").code == 0
    assert db.config_get("hz") == {"hz": "10"}


def test_a_check_reads_the_released_stores_and_leaves_them_as_they_are(stored, server, db, state_dir):
    db.config_set("hz", 20)
    released = stored("harden-1.sql", server)
    before = released.read_bytes()
    assert run(server, "harden", "--undo", "--check").result["status"] == "changed"
    assert not (state_dir / "records.sqlite").exists()
    assert released.read_bytes() == before


def test_a_saved_plan_opens_with_what_its_check_saw():
    plan, source = load_plan(SAMPLES / "plan-2.txt")
    (section,) = plan.sections
    assert source.relative_inventory == "hosts.ini"
    assert section.seen == {"keys_with_ttl": 1}
    assert "no-such-key" in [finding.code for finding in section.findings]


@pytest.mark.parametrize(("rights", "is_undone"), [("-keys", True), ("-get", False)])
def test_a_guards_record_undoes_it_unless_the_rights_have_changed(stored, server, db, rights, is_undone):
    server.call("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all", "-keys", "-flushall", "-flushdb", rights)
    stored("records-1-guard.sql", server)
    assert (run(server, "harden", "--undo").code == 0) is is_undone
