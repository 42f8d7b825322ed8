import csv
import json
import random
import time
import tracemalloc

import pytest

from remedis.core.errors import UsageError
from remedis.core.text import parse_name
from remedis.rdb.dump import Dump
from remedis.sandbox.incidents import load_small_keys
from tests.support.cli import ROOT, remedis
from tests.support.dumps import load_variety, mutate
from tests.support.servers import client

PUBLIC = ROOT.parent / "shared/rdb"
EXPECTED = json.loads((PUBLIC / "expected.json").read_text()) if PUBLIC.is_dir() else {}
public = pytest.mark.skipif(not EXPECTED, reason="the public dumps are not in ../shared/rdb")
LENGTHS = {"string": "STRLEN", "list": "LLEN", "set": "SCARD", "hash": "HLEN", "zset": "ZCARD", "stream": "XLEN"}


def report(dump, tmp_path, min_size=0):
    outcome = remedis("bigkeys", "--rdb", dump, "--min-size", min_size, "--csv", tmp_path / "keys.csv", "--json")
    assert outcome.code in (0, 3), outcome.text
    with (tmp_path / "keys.csv").open(newline="") as file:
        return outcome, {(int(row["database"]), parse_name(row["key"])): row for row in csv.DictReader(file)}


@public
@pytest.mark.parametrize("name", [name for name, keys in EXPECTED.items() if keys is not None])
def test_a_public_dump_holds_what_a_server_finds_in_it(name, tmp_path):
    _, rows = report(PUBLIC / name, tmp_path)
    now = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())
    found = {
        where: (row["type"].replace("sortedset", "zset"), int(row["num_elements"]))
        for where, row in rows.items()
        if not row["expiry"] or row["expiry"] > now
    }
    assert found == {
        (key["db"], key["key"].encode() if "key" in key else bytes.fromhex(key["key_hex"])): (
            key["type"],
            key["length"],
        )
        for key in EXPECTED[name]
    }


@public
@pytest.mark.parametrize("name", [name for name, keys in EXPECTED.items() if keys is None])
def test_a_public_dump_that_no_plain_server_loads(name):
    outcome = remedis("bigkeys", "--rdb", PUBLIC / name, "--min-size", 0)
    assert outcome.code == (2 if "chksum" in name else 0), outcome.text
    assert ("checksum" in outcome.err) == ("chksum" in name)
    assert ("newer than" in outcome.text) == ("future" in name)


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru", "allkeys-lfu"])
def test_a_real_dump_has_the_servers_keys_and_nearly_its_sizes(sandbox, tmp_path, policy):
    server = sandbox.server(f"maxmemory-policy {policy}")
    load_variety(server, 20_000 if policy == "noeviction" else 600)
    load_small_keys(server, 100)
    server.call("SAVE")
    server.restart()
    _, rows = report(server.folder / "dump.rdb", tmp_path)
    assert rows.keys() == {(db, key) for db in (0, 5) for key in client(server, db).scan_iter(count=1000)}
    ratios = {}
    for (db, key), row in rows.items():
        connection = client(server, db)
        if command := LENGTHS.get(kind := connection.type(key).decode()):
            assert row["type"] == kind.replace("zset", "sortedset")
            assert int(row["num_elements"]) == connection.execute_command(command, key), key
        assert bool(row["expiry"]) == (connection.ttl(key) > 0)
        if (size := connection.memory_usage(key, samples=0)) > 200_000 and policy == "noeviction":
            ratios[key] = round(int(row["size_in_bytes"]) / size, 3)
    assert {key: ratio for key, ratio in ratios.items() if not 0.9 < ratio < 1.1} == {}
    assert rows[0, b"small:numbers"]["len_largest_element"] == "20000"
    # The quick path for small keys must see what the careful one does.
    quick, careful = (report(server.folder / "dump.rdb", tmp_path, size)[0].result["counts"] for size in ("1mb", 0))
    assert quick["keys"] == careful["keys"]
    assert quick["bytes"] == careful["bytes"]


def test_lists_of_even_and_uneven_elements_have_their_length_and_their_largest(server, db, tmp_path):
    chance = random.Random(1)
    lists = {}
    for length in (1, 2, 36, 63, 64, 125, 126, 300, 4095, 4096):
        even = [length] * 40
        lists[b"even:%d" % length] = even
        lists[b"same-sum:%d" % length] = [*even, length - 1, length + 1]
        lists[b"uneven:%d" % length] = [length, *(chance.randrange(2 * length) for _ in even)]
    for key, lengths in lists.items():
        db.rpush(key, *(b"x" * length for length in lengths))
    server.call("SAVE")
    _, rows = report(server.folder / "dump.rdb", tmp_path)
    found = {key: (int(row["num_elements"]), int(row["len_largest_element"])) for (_, key), row in rows.items()}
    assert found == {key: (len(lengths), max(lengths)) for key, lengths in lists.items()}


@pytest.fixture
def dump(server):
    load_variety(server, 200)
    server.call("SAVE")
    return (server.folder / "dump.rdb").read_bytes()


def test_a_bad_file_is_exit_2_with_the_offset_and_the_cause(dump, tmp_path):
    false_length = dump[:9] + b"\x00\x01k\x81" + (2**62).to_bytes(8)
    flipped = dump.replace(b"small:set", b"small:sat")
    for content, cause in [
        (dump[: len(dump) // 2], "truncated"),
        (dump[:-3], "truncated"),
        (false_length, "truncated"),
        (flipped, "checksum"),
        (b"", "empty"),
        (b"\x1f\x8b\x08 and so on", "gunzip"),
        (b"not a dump at all", "not an RDB file"),
    ]:
        (tmp_path / "bad.rdb").write_bytes(content)
        outcome = remedis("bigkeys", "--rdb", tmp_path / "bad.rdb", "--csv", tmp_path / "keys.csv")
        assert outcome.code == 2, outcome.text
        assert cause in outcome.err, outcome.text
        assert "at offset" in outcome.err, outcome.text
        assert not (tmp_path / "keys.csv").exists()


def test_a_mutated_dump_is_refused_without_a_crash_or_a_big_allocation(server, tmp_path):
    load_variety(server, 8)
    server.call("SAVE")
    dump, chance, peak = (server.folder / "dump.rdb").read_bytes(), random.Random(7), 0
    for case in range(150):
        if (content := mutate(dump, chance)) == dump or content[:9] != dump[:9]:
            continue
        (tmp_path / "fuzz.rdb").write_bytes(content)
        with (tmp_path / "fuzz.rdb").open("rb") as file:
            reader = Dump(file, "fuzz.rdb")
            tracemalloc.start()
            try:
                list(reader.pages(0 if case % 2 else 2**20))
                assert reader.warnings, "damage went unnoticed"
            except UsageError as refusal:
                assert "at offset" in str(refusal)
            finally:
                peak = max(peak, tracemalloc.get_traced_memory()[1])
                tracemalloc.stop()
    assert peak < 8 * 2**20
