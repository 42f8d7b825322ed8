"""users, harden's refusal of a password, and the refusals whose cure is users."""

import json
import random
import re
import shlex
import socket
import subprocess
from hashlib import sha256

import pytest
import redis

from remedis.inventory.host import localhost
from remedis.keyspace.members import Member
from remedis.operations.settings.users.declared import objections, read_users
from remedis.operations.settings.users.widening import widened
from remedis.sandbox.servers import wait_until
from remedis.server.protocol import pack
from remedis.toolkit.config.logins import User
from remedis.toolkit.config.users import ServerUsers
from tests.faults.victim import Victim
from tests.support.cli import remedis
from tests.support.fleets import Fleet, Supervisor
from tests.support.servers import client
from tests.toolkit.test_rights import ROUNDS, some_rules

OLD, NEW = "old-Secret-1", "new \"Secret' 2"
APP = {"passwords": [NEW], "rules": "~app:* &news +@read +@connection -keys +SET"}
EVERYTHING = "~* &* +@all"


def words(sandbox, servers, users, *flags, files=True, task="users"):
    variables = {"ansible_host": "127.0.0.1", "redis_password": sandbox.password, "redis_users": users}
    hosts = {server.name: {"redis_port": server.port, **server.variables} for server in servers}
    variables |= {"ansible_connection": "local"} if files else {}
    (path := sandbox.folder / "inventory.yml").write_text(json.dumps({"all": {"hosts": hosts, "vars": variables}}))
    return [task, "-i", path, "--yes", "--json", *flags]


def run(*given, **options):
    return remedis(*words(*given, **options))


def logs_in(server, username, password):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as raw:
        raw.sendall(pack([("AUTH", username, password)]))
        return raw.recv(100) == b"+OK\r\n"


def listed(*servers):
    return [server.call("ACL", "LIST") for server in servers]


def keeping_users_in(place, sandbox, *lines):
    (file := sandbox.folder / "users.conf").write_text("".join(f"{line}\n" for line in lines))
    if place == "aclfile":
        file.write_text(f"user default on >{sandbox.password} {EVERYTHING}\n{file.read_text()}")
    return sandbox.server(*(lines if place == "config file" else [f"{place} {file}"]))


@pytest.mark.parametrize("place", ["config file", "include", "aclfile", "aclfile, unseen"])
def test_users_are_changed_added_and_removed_and_survive_a_restart(sandbox, place):
    before = f"user app on >{OLD} ~* +@all", f"user gone on >{OLD}"
    server, files = keeping_users_in(place.partition(",")[0], sandbox, *before), "unseen" not in place
    users = {"app": APP, "audit": {"passwords": [OLD, NEW], "rules": "+info"}}
    assert run(sandbox, [server], users, files=files).code == 0
    assert logs_in(server, "gone", OLD)
    assert run(sandbox, [server], users, "--remove-others", files=files).code == 0
    server.restart()
    assert [logs_in(server, name, OLD) for name in ("app", "audit", "gone")] == [False, True, False]
    assert client(server, username="app", password=NEW).set("app:1", 1)
    with pytest.raises(redis.exceptions.NoPermissionError):
        client(server, username="app", password=NEW).get("other")
    assert run(sandbox, [server], users, "--remove-others", files=files).result["status"] == "ok"


@pytest.mark.parametrize("where", ["config file", "command line"])
def test_the_default_user_replaces_requirepass(sandbox, where):
    server = sandbox.server(arguments=["--requirepass", sandbox.password] * (where == "command line"))
    old, users = sandbox.password, {"default": {"passwords": [sandbox.password, NEW], "rules": EVERYTHING}}
    assert run(sandbox, [server], users).code == 0
    server.restart()
    assert [logs_in(server, "default", password) for password in (old, NEW)] == [True, True]
    sandbox.password = server.password = NEW
    assert run(sandbox, [server], {"default": {"passwords": [NEW], "rules": EVERYTHING}}).code == 0
    assert not re.search(f"requirepass {old}", server.config_file.read_text())
    server.restart()
    assert [logs_in(server, "default", password) for password in (old, NEW)] == [False, True]


