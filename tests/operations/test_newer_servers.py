"""Commands and settings that only newer servers have, and that a guard must know."""

import pytest

from remedis.operations.data.split.changes import changes_in
from remedis.sandbox.servers import Sandbox, wait_until
from tests.operations.settings.test_users import run as run_users
from tests.support.cli import finish, start
from tests.support.fleets import program_of
from tests.support.servers import client

pytestmark = pytest.mark.needs_server


@pytest.fixture
def valkey():
    with Sandbox(program_of("valkey-9"), password="s3cret-Pw") as sandbox:
        yield sandbox


def test_a_flushed_slot_stops_a_copy_that_follows(valkey):
    source, _ = valkey.cluster(primaries=1, replicas=1)
    target = valkey.server()
    source.call("SET", "key", 1)
    flags = ["--match", "*", "--follow", "--yes", "--json"]
    process = start("copy", "--url", source.url, "--to", target.url, *flags)
    try:
        wait_until(lambda: client(target).exists("key"), "the key arrives")
        source.call("CLUSTER", "FLUSHSLOT", source.call("CLUSTER", "KEYSLOT", "key"))
        wait_until(lambda: process.poll() is not None, "the copy stops", 10)
        assert "lost its data" in finish(process).result["message"]
        assert client(target).exists("key")
    finally:
        process.kill()


@pytest.mark.parametrize("selected", [0, 1])
def test_a_flushed_slot_may_change_any_field_of_a_split(selected):
    assert changes_in(b"key", 0, [b"cluster", b"flushslot", b"12539"], selected) is None


@pytest.mark.parametrize(("dual_channel", "is_refused"), [("yes", True), ("no", False)])
def test_a_replica_keeps_the_right_that_a_dual_channel_sync_needs(valkey, dual_channel, is_refused):
    lines = [f"dual-channel-replication-enabled {dual_channel}", "user sync on >sync-Pw +@all"]
    lines += ["masteruser sync", "masterauth sync-Pw"]
    primary = valkey.server(*lines)
    servers = [primary, valkey.replica(primary, *lines)]
    users = {"sync": {"passwords": ["sync-Pw"], "rules": "+psync +replconf +ping"}}
    outcome = run_users(valkey, servers, users)
    assert ("the right +sync" in outcome.text) == is_refused
    assert outcome.code == is_refused
