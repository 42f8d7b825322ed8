"""The collection remedis.redis, under the real ansible-core. A start of Ansible is slow, so a test has many steps."""

import json
import os

import pytest

from remedis.ansible.layout import write_collection
from remedis.ansible.pages import ModuleDocFragment
from remedis.framework import registry
from remedis.sandbox.servers import wait_until
from tests.support.ansible import ansible
from tests.support.cli import ROOT, remedis
from tests.support.fleets import Supervisor
from tests.support.servers import client

pytestmark = pytest.mark.any_server


@pytest.fixture
def run(tmp_path):
    write_collection(tmp_path / "site")
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
    log = str(tmp_path / "ansible.log")
    return lambda program, *words: ansible(program, *words, cwd=tmp_path, PYTHONPATH=path, ANSIBLE_LOG_PATH=log)


@pytest.fixture
def playbook(run, tmp_path):
    def play(inventory, plays, *flags):
        plays = [{"hosts": "all", "gather_facts": False, **play} for play in plays]
        (tmp_path / "book.yml").write_text(json.dumps(plays, indent=1))
        done = run("playbook", "-i", inventory, "book.yml", *flags)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
        return done.stdout + done.stderr

    return play


def step(module, options, **keywords):
    return {f"remedis.redis.{module}": options, **keywords}


def add(key, amount=1, **keywords):
    return step("redis", {"command": ["INCRBY", key, amount]}, **keywords)


def holds(*conditions):
    return {"assert": {"that": list(conditions)}}


def test_a_write_reaches_a_keyspace_once_by_every_route(playbook, sandbox, server, db, tmp_path):
    replicas = [sandbox.replica(server) for _ in range(2)]
    (tmp_path / "included.yml").write_text(json.dumps([add("included")]))
    linear = [
        add("linear", 100, register="sent"),
        holds("sent.reply == 100", "sent is changed"),
        add("loop", "{{ item }}", loop=[1, 1]),
        add("uneven", "{{ item }}", loop=[1, 10], when=f"item == 10 or inventory_hostname == '{server.name}'"),
        add("{{ inventory_hostname }}"),
        add("retried", retries=1, delay=0, ignore_errors=True),
        step("redis", {"command": "INCR limited", "limit": "cache"}),
    ]
    plays = [
        {"tasks": linear},
        {"serial": 1, "tasks": [add("serial"), {"include_tasks": "included.yml"}]},
        {"strategy": "free", "tasks": [add("free")]},
    ]
    playbook(sandbox.inventory(cache=sandbox.servers), plays, "--forks", 2)
    once = dict.fromkeys(["limited", "serial", "included", "free", *(each.name for each in (server, *replicas))], 1)
    counters = {key.decode(): int(db.get(key)) for key in db.scan_iter()}
    assert counters == {"linear": 100, "loop": 2, "uneven": 11, **once}


def test_a_bound_counts_all_hosts_before_any_is_changed(playbook, sandbox):
    servers = [sandbox.server() for _ in range(3)]
    for server in servers:
        client(server).mset({f"{family}:{number}": 1 for family in ("old", "tmp") for number in range(80)})
    over = {"match": "old:*", "max_keys": 100, "archive": "{{ inventory_hostname }}.nd", "db": "{{ omit }}"}
    steps = [
        step("delete", over, register="over", ignore_errors=True),
        holds("over is failed"),
        step("delete", {"match": "tmp:*", "max_keys": 160}, when=f"inventory_hostname != '{servers[0].name}'"),
    ]
    playbook(sandbox.inventory(cache=servers), [{"serial": 2, "tasks": steps}])
    assert [client(server).dbsize() for server in servers] == [160, 80, 80]


