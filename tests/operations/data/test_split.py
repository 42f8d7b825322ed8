import json
import random
import signal
import threading
import time
from itertools import chain, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remedis.keyspace.cluster import slot_of
from remedis.operations.data.split.json_objects import LayoutMismatch, hashes_of, members_of, spelling
from remedis.operations.data.split.layouts import retired_name
from remedis.sandbox.servers import wait_until
from tests.support.cli import finish, remedis, start
from tests.support.servers import client, cluster_client, snapshot
from tests.support.split import LAYOUTS, RETIRED, SOURCE, begin, expected, field, load, splitter, targets


@pytest.fixture
def split(server):
    return splitter("--url", server.url)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_goes_through_all_its_phases(split, server, db, layout):
    load(server, 3000)
    assert split("copy", *begin(layout)).result["counts"]["created"] == 3000
    assert targets(db) == expected(layout, db.hgetall(SOURCE))
    assert split("copy").result["status"] == "ok"
    assert split("verify").code == 0
    db.hset(SOURCE, mapping={field(1): '{"w":"new"}', field(5000): '{"n":1}'})
    db.hdel(SOURCE, field(2))
    behind = split("verify")
    assert behind.code == 3
    assert behind.result["counts"]["differences"] == 3
    final = db.hgetall(SOURCE)
    assert split("cutover").code == 0
    assert db.exists(SOURCE) == 0
    assert db.hgetall(RETIRED) == final
    assert targets(db) == expected(layout, final)
    assert split("cutover").result["status"] == "ok"
    assert split("verify").code == 0
    assert split("cleanup").result["status"] == "changed"
    assert split("cleanup").result["status"] == "ok"
    assert db.exists(RETIRED) == 0
    assert targets(db) == expected(layout, final)


def test_json_values_do_not_change_on_the_way(split, db):
    db.hset(
        SOURCE,
        "1",
        '{ "price": 1.10, "id": 12345678901234567890, "tags": ["a",  {"b": 1e5}], "x": null, "é\\n": "\\u00e9\\"" }',
    )
    split("copy", *begin("json"))
    assert {name.decode(): value.decode() for name, value in db.hgetall("u:1").items()} == {
        "price": "1.10",
        "id": "12345678901234567890",
        "tags": '["a",  {"b": 1e5}]',
        "x": "null",
        "é\n": 'é"',
    }


def test_check_shows_samples_memory_and_misfits(split, server, db):
    load(server, 5000)
    db.hset(SOURCE, mapping={"list": "[1]", "empty": "{}", "twice": '{"a":1,"a":2}', "broken": '{"a":1'})
    plan = split("copy", *begin("json"), "--check", "--allow-touch").result
    assert db.dbsize() == 1
    assert plan["counts"]["keys"] == 5000
    assert len(plan["tables"]["samples"]) == 5
    assert {finding["subject"] for finding in plan["findings"] if finding["code"] == "misfit"} == {
        "list",
        "empty",
        "twice",
        "broken",
    }
    split("copy", *begin("json"))
    targets = [key for key in db.scan_iter(count=5000) if key != SOURCE.encode()]
    used = sum(server.client.each(("MEMORY", "USAGE"), targets))
    assert plan["tables"]["memory"][0]["needed"] == pytest.approx(used, rel=0.45)
    assert "not ready" in split("cutover", "--check", "--allow-touch").result["message"]
    assert split("cutover").code == 1
    assert db.exists(SOURCE) == 1


@pytest.mark.slow
def test_a_copy_that_could_evict_is_refused(split, server, db):
    load(server, 50_000)
    db.config_set("maxmemory-policy", "allkeys-lru")
    db.config_set("maxmemory", db.info("memory")["used_memory"] + 3 * 2**20)
    outcome = split("copy", *begin("json"))
    assert outcome.code == 1
    assert db.dbsize() == 1
    assert "evict" in outcome.result["message"]


def test_what_others_wrote_is_never_overwritten_or_deleted(split, db):
    db.hset(SOURCE, mapping=dict.fromkeys(["theirs", "both", "dropped", "removed", "before", "alien"], "old"))
    db.set("u:before", "was here")
    db.rpush("u:alien", "was here")
    split("copy", *begin("string"))
    db.mset({"u:theirs": "new code", "u:both": "new code", "u:dropped": "new code"})
    db.delete("u:removed")
    db.hset(SOURCE, "both", "old code")
    db.hdel(SOURCE, "dropped")
    before = snapshot(db)
    for phase in ("copy", "verify", "cutover"):
        conflicts = {f["subject"] for f in split(phase).result["findings"] if f["code"] == "conflict"}
        assert conflicts == {"u:both", "u:dropped", "u:before", "u:alien"}
    assert snapshot(db) == before
    split("copy", "--prefer", "source")
    assert db.mget("u:both", "u:dropped", "u:theirs", "u:before") == [b"old code", None, b"new code", b"was here"]
    split("copy", "--prefer", "target")
    assert split("verify").code == 0
    assert db.get("u:before") == b"was here"
    assert db.exists("u:removed") == 0


