"""A stopped scan's cursor says where to begin, and never what is done."""

import pytest

from remedis.sandbox.incidents import load_small_keys
from tests.faults.victim import Victim
from tests.support.cleanup import run

pytestmark = pytest.mark.any_server


def interrupt_half_way(task, server, state_dir, *flags):
    words = [task, "--url", server.url, "--yes", "--json", "--state-dir", state_dir, "--budget", "200us", *flags]
    victim = Victim(words, {60})
    assert victim.halts()
    victim.interrupt()
    victim.halts()
    outcome = victim.outcome()
    assert outcome.code == 130
    return outcome


def test_a_resumed_delete_does_what_its_check_said_and_leaves_no_key(server, db, state_dir):
    load_small_keys(server, 20_000)
    interrupt_half_way("delete", server, state_dir, "--match", "session:*")
    db.mset({f"session:new:{number}": 1 for number in range(5000)})
    planned = run("delete", server, "--match", "session:*", "--check").result["counts"]["keys"]
    outcome = run("delete", server, "--match", "session:*")
    assert "resumed" in outcome.findings
    assert outcome.result["counts"]["keys"] == planned
    assert db.dbsize() == 0


def test_an_expire_that_was_stopped_and_undone_reaches_every_key(server, db, state_dir):
    load_small_keys(server, 20_000)
    flags = ["--match", "session:*", "--ttl", "1h"]
    stopped = interrupt_half_way("expire", server, state_dir, *flags)
    assert run("undo", server, stopped.json["run"]).code == 0
    assert run("expire", server, *flags).code == 0
    assert db.info("keyspace")["db0"]["expires"] == 20_000


def test_a_resumed_expire_counts_each_key_once(server, db, state_dir):
    load_small_keys(server, 20_000)
    flags = ["--match", "session:*", "--ttl", "1h"]
    interrupt_half_way("expire", server, state_dir, *flags)
    before = db.info("keyspace")["db0"]["expires"]
    assert run("expire", server, *flags).result["counts"]["keys_with_ttl"] == before
