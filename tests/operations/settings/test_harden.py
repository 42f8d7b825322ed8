import json
import re
import shlex

import pytest

from remedis.sandbox.servers import wait_until
from remedis.toolkit.config import goals
from remedis.toolkit.config.goals import Goal
from tests.support.cli import ROOT, remedis
from tests.support.servers import client

LAZY = ["eviction", "expire", "server-del", "user-del", "user-flush"]
WANTED = {
    **{f"lazyfree-lazy-{name}": "yes" for name in LAZY},
    "replica-lazy-flush": "yes",
    "slowlog-log-slower-than": "5000",
    "slowlog-max-len": "1024",
    "latency-monitor-threshold": "25",
}


def setting(server, name):
    return client(server).config_get(name)[name]


def hardened(server):
    connection = client(server)
    return all(connection.config_get(name) == {name: value} for name, value in WANTED.items())


def audit(state_dir):
    return [json.loads(line) for line in (state_dir / "audit.ndjson").read_text().splitlines()]


@pytest.fixture
def harden(server):
    return lambda *flags: remedis("harden", "--url", server.url, "--json", *flags)


def test_check_lists_the_changes_that_a_run_then_makes(harden, server, state_dir):
    planned = harden("--check")
    assert planned.code == 0
    assert planned.result["status"] == "changed"
    assert not hardened(server)
    assert not state_dir.exists()
    changes = harden().result["changes"]
    assert {"subject": "slowlog-max-len", "before": "128", "after": "1024", "unit": ""} in changes
    assert planned.result["changes"] == changes
    assert hardened(server)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("0", "5000", "1"),) * 2,
        (("-1", "0", "0"), ("5000", "1024", "25")),
        (("5001", "1023", "26"), ("5000", "1024", "25")),
    ],
)
def test_only_a_stricter_value_stays(harden, server, db, before, after):
    names = list(WANTED)[-3:]
    for name, value in zip(names, before, strict=True):
        db.config_set(name, value)
    harden()
    assert tuple(setting(server, name) for name in names) == after


def test_set_beats_redis_config_which_beats_the_baseline(sandbox, server):
    inventory = sandbox.inventory(cache=[server])
    (sandbox.folder / "group_vars").mkdir()
    (sandbox.folder / "group_vars/cache.yml").write_text(
        "redis_config:\n  slowlog-max-len: 10\n  timeout: 5\n  slave-lazy-flush: no\n  save: [900 1, 300 10]\n"
    )
    assert remedis("harden", "-i", inventory, "--set", "timeout=9").code == 0
    names = ("slowlog-max-len", "timeout", "replica-lazy-flush", "save")
    assert [setting(server, name) for name in names] == ["10", "9", "no", "900 1 300 10"]


def test_a_value_that_the_server_spells_differently_converges(harden):
    asked = ["maxmemory=2gb", 'save="900 1"', "notify-keyspace-events=AKE", "MAXMEMORY-POLICY=AllKeys-LRU"]
    asked += ["client-output-buffer-limit=replica 1gb 64mb 60"]
    flags = [word for pair in asked for word in ("--set", pair)]
    assert harden(*flags).result["status"] == "changed"
    assert harden(*flags).result["status"] == "ok"


def test_a_value_that_the_server_adjusts_is_named_and_converges(harden):
    assert "500" in harden("--set", "hz=9999").findings["adjusted"]["message"]
    assert harden("--set", "hz=9999").result["status"] == "ok"


def test_a_run_that_changes_nothing_leaves_the_one_before_to_undo(harden, server):
    harden()
    assert harden("--set", "maxmemory-policy=sometimes").code == 1
    harden("--undo")
    assert setting(server, "slowlog-max-len") == "128"


def test_a_baseline_setting_that_the_server_lacks_is_skipped_and_named(harden, server, monkeypatch):
    monkeypatch.setattr(goals, "BASELINE", (*goals.BASELINE, Goal("from-a-later-release", "yes")))
    outcome = harden()
    assert outcome.code == 0
    assert outcome.findings["not-available"]["subject"] == "from-a-later-release"
    server.restart()
    assert hardened(server)


def test_an_unknown_setting_fails_before_any_change(harden, server):
    outcome = harden("--set", "maxmemory-polcy=noeviction")
    assert outcome.code == 1
    assert "Did you mean maxmemory-policy?" in outcome.result["message"]
    assert setting(server, "slowlog-max-len") == "128"


@pytest.mark.parametrize(
    "flags",
    ["--set timeout", "--set *=1", "--set slaveof=", "--persist edit", "--persist maybe", "--undo --set hz=5"],
)
def test_bad_flags_change_nothing(harden, server, flags):
    assert harden(*flags.split()).code == 2
    assert setting(server, "slowlog-max-len") == "128"


