"""The planners of failover, restart and remove-node. `roles_after` checks each of their transitions."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remedis.toolkit.groups.planner import (
    Forget,
    Promote,
    Reboot,
    Role,
    UnsafeChange,
    plan_removal,
    plan_restart,
    plan_spread,
    primaries_by_machine,
    roles_after,
)


@st.composite
def fleets(draw, healthy=True):
    roles = {}
    for shard in range(draw(st.integers(1, 5))):
        for place in range(draw(st.integers(1, 3))):
            name, primary = f"{shard}.{place}", f"{shard}.0" if place else None
            is_healthy = healthy or draw(st.integers(0, 9)) > 0
            roles[name] = Role(name, draw(st.sampled_from("abcd")), primary, is_healthy, durable=draw(st.booleans()))
    return roles


def shard_of(name):
    return name.partition(".")[0]


def unevenness(machines):
    return sum(machines.count(machine) ** 2 for machine in set(machines))


@given(fleets())
def test_a_spread_is_the_best_there_is_and_converges(roles):
    plan = plan_spread(roles)
    spread = roles_after(roles, *plan)
    shards = [[role.machine for role in roles.values() if shard_of(role.name) == s] for s in set(map(shard_of, roles))]
    assert unevenness(list(primaries_by_machine(spread).elements())) == min(map(unevenness, product(*shards)))
    assert (plan_spread(spread), len({shard_of(step.replica) for step in plan})) == ([], len(plan))


@given(fleets(healthy=False), st.data(), st.booleans())
def test_a_restart_takes_each_server_once_and_never_the_only_copy(roles, data, fail_back):
    names = data.draw(st.sets(st.sampled_from(sorted(roles)), min_size=1))
    try:
        plan = plan_restart(roles, names, fail_back=fail_back)
    except UnsafeChange:
        shards = [[role for role in roles.values() if shard_of(role.name) == shard_of(name)] for name in names]
        assert any(not all(r.healthy for r in shard) or (len(shard) == 1 and not shard[0].durable) for shard in shards)
        return
    assert sorted(step.server for step in plan if isinstance(step, Reboot)) == sorted(names)
    for index, step in enumerate(plan):
        if isinstance(step, Reboot):
            role = roles_after(roles, *plan[:index])[step.server]
            assert role.primary or role.durable
    assert not fail_back or roles_after(roles, *plan) == roles


@given(fleets(), st.data())
def test_a_removal_leaves_every_other_node_with_a_primary(roles, data):
    names = data.draw(st.sets(st.sampled_from(sorted(roles)), min_size=1))
    if names == roles.keys():
        with pytest.raises(UnsafeChange):
            plan_removal(roles, names)
        return
    plan = plan_removal(roles, names)
    left = roles_after(roles, *plan)
    assert left.keys() == roles.keys() - names
    assert {shard_of(name) for name in left} == {shard_of(role.name) for role in left.values() if not role.primary}


def test_the_invariants_refuse_what_loses_data():
    roles = {"a": Role("a", "x"), "b": Role("b", "y", "a", healthy=False)}
    for transition in (Promote("b"), Reboot("a"), Forget("a")):
        with pytest.raises(UnsafeChange):
            roles_after(roles, transition)
