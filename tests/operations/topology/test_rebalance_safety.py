"""A rebalance in a cluster that is in trouble, or set up in an awkward way."""

import json
import signal
import stat
from contextlib import suppress
from threading import Event

import pytest

from remedis.core.errors import Failure
from remedis.keyspace.cluster import SLOTS, read_nodes, slot_of
from remedis.sandbox.incidents import fill, load_incident_b
from remedis.sandbox.servers import HOST, wait_until
from tests.faults.victim import Victim
from tests.operations.topology.test_rebalance import Writer, address, assert_settled, held, key_on, own, rebalance
from tests.support.cli import finish, remedis, start
from tests.support.proxy import EVERY, Proxy
from tests.support.servers import calls, client, cluster_client
from tests.support.tls import Authority

KEYS = 3000


def is_atomic(node):
    return node.client.offers("cluster|migration") or node.client.offers("cluster|migrateslots")


def load_for_second(nodes):
    """The third node has its share, so that all moves go from the first to the second."""
    load_incident_b([nodes[0], nodes[2]], KEYS, skew=2)


def cut_link(replica):
    replica.call("CONFIG", "SET", "masterauth", "wrong")
    assert replica.call("CLIENT", "KILL", "TYPE", "master") == 1


def await_following(replica, primary, nodes):
    wait_until(lambda: replica.call("DBSIZE") == primary.call("DBSIZE"), "the replica has its primary's keys")
    wait_until(lambda: "state=online" in str(primary.client.info("replication")), "the replica is in sync")
    followed = own(primary).id
    wait_until(lambda: all(followed in [n.primary_id for n in read_nodes(p.client)] for p in nodes), "it is known")


def inventory(tmp_path, password, ports):
    hosts = {f"n{index}": {"redis_port": port} for index, port in enumerate(ports)}
    variables = {"ansible_host": HOST, "redis_password": password}
    (path := tmp_path / "hosts.yml").write_text(json.dumps({"all": {"hosts": hosts, "vars": variables}}))
    return path


