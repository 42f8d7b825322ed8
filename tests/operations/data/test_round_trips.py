"""Data of every type and encoding arrives exactly, between any two servers and from other people's dumps."""

import json
import os
import shutil
from pathlib import Path

import pytest

from remedis.sandbox.servers import Sandbox
from tests.support.cleanup import EXPIRES_AT, load_awkward_keys
from tests.support.cli import ROOT, remedis
from tests.support.dumps import load_variety
from tests.support.exact import PLAIN_TYPES, compare, copy, exact_snapshot, restore
from tests.support.servers import client, quick_snapshot

PUBLIC_DUMPS = ROOT.parent / "shared" / "rdb"
MATRIX = list(filter(None, os.environ.get("REMEDIS_MATRIX", "").split(os.pathsep)))


def load_everything(server):
    load_variety(server, 600)
    load_awkward_keys(server, 200)
    db = client(server)
    db.pexpireat(b"small:\xff", EXPIRES_AT)
    db.xdel("thin:stream", *(entry_id for entry_id, _ in db.xrange("thin:stream", count=6)[3:]))
    db.xtrim("thin:stream", maxlen=595, approximate=False)  # its group now has pending entries without a message
    db.rpush("long:list", *range(3000))
    db.sadd("long:set", *range(-600, 600))
    db.delete(*(key for key in db.scan_iter() if db.type(key) not in PLAIN_TYPES), "nothing")


def back_up(server, folder):
    server.call("CONFIG", "SET", "repl-diskless-sync", "yes")
    outcome = remedis("backup", "--url", server.url, "--into", folder, "--allow-fork", "--json")
    assert outcome.code == 0, outcome.text
    return folder


def assert_arrives(source, target, backup):
    field_ttls = all(server.client.offers("hpexpiretime") for server in (source, target))
    wanted = [exact_snapshot(client(source, db), field_ttls=field_ttls) for db in (0, 5)]
    for carry in (
        lambda: copy(source, target, "--match", "*", "--db", "all"),
        lambda: restore(target, "--backup", backup),
    ):
        target.call("FLUSHALL")
        outcome = carry()
        assert outcome.code == 0, outcome.text
        assert [exact_snapshot(client(target, db), field_ttls=field_ttls) for db in (0, 5)] == wanted
        assert ("field-ttls-lost" in outcome.findings) == (source.client.offers("hpexpiretime") and not field_ttls)
    assert carry().result["status"] == "ok"
    if "field-ttls-lost" not in outcome.findings:
        assert compare(source, target, "--db", "all").result["tables"]["differences"] == []


def test_every_type_and_encoding_makes_the_round_trip(sandbox, server, tmp_path):
    load_everything(server)
    assert_arrives(server, sandbox.server(), back_up(server, tmp_path / "backups"))


@pytest.mark.needs_server
@pytest.mark.any_server
@pytest.mark.slow
@pytest.mark.parametrize("program", MATRIX, ids=lambda program: Path(program).parents[1].name)
def test_it_does_to_each_other_server(program, tmp_path):
    with Sandbox(program) as sandbox:
        load_everything(source := sandbox.server())
        backup = back_up(source, tmp_path / "backups")
        for other in MATRIX:
            if other != program:
                with Sandbox(other) as elsewhere:
                    assert_arrives(source, elsewhere.server(), backup)


def test_a_value_that_only_its_module_can_read_goes_as_it_is(sandbox, server, db, tmp_path):
    if not server.client.offers("vadd"):
        pytest.skip("this server has no module type")
    server.call("VADD", "vectors", "VALUES", 2, 1, 2, "element")
    server.call("ARSET", "array", 5, "hello")
    backup, target = back_up(server, tmp_path / "backups"), sandbox.server()
    for carry in (lambda: copy(server, target, "--match", "*"), lambda: restore(target, "--backup", backup)):
        target.call("FLUSHALL")
        assert carry().code == 0
        assert target.call("VCARD", "vectors") == 1
        assert target.call("ARGET", "array", 5) == b"hello"
        assert target.call("PTTL", "vectors") == -1


@pytest.mark.skipif(not PUBLIC_DUMPS.is_dir(), reason="the public dumps are not in ../shared/rdb")
class TestPublicDumps:
    @pytest.mark.slow
    def test_each_gives_what_a_server_loads_from_it(self, sandbox, server):
        if server.client.release.engine == "valkey" or not server.client.offers("hpexpireat"):
            pytest.skip("this server cannot load the newest of the dumps, to judge by")
        expected = json.loads((PUBLIC_DUMPS / "expected.json").read_text())
        judge = sandbox.server("enable-debug-command yes")
        for name in (name for name, keys in expected.items() if keys is not None):
            shutil.copy(PUBLIC_DUMPS / name, judge.folder / "dump.rdb")
            judge.call("DEBUG", "RELOAD", "NOSAVE")
            server.call("FLUSHALL")
            outcome = restore(server, "--rdb", PUBLIC_DUMPS / name, "--allow-stall")
            assert outcome.code == 0, (name, outcome.text)
            assert server.client.databases().keys() == judge.client.databases().keys(), name
            for db in judge.client.databases():
                ours, theirs = (exact_snapshot(client(each, db), field_ttls=True) for each in (server, judge))
                assert ours == theirs, name

    @pytest.mark.any_server
    def test_a_module_that_the_server_lacks_is_named(self, server, db):
        outcome = restore(server, "--rdb", PUBLIC_DUMPS / "rdb-tools" / "redis_40_with_module.rdb")
        assert outcome.code == 1
        assert "ReJSON-RL" in outcome.findings["cannot-load"]["message"]
        assert list(quick_snapshot(db)) == [b"simplekey"]
