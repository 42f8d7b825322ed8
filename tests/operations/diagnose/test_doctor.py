"""Each check finds its fault on a real server, and is silent on the same server without it."""

import ctypes
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from remedis.sandbox.incidents import fill, load_incident_b, load_small_keys
from remedis.sandbox.servers import wait_until
from tests.support.cli import ROOT, remedis
from tests.support.webhook import webhook


@pytest.fixture
def doctor(sandbox, monkeypatch):
    def examine(servers, *flags, file_access=True):
        monkeypatch.setenv("REMEDIS_INVENTORY", str(sandbox.inventory(file_access, fleet=servers)))
        return remedis("doctor", "--json", "--sample-for", "200ms", *flags)

    return examine


def follow(finding):
    """Paste the remedy."""
    program, *words = shlex.split(finding["remedy"])
    outcome = remedis(*(word for word in words if word != "--check"), "--yes")
    assert program == "remedis", outcome.text
    assert outcome.code == 0, outcome.text


def problems(outcome):
    """On a busy machine any command can stall. That, and what depends on the machine, is tested apart."""
    return outcome.findings.keys() - {"stall", "kernel", "same-machine"}


@contextmanager
def traffic(server, keys):
    stop = threading.Event()

    def read():
        connection = server.connect()
        while not stop.wait(0.002):
            connection.pipeline([("GET", key) for key in keys])

    (reader := threading.Thread(target=read)).start()
    try:
        wait_until(lambda: int(server.client.info("stats")["instantaneous_ops_per_sec"]) > 300, "the server is busy")
        yield
    finally:
        stop.set()
        reader.join()


def hold(server, milliseconds):
    now = "(function() local t = redis.call('TIME') return t[1] * 1000 + t[2] / 1000 end)()"
    server.call("EVAL", f"local stop = {now} + {milliseconds} while {now} < stop do end", 1, "held")


def test_a_server_is_healthy_once_its_one_remedy_is_pasted(server, doctor):
    follow(doctor([server]).findings["not-hardened"])
    load_small_keys(server, 500)
    outcome = doctor([server], "--client-timeout", "1m")
    assert outcome.code == 0
    assert problems(outcome) == set()
    assert len(remedis("doctor", "--client-timeout", "1m", "--since", "1ms").out.strip().splitlines()) <= 6


def test_a_replica_with_other_settings(sandbox, server, doctor):
    pair = [server, sandbox.replica(server, "maxmemory-policy allkeys-lru")]
    finding = doctor(pair).findings["replica-differs"]
    assert finding["subject"] == pair[1].name
    assert "allkeys-lru" in finding["message"]
    follow(finding)
    follow(doctor(pair).findings["replica-differs"])  # by now the replica is hardened, and its primary is not
    assert problems(doctor(pair)) == set()


def test_settings_that_would_not_survive_a_restart(server, doctor):
    remedis("harden", "--url", server.url, "--persist", "none")
    finding = doctor([server]).findings["not-persisted"]
    assert "slowlog-max-len" in finding["subject"]
    follow(finding)
    assert problems(doctor([server])) == set()


@pytest.mark.parametrize("source", ["slowlog", "latency"])
def test_a_stall_is_critical_when_clients_give_up_first(sandbox, doctor, source):
    server = sandbox.server("slowlog-log-slower-than 250000", "latency-monitor-threshold 250")
    assert "stall" not in doctor([server]).findings
    hold(server, 300)
    if source == "latency":
        server.call("SLOWLOG", "RESET")
    patient, hasty = (doctor([server], "--client-timeout", timeout) for timeout in ("1m", "100ms"))
    assert patient.code == 0
    assert patient.findings["stall"]["severity"] == "warning"
    assert hasty.code == 3
    assert hasty.findings["stall"]["subject"] == {"slowlog": "EVAL held", "latency": "command"}[source]
    assert "write twice" in hasty.findings["stall"]["message"]


def test_a_lazy_free_backlog_that_does_not_drain(server, doctor):
    assert "lazy-free-backlog" not in problems(doctor([server]))
    fill(server, ("SADD", b"doomed"), 200, lambda number: (b"m%099d" % number,))
    with frozen_thread(server, "bio_lazy_free"):
        server.call("UNLINK", "doomed")
        assert doctor([server]).findings["lazy-free-backlog"]["message"].startswith("1 keys waited")
    assert "lazy-free-backlog" not in problems(doctor([server]))