def test_rules_converge_however_the_server_spells_them(sandbox, server):
    texts = ["allkeys allchannels allcommands -@dangerous +INFO", "+get +set -get ~b ~a ~b", "off", "nopass +ping"]
    texts += ["+@all -@read +@string skip-sanitize-payload", "&a &b +select|0 +client|id +@hash -hdel"]
    texts += ["%R~a %w~a %RW~b +get (~c +set) ( &d +publish )"] * (server.client.release.version >= (7,))
    users = {f"u{n}": {"passwords": [NEW] * ("nopass" not in text), "rules": text} for n, text in enumerate(texts)}
    assert run(sandbox, [server], users).result["status"] == "changed"
    server.call("CONFIG", "REWRITE")
    server.restart()
    assert run(sandbox, [server], users).result["status"] == "ok"
    server.call("ACL", "SETUSER", "u1", "+get")
    (change,) = run(sandbox, [server], users, "--check").result["changes"]
    assert "+get" in change["before"]


def test_it_objects_to_just_the_rules_that_the_server_refuses_and_widens_the_others(server):
    users = ServerUsers(None, Member(localhost(), connection=server.client))
    choose, old = random.Random(2), User.of(["on", ">a", "~k", "+get"])

    def is_taken(user):
        (reply,) = server.client.pipeline([("ACL", "SETUSER", "u", "reset", *user.rules())], allow=["ERR"])
        return reply == b"OK"

    for _ in range(ROUNDS):
        rules = some_rules(choose, users.vocabulary, (7,))
        try:
            new = read_users({"u": {"passwords": ["b"], "rules": " ".join(rules)}})["u"].user
        except ValueError:
            continue
        assert is_taken(new) == (not list(objections(new.rights, users))), rules
        if is_taken(new):
            both = widened(old, new, users)
            assert is_taken(both), (old.rights, rules)
            assert [users.rights(both).lacks(users.rights(each)) for each in (old, new)] == [[], []]
            old = new


@pytest.mark.any_server
def test_without_a_file_to_hold_them_it_says_so_until_they_are_saved(sandbox, server):
    assert (
        "ansible_connection" in run(sandbox, [server], {"app": APP}, files=False).findings["not-persisted"]["message"]
    )
    assert run(sandbox, [server], {"app": APP}, files=False).code == 1
    assert run(sandbox, [server], {"app": APP}, "--persist", "none", files=False).code == 0
    assert run(sandbox, [server], {"app": APP}, "--persist", "rewrite", files=False).code == 0
    assert run(sandbox, [server], {"app": APP}, files=False).code == 0
    server.stop()
    server.command[1:] = ["--port", str(server.port), "--bind", "127.0.0.1", "--requirepass", server.password]
    server.start()
    assert "without a config file" in run(sandbox, [server], {"app": APP}).findings["not-persisted"]["message"]


@pytest.mark.any_server
@pytest.mark.parametrize(
    ("entry", "code", "said"),
    [
        ({"passwords": [NEW], "rules": "+gett"}, 1, "Did you mean get?"),
        ({"passwords": [NEW], "rules": "-@dangerus"}, 1, "Did you mean @dangerous?"),
        ({"passwords": [NEW], "rules": "~* ~a"}, 1, "comes after ~*"),
        ({"passwords": [NEW], "rules": "(~a +get"}, 2, "closing bracket"),
        ({"passwords": [NEW], "rules": "reset"}, 2, "no rule"),
        ({"passwords": [NEW], "rules": f">{OLD}"}, 2, "goes in passwords"),
        ({"passwords": [NEW], "rules": "nopass"}, 2, "lets anybody in"),
        ({"passwords": OLD, "rules": ""}, 2, "is a list"),
        ({"password": [OLD], "rules": ""}, 2, "Did you mean passwords?"),
        ({"rules": "+get"}, 2, "no passwords"),
    ],
)
def test_a_bad_user_is_refused_before_a_good_one_is_made(sandbox, server, entry, code, said):
    before, outcome = listed(server), run(sandbox, [server], {"app": APP, "bad": entry})
    assert outcome.code == code
    assert said in outcome.text
    assert "Secret" not in outcome.text
    assert listed(server) == before