def test_a_shared_hash_that_existed_before_is_not_touched(split, db):
    db.hset(SOURCE, mapping={"1:name": "a", "2:name": "b", "nameless": "c"})
    db.hset("u:1", "other", "x")
    assert split("copy", *begin("prefix")).findings.keys() == {"conflict", "misfit", "not-copied"}
    assert targets(db) == {b"u:1": {b"other": b"x"}, b"u:2": {b"name": b"b"}}


@pytest.mark.parametrize("layout", ["json", "prefix"])
def test_ttls_carry_over(split, server, db, layout):
    load(server, 6)
    db.expire(SOURCE, 5000)
    key = f"u:{field(0)}" if layout == "json" else "u:0"
    split("copy", *begin(layout))
    assert 4990 < db.ttl(key) <= 5000
    assert split("copy").result["status"] == "ok"
    db.persist(SOURCE)
    split("copy")
    assert db.ttl(key) == -1
    if server.client.offers("hexpire"):
        db.hexpire(SOURCE, 300, field(0))
        split("copy")
        assert 290 < (db.ttl(key) if layout == "json" else db.httl(key, "a")[0]) <= 300


@pytest.mark.parametrize("layout", ["json", "prefix"])
def test_rollback_reports_what_new_code_wrote_and_cleanup_spares_it(split, server, db, layout):
    load(server, 300)
    original = db.hgetall(SOURCE)
    split("copy", *begin(layout))
    split("cutover")
    touched = f"u:{field(0)}" if layout == "json" else "u:0"
    db.hset(touched, "extra", 1)
    db.hset("u:newcomer", "n", 1)
    outcome = split("rollback")
    assert db.hgetall(SOURCE) == original
    assert {finding["subject"] for finding in outcome.result["findings"]} == {touched, "u:newcomer"}
    split("cleanup")
    assert targets(db).keys() == {touched.encode(), b"u:newcomer"}
    assert db.hget(touched, "extra") == b"1"


def test_a_source_that_old_code_creates_again_is_reported_and_kept(split, server, db):
    load(server, 10)
    split("copy", *begin("string"))
    split("cutover")
    db.hset(SOURCE, "late", "write")
    assert [split(phase).code for phase in ("verify", "cutover", "rollback")] == [3, 1, 1]
    assert "source-recreated" in split("cleanup").findings
    assert db.hgetall(SOURCE) == {b"late": b"write"}


def test_a_mistake_in_the_order_or_the_options_says_what_to_do(split, server, db):
    load(server, 200)
    assert "--phase copy" in split("cutover").result["message"]
    assert "--into and --layout" in split("copy").result["message"]
    assert split("copy", "--into", "u:", "--layout", "json").code == 2
    split("copy", *begin("json"))
    assert "begun with --layout json" in split("copy", *begin("string")).result["message"]
    assert "--phase cutover first" in split("cleanup").result["message"]
    db.rename(SOURCE, "elsewhere")
    assert split("copy").code == 1
    assert len(targets(db)) == 200
    db.rename("elsewhere", SOURCE)
    split("cutover")
    assert "--phase cleanup" in split("copy").result["message"]


def test_targets_that_a_restart_lost_are_differences(split, server, db):
    load(server, 50)
    db.save()
    split("copy", *begin("string"))
    server.restart()
    assert split("verify").code == 3
    assert split("cutover").code == 1
    split("copy", "--prefer", "source")
    db = client(server)
    assert split("verify").code == 0
    assert targets(db) == expected("string", db.hgetall(SOURCE))


class OldCode(threading.Thread):
    """Updates, inserts and deletes fields of the source until it is told to stop."""

    def __init__(self, connection, span):
        super().__init__(daemon=True)
        self.connection, self.span, self.writes, self.running = connection, span, 0, True
        self.start()

    def run(self):
        chance = random.Random(3)
        while self.running:
            name = field(chance.randrange(self.span))
            if chance.random() < 0.3:
                self.connection.hdel(SOURCE, name)
            else:
                self.connection.hset(SOURCE, name, f'{{"v":{self.writes}}}')
            self.writes += 1

    def stop(self):
        self.running = False
        self.join()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["json", "buckets"])
def test_follow_leaves_nothing_stale_missing_or_revived_under_writes_and_kills(split, server, db, layout):
    load(server, 6000)
    words = ["split", "--url", server.url, "--key", SOURCE, "--phase", "follow", *begin(layout)]
    old_code, chance = OldCode(client(server), 7000), random.Random(1)
    for _ in range(2):
        writes = db.info("stats")["total_commands_processed"]
        process = start(*words)
        wait_until(lambda: any(c["name"] == "remedis" for c in db.client_list()), "it runs")
        time.sleep(chance.uniform(0.1, 0.5))
        process.kill()
        finish(process)
        assert db.info("stats")["total_commands_processed"] > writes
    process = start(*words)
    wait_until(lambda: old_code.writes > 4000, "thousands of writes are made")
    old_code.stop()
    wanted = expected(layout, db.hgetall(SOURCE))
    wait_until(lambda: split("verify").code == 0, "follow has caught up")
    process.send_signal(signal.SIGTERM)
    assert finish(process).code == 143
    assert targets(db) == wanted


