"""Keys that even UNLINK frees on the command thread."""

import pytest

from remedis.sandbox.incidents import fill
from tests.support.cleanup import run
from tests.support.exact import compare, copy
from tests.support.proxy import Proxy
from tests.support.servers import calls, client

pytestmark = pytest.mark.slow

PENDING = 101_000
CONSUMERS = 15_000  # enough for 1 MB on every server
HUGE = bytes(2**20)
REPLACE = ("--key", "k", "--replace", "--yes")


@pytest.fixture
def target(sandbox):
    return sandbox.server()


def load_dead_group(db, *, beside, entries=1000):
    """Make the stream `k`, whose group `m` has acknowledged nothing, with a healthy group of the name `beside`."""
    db.xgroup_create("k", "m", 0, mkstream=True)
    db.eval("for i = 1, ARGV[1] do redis.call('XADD', 'k', '*', 'f', 'v') end", 0, PENDING)
    db.eval("redis.call('XREADGROUP', 'GROUP', 'm', 'w', 'STREAMS', 'k', '>')", 0)
    db.xtrim("k", maxlen=entries, approximate=False)
    db.xgroup_create("k", beside, "$")


def load_consumers(db, *, pending=0):
    db.xgroup_create("k", "g", 0, mkstream=True)
    db.eval("for i = 1, 1000 do redis.call('XADD', 'k', '*', 'f', 'v') end", 0)
    db.eval("for i = 1, ARGV[1] do redis.call('XGROUP', 'CREATECONSUMER', 'k', 'g', 'w' .. i) end", 0, CONSUMERS)
    if pending:
        db.xreadgroup("g", "w1", {"k": ">"}, count=pending)


def load_few_huge(db, kind):
    for number in range(34):
        value = b"%d" % number + HUGE
        words = {"hash": ("HSET", "k", number), "set": ("SADD", "k"), "zset": ("ZADD", "k", 0), "list": ("RPUSH", "k")}
        db.execute_command(*words.get(kind, ("XADD", "k", "*", "f")), value)


def freed_lazily(db):
    memory = db.info("memory")
    return memory["lazyfreed_objects"] + memory["lazyfree_pending_objects"]


@pytest.mark.parametrize("how", ["auto", "chunks", "archive"])
def test_a_dead_group_that_the_server_overlooks_keeps_its_stream_whole(server, db, tmp_path, how):
    load_dead_group(db, beside="a")
    flags = ("--key", "k", *(("--archive", tmp_path / "a.ndjson") if how == "archive" else ("--method", how)))
    refused = run("delete", server, *flags)
    assert refused.code == 1
    assert "101,000 pending entries" in refused.findings["would-stall"]["message"]
    assert db.xlen("k") == 1000


@pytest.mark.parametrize(("beside", "entries"), [("z", 1000), ("a", PENDING)], ids=["first group", "many nodes"])
def test_a_dead_group_that_goes_in_the_background_needs_no_flag(server, db, beside, entries):
    load_dead_group(db, beside=beside, entries=entries)
    assert run("delete", server, "--key", "k").code == 0
    assert freed_lazily(db) == 1


def test_many_consumers_are_sized_once_and_keep_their_stream(server, db):
    load_consumers(db)
    with Proxy(server) as proxy:
        sized = proxy.before("SAMPLES", lambda: None, at=range(1, 100))
        refused = run("delete", proxy, "--key", "k")
    assert sized.fired == 1
    assert "15,000 consumers" in refused.findings["would-stall"]["message"]
    assert run("delete", server, "--key", "k", "--allow-stall").code == 0
    assert db.dbsize() == 0


@pytest.mark.parametrize("task", ["delete", "copy", "compare"])
def test_many_consumers_are_listed_only_with_the_flag(server, db, target, tmp_path, task):
    load_consumers(db, pending=100)
    if task == "compare":
        load_consumers(client(target))
    start = {
        "delete": lambda *flags: run("delete", server, "--archive", tmp_path / "a.ndjson", *flags),
        "copy": lambda *flags: copy(server, target, *flags),
        "compare": lambda *flags: compare(server, target, *flags),
    }[task]
    refused = start("--key", "k")
    assert "listing the 15,000 consumers" in refused.findings["would-stall"]["message"]
    assert "xinfo|consumers" not in calls(server)
    assert db.xlen("k") == 1000
    assert "would-stall" not in start("--key", "k", "--allow-stall").findings


@pytest.mark.parametrize("old", ["hash", "list", "dead group"])
def test_replacing_a_key_that_is_freed_in_one_piece_needs_the_flag(server, db, target, old):
    db.set("k", "new")
    if old == "dead group":
        load_dead_group(client(target), beside="a")
    else:
        load_few_huge(client(target), old)
    if server.client.keeps_idle_times:  # else a check reads no key
        assert "would-stall" in copy(server, target, *REPLACE, "--check").findings
    assert copy(server, target, *REPLACE).code == 1
    assert "unlink" not in calls(target)
    assert copy(server, target, *REPLACE, "--allow-stall").code == 0
    assert client(target).get("k") == b"new"


