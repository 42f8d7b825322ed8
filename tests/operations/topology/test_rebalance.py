import itertools
import json
import os
import signal
import threading
from collections import Counter

import pytest

from remedis.keyspace.cluster import read_nodes, slot_of
from remedis.sandbox.incidents import fill, load_incident_b, wallet_key
from remedis.sandbox.servers import HOST, wait_until
from tests.support.cli import finish, remedis, start
from tests.support.servers import calls, client, cluster_client
from tests.support.tls import Authority

KEYS = 7000


def rebalance(node, *flags):
    return remedis("rebalance", "--url", node.url, "--yes", "--json", "--duty", 100, *flags)


def own(node):
    return next(line for line in read_nodes(node.client) if "myself" in line.flags)


def held(nodes):
    return [
        sum(node.client.pipeline([("CLUSTER", "COUNTKEYSINSLOT", slot) for slot in own(node).slots])) for node in nodes
    ]


def assert_settled(nodes):
    assert not any(own(node).migrating or own(node).importing for node in nodes)
    assert len({str([(n.id, n.ranges) for n in read_nodes(node.client) if n.ranges]) for node in nodes}) == 1


def key_on(node, prefix=b"k"):
    slots = set(own(node).slots)
    return next(key for n in itertools.count() if slot_of(key := b"%b%d" % (prefix, n)) in slots)


def address(node):
    return f"{HOST}:{node.port}"


class Writer(threading.Thread):
    def __init__(self, nodes, keys, send=lambda cluster, key: cluster.incr(key)):
        super().__init__(daemon=True)
        self._send = send
        self.cluster, self.keys, self.sent, self.errors, self.running = cluster_client(nodes), keys, Counter(), [], True
        self.start()

    def run(self):
        for key in itertools.takewhile(lambda _: self.running, itertools.cycle(self.keys)):
            try:
                self._send(self.cluster, key)
                self.sent[key] += 1
            except Exception as error:
                self.errors.append(error)

    def stop(self):
        self.running = False
        self.join()


@pytest.fixture
def skewed(cluster):
    load_incident_b(cluster, KEYS)
    return cluster


@pytest.mark.parametrize("method", ["classic", "atomic"])
def test_the_incidents_cluster_is_evened_out_under_writes(skewed, method):
    if method == "atomic" and not any(map(skewed[0].client.offers, ["cluster|migration", "cluster|migrateslots"])):
        assert "no atomic migration" in rebalance(skewed[0], "--method", "atomic").result["message"]
        return
    writer = Writer(skewed, [wallet_key(number) for number in range(1, 2000)])
    outcome = rebalance(skewed[1], "--method", method)
    writer.stop()
    assert outcome.code == 0, outcome.text
    assert_settled(skewed)
    assert sum(held(skewed)) == KEYS
    assert writer.errors == []
    assert max(held(skewed)) <= 1.05 * KEYS / 3
    assert {key: int(writer.cluster.get(key)) - 1 for key in writer.sent} == writer.sent
    assert writer.cluster.ttl(wallet_key(1)) > 0
    assert sorted(round(row["after"] * KEYS / 3) for row in outcome.result["tables"]["nodes"]) == sorted(held(skewed))
    assert ("migrate" in calls(skewed[0])) == (method == "classic")
    assert rebalance(skewed[0]).result["status"] == "ok"


@pytest.mark.slow
def test_weights_a_new_node_and_a_drain(sandbox, skewed):
    sandbox.join(nodes := [*skewed, sandbox.cluster_node(name="newcomer")])
    inventory = sandbox.inventory(all=nodes)
    inventory.write_text(inventory.read_text().replace("newcomer ", "newcomer redis_weight=2 "))
    words = ["rebalance", "-i", inventory, "--yes", "--json", "--duty", 100, "--drain", "node-2"]
    outcome = remedis(*words)
    assert outcome.code == 0, outcome.text
    assert "resync" in outcome.findings
    assert held(nodes) == [pytest.approx(KEYS * share, rel=0.05) for share in (0.25, 0, 0.25, 0.5)]
    wait_until(lambda: remedis(*words).results["node-1"]["status"] == "ok", "a second run has nothing to do")


