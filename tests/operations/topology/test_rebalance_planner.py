import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remedis.keyspace.cluster import SLOTS, as_ranges
from remedis.server.info import Release
from remedis.toolkit.groups.slots.planner import plan, shares
from remedis.toolkit.groups.versions import can_load


@st.composite
def clusters(draw):
    names = list("abcdef"[: draw(st.integers(2, 6))])
    weights = {name: draw(st.sampled_from([0, 1, 1, 1, 2, 0.5])) for name in names} | {"a": 1}
    owners = draw(st.lists(st.sampled_from(names), min_size=1, max_size=80))
    loads = [draw(st.integers(0, 10) | st.integers(0, 1000)) for _ in owners]
    pinned = draw(st.sets(st.integers(0, len(owners) - 1), max_size=3))
    return owners, loads, weights, draw(st.sampled_from([0.01, 0.05, 0.2])), pinned


def worst(owners, loads, weights):
    return max(abs(share - 1) for node, share in shares(owners, loads, weights).items() if weights[node])


def even(nodes):
    return [f"n{slot * nodes // SLOTS}" for slot in range(SLOTS)], {f"n{number}": 1 for number in range(nodes)}


@given(clusters())
def test_every_slot_keeps_one_owner_pins_hold_and_drains_empty(cluster):
    owners, _, weights, _, pinned = cluster
    after = plan(*cluster).owners
    assert len(after) == len(owners)
    for slot, owner in enumerate(after):
        assert owner == owners[slot] if slot in pinned else weights[owner] > 0
    assert {owner for owner in owners if weights[owner]} <= set(after)


@given(clusters())
def test_the_result_is_never_worse(cluster):
    owners, loads, weights, threshold, pinned = cluster
    weights = {node: weight or 1 for node, weight in weights.items()}
    result = plan(owners, loads, weights, threshold, pinned)
    assert worst(result.owners, loads, weights) <= worst(owners, loads, weights) + 1e-9
    if any(loads):
        assert result.balanced == (worst(result.owners, loads, weights) <= threshold + 1e-9)


@given(clusters())
def test_a_second_plan_is_empty(cluster):
    once = plan(*cluster).owners
    assert plan(once, *cluster[1:]).owners == once


def test_a_node_that_swaps_its_only_slot_takes_before_it_gives():
    owners = list("abbbcc")
    moves = plan(owners, [1, 8, 2, 7, 3, 1], dict.fromkeys("abc", 1), 0.05).moves(owners)
    assert list(moves).index(("b", "a")) < list(moves).index(("a", "c"))


def test_the_incident_takes_little_movement_and_few_ranges():
    (owners, weights), chance = even(3), random.Random(1)
    loads = [chance.randint(0, 30 if owner == "n0" else 20) for owner in owners]
    result = plan(owners, loads, weights, 0.05)
    moves = result.moves(owners)
    least = (shares(owners, loads, weights)["n0"] - 1.05) * sum(loads) / 3
    assert result.balanced
    assert sum(loads[slot] for slots in moves.values() for slot in slots) < least * 1.06
    assert [len(as_ranges(slots)) for slots in moves.values()] == [1, 1]


def test_one_hot_slot_moves_nothing_in_vain():
    owners, weights = even(3)
    result = plan(owners, [10**6] + [1] * (SLOTS - 1), weights, 0.05)
    assert result.balanced is False
    assert result.moves(owners) == {}


def test_a_few_hot_slots_are_spread_alone():
    owners, weights = even(3)
    result = plan(owners, [10**6] * 3 + [1] * (SLOTS - 3), weights, 0.05)
    assert result.balanced
    assert sum(map(len, result.moves(owners).values())) == 2


def test_a_thousand_nodes_are_balanced():
    (owners, weights), chance = even(1000), random.Random(2)
    loads = [chance.randint(50, 150) * (2 if slot < SLOTS // 3 else 1) for slot in range(SLOTS)]
    assert plan(owners, loads, weights, 0.05).balanced


def test_an_empty_cluster_is_shared_by_slots():
    owners, weights = even(3)
    counts = Counter(plan(owners, [0] * SLOTS, weights | {"new": 1}, 0.05).owners)
    assert all(abs(slots / (SLOTS / 4) - 1) <= 0.05 for slots in counts.values())
    assert len(counts) == 4


@pytest.mark.parametrize(
    ("source", "target", "fit"),
    [
        (("redis", (6, 2)), ("redis", (8, 8)), True),
        (("redis", (7, 0)), ("redis", (6, 2)), False),
        (("redis", (7, 2)), ("valkey", (9, 1)), True),
        (("redis", (7, 4)), ("valkey", (9, 1)), False),
        (("valkey", (9, 1)), ("redis", (8, 8)), False),
    ],
)
def test_payloads_load_only_on_a_server_that_knows_them(source, target, fit):
    assert can_load(Release(*target), Release(*source)) == fit