def test_with_file_access_a_hidden_config_is_cured_at_a_restart(sandbox):
    server = sandbox.server("rename-command CONFIG hidden")
    inventory = sandbox.inventory(file_access=True, cache=[server])
    refused = remedis("harden", "-i", inventory, "--json")
    assert refused.code == 1
    cure = remedis(*shlex.split(refused.findings["config-hidden"]["remedy"])[1:])
    assert cure.code == 0, cure.text
    assert "no live setting to change" not in cure.text
    server.restart()
    assert server.call("hidden", "GET", "slowlog-max-len")[1] == b"1024"
    assert remedis("harden", "-i", inventory, "--at-restart", "--only", "--set", "appendonly=yes").code == 1
    assert "appendonly" not in server.config_file.read_text()


@pytest.mark.any_server
@pytest.mark.parametrize("flags", [["--check"], []])
def test_a_file_that_ansible_manages_gets_a_warning_with_the_lines_for_its_template(sandbox, server, flags):
    server.config_file.write_text("#\n# Ansible managed\n" + server.config_file.read_text())
    outcome = remedis("harden", "-i", sandbox.inventory(file_access=True, cache=[server]), "--json", *flags)
    assert outcome.code == 0
    assert "slowlog-max-len 1024" in outcome.findings["managed-file"]["message"]


def test_a_managed_service_gets_the_list_for_its_console_and_other_tasks_work(sandbox):
    server = sandbox.server('rename-command CONFIG ""')
    outcome = remedis("harden", "--url", server.url, "--json")
    assert outcome.code == 1
    assert all(f"{name}={value}" in outcome.findings["config-hidden"]["message"] for name, value in WANTED.items())
    client(server).rpush("log", *range(10))
    assert remedis("trim", "--url", server.url, "--key", "log", "--keep-first", 3, "--yes").code == 0
    assert client(server).llen("log") == 3


def test_every_change_is_appended_to_the_audit_log(harden, server, state_dir):
    changes = harden().result["changes"]
    first = audit(state_dir)
    logged = [{key: entry[key] for key in changes[0]} for entry in first if "after" in entry]
    assert logged == changes
    assert logged[-1]["after"] == "CONFIG REWRITE"
    assert all(entry["when"] and "@" in entry["who"] and str(server.port) in entry["host"] for entry in first)
    harden("--undo")
    assert audit(state_dir)[: len(first)] == first
    assert any(entry.get("after") == "128" for entry in audit(state_dir)[len(first) :])


@pytest.mark.parametrize("persist", ["edit", "rewrite"])
def test_no_password_reaches_the_output_or_the_state_folder(sandbox, state_dir, persist):
    server = sandbox.server("user app on >app-Secret ~* +@all", 'MASTERAUTH "old Secret"')
    common = ["harden", "-i", sandbox.inventory(True, cache=[server])]
    flags = ["--set", "masterauth=new-Secret", "--guard-user", "app", "--persist", persist]
    runs = [[*flags, "--check"], [*flags, "--check", "--json"], flags, ["--undo"], ["--set", "masterauth new-Secret"]]
    outcomes = [remedis(*common, *run) for run in runs]
    assert [outcome.code for outcome in outcomes] == [0, 0, 0, 1, 2]  # the old password is not kept, so it stays undone
    seen = "".join(outcome.text for outcome in outcomes).encode() + b"".join(
        map(type(state_dir).read_bytes, state_dir.iterdir())
    )
    assert b"masterauth" in seen
    assert not re.search(b"Secret|s3cret", seen)


@pytest.mark.parametrize("flags", [[], ["--serial", 1]])
def test_replicas_go_before_their_primaries_along_a_chain(sandbox, state_dir, flags):
    top = sandbox.server(name="top")
    middle = sandbox.replica(top, name="middle")
    leaf = sandbox.replica(middle, name="leaf")
    assert remedis("harden", "-i", sandbox.inventory(cache=[top, middle, leaf]), *flags).code == 0
    hosts = [entry["host"] for entry in audit(state_dir)]
    assert hosts == sorted(hosts, key=["leaf", "middle", "top"].index)
    assert all(map(hardened, (top, middle, leaf)))


def test_an_unlisted_replica_is_named_and_discover_includes_it(sandbox, server):
    replica, inventory = sandbox.replica(server), sandbox.inventory(True, cache=[server])
    warning = remedis("harden", "-i", inventory, "--json", "--set", "hz=20").findings["unlisted-peer"]
    assert warning["subject"] == f"127.0.0.1:{replica.port}"
    assert not hardened(replica)
    outcome = remedis(*warning["remedy"].split()[1:], "--json")
    assert "unlisted-peer" not in outcome.findings
    replica.restart()
    assert hardened(replica)
    assert setting(replica, "hz") == "20"