@contextmanager
def frozen_thread(server, name):
    """Stop one thread of a server that we started, as a debugger does."""
    seize, interrupt, detach, any_child = 0x4206, 0x4207, 17, 0x40000000
    threads = Path(f"/proc/{server.process.pid}/task").glob("*/comm")
    thread = next((int(path.parent.name) for path in threads if path.read_text().strip() == name), 0)
    ptrace = ctypes.CDLL(None).ptrace
    if not thread or ptrace(seize, thread, None, None):
        pytest.skip("this machine does not let a test stop a thread")
    ptrace(interrupt, thread, None, None)
    os.waitpid(thread, any_child)
    try:
        yield
    finally:
        ptrace(detach, thread, None, None)


def test_a_replica_that_lags_or_has_lost_its_primary(sandbox, server, doctor):
    replica = sandbox.replica(server)
    assert "replica-lag" not in problems(doctor([server, replica]))
    os.kill(replica.process.pid, signal.SIGSTOP)
    server.call("SET", "k", 1)
    lagging = doctor([server], "--timeout", "300ms")
    os.kill(replica.process.pid, signal.SIGCONT)
    assert lagging.findings["replica-lag"]["subject"].endswith(str(replica.port))
    server.stop()
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "down", "the link is down")
    assert doctor([replica]).findings["no-primary"]["severity"] == "critical"


def test_memory_near_the_limit(server, db, doctor):
    db.set("ballast", b"x" * 4_000_000)
    load_small_keys(server, 100_000)
    severities = []
    for share in (0.5, 0.93, 1.1):
        db.config_set("maxmemory", int(db.info("memory")["used_memory"] / share))
        severities.append(doctor([server]).findings.get("memory", {}).get("severity"))
    assert severities == [None, "warning", "critical"]


def test_a_big_key_and_one_whose_expiry_would_block(server, db, doctor):
    db.config_set("lazyfree-lazy-expire", "no")
    db.zadd("rank", {"first": 1})
    db.expire("rank", 3600)
    assert not {"big-key", "blocking-expiry"} & problems(doctor([server]))
    fill(server, ("ZADD", b"rank"), 60_000, lambda number: (number, b"%0100d" % number))
    findings = doctor([server]).findings
    assert findings["big-key"]["remedy"].startswith("remedis trim --key rank")
    follow(findings["blocking-expiry"])
    assert problems(doctor([server])) == {"big-key"}


def test_a_few_keys_that_lack_their_familys_ttl(server, db, doctor):
    load_small_keys(server, 100, b"config:%d")
    server.client.pipeline([("SET", f"wallet:{number}", 1, "EX", 300) for number in range(100)])
    assert "missing-ttl" not in problems(doctor([server]))
    db.persist("wallet:7")
    finding = doctor([server]).findings["missing-ttl"]
    assert "such as wallet:7" in finding["message"]
    follow(finding)
    assert 0 < db.ttl("wallet:7") <= 300
    assert db.ttl("config:7") == -1


def test_a_hot_key(server, doctor):
    with traffic(server, [f"k{number}" for number in range(40)]):
        assert "hot-key" not in problems(doctor([server]))
    with traffic(server, ["hot"] * 30 + [f"k{number}" for number in range(10)]):
        assert doctor([server]).findings["hot-key"]["subject"] == "hot"


def test_a_cluster_that_is_skewed_by_keys(cluster, doctor):
    load_incident_b(cluster, 6000)
    outcome = doctor(cluster)
    assert [f["code"] for result in outcome.json["results"] for f in result["findings"]].count("skew-keys") == 1
    follow(outcome.findings["skew-keys"])
    assert not {"skew-keys", "skew-bytes", "skew-ops", "open-slots"} & problems(doctor(cluster))


def test_a_cluster_that_is_skewed_by_memory_and_by_traffic(cluster, doctor):
    cluster[0].client.pipeline([("SET", f"{{b}}{number}", b"x" * 500_000) for number in range(50)])
    with traffic(cluster[2], [f"{{a}}{number}" for number in range(20)]):
        findings = doctor(cluster[:1]).findings
    assert findings["skew-bytes"]["subject"] == "node-1"
    assert findings["skew-ops"]["subject"].endswith(str(cluster[2].port))
    assert findings["skew-ops"]["remedy"].startswith("remedis rebalance --by ops")


def test_an_open_slot(cluster, doctor):
    cluster[1].call("CLUSTER", "SETSLOT", 7, "IMPORTING", cluster[0].call("CLUSTER", "MYID"))
    follow(doctor(cluster).findings["open-slots"])
    assert "open-slots" not in problems(doctor(cluster))