@pytest.mark.slow
def test_by_bytes_sees_what_key_counts_do_not(cluster):
    load_incident_b(cluster, 3000, skew=1)
    cluster[0].client.pipeline([("SET", key, b"x" * 100) for key in client(cluster[0]).scan_iter(count=1000)])
    assert rebalance(cluster[0]).result["status"] == "ok"
    assert rebalance(cluster[0], "--by", "bytes").code == 0
    sizes = [sum(node.client.each(("MEMORY", "USAGE"), list(client(node).scan_iter(count=1000)))) for node in cluster]
    assert max(sizes) <= 1.05 * sum(sizes) / 3


@pytest.mark.slow
def test_by_ops_spreads_hot_slots_and_puts_settings_back(cluster):
    hot = [key_on(cluster[0], b"hot%d:" % number) for number in range(30)]
    before = [node.client.config("cluster-slot-stats-enabled") for node in cluster]
    cluster[0].client.pipeline([("RPUSH", key, *range(20_000)) for key in hot])
    # A server's CPU time includes the moments in which it was kept waiting. One of those outweighs a thousand INCRs.
    writer = Writer(cluster, hot, lambda connection, key: connection.lpos(key, "absent"))
    outcome = rebalance(cluster[0], "--by", "ops", "--sample-for", "3s", "--threshold", 20)
    writer.stop()
    assert outcome.code == 0, outcome.text
    assert min(held(cluster)) >= 3
    assert max(held(cluster)) <= 20
    assert [node.client.config("cluster-slot-stats-enabled") for node in cluster] == before


