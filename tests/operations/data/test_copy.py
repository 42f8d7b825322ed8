import pytest

from remedis.sandbox.incidents import fill, load_small_keys
from tests.faults.victim import Victim
from tests.support.cleanup import load_awkward_keys
from tests.support.cli import remedis
from tests.support.exact import compare, copy, exact_snapshot
from tests.support.proxy import Proxy
from tests.support.scenarios import evicted_keys, fill_cache
from tests.support.servers import calls, client, snapshot

pytestmark = pytest.mark.any_server
ALL = ("--match", "*")
WRITES = {"set": "SADD", "list": "RPUSH", "stream": "XADD"}


@pytest.fixture
def target(sandbox):
    return sandbox.server()


def load_both_sizes(server, mark):
    db = client(server)
    db.set("string", mark, ex=9999)
    db.hset("hash", mapping={"a": mark, "b": 2})
    db.rpush("list", *(f"{mark}{number}" for number in range(3000)))
    db.xadd("stream", {"by": mark}, "1-1")
    db.xgroup_create("stream", mark, 0)
    db.set("blob", mark.encode() * 100_000)


@pytest.mark.slow
def test_a_server_goes_into_a_cluster_and_back(sandbox, server, db, cluster, target):
    load_awkward_keys(server, 200)
    load_small_keys(server, 300)
    db.rpush("odd}{name", *range(2000))
    assert copy(server, cluster[0], *ALL).code == 0
    assert copy(cluster[1], target, *ALL).code == 0
    assert snapshot(client(target)) == snapshot(db)
    assert compare(cluster[2], server).code == 0


def test_the_source_gets_no_write_and_does_not_fork(server, target):
    load_both_sizes(server, "new")
    server.call("CONFIG", "RESETSTAT")
    assert copy(server, target, *ALL).result["counts"]["keys"] == 5
    sent = list(calls(server))
    assert [
        name for name, about in zip(sent, server.call("COMMAND", "INFO", *sent), strict=True) if b"write" in about[2]
    ] == []
    assert server.client.info("stats")["total_forks"] == "0"


def test_other_contents_are_a_conflict_and_stay(server, db, target):
    load_both_sizes(server, "new")
    load_both_sizes(target, "old")
    db.set("same", 1)
    client(target).set("same", 1)
    before = exact_snapshot(client(target))
    outcome = copy(server, target, *ALL)
    assert outcome.code == 1
    assert outcome.result["counts"] == {"conflicts": 5, "present_keys": 1}
    assert exact_snapshot(client(target)) == before


def test_replace_needs_confirming(server, db, target):
    db.set("a", 1)
    assert copy(server, target, *ALL, "--replace").code == 2


@pytest.mark.parametrize("rights", ["+@all", "+@all -eval"])
def test_undo_puts_back_what_was_replaced_unless_it_has_changed_since(sandbox, server, db, target, tmp_path, rights):
    load_both_sizes(server, "new")
    load_both_sizes(target, "old")
    db.set("other type", 1)
    client(target).sadd("other type", *range(2000))
    db.set("used", "new")
    client(target).set("used", "old")
    target.call("ACL", "SETUSER", "default", *rights.split())
    before = exact_snapshot(client(target))
    fleet = ["-i", sandbox.inventory(cache=[server, target]), "--yes", "--json"]
    flags = [*ALL, "--replace", "--archive", tmp_path / "old.ndjson"]
    done = remedis("copy", "--limit", server.name, "--to", target.name, *flags, *fleet)
    assert done.result["counts"]["replaced_keys"] == 7
    assert snapshot(client(target)) == snapshot(db)

    client(target).set("used", "by the application")
    undone = remedis("undo", done.json["run"], "--yes", "--json")
    assert undone.code == 1
    assert undone.findings["changed-since"]["subject"] == "used"
    assert exact_snapshot(client(target)) == before | {b"used": [b"by the application", False]}
    assert db.get("string") == b"new"


