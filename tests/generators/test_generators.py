"""A short run of each generator. `./run faults` is the long one."""

import pytest

from remedis.framework import registry
from tests.generators import repairs, route_cases, routes, sequences, setups
from tests.generators.networks import why_no_namespaces
from tests.generators.search import shrink, try_seed
from tests.support.cli import ROOT, finish, start

TASKS = sorted(registry.summaries())


def test_every_task_that_writes_is_in_the_generators():
    writing = {task for task in TASKS if registry.load(task).impact.name != "REPORTS"}
    assert writing <= route_cases.OPTIONS.keys()
    assert writing <= sequences.TASKS.keys() | sequences.LEFT_OUT


@pytest.mark.slow
@pytest.mark.needs_server
@pytest.mark.any_server
@pytest.mark.parametrize("seed", range(len(TASKS)), ids=TASKS)
def test_every_route_ends_alike(seed):
    with routes.Bench() as bench:
        assert try_seed(routes, bench, seed, shrinking=False) == ""


@pytest.mark.slow
@pytest.mark.needs_server
@pytest.mark.any_server
@pytest.mark.parametrize("first_seed", [0, 10])
def test_sequences_agree_with_the_model(first_seed):
    with sequences.Bench() as bench:
        for seed in range(first_seed, first_seed + 10):
            assert try_seed(sequences, bench, seed, shrinking=False) == ""


@pytest.mark.needs_server
@pytest.mark.any_server
@pytest.mark.parametrize(
    "case",
    [[("undo", {"run": "expire"})], [("restore", {"archive": "kept.ndjson"}), "an empty server"]],
    ids=["undo under serial", "restore under serial, with a host that the archive lacks"],
)
def test_routes_that_once_differed(case):
    with routes.Bench() as bench:
        bench.check(case)


TRIM = ("run", ("trim", {"match": "log:*", "keep_last": 57, "archive": "A"}))
DELETE = ("run", ("delete", {"match": "log:*", "archive": "A"}))
RESTORE = ("run", ("restore", {"archive": "A"}))
UNDO_LAST, UNDO_FIRST = (("run", ("undo", {"run": back})) for back in (1, 2))
FAILOVER = ("run", ("failover", {}))
VANISH = ("write", "log:1", "delete")
ONCE_WRONG = {
    "a trim that was undone before a delete": ["plain", TRIM, UNDO_LAST, DELETE, RESTORE],
    "the same across a failover": ["plain", TRIM, UNDO_LAST, FAILOVER, DELETE, RESTORE],
    "the same with the delete undone too": ["plain", TRIM, UNDO_LAST, DELETE, UNDO_LAST, VANISH, RESTORE],
    "a trim that was undone after the delete": ["plain", TRIM, DELETE, UNDO_LAST, UNDO_FIRST, VANISH, RESTORE],
    "a restore after an undo that was killed": [
        "plain",
        ("run", ("trim", {"match": "log:*", "keep_last": 3, "archive": "A"})),
        ("stop", ("undo", {"run": 1}), "kill", 1),
        ("run", ("restore", {"archive": "A"})),
        ("run", ("undo", {"run": 1})),
    ],
}


@pytest.mark.needs_server
@pytest.mark.any_server
@pytest.mark.parametrize("name", ONCE_WRONG)
def test_sequences_that_once_went_wrong(name):
    with sequences.Bench() as bench:
        bench.check(ONCE_WRONG[name])


@pytest.mark.needs_server
@pytest.mark.any_server
def test_a_sequence_that_follows_and_restores_from_a_backup():
    happenings = [(1, "add", "log:1"), (0, "failover", ""), (1, "kill", ""), (1, "grow", "log:2")]
    backup = ("run", ("backup", {"into": "backups"}))
    restore = ("run", ("restore", {"backup": "backups", "match": "log:*"}))
    with sequences.Bench() as bench:
        bench.check(["plain", backup, ("follow", "*", happenings), VANISH, ("follow", "*", []), restore])


def setup_of(kind, task, release="redis-7.4", replicas=1):
    return {"kind": kind, "task": task, "release": release, "newer": "valkey-9.1", "replicas": replicas}


SETUPS = {
    "Sentinel, and the link goes dark": [setup_of("sentinel", "failover"), "acl file", ("dark", "change", 0, 5)],
    "a kill, with TLS and host names": [setup_of("plain", "restart"), "tls", "host names", ("kill", "change", 0, 1)],
    "a Redis 6.2 whose replica serves no stale data": [setup_of("plain", "restart", "redis-6.2"), "no stale data"],
}


@pytest.mark.needs_server
@pytest.mark.any_server
@pytest.mark.parametrize("name", SETUPS)
def test_a_setup_is_refused_or_done(name):
    with setups.Bench() as bench:
        bench.check(SETUPS[name])


@pytest.mark.slow
@pytest.mark.needs_server
@pytest.mark.any_server
def test_a_setup_in_network_namespaces_is_refused_or_done():
    if cause := why_no_namespaces():
        pytest.skip(cause)
    words = ["setups", "--seed", 11, "--cases", 1, "--at-once", 1, "--no-shrinking", "--namespaces"]
    outcome = finish(start(*words, program=("-m", "tests.generators"), cwd=ROOT), timeout=230)
    assert outcome.code == 0, outcome.text
    assert "1 passed" in outcome.out


REPAIRS = {
    "a dead primary, and a kill": ["redis-6.2", ("fall behind and kill", 1, 0), {"killed at": "change", "number": 0}],
    "a stray, and a kill": ["valkey-9.1", "password", ("replicaof no one", 1), {"killed at": "change", "number": 1}],
    "a primary that is hidden from remedis alone": ["redis-7.4", ("hide", 0, "refused")],
}


@pytest.mark.slow
@pytest.mark.needs_server
@pytest.mark.any_server
@pytest.mark.parametrize("name", REPAIRS)
def test_a_broken_group_is_repaired_or_left_alone(name):
    release, *items = REPAIRS[name]
    with repairs.Bench(patience=("--timeout", "30s")) as bench:
        bench.check([repairs.setup_of("plain", release), *items])


def test_a_failure_shrinks_to_the_items_that_cause_it():
    class Bench:
        fixed_items = 1

        def check(self, case):
            assert not {3, 7} <= set(case), "both"

    assert shrink(Bench(), list(range(10)), "both")[0] == [0, 3, 7]
