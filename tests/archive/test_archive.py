import base64
import fcntl
import json
import os
import random
import resource
import zlib
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remedis.archive.format import ArchiveSource, Batch
from remedis.archive.reader import open_for_reading
from remedis.archive.writer import open_for_writing
from remedis.core.errors import Failure
from remedis.sandbox.servers import Sandbox
from tests.faults.victim import Victim
from tests.support.cleanup import (
    EXPIRES_AT,
    archived_items,
    either_way,
    groups_of,
    launch,
    load_awkward_keys,
    load_collections,
    load_list,
    numbers,
    run,
)
from tests.support.cli import Dialogue, finish
from tests.support.proxy import EVERY, Proxy
from tests.support.servers import client, snapshot, value_of

MATRIX = [program for program in os.environ.get("REMEDIS_MATRIX", "").split(os.pathsep) if program]


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "saved.ndjson"


def everything(db):
    streams = list(db.scan_iter(_type="stream"))
    ids = {key: db.xinfo_stream(key)["last-generated-id"] for key in streams}
    return snapshot(db), ids, {key: groups_of(db, key) for key in streams}


@either_way
def test_every_type_comes_back_as_it_was(sandbox, archive, lines):
    load_awkward_keys(server := sandbox.server(*lines))
    before = everything(db := client(server))
    deleted = run("delete", server, "--match", "*", "--archive", archive)
    assert deleted.code == 0
    assert deleted.result["counts"]["keys"] == len(before[0])
    assert db.dbsize() == 0
    restored = run("restore", server, "--archive", archive)
    assert restored.code == 0
    assert restored.result["counts"]["keys"] == len(before[0])
    assert everything(db) == before
    for key in ("list", "stream", "odd:hash", "odd:number", "odd:blob"):
        assert db.time()[0] * 1000 + db.pttl(key) == pytest.approx(EXPIRES_AT, abs=10_000)
    assert run("restore", server, "--archive", archive).result["status"] == "ok"


@pytest.mark.parametrize("program", MATRIX or [pytest.param("", marks=pytest.mark.skip("REMEDIS_MATRIX is not set"))])
def test_an_archive_restores_into_another_version(server, db, archive, program):
    load_awkward_keys(server)
    before = everything(db)
    assert run("delete", server, "--match", "*", "--archive", archive).code == 0
    with Sandbox(program) as elsewhere:
        assert run("restore", other := elsewhere.server(), "--archive", archive).code == 0
        assert everything(client(other)) == before


@pytest.mark.parametrize(
    ("key", "goal"),
    [
        ("list", ("--keep-first", 100)),
        ("list", ("--keep-last", 100)),
        ("zset", ("--keep-highest", 100)),
        ("zset", ("--keep-lowest", 100)),
        ("zset", ("--drop-below", 100)),
        *((key, ("--drop-matching", "m1*")) for key in ("hash", "set", "zset")),
    ],
)
def test_what_is_trimmed_rejoins_its_key(server, db, archive, key, goal):
    load_collections(server, 1500)
    before = value_of(db, key)
    removed = run("trim", server, "--key", key, *goal, "--archive", archive).result["counts"]["elements"]
    assert len(archived_items(archive)) == removed == 1500 - len(value_of(db, key)) > 0
    assert run("restore", server, "--archive", archive).code == 0
    assert value_of(db, key) == before


def test_field_ttls_are_kept_and_an_expired_field_is_not_missed(server, db, archive):
    if not server.client.offers("hpexpireat"):
        pytest.skip("this server has no TTLs for hash fields")
    load_collections(server, 1000)
    db.hset("small", mapping={"m1": 1, "m2": 2, "brief": 3})
    for key in ("hash", "small"):
        server.call("HPEXPIREAT", key, EXPIRES_AT, "FIELDS", 1, "m1")
    with Proxy(server) as proxy:
        proxy.before("HPEXPIRETIME", lambda: db.hpexpire("small", 1000, "brief"))
        assert run("delete", proxy, "--key", "small", "--key", "hash", "--archive", archive).code == 0
    db.blpop(["nothing"], 1.1)
    assert run("restore", server, "--archive", archive).code == 0
    for key in ("hash", "small"):
        assert server.call("HPEXPIRETIME", key, "FIELDS", 3, "m1", "m2", "brief") == [EXPIRES_AT, -1, -2]
    assert run("restore", server, "--archive", archive).result["status"] == "ok"