def test_after_every_request_all_servers_let_in_the_old_client_or_all_the_new(sandbox, state_dir):
    fleet = Fleet(sandbox, "plain", lines=[f"user app on >{OLD} ~old:* +get"])

    def serves(password, *command):
        def one(server):
            try:
                with client(server, username="app", password=password) as connection:
                    return connection.execute_command(*command) in (None, 0)
            except redis.RedisError:
                return False

        return all(map(one, fleet.servers))

    users = {"app": {"passwords": [NEW], "rules": "~new:* +strlen"}}
    victim = Victim(
        [*words(sandbox, fleet.servers, users), "--state-dir", state_dir], range(9), writes=False, only=b"SETUSER"
    )
    seen = set()
    while victim.halts():
        seen.add((serves(OLD, "GET", "old:1"), serves(NEW, "STRLEN", "new:1")))
        victim.send()
        victim.resume()
    assert victim.outcome().code == 0
    assert (True, True) in seen
    assert (False, False) not in seen
    assert not any(logs_in(server, "app", OLD) for server in fleet.servers)


@pytest.mark.any_server
def test_while_a_member_is_out_of_reach_nothing_is_taken_away(sandbox):
    fleet = Fleet(sandbox, "plain", lines=[f"user app on >{OLD} ~* +get"])
    fleet.replica.call("CONFIG", "SET", "requirepass", "unknown-Pw")
    outcome = run(sandbox, fleet.servers, {"app": APP}, "--limit", "cache-1")
    assert outcome.findings["not-reached"]["subject"] == "cache-2"
    assert [logs_in(fleet.servers[0], "app", password) for password in (OLD, NEW)] == [True, True]


def test_it_locks_out_neither_remedis_nor_replicas_nor_sentinels(sandbox):
    lines = [f"user {name} on >{name}-Pw {EVERYTHING}" for name in ("sync", "watch")]
    fleet = Fleet(sandbox, "plain", lines=[*lines, "masteruser sync", "masterauth sync-Pw"])
    sentinel = sandbox.sentinel(fleet.servers[0], "cache")
    sentinel.variables["redis_sentinel_master"] = "cache"
    sentinel.call("SENTINEL", "SET", "cache", "down-after-milliseconds", 60_000)
    sentinel.call("SENTINEL", "SET", "cache", "auth-user", "watch", "auth-pass", "watch-Pw")
    sentinel.stop()
    sentinel.start()
    for server in fleet.servers:
        wait_until(lambda: re.search(rb"name=sentinel-\w+-pubsub .*user=watch", server.call("CLIENT", "LIST")), "", 60)  # noqa: B023
    hosts, before = [*fleet.servers, sentinel], listed(*fleet.servers)
    cases = [
        ("default", NEW, EVERYTHING, "remedis would be locked out"),
        ("default", sandbox.password, f"{EVERYTHING} -@admin", "remedis would be locked out"),
        ("sync", NEW, EVERYTHING, "could no longer follow"),
        ("sync", "sync-Pw", "+ping +replconf", "+psync"),
        ("watch", NEW, EVERYTHING, "could no longer watch"),
        ("watch", "watch-Pw", "+@all", "&__sentinel__:hello"),
        ("watch", "watch-Pw", "&* +@all -slaveof", "+slaveof"),
    ]
    for name, password, rules, said in cases:
        assert said in run(sandbox, hosts, {name: {"passwords": [password], "rules": rules}}).result["message"]
    sync = {"sync": {"passwords": ["sync-Pw"], "rules": "+psync +replconf +ping"}}
    assert "may need the user watch" in run(sandbox, hosts, sync, "--remove-others", files=False).result["message"]
    assert listed(*fleet.servers) == before
    watch = {"watch": {"passwords": ["watch-Pw"], "rules": "&__sentinel__:* +@all -keys"}}
    assert run(sandbox, hosts, sync | watch).code == 0


