"""A restart, or a new server, has all that the old one had."""

import os
import shlex
import shutil
import signal
import time

import pytest

from remedis.keyspace.cluster import read_nodes
from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.servers import HOST, Sandbox, wait_until
from tests.support.cli import remedis
from tests.support.fleets import Fleet, Supervisor, Writer, program_of
from tests.support.servers import client, cluster_client

LIBRARY = "#!lua name=shop\nredis.register_function('total', function(keys) return 7 end)"


def refusal(fleet, *flags):
    """Return what `restart` says, once it is seen to have restarted nothing."""
    with Supervisor(fleet.servers) as supervisor:
        outcome = fleet.run("restart", *flags)
    assert outcome.code == 1, outcome.text
    assert supervisor.restarts == []
    return outcome.result["message"]


@pytest.mark.any_server
def test_a_unit_that_runs_another_process_is_refused(sandbox, tmp_path, monkeypatch):
    fleet, restarted = Fleet(sandbox, "sentinel"), tmp_path / "restarted"
    # Tests have no systemd. This is its answer on a machine whose unit runs the primary.
    (systemctl := tmp_path / "systemctl").write_text(
        f'#!/bin/sh\n[ "$1" = show ] && echo MainPID={fleet.servers[0].process.pid} || touch {restarted}\n'
    )
    systemctl.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for host in (fleet.servers[0], fleet.sentinels[0]):
        host.variables["redis_service"] = "redis-server"
    assert fleet.run("restart", "--limit", "cache-1", "--check").code == 0
    assert "Name this host's own unit" in fleet.run("restart", "--limit", "sentinel-1").result["message"]
    assert not restarted.exists()


@pytest.mark.any_server
def test_a_command_that_two_hosts_share_is_refused(sandbox, tmp_path):
    fleet = Fleet(sandbox, "plain")
    for server in fleet.servers:
        server.variables["redis_restart_command"] = f"touch {tmp_path}/restarted"
    assert "the same redis_restart_command" in fleet.run("restart", "--limit", "cache-2").result["message"]
    assert not (tmp_path / "restarted").exists()