def test_a_copy_to_a_url_is_undone_and_its_password_is_kept_nowhere(
    server, db, target, tmp_path, state_dir, monkeypatch
):
    db.set("a", "new")
    client(target).set("a", "old")
    target.call("CONFIG", "SET", "requirepass", "short")
    target.password = "short"
    done = copy(server, target, *ALL, "--replace", "--archive", tmp_path / "old.ndjson", "--yes")
    assert [path for path in state_dir.rglob("*.*") if b"short" in path.read_bytes()] == []
    monkeypatch.setenv("REDISCLI_AUTH", "short")
    assert remedis("undo", done.json["run"], "--yes").code == 0
    assert client(target).get("a") == b"old"


def test_the_same_keyspace_is_refused_by_any_name(sandbox, server, db):
    db.set("a", 1)
    assert copy(server, server, *ALL).code == 2
    assert "same keyspace" in copy(server, sandbox.replica(server), *ALL).result["message"]
    assert copy(server, server, *ALL, "--to-db", 1).code == 0
    assert client(server, 1).get("a") == b"1"


def test_the_databases_of_a_file_do_not_go_into_one(server, db, target, tmp_path):
    db.set("s", "of db 0")
    client(server, 1).set("s", "of db 1")
    (path := tmp_path / "keys.csv").write_text("db,key\n0,s\n1,s\n")
    flags = ("--keys-from", path, "--to-db", 0, "--replace", "--yes")
    assert "cannot go into one database" in copy(server, target, *flags).result["message"]
    assert client(target).dbsize() == 0
    assert copy(server, target, *flags, "--db", 1).code == 0
    assert client(target).get("s") == b"of db 1"


def test_protection_is_the_targets(sandbox, server, db, target):
    db.mset({"a": 1, "b": 2})
    server.variables["redis_protect"] = "a"
    target.variables["redis_protect"] = "b"
    inventory = sandbox.inventory(cache=[server, target])
    words = ["copy", "-i", inventory, "--limit", server.name, "--to", target.name, "--json", *ALL]
    outcome = remedis(*words)
    assert client(target).keys() == [b"a"]
    assert outcome.code == 1
    assert outcome.findings["protected"]["subject"] == "b"
    assert remedis(*words, "--exclude", "b").code == 0


def test_clients_never_see_half_a_key(server, db, target):
    fill(server, ("HSET", b"big"), 5000, lambda number: (number, number))
    seen = []
    with Proxy(target) as proxy:
        proxy.before("HSET", lambda: seen.append(client(target).hlen("big")), at=range(1, 6))
        assert copy(server, proxy, *ALL).code == 0
    assert seen == [0] * 5
    assert client(target).keys() == [b"big"]


def test_a_list_that_shifts_while_it_is_read_is_read_again(server, db, target):
    db.rpush("queue", *range(3000))
    with Proxy(target) as proxy:
        proxy.before("RPUSH", lambda: db.lpop("queue"), at=(3,))
        assert copy(server, proxy, *ALL).code == 0
    assert client(target).lrange("queue", 0, -1) == db.lrange("queue", 0, -1)


@pytest.mark.parametrize(("length", "word"), [(3, "RPUSH"), (3000, "RENAME")])
def test_a_key_that_appears_at_the_last_moment_is_not_overwritten(server, db, target, length, word):
    db.rpush("list", *range(length))
    with Proxy(target) as proxy:
        proxy.before("MULTI" if word == "RENAME" else word, lambda: client(target).set("list", "theirs"))
        outcome = copy(server, proxy, *ALL)
    assert list(outcome.findings) == ["conflict"]
    assert snapshot(client(target)) == {b"list": (b"theirs", False)}


def test_a_full_target_evicts_nothing(server, target):
    server.client.pipeline([("SET", number, b"x" * 10_000) for number in range(600)])
    load_small_keys(target, 500)
    fill_cache(target)
    assert "no-room" in copy(server, target, *ALL, "--check").findings
    assert "maxmemory" in copy(server, target, *ALL).result["message"]
    assert evicted_keys(target) == 0


def copy_halted_midway(server, target):
    """Start a copy, and return it halted at its third SCAN."""
    victim = Victim(
        ["copy", "--url", server.url, "--to", target.url, *ALL], {3}, only=b"SCAN\r\n.*\r\n.*\r\n.*\r\nMATCH"
    )
    assert victim.halts()
    return victim