def test_a_dead_primary_is_critical_from_any_other_node(cluster, doctor):
    assert not {"node-down", "cluster-down"} & problems(doctor(cluster[:1]))
    cluster[2].stop()
    outcome = doctor(cluster[:1])
    assert outcome.code == 3
    assert outcome.findings["node-down"]["subject"] == f"127.0.0.1:{cluster[2].port}"
    wait_until(lambda: b"master,fail " in cluster[0].call("CLUSTER", "NODES"), "the others have noticed")
    assert "10,922 of" in doctor(cluster[:1]).findings["cluster-down"]["message"]


def test_a_check_that_cannot_run_says_so_and_does_not_pass(sandbox, doctor):
    managed = sandbox.server('rename-command CONFIG ""', 'rename-command SLOWLOG ""')
    result = doctor([managed], file_access=False).result
    unchecked = {finding["subject"] for finding in result["findings"] if finding["code"] == "not-checked"}
    assert unchecked == {"hardening", "persistence", "slow commands", "latency events"}
    assert "4 could not run" in result["message"]


def test_metrics_and_a_notice_cover_a_dead_host_too(sandbox, server, doctor, tmp_path):
    dead = sandbox.server(start=False)
    with webhook() as (url, posts):
        assert doctor([server, dead], "--prometheus", tmp_path / "redis.prom", "--notify", url).code == 1
    families = text_string_to_metric_families((tmp_path / "redis.prom").read_text())
    values = {(s.name, s.labels.get("host")): s.value for family in families for s in family.samples}
    assert values["remedis_up", server.name] == 1
    assert values["remedis_up", dead.name] == 0
    assert values["remedis_lazyfree_pending_objects", server.name] == 0
    assert set(re.findall(r"remedis_\w+", (ROOT / "templates/alerts.yml").read_text())) <= {name for name, _ in values}
    assert [dead.name in post["message"] and "settings" in post["message"] for post in posts] == [True]


@pytest.mark.skipif(not shutil.which("promtool"), reason="no promtool; ./run test installs it")
def test_prometheus_accepts_the_alert_rules():
    done = subprocess.run(["promtool", "check", "rules", ROOT / "templates/alerts.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "9 rules found" in done.stdout, done.stderr


@pytest.mark.any_server
def test_it_never_says_that_nothing_is_wrong_with_what_it_has_not_seen(sandbox, server, tmp_path):
    (down := sandbox.server()).stop()
    for servers, said in (([down], "No server was examined"), ([server, down], "1 host could not be examined")):
        inventory = sandbox.inventory(fleet=servers)
        outcome = remedis("doctor", "-i", inventory, "--sample-for", "50ms", "--playbook", tmp_path / "cure.yml")
        assert said in outcome.out
        assert "nothing is wrong" not in outcome.out
        assert f"without remedies here: {down.name}" in (tmp_path / "cure.yml").read_text()


@pytest.mark.any_server
def test_a_playbook_of_remedies_holds_no_secret(server, db, tmp_path):
    key = f"events:{server.password}"
    server.client.pipeline([("XADD", key, "*", "n", number) for number in range(1000)])
    db.xgroup_create(key, "gone", 0)
    remedis("doctor", "--url", server.url, "--sample-for", "50ms", "--playbook", tmp_path / "cure.yml")
    written = (tmp_path / "cure.yml").read_text()
    assert "By hand: remedis trim" in written
    assert server.password not in written


def test_checks_of_the_sample_do_not_pass_without_one(sandbox, doctor):
    server = sandbox.server('rename-command SCAN ""', "maxmemory 1gb", "maxmemory-policy allkeys-lru")
    server.call("SET", "order", 1)
    findings = doctor([server]).result["findings"]
    unchecked = {finding["subject"] for finding in findings if finding["code"] == "not-checked"}
    assert {"TTLs", "lengths of TTLs", "eviction policy", "streams", "sets"} <= unchecked


def test_a_primary_that_lacks_its_replicas_is_found_without_config(sandbox, doctor):
    server = sandbox.server('rename-command CONFIG ""', "min-replicas-to-write 1")
    assert doctor([server]).findings["writes-refused"]["severity"] == "critical"


def test_the_copy_on_disk_does_not_pass_without_config(sandbox, doctor):
    server = sandbox.server('rename-command CONFIG ""', 'save ""')
    sandbox.replica(server)
    findings = doctor([server]).result["findings"]
    assert "copy on disk" in {finding["subject"] for finding in findings if finding["code"] == "not-checked"}