def test_the_remedy_for_an_unlisted_replica_keeps_a_setting_for_the_restart(sandbox, server):
    sandbox.replica(server)
    flags = "--json", "--only", "--set", "hz=20", "--at-restart"
    outcome = remedis("harden", "-i", sandbox.inventory(True, cache=[server]), *flags)
    assert "--at-restart" in outcome.findings["unlisted-peer"]["remedy"]


def test_discover_finds_a_whole_cluster_from_one_member(cluster):
    command = ["harden", "--url", cluster[0].url, "--json"]
    assert [finding["code"] for finding in remedis(*command, "--check").result["findings"]] == ["unlisted-peer"] * 2
    assert len(remedis(*command, "--discover").results) == 3
    assert all(map(hardened, cluster))


def test_serial_stops_at_the_first_failure(sandbox):
    servers = [sandbox.server(), sandbox.server('rename-command CONFIG ""'), sandbox.server()]
    outcome = remedis("harden", "-i", sandbox.inventory(cache=servers), "--serial", 1, "--json")
    assert [result["status"] for result in outcome.json["results"]] == ["changed", "failed", "skipped"]
    assert outcome.code == 1
    assert hardened(servers[2]) is False


@pytest.mark.parametrize(
    ("user", "said"), [("ops", "remedis logs in"), ("sync", "replication"), ("opps", "Did you mean ops")]
)
def test_a_guard_refuses_the_wrong_user(sandbox, user, said):
    server = sandbox.server("user ops on >pw ~* +@all", "user sync on >pw +@all", "masteruser sync")
    before = client(server).acl_list()
    outcome = remedis("harden", "--url", f"redis://ops:pw@127.0.0.1:{server.port}", "--guard-user", user)
    assert outcome.code == 1
    assert said in outcome.text
    assert client(server).acl_list() == before


@pytest.mark.slow
def test_the_rights_in_the_manual_are_enough_and_each_is_needed(sandbox):
    rows = dict(re.findall(r"^\| `(h[^`]+)` \| `(\+[^`]+)` \|$", (ROOT / "docs/harden.md").read_text(), re.MULTILINE))
    assert len(rows) == 4
    for command, cell in rows.items():
        rights = cell.replace("\\|", "|").split()
        for missing in [*rights, None]:
            acl = sandbox.folder / "users.acl"
            ops = " ".join(right for right in rights if right != missing)
            users = f"user default on >{sandbox.password} ~* +@all\nuser app on nopass +@all\nuser ops on >pw {ops}\n"
            acl.write_text(users)
            server = sandbox.server(f"aclfile {acl}")
            inventory = sandbox.inventory("edit" in command, cache=[server])
            inventory.write_text(inventory.read_text() + "redis_username=ops\nredis_password=pw\n")
            outcome = remedis(*command.replace("USER", "app").split(), "-i", inventory)
            assert outcome.code == bool(missing), (command, missing, outcome.text)
            assert not missing or f"ACL SETUSER ops +{missing[1:].partition('|')[0]}" in outcome.text
            server.stop()


@pytest.mark.parametrize("already", [[], ["maxmemory", "3mb"]], ids=["a lower limit", "a policy that evicts"])
def test_a_setting_that_would_evict_at_once_needs_a_flag(server, db, already):
    db.mset({f"k{number}": b"x" * 100_000 for number in range(60)})
    if already:
        db.config_set(*already)
    words = ["harden", "--url", server.url, "--set", "maxmemory=3MB", "--set", "maxmemory-policy=allkeys-lru"]
    for refused in (remedis(*words, "--check"), remedis(*words)):
        assert refused.code == 1
        assert "would evict keys" in refused.out
        assert db.dbsize() == 60
    assert remedis(*words, "--allow-eviction").code == 0
    assert db.dbsize() < 60


@pytest.fixture
def full_cache(db):
    db.config_set("maxmemory-policy", "allkeys-lru")
    db.config_set("maxmemory", db.info("memory")["used_memory"] + 4 * 2**20)
    for number in range(100):
        db.set(f"k{number}", b"x" * 50_000)


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_a_policy_that_leaves_a_full_cache_nothing_to_evict_needs_a_flag(harden, db, full_cache, policy):
    refused = harden("--set", f"maxmemory-policy={policy}")
    assert refused.code == 1
    assert "refuse writes" in refused.text
    assert db.config_get("maxmemory-policy") == {"maxmemory-policy": "allkeys-lru"}
    assert harden("--set", f"maxmemory-policy={policy}", "--allow-eviction").code == 0


