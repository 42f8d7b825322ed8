"""A keyspace is known by what its servers report, and the state folder's formats migrate."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from remedis.core.errors import Failure
from remedis.inventory.fleet import Fleet
from remedis.keyspace.identity import KeyspaceIdentity, Match
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.keyspace.members import identify
from remedis.keyspace.routing import Router
from remedis.sandbox.servers import wait_until
from remedis.server.session import Session
from remedis.state.folder import State


@contextmanager
def keyspace_at(server):
    fleet = Fleet(None, [server.url])
    (host,) = fleet.select()
    with closing(Session()) as session:
        yield ReadOnlyKeyspace(Router([identify(host, session.connect(host.endpoint))], fleet, session))


def record(server):
    with keyspace_at(server) as keyspace:
        return KeyspaceIdentity.from_json(json.loads(json.dumps(KeyspaceIdentity.of(keyspace).to_json())))


def match(server, recorded):
    with keyspace_at(server) as keyspace:
        return KeyspaceIdentity.of(keyspace).match(recorded, keyspace)


def test_a_server_is_known_after_a_restart_and_no_other_is_taken_for_it(sandbox, server):
    recorded = record(server)
    assert match(server, recorded) == Match.SAME
    assert match(sandbox.server(), recorded) == Match.NONE
    server.restart()
    assert match(server, recorded) == Match.ADDRESS


def test_a_change_of_member_changes_nothing(sandbox, server):
    recorded = record(server)
    assert match(sandbox.replica(server), recorded) == Match.SAME


def test_a_promoted_replica_inherits_and_a_detached_one_does_not(sandbox, server):
    replica = sandbox.replica(server)
    server.call("SET", "key", 1)
    recorded = record(server)
    replica.call("REPLICAOF", "NO", "ONE")
    assert match(server, recorded) == Match.SAME
    assert match(replica, recorded) == Match.NONE
    server.stop()
    assert match(replica, recorded) == Match.SAME
    server.start()
    assert match(replica, recorded) == Match.SAME
    server.call("SET", "key", 2)
    assert match(replica, recorded) == Match.NONE


@pytest.mark.parametrize("stopped", ["origin", "copy"])
def test_a_copy_that_was_detached_before_the_record_does_not_inherit(sandbox, server, stopped):
    clone = sandbox.replica(server)
    server.call("SET", "key", 1)
    clone.call("REPLICAOF", "NO", "ONE")
    wait_until(lambda: int(clone.client.info("server")["uptime_in_seconds"]) >= 2, "both are clearly older")
    gone, left = (server, clone) if stopped == "origin" else (clone, server)
    recorded = record(gone)
    gone.stop()
    assert match(left, recorded) == Match.NONE


def test_an_older_process_at_a_recorded_address_is_another_server(sandbox, server):
    other = sandbox.server()
    wait_until(lambda: int(other.client.info("server")["uptime_in_seconds"]) >= 2, "it is clearly older")
    recorded, address = record(server), f"127.0.0.1:{other.port}"
    forwarded = replace(recorded, primaries={address: min(recorded.run_ids)}, addresses=frozenset([address]))
    assert match(other, forwarded) == Match.NONE


def test_a_cluster_is_known_by_its_nodes(sandbox):
    cluster, other = sandbox.cluster(primaries=2), sandbox.cluster(primaries=1, name="other")
    recorded = record(cluster[0])
    cluster[1].restart()
    assert match(cluster[1], recorded) == Match.SAME
    assert match(other[0], recorded) == Match.NONE
    assert match(cluster[0], replace(recorded, node_ids=record(other[0]).node_ids)) == Match.NONE


def test_a_version_1_record_is_known_by_its_addresses_and_never_by_a_name(server):
    address, run_id = f"127.0.0.1:{server.port}", server.client.about["run_id"]
    assert match(server, KeyspaceIdentity.from_version_1(["shop"])) == Match.NONE
    assert match(server, KeyspaceIdentity.from_version_1(["shop", f"bastion/{address}"])) == Match.NONE
    assert match(server, KeyspaceIdentity.from_version_1(["shop", address])) == Match.ADDRESS
    assert match(server, KeyspaceIdentity.from_version_1(["shop"], {address: run_id})) == Match.SAME


FIRST = "CREATE TABLE counter (n); INSERT INTO counter VALUES (0);"
SECOND = "UPDATE counter SET n = n + 1; ALTER TABLE counter ADD COLUMN note DEFAULT 'a;b';"


def read(state, *migrations):
    with state.database("store", migrations) as database:
        return database.execute("SELECT * FROM counter").fetchall()


def test_runs_that_start_together_take_each_step_once(state_dir):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: read(State(state_dir), FIRST, SECOND), range(8))) == [[(1, "a;b")]] * 8


def test_a_step_that_fails_leaves_the_format_before_it(state_dir):
    with pytest.raises(Failure, match="no such table"):
        read(State(state_dir), FIRST, SECOND + "DROP TABLE missing;")
    assert read(State(state_dir), FIRST) == [(0,)]


def test_a_check_creates_and_migrates_nothing(state_dir):
    assert read(State(state_dir, check=True), FIRST) == [(0,)]
    assert not state_dir.exists()
    read(State(state_dir), FIRST)
    before = (state_dir / "store.sqlite").read_bytes()
    assert read(State(state_dir, check=True), FIRST, SECOND) == [(1, "a;b")]
    assert [path.read_bytes() for path in state_dir.iterdir()] == [before]


def test_a_commit_is_synced(state_dir):
    with State(state_dir).database("store", [FIRST]) as database:
        assert database.execute("PRAGMA synchronous").fetchone() == (2,)