def test_an_archive_is_private_json_lines_with_the_documented_checksum(server, db, archive):
    db.rpush("log", "plain", b"\xff", "kept")
    assert run("trim", server, "--key", "log", "--keep-last", 1, "--archive", archive).code == 0
    checksum, records = 0, []
    for line in archive.read_bytes().splitlines():
        records.append(json.loads(line))
        checksum = zlib.crc32(line.rpartition(b',"crc":')[0], checksum)
        assert records[-1]["crc"] == f"{checksum:08x}"
    assert [record["record"] for record in records] == ["header", "run", "source", "batch", "settled", "end"]
    assert records[3]["items"] == ["plain", {"base64": base64.b64encode(b"\xff").decode()}]
    assert archive.stat().st_mode & 0o777 == 0o600


def test_a_check_makes_no_file_and_a_run_with_no_work_adds_nothing(server, archive):
    load_list(server, 10)
    flags = ("--key", "log", "--keep-last", 1, "--archive", archive)
    assert run("trim", server, *flags, "--check").result["status"] == "changed"
    assert not archive.exists()
    run("trim", server, *flags)
    saved = archive.read_bytes()
    assert run("trim", server, *flags).result["status"] == "ok"
    assert archive.read_bytes() == saved


@pytest.mark.slow
@pytest.mark.parametrize("value", [lambda n: b"%d" % n, lambda n: b"same"], ids=["distinct", "all alike"])
def test_a_run_cut_at_any_byte_loses_and_repeats_nothing(server, db, archive, value):
    """A kill leaves a start of the file, and a server that has lost the batches up to one that is whole in it."""
    values = [value(number) for number in range(60)]
    db.rpush("log", *values)
    flags = ("--key", "log", "--keep-last", 5, "--archive", archive, "--budget", "50ms")
    run("trim", server, *flags)
    whole, chance, states, gone, start = archive.read_bytes(), random.Random(1), [], 0, 0
    for line in whole.splitlines(keepends=True):
        end = start + len(line)
        states += [(size, gone) for size in (chance.randrange(start, end - 1), end - 1, end)]
        if leaving := json.loads(line).get("count"):
            states.append((end, gone := gone + leaving))
        start = end
    for size, gone in states:
        archive.write_bytes(whole[:size])
        db.pipeline().delete("log").rpush("log", *values[gone:]).execute()
        assert run("trim", server, *flags).code == 0
        assert [item.encode() for item in archived_items(archive)] + db.lrange("log", 0, -1) == values, size
        assert run("restore", server, "--archive", archive, "--state-dir", archive.parent / f"{size}-{gone}").code == 0
        assert db.lrange("log", 0, -1) == values, size


@pytest.mark.slow
def test_a_full_disk_stops_the_removal(server, db, archive):
    load_list(server, 30_000)
    flags = ("--key", "log", "--archive", archive)
    full = finish(
        launch("delete", server, *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (90_000,) * 2))
    )
    assert full.code == 1
    assert "make room" in full.result["message"]
    assert 0 < db.llen("log") < 30_000
    assert [item.encode() for item in archived_items(archive)] + db.lrange("log", 0, -1) == numbers(0, 30_000)
    assert run("delete", server, *flags).code == run("restore", server, "--archive", archive).code == 0
    assert db.lrange("log", 0, -1) == numbers(0, 30_000)