def test_the_default_user_keeps_the_rights_that_loading_the_aof_needs(sandbox):
    server = sandbox.server("appendonly yes", "appendfsync always", f"user ops on >{OLD} {EVERYTHING}")
    client(server).pipeline().set("a", 1).set("b", 1).execute()
    server.variables |= {"redis_username": "ops", "redis_password": OLD}
    outcome = run(sandbox, [server], {"default": {"passwords": [server.password], "rules": "+@read +info"}})
    assert outcome.code == 0 or "loads its AOF" in outcome.text
    server.restart()
    assert server.call("DBSIZE") == 2


@pytest.mark.parametrize("rule", ["db=0", "resetdbs"])
def test_the_default_user_keeps_the_databases_of_the_aof(sandbox, rule):
    server = sandbox.server("appendonly yes", f"user ops on >{OLD} {EVERYTHING}")
    if server.client.pipeline([("ACL", "SETUSER", "ops", "alldbs")], allow=("ERR",)) != [b"OK"]:
        pytest.skip("this server has no rights by database")
    server.variables |= {"redis_username": "ops", "redis_password": OLD}
    outcome = run(sandbox, [server], {"default": {"passwords": [server.password], "rules": f"~* &* +@all {rule}"}})
    assert "loads its AOF" in outcome.text
    assert outcome.code == 1


@pytest.mark.any_server
def test_it_names_the_clients_of_a_user_that_it_would_remove(sandbox):
    server = sandbox.server(f"user gone on >{OLD} +@all")
    with client(server, username="gone", password=OLD, client_name="exporter") as connection:
        connection.ping()
        finding = run(sandbox, [server], {}, "--remove-others", "--check").findings["user-in-use"]
    assert finding["message"].endswith("1 connection: exporter at 127.0.0.1")


