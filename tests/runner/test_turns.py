"""Runs that cannot safely overlap take turns, and a borrowed setting is never saved."""

import pytest

from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import wait_until
from tests.faults.victim import Victim
from tests.support.cleanup import load_list, run


@pytest.fixture
def reclaiming(server, db, state_dir):
    """A reclaim that is halted while it has the server's settings."""
    load_small_keys(server, 300_000)
    db.eval("for _, key in ipairs(redis.call('KEYS', '*[1-9]')) do redis.call('DEL', key) end", 0)
    wait_until(lambda: run("reclaim", server, "--check").result["status"] == "changed", "there is memory to reclaim")
    victim = Victim(["reclaim", "--url", server.url, "--state-dir", state_dir], range(10**6))
    while victim.halts() and db.config_get("activedefrag") != {"activedefrag": "yes"}:
        victim.resume()
    assert db.config_get("activedefrag") == {"activedefrag": "yes"}
    yield victim
    victim.kill()


@pytest.mark.slow
def test_harden_waits_for_a_reclaim_and_saves_nothing_that_a_killed_one_has_left(reclaiming, server, db):
    outcome = run("harden", server, "--persist", "rewrite", "--max-runtime", "1s")
    assert outcome.code == 4
    assert "for another run that uses the settings" in outcome.err
    reclaiming.kill()
    assert run("harden", server, "--persist", "rewrite").code == 0
    assert db.config_get("hz") == {"hz": "10"}
    assert "lazyfree-lazy-user-del yes" in server.config_file.read_text() or server.client.release.engine == "valkey"
    assert "activedefrag yes" not in server.config_file.read_text()


@pytest.mark.any_server
def test_two_runs_that_archive_take_turns_and_others_go_ahead(server, db, state_dir, tmp_path):
    load_list(server, 1000)
    db.set("other", 1)
    words = ["trim", "--url", server.url, "--key", "log", "--keep-last", 10, "--archive", tmp_path / "a", "--yes"]
    trimming = Victim([*words, "--state-dir", state_dir], {0})
    assert trimming.halts()
    assert run("delete", server, "--key", "log", "--archive", tmp_path / "b", "--max-runtime", "1s").code == 4
    assert run("delete", server, "--key", "other").code == 0
    trimming.resume()
    trimming.halts()
    assert trimming.outcome().code == 0
    assert db.llen("log") == 10
