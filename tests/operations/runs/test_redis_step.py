"""The `redis` step: what it refuses, where a command goes, and what a plan holds of it."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remedis.operations.runs.redis import Redis
from remedis.operations.runs.redis.words import as_bytes, as_word, without_values
from remedis.sandbox.incidents import fill
from tests.support.cli import remedis
from tests.support.servers import client


@pytest.fixture
def book(tmp_path):
    def write(*commands, hosts="all"):
        steps = [{"redis": {"command": command}, "register": "last"} for command in commands]
        (path := tmp_path / "book.yml").write_text(json.dumps([{"hosts": hosts, "tasks": steps}]))
        return path

    return write


@pytest.fixture
def send(book, server):
    return lambda *commands, flag="--yes": remedis("play", book(*commands), "--url", server.url, "--json", flag)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("WAIT 1 0", "timeout"),
        ("WAITAOF 1 0 0", "timeout"),
        ("EVAL", "number of keys"),
        ("EVAL x 2 a", "number of keys"),
        ("CLIENT PAUSE 9000", "stalls"),
        ("CLIENT TRACKING on", "connection"),
        ("READONLY", "connection"),
        ("CLUSTER SYNCSLOTS x", "not known to be gentle"),
        ("SENTINEL SIMULATE-FAILURE crash-after-election", "not known to be gentle"),
        ("PFSELFTEST", "stall"),
        ("SRANDMEMBER a -900000000", "stalls"),
        ("BITFIELD a SET u8 #400000000 1", "offset"),
        (r"""'"\x4bEYS"' *""", "every key"),
    ],
)
@pytest.mark.any_server
def test_what_blocks_or_stalls_is_refused_with_its_cause(send, command, cause):
    outcome = send(command, flag="--check")
    assert outcome.code == 2
    assert cause in outcome.text


def test_an_unknown_command_and_a_wrong_one_are_refused_in_a_check(send):
    assert "unknown command" in send("NOSUCH a", flag="--check").result["message"]
    assert "number of arguments" in send("SET a", flag="--check").result["message"]
    assert "would send SET a" in send("SET a 1", flag="--check").result["message"]


def test_a_big_key_takes_only_what_is_gentle(send, server, db):
    fill(server, ("ZADD", "big"), 20_000, lambda number: (number, number))
    db.hset("heavy", mapping=dict.fromkeys(range(10), b"x" * 2**20))
    for command in ("PEXPIRE big 1", "EXPIRE big 60", "ZRANGEBYSCORE big 0 +inf LIMIT 19000 1", "UNLINK heavy"):
        assert "is a big key" in send(command).result["message"]
    assert db.ttl("big") == -1
    assert send("ZRANGE big 0 9", "ZRANGEBYSCORE big 0 +inf LIMIT 0 5", "ZSCAN big 0", "UNLINK big").code == 0


def test_harmless_commands_go_through(send, db):
    outcome = send(
        *("SET a 1", "PEXPIRE a 90000", "COPY a b", "SORT none", "WAIT 0 0", "WAIT 1 5", "PUBLISH news hello"),
        *("EVAL 'return 1' 0", """EVAL 'return redis.call("INCR", KEYS[1])' 1 b""", "SCRIPT LOAD 'return 2'"),
        *("CONFIG SET maxmemory-samples 6", "slowlog reset", "MEMORY USAGE a", "ACL WHOAMI", "COMMAND COUNT", "LOLWUT"),
        *("FLUSHDB ASYNC", "SET c 3"),
    )
    assert outcome.code == 0
    assert db.keys() == [b"c"]


def test_a_modules_command_goes_through_on_a_small_key(send, db):
    if not any(module[b"name"] == b"vectorset" for module in db.module_list()):
        pytest.skip("needs vector sets")
    assert send("VADD v VALUES 2 1 0 a", "VADD v VALUES 2 0 1 b", "VCARD v").json["results"][-1]["reply"] == 2


@pytest.mark.any_server
def test_a_registered_reply_is_written_back_as_the_same_bytes(send, db):
    values = [rb'"caf\u00e9"', b'"hello"', b'""', rb'"a\nb"', rb'"\xff"', b"\xff\x00\n", b"", b"007", b"[1]", b" a\n"]
    db.mset({f"from:{number}": value for number, value in enumerate(values)})
    pairs = [(["GET", f"from:{n}"], ["SET", f"to:{n}", "{{ last.reply }}"]) for n in range(len(values))]
    outcome = send(*(command for pair in pairs for command in pair))
    assert db.mget(f"to:{number}" for number in range(len(values))) == values
    assert outcome.json["results"][0]["reply"] == r'"caf\u00e9"'


@given(st.binary() | st.text('"\\xfnu0 a').map(lambda text: f'"{text}"'.encode()))
def test_any_bytes_survive_as_a_word(reply):
    assert as_bytes(as_word(reply)) == reply


def test_sentinel_commands_go_to_the_sentinels(sandbox, server, book, tmp_path):
    sentinels = [sandbox.sentinel(server, "shop", replicas=0) for _ in range(2)]
    for sentinel in sentinels:
        sentinel.variables["redis_sentinel_master"] = "shop"
    inventory = sandbox.inventory(sentinels=sentinels, data=[server])
    path = book("SENTINEL SET shop down-after-milliseconds 4321", "SENTINEL MYID", hosts="sentinels")

    def settings():
        return [client(each).sentinel_master("shop")["down-after-milliseconds"] for each in sentinels]

    assert remedis("play", path, "-i", inventory, "--save-plan", tmp_path / "plan").code == 0
    assert settings() == [1500, 1500]
    assert remedis("apply", tmp_path / "plan", "--yes").code == 0
    assert settings() == [4321, 4321]
    assert remedis("play", path, "-i", inventory, "--yes").code == 0
    assert "no Sentinel" in remedis("play", book("SENTINEL RESET *", hosts="data"), "-i", inventory, "--check").text


@pytest.mark.any_server
def test_a_plan_holds_no_value_and_no_hash_of_one(book, server, db, tmp_path):
    command = ["SET", "door", "1234abc", "EX", "900"]
    assert remedis("play", book(command), "--url", server.url, "--save-plan", tmp_path / "plan").code == 0
    plan = (tmp_path / "plan").read_text()
    assert "1234abc" not in plan
    assert hashlib.sha256(json.dumps(command).encode()).hexdigest() not in plan
    assert remedis("apply", tmp_path / "plan", "--url", server.url, "--yes").code == 0
    assert db.get("door") == b"1234abc"


@pytest.mark.any_server
def test_a_plan_binds_the_arguments_that_are_no_values(book, server, db, tmp_path):
    db.mset({"seconds": 900, "a": 1})
    path = book("GET seconds", ["EXPIRE", "a", "{{ last.reply }}"])
    remedis("play", path, "--url", server.url, "--save-plan", tmp_path / "plan")
    db.set("seconds", 1)
    assert remedis("apply", tmp_path / "plan", "--url", server.url, "--yes").code == 1
    assert db.ttl("a") == -1


@pytest.mark.any_server
def test_a_plan_with_the_released_options_applies(book, server, db, tmp_path, monkeypatch):
    digest = hashlib.sha256(b'["SET", "a", "1"]').hexdigest()
    with monkeypatch.context() as patch:
        patch.setattr(Redis, "options_for", lambda *_: {"command": "SET a", "sha256": digest, "db": None})
        remedis("play", book("SET a 1"), "--url", server.url, "--save-plan", tmp_path / "plan")
    assert digest in (tmp_path / "plan").read_text()
    assert remedis("apply", tmp_path / "plan", "--url", server.url, "--yes").code == 0
    assert db.get("a") == b"1"


@pytest.mark.parametrize(
    "command",
    [
        "CONFIG SET maxmemory 1gb requirepass SECRET",
        "SENTINEL SET shop auth-pass SECRET",
        "SENTINEL CONFIG SET sentinel-pass SECRET",
        "ACL SETUSER bob on >SECRET ~app:* +get",
        "EVAL SECRET 1 key SECRET",
        "MSET a SECRET b SECRET",
        "JSON.SET key SECRET SECRET",
    ],
)
def test_only_the_values_of_a_command_are_hidden(command):
    expected = ["********" if "SECRET" in word else word for word in command.split()]
    assert without_values(command.split()) == expected


@pytest.mark.any_server
def test_a_secret_in_a_bound_argument_stays_out_of_a_plan_that_applies(book, server, db, tmp_path):
    inventory = tmp_path / "hosts"
    inventory.write_text(f"a redis_host=127.0.0.1 redis_port={server.port} redis_password={server.password}\n")
    db.set("n", 1)
    remedis("play", book(["RENAME", "n", "n:{{ redis_password }}"]), "-i", inventory, "--save-plan", tmp_path / "plan")
    assert server.password not in (tmp_path / "plan").read_text()
    assert remedis("apply", tmp_path / "plan", "--yes").code == 0
    assert db.get(f"n:{server.password}") == b"1"


@pytest.mark.any_server
def test_a_write_that_redis_protect_holds_back_from_other_keys_fails(book, server, db, tmp_path):
    inventory = tmp_path / "hosts"
    inventory.write_text(
        f"a redis_host=127.0.0.1 redis_port={server.port} redis_password={server.password} redis_protect=keep:*\n"
    )
    db.set("old", 1)
    outcome = remedis("play", book("COPY old keep:old", "DEL old"), "-i", inventory, "--yes")
    assert outcome.code == 1
    assert db.keys() == [b"old"]


def test_wait_counts_only_the_replicas_that_have_the_earlier_writes(sandbox, book):
    primary = sandbox.server()
    replica = sandbox.replica(primary)

    def confirmed(timeout):
        outcome = remedis("play", book("INCR n", f"WAIT 1 {timeout}"), "--url", primary.url, "--yes", "--json")
        return outcome.json["results"][-1]["reply"]

    assert confirmed(60_000) == 1
    client(replica).client_pause(600_000, all=False)  # it applies nothing more from its primary
    assert confirmed(100) == 0


def test_waitaof_says_that_it_covers_no_earlier_write(send, server):
    if server.call("COMMAND", "INFO", "WAITAOF") == [None]:
        pytest.skip("needs WAITAOF")
    assert [finding["code"] for finding in send("WAITAOF 0 0 0").result["findings"]] == ["writes-not-covered"]


def test_keys_that_are_too_big_together_are_refused(send, db):
    for number in range(3):
        db.sadd(number, *range(number * 8000, (number + 1) * 8000))
    assert "together are so big" in send(["SUNION", "0", "1", "2"]).result["message"]


@pytest.mark.parametrize("options", ["BY nosort GET w* STORE out", "by w* ALPHA LIMIT 0 1", "GET # GET h*->field"])
def test_a_sort_whose_patterns_lead_to_big_keys_is_refused(send, db, options):
    db.rpush("ids", *[1] * 20)
    db.set("w1", b"x" * 900_000)
    db.hset("h1", "field", b"x" * 900_000)
    assert "its patterns lead to" in send(f"SORT ids {options}").result["message"]


def test_a_sort_that_reads_little_through_its_patterns_is_sent(send, db):
    db.sadd("ids", *range(20))
    db.mset({f"w{number}": b"x" * 900_000 for number in range(20)})
    assert send("SORT ids BY missing* GET w* LIMIT 0 2 STORE out").code == 0
    assert db.llen("out") == 2


def test_a_read_makes_no_cache_evict(send, db):
    db.mset(dict.fromkeys(range(8), b"x" * 800_000))
    db.config_set("maxmemory-policy", "allkeys-lru")
    db.config_set("maxmemory", db.info("memory")["used_memory"] + 4 * 2**20)
    assert "evict" in send(["MGET", *map(str, range(8))], flag="--check").result["message"]
    assert db.dbsize() == 8


def test_one_element_may_move_between_two_long_lists(send, db):
    for key in ("a", "b"):
        db.rpush(key, *range(6000))
    assert send(["RPOPLPUSH", "a", "b"]).code == 0


@pytest.mark.any_server
@pytest.mark.parametrize(
    "step",
    [{"delete": {"key": "{{ r.reply }}"}}, {"delete": {"key": "{{ item }}"}, "loop": "{{ r.reply }}"}],
    ids=["list", "loop"],
)
def test_a_reply_in_quotes_names_the_key_with_the_quotes(server, db, tmp_path, step):
    db.mset({'"k"': 1, "k": 1})
    db.sadd("doomed", '"k"')
    steps = [{"redis": {"command": ["SMEMBERS", "doomed"]}, "register": "r"}, step]
    (book := tmp_path / "book.yml").write_text(json.dumps([{"hosts": "all", "tasks": steps}]))
    assert remedis("play", book, "--url", server.url, "--yes").code == 0
    assert sorted(db.keys()) == [b"doomed", b"k"]