class TestFailover:
    """The first node gives half of its slots to the second, which has a replica."""

    @pytest.fixture
    def nodes(self, sandbox):
        nodes = sandbox.cluster("cluster-node-timeout 1000", "cluster-replica-validity-factor 0")
        sandbox.join([*nodes, replica := sandbox.cluster_node("cluster-node-timeout 1000")])
        replica.call("CONFIG", "SET", "cluster-replica-validity-factor", 0)
        replica.call("CLUSTER", "REPLICATE", target := own(nodes[1]).id)
        load_for_second(nodes)
        self.keys = [key for node in nodes for key in client(node).scan_iter(count=1000)]
        wait_until(lambda: "state=online" in str(nodes[1].client.info("replication")), "the replica is in sync")
        wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up", "its link is up")
        wait_until(lambda: all(target in [n.primary_id for n in read_nodes(p.client)] for p in nodes), "it is known")
        return [*nodes, replica]

    def command(self, tmp_path, nodes, proxies, *flags):
        ports = [proxy.port for proxy in proxies] + [node.port for node in nodes[len(proxies) :]]
        hosts = inventory(tmp_path, nodes[0].password, ports)
        return ["rebalance", "-i", hosts, "--yes", "--json", "--duty", 100, *flags]

    def assert_whole(self, nodes):
        live = [nodes[0], nodes[2], nodes[3]]
        wait_until(lambda: all(b"state:ok" in node.call("CLUSTER", "INFO") for node in live), "the cluster is up")
        assert_settled(live)
        assert sum(held(live)) == KEYS
        assert {key for node in live for key in client(node).scan_iter(count=1000)} == set(self.keys)
        assert cluster_client(live).ttl(self.keys[0]) > 0

    @pytest.mark.slow
    @pytest.mark.parametrize("method", ["classic", "atomic"])
    @pytest.mark.parametrize("killed", [False, True])
    def test_keys_that_the_replica_never_got_are_put_back(self, nodes, tmp_path, state_dir, method, killed):
        source, target, _, replica = nodes
        if method == "atomic" and not is_atomic(source):
            pytest.skip("needs atomic migration")
        before, cut = target.call("DBSIZE"), []

        def cut_once():
            if not cut:
                cut.append(cut_link(replica))

        with Proxy(source) as giver, Proxy(target) as taker:
            giver.before("MIGRATE", cut_once)
            giver.before("MIGRATESLOTS", cut_once)
            taker.before("IMPORT", cut_once)
            # An atomic task would be cancelled at the next look at it, so let it end first.
            if method == "atomic":
                for proxy, word in [(giver, "GETSLOTMIGRATIONS"), (taker, "STATUS")]:
                    proxy.before(word, lambda: cut and self.await_move(source), at=range(1, 100))
            process = start(*(words := self.command(tmp_path, nodes, [giver, taker], "--method", method)))
            wait_until(lambda: cut and target.call("DBSIZE") > before, "keys have moved", 90)
            if method == "atomic":
                self.await_move(source)
            assert replica.call("DBSIZE") == before
            (spool,) = state_dir.glob("*.spool")
            assert stat.S_IMODE(spool.stat().st_mode) == 0o600
            if killed:
                process.kill()
                finish(process)
            target.stop()
            if killed:
                wait_until(lambda: own(replica).is_primary, "the replica takes over")
                words = ["rebalance", "--url", source.url, "--yes", "--json", "--duty", 100]
            outcome = remedis(*words) if killed else finish(process)
        assert outcome.code == 0, outcome.text
        assert outcome.result["counts"]["restored"] > 0
        self.assert_whole(nodes)
        assert not list(state_dir.glob("*.spool"))

    def test_a_target_without_a_replica_has_a_spool_since_it_may_get_one(self, nodes, tmp_path, state_dir):
        spools = []
        with Proxy(nodes[0]) as giver:
            giver.before("MIGRATE", lambda: spools.extend(state_dir.glob("*.spool")))
            flags = ["--method", "classic", "--drain", "n0"]
            nodes[3].call("CLUSTER", "REPLICATE", own(nodes[0]).id)
            await_following(nodes[3], nodes[0], nodes)
            assert remedis(*self.command(tmp_path, nodes, [giver], *flags)).code == 0
        assert len(spools) == 1

    def lose_the_target_in_mid_move(self, nodes, tmp_path, state_dir):
        """Leave a spool with the only copy of some keys. The replica is the source's here."""
        source, target, other, replica = nodes
        for node in nodes:
            node.call("CONFIG", "SET", "cluster-node-timeout", 60_000)
        replica.call("CLUSTER", "REPLICATE", own(source).id)
        await_following(replica, source, nodes)
        victim = Victim(
            [*self.command(tmp_path, nodes, [], "--method", "classic"), "--state-dir", state_dir],
            {0},
            only=b"MIGRATE\r",
        )
        assert victim.halts()
        victim.send()
        wait_until(lambda: target.call("DBSIZE"), "keys have moved")
        victim.kill()
        target_id = own(target).id
        target.stop()
        for node in (source, other, replica):
            with suppress(Failure):  # from 7.2 on, the nodes tell each other
                node.call("CLUSTER", "FORGET", target_id)
        other.call("CLUSTER", "ADDSLOTS", *range(5461, 10922))
        wait_until(lambda: all(b"state:ok" in n.call("CLUSTER", "INFO") for n in (source, other)), "the cluster is up")
        wait_until(lambda: replica.call("DBSIZE") == source.call("DBSIZE"), "the replica has seen the keys go")

    def test_a_spool_is_found_when_the_cluster_has_forgotten_both_of_its_nodes(self, nodes, tmp_path, state_dir):
        source, _, other, replica = nodes
        self.lose_the_target_in_mid_move(nodes, tmp_path, state_dir)
        source_id = own(source).id
        wait_until(lambda: b"slots_assigned:16384" in replica.call("CLUSTER", "INFO"), "the replica has the map")
        source.stop()
        replica.call("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_until(lambda: not any(n.id == source_id and n.ranges for n in read_nodes(other.client)), "it is known")
        for node in (other, replica):
            with suppress(Failure):
                node.call("CLUSTER", "FORGET", source_id)
        outcome = remedis("rebalance", "--url", replica.url, "--yes", "--json", "--repair")
        assert outcome.code == 0, outcome.text
        assert sum(held([other, replica])) == KEYS

    def test_a_spool_stays_until_the_sources_replica_has_what_was_put_back(self, nodes, tmp_path, state_dir):
        source, _, _, replica = nodes
        self.lose_the_target_in_mid_move(nodes, tmp_path, state_dir)
        cut_link(replica)
        outcome = remedis("rebalance", "--url", source.url, "--yes", "--json", "--repair", "--max-runtime", "5s")
        assert outcome.code == 4, outcome.text
        assert source.call("DBSIZE") > replica.call("DBSIZE")
        assert len(list(state_dir.glob("*.spool"))) == 1

    def await_move(self, source):
        wait_until(lambda: len(own(source).slots) < 5461, "the slots have moved")

    @pytest.mark.slow
    def test_a_target_dies_under_writes_with_a_healthy_replica(self, nodes, tmp_path):
        writer = Writer(nodes, self.keys[:200])
        with Proxy(nodes[0]) as giver:
            rule = giver.cut_after("MIGRATE", at=[100], then=nodes[1].stop)
            outcome = remedis(*self.command(tmp_path, nodes, [giver]))
        writer.stop()
        assert outcome.code == 0, outcome.text
        assert rule.fired == 1, outcome.text
        self.assert_whole(nodes)

    @pytest.mark.slow
    def test_slots_that_the_replica_never_heard_of_get_an_owner(self, nodes, tmp_path):
        _, target, _, replica = nodes
        before, target_id = set(own(target).slots), own(target).id

        def fail_over():
            gained = set(own(target).slots) - before
            wait_until(
                lambda: any(n.id == target_id and gained <= set(n.slots) for n in read_nodes(replica.client)),
                "the news has come, so that it can be forgotten",
            )
            target.stop()
            replica.call("CLUSTER", "DELSLOTS", *gained)

        with Proxy(nodes[0]) as giver:
            giver.before("MIGRATING", fail_over, at=[65])
            outcome = remedis(*self.command(tmp_path, nodes, [giver], "--method", "classic"))
        assert outcome.code == 0, outcome.text
        self.assert_whole(nodes)

    @pytest.mark.slow
    def test_a_stalled_replica_holds_the_move(self, nodes, tmp_path):
        source, target, _, replica = nodes
        before = target.call("DBSIZE")
        for node in nodes:
            node.call("CONFIG", "SET", "cluster-node-timeout", 60_000)
        with Proxy(source) as giver:
            # Its link stays up, and carries nothing.
            giver.before("MIGRATE", lambda: replica.process.send_signal(signal.SIGSTOP))
            process = start(*self.command(tmp_path, nodes, [giver], "--method", "classic"))
            wait_until(lambda: target.call("DBSIZE") > before, "keys have moved")
            wait_until(lambda: ",lag=2" in str(target.client.info("replication")), "the replica is silent")
            assert len(own(source).slots) == 5461
            replica.process.send_signal(signal.SIGCONT)
            assert (outcome := finish(process)).code == 0, outcome.text
        assert sum(held(nodes[:3])) == KEYS


@pytest.mark.slow
def test_a_target_that_restarts_empty_is_reported_with_its_slots(cluster, tmp_path):
    load_for_second(cluster)
    with Proxy(cluster[0]) as giver:
        giver.before("MIGRATE", cluster[1].restart, at=[200])
        hosts = inventory(tmp_path, cluster[0].password, [giver.port])
        process = start("rebalance", "-i", hosts, "--yes", "--json", "--duty", 100, "--method", "classic")
        outcome = finish(process)
    assert outcome.code == 1, outcome.text
    assert outcome.findings["keys-missing"]["subject"].startswith("slots ")


@pytest.mark.slow
def test_a_clients_own_deletes_are_no_loss(cluster, tmp_path):
    load_for_second(cluster)
    with Proxy(cluster[0]) as giver:
        giver.before("MIGRATE", lambda: cluster[1].call("FLUSHALL"), at=[200])
        hosts = inventory(tmp_path, cluster[0].password, [giver.port])
        outcome = remedis("rebalance", "-i", hosts, "--yes", "--json", "--duty", 100, "--method", "classic")
    assert outcome.code == 0
    assert "keys-missing" not in outcome.findings


def test_repair_gives_every_slot_an_owner(cluster):
    cluster[0].call("SET", key := key_on(cluster[0]), "kept")
    for node in cluster:
        node.call("CLUSTER", "DELSLOTS", slot_of(key), 9000)
    assert "--repair" in rebalance(cluster[1]).result["message"]
    assert (outcome := rebalance(cluster[1], "--repair")).code == 0, outcome.text
    wait_until(lambda: all(b"state:ok" in node.call("CLUSTER", "INFO") for node in cluster), "the cluster is up")
    assert cluster_client(cluster).get(key) == b"kept"


@pytest.mark.slow
def test_a_slot_without_an_owner_goes_to_the_node_with_its_keys(cluster):
    neighbour, holder, _ = cluster
    slot = slot_of(key := key_on(neighbour))
    holder.call("CLUSTER", "SETSLOT", slot, "IMPORTING", own(neighbour).id)
    holder.client.pipeline([("ASKING",), ("SET", key, "kept")])
    holder.call("CLUSTER", "SETSLOT", slot, "STABLE")
    for node in cluster:
        node.call("CLUSTER", "DELSLOTS", slot)
    assert (outcome := rebalance(neighbour, "--repair")).code == 0, outcome.text
    wait_until(lambda: all(b"state:ok" in node.call("CLUSTER", "INFO") for node in cluster), "the cluster is up")
    assert cluster_client(cluster).get(key) == b"kept"


def test_every_database_moves(sandbox):
    if not sandbox.server().client.config("cluster-databases"):
        pytest.skip("needs databases in a cluster")
    source, target, _ = nodes = sandbox.cluster("cluster-databases 4")
    slot = slot_of(tag := key_on(source))
    source.connect(1).pipeline([("SET", b"{%b}%d" % (tag, number), 1) for number in range(100)])
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", own(source).id)
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", own(target).id)
    assert rebalance(source, "--repair").code == 0
    assert target.connect(1).call("DBSIZE") == 100
    outcome = rebalance(source, "--drain", address(target), "--method", "classic")
    assert outcome.code == 0
    assert outcome.result["counts"]["keys"] == 100
    assert sum(node.connect(1).call("DBSIZE") for node in (source, nodes[2])) == 100


def test_a_cluster_with_several_databases_is_not_migrated_atomically(sandbox):
    if not sandbox.server().client.config("cluster-databases"):
        pytest.skip("needs databases in a cluster")
    source, *_ = sandbox.cluster("cluster-databases 4")
    outcome = rebalance(source, "--drain", address(source), "--method", "atomic")
    assert outcome.code == 1
    assert "into the wrong one" in outcome.text


@pytest.mark.slow
def test_one_huge_field_among_tiny_ones_pins_its_slot(cluster):
    fill(cluster[0], ("HSET", big := key_on(cluster[0])), 15_000, lambda number: (number, number))
    cluster[0].call("HSET", big, "huge", bytes(50 * 2**20))
    outcome = rebalance(cluster[1], "--drain", address(cluster[0]), "--method", "classic")
    assert "pinned" in outcome.findings
    assert own(cluster[0]).slots == [slot_of(big)]


def test_a_drain_ends_while_the_drained_node_synchronises(sandbox):
    nodes = sandbox.cluster("repl-diskless-sync yes", "repl-diskless-sync-delay 600")
    load_incident_b(nodes, 300)
    outcome = rebalance(nodes[1], "--drain", address(nodes[0]), "--max-runtime", "60s", "--by", "bytes")
    assert outcome.code == 0, outcome.text
    assert own(nodes[0]).slots == [], outcome.text


def test_it_works_without_config_memory_and_command(sandbox):
    nodes = sandbox.cluster(*(f'rename-command {name} ""' for name in ("CONFIG", "MEMORY", "COMMAND")))
    load_incident_b(nodes, 600, skew=3)
    outcome = rebalance(nodes[0], "--method", "classic")
    assert outcome.code == 0, outcome.text
    assert sum(held(nodes)) == 600, outcome.text
    assert max(held(nodes)) <= 210, outcome.text


def test_migrate_uses_the_plain_port_where_the_nodes_do(sandbox, tmp_path):
    authority = Authority(tmp_path / "tls")
    nodes = [authority.serve(sandbox, "cluster-enabled yes") for _ in range(2)]
    nodes[0].call("CLUSTER", "ADDSLOTS", *range(16384))
    sandbox.join(nodes)
    nodes[0].client.pipeline([("SET", f"k{number}", 1) for number in range(200)])
    variables = {"ansible_host": HOST, "redis_password": sandbox.password} | authority.variables
    hosts = {node.name: variables | {"redis_port": node.tls_port} for node in nodes}
    (tmp_path / "hosts.yml").write_text(json.dumps({"all": {"hosts": hosts}}))
    outcome = remedis("rebalance", "-i", tmp_path / "hosts.yml", "--yes", "--duty", 100, "--method", "classic")
    assert outcome.code == 0, outcome.text
    assert sum(held(nodes)) == 200, outcome.text
    assert "migrate" in calls(nodes[0]), outcome.text


@pytest.mark.slow
def test_a_removal_whose_target_restarts_empty_after_the_last_slot_says_so_once(sandbox, tmp_path):
    target, leaving = sandbox.cluster(primaries=2)
    leaving.call("SET", key_on(leaving), "lost")
    has_crashed = Event()

    def crash_once_it_has_all_slots():
        if not has_crashed.is_set() and len(own(target).slots) == SLOTS:
            target.call("CLUSTER", "SAVECONFIG")
            target.stop()
            has_crashed.set()

    with Proxy(target) as taker:
        taker.before("COUNTKEYSINSLOT", crash_once_it_has_all_slots, at=EVERY)
        hosts = inventory(tmp_path, target.password, [taker.port, leaving.port])
        words = ["remove-node", "-i", hosts, "--node", "n1", "--yes", "--json", "--duty", 100]
        process = start(*words)
        wait_until(lambda: has_crashed.is_set() or process.poll() is not None, "the target has crashed", 180)
        assert has_crashed.is_set(), finish(process).text
        for dump in target.folder.glob("*.rdb"):  # Redis 6.2 saves one for the drained node, which follows it now
            dump.unlink()
        target.start()
        first = finish(process)
        assert first.code == 1, first.text
        assert "keys-missing" in first.findings
        assert len(read_nodes(target.client)) == 2
        second = remedis(*words)
    assert second.code == 0, second.text
    assert len(read_nodes(target.client)) == 1