@pytest.mark.slow
def test_a_target_that_restarts_midway_gets_every_key(server, db, target):
    load_small_keys(server, 2000)
    victim = copy_halted_midway(server, target)
    target.restart()
    victim.resume()
    assert not victim.halts()
    assert victim.outcome().code == 0
    assert client(target).dbsize() == db.dbsize()


def test_a_saved_plan_holds_for_its_own_target_and_keys(sandbox, server, db, target, tmp_path):
    db.set("planned", 1)
    inventory = sandbox.inventory(cache=[server, target])
    words = ["-i", inventory, "--limit", server.name, "--to", target.name, *ALL]
    assert remedis("copy", *words, "--save-plan", tmp_path / "plan").code == 0
    db.set("later", 1)
    sandbox.inventory(cache=[server, impostor := sandbox.server(name=target.name)])
    assert "another keyspace" in remedis("apply", tmp_path / "plan", "--yes").text
    assert client(impostor).dbsize() == 0
    sandbox.inventory(cache=[server, target])
    assert remedis("apply", tmp_path / "plan", "--yes").code == 0
    assert client(target).keys() == [b"planned"]


@pytest.mark.slow
def test_a_sharded_endpoint_is_worked_by_slot(sandbox, server, db, tmp_path):
    """A node that has every slot, and does not say that it is in a cluster, refuses what such an endpoint does."""
    (node,) = sandbox.cluster(primaries=1)
    load_both_sizes(server, "new")
    load_small_keys(server, 50)
    with Proxy(node) as endpoint:
        endpoint.rewrite(b"_mode:cluster", b"_mode:sharded")
        assert copy(server, endpoint, *ALL).code == 0
        assert snapshot(client(node)) == snapshot(db)
        outcome = remedis("delete", "--url", endpoint.url, *ALL, "--archive", tmp_path / "saved", "--yes")
        assert outcome.code == 0, outcome.text
        assert remedis("restore", "--url", endpoint.url, "--archive", tmp_path / "saved", "--yes").code == 0
        assert snapshot(client(node)) == snapshot(db)
        assert remedis("delete", "--url", endpoint.url, *ALL, "--yes").code == 0
    assert client(node).dbsize() == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--to", "nowhere"], "neither a host"),
        (["--to", "http://x"], "--to must start"),
        (["--to", "redis://127.0.0.1:1/2", "--to-db", 3], "--to-db says 3"),
        (["--to", "redis://127.0.0.1:1", "--archive", "x"], "add --replace"),
        (["--to", "redis://127.0.0.1:1", "--follow", "--no-ttl"], "takes no --no-ttl"),
    ],
)
def test_bad_flags_are_refused(server, flags, words):
    outcome = remedis("copy", "--url", server.url, *ALL, *flags, "--yes")
    assert outcome.code == 2
    assert words in outcome.err


@pytest.mark.parametrize(
    ("task", "flags"),
    [(copy, ["--check"]), (copy, []), (copy, ["--follow", "--until-quiet", "1s", "--yes"]), (compare, [])],
    ids=["check", "copy", "follow", "compare"],
)
def test_databases_that_are_left_out_by_default_are_named(server, db, target, task, flags):
    db.set("a", 1)
    client(server, 3).set("b", 1)
    finding = task(server, target, *ALL, *flags).findings["other-databases"]
    assert finding["severity"] == "warning"
    assert "3 (1 key). Add --db all" in finding["message"]


@pytest.mark.parametrize("chosen", ["0", "all"])
def test_a_chosen_database_needs_no_warning(server, db, target, chosen):
    db.set("a", 1)
    client(server, 3).set("b", 1)
    assert "other-databases" not in copy(server, target, *ALL, "--db", chosen).findings
    assert "other-databases" not in compare(server, target, "--db", chosen).findings