def test_a_disk_that_is_full_before_the_archive_has_its_end_fails_the_run(server, db, archive):
    db.set("key", os.urandom(500_000))  # so that the archive outgrows the files of the state folder
    flags = ("--key", "key", "--archive", archive, "--allow-stall")
    run("delete", server, *flags)
    archive.write_bytes(archive.read_bytes()[:-1])
    size = archive.stat().st_size - 10
    full = finish(
        launch("delete", server, *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size,) * 2))
    )
    assert full.code == 1
    assert "make room" in full.text


def test_a_rerun_at_a_prompt_ends_an_archive_when_nothing_is_left_to_remove(server, db, archive, state_dir):
    db.set("key", "value")
    flags = ("--key", "key", "--archive", archive)
    run("delete", server, *flags)
    archive.write_bytes(archive.read_bytes()[:-1])
    assert Dialogue("delete", *flags, "--url", server.url, "--state-dir", state_dir).answer("y").code == 0
    assert run("restore", server, "--archive", archive).code == 0


CHANGES = {
    "string": ("UNLINK", lambda db: db.set("string", "new")),
    "list": ("LTRIM", lambda db: db.lpush("list", "new")),
    "hash": ("HDEL", lambda db: db.hset("hash", mapping={"m1": "new", "late": 1})),
    "set": ("SREM", lambda db: db.sadd("set", "new")),
    "zset": ("ZREMRANGEBYRANK", lambda db: db.zadd("zset", {"m1": 99, "new": -1})),
    "stream": ("UNLINK", lambda db: db.xadd("stream", {"n": "new"}, "99-0")),
}


@either_way
def test_a_change_just_before_the_removal_is_archived_too(sandbox, archive, lines):
    load_collections(server := sandbox.server(*lines), 5)
    (db := client(server)).set("string", "old")
    latest = {}
    with Proxy(server) as proxy:
        for key, (write, change) in CHANGES.items():
            change(mirror := _copy(db, client(server, 1), key))
            latest[key] = value_of(mirror, key)
            rule = proxy.before(write, lambda change=change: change(db))
            assert run("delete", proxy, "--key", key, "--archive", archive).code == 0
            assert rule.fired == 1
            assert db.exists(key) == 0
    assert run("restore", server, "--archive", archive).code == 0
    assert {key: value_of(db, key) for key in CHANGES} == latest


def _copy(source, target, key):
    target.restore(key, 0, source.dump(key))
    return target


def test_a_key_that_never_holds_still_is_left_in_place(server, db, archive):
    db.set("hot", 0)
    with Proxy(server) as proxy:
        rule = proxy.before("UNLINK", lambda: db.incr("hot"), EVERY)
        outcome = run("delete", proxy, "--key", "hot", "--archive", archive)
    assert outcome.code == 1
    assert list(outcome.findings) == ["too-busy"]
    assert int(db.get("hot")) == rule.fired
    assert archived_items(archive) == []


@either_way
def test_a_list_that_is_pushed_to_is_archived_in_order(sandbox, archive, lines):
    load_list(server := sandbox.server(*lines), 3000)
    db, following = client(server), count(3000)
    with Proxy(server) as proxy:
        proxy.before("LTRIM", lambda: db.rpush("log", next(following)), range(1, 12, 2))
        assert run("trim", proxy, "--key", "log", "--keep-last", 50, "--archive", archive).code == 0
    assert [item.encode() for item in archived_items(archive)] + db.lrange("log", 0, -1) == numbers(0, next(following))
    assert 50 <= db.llen("log") <= 51


def test_a_type_that_cannot_be_archived_stays_and_is_reported(server, db, archive):
    if not server.client.offers("vadd"):
        pytest.skip("this server has no module type")
    server.call("VADD", "vectors", "VALUES", 2, 1, 2, "a")
    db.set("plain", 1)
    outcome = run("delete", server, "--match", "*", "--archive", archive)
    assert outcome.code == 1
    assert outcome.findings["cannot-archive"]["subject"] == "vectors"
    assert db.keys() == [b"vectors"]


