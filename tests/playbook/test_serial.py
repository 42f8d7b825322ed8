"""A play ends the same way in batches as on all hosts at once, and a failed gate ends the playbook."""

import json

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cli import Dialogue, finish, remedis, start
from tests.support.servers import client

pytestmark = pytest.mark.any_server


@pytest.fixture
def words(sandbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def words(*plays):
        (tmp_path / "book.yml").write_text(json.dumps(plays))
        return ["play", "book.yml", "-i", sandbox.inventory(cache=sandbox.servers)]

    return words


@pytest.fixture
def three_of_80(sandbox):
    connections = [client(sandbox.server()) for _ in range(3)]
    for connection in connections:
        connection.mset({f"old:{number}": 1 for number in range(80)})
    return connections


def play(step, **keywords):
    return {"hosts": "all", **keywords, "tasks": [step]}


def test_a_play_whose_hosts_have_all_failed_ends_the_playbook(words, db):
    db.set("key", 1)
    gate = play({"assert": {"that": "1 == 2"}}, hosts="localhost")
    outcome = remedis(*words(gate, play({"delete": {"match": "*"}})), "--yes")
    assert outcome.code == 1
    assert db.dbsize() == 1
    assert "no later play was started" in outcome.text


def test_a_write_is_sent_once_to_a_keyspace_and_all_its_members_get_the_reply(words, sandbox, server, db):
    for _ in range(2):
        sandbox.replica(server)
    steps = [
        {"redis": {"command": ["INCRBY", "n", 100]}, "register": "sent"},
        {"assert": {"that": "sent.reply == 100"}},
    ]
    outcome = remedis(*words({"hosts": "all", "serial": 1, "tasks": steps}), "--yes")
    assert outcome.code == 0, outcome.text
    assert db.get("n") == b"100"


def test_each_item_of_a_loop_is_sent_once(words, sandbox, server, db):
    sandbox.replica(server)
    step = {"redis": {"command": ["INCRBY", "n", "{{ item }}"]}, "loop": [1, 1, 10]}
    assert remedis(*words(play(step, serial=1)), "--yes").code == 0
    assert db.get("n") == b"12"


DELETE = {"match": "old:*", "max_keys": 100}
BOUNDED = {
    "serial": play({"delete": DELETE}, serial=1),
    "an archive for each host": play({"delete": {**DELETE, "archive": "{{ inventory_hostname }}.nd"}}),
    "failures are ignored": play({"delete": DELETE, "ignore_errors": True}, serial=1),
    "a rule": play({"prune": {"rules": [{"delete": DELETE}]}}, serial=1),
}


@pytest.mark.parametrize("flag", ["--yes", "--check"])
@pytest.mark.parametrize("name", BOUNDED)
def test_max_keys_counts_the_whole_run(words, three_of_80, name, flag):
    outcome = remedis(*words(BOUNDED[name]), flag, "--json")
    assert "240 keys would change" in outcome.findings["too-many-keys"]["message"]
    assert outcome.code == (0 if name == "failures are ignored" else 1)
    assert [connection.dbsize() for connection in three_of_80] == [80, 80, 80]


@pytest.mark.parametrize("name", ["serial", "an archive for each host"])
def test_a_plan_that_was_over_its_bound_removes_nothing(words, three_of_80, name):
    remedis(*words(BOUNDED[name]), "--save-plan", "over.plan")
    assert remedis("apply", "over.plan", "--yes").code == 1
    assert [connection.dbsize() for connection in three_of_80] == [80, 80, 80]


def test_a_bound_that_holds_lets_every_batch_through(words, sandbox, three_of_80):
    sandbox.replica(sandbox.servers[0])
    book = words(play({"delete": {**DELETE, "max_keys": 240}}, serial=1))
    assert Dialogue(*book).answer("y").code == 0
    assert [connection.dbsize() for connection in three_of_80] == [0, 0, 0]


def test_a_bound_holds_where_later_batches_cannot_be_counted_ahead(words, three_of_80):
    steps = [{"set_fact": {"family": "old"}}, {"delete": {**DELETE, "match": "{{ family }}:*"}}]
    assert remedis(*words({"hosts": "all", "serial": 1, "tasks": steps}), "--yes").code == 1
    assert [connection.dbsize() for connection in three_of_80] == [0, 80, 80]


def test_a_saved_plan_says_that_it_cannot_bind_a_step_that_builds_on_another(words, sandbox, cluster):
    sandbox.cluster_node(name="new")
    book = words(
        {"hosts": "all", "tasks": [{"add_node": None}, {"rebalance": None, "when": "inventory_hostname != 'new'"}]}
    )
    (warning,) = remedis(*book, "--save-plan", "grow.plan", "--json").json["warnings"]
    assert "cannot bind all of rebalance: it was planned before add-node has run" in warning


class TestMembersOfOneKeyspace:
    @pytest.fixture(autouse=True)
    def replica(self, sandbox, server):
        return sandbox.replica(server)

    @pytest.fixture
    def in_batches(self, words):
        return lambda *steps: remedis(*words({"hosts": "all", "serial": 1, "tasks": steps}), "--yes")

    @pytest.mark.parametrize("task", ["delete", "trim", "prune"])
    def test_an_archive_for_each_host_does_not_repeat_a_removal(self, in_batches, db, task):
        db.rpush("live", "new")
        options = {"match": "old", "archive": "{{ inventory_hostname }}.nd"}
        options = {"delete": options, "trim": {**options, "keep_last": 0}, "prune": {"rules": [{"delete": options}]}}
        assert in_batches({task: options[task]}, {"redis": {"command": ["RENAME", "live", "old"]}}).code == 0
        assert db.lrange("old", 0, -1) == [b"new"]

    @pytest.mark.parametrize("half", ["{{ length.reply // 2 }}", "{{ half }}"])
    def test_options_from_a_result_do_not_repeat_a_removal(self, in_batches, db, half):
        db.rpush("log", *range(100))
        outcome = in_batches(
            {"redis": {"command": ["LLEN", "log"]}, "register": "length"},
            {"set_fact": {"half": "{{ length.reply // 2 }}"}},
            {"trim": {"key": "log", "keep_last": half}},
        )
        assert outcome.code == 0
        assert db.llen("log") == 50
        assert "It is not run again" in outcome.text

    def test_a_loop_over_a_result_does_not_repeat_a_removal(self, in_batches, db):
        db.rpush("queue", "a", "b")
        in_batches(
            {"redis": {"command": ["LRANGE", "queue", 0, 0]}, "register": "oldest"},
            {"redis": {"command": ["LREM", "queue", 1, "{{ item }}"]}, "loop": "{{ oldest.reply }}"},
        )
        assert db.lrange("queue", 0, -1) == [b"b"]

    def test_options_from_each_hosts_variables_are_work_of_their_own(self, in_batches, db):
        in_batches(
            {"redis": {"command": ["EXISTS", "done"]}, "register": "before"},
            {"redis": {"command": ["SADD", "done", "{{ inventory_hostname }}"]}, "when": "not before.failed"},
        )
        assert db.scard("done") == 2

    def test_a_replicas_policy_does_not_stand_for_its_primarys(self, in_batches, server, replica, db):
        replica.variables["redis_retention"] = [{"delete": {"match": "other"}}]
        server.variables["redis_retention"] = [{"delete": {"match": "old"}}]
        db.set("old", 1)
        assert in_batches({"prune": None}).code == 0
        assert db.dbsize() == 0


def test_a_keyspace_is_backed_up_once(words, sandbox, server, db, tmp_path):
    sandbox.replica(server)
    db.mset({"order:1": 1, "a": 1, "b": 1})
    steps = [{"backup": {"into": "backups", "keep": 1, "allow_fork": True}}, {"delete": {"match": "order:*"}}]
    assert remedis(*words({"hosts": "all", "serial": 1, "tasks": steps}), "--yes").code == 0
    assert remedis("restore", "--url", server.url, "--backup", tmp_path / "backups", "--match", "*").code == 0
    assert db.exists("order:1")


@pytest.mark.parametrize(
    ("options", "keywords"),
    [({}, {"serial": 1}), ({"top": "{{ inventory_hostname[-1] }}"}, {})],
    ids=["serial", "options"],
)
def test_a_csv_has_the_rows_of_all_hosts(words, three_of_80, tmp_path, options, keywords):
    for number, connection in enumerate(three_of_80):
        connection.set(f"big:{number}", "x" * 200_000)
    remedis(*words(play({"bigkeys": {"csv": "keys.csv", "min_size": "100kb", **options}}, **keywords)))
    assert (tmp_path / "keys.csv").read_text().count("big:") == 3


def test_a_metrics_file_has_the_hosts_of_all_batches(words, sandbox, three_of_80, tmp_path):
    remedis(*words(play({"doctor": {"prometheus": "doctor.prom"}}, serial=1)))
    metrics = (tmp_path / "doctor.prom").read_text()
    assert all(f'host="{server.name}"' in metrics for server in sandbox.servers)


def test_each_batch_gets_a_page_of_its_own(words, three_of_80, tmp_path):
    outcome = remedis(*words(play({"bigkeys": {"html": "keys.html"}}, serial=2)))
    assert sorted(path.name for path in tmp_path.glob("*.html")) == ["keys.html", "keys.part2.html"]
    assert "keys.html has only the step's first hosts" in outcome.text


class TestEachKeyspaceOnce:
    @pytest.fixture(autouse=True)
    def replica(self, sandbox, server):
        return sandbox.replica(server)

    def test_members_share_only_the_last_attempt(self, words, db):
        db.set("old", 1)
        step = {"delete": {"match": "old"}, "register": "r", "until": "r is not changed", "delay": 0}
        outcome = remedis(*words(play(step, serial=1)), "--yes")
        assert outcome.code == 0, outcome.text

    @pytest.mark.parametrize("bound", [{}, {"max_keys": 1}], ids=["unbounded", "bounded"])
    def test_a_failed_attempt_does_not_end_the_playbook(self, words, db, bound):
        db.mset({"old": 1, "later": 1})
        db.config_set("min-replicas-to-write", 5)
        step = {"delete": {"match": "old", **bound}, "retries": 100, "delay": 0.2}
        book = words(play(step, serial=1), play({"delete": {"key": "later"}}))
        process = start(*book, "--yes", "--recover-for", "1s")
        assert any("not there yet" in line for line in process.stdout)
        db.config_set("min-replicas-to-write", 0)
        assert finish(process).code == 0
        assert db.dbsize() == 0

    @pytest.mark.parametrize("serial", [1, "100%"])
    def test_now_is_the_same_for_all_members(self, words, db, serial):
        step = {"redis": {"command": ["RPUSH", "q", "{{ now() }}"]}}
        assert remedis(*words(play(step, serial=serial)), "--yes").code == 0
        assert db.llen("q") == 1

    def test_a_step_that_names_the_host_and_the_time_runs_for_each_member(self, words, db):
        step = {"redis": {"command": ["HSET", "seen", "{{ inventory_hostname }}", "{{ now() }}"]}}
        assert remedis(*words(play(step, serial=1)), "--yes").code == 0
        assert len(set(db.hvals("seen"))) == 2

    def test_an_include_over_a_result_does_not_repeat_a_removal(self, words, db, tmp_path):
        db.rpush("queue", "a", "b")
        (tmp_path / "drop.yml").write_text(json.dumps([{"redis": {"command": ["LREM", "queue", 1, "{{ item }}"]}}]))
        steps = [
            {"redis": {"command": ["LRANGE", "queue", 0, 0]}, "register": "oldest"},
            {"include_tasks": "drop.yml", "loop": "{{ oldest.reply }}"},
        ]
        outcome = remedis(*words({"hosts": "all", "serial": 1, "tasks": steps}), "--yes")
        assert db.lrange("queue", 0, -1) == [b"b"], outcome.text

    @pytest.mark.parametrize("task", ["bigkeys", "compare"])
    def test_a_csv_has_a_key_once(self, words, sandbox, server, replica, db, tmp_path, task):
        db.set("big:1", "x" * 200_000)
        wait_until(lambda: client(replica).exists("big:1"), "the replica has the key")
        options = {"bigkeys": {"min_size": "100kb"}, "compare": {"to": sandbox.server().name, "match": "*"}}[task]
        remedis(*words(play({task: {"csv": "keys.csv", **options}}, serial=1, hosts=[server.name, replica.name])))
        assert (tmp_path / "keys.csv").read_text().count("big:1") == 1


def test_an_id_is_not_killed_on_several_servers_in_batches(words, three_of_80):
    own_id = three_of_80[0].client_id()
    outcome = remedis(*words(play({"clients": {"id": own_id, "kill": True}}, serial=1)), "--yes")
    assert "an id is another connection on each server" in outcome.text
    assert three_of_80[0].client_id() == own_id
