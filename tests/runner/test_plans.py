"""A plan shows the odd key, and what was approved is the most that is done."""

import json
import re
import shutil
import time
from uuid import uuid4

import pytest

from remedis.sandbox.incidents import fill, load_small_keys
from tests.support.cleanup import idle_strings, left, load_collections, run
from tests.support.cli import Dialogue, remedis
from tests.support.servers import client


def used(db):
    return db.info("memory")["used_memory"]


def test_the_odd_key_has_a_row_of_its_own(server, db):
    db.mset({f"celery-task-meta-{uuid4()}": "x" * 200 for _ in range(3000)})
    db.rpush("celery", "job")
    shown = remedis("delete", "--url", server.url, "--match", "celery*", "--check").out
    assert re.search(r"0 +celery-task-meta-\* +string +3,000 .*\n +0 +celery +list +1 ", shown)


@pytest.mark.parametrize(
    "flags",
    [
        ["delete", "--match", "*"],
        ["trim", "--key", "zset", "--keep-highest", 5000],
        ["trim", "--key", "uneven", "--keep-last", 40],
        ["trim", "--key", "uneven", "--keep-first", 100_000],
        ["trim", "--key", "hash", "--drop-matching", "m[1-4]*"],
        ["trim", "--key", "stream", "--keep-last", 100],
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_bytes_are_within_a_fifth(sandbox, flags):
    db = client(server := sandbox.server("slowlog-log-slower-than -1"))
    load_small_keys(server, 5000)
    load_collections(server, 30_000)
    fill(server, ("RPUSH", b"uneven"), 100_000, lambda number: (b"%020d" % number,))
    db.rpush("uneven", *[b"x" * 200_000] * 40)
    keys = list(db.scan_iter(count=10_000))

    def total():
        return sum(filter(None, server.client.each(("MEMORY", "USAGE"), keys, ("SAMPLES", 0))))

    planned, before = run(flags[0], server, *flags[1:], "--check", "--allow-touch").result["counts"]["bytes"], total()
    done = run(flags[0], server, *flags[1:]).result
    assert planned == pytest.approx(before - total(), rel=0.2)
    assert done["counts"]["bytes"] == pytest.approx(before - total(), rel=0.2)
    (memory,) = done["tables"]["memory"]
    assert memory["memory_before"] - memory["memory_after"] > planned / 2


def test_a_confirmed_run_takes_no_key_that_the_plan_did_not_have(server, db):
    db.mset({"tmp:1": 1, "tmp:2": 2})
    dialogue = Dialogue("delete", "--url", server.url, "--match", "tmp:*")
    db.mset({f"tmp:new:{number}": 1 for number in range(5000)})
    outcome = dialogue.answer("y")
    assert "would delete 2 keys" in dialogue.plan
    assert outcome.code == 0
    assert db.dbsize() == 5000


@pytest.fixture
def conditional_playbook(tmp_path, db):
    db.mset({"first": 1, "second:1": 1})
    steps = [
        {"delete": {"key": "first"}, "register": "gone"},
        {"delete": {"match": "second:*"}, "when": "'deleted' in gone.message"},
    ]
    (tmp_path / "book.yml").write_text(json.dumps([{"hosts": "all", "tasks": steps}]))
    return tmp_path / "book.yml"


def test_a_step_whose_condition_is_not_known_shows_its_plan_and_is_bound_by_it(server, db, conditional_playbook):
    dialogue = Dialogue("play", conditional_playbook, "--url", server.url)
    db.set("second:2", 1)
    assert "may run" in dialogue.plan
    assert "second:1" in dialogue.plan
    assert dialogue.answer("y").code == 0
    assert left(db) == ["second:2"]


def test_a_playbooks_plan_is_applied_unless_the_playbook_has_changed(server, db, conditional_playbook, tmp_path):
    assert remedis("play", conditional_playbook, "--url", server.url, "--save-plan", tmp_path / "plan").code == 0
    db.set("second:2", 1)
    text = conditional_playbook.read_text()
    conditional_playbook.write_text(text.replace("second", "sec"))
    assert "has changed" in run("apply", server, tmp_path / "plan").err
    conditional_playbook.write_text(text)
    assert run("apply", server, tmp_path / "plan").code == 0
    assert left(db) == ["second:2"]


@pytest.fixture
def plan(server, tmp_path):
    idle_strings(server, "b", "a", "used", b"\xff\n")
    outcome = remedis("delete", "--url", server.url, "--match", "*", "--idle", "1d", "--save-plan", tmp_path / "plan")
    assert outcome.code == 0, outcome.text
    assert client(server).dbsize() == 4, outcome.text
    return tmp_path / "plan"


def test_a_saved_plan_lists_every_key_and_is_the_most_that_is_done(server, db, plan, monkeypatch):
    assert '\n  a\n  b\n  used\n  "\\xff\\n"\n' in plan.read_text()
    assert server.password not in plan.read_text()
    plan.write_bytes(b"\xef\xbb\xbf" + plan.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    idle_strings(server, "new")
    db.get("used")
    monkeypatch.setenv("REDISCLI_AUTH", server.password)
    assert remedis("apply", plan).code == 2
    assert remedis("apply", plan, "--yes").code == 0
    assert left(db) == ["new", "used"]
    assert remedis("apply", plan, "--yes", "--json").result["status"] == "ok"


def test_a_plan_is_refused_on_a_second_fleet_and_after_a_restart(sandbox, server, plan):
    other = sandbox.server()
    server.restart()
    for where in (other, server):
        idle_strings(where, "a")
        outcome = run("apply", where, plan)
        assert outcome.code == 1
        assert "not run" in outcome.text
        assert left(client(where)) == ["a"]


def test_a_plan_that_is_cut_or_changed_anywhere_is_refused(server, db, plan):
    whole = plan.read_bytes()
    cut = [whole[:size] for size in range(0, len(whole) - 1, 37)]
    changed = [whole[:at] + b"~" + whole[at + 1 :] for at in range(0, len(whole) - 1, 41)]
    for number, data in enumerate([*cut, *changed, whole + b"  more\n", whole.replace(b"plan 2", b"plan 3")]):
        (damaged := plan.with_name(f"damaged-{number}")).write_bytes(data)
        assert run("apply", server, damaged).code == 2, data
    assert db.dbsize() == 4


def test_what_was_too_young_for_the_plan_stays(server, db, tmp_path):
    db.xadd("events", {"n": 1}, "1-1")
    db.xadd("events", {"n": 2})
    run("trim", server, "--key", "events", "--older-than", "2s", "--save-plan", tmp_path / "plan")
    time.sleep(2.1)
    assert run("apply", server, tmp_path / "plan").code == 0
    assert db.xlen("events") == 1


def test_a_plan_binds_settings_too(server, db, tmp_path):
    db.config_set("slowlog-max-len", 5000)
    run("harden", server, "--save-plan", tmp_path / "plan")
    db.config_set("slowlog-max-len", 1)
    assert "does not have slowlog-max-len" in run("apply", server, tmp_path / "plan").result["message"]
    db.config_set("slowlog-max-len", 5000)
    assert run("apply", server, tmp_path / "plan").result["status"] == "changed"
    assert run("harden", server, "--set", "masterauth=abc", "--save-plan", tmp_path / "other").code == 2


def test_a_plan_is_refused_on_a_cluster_that_has_restarted(cluster, tmp_path):
    cluster[0].call("SET", "{b}key", 1)
    run("delete", cluster[0], "--match", "*", "--save-plan", tmp_path / "plan")
    cluster[2].restart()
    outcome = run("apply", cluster[0], tmp_path / "plan")
    assert outcome.code == 1
    assert "restarted or replaced after the plan" in outcome.text
    assert cluster[0].call("DBSIZE") == 1


@pytest.mark.any_server
@pytest.mark.parametrize("first_clone_stays", [True, False])
def test_a_plan_applies_in_another_clone(sandbox, server, db, tmp_path, monkeypatch, first_clone_stays):
    db.set("key", 1)
    for clone in ("mine", "theirs"):
        (tmp_path / clone).mkdir()
        (tmp_path / clone / "ansible.cfg").write_text("[defaults]\ninventory = hosts.ini\n")
        shutil.copy(sandbox.inventory(cache=[server]), tmp_path / clone / "hosts.ini")
    monkeypatch.chdir(tmp_path / "mine")
    assert remedis("delete", "--key", "key", "--save-plan", tmp_path / "plan").code == 0
    monkeypatch.chdir(tmp_path / "theirs")
    if first_clone_stays:
        (tmp_path / "mine/hosts.ini").write_text("[not an inventory")
    else:
        shutil.rmtree(tmp_path / "mine")
    assert remedis("apply", tmp_path / "plan", "--yes").code == 0
    assert db.dbsize() == 0


@pytest.mark.any_server
@pytest.mark.parametrize(
    "words", [["delete", "--key", "a", "--save-plan"], ["bigkeys", "--csv"], ["doctor", "--playbook"]]
)
def test_no_plan_or_report_replaces_an_archive(server, db, tmp_path, words):
    db.set("key", 1)
    run("delete", server, "--key", "key", "--archive", archive := tmp_path / "kept.ndjson")
    saved = archive.read_bytes()
    outcome = run(words[0], server, *words[1:], archive)
    assert outcome.code == 2
    assert "is an archive" in outcome.text
    assert archive.read_bytes() == saved


@pytest.mark.any_server
def test_a_plan_replaces_only_a_plan(server, plan, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert run("delete", server, "--key", "a", "--save-plan", notes).code == 2
    assert run("delete", server, "--key", "a", "--save-plan", plan).code == 0


def test_the_run_of_a_plan_warns_of_work_that_one_step_makes_for_the_next(server, db, tmp_path):
    db.mset({"item:1": 1, "item:2": 1})
    db.sadd("index", 1, 2)
    steps = [{"delete": {"key": "item:1"}}, {"trim": {"key": "index", "drop_missing": "item:*"}}]
    (tmp_path / "book.yml").write_text(json.dumps([{"hosts": "all", "tasks": steps}]))
    remedis("play", tmp_path / "book.yml", "--url", server.url, "--save-plan", tmp_path / "book.plan")
    (warning,) = run("apply", server, tmp_path / "book.plan").json["warnings"]
    assert "cannot bind all of trim: it was planned before delete has run" in warning
