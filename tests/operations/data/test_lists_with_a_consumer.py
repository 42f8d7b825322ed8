"""A list that a consumer pops from, between a run that was cut off and the next: every element counts once."""

import pytest

from tests.faults.victim import Victim
from tests.support.cleanup import load_list, run

pytestmark = pytest.mark.any_server
SIZE = 3000
ENDS = pytest.mark.parametrize(("goal", "pop"), [("--keep-last", "LPOP"), ("--keep-first", "RPOP")])


def halted(server, state_dir, words, command):
    """Return the run, just before it sends this command for the fourth time."""
    victim = Victim([*words, "--url", server.url, "--state-dir", state_dir, "--yes"], {3}, writes=False, only=command)
    assert victim.halts()
    return victim


def all_numbers(db, popped):
    return sorted(map(int, [*popped, *db.lrange("log", 0, -1)]))


@ENDS
@pytest.mark.parametrize(("how", "taken"), [("kill", 1), ("kill before", 1), ("interrupt", 1), ("interrupt", 300)])
def test_an_undo_that_is_resumed_pushes_nothing_twice(server, db, state_dir, tmp_path, goal, pop, how, taken):
    load_list(server, SIZE)
    trimmed = run("trim", server, "--key", "log", goal, 500, "--archive", tmp_path / "a").json["run"]
    victim = halted(server, state_dir, ["undo", trimmed], rb"[LR]PUSH")
    if how != "kill before":
        victim.send()
    victim.interrupt() if how == "interrupt" else victim.kill()
    victim.halts()
    victim.outcome()
    popped = [db.execute_command(pop, "log") for _ in range(taken)]
    assert run("undo", server, trimmed).code == 0
    assert all_numbers(db, popped) == list(range(SIZE))


@ENDS
@pytest.mark.parametrize("pushed", [0, 1])
def test_a_trim_that_is_resumed_saves_nothing_twice(server, db, state_dir, tmp_path, goal, pop, pushed):
    load_list(server, SIZE)
    words = ["--key", "log", goal, 100, "--archive", tmp_path / "a"]
    victim = halted(server, state_dir, ["trim", *words], rb"LTRIM")
    victim.kill()
    victim.outcome()
    if pushed:  # at the end that is trimmed, while the consumer takes from the other
        db.execute_command(pop[0] + "PUSH", "log", SIZE)
        pop = {"LPOP": "RPOP", "RPOP": "LPOP"}[pop]
    popped = [db.execute_command(pop, "log")]
    assert run("trim", server, *words).code == 0
    assert run("restore", server, "--archive", tmp_path / "a").code == 0
    assert all_numbers(db, popped) == list(range(SIZE + pushed))


def test_a_second_undo_brings_back_nothing_that_was_consumed(server, db, tmp_path):
    load_list(server, 100)
    trimmed = run("trim", server, "--key", "log", "--keep-last", 10, "--archive", tmp_path / "a").json["run"]
    run("undo", server, trimmed)
    db.ltrim("log", 95, -1)
    assert run("undo", server, trimmed).code == 0
    assert db.llen("log") == 5


def test_pushes_that_equal_the_trimmed_elements_are_not_taken_for_them_in_silence(server, db, tmp_path):
    db.rpush("log", *"xxxxxx")
    trimmed = run("trim", server, "--key", "log", "--keep-last", 3, "--archive", tmp_path / "f")
    db.rpush("log", *"xxx")
    assert "list-uncertain" in run("undo", server, trimmed.json["run"]).findings