def test_replacing_a_long_list_needs_no_flag(server, db, target):
    db.set("k", "new")
    fill(target, ("RPUSH", b"k"), 5000, lambda _: (bytes(8000),))
    assert copy(server, target, *REPLACE).code == 0


@pytest.mark.parametrize("kind", ["hash", "set", "zset", "list", "stream"])
def test_a_big_draft_that_is_given_up_is_freed_in_the_background(server, db, target, kind):
    load_few_huge(db, kind)
    theirs = client(target)
    with Proxy(target) as proxy:
        proxy.before("k:remedis-draft", lambda: theirs.set("k", "theirs"))
        assert "conflict" in copy(server, proxy, "--key", "k").findings
    assert theirs.keys() == [b"k"]
    assert freed_lazily(theirs) == 1


@pytest.mark.parametrize("archived", [False, True], ids=["plain", "archived"])
def test_a_set_that_is_scanned_in_one_piece_still_goes_in_batches(sandbox, tmp_path, archived):
    server = sandbox.server("set-max-intset-entries 100000")
    fill(server, ("SADD", b"k"), 6000, lambda number: (number,))
    flags = ("--key", "k", "--drop-matching", "*[1-9]", *["--archive", tmp_path / "a.ndjson"] * archived)
    if server.client.keeps_idle_times:  # else a check reads no key
        assert run("trim", server, *flags, "--check").result["counts"]["elements"] == 5400
    server.call("CONFIG", "RESETSTAT")
    assert run("trim", server, *flags).result["counts"]["elements"] == 5400
    assert client(server).scard("k") == 600
    assert calls(server)["srem"] > 5
    assert calls(server)["sscan"] == 1


@pytest.mark.parametrize("intset", [0, 100_000], ids=["table", "intset"])
def test_a_lost_request_skips_nothing_when_the_application_removes_members_too(sandbox, intset):
    server = sandbox.server(f"set-max-intset-entries {intset}")
    fill(server, ("SADD", b"k"), 3000, lambda number: (number,))
    with Proxy(server) as proxy:
        proxy.cut_before("SREM", then=lambda: server.call("SREM", "k", *range(0, 1000, 10)))
        assert run("trim", proxy, "--key", "k", "--drop-matching", "*[1-9]").code == 0
    assert client(server).scard("k") == 200


def test_method_unlink_frees_a_few_huge_elements_only_with_the_flag(server, db):
    load_few_huge(db, "hash")
    flags = ("--key", "k", "--method", "unlink")
    assert "would-stall" in run("delete", server, *flags).findings
    assert db.hlen("k") == 34
    assert run("delete", server, *flags, "--allow-stall").code == 0


def test_a_big_value_of_a_module_is_freed_only_with_the_flag(server, db):
    if not server.client.offers("vadd"):
        pytest.skip("this server has no module type")
    for number in range(34):
        server.call("VADD", "k", "VALUES", 2, 1, number, b"%d" % number + HUGE)
    server.call("VADD", "small", "VALUES", 2, 1, 2, "a")
    assert "would-stall" in run("delete", server, "--match", "*").findings
    assert db.keys() == [b"k"]
    assert run("delete", server, "--key", "k", "--allow-stall").code == 0


def test_a_big_value_of_a_module_is_replaced_only_with_the_flag(server, db, target):
    if not target.client.offers("vadd"):
        pytest.skip("this server has no module type")
    for number in range(34):
        target.call("VADD", "k", "VALUES", 2, 1, number, b"%d" % number + HUGE)
    db.set("k", "new")
    assert "would-stall" in copy(server, target, *REPLACE).findings
    assert copy(server, target, *REPLACE, "--allow-stall").code == 0
    assert target.call("GET", "k") == b"new"


def test_undo_takes_the_flag_that_its_refusal_advises(server, db, tmp_path):
    db.set("k", HUGE * 34)
    deleted = run("delete", server, "--key", "k", "--archive", tmp_path / "a.ndjson", "--allow-stall").json["run"]
    assert "add --allow-stall" in run("undo", server, deleted).text
    assert run("undo", server, deleted, "--allow-stall").code == 0
    assert db.strlen("k") == len(HUGE) * 34


def test_a_group_of_a_big_stream_is_dropped_without_the_flag(server, db):
    load_few_huge(db, "stream")
    db.xgroup_create("k", "g", "$")
    assert run("trim", server, "--key", "k", "--drop-group", "g").code == 0
    assert db.xinfo_groups("k") == []
