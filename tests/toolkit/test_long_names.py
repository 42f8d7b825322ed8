"""Long names of keys, fields and members do not make a nearly full cache evict, nor a task on it crawl."""

from contextlib import closing

import pytest

from remedis.keyspace.cluster import slot_of
from remedis.sandbox.incidents import fill, load_small_keys
from remedis.server.session import Session
from remedis.toolkit.groups.slots.nodes import list_keys
from tests.support.cleanup import run
from tests.support.cli import remedis
from tests.support.servers import calls, client

PADDING = b"n" * 1000
COUNT = 3000
ROOM = 500_000
ADD = {
    "hash": (("HSET", "k"), lambda number: (b"%d" % number + PADDING, 1)),
    "set": (("SADD", "k"), lambda number: (b"%d" % number + PADDING,)),
    "zset": (("ZADD", "k"), lambda number: (number, b"%d" % number + PADDING)),
}


def leave_little_room(server):
    """Make the server a cache with `ROOM` bytes free, and return a client of it."""
    db = client(server)
    if server.client.setting("latency-tracking"):  # the first use of each command would take 25 KB
        db.config_set("latency-tracking", "no")
    server.client.close()  # its buffers have grown, and would shrink later
    db.config_set("maxmemory-policy", "allkeys-lru")
    db.config_set("maxmemory", db.info("memory")["used_memory"] + ROOM)
    return db


def completed(words, sandbox):
    """Return a command's words, with a new server for `--to` and a new file for `--archive`."""
    if words.endswith("--to"):
        return [*words.split(), sandbox.server().url]
    return [*words.split(), *([sandbox.folder / "saved.ndjson"] if words.endswith("--archive") else [])]


@pytest.mark.parametrize(
    "words",
    [
        "bigkeys",
        "doctor",
        "delete --match page:* --check",
        "delete --match page:* --archive",
        "delete --match page:* --type string",
        "copy --match page:* --to",
        "compare --match page:* --to",
    ],
)
def test_long_names_of_keys(sandbox, server, words):
    load_small_keys(server, COUNT, b"page:%d" + PADDING)
    db = leave_little_room(server)
    task, *flags = completed(words, sandbox)
    outcome = run(task, server, *flags)
    assert outcome.code in (0, 3), outcome.text
    assert db.info("stats")["evicted_keys"] == 0


@pytest.mark.parametrize("kind", ADD)
@pytest.mark.parametrize(
    "words",
    [
        "copy --key k --to",
        "delete --key k --archive",
        "trim --key k --drop-matching 1*",
        "split --key k --into k:* --layout buckets --buckets 7 --check --allow-touch",
    ],
)
def test_long_names_of_fields_and_members(sandbox, server, kind, words):
    prefix, element = ADD[kind]
    fill(server, prefix, COUNT, element)
    load_small_keys(server, 1000)
    db = leave_little_room(server)
    task, *flags = completed(words, sandbox)
    outcome = run(task, server, *flags)
    assert outcome.code == (1 if task == "split" else 0), outcome.text  # a split has no room for its targets
    assert db.info("stats")["evicted_keys"] == 0


def test_long_names_in_the_slots_of_a_rebalance(sandbox):
    source, target = sandbox.cluster(primaries=2)
    tags = [tag for tag in (b"{%d}" % number for number in range(20)) if slot_of(tag) < 8192][:3]
    for tag in tags:
        load_small_keys(source, COUNT // 3, tag + b"%d" + PADDING)
    db = leave_little_room(source)
    outcome = remedis(
        "rebalance", "--url", source.url, "--drain", f"127.0.0.1:{source.port}", "--method", "classic", "--yes"
    )
    assert outcome.code == 0, outcome.text
    assert db.info("stats")["evicted_keys"] == 0
    assert target.call("DBSIZE") == COUNT


def test_a_reply_that_no_smaller_batch_would_shorten_leaves_batches_large(server):
    server.client.pipeline([("XADD", "k", "*", "f", "v")] * COUNT)
    server.client.pipeline([("XGROUP", "CREATE", "k", b"%d" % number + PADDING, "$") for number in range(150)])
    db = leave_little_room(server)
    run("trim", server, "--key", "k", "--keep-last", "10", "--budget", "50ms")
    assert db.xlen("k") == 10
    assert calls(server)["xinfo" if server.client.release.version < (7,) else "xinfo|groups"] < 100


def test_empty_slots_of_a_full_cache_are_not_listed_one_by_one(sandbox):
    source, _ = sandbox.cluster(primaries=2)
    leave_little_room(source)
    with closing(Session()) as session:
        server = session.connect(source.client.endpoint)
        server.connect()
        before = calls(source)["time"]  # a request has two
        list_keys(server, range(64), 100)
    assert calls(source)["time"] - before < 20