def _lines(change):
    return lambda data: b"".join(change(data.splitlines(keepends=True)))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data.replace(b'"77"', b'"78"'), "damaged at line"),
        (_lines(lambda lines: lines[:2] + lines[4:]), "damaged at line 3"),
        (_lines(lambda lines: lines + lines), "damaged at line"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line endings"),
        (lambda data: data.replace(b'"version":2', b'"version":3'), "newer remedis"),
        (lambda data: b"my notes", "not a remedis archive"),
        (lambda data: data[:-1] + b"x", "damaged at line"),
    ],
    ids=["a changed digit", "lost lines", "twice over", "CRLF", "a newer format", "another file", "the last byte"],
)
def test_a_damaged_file_is_neither_restored_nor_added_to(server, db, archive, damage, words):
    load_list(server, 200)
    run("delete", server, "--key", "log", "--archive", archive)
    archive.write_bytes(damaged := damage(archive.read_bytes()))
    db.set("other", 1)
    for refused in (
        run("restore", server, "--archive", archive),
        run("delete", server, "--key", "other", "--archive", archive),
    ):
        assert refused.code == 2, refused.err
        assert words in refused.err, refused.err
    assert db.keys() == [b"other"]
    assert archive.read_bytes() == damaged


def test_an_archive_that_cannot_be_written_is_refused_at_the_start(server, db, archive):
    db.set("key", 1)
    with archive.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        for path, words in [
            (archive, "another remedis run"),
            (archive.parent, "not a plain file"),
            (archive / "x", "no folder"),
        ]:
            refused = run("delete", server, "--key", "key", "--archive", path)
            assert refused.code == 2
            assert words in refused.err
            assert db.dbsize() == 1


names = st.binary(max_size=12) | st.text(max_size=8).map(str.encode) | st.just(b',"items":')
batches = st.builds(
    Batch,
    key=names,
    type=st.just("hash"),
    length=st.integers(0, 2**40),
    items=st.lists(st.lists(names, min_size=2, max_size=2), max_size=4),
    expires_at=st.none() | st.integers(1, 2**62),
    empties=st.booleans(),
)


def _write(folder, saved):
    with open_for_writing(path := Path(folder) / "archive", "a-run") as writer:
        writer.settle(dict.fromkeys(writer.save(saved, "host", ArchiveSource(), 0, "trim"), True))
    return path


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(batches, min_size=1, max_size=4))
def test_any_batch_reads_back_as_it_was_written(saved):
    with TemporaryDirectory() as folder, open_for_reading(_write(folder, saved)) as reader:
        parts = sorted(part for entry in reader.entries(["host"], 0) for part in entry.parts + entry.older)
        assert [reader.batch(part) for part in parts] == saved


@settings(max_examples=60)
@given(batches, st.data())
def test_any_flipped_bit_is_noticed(batch, data):
    with TemporaryDirectory() as folder:
        content = bytearray((path := _write(folder, [batch])).read_bytes())
        content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
        path.write_bytes(content)
        with pytest.raises(Failure), open_for_reading(path):
            pass


@pytest.mark.any_server
@pytest.mark.parametrize("mishap", [Path.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "truncated"])
def test_nothing_more_is_removed_once_the_archive_is_taken_away(server, db, archive, state_dir, mishap):
    db.rpush("log", *range(5000))
    words = ["delete", "--url", server.url, "--key", "log", "--archive", archive, "--state-dir", state_dir, "--yes"]
    victim = Victim(words, {1}, only=b"LTRIM")
    assert victim.halts()
    mishap(archive)
    victim.resume()
    victim.halts()
    outcome = victim.outcome()
    assert outcome.code == 1
    assert "moved, deleted or changed" in outcome.text
    assert db.llen("log") > 4800
