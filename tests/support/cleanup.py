"""Data and shortcuts for the tests of trim, delete, expire and restore."""

import json
import time

import pytest

from remedis.sandbox.incidents import fill
from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis, start
from tests.support.servers import client

NO_SCRIPTS = 'rename-command EVAL ""'
either_way = pytest.mark.parametrize("lines", [(), (NO_SCRIPTS,)], ids=["scripts", "no scripts"])
EXPIRES_AT = int(time.time()) // 10 * 10_000 + 86_400_000  # far from where a snapshot's rounding tips
SCORES = [0.1, 1 / 3, -0.0, 5e-324, 1.7976931348623157e308, 2.0**53 + 2, float("inf"), float("-inf")]


def run(task, where, *flags):
    return remedis(task, "--url", where.url, "--yes", "--json", *flags)


def launch(task, where, *flags, **options):
    return start(task, "--url", where.url, "--yes", "--json", *flags, **options)


def numbers(start, stop):
    return [b"%d" % number for number in range(start, stop)]


def load_list(server, size, key=b"log"):
    fill(server, ("RPUSH", key), size, lambda number: (number,))


def load_collections(server, size):
    load_list(server, size, b"list")
    fill(server, ("SADD", b"set"), size, lambda number: (b"m%d" % number,))
    fill(server, ("HSET", b"hash"), size, lambda number: (b"m%d" % number, number))
    fill(server, ("ZADD", b"zset"), size, lambda number: (number / 7, b"m%d" % number))
    server.client.pipeline([("XADD", b"stream", f"{number + 1}-0", "n", number) for number in range(size)])


def load_awkward_keys(server, size=700):
    """Every type, big and small, with what a text format or a careless restore would spoil."""
    load_collections(server, size)
    db, odd = client(server), [b"", b"\xff\x00\r\n", "é\u2028".encode(), b',"items":', b'{"base64":"AA=="}']
    db.rpush(b"odd:\xff\n", *odd, *odd)
    db.rpush("odd:repeats", *[b"same"] * 300)
    db.sadd(b'odd:,"items":[]', *odd)
    db.sadd("odd:integers", *range(400))
    db.hset("odd:hash", mapping=dict(zip(odd, reversed(odd), strict=True)))
    db.zadd("odd:scores", {str(score): score for score in SCORES})
    db.zadd("zset", {str(score): score for score in SCORES})
    db.mset({b"": b"no name", "odd:empty": b"", "odd:number": 7, "odd:blob": bytes(range(256)) * 2500})
    db.xadd("odd:drained", {b"\xff": b"\xfe"}, "5-5")
    db.xdel("odd:drained", "5-5")
    db.xgroup_create("odd:unborn", b"\xff", "$", mkstream=True)
    db.xgroup_create("stream", "late", 0)
    db.xgroup_create("stream", "busy", 0)
    db.xreadgroup("busy", "ann", {"stream": ">"}, count=size - 100)
    db.xreadgroup("busy", b"b\xffb", {"stream": ">"}, count=5)
    db.xack("stream", "busy", "1-0", "3-0")
    db.xclaim("stream", "busy", "cy", 0, ["2-0"])
    for key in ("list", "stream", "odd:hash", "odd:number", "odd:blob"):
        db.pexpireat(key, EXPIRES_AT)


def groups_of(connection, key):
    """Each group's place, and who holds which entry after how many deliveries."""
    return {
        group["name"]: (
            group["last-delivered-id"],
            [
                (entry["message_id"], entry["consumer"], entry["times_delivered"])
                for entry in connection.xpending_range(key, group["name"], "-", "+", 10**6)
            ],
        )
        for group in connection.xinfo_groups(key)
    }


def archived_items(path):
    """The items of the batches that count, read as the format's page says."""
    records = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    kept = {number for record in records if record["record"] == "settled" for number in record["kept"]}
    items = [item for r in records if r["record"] == "batch" and r["n"] not in kept for item in r["items"]]
    for page in (record for record in records if record["record"] == "page"):
        for value in (value for number, value in enumerate(page["items"], page["n"] + 1) if number not in kept):
            if page["type"] in ("hash", "zset"):
                items += map(list, zip(value[::2], value[1::2], strict=True))
            else:
                items += [value] if page["type"] == "string" else value
    return items


def wait_for_line(process, words):
    """Read the process's log up to the first line that holds `words`."""
    for line in process.stderr:
        if words in line:
            return line
    raise AssertionError(f"it ended without saying {words!r}: {process.stdout.read()}")


def hold_midway(server, pause_file, *words):
    """Start a run, and have it wait on the pause file after its first write to `server`."""
    db = client(server)
    db.client_pause(60_000, all=False)
    process = start(*words, "--yes", "--json", "--pause-file", pause_file, "--duty", 100)
    wait_until(lambda: any(c["name"] == "remedis" and "b" in c["flags"] for c in db.client_list()), "it writes")
    pause_file.touch()
    time.sleep(0.15)  # it looks for the file ten times a second
    db.client_unpause()
    wait_for_line(process, "exists")
    return process


def make_idle(server, *keys, days=30):
    db = client(server)
    for key in keys:
        db.restore(key, max(0, db.pttl(key)), db.dump(key), replace=True, idletime=days * 86_400)


def idle_strings(server, *keys):
    client(server).mset(dict.fromkeys(keys, "some text"))
    make_idle(server, *keys)


def left(db):
    return sorted(key.decode() for key in db.scan_iter(count=1000))


def without_bytes(counts):
    return {name: number for name, number in counts.items() if not name.endswith("bytes")}