@pytest.mark.parametrize("ttl", [None, 9999])
def test_a_key_that_only_has_a_drafts_name_stays(server, db, target, ttl):
    db.rpush("big", *range(3000))
    other = client(target)
    other.set("big:remedis-draft", "precious", ex=ttl)
    assert copy(server, target, "--key", "big").code == 0
    assert other.get("big:remedis-draft") == b"precious"
    assert other.llen("big") == 3000
    assert other.dbsize() == 2


def test_a_draft_that_was_left_behind_goes(server, db, target):
    db.rpush("big", *range(3000))
    other = client(target)
    other.set("big:remedis-draft", "half", ex=800)
    assert copy(server, target, "--key", "big").code == 0
    assert other.keys() == [b"big"]


def test_a_draft_is_never_without_a_ttl(server, db, target):
    db.rpush("big", *range(3000))
    db.xgroup_create("empty", "group", 0, mkstream=True)
    with client(target).monitor() as monitor:
        assert copy(server, target, *ALL).code == 0
        client(target).echo("end")
        sent = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    for draft, first in (("big:remedis-draft", "RPUSH"), ("empty:remedis-draft", "XGROUP CREATE")):
        start = next(index for index, command in enumerate(sent) if command.startswith(f"{first} {draft}"))
        assert sent[start - 1] == "MULTI"
        assert sent[sent.index("EXEC", start) - 1].startswith(f"PEXPIRE {draft}")


def test_all_databases_into_a_cluster_are_refused_before_any_write(server, db, cluster):
    db.set("zero", 0)
    client(server, 1).set("one", 1)
    assert "db 1, which the target" in copy(server, cluster[0], *ALL, "--db", "all").result["message"]
    assert sum(client(node).dbsize() for node in cluster) == 0


def test_a_saved_plan_overwrites_only_what_it_showed_so(sandbox, server, db, target, tmp_path):
    db.mset({"seen": "new", "small": "new"})
    db.rpush("big", *range(3000))
    (other := client(target)).set("seen", "old")
    words = ["-i", sandbox.inventory(cache=[server, target]), "--limit", server.name, "--to", target.name, *ALL]
    assert remedis("copy", *words, "--replace", "--save-plan", tmp_path / "plan").code == 0
    other.mset({"small": "unseen", "big": "unseen"})
    assert remedis("apply", tmp_path / "plan", "--yes").code == 1
    assert other.mget("seen", "small", "big") == [b"new", b"unseen", b"unseen"]


@pytest.mark.parametrize("names", [ALL, ("--key", "a")])
@pytest.mark.parametrize("only", [("--type", "hash"), ("--no-ttl",)])
def test_compare_finds_a_key_that_passes_the_filter_only_in_the_target(server, db, target, names, only):
    db.set("a", 1, ex=9999)
    client(target).hset("a", "field", 1)
    assert compare(server, target, *names, *only).result["counts"] == {"keys": 1, "different_keys": 1}


@pytest.mark.parametrize("flags", [(), ("--follow", "--until-quiet", "100ms")], ids=["once", "follow"])
class TestKeysThatCannotGo:
    def test_a_key_with_a_drafts_name_fails_the_run(self, server, db, target, flags):
        db.mset({"a": 1, "b:remedis-draft": 2})
        outcome = copy(server, target, *ALL, "--yes", *flags)
        assert outcome.code == 1
        assert "reserved-name" in outcome.findings
        assert client(target).keys() == [b"a"]

    def test_a_real_draft_is_left_out(self, server, db, target, flags):
        db.set("b:remedis-draft", "half", ex=800)
        assert copy(server, target, *ALL, "--yes", *flags).code == 0
        assert client(target).dbsize() == 0

    def test_two_sources_do_not_overwrite_each_other(self, sandbox, server, db, target, flags):
        second = sandbox.server()
        db.mset({"shared": "first", "equal": 1, "own": "new"})
        client(second).mset({"shared": "second", "equal": 1})
        client(target).set("own", "old")
        outcome = copy(server, target, "--url", second.url, *ALL, "--replace", "--yes", *flags)
        assert outcome.code == 1
        assert "shared: not copied: another source" in outcome.text
        assert "equal: not copied" not in outcome.text
        assert client(target).get("own") == b"new"


