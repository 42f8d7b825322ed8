"""Each reported incident, through the whole loop: cause it, see it named, paste the remedy, see it cured."""

import shlex
from pathlib import Path

import pytest

from remedis.operations.diagnose.doctor.catalog import CAUSES, codes
from remedis.sandbox.incidents import fill, load_small_keys
from remedis.sandbox.reported import INCIDENTS
from remedis.sandbox.servers import wait_until
from tests.operations.diagnose.test_doctor import follow, problems, traffic
from tests.operations.diagnose.test_page import NAMED
from tests.support.cli import ROOT, remedis
from tests.support.servers import client, quick_snapshot


def examine(*flags):
    return remedis("doctor", "--json", "--sample-for", "100ms", "--client-timeout", "1m", *flags)


@pytest.fixture
def use(sandbox, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda servers: monkeypatch.setenv("REMEDIS_INVENTORY", str(sandbox.inventory(True, fleet=servers)))


def info(server, name):
    return client(server).info("all")[name]


def primaries_by_machine(servers):
    return sorted(server.variables["ansible_host"] for server in servers if info(server, "role") == "master")


# For each code: what the servers must show afterwards, and the keys that the remedy is meant to change.
CURED = {
    "writes-refused": (lambda servers: client(servers[0]).set("order:0", "value-0"), None),
    "clients-near-limit": (lambda servers: info(servers[0], "connected_clients") < 10, None),
    "client-buffer": (lambda servers: info(servers[0], "used_memory") < 20 * 2**20, None),
    "script-cache": (lambda servers: info(servers[0], "number_of_cached_scripts") < 10, None),
    "fragmentation": (lambda servers: info(servers[0], "allocator_frag_bytes") < 20 * 2**20, None),
    "family-without-ttl": (lambda servers: info(servers[0], "db0")["expires"] == 30_000, b"celery-task-meta-"),
    "dead-group": (
        lambda servers: [g["name"] for g in client(servers[0]).xinfo_groups("events")] == [b"mailer"],
        b"events",
    ),
    "orphan-pending": (lambda servers: client(servers[0]).xpending("events", "mailer")["pending"] == 150, b"events"),
    "dangling-members": (lambda servers: client(servers[0]).scard("tag:products") == 2000, b"tag:"),
    "eviction-risk": (lambda servers: info(servers[0], "maxmemory_policy") == "noeviction", None),
    "resync-risk": (
        lambda servers: (
            "slave 268435456" in servers[0].client.setting("client-output-buffer-limit").replace("replica", "slave")
        ),
        None,
    ),
    "no-masterauth": (lambda servers: servers[0].client.setting("masterauth") == servers[0].password, None),
    "restart-would-lose": (lambda servers: info(servers[0], "aof_enabled") == 1, None),
    "users-differ": (lambda servers: all("checkout" in s.config_file.read_text() for s in servers), None),
    "no-replica": (lambda servers: client(servers[1]).dbsize() == 500, None),
    "same-machine": (lambda servers: primaries_by_machine(servers) == ["rack-a", "rack-b", "rack-c"], None),
    "ghost-node": (lambda servers: all(len(s.call("CLUSTER", "NODES").splitlines()) == 3 for s in servers), None),
}


def test_every_incident_has_a_test_a_metric_and_an_entry_in_the_manual():
    # The causes of a broken group have their tests with those of `repair`.
    assert set(INCIDENTS) - set(CAUSES) == {*CURED, "no-quorum", "kernel", "cert-expiring", *NAMED} - set(CAUSES)
    assert set(INCIDENTS) <= set(codes())
    assert [code for code in codes() if f"`{code}`" not in (ROOT / "docs/doctor.md").read_text()] == []


@pytest.mark.parametrize("code", CURED)
def test_the_remedy_cures_it_and_nothing_else_is_lost(code, sandbox, use):
    use(servers := INCIDENTS[code](sandbox))
    is_cured, changed = CURED[code]

    def bystanders():
        held = {} if code == "same-machine" else quick_snapshot(client(servers[0]))
        return {key: value for key, value in held.items() if not (changed and key.startswith(changed))}

    before, outcome = bystanders(), examine()
    assert code in outcome.findings, outcome.text
    assert sandbox.password not in outcome.text
    finding = outcome.findings[code]
    assert ("--check" in finding["remedy"]) >= bool(changed)
    if "--check" in finding["remedy"]:
        assert remedis(*shlex.split(finding["remedy"])[1:]).code == 0
        assert not is_cured(servers)
    follow(finding)
    assert is_cured(servers)
    assert bystanders() == before
    assert code not in examine().findings


def test_no_quorum_names_the_sentinels_to_start(sandbox, use):
    use(servers := INCIDENTS["no-quorum"](sandbox))
    finding = examine().findings["no-quorum"]
    assert finding["severity"] == "critical"
    assert finding["message"].endswith("Start sentinel-2, sentinel-3")
    servers[-1].start()
    assert problems(examine()) & {"no-quorum", "sentinel-down"} == {"sentinel-down"}


def test_the_kernel_is_reported_as_it_is(sandbox, use):
    use(INCIDENTS["kernel"](sandbox))
    pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    wrong = {
        "vm.overcommit_memory": Path("/proc/sys/vm/overcommit_memory").read_text().strip() != "1",
        "transparent huge pages": pages.exists() and "[always]" in pages.read_text(),
    }
    found = {finding["subject"] for finding in examine().result["findings"] if finding["code"] == "kernel"}
    assert found - {"swap"} == {subject for subject, is_wrong in wrong.items() if is_wrong}


@pytest.mark.parametrize("setting", ["maxmemory 1mb", "min-replicas-to-write 1"])
def test_other_causes_of_refused_writes(server, db, use, setting):
    use([server])
    load_small_keys(server, 30_000, b"order:%d")
    db.config_set(*setting.split())
    outcome = examine()
    assert outcome.code == 3
    follow(outcome.findings["writes-refused"])
    assert db.set("order:new", 1)


def test_a_server_with_no_connection_left(sandbox, use):
    use([sandbox.server("maxclients 1")])
    assert examine().findings["clients-near-limit"]["severity"] == "critical"


def test_short_memory_is_accounted_for_from_the_largest_part(sandbox, use):
    use(servers := INCIDENTS["client-buffer"](sandbox))
    client(servers[0]).config_set("maxmemory", int(info(servers[0], "used_memory") * 1.05))
    wait_until(lambda: info(servers[0], "mem_clients_normal") > 2**27, "INFO has counted it")
    finding = examine().findings["memory"]
    assert "It is in client buffers" in finding["message"]
    assert "--kill" in finding["remedy"]


@pytest.mark.parametrize("queue", ["celery", "emails", "rq:queue:default", "queue:mailers", "bull:video:wait"])
def test_no_advice_shortens_a_queue(server, db, use, queue):
    use([server])
    fill(server, ("LPUSH", queue), 3000, lambda number: (b"%02000d" % number,))
    db.sadd("_kombu.binding.emails", "emails")
    for outcome in (examine(), remedis("bigkeys", "--json")):
        finding = outcome.findings["big-key"]
        assert finding["remedy"] == ""
        assert "workers" in finding["message"]


def test_advice_on_big_keys_removes_nothing_even_without_its_check(server, db, use):
    use([server])
    fill(server, ("RPUSH", "log"), 3000, lambda number: (b"%02000d" % number,))
    fill(server, ("SADD", "members"), 3000, lambda number: (b"%02000d" % number,))
    remedies = {finding["subject"]: finding for finding in remedis("bigkeys", "--json").result["findings"]}
    assert remedies["members"]["remedy"].startswith("remedis split --key members --check")
    assert "--check" in remedies["log"]["remedy"]
    assert "yours to choose" in remedies["log"]["message"]
    follow(remedies["log"])
    assert db.llen("log") == 3000


def test_a_remedy_leaves_out_the_families_that_its_pattern_covers(server, db, use):
    use([server])
    load_small_keys(server, 12_000, b"session:%d")
    load_small_keys(server, 300, b"session:%d:owner")
    follow(examine().findings["family-without-ttl"])
    assert db.ttl("session:7") > 0
    assert db.ttl("session:7:owner") == -1


def test_the_playbook_removes_nothing_unless_its_tag_is_named(sandbox, use):
    use(servers := INCIDENTS["dangling-members"](sandbox))
    db = client(servers[0])
    db.rename("tag:products", key := "tag:{{ 7 * 7 }}\n- x")
    examine("--playbook", "cure.yml")
    assert remedis("play", "cure.yml", "--yes").code == 0
    assert db.scard(key) == 20_000
    assert "not-hardened" not in examine().findings
    assert remedis("play", "cure.yml", "--yes", "--tags", "dangling-members").code == 0
    assert db.scard(key) == 2000


def test_each_problem_is_said_once_and_the_worst_comes_first_and_last(sandbox, use):
    use(servers := [sandbox.server() for _ in range(6)])
    servers[4].call("CONFIG", "SET", "min-replicas-to-write", 1)
    first, second = (remedis("doctor", "--since", "1ms").out for _ in range(2))
    assert first.count("not-hardened") == 1
    assert "--limit fleet\n" in first
    assert first.strip().splitlines()[1] == "critical: writes-refused on server-5"
    assert first.strip().splitlines()[-2] == "Do first: writes-refused on server-5"
    assert first == second
    assert remedis("harden", "--check").out.count("+ slowlog-max-len") == 1


def test_a_small_healthy_pair_under_load_raises_no_warning(sandbox, server, db, use):
    use([server, sandbox.replica(server)])
    remedis("harden", "--only", "--set", "save=3600 1")
    remedis("harden")
    load_small_keys(server, 15_000, b"user:%d")
    fill(server, ("SADD", "followers"), 5000, lambda number: (b"friend:%d" % number,))
    db.xgroup_create("events", "mailer", "$", mkstream=True)
    db.xadd("events", {"n": 1})
    with traffic(server, [f"user:{number}" for number in range(40)]):
        assert problems(examine()) == set()