def test_a_command_line_that_names_an_aof_which_is_off_is_refused(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    (server,) = fleet.servers = [sandbox.server(start=False)]
    options = {"port": server.port, "bind": HOST, "requirepass": server.password, "appendonly": "yes"}
    server.command = [sandbox.program, *(word for name, value in options.items() for word in (f"--{name}", str(value)))]
    server.start()
    server.call("CONFIG", "SET", "appendonly", "no")
    server.call("SET", "a", 1)
    refusal(fleet)


def test_a_server_with_only_snapshots_loses_no_write_to_sigkill(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    load_small_keys(fleet.servers[0], 20_000)
    with Supervisor(fleet.servers) as supervisor, Writer(fleet) as writer:
        supervisor.signal = signal.SIGKILL
        outcome = fleet.run("restart")
        writer.await_more()
        assert outcome.code == 0, outcome.text
        assert writer.lost() == set()
        assert fleet.servers[0].call("DBSIZE") == 20_000 + len(Writer.KEYS)


def test_an_aof_that_only_the_file_names_is_refused_everywhere(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    (server,) = fleet.servers
    server.call("SET", "a", 1)
    assert "live" in fleet.run("harden", "--at-restart", "--set", "appendonly=yes").result["message"]
    assert "appendonly" not in server.config_file.read_text()
    server.config_file.write_text(f"{server.config_file.read_text()}appendonly yes\n")
    assert "harden --set appendonly=yes" in refusal(fleet)
    assert fleet.run("doctor").findings["restart-would-lose"]["severity"] == "critical"


@pytest.mark.parametrize("has_acl_file", [False, True])
@pytest.mark.parametrize("rules", [["app", "on", ">app-Pw", "+@all"], ["default", ">second-Pw"]])
def test_a_login_that_is_in_no_file_is_refused_until_it_is_saved(sandbox, rules, has_acl_file):
    (users := sandbox.folder / "users.acl").write_text(f"user default on >{sandbox.password} ~* &* +@all\n")
    fleet = Fleet(sandbox, "plain", 0, [f"aclfile {users}"] * has_acl_file)
    fleet.servers[0].call("ACL", "SETUSER", *rules)
    cure = "ACL SAVE" if has_acl_file else "CONFIG REWRITE"
    assert cure in refusal(fleet)
    fleet.servers[0].call(*cure.split())
    with Supervisor(fleet.servers):
        assert fleet.run("restart").code == 0


def test_a_masterauth_that_is_in_no_file_is_refused(sandbox):
    fleet = Fleet(sandbox, "plain")
    text = fleet.replica.config_file.read_text()
    fleet.replica.config_file.write_text(text.replace(f"masterauth {sandbox.password}\n", ""))
    assert "no masterauth" in refusal(fleet)


@pytest.mark.any_server
def test_a_failed_command_is_quoted_and_the_primary_gets_its_role_back(sandbox):
    fleet = Fleet(sandbox, "plain")
    said = "Failed to restart redis.service: Access denied"
    fleet.servers[0].variables["redis_restart_command"] = f"echo {said}; echo See system logs; exit 4"
    message = fleet.run("restart", "--limit", "cache-1").result["message"]
    assert said in message
    assert fleet.primaries() == ["cache-1"]


def test_a_server_that_does_not_come_back_is_quoted(sandbox):
    fleet = Fleet(sandbox, "plain")
    replica, log = fleet.replica, fleet.replica.folder / "server.log"
    start_badly = f"{sandbox.program} {replica.config_file} --requirepass hidden-Pw extra >>{log} 2>&1"
    replica.variables["redis_restart_command"] = f"kill {replica.process.pid}; sleep 0.5; {start_badly}; true"
    message = fleet.run("restart", "--limit", "cache-2", "--recover-for", "1s").result["message"]
    assert "wrong number of arguments" in message
    assert "hidden-Pw" not in message


@pytest.mark.slow
@pytest.mark.any_server
@pytest.mark.needs_server
@pytest.mark.parametrize("kind", ["plain", "cluster"])
def test_an_upgrade_leaves_every_write_on_every_server(kind, tmp_path):
    (program := tmp_path / "redis-server").symlink_to(program_of("redis-7.4"))
    with Sandbox(str(program)) as sandbox:
        fleet = Fleet(sandbox, kind, lines=["save 3600 1"])
        pair = [fleet.servers[0], fleet.replica]
        program.unlink()
        program.symlink_to(program_of("redis-8.8"))

        def write_in_a_form_that_the_old_release_skips():
            primary = next(server for server in pair if server.name in fleet.primaries())
            primary.call("HINCRBYFLOAT", "{b}sums", len(supervisor.restarts), 0.5)
            assert primary.call("WAIT", 1, 10_000) == 1

        with Supervisor(pair) as supervisor:
            supervisor.before_restart = write_in_a_form_that_the_old_release_skips
            outcome = fleet.run("restart", "--limit", ",".join(server.name for server in pair))
            assert outcome.code == 0, outcome.text
            for server in pair:
                server.client.pipeline([("READONLY",)], allow=("ERR",))
                assert sorted(server.call("HKEYS", "{b}sums")) == [b"1", b"2"]


@pytest.mark.any_server
@pytest.mark.needs_server
@pytest.mark.parametrize("release", ["redis-7.0", "valkey-9.1"])
def test_a_replica_that_cannot_load_the_dump_does_not_join(release):
    with Sandbox(program_of("redis-7.4")) as sandbox:
        fleet = Fleet(sandbox, "plain", 0)
        sandbox.program = program_of(release)
        fleet.servers.append(sandbox.server(name="new"))
        outcome = fleet.run("add-node", "--limit", "new", "--replica-of", "cache-1", "--check")
        assert "cannot load the dump" in outcome.result["message"]


@pytest.mark.any_server
@pytest.mark.needs_server
def test_a_primary_that_would_come_back_too_old_for_its_replica_is_not_restarted():
    with Sandbox(program_of("redis-7.0")) as sandbox:
        fleet = Fleet(sandbox, "plain", 0)
        sandbox.program = program_of("redis-7.4")
        fleet.servers.append(sandbox.replica(fleet.servers[0], name="cache-2"))
        assert "cannot load the dump" in refusal(fleet)


def test_a_join_whose_syncs_fail_ends_in_time_and_is_taken_back(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    (folder := sandbox.folder / "gone").mkdir()
    fleet.servers.append(new := sandbox.server(f"dir {folder}", name="new"))
    folder.rmdir()  # so that it can keep no dump
    outcome = fleet.run("add-node", "--limit", "new", "--replica-of", "cache-1", "--recover-for", "2s")
    assert "on its own again" in outcome.result["message"]
    assert client(new).info("replication")["role"] == "master"


def test_a_new_primary_gets_the_clusters_functions(sandbox):
    fleet = Fleet(sandbox, "cluster", 0)
    if not fleet.servers[0].client.offers("function"):
        pytest.skip("needs functions")
    for node in fleet.servers:
        node.call("FUNCTION", "LOAD", LIBRARY)
    fleet.servers.append(new := sandbox.cluster_node(name="new"))
    assert fleet.run("add-node", "--limit", "new").code == 0
    wait_until(lambda: b"cluster_state:ok" in new.call("CLUSTER", "INFO"), "it serves")
    assert new.call("FCALL", "total", 0) == 7


@pytest.mark.slow
def test_a_stale_entry_that_one_node_alone_has_does_not_make_it_another_cluster(sandbox):
    fleet = Fleet(sandbox, "cluster")
    fleet.replica.stop()
    known = fleet.replica.folder / "nodes.conf"
    known.write_text(f"{'0' * 40} :0@0 master,fail,noaddr - 0 0 0 disconnected\n{known.read_text()}")
    fleet.replica.start()
    results = fleet.run("delete", "--key", "a").json["results"]
    assert [result["status"] for result in results].count("skipped") == 5


@pytest.mark.slow
def test_every_task_works_beside_the_entry_of_a_replica_that_was_made_anew(sandbox):
    fleet = Fleet(sandbox, "cluster")
    fleet.replica.stop()
    (fleet.replica.folder / "nodes.conf").unlink()
    fleet.replica.start()
    others = [server for server in fleet.servers if server is not fleet.replica]
    wait_until(lambda: all(b"noaddr" in each.call("CLUSTER", "NODES") for each in others), "they have lost it")
    cluster_client(others).set("a", 1)
    for words in (
        ["add-node", "--limit", "node-4", "--replica-of", "node-1"],
        ["delete", "--key", "a"],
        ["rebalance"],
        ["failover", "--to", "node-4"],
        ["remove-node", "--dead"],
    ):
        outcome = fleet.run(*words)
        assert outcome.code == 0, outcome.text
    assert [len(read_nodes(server.client)) for server in fleet.servers] == [6] * 6


def add_line(server, line):
    server.config_file.write_text(f"{server.config_file.read_text()}{line}\n")


def aof_files(server):
    """Return the base first and the tail last. Redis 6.2 has one file for both."""
    return sorted(path for path in server.folder.rglob("appendonly.aof*") if path.suffix in (".aof", ".rdb"))


@pytest.mark.parametrize("accident", ["deleted", "damaged", "holds a command that is renamed away"])
def test_a_server_never_starts_from_its_old_aof(sandbox, accident):
    fleet = Fleet(sandbox, "plain", 0, ["appendonly yes"])
    (server,) = fleet.servers
    server.call("SET", "flushed", 1)
    server.call("FLUSHDB")
    server.call("SET", "before", 1)
    if accident == "deleted":
        aof_files(server)[0].unlink()
    elif accident == "damaged":
        with aof_files(server)[-1].open("r+b") as tail:
            tail.write(bytes(20))
    else:
        add_line(server, 'rename-command FLUSHDB ""')
    server.call("SET", "after", 1)
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart")
        assert outcome.code == 0, outcome.text
        assert sorted(server.call("KEYS", "*")) == [b"after", b"before"]
    assert "forks for BGREWRITEAOF" in outcome.findings["downtime"]["message"]


@pytest.mark.parametrize(("replicas", "preamble"), [(0, "no"), (1, "yes")])
def test_transactions_survive_where_the_default_user_may_not_run_them(sandbox, replicas, preamble):
    users = [f"user default on >{sandbox.password} ~* &* +@all -hincrby", "user app on >app-Pw ~* &* +@all"]
    fleet = Fleet(sandbox, "plain", replicas, ["appendonly yes", f"aof-use-rdb-preamble {preamble}", *users])
    app = client(fleet.servers[0], username="app", password="app-Pw")
    app.pipeline().hincrby("sums", "a").hincrby("sums", "b").execute()
    release = fleet.servers[0].client.release
    is_affected = release.engine == "valkey" or (7,) <= release.version < (8, 8)
    assert ("restart-would-lose" in fleet.run("doctor", "--limit", "cache-1").findings) == is_affected
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart")
        assert outcome.code == 0, outcome.text
        assert [client(server).hlen("sums") for server in fleet.servers] == [2] * len(fleet.servers)


def test_a_command_that_is_rejected_while_loading_fails_the_restart(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["appendonly yes"])
    (server,) = fleet.servers
    server.call("SET", "a", "text")

    def append_a_command():
        with aof_files(server)[-1].open("ab") as tail:
            tail.write(b"*2\r\n$4\r\nINCR\r\n$1\r\na\r\n")

    with Supervisor(fleet.servers) as supervisor:
        supervisor.before_restart = append_a_command
        assert "has rejected 1 command of its AOF" in fleet.run("restart").result["message"]


@pytest.mark.any_server
@pytest.mark.parametrize(("replicas", "renamed"), [(0, "SET"), (1, "SET"), (1, "DEL"), (0, "HMSET")])
def test_a_needed_command_that_the_file_renames_is_refused(sandbox, replicas, renamed):
    fleet = Fleet(sandbox, "plain", replicas, ["appendonly yes", "aof-use-rdb-preamble no"] * (renamed == "HMSET"))
    fleet.servers[0].call("CONFIG", "SET", "save", "3600 1")
    fleet.servers[0].call("SET", "a", 1)
    add_line(fleet.servers[-1], f'rename-command {renamed} ""')
    assert f"they rename {renamed}" in refusal(fleet)


@pytest.mark.any_server
@pytest.mark.parametrize(
    "line",
    [
        "maxmemroy 1gb",
        "hz ten",
        'rename-command NOSUCH ""',
        "logfile /no/such/folder/redis.log",
        "unixsocket /no/such/folder/redis.sock",
        "loadmodule /no/such/folder/module.so",
    ],
)
def test_a_file_that_would_not_load_is_refused(sandbox, line):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    add_line(fleet.servers[0], line)
    assert "it would not start" in refusal(fleet)


def test_cluster_mode_is_not_left_for_the_restart_of_a_replica(sandbox, server):
    inventory = sandbox.inventory(True, cache=[sandbox.replica(server)])
    outcome = remedis("harden", "-i", inventory, "--only", "--at-restart", "--set", "cluster-enabled=yes", "--json")
    assert "it would not start" in outcome.result["message"]


@pytest.mark.parametrize("name", ["logfile", "unixsocket", "aclfile"])
def test_a_path_in_a_missing_folder_is_not_left_for_the_restart(sandbox, name):
    fleet = Fleet(sandbox, "plain", 0)
    outcome = fleet.run("harden", "--only", "--at-restart", "--set", f"{name}=/no/such/folder/file")
    assert "does not exist" in outcome.result["message"]
    assert "/no/such" not in fleet.servers[0].config_file.read_text()


@pytest.mark.any_server
def test_writes_stay_paused_for_a_restart_that_may_still_come(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    (server,) = fleet.servers
    server.variables["redis_restart_command"] = "exit 255"
    assert "stay paused for 30 s" in fleet.run("restart").result["message"]
    writer = client(server).connection_pool.get_connection()
    writer.send_command("SET", "a", 1)
    wait_until(lambda: client(server).info("clients")["blocked_clients"] == 1, "the write waits")
    server.restart()
    assert "could not verify its data" in fleet.run("restart").findings["not-checked"]["message"]


@pytest.mark.slow
@pytest.mark.any_server
@pytest.mark.needs_server
@pytest.mark.parametrize("is_foreseen", [True, False])
def test_an_upgrade_that_takes_a_users_channels_stops_before_the_hand_over(is_foreseen, tmp_path):
    (program := tmp_path / "redis-server").symlink_to(program_of("redis-6.2"))
    with Sandbox(str(program)) as sandbox:
        fleet = Fleet(sandbox, "plain", lines=["user app on >app-Pw ~* +@all"])

        def install():
            program.unlink()
            program.symlink_to(program_of("redis-7.4"))

        with Supervisor(fleet.servers) as supervisor:
            if is_foreseen:
                install()
            supervisor.before_restart = install
            for _ in range(2):
                assert "the right &* of the user app" in fleet.run("restart").result["message"]
            assert supervisor.restarts == ([] if is_foreseen else ["cache-2"])
            assert fleet.primaries() == ["cache-1"]
            fleet.replica.call("ACL", "SETUSER", "app", "&*")
            for server in fleet.servers:
                server.call("CONFIG", "REWRITE")
            outcome = fleet.run("restart")
            assert outcome.code == 0, outcome.text
            assert client(fleet.servers[0], username="app", password="app-Pw").publish("news", 1) == 0


@pytest.mark.any_server
def test_a_chain_stays_a_chain(sandbox):
    fleet = Fleet(sandbox, "plain")
    fleet.servers.append(last := sandbox.replica(fleet.replica, name="cache-3"))
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart", "--limit", "cache-1")
        assert outcome.code == 0, outcome.text
        assert fleet.primaries() == ["cache-1"]
        assert client(last).info("replication")["master_port"] == fleet.replica.port


@pytest.mark.any_server
def test_it_waits_for_a_replica_whose_sync_has_not_begun(sandbox):
    fleet = Fleet(sandbox, "plain")
    fleet.servers[0].call("CONFIG", "SET", "repl-diskless-sync", "yes")
    fleet.servers[0].call("CONFIG", "SET", "repl-diskless-sync-delay", 6)
    fleet.replica.stop()
    wait_until(lambda: client(fleet.servers[0]).info("replication")["connected_slaves"] == 0, "it is gone")
    (fleet.replica.folder / "dump.rdb").unlink(missing_ok=True)
    fleet.replica.start()
    wait_until(lambda: client(fleet.servers[0]).info("replication")["connected_slaves"] == 1, "it asks for a sync")
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart", "--check")
    assert outcome.code == 0, outcome.text


@pytest.mark.any_server
def test_a_dump_that_a_neighbour_writes_too_is_refused(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    fleet.servers[0].call("SET", "a", 1)
    fleet.servers.append(sandbox.server("save 3600 1", f"dir {fleet.servers[0].folder}", name="neighbour"))
    assert "cache-1 and neighbour both save to" in refusal(fleet, "--limit", "cache-1")


@pytest.mark.parametrize("writes", [True, False])
def test_a_server_that_comes_back_as_a_primary_follows_only_if_it_has_taken_no_write(sandbox, writes):
    fleet = Fleet(sandbox, "plain")
    replica, start = fleet.replica, fleet.replica.start

    def start_from_a_template():
        lines = replica.config_file.read_text().splitlines()
        replica.config_file.write_text("".join(f"{line}\n" for line in lines if not line.startswith("replicaof")))
        start()
        if writes:
            replica.call("SET", "acknowledged", 1)

    replica.start = start_from_a_template
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart", "--limit", replica.name)
        if writes:
            assert "has taken writes" in outcome.result["message"]
            fleet.run("restart", "--limit", replica.name)
        assert (outcome.code, replica.call("DBSIZE"), len(fleet.primaries())) == ((1, 1, 2) if writes else (0, 0, 1))


@pytest.mark.any_server
def test_a_primary_that_sentinels_watch_under_a_second_name_is_refused(sandbox):
    fleet = Fleet(sandbox, "sentinel")
    for sentinel in fleet.sentinels:
        sentinel.call("SENTINEL", "MONITOR", "other", HOST, fleet.servers[0].port, 2)
    assert "several names (cache, other)" in fleet.run("failover").result["message"]
    assert fleet.primaries() == ["cache-1"]


def test_a_failed_save_that_stops_the_writes_is_reported_with_its_remedy(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    (server,) = fleet.servers
    server.call("SET", "a", 1)
    (server.folder / "dump.rdb").mkdir()
    with Supervisor(fleet.servers):
        outcome = fleet.run("restart")
    assert outcome.code == 1
    assert remedis(*shlex.split(outcome.findings["writes-refused"]["remedy"])[1:]).code == 0
    assert client(server).set("b", 1)


@pytest.mark.slow
def test_a_node_that_comes_back_as_a_new_one_stops_the_next_run_too(sandbox):
    fleet = Fleet(sandbox, "cluster")
    with Supervisor(fleet.servers) as supervisor:
        supervisor.signal = signal.SIGKILL
        start = fleet.replica.start

        def start_anew():
            (fleet.replica.folder / "nodes.conf").unlink()
            (fleet.replica.folder / "dump.rdb").unlink(missing_ok=True)
            start()

        fleet.replica.start = start_anew
        assert "came back as a new node" in fleet.run("restart", "--limit", fleet.replica.name).result["message"]
        wait_until(
            lambda: all(
                b"noaddr" in each.call("CLUSTER", "NODES") for each in fleet.servers if each is not fleet.replica
            ),
            "all have noticed",
        )
        other = ["--limit", fleet.servers[-1].name]
        assert "came back as a new node" in fleet.run("restart", *other).result["message"]
        assert supervisor.restarts == [fleet.replica.name]
        assert fleet.run("remove-node", "--dead", *other).code == 0
        assert fleet.run("restart", *other).code == 0


@pytest.mark.any_server
def test_a_server_that_would_not_listen_where_it_is_reached_is_not_restarted(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    add_line(fleet.servers[0], "bind 127.0.0.2")
    assert f"reached at {HOST}" in refusal(fleet)


@pytest.mark.any_server
def test_a_restart_can_add_an_address(sandbox):
    fleet = Fleet(sandbox, "plain", 0)
    assert fleet.run("harden", "--only", "--at-restart", "--set", f"bind={HOST} 127.0.0.2").code == 0
    with Supervisor(fleet.servers):
        assert fleet.run("restart").code == 0


@pytest.mark.parametrize("ttl", [None, 86_400])
def test_a_server_that_comes_back_empty_fails_the_run_and_its_rerun(sandbox, ttl):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    for number in range(50):
        client(fleet.servers[0]).set(number, "session", ex=ttl)
    with Supervisor(fleet.servers) as supervisor:
        supervisor.signal = signal.SIGKILL
        supervisor.before_restart = (fleet.servers[0].folder / "dump.rdb").unlink
        first, second = fleet.run("restart"), fleet.run("restart")
    assert "came back with 0 keys" in first.result["message"]
    assert "came back with 0 keys" in second.findings["keys-missing"]["message"]
    assert second.code == 1


def test_keys_that_expire_during_a_restart_are_no_loss(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    due = time.time() + 4
    for number in range(50):
        client(fleet.servers[0]).set(number, "session", pxat=int(due * 1000))
    with Supervisor(fleet.servers) as supervisor:
        supervisor.before_restart = lambda: wait_until(lambda: time.time() > due, "the keys are due")
        outcome = fleet.run("restart")
    assert outcome.code == 0, outcome.text


@pytest.mark.any_server
def test_a_relative_dir_is_refused_until_it_is_saved_whole(sandbox):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    (server,) = fleet.servers
    server.call("SET", "a", 1)
    add_line(server, "dir ./")
    assert "no absolute `dir`" in refusal(fleet)
    assert fleet.run("harden", "--only", "--set", f"dir={server.folder}").code == 0
    with Supervisor(fleet.servers):
        assert fleet.run("restart").code == 0


@pytest.mark.any_server
def test_a_server_that_comes_back_in_another_folder_fails_the_run(sandbox, tmp_path):
    fleet = Fleet(sandbox, "plain", 0, ["save 3600 1"])
    (server,) = fleet.servers
    server.call("SET", "balance", "old")
    server.call("SAVE")
    shutil.copy(server.folder / "dump.rdb", tmp_path)
    server.call("SET", "balance", "new")
    with Supervisor(fleet.servers) as supervisor:
        supervisor.before_restart = lambda: add_line(server, f"dir {tmp_path}")
        outcome = fleet.run("restart")
    assert f"its data is in {server.folder}" in outcome.result["message"]