def load_two_values(server, kind):
    """Load `big` with a TTL, and `next` with other contents and none."""
    for key in (b"big", b"next"):
        if kind == "stream":
            server.client.pipeline([("XADD", key, f"{number}-1", "of", key) for number in range(3000)])
        else:
            fill(server, (WRITES[kind], key), 3000, lambda number, key=key: (b"%b%d" % (key, number),))
    server.call("EXPIRE", "big", 9999)


@pytest.mark.parametrize("kind", WRITES)
def test_a_key_that_is_renamed_over_while_it_is_read_arrives_as_the_new_one(server, db, target, kind):
    load_two_values(server, kind)
    with Proxy(target) as proxy:
        proxy.before(WRITES[kind], lambda: db.rename("next", "big"))
        assert copy(server, proxy, "--key", "big").code == 0
    assert exact_snapshot(client(target)) == exact_snapshot(db)


def test_a_big_string_that_is_deleted_while_it_is_read_does_not_arrive_empty(server, db, target):
    db.set("page", b"x" * 500_000)
    with Proxy(target) as proxy:
        proxy.before("APPEND", lambda: db.delete("page"))
        assert copy(server, proxy, *ALL).code == 0
    assert client(target).keys() == []


def test_a_set_that_is_written_all_the_time_is_not_copied(server, db, target):
    load_two_values(server, "set")
    with Proxy(target) as proxy:
        proxy.before("SADD", lambda: db.spop("big"), at=range(1, 1000))
        outcome = copy(server, proxy, "--key", "big")
    assert outcome.code == 1
    assert "--follow" in outcome.findings["too-busy"]["message"]
    assert client(target).keys() == []


def test_a_stream_that_only_grows_arrives_as_it_was(server, db, target):
    load_two_values(server, "stream")
    before = db.xrange("big")
    with Proxy(target) as proxy:
        proxy.before("XSETID", lambda: db.xadd("big", {"new": 1}), at=range(1, 10))
        outcome = copy(server, proxy, "--key", "big")
    assert outcome.code == 0
    assert list(outcome.findings) == ["changed-meanwhile"]
    assert client(target).xrange("big") == before


def test_a_key_that_is_refused_at_the_last_moment_does_not_upset_the_next(server, db, target):
    for key in ("a", "b"):
        db.rpush(key, *range(3000))
    with Proxy(target) as proxy:
        proxy.before("MULTI", lambda: client(target).set("a", "theirs"))
        outcome = copy(server, proxy, "--key", "a", "--key", "b")
    assert list(outcome.findings) == ["conflict"]


def test_a_resumed_copy_counts_each_key_once(server, db, target, state_dir):
    load_small_keys(server, 3000)
    words = ["copy", "--url", server.url, "--to", target.url, *ALL, "--state-dir", state_dir, "--budget", "200us"]
    victim = Victim(words, {1}, only=b"SCAN\r\n.*\r\n.*\r\n.*\r\nMATCH")
    assert victim.halts()
    victim.kill()
    assert victim.outcome().code == -9
    outcome = copy(server, target, *ALL)
    assert "resumed" in outcome.findings
    assert outcome.result["counts"]["keys"] + outcome.result["counts"]["present_keys"] == db.dbsize()


def test_compare_names_a_database_that_only_the_target_has(server, target):
    client(target, 3).set("b", 1)
    assert "3 (1 key). Add --db all" in compare(server, target).findings["other-databases"]["message"]


def test_compare_finds_the_keys_of_a_database_that_the_source_cannot_have(sandbox, target):
    source = sandbox.server("databases 1")
    client(target, 3).set("b", 1)
    outcome = compare(source, target, "--db", "all")
    assert outcome.code == 3
    assert outcome.result["counts"]["different_keys"] == 1


@pytest.mark.slow
def test_a_source_that_restarts_empty_midway_is_no_finished_copy(server, target):
    load_small_keys(server, 3000)
    victim = copy_halted_midway(server, target)
    server.restart()
    victim.resume()
    assert not victim.halts()
    outcome = victim.outcome()
    assert outcome.code == 1
    assert "has 0 of its 3,000 keys left" in " ".join(outcome.text.split())
