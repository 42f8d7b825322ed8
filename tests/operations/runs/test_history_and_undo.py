"""`history` has every run, and `undo` takes back one of them."""

import json

from tests.support.cleanup import hold_midway, left, load_list, numbers, run
from tests.support.cli import remedis
from tests.support.servers import client, cluster_client, snapshot
from tests.support.webhook import webhook


def history(*flags):
    return remedis("history", "--json", *flags).result["tables"]["runs"]


def test_it_lists_failed_refused_and_killed_runs_and_no_check(server, db, tmp_path):
    load_list(server, 20_000)
    db.set("a", 1)
    done = run("delete", server, "--key", "a", "--archive", tmp_path / "saved").json["run"]
    assert run("delete", server, "--key", "a", "--check").json["run"] is None
    run("trim", server, "--key", "log", "--keep-highest", 1)
    run("prune", server, "--policy", tmp_path / "missing.yml")
    process = hold_midway(server, tmp_path / "pause", "trim", "--url", server.url, "--key", "log", "--keep-last", 1)
    assert history()[-1]["outcome"] == "running"
    process.kill()
    process.communicate()
    runs = history("--since", "1h")
    assert [each["outcome"] for each in runs] == ["changed", "failed", "refused", "killed"]
    assert runs[0]["run"] == done
    assert runs[0]["archive"] == f"{tmp_path}/saved"
    assert "deleted 1 key" in runs[0]["changed"]
    assert runs[0]["command"].startswith("remedis delete --key a")
    assert runs[3]["hosts"]
    assert history("--failed") == runs[1:]
    assert history(done[-6:]) == runs[:1]
    assert server.password not in json.dumps(runs)
    assert remedis("history", "nonsense").code == 2


def test_a_blank_id_does_not_name_the_only_run(server, db):
    db.set("a", 1)
    run("expire", server, "--key", "a", "--ttl", "1h")
    assert "there is no run" in run("undo", server, " ").text
    assert db.ttl("a") > 0


def test_play_notifies_of_a_failure_and_not_of_success(server, db, tmp_path):
    db.set("a", 1)
    with webhook() as (url, posts):
        for step, code in (({"hosts": {}}, 0), ({"trim": {"key": "a", "keep_last": 1}}, 1), ({"trim": {}}, 2)):
            (tmp_path / "book.yml").write_text(json.dumps([{"hosts": "all", "tasks": [step]}]))
            assert run("play", server, tmp_path / "book.yml", "--notify", url).code == code
            assert len(posts) == code
    assert "does not fit" in str(posts[0])
    assert url not in json.dumps(history())


def test_the_audit_log_has_the_run_and_the_database_in_little_room(server, state_dir):
    server.connect(3).pipeline([("RPUSH", b"list:%d" % number, 1, 2) for number in range(2000)])
    run_id = run("trim", server, "--match", "*", "--db", 3, "--keep-last", 1).json["run"]
    log = (state_dir / "audit.ndjson").read_text()
    assert {(entry["run"], entry["db"]) for entry in map(json.loads, log.splitlines())} == {(run_id, 3)}
    assert log.count("list:") == 2000
    assert len(log) / 2000 < 50


def test_undo_takes_back_its_part_of_a_shared_archive(server, db, tmp_path, monkeypatch):
    monkeypatch.setenv("REDISCLI_AUTH", server.password)
    db.mset({"a:1": 1, "a:2": 2, "b:1": 3})
    first, _ = (run("delete", server, "--match", m, "--archive", tmp_path / "f").json["run"] for m in ("a:*", "b:*"))
    db.set("a:2", "new")
    outcome = remedis("undo", first, "--yes", "--json")
    assert outcome.code == 1
    assert outcome.findings["changed-since"]["subject"] == "a:2"
    assert db.mget("a:1", "a:2", "b:1") == [b"1", b"new", None]
    assert remedis("undo", first, "--yes", "--json").result["changes"] == []


def test_two_trims_of_a_list_are_undone_in_order(server, db, tmp_path):
    load_list(server, 1000)
    flags = ["--key", "log", "--archive", tmp_path / "f", "--keep-last"]
    first, second = (run("trim", server, *flags, keep).json["run"] for keep in (500, 100))
    assert second in run("undo", server, first).findings["changed-since"]["message"]
    run("undo", server, second)
    assert db.lrange("log", 0, -1) == numbers(500, 1000)
    for _ in range(2):
        run("undo", server, first)
        run("undo", server, second)
        run("restore", server, "--archive", tmp_path / "f")
        assert db.lrange("log", 0, -1) == numbers(0, 1000)


def test_a_key_that_was_deleted_since_stays_deleted(server, db, tmp_path):
    load_list(server, 100)
    run_id = run("trim", server, "--key", "log", "--archive", tmp_path / "f", "--keep-last", 1).json["run"]
    db.delete("log")
    assert "changed-since" in run("undo", server, run_id).findings
    assert left(db) == []


def test_undo_takes_away_only_the_ttls_that_the_run_gave(cluster):
    db = cluster_client(cluster)
    for key in "abcd":
        db.set(key, 1, ex=500 if key == "d" else None)
    run_id = run("expire", cluster[0], "--match", "*", "--ttl", "1h", "--jitter", "10m").json["run"]
    db.expire("c", 9000)
    assert run("undo", cluster[1], run_id).result["counts"] == {"keys": 2, "spared_keys": 1}
    assert [db.ttl(key) > 0 for key in "abcd"] == [False, False, True, True]


def test_undo_puts_back_the_settings_of_a_run_that_is_not_the_last(server, db):
    first = run("harden", server, "--set", "hz=20", "--set", "timeout=50").json["run"]
    run("harden", server, "--set", "tcp-keepalive=77", "--set", "timeout=60")
    assert run("undo", server, first).code == 1
    live = db.config_get("*")
    assert [live[name] for name in ("hz", "timeout", "tcp-keepalive")] == ["10", "60", "77"]


def test_it_says_when_a_run_cannot_be_undone(sandbox, server, db, tmp_path):
    db.mset({"a": 1, "b": 2})
    outcome = run("undo", server, run("delete", server, "--key", "a").json["run"])
    assert outcome.code == 1
    assert "without --archive" in outcome.result["message"]
    archived = run("delete", server, "--key", "b", "--archive", tmp_path / "f").json["run"]
    assert run("undo", other := sandbox.server(), archived).code == 1
    assert left(client(other)) == []
    (tmp_path / "f").unlink()
    assert "is gone" in run("undo", server, archived).result["message"]


def test_a_killed_run_is_undone(server, db, tmp_path):
    load_list(server, 20_000)
    before = snapshot(db)
    words = ["delete", "--url", server.url, "--key", "log", "--archive", tmp_path / "f"]
    process = hold_midway(server, tmp_path / "pause", *words)
    process.kill()
    process.communicate()
    assert snapshot(db) != before
    assert run("undo", server, history()[-1]["run"]).code == 0
    assert snapshot(db) == before
