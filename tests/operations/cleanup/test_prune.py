"""Retention policies."""

import pytest

from tests.support.cleanup import left, run
from tests.support.cli import ROOT, remedis
from tests.support.servers import calls, client, snapshot

POLICY = """
- expire: {match: "celery-task-meta-*", ttl: 1d, jitter: 1h}
- name: leaderboards
  trim: {match: "rank:daily:*", keep_highest: 2, archive: saved.ndjson}
- delete: {match: "session:*", exclude: "session:admin:*", db: 1, idle: 14d, max_keys: 100, archive: saved.ndjson}
- expire: {match: "session:*", db: 1, ttl: 1h}
- delete: {match: ["celery-*", "tmp:*"], archive: saved.ndjson}
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def loaded(server, db):
    db.mset({"celery-task-meta-1": "x", "tmp:1": "x", "session:1": "x", "celery": "x"})
    db.zadd("rank:daily:1", {"a": 1, "b": 2, "c": 3})
    sessions = client(server, 1)
    sessions.mset(dict.fromkeys(["session:old", "session:admin:1", "session:new"], "x"))
    before = [snapshot(db), snapshot(sessions)]
    for key in ("session:old", "session:admin:1"):
        sessions.restore(key, 0, sessions.dump(key), replace=True, idletime=2 * 10**6)
    return before


@pytest.mark.parametrize("text", [POLICY, "\ufeff---" + POLICY.replace("\n", "\r\n\r\n")], ids=["clean", "BOM, CRLF"])
def test_the_first_rule_that_selects_a_key_takes_it_and_undo_takes_all_back(server, db, loaded, tmp_path, text):
    (tmp_path / "policy.yml").write_bytes(text.encode())
    outcome = run("prune", server, "--policy", "policy.yml")
    assert [row["keys"] for row in outcome.result["tables"]["rules"]] == [1, 1, 1, 2, 1], outcome.text
    assert left(db) == ["celery", "celery-task-meta-1", "rank:daily:1", "session:1"]
    assert left(client(server, 1)) == ["session:admin:1", "session:new"]
    assert db.ttl("celery-task-meta-1") > 80_000
    assert run("prune", server, "--policy", "policy.yml").result["status"] == "ok"
    assert run("undo", server, outcome.json["run"]).code == 0
    assert [snapshot(client(server, number)) for number in (0, 1)] == loaded


def test_twenty_rules_take_one_scan(server, db):
    db.mset({f"kind{number}:a": 1 for number in range(20)})
    rules = ", ".join(f"{{delete: {{match: 'kind{number}:*'}}}}" for number in range(20))
    assert run("prune", server, "--rules", f"[{rules}]").result["counts"]["keys"] == 20
    assert calls(server)["scan"] <= 3


def test_a_rule_over_its_limit_takes_nothing_and_passes_nothing_on(server, db):
    db.mset({"a:1": 1, "a:2": 1, "b": 1})
    outcome = run("prune", server, "--rules", "[{delete: {match: 'a:*', max_keys: 1}}, {delete: {match: '*'}}]")
    assert outcome.code == 1
    assert outcome.findings["too-many-keys"]["subject"] == "rule 1"
    assert left(db) == ["a:1", "a:2"]


def test_the_nightly_playbook_enforces_the_inventorys_policy(server, db, tmp_path):
    db.mset({"tmp:1": 1, "stays": 1})
    db.zadd("rank:daily:1", {"a": 1, "b": 2, "c": 3})
    (tmp_path / "hosts.yml").write_text(
        f"all:\n  hosts:\n    cache: {{redis_host: 127.0.0.1, redis_port: {server.port}}}\n"
        f"  vars:\n    redis_password: {server.password}\n"
        "    prefix: tmp\n    redis_retention:\n      - delete: {match: '{{ prefix }}:*'}\n"
    )
    assert remedis("prune", "-i", "hosts.yml", "--check", "--json").result["counts"]["keys"] == 1
    assert remedis("play", ROOT / "playbooks/nightly-trim.yml", "-i", "hosts.yml", "--var", "keep=1", "--yes").code == 0
    assert left(db) == ["rank:daily:1", "stays"]
    assert db.zcard("rank:daily:1") == 1


def test_a_plan_does_not_outlive_its_policy(server, db, tmp_path):
    db.set("a", 1)
    (tmp_path / "policy.yml").write_text("- expire: {match: a, ttl: 1d}")
    run("prune", server, "--policy", "policy.yml", "--save-plan", "plan")
    (tmp_path / "policy.yml").write_text("- delete: {match: a}")
    assert run("apply", server, "plan").code == 1
    assert db.ttl("a") == -1


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (
            "- delet: {match: a}",
            "policy.yml:2: a rule is a trim, a delete or an expire, not delet. Did you mean delete?",
        ),
        ("- delete:\n    match: a\n    idel: 1d", "policy.yml:4: delete: there is no option idel. Did you mean idle?"),
        ("- delete:\n    match: a\n    idle:", "policy.yml:4: idle has no value"),
        (
            "- delete:\n    match: a\n  idle: 1d",
            "policy.yml:4: a rule is a trim, a delete or an expire, not idle. It is an",
        ),
        ("- expire: {match: a, ttl: 5}", "policy.yml:2: expire: ttl:"),
        ("- delete: {match: '{{ typo }}*'}", "policy.yml:2: 'typo' is undefined"),
        ("- just text", "policy.yml:1: a policy is a list of rules"),
    ],
)
def test_a_bad_policy_changes_nothing(server, db, tmp_path, rule, said):
    db.set("a", 1)
    (tmp_path / "policy.yml").write_text(f"- delete: {{match: a}}\n{rule}\n")
    outcome = run("prune", server, "--policy", "policy.yml")
    assert outcome.code == 2, outcome.err
    assert said in outcome.err, outcome.err
    assert left(db) == ["a"], outcome.err


def test_a_key_that_got_its_ttl_is_not_passed_to_a_later_rule(server, db):
    db.set("s:1", 1)
    rules = "[{expire: {match: 's:*', no_ttl: true, ttl: 1d}}, {delete: {match: 's:*'}}]"
    assert [remedis("prune", "--url", server.url, "--rules", rules, "--yes").code for _ in range(2)] == [0, 0]
    assert db.ttl("s:1") > 0


def test_a_rule_that_caps_ttls_and_wants_keys_without_one_is_refused(server, db):
    db.set("s:1", 1, ex=1000)
    rules = "[{expire: {match: 's:*', no_ttl: true, cap: true, ttl: 1m}}]"
    assert remedis("prune", "--url", server.url, "--rules", rules, "--yes").code == 2
    assert db.ttl("s:1") > 60


def test_two_names_for_one_server_must_agree_on_the_policy(server, db, tmp_path):
    db.mset({"a": 1, "b": 1})
    (tmp_path / "hosts.yml").write_text(
        "all:\n  hosts:\n"
        "    first: {redis_retention: [delete: {match: a}]}\n"
        "    second: {redis_retention: [delete: {match: b}]}\n"
        f"  vars: {{redis_host: 127.0.0.1, redis_port: {server.port}, redis_password: {server.password}}}\n"
    )
    outcome = remedis("prune", "-i", "hosts.yml", "--yes")
    assert outcome.code == 1
    assert "differ in redis_retention" in outcome.text
    assert left(db) == ["a", "b"]


def test_a_rule_that_keeps_keys_of_another_type_from_later_rules_says_so(server, db):
    db.zadd("feed:1", {"a": 1, "b": 2})
    rules = "[{trim: {match: 'feed:*', keep_last: 1%s}}, {trim: {match: 'feed:*', keep_highest: 1}}]"
    outcome = run("prune", server, "--rules", rules % "")
    assert outcome.result["message"] == "nothing to prune; skipped 1 key of another type"
    assert outcome.findings["wrong-type"]["subject"] == "rule 1"
    assert "wrong-type" not in run("prune", server, "--rules", rules % ", type: list").findings
    assert db.zcard("feed:1") == 1