def test_a_slot_that_cannot_be_divided_is_named_and_nothing_moves(cluster):
    fill(node := cluster[slot_of(b"tag") * 3 // 16384], ("MSET",), 2000, lambda number: (b"{tag}%d" % number, 1))
    outcome = rebalance(node)
    assert outcome.result["status"] == "ok"
    assert f"slot {slot_of(b'tag')}" in outcome.findings["unbalanced"]["message"]


@pytest.mark.slow
def test_a_big_key_pins_its_slot_unless_the_stall_is_allowed(cluster):
    fill(cluster[0], ("HSET", big := key_on(cluster[0])), 100_000, lambda number: (number, number))
    drain = ["--drain", address(cluster[0]), "--method", "classic"]
    pinned = rebalance(cluster[1], *drain)
    assert pinned.code == 1
    assert own(cluster[0]).slots == [slot_of(big)]
    assert pinned.findings["pinned"]["remedy"].startswith(f"remedis split --key {big.decode()}")
    assert rebalance(cluster[1], *drain, "--allow-stall").code == 0
    assert cluster_client(cluster[1:]).hlen(big) == 100_000


@pytest.mark.slow
def test_it_refuses_before_any_move(sandbox, skewed):
    def refusal(*flags):
        outcome = rebalance(skewed[0], *flags)
        assert outcome.code == 1
        assert len(own(skewed[0]).slots) == 5461
        return outcome.result["message"]

    assert "no node of this cluster" in refusal("--drain", "nobody")
    skewed[1].call("CONFIG", "SET", "maxmemory", skewed[1].client.info("memory")["used_memory"])
    assert "maxmemory" in refusal()
    skewed[1].call("CONFIG", "SET", "maxmemory", 0)
    skewed[1].call("CLUSTER", "SETSLOT", 7, "IMPORTING", own(skewed[0]).id)
    assert "--repair" in refusal()
    skewed[1].call("CLUSTER", "SETSLOT", 7, "STABLE")
    skewed[2].stop()
    assert str(skewed[2].port) in refusal()


def moving(nodes, *flags):
    """A slow run that has begun to move slots."""
    process = start("rebalance", "--url", nodes[1].url, "--yes", "--method", "classic", "--duty", 10, *flags)
    wait_until(lambda: calls(nodes[0]).get("migrate", 0) > 20, "keys are moving", 60)
    return process


@pytest.mark.slow
def test_ctrl_c_finishes_the_open_slots(skewed):
    (process := moving(skewed)).send_signal(signal.SIGINT)
    outcome = finish(process)
    assert outcome.code == 130
    assert "AFTER" not in outcome.out
    assert not any(own(node).migrating or own(node).importing for node in skewed)
    assert sum(held(skewed)) == KEYS


@pytest.mark.slow
@pytest.mark.parametrize("failover", [False, True])
def test_after_a_kill_the_next_run_finishes_the_work(sandbox, failover):
    nodes = sandbox.cluster(replicas=int(failover))
    load_incident_b(nodes[:3], KEYS)
    process = moving(nodes)
    while process.send_signal(signal.SIGSTOP) or not own(nodes[0]).migrating:
        process.send_signal(signal.SIGCONT)
        nodes[0].call("PING")
    process.kill()
    finish(process)
    if failover:
        wait_until(  # a replica that claims a slot which has just moved gets no votes
            lambda: (
                sorted(n.ranges for n in read_nodes(nodes[3].client) if n.ranges)
                == sorted(own(node).ranges for node in nodes[:3])
            ),
            "the replica knows the map",
        )
        nodes[3].call("CLUSTER", "FAILOVER")
        wait_until(
            lambda: all(nodes[3].port in [n.port for n in read_nodes(p.client) if n.ranges] for p in nodes),
            "it is promoted",
        )
        nodes[0] = nodes[3]
    assert (outcome := rebalance(nodes[1])).code == 0, outcome.text
    assert_settled(nodes[:3])
    assert sum(held(nodes[:3])) == KEYS
    assert max(held(nodes[:3])) <= 1.05 * KEYS / 3


@pytest.mark.slow
def test_a_migrate_that_times_out_is_made_good(skewed):
    process = moving(skewed, "--recover-for", "90s")
    for node in skewed:
        node.call("CONFIG", "SET", "cluster-node-timeout", 60_000)
    while process.send_signal(signal.SIGSTOP) or not own(skewed[0]).migrating:
        process.send_signal(signal.SIGCONT)
        skewed[0].call("PING")
    for node in skewed[1:]:
        os.kill(node.process.pid, signal.SIGSTOP)
    threading.Timer(2.6, lambda: [os.kill(node.process.pid, signal.SIGCONT) for node in skewed[1:]]).start()
    process.send_signal(signal.SIGCONT)
    assert (outcome := finish(process)).code == 0, outcome.text
    assert_settled(skewed)
    assert sum(node.call("DBSIZE") for node in skewed) == sum(held(skewed)) == KEYS


class TestRepair:
    @pytest.fixture
    def half_moved(self, cluster):
        """Ten keys of one slot, of which four have moved."""
        source, target = cluster[:2]
        keys = [b"{%b}%d" % (key_on(source), number) for number in range(10)]
        source.client.pipeline([("HSET", key, "v", key) for key in keys])
        slot = slot_of(keys[0])
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", own(source).id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", own(target).id)
        self.migrate = lambda *words: source.call(
            "MIGRATE", HOST, target.port, "", 0, 5000, "AUTH", target.password, *words
        )
        self.migrate("KEYS", *keys[:4])
        return source, target, slot, keys

    @pytest.mark.parametrize("left", ["both", "importing", "migrating", "stranded", "loop"])
    def test_every_key_is_kept(self, cluster, half_moved, left):
        source, target, slot, keys = half_moved
        for node in {"importing": [source], "migrating": [target], "stranded": [source, target]}.get(left, []):
            node.call("CLUSTER", "SETSLOT", slot, "STABLE")
        if left == "loop":
            self.migrate("KEYS", *keys[4:])
            source.call("CLUSTER", "SETSLOT", slot, "NODE", own(target).id)
        assert (outcome := rebalance(cluster[2], "--repair")).result["status"] == "changed", outcome.text
        assert ("maybe-revived" in outcome.findings) == (left in ("importing", "stranded"))
        assert_settled(cluster)
        everything = cluster_client(cluster)
        assert [everything.hget(key, "v") for key in keys] == keys
        assert rebalance(cluster[2], "--repair").result["status"] == "ok"

    def test_it_never_guesses_between_two_copies(self, cluster, half_moved):
        source, _, _, keys = half_moved
        self.migrate("COPY", "KEYS", *keys[4:6])
        source.call("HSET", keys[5], "v", "newer")
        refused = rebalance(source, "--repair")
        assert refused.code == 1
        assert keys[5].decode() in refused.result["message"]
        assert rebalance(source, "--repair", "--prefer", "source").code == 0
        assert cluster_client(cluster).hget(keys[5], "v") == b"newer"


def test_a_cluster_that_speaks_only_tls_is_rebalanced(sandbox, tmp_path):
    authority = Authority(tmp_path / "tls")
    nodes = [
        authority.serve(sandbox, "cluster-enabled yes", "tls-cluster yes", "tls-replication yes") for _ in range(2)
    ]
    nodes[0].call("CLUSTER", "ADDSLOTS", *range(16384))
    nodes[1].call("CLUSTER", "MEET", HOST, nodes[0].tls_port)
    wait_until(lambda: all(b"state:ok" in node.call("CLUSTER", "INFO") for node in nodes), "the cluster is up")
    nodes[0].client.pipeline([("SET", f"k{number}", 1) for number in range(1000)])
    variables = {"ansible_host": HOST, "redis_port": nodes[0].tls_port, "redis_password": sandbox.password}
    (tmp_path / "hosts.yml").write_text(json.dumps({"all": {"hosts": {"first": variables | authority.variables}}}))
    outcome = remedis("rebalance", "-i", tmp_path / "hosts.yml", "--yes", "--duty", 100)
    assert outcome.code == 0, outcome.text
    assert held(nodes) == [pytest.approx(500, rel=0.05)] * 2


def test_a_target_that_could_not_load_the_data_is_refused(sandbox):
    programs = [path for path in os.environ.get("REMEDIS_MATRIX", "").split(os.pathsep) if "redis-6.2" in path]
    if not programs or sandbox.server().client.release.version[:2] not in [(7, 0), (7, 4)]:
        pytest.skip("needs the matrix's Redis 6.2, and a Redis 7 that can share a cluster with it")
    load_incident_b(nodes := sandbox.cluster(), 300)
    sandbox.program = programs[0]
    sandbox.join([*nodes, old := sandbox.cluster_node()])
    outcome = rebalance(nodes[0])
    assert outcome.code == 1
    assert "finish the upgrade" in outcome.result["message"]
    assert own(old).slots == []


def test_keys_of_many_slots_move_to_a_node_that_has_no_password(cluster):
    keys = cluster_client(cluster)
    for number in range(300):
        keys.set(number, 1)
    for node in cluster:
        node.call("ACL", "SETUSER", "default", "nopass")
    outcome = rebalance(cluster[0], "--drain", f"{HOST}:{cluster[0].port}")
    assert outcome.code == 0, outcome.text
    assert sum(held(cluster[1:])) == 300


def test_a_classic_move_warns_of_a_source_that_runs_scripts(cluster):
    source = cluster[0]
    source.call("SET", key := key_on(source), 1)
    flags = ["--drain", address(source), "--method", "classic", "--check"]
    assert "scripts-at-risk" not in rebalance(source, *flags).findings
    client(source).eval("return redis.call('INCR', KEYS[1])", 1, key)
    assert "may be only remedis's own" in rebalance(source, *flags).findings["scripts-at-risk"]["message"]
    client(source).evalsha(client(source).script_load("return 2"), 0)
    assert "remedis's own" not in rebalance(source, *flags).findings["scripts-at-risk"]["message"]