def test_a_check_a_run_and_its_undo_show_no_password(playbook, run, sandbox, tmp_path):
    primary = sandbox.server()
    replica = sandbox.replica(primary)
    client(primary).rpush("log", *range(100))
    (tmp_path / "key").write_text("the vault's password")
    (tmp_path / "secrets.yml").write_text(f"vault_password: {sandbox.password}")
    assert run("vault", "encrypt", "--vault-password-file", "key", "secrets.yml").returncode == 0
    (tmp_path / "hosts.ini").write_text(f"a offset={primary.port - 1}\nb offset={replica.port - 1}")
    variables = {
        "redis_host": "127.0.0.1",
        "redis_port": "{{ offset + 1 }}",
        "redis_password": "{{ vault_password }}",
        "redis_retention": [{"delete": {"match": "{{ inventory_hostname | length }}:*"}}],
        "redis_unrelated": "{{ never_defined }}",
    }
    trim = {"key": "log", "keep_last": 10, "archive": "log.ndjson"}
    steps = [
        step("trim", trim, check_mode=True, register="plan"),
        step("trim", trim, register="trimmed"),
        step("trim", trim, register="again"),
        holds("plan is changed", "trimmed.counts.elements == 90", "again is not changed"),
        step("undo", {"run": "{{ trimmed.run }}"}),
        step("prune", {}),
        step("redis", {"command": ["CONFIG", "SET", "masterauth", "{{ vault_password }}"]}),
        step("redis", {"command": "CONFIG GET masterauth"}),
        step("trim", {"key": "log", "keep_lats": 1}, ignore_errors=True),
    ]
    play = {"vars_files": ["secrets.yml"], "vars": variables, "tasks": steps}
    output = playbook("hosts.ini", [play], "--vault-password-file", "key", "--diff", "-vvvv")
    assert client(primary).llen("log") == 100
    assert output.count("\n  + log  10 ") == 2  # once for the check, and once for the run
    assert "there is no option keep_lats. Did you mean keep_last?" in output
    assert sandbox.password not in output
    assert sandbox.password not in (tmp_path / "ansible.log").read_text()


@pytest.mark.slow
def test_a_group_fails_over_once_and_a_report_covers_the_batch(playbook, sandbox, server, tmp_path):
    replica = sandbox.replica(server)
    client(server).set("big", "x" * 2**21)
    wait_until(lambda: client(replica).exists("big"), "the key on the replica", 60)
    sentinels = sandbox.sentinels(server, "shop")
    steps = [
        step("bigkeys", {"csv": "big.csv"}),
        step("hosts", {}, register="seen"),
        holds("seen.tables.hosts | length == 2"),
    ]
    plays = [{"hosts": "cache", "tasks": steps}, {"tasks": [step("failover", {})]}]
    playbook(sandbox.inventory(cache=[server, replica], sentinels=sentinels), plays)
    assert client(replica).role()[0] == b"master"
    assert client(sentinels[0]).sentinel_master("shop")["config-epoch"] <= 1
    assert "big" in (tmp_path / "big.csv").read_text()
    assert remedis("history", "--all", "--json").out.count("remedis bigkeys") == 1


@pytest.mark.slow
def test_a_rotation_needs_the_whole_group_and_shows_neither_password(playbook, sandbox, server):
    replica = sandbox.replica(server)
    passwords = {"redis_password": "An0ther-one", "redis_old_password": sandbox.password}
    steps = [
        step("rotate", {}, when=f"inventory_hostname == '{server.name}'", ignore_errors=True),
        step("rotate", {}),
    ]
    inventory = sandbox.inventory(file_access=True, cache=sandbox.servers)
    output = playbook(inventory, [{"vars": passwords, "tasks": steps}], "--diff", "-vvvv")
    assert "the whole group must be selected" in output
    assert client(replica).config_get("masterauth") == {"masterauth": "An0ther-one"}
    assert [password for password in passwords.values() if password in output] == []


@pytest.mark.parametrize("task", registry.BUILT_IN)
def test_the_page_of_a_task_has_its_options(task):
    page = json.loads(getattr(ModuleDocFragment(), task.replace("-", "_").upper()))
    assert page["options"].keys() >= {"limit", "duty", *registry.load(task).model_fields}


def test_a_csv_has_the_rows_of_hosts_with_different_options(playbook, sandbox, tmp_path):
    servers = [sandbox.server() for _ in range(2)]
    for server in servers:
        client(server).set(f"big:{server.name}", "x" * 200_000)
    options = {"csv": "keys.csv", "min_size": "100kb", "match": "big:{{ inventory_hostname }}"}
    playbook(sandbox.inventory(cache=servers), [{"tasks": [step("bigkeys", options)]}])
    assert (tmp_path / "keys.csv").read_text().count("big:") == 2