def test_a_full_cache_stops_evicting_together_with_a_higher_limit(harden, full_cache):
    assert harden("--set", "maxmemory-policy=noeviction", "--set", "maxmemory=100mb").code == 0


def test_a_new_port_for_a_primary_warns_of_its_replicas(sandbox):
    sandbox.replica(primary := sandbox.server())
    plan = remedis("harden", "--url", primary.url, "--only", "--set", "port=1", "--check", "--json")
    assert "address-changes" in plan.findings


def test_a_replica_that_would_refuse_reads_at_once_gets_a_warning(sandbox, harden, db):
    db.replicaof("127.0.0.1", sandbox.free_port())
    assert "reads-refused" in harden("--only", "--set", "replica-serve-stale-data=no", "--check").findings


@pytest.mark.parametrize("flags", [[], ["--check"], ["--allow-eviction"]], ids=["run", "check", "eviction allowed"])
def test_a_primary_is_not_made_to_need_replicas_that_it_lacks(harden, db, flags):
    db.set("order", 1)
    refused = harden("--set", "min-replicas-to-write=1", *flags)
    assert refused.code == 1
    assert "would refuse all writes" in refused.text
    assert db.set("order", 2)


def test_undo_does_not_bring_back_a_need_for_replicas_that_are_still_gone(harden, db):
    db.set("order", 1)
    db.config_set("min-replicas-to-write", 1)
    assert harden("--only", "--set", "min-replicas-to-write=0", "--persist", "none").code == 0
    assert harden("--undo").code == 1
    assert db.set("order", 2)


def test_an_empty_primary_may_need_replicas_that_are_yet_to_come(harden):
    outcome = harden("--set", "min-replicas-to-write=1", "--persist", "none")
    assert outcome.code == 0
    assert "would refuse all writes" in outcome.findings["writes-refused"]["message"]


def test_a_drained_queue_is_not_made_to_need_replicas(harden, db):
    db.rpush("jobs", 1)
    db.lpop("jobs")
    db.save()
    assert harden("--only", "--set", "min-replicas-to-write=1").code == 1
    assert db.rpush("jobs", 2)


def test_an_empty_primary_with_a_waiting_worker_is_not_made_to_need_replicas(harden, server, db):
    worker = client(server).connection_pool.make_connection()
    worker.send_command("BLPOP", "jobs", 0)
    wait_until(lambda: db.info("clients")["blocked_clients"], "the worker to wait")
    outcome = harden("--only", "--set", "min-replicas-to-write=1")
    worker.disconnect()
    assert "Connect the replicas first" in outcome.result["message"]


def test_a_primary_and_its_replica_may_need_one_replica(sandbox):
    primary = sandbox.server()
    replica = sandbox.replica(primary)
    db = client(primary)
    db.set("order", 1)
    wait_until(lambda: db.wait(1, 100), "the replica to be in step")
    words = ["harden", "--url", primary.url, "--url", replica.url, "--set", "min-replicas-to-write=1"]
    assert remedis(*words, "--persist", "none").code == 0
    assert db.set("order", 2)


@pytest.fixture
def application(server):
    connections = [client(server, single_connection_client=True) for _ in range(10)]
    for connection in connections:
        connection.ping()
    yield
    for connection in connections:
        connection.close()


@pytest.mark.parametrize("flags", [[], ["--check"], ["--allow-eviction"]], ids=["run", "check", "eviction allowed"])
def test_maxclients_is_not_lowered_below_the_connections_in_use(harden, server, application, flags):
    refused = harden("--set", "maxclients=5", *flags)
    assert refused.code == 1
    assert "would refuse new ones" in refused.text
    assert client(server).ping()


def test_maxclients_may_be_lowered_while_it_leaves_room(harden, server, application):
    assert harden("--set", "maxclients=50", "--persist", "none").code == 0
    assert setting(server, "maxclients") == "50"


def test_undo_does_not_bring_back_a_maxclients_that_is_outgrown(harden, server, db, request):
    db.config_set("maxclients", 8)
    assert harden("--only", "--set", "maxclients=50", "--persist", "none").code == 0
    request.getfixturevalue("application")
    assert harden("--undo").code == 1
    assert client(server).ping()


def test_two_names_for_one_server_must_agree_on_its_settings(server, tmp_path):
    (tmp_path / "hosts.yml").write_text(
        "all:\n  hosts:\n"
        "    first: {redis_config: {timeout: 100}}\n"
        "    second: {redis_config: {hz: 20}}\n"
        f"  vars: {{redis_host: 127.0.0.1, redis_port: {server.port}, redis_password: {server.password}}}\n"
    )
    outcome = remedis("harden", "-i", tmp_path / "hosts.yml", "--persist", "none")
    assert outcome.code == 1
    assert "it is the same server as" in outcome.text