def test_no_password_and_no_hash_gets_anywhere(sandbox, state_dir, tmp_path, monkeypatch):
    fleet = Fleet(sandbox, "plain", lines=[f"user app on >{OLD} ~* +get", "slowlog-log-slower-than 0"])
    for server in fleet.servers:
        server.call("CONFIG", "SET", "slowlog-max-len", 10_000)
    seen, start = [], subprocess.Popen.__init__

    def spy(self, arguments, *more, **options):
        seen.append(str(arguments))
        start(self, arguments, *more, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", spy)
    users = {"app": APP, "default": {"passwords": [sandbox.password, NEW], "rules": EVERYTHING}}
    common = words(sandbox, fleet.servers, users)[1:3]
    runs = [["users", "--check"], ["users", "--save-plan", tmp_path / "plan"], ["apply", tmp_path / "plan", "--json"]]
    outcomes = [remedis(*each, *common, "--yes") for each in (*runs, ["users", "--from", "cache-1"])]
    outcomes += [remedis("history", outcomes[2].json["run"])]
    assert [outcome.code for outcome in outcomes] == [0] * 5
    assert logs_in(fleet.replica, "app", NEW)
    assert any("redis.conf" in arguments for arguments in seen)
    seen += [outcome.text for outcome in outcomes]
    seen += [path.read_bytes().decode(errors="replace") for path in tmp_path.rglob("*") if path.is_file()]
    seen += [str(path) for path in sandbox.folder.rglob("*")]
    seen += [str(server.call("SLOWLOG", "GET", 10_000)) for server in fleet.servers]
    hashes = [sha256(password.encode()).hexdigest()[:10] for password in (OLD, NEW, sandbox.password)]
    assert re.findall("|".join(["Secret", "s3cret", *hashes]), "\n".join(seen)) == []


def paste(outcome):
    (command,) = re.findall(r"`(remedis users .*?)`", outcome.result["message"])
    assert remedis(*shlex.split(command)[1:], "--yes").code == 0


def test_the_refusals_of_failover_and_restart_name_a_cure_that_works(sandbox):
    fleet = Fleet(sandbox, "plain")
    fleet.servers[0].call("ACL", "SETUSER", "app", "on", f">{OLD}", "~app:*", "+@all", "-@dangerous")
    paste(fleet.run("failover", "--to", "cache-2"))
    assert fleet.run("failover", "--to", "cache-2", "--check").code == 0
    more = "(~other:* +get)" if fleet.replica.client.release.version >= (7,) else "+keys"
    fleet.replica.call("ACL", "SETUSER", "app", more)
    with Supervisor(fleet.servers):
        paste(fleet.run("restart", "--limit", "cache-2"))
        assert fleet.run("restart", "--check").code == 0


@pytest.mark.any_server
def test_harden_refuses_a_password_that_breaks_the_group_and_takes_one_that_does_not(sandbox):
    fleet = Fleet(sandbox, "plain")
    both = ["--set", "requirepass=next-Pw", "--set", "masterauth=next-Pw"]
    for flags in (both[:2], both[2:], ["--set", "masteruser=nobody"], [*both, "--limit", "cache-1"]):
        outcome = fleet.run("harden", "--only", *flags, *["--limit", "cache-2"] * (flags == both[2:]))
        assert "remedis rotate" in outcome.text, flags
        assert "changed" not in {result["status"] for result in outcome.results.values()}
    assert fleet.run("harden", "--only", *both).code == 0
    assert [logs_in(server, "default", "next-Pw") for server in fleet.servers] == [True, True]


@pytest.mark.any_server
def test_harden_copies_no_requirepass_that_a_user_line_overrides(sandbox):
    server = sandbox.server("requirepass stale", 'masterauth ""', f"user default on >{sandbox.password} {EVERYTHING}")
    assert run(sandbox, [server], None, "--only", "--masterauth", task="harden").code == 0
    assert server.client.setting("masterauth") == sandbox.password


@pytest.mark.any_server
def test_harden_refuses_a_password_that_blinds_a_sentinel(sandbox):
    fleet = Fleet(sandbox, "plain")
    fleet.sentinels.append(sentinel := sandbox.sentinel(fleet.servers[0], "cache"))
    sentinel.variables["redis_sentinel_master"] = "cache"
    sentinel.call("SENTINEL", "SET", "cache", "down-after-milliseconds", 60_000)
    outcome = fleet.run("harden", "--only", "--set", "requirepass=next-Pw", "--set", "masterauth=next-Pw")
    assert "could no longer watch" in outcome.results["cache-2"]["message"]
    assert [logs_in(server, "default", sandbox.password) for server in fleet.servers] == [True, True]


@pytest.mark.any_server
@pytest.mark.parametrize(("channels", "is_closed"), [("&news", True), ("&news &jobs &more", False), ("&*", False)])
def test_a_check_names_the_subscribers_that_fewer_channels_close(sandbox, channels, is_closed):
    server = sandbox.server(f"user app on >{OLD} resetchannels &news &jobs +@all")
    users = {"app": {"passwords": [OLD], "rules": f"{channels} +@all"}}
    application = redis.Redis(port=server.port, username="app", password=OLD, client_name="listener")
    with application, application.pubsub() as subscriber:
        subscriber.subscribe("jobs")
        assert subscriber.get_message(timeout=60)
        warning = run(sandbox, [server], users, "--check").findings.get("user-in-use", {})
        assert run(sandbox, [server], users).code == 0
        assert (b"name=listener" not in server.call("CLIENT", "LIST")) == is_closed
        assert ("listener" in warning.get("message", "")) == is_closed


def test_from_a_host_outside_the_selected_groups_is_a_failure(sandbox):
    model, other = sandbox.server(f"user app on >{OLD} ~* +get"), sandbox.server()
    assert run(sandbox, [model, other], {}, "--from", model.name, "--limit", other.name).code == 1
    assert run(sandbox, [model, other], {}, "--from", model.name).code == 0


def test_from_an_address_outside_the_selected_groups_is_a_failure(sandbox):
    model, other = sandbox.server(f"user app on >{OLD} ~* +get"), sandbox.server()
    flags = ["--from", f"127.0.0.1:{model.port}"]
    assert run(sandbox, [other], {}, *flags).code == 1
    assert run(sandbox, [model, other], {}, *flags).code == 0


def test_from_an_address_in_none_of_several_groups_is_a_failure(sandbox):
    model, *others = sandbox.server(f"user app on >{OLD} ~* +get"), sandbox.server(), sandbox.server()
    assert run(sandbox, others, {}, "--from", f"127.0.0.1:{model.port}").code == 1