def test_a_restore_puts_keys_only_into_the_keyspace_that_they_came_from(playbook, sandbox, tmp_path):
    own, other = servers = [sandbox.server() for _ in range(2)]
    client(own).set("old", 1)
    delete = step("delete", {"key": "old", "archive": "old.nd"}, when=f"inventory_hostname == '{own.name}'")
    playbook(sandbox.inventory(cache=servers), [{"tasks": [delete, step("restore", {"archive": "old.nd"})]}])
    assert client(own).exists("old")
    assert not client(other).exists("old")


def test_several_sources_replace_keys_only_under_a_limit(playbook, sandbox):
    first, second, target = (sandbox.server() for _ in range(3))
    client(first).set("one", 1)
    client(second).set("two", 2)
    options = {"match": "*", "to": target.name, "replace": True}
    tasks = [
        step("copy", options, register="alone", ignore_errors=True),
        holds("alone.failed", "'limit' in alone.msg"),
        step("copy", {**options, "limit": "sources"}),
    ]
    playbook(sandbox.inventory(sources=[first, second], targets=[target]), [{"hosts": "sources", "tasks": tasks}])
    assert client(target).dbsize() == 2


def test_a_retry_takes_the_host_that_was_not_started(playbook, sandbox, tmp_path):
    first, _ = servers = [sandbox.server("appendonly yes", name=name) for name in "ab"]
    with Supervisor(servers) as supervisor:
        flag, usual = tmp_path / "tried", first.variables["redis_restart_command"]
        first.variables["redis_restart_command"] = f"if [ -e {flag} ]; then {usual}; else touch {flag}; false; fi"
        tasks = [step("restart", {}, retries=1, delay=0)]
        playbook(sandbox.inventory(True, cache=servers), [{"serial": 1, "tasks": tasks}])
    assert supervisor.restarts == ["a", "b"]


def test_a_step_is_unfinished_if_any_of_its_hosts_is(playbook, sandbox):
    first, second = servers = [sandbox.server() for _ in range(2)]
    client(first).zadd("top", {1: 1, 2: 2})
    client(second).zadd("top", {number: number for number in range(50_000)})
    options = {"key": "top", "keep_highest": 1, "limit": "cache", "duty": 1, "budget": "0.01ms", "max_runtime": "2s"}
    tasks = [step("trim", options, register="trimmed"), holds("trimmed.unfinished")]
    playbook(sandbox.inventory(cache=servers), [{"hosts": second.name, "tasks": tasks}])


def test_a_copy_that_runs_out_of_time_fails(playbook, sandbox, server, db, tmp_path):
    db.set("key", 1)
    target = sandbox.server()
    (tmp_path / "pause").touch()
    stopped = {"pause_file": str(tmp_path / "pause"), "max_runtime": "0.2s"}
    tasks = [
        step("copy", {"key": "key", "to": target.name, **stopped}, register="copied", ignore_errors=True),
        step("delete", {"key": "key", **stopped}, register="deleted"),
        step("delete", {"key": "key", **stopped}, register="r", failed_when="r.unfinished", ignore_errors=True),
        holds("copied is failed", "copied.unfinished", "deleted.unfinished", "r is failed"),
    ]
    playbook(sandbox.inventory(old=[server], new=[target]), [{"hosts": "old", "tasks": tasks}])


def test_failed_when_and_changed_when_apply(playbook, sandbox, server, db):
    db.set("text", "{{ no template")
    read = {"command": "GET text"}
    tasks = [
        step("redis", read, register="read", failed_when="'template' in read.reply", ignore_errors=True),
        step("redis", read, register="misspelt", failed_when="misspelt.repyl", ignore_errors=True),
        add("text", failed_when=False),
        add("number", register="added", changed_when=False),
        add("number", register="looped", loop=[1, 2], failed_when="item == 2", ignore_errors=True),
        holds("read.failed_when_result", "read is failed", "not read.skipped", "misspelt is failed"),
        holds("added is not changed", "looped.results | map(attribute='failed') | list == [false, true]"),
    ]
    playbook(sandbox.inventory(cache=[server]), [{"tasks": tasks}])
