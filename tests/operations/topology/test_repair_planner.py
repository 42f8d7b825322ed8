"""The planner on arbitrary broken groups, against a model in which each server's data is a list of writes."""

import random
from dataclasses import dataclass, field

import pytest

from remedis.toolkit.groups.one_primary import evident_primary, plan_one_primary
from remedis.toolkit.groups.planner import UNKNOWN, Detach, Holding, Rejoin, Role, SaveCopy, TakeOver, UnsafeChange


@dataclass
class Server:
    history: str
    writes: list = field(default_factory=list)
    earlier: tuple = ()  # its last history, and where that ended
    primary: str | None = None
    is_linked: bool = False
    is_up: bool = True


def broken_group(chance):
    """Return servers after random writes, promotions, lost links, restarts and kills."""
    names, ids = "abcde"[: chance.randint(2, 5)], map(str, range(10**6))
    servers = {name: Server("first", primary="a", is_linked=True) for name in names[1:]} | {"a": Server("first")}
    for _ in range(chance.randrange(4, 25)):
        server = servers[name := chance.choice(names)]
        match chance.choices(["write", "promote", "misdirect", "restart", "kill"], [8, 1, 2, 0.5, 1])[0]:
            case "write" if server.is_up and not server.primary:
                server.writes = [*server.writes, next(ids)]
            case "promote" if server.primary:
                server.earlier = ((server.history, len(server.writes)),)
                server.history, server.primary = next(ids), None
            case "misdirect":
                server.primary = chance.choice([UNKNOWN, *names.replace(name, "")])
            case "restart":
                servers[name] = Server(next(ids), primary=server.primary)
            case "kill":
                server.is_up = False
            case _:
                continue
        if not server.is_up or server.primary:
            server.is_linked = False
        for replica in servers.values():
            above = servers.get(replica.primary)
            replica.is_linked &= bool(above and above is servers["a"] and above.is_up and not above.primary)
            if replica.is_linked:
                replica.history, replica.writes, replica.earlier = above.history, above.writes, above.earlier
    return servers


def roles_in(servers, chance):
    roles = {}
    for name, server in servers.items():
        own = server.history, len(server.writes)
        holding = Holding(len(server.writes), (own, *server.earlier), (own,) if server.primary else ())
        healthy = server.is_up and (server.is_linked or not server.primary)
        priority = chance.choice([0, 1, 100, 100])
        roles[name] = Role(
            name, name, server.primary, healthy, priority=priority, holding=holding if server.is_up else None
        )
    return roles


def carry_out(plan, live):
    """Return the archive. A replica copies its primary as soon as that is one, which is the worst case."""
    archive = set()
    for step in plan:
        server, before = live[step.server], sum(not each.primary for each in live.values())
        match step:
            case Detach():
                server.primary, server.is_linked = UNKNOWN, False
            case SaveCopy():
                assert server.primary == UNKNOWN
                archive |= set(server.writes) - set(live[step.primary].writes)
            case TakeOver():
                assert before == 0
                server.primary = None
            case Rejoin():
                server.primary = step.primary
        for _ in live if isinstance(step, TakeOver | Rejoin) else ():
            for replica in live.values():
                if (above := live.get(replica.primary)) and (not above.primary or above.is_linked):
                    replica.writes, replica.is_linked = above.writes, True
    return archive


@pytest.mark.parametrize("seed", range(3))
def test_any_broken_group_ends_with_one_primary_and_no_write_lost_or_is_refused(seed):
    chance, planned = random.Random(seed), 0
    for _ in range(1000):
        servers = broken_group(chance)
        roles, live = roles_in(servers, chance), {name: each for name, each in servers.items() if each.is_up}
        # A replica that follows a primary without a link is about to copy it, whatever remedis does.
        sources = [name for name, each in live.items() if each.is_linked or not each.primary]
        is_doomed = any(not each.is_linked and each.primary in sources for each in live.values())
        if not live or is_doomed:
            continue
        chosen = evident_primary(roles, None) or chance.choice([name for name in live if not live[name].is_linked])
        held = {write for each in live.values() for write in each.writes}
        try:
            plan = plan_one_primary(roles, chosen)
        except UnsafeChange:
            assert held
            assert not live[chosen].writes
            continue
        planned += bool(plan)
        assert live[chosen].writes or not held
        archive = carry_out(plan, live)
        assert [name for name, each in live.items() if not each.primary] == [chosen]
        assert all(each.writes == live[chosen].writes for each in live.values())
        assert held <= archive | set(live[chosen].writes)
    assert planned > 300


def test_a_replica_is_promoted_unasked_only_if_it_has_every_write():
    chance, promoted = random.Random(1), 0
    for _ in range(3000):
        servers = broken_group(chance)
        roles, live = roles_in(servers, chance), [each for each in servers.values() if each.is_up]
        if live and (chosen := evident_primary(roles, None)) and servers[chosen].primary:
            promoted += 1
            assert roles[chosen].priority
            assert all(set(each.writes) <= set(servers[chosen].writes) for each in live)
    assert promoted > 300
