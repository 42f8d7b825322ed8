import csv
import re

import pytest

from tests.support.cli import remedis
from tests.support.exact import compare, copy
from tests.support.proxy import Proxy
from tests.support.servers import client

pytestmark = pytest.mark.any_server


@pytest.fixture
def target(sandbox):
    return sandbox.server()


def differences(outcome):
    return {row["key"]: row["what"] for row in outcome.result["tables"]["differences"]}


@pytest.mark.parametrize("size", [20, 1500], ids=["small", "big"])
def test_one_element_is_found_in_either_direction(server, db, target, size, tmp_path):
    for name in ("changed", "extra"):
        db.hset(f"hash:{name}", mapping=dict.fromkeys(range(size), 0))
        db.sadd(f"set:{name}", *range(size))
        db.zadd(f"zset:{name}", {number: number / 3 for number in range(size)})
        db.rpush(f"list:{name}", *range(size))
        db.set(f"string:{name}", b"x" * size * 100)
        server.client.pipeline([("XADD", f"stream:{name}", f"{number + 1}-0", "n", number) for number in range(size)])
    db.mset({"ttl": 1, "type": 1, "gone": 1})
    db.xgroup_create("group", "billing", 0, mkstream=True)
    assert copy(server, target, "--match", "*").code == 0
    assert compare(server, target).code == 0

    other = client(target)
    other.hset("hash:changed", 7, 1)
    other.hset("hash:extra", "new", 1)
    other.srem("set:changed", 7)
    other.sadd("set:extra", "new")
    other.zincrby("zset:changed", 1e-9, 7)
    other.zadd("zset:extra", {"new": 1})
    other.lset("list:changed", 7, "new")
    other.rpush("list:extra", "new")
    other.setrange("string:changed", 1999, "y")
    other.append("string:extra", "y")
    other.xdel("stream:changed", "7-0")
    other.xadd("stream:extra", {"n": 0}, "9999-0")
    other.expire("ttl", 999)
    other.delete("type", "gone")
    other.sadd("type", 1)
    other.set("new", 1)
    other.xgroup_destroy("group", "billing")
    outcome = compare(server, target, "--csv", tmp_path / "all.csv")
    assert outcome.code == 3
    assert differences(outcome) == {
        "hash:changed": "field 7 has another value",
        "hash:extra": "field new is only in the target",
        "set:changed": "member 7 is only in the source",
        "set:extra": "member new is only in the target",
        "zset:changed": "member 7 has another score",
        "zset:extra": "member new is only in the target",
        "list:changed": "differs from index 7 on",
        "list:extra": f"has {size:,} elements in the source, and {size + 1:,} in the target",
        "string:changed": "differs from byte 1,999 on",
        "string:extra": f"has {size * 100:,} bytes in the source, and {size * 100 + 1:,} in the target",
        "stream:changed": "entry 7-0 is only in the source",
        "stream:extra": "entry 9999-0 is only in the target, and 1 more",
        "ttl": "has a TTL only in the target",
        "type": "a string in the source, and a set in the target",
        "gone": "only in the source",
        "new": "only in the target",
        "group": "group billing is only in the source",
    }
    with (tmp_path / "all.csv").open() as file:
        assert {row["key"]: row["what"] for row in csv.DictReader(file)} == differences(outcome)


def test_a_write_that_is_on_its_way_is_no_difference(server, db, target):
    db.set("counter", 2)
    client(target).set("counter", 1)
    with Proxy(target) as proxy:
        proxy.before("GETRANGE", lambda: client(target).set("counter", 2), at=(3,))
        assert compare(server, proxy).code == 0


@pytest.mark.parametrize(("followed", "code"), [(True, 0), (False, 3)])
def test_a_key_that_never_rests_differs_only_if_the_other_side_stands_still(server, db, target, followed, code):
    db.set("counter", 100)
    client(target).set("counter", 0)
    with Proxy(target) as proxy:
        proxy.before("GETRANGE", lambda: (db.incr("counter"), followed and client(target).incr("counter")), at=range(9))
        outcome = compare(server, proxy)
    assert outcome.code == code
    assert ("being-written" in outcome.findings) == followed


def test_only_chosen_keys_count_and_every_database_can(server, db, target):
    db.set("a:1", 1)
    client(target).mset({"a:1": 1, "b:1": 1})
    client(target, 3).set("a:2", 1)
    assert compare(server, target, "--match", "a:*").code == 0
    assert differences(compare(server, target, "--key", "b:1")) == {"b:1": "only in the target"}
    rows = compare(server, target, "--match", "a:*", "--db", "all").result["tables"]["differences"]
    assert rows == [{"key": "a:2", "db": 3, "what": "only in the target"}]


def test_a_person_is_shown_what_differs(server, db, target):
    db.set("lonely", 1)
    shown = remedis("compare", "--url", server.url, "--to", target.url).out
    assert re.search(r"lonely +0 +only in the source", shown)
    assert "WHAT" not in remedis("compare", "--url", server.url, "--to", target.url, "--match", "none").out


def test_a_named_key_that_neither_side_has_is_noted(sandbox, server):
    outcome = remedis("compare", "--url", server.url, "--to", sandbox.server().url, "--key", "misspelt", "--json")
    assert outcome.findings["no-such-key"]["subject"] == "misspelt"


@pytest.mark.parametrize("length", [20_000, 10_000])
def test_a_long_list_that_nobody_writes_is_found_to_differ(server, db, target, length):
    db.rpush("cart", *range(20_000))
    client(target).rpush("cart", *range(length))
    client(target).lset("cart", 7777, "other")
    assert differences(compare(server, target)) == {"cart": "differs from index 7,777 on"}


@pytest.mark.any_server
def test_a_pattern_that_chooses_no_key_gets_a_warning(sandbox):
    source, target = sandbox.server(), sandbox.server()
    for server in source, target:
        server.call("SET", "cart:1", "x")
    assert "nothing-compared" in compare(source, target, "--match", "carts:*").text
    assert "nothing-compared" not in compare(source, target, "--match", "cart:*").text