def test_cutover_waits_for_quiet_and_drops_no_write(split, server, db):
    load(server, 300)
    split("copy", *begin("string"))
    old_code = OldCode(client(server), 400)
    words = ["split", "--url", server.url, "--key", SOURCE, "--phase", "cutover", "--yes"]
    assert remedis(*words, "--max-runtime", "500ms").code == 4
    assert db.exists(RETIRED) == 0
    threading.Timer(0.3, old_code.stop).start()
    assert remedis(*words, "--quiet-for", "1s").code == 0
    assert db.exists(SOURCE) == 0
    assert targets(db) == expected("string", db.hgetall(RETIRED))


@pytest.mark.slow
def test_a_cluster_split_goes_on_through_a_failover(sandbox):
    nodes = sandbox.cluster(replicas=1)
    everything = cluster_client(nodes)
    everything.hset(SOURCE, mapping={field(number): f'{{"n":{number}}}' for number in range(6000)})
    wanted = expected("json", everything.hgetall(SOURCE))
    words = ["split", "--key", SOURCE, "--yes", "--quiet-for", "10ms", *begin("json")]
    process = start(*words, "--url", nodes[0].url, "--duty", 20)
    wait_until(lambda: sum(node.call("DBSIZE") for node in nodes[:3]) > 300, "the copy is under way")
    for replica in nodes[3:]:
        replica.call("CLUSTER", "FAILOVER")
        wait_until(lambda replica=replica: replica.call("ROLE")[0] == b"master", "the replica is promoted")
    assert (outcome := finish(process)).code == 0, outcome.text
    assert remedis(*words, "--url", nodes[4].url, "--phase", "cutover").code == 0
    assert {key: value for node in nodes[3:] for key, value in targets(client(node)).items()} == wanted


class TestProperties:
    json_values = st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
        max_leaves=8,
    )

    @pytest.mark.slow
    @given(st.dictionaries(st.text(), json_values, min_size=1, max_size=5), st.sampled_from([None, 1]), st.booleans())
    def test_every_member_of_an_object_reads_back(self, document, indent, ascii_only):
        members = members_of(json.dumps(document, indent=indent, ensure_ascii=ascii_only).encode())
        assert {
            name: members[name.encode()].decode() if isinstance(value, str) else json.loads(members[name.encode()])
            for name, value in document.items()
        } == document

    @given(st.text('{}[]":,1a \\', max_size=14))
    def test_only_valid_objects_fit(self, text):
        try:
            members = members_of(text.encode())
        except LayoutMismatch:
            return
        assert {name.encode() for name in json.loads(text)} == members.keys()

    def test_the_quick_path_reads_every_near_miss_as_the_parser_does(self):
        def reading(value):
            try:
                return members_of(value.encode())
            except LayoutMismatch as misfit:
                return str(misfit)

        valid = '{"a":"x,y", "b": -1.50e3,"c":[1, "]",null],"d":"","e":[]}'
        for at, typo, replaced in product(range(len(valid) + 1), ["", *'{}[]":,01.a \\\né'], (0, 1)):
            text = valid[:at] + typo + valid[at + replaced :]
            assert reading(text) == reading(" " + text)  # a leading space takes it off the quick path

    def test_a_near_miss_among_objects_of_one_shape_is_read_as_it_is_alone(self):
        def alone(value):
            members = members_of(value)
            return list(chain.from_iterable(members.items())), spelling(members)

        def among_others(value):
            words, spellings = hashes_of([valid, value, valid])
            return words[1], spellings[1]

        def reading(read, value):
            try:
                return read(value)
            except LayoutMismatch as misfit:
                return str(misfit)

        valid = b'{"ab":"x,y", "a": -1.50e3,"%b.":[1, "]",null],"":"","e":[]}'
        for at, typo, replaced in product(range(len(valid) + 1), ["", *'{}[]":,01.a \\\né'], (0, 1)):
            value = valid[:at] + typo.encode() + valid[at + replaced :]
            assert reading(among_others, value) == reading(alone, value)

    @given(st.lists(st.text('ab%."\\\0é'), min_size=1, max_size=4, unique=True), st.booleans(), st.data())
    def test_objects_of_one_shape_are_read_as_each_is_alone(self, names, ascii_only, data):
        members = st.none() | st.integers() | st.text('a%"')
        documents = [{name: data.draw(members) for name in names} for _ in range(3)]
        values = [json.dumps(document, ensure_ascii=ascii_only).encode() for document in documents]
        objects = list(map(members_of, values))
        hashes = hashes_of(values)
        assert hashes.words == [list(chain.from_iterable(each.items())) for each in objects]
        assert hashes.spellings == list(map(spelling, objects))

    @pytest.mark.slow
    @given(st.text("ab{}", min_size=1, max_size=6).map(str.encode))
    def test_the_retired_source_stays_in_its_slot(self, key):
        assert slot_of(retired_name(key)) == slot_of(key)
