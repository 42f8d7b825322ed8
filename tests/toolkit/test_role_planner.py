"""The planners of failover, restart and remove-node. `roles_after` checks each of their transitions."""

from contextlib import suppress
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remedis.server.info import Release
from remedis.toolkit.groups.planner import (
    UNKNOWN,
    Forget,
    Promote,
    Reboot,
    Repoint,
    Resync,
    Role,
    UnsafeChange,
    plan_promotion,
    plan_removal,
    plan_restart,
    plan_spread,
    primaries_by_machine,
    roles_after,
)
from remedis.toolkit.groups.versions import can_load

OLD, NEW, VALKEY = Release("redis", (7, 4)), Release("redis", (8, 8)), Release("valkey", (9, 1))


@st.composite
def fleets(draw, healthy=True):
    roles = {}
    for shard in range(draw(st.integers(1, 5))):
        for place in range(draw(st.integers(1, 3))):
            name, primary = f"{shard}.{place}", f"{shard}.0" if place else None
            is_healthy = healthy or draw(st.integers(0, 9)) > 0
            machine, durable = draw(st.sampled_from("abcd")), draw(st.booleans())
            roles[name] = Role(name, machine, primary, is_healthy, shard=str(shard), durable=durable)
    return roles


@st.composite
def broken_groups(draw):
    """Any server may follow any other, a stranger or none, and be in any state."""
    names = list("abcde")[: draw(st.integers(2, 5))]
    rarely, releases = st.integers(0, 5).map(lambda number: number == 5), st.sampled_from([OLD, OLD, OLD, NEW, VALKEY])
    return {
        name: Role(
            name,
            name,
            draw(st.sampled_from([each for each in ("a", "a", None, UNKNOWN, *names) if each != name])),
            healthy=not draw(rarely),
            priority=draw(st.sampled_from([100, 100, 10, 0])),
            diverged=draw(rarely),
            release=draw(releases),
            next_release=draw(st.none() | releases),
        )
        for name in names
    }


def shard_of(name):
    return name.partition(".")[0]


def unevenness(machines):
    return sum(machines.count(machine) ** 2 for machine in set(machines))


def promoted(roles, replicas):
    for replica in replicas:
        roles = roles_after(roles, *plan_promotion(roles, replica))
    return roles


@given(fleets())
def test_a_spread_is_the_best_there_is_and_converges(roles):
    spread = promoted(roles, plan_spread(roles).values())
    shards = [[role.machine for role in roles.values() if shard_of(role.name) == s] for s in set(map(shard_of, roles))]
    assert unevenness(list(primaries_by_machine(spread).elements())) == min(map(unevenness, product(*shards)))
    assert plan_spread(spread) == {}


@given(fleets(healthy=False), st.data())
def test_a_restart_takes_each_server_once_and_never_the_only_copy(roles, data):
    names = data.draw(st.sets(st.sampled_from(sorted(roles)), min_size=1))
    try:
        plan = plan_restart(roles, names)
    except UnsafeChange:
        shards = [[role for role in roles.values() if shard_of(role.name) == shard_of(name)] for name in names]
        assert any(not all(r.healthy for r in shard) or (len(shard) == 1 and not shard[0].durable) for shard in shards)
        return
    assert sorted(step.server for step in plan if isinstance(step, Reboot)) == sorted(names)
    for index, step in enumerate(plan):
        if isinstance(step, Reboot):
            role = roles_after(roles, *plan[:index])[step.server]
            assert role.primary or role.durable


@given(fleets(), st.data())
def test_a_removal_leaves_every_other_node_with_a_primary(roles, data):
    names = data.draw(st.sets(st.sampled_from(sorted(roles)), min_size=1))
    if names == roles.keys():
        with pytest.raises(UnsafeChange):
            plan_removal(roles, names)
        return
    left = roles_after(roles, *plan_removal(roles, names))
    assert left.keys() == roles.keys() - names
    assert {shard_of(name) for name in left} == {shard_of(role.name) for role in left.values() if not role.primary}


@given(broken_groups(), st.data())
def test_a_promotion_in_any_group_is_refused_or_leaves_one_primary_that_all_can_follow(roles, data):
    name = data.draw(st.sampled_from(sorted(roles)))
    with suppress(UnsafeChange):
        after = promoted(roles, [name])
        assert [role.name for role in after.values() if not role.primary] == [name]
        assert not roles[name].diverged
        for role in after.values():
            if role.primary != roles[role.name].primary and role.primary:
                assert can_load(role.release, after[name].release)


@given(broken_groups(), st.data())
def test_a_restart_of_any_group_is_refused_or_leaves_no_restarted_replica_with_gaps(roles, data):
    names = data.draw(st.sets(st.sampled_from(sorted(roles)), min_size=1))
    with suppress(UnsafeChange):
        after = roles_after(roles, *plan_restart(roles, names))
        assert all(role.healthy for role in roles.values())
        assert not any(after[name].diverged for name in names)


def test_an_upgrade_gives_the_old_primary_a_full_sync():
    roles = {
        name: Role(name, name, primary, release=OLD, next_release=NEW) for name, primary in (("a", None), ("b", "a"))
    }
    assert plan_restart(roles, roles) == [Reboot("b"), Promote("b", ("a",)), Reboot("a"), Resync("a")]


def test_a_failover_leaves_the_replicas_of_a_replica_where_they_are():
    roles = {name: Role(name, name, primary) for name, primary in zip("abcd", [None, "a", "a", "c"], strict=True)}
    assert plan_promotion(roles, "b") == [Promote("b"), Repoint("c", "b")]


@pytest.mark.parametrize("transition", [Promote("b"), Reboot("a"), Forget("a")])
def test_the_invariants_refuse_what_loses_data(transition):
    with pytest.raises(UnsafeChange):
        roles_after({"a": Role("a", "x"), "b": Role("b", "y", "a", healthy=False)}, transition)
