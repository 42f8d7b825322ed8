import json

import jsonschema
import pytest
from ruamel.yaml import YAML

import remedis as library
from tests.playbook.conftest import HEAD, lengths, statuses
from tests.support.cli import ROOT, invoke, remedis
from tests.support.fleets import Fleet, Supervisor
from tests.support.servers import client, cluster_client

pytestmark = [pytest.mark.any_server]

SHIPPED = ROOT / "playbooks"


def test_a_loop_without_items_says_that_it_is_skipped(play):
    steps = "- {delete: {key: '{{ item }}'}, loop: [], register: gone}\n- {hosts: , when: 'gone.results == []'}"
    assert statuses(play(steps, "--yes")) == ["skipped", "ok"]


def test_a_loop_runs_the_items_that_its_condition_allows_and_converges(play, db):
    step = "- trim: {key: '{{ item }}', keep_first: '{{ keep }}'}\n  loop: [a, b, c]\n  when: [keep > 0, item != 'b']"
    assert statuses(play(step, "--check")) == ["changed", "skipped", "changed"]
    assert play(step).code == 2
    assert lengths(db) == [10, 10, 10]
    assert play(step, "--yes").code == 0
    assert lengths(db) == [2, 10, 2]
    assert statuses(play(step, "--yes")) == ["ok", "skipped", "ok"]


@pytest.mark.parametrize(("flags", "left"), [([], [7, 2, 3]), (["--var", "keep=5"], [7, 5, 5])])
def test_var_beats_the_step_which_beats_the_play_which_beats_the_inventory(
    sandbox, server, db, play, book, flags, left
):
    inventory = sandbox.inventory(cache=[server])
    inventory.write_text(inventory.read_text() + "keep=9\nown=7\n")
    steps = """
        - trim: {key: a, keep_first: "{{ own }}"}
        - trim: {key: b, keep_first: "{{ keep }}"}
        - trim: {key: c, keep_first: "{{ keep }}"}
          vars: {keep: 3}
    """
    assert remedis("play", book(steps), "-i", inventory, "--yes", *flags).code == 0
    assert lengths(db) == left


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ([], [0, 0, 10]),
        (["--tags", "rare"], [0, 10, 0]),
        (["--tags", "rare,daily"], [0, 0, 0]),
        (["--skip-tags", "daily"], [0, 10, 10]),
        (["--skip-tags", "all"], [0, 10, 10]),
    ],
)
def test_tags_choose_steps_as_in_ansible(play, db, flags, left):
    steps = """
        - {delete: {key: a}, tags: always}
        - {delete: {key: b}, tags: [daily]}
        - {delete: {key: c}, tags: [never, rare]}
    """
    assert play(steps, "--yes", *flags).code == 0
    assert lengths(db) == left


def test_an_ignored_failure_is_registered_and_the_play_goes_on(play, db):
    steps = """
        - {trim: {key: a, keep_highest: 1}, register: tried, ignore_errors: true}
        - {delete: {key: b}, when: tried is failed}
        - {delete: {key: c}, when: tried.changed}
    """
    outcome = play(steps, "--yes")
    assert outcome.code == 0
    assert statuses(outcome) == ["failed", "changed", "skipped"]
    assert lengths(db) == [10, 0, 10]


@pytest.mark.parametrize("condition", ["item == 'b'", "item is string and item < 'c'", "item in ['b']"])
def test_a_removal_that_waits_for_a_registered_result_still_needs_confirming(play, db, condition):
    steps = f"""
        - {{hosts: , loop: [b, c], register: seen}}
        - delete: {{key: "{{{{ item }}}}"}}
          loop: "{{{{ seen.results | map(attribute='item') | list }}}}"
          when: {condition}
    """
    assert play(steps).code == 2
    assert lengths(db) == [10, 10, 10]
    assert play(steps, "--yes").code == 0
    assert lengths(db) == [10, 0, 10]


def test_a_report_that_waits_for_a_registered_result_needs_no_confirming(play):
    outcome = play("- {hosts: , register: seen}\n- slowlog: {top: '{{ seen.findings | length + 1 }}'}")
    assert statuses(outcome) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("step", "line", "said"),
    [
        ("- trimm: {key: b}", 5, "Did you mean trim?"),
        ("- trim:\n    key: b\n    keep_frist: 1", 7, "Did you mean keep_first?"),
        ("- trim:\n    key: b\n    keep_first: '{{ kep }}'", 7, "Did you mean keep?"),
        ("- trim:\n    key: b\n    keep_first: many", 7, "keep_first"),
        ("- trim:\n    key: b\n  keep_first: 1", 7, "indent it further than trim"),
        ("- delete:\n    key: b\n    when: false", 7, "It belongs to the step"),
        ("- delete: {key: b}\n  wen: false", 6, "Did you mean when?"),
        ("- delete: {key: b}\n  when: keep", 6, "true or false"),
        ("- delete: {key: b}\n  when: first.changed and kep > 1", 6, "Did you mean keep?"),
        ("- delete: {key: '{{ frist.msg }}'}", 5, "Did you mean first?"),
        ("- delete: {key: b}\n  delegate_to: a", 6, "Ansible's delegate_to"),
        ("- delete: {key: b}\n  with_items: [1]", 6, "use loop"),
        ("- delete: {key: b}\n  loop: spring", 6, "takes a list"),
        ("- delete: {key: b, key: c}", 5, "already set"),
        ("- delete: {key: b, budget: 1ms}", 5, "Give --budget"),
        ("- delete: {match: '{{ p }}*'}\n  vars: {p: ''}", 5, "is a variable empty?"),
        ("- delete: {key: '{{ lost }}', match: 'b*'}\n  vars: {lost: []}", 5, "key is an empty list"),
        ("- restore: {archive: a.ndjson, key: '{{ lost }}'}\n  vars: {lost: []}", 5, "key is an empty list"),
        ("- restore: {archive: a.ndjson, rdb: '{{ dumps }}'}\n  vars: {dumps: []}", 5, "rdb is an empty list"),
        ("- delete: {key: b}\n  tags: Never", 6, "write the tag Never as never"),
        ("- delete: {key: b}\n  tags: '{{ when }}'", 6, "cannot be a template"),
        ("- delete:\n    match: \u201cb*\u201d", 6, "curly quotes"),
        ("- delete:\n    key: b\u00a0\n  name: x", 6, "no-break"),
        ("- {delete: {key: b}, harden: }", 5, "one task"),
    ],
)
def test_a_mistake_in_a_later_step_is_named_before_anything_changes(play, db, step, line, said):
    outcome = play("- {delete: {key: a}, register: first}\n" + step, "--yes")
    assert outcome.code == 2
    assert lengths(db) == [10, 10, 10]
    assert f"book.yml:{line}:" in outcome.text
    assert said in outcome.text


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--var", "kep=9"], "Did you mean keep?"),
        (["--var", "redis_port=1"], "only in the inventory"),
        (["--tags", "dayly"], "Did you mean daily?"),
        (["--only", "al"], "Did you mean all?"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(play, db, flags, said):
    outcome = play("- {trim: {key: a, keep_first: '{{ keep }}'}, tags: daily}", "--yes", *flags)
    assert outcome.code == 2
    assert lengths(db) == [10, 10, 10]
    assert said in outcome.text


def test_steps_that_the_time_cap_left_out_give_exit_4(play, db):
    outcome = play("- {hosts: , when: false}\n- delete: {key: a}", "--yes", "--max-runtime", "0.001ms")
    assert outcome.code == 4
    assert outcome.json["stopped"] == "max-runtime"
    assert lengths(db) == [10, 10, 10]


def test_a_failed_keyspace_takes_all_its_members_out_and_the_others_go_on(sandbox, cluster, server, db, book):
    cluster_client(cluster).rpush("rank", 1, 2)
    db.zadd("rank", {"x": 1, "y": 2})
    steps = "- trim: {key: rank, keep_highest: 1}\n- hosts:"
    outcome = remedis("play", book(steps), "-i", sandbox.inventory(c=cluster, s=[server]), "--yes", "--json")
    assert outcome.code == 1
    assert db.zcard("rank") == 1
    assert [result["host"] for result in outcome.json["results"] if result["task"] == "hosts"] == [server.name]


def test_serial_takes_a_batch_through_every_step_and_stops_at_a_failure(sandbox, book):
    servers = [sandbox.server(name=name) for name in "xyz"]
    client(servers[1]).set("rank", "not a zset")
    path = book("- trim: {key: rank, keep_highest: 1}\n- hosts:", HEAD.replace("vars: {keep: 2}", "serial: 1"))
    outcome = remedis("play", path, "-i", sandbox.inventory(s=servers), "--yes", "--json")
    assert [(r["host"], r["task"]) for r in outcome.json["results"]] == [("x", "trim"), ("x", "hosts"), ("y", "trim")]
    assert outcome.code == 1


@pytest.mark.parametrize(("start", "newline"), [("\ufeff", "\r\n"), ("---\n# é\n", "  \n\n")])
def test_a_playbook_is_read_as_editors_save_it(server, db, book, start, newline):
    db.mset({"007": 1, "7": 1, "café": 1})
    path = book("- delete:\n    key: [007, café]")
    path.write_bytes((start + path.read_text().replace("\n", newline)).encode())
    assert remedis("play", path, "--url", server.url, "--yes").code == 0
    assert db.keys() == [b"7"]


def test_python_runs_a_playbook_only_when_told_yes(server, db, book):
    db.rpush("a", *range(10))
    path = book("- trim: {key: a, keep_first: '{{ keep }}'}")
    with pytest.raises(library.UsageError, match="yes=True"):
        library.play(path, url=server.url)
    assert library.play(path, url=server.url, yes=True, var={"keep": 4}).exit_code == 0
    assert db.llen("a") == 4


def test_the_schema_takes_the_shipped_playbooks_and_no_misspelt_option():
    validator = jsonschema.Draft202012Validator(json.loads((SHIPPED / "schema.json").read_text()))
    valid = {path.stem for path in SHIPPED.glob("*.yml") if validator.is_valid(YAML(typ="safe").load(path))}
    assert valid == {path.stem for path in SHIPPED.glob("*.yml")} >= {"harden", "nightly-trim", "weekly-report"}
    assert not validator.is_valid([{"hosts": "all", "tasks": [{"trim": {"keep_frist": 1}}]}])


@pytest.fixture
def shipped(sandbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REMEDIS_NOTIFY", raising=False)

    def run(name, servers, *flags):
        inventory = sandbox.inventory(file_access=True, fleet=servers)
        outcome = remedis("play", SHIPPED / f"{name}.yml", "-i", inventory, "--yes", *flags)
        assert outcome.code in (0, 3), outcome.text  # 3: a busy machine can make a command slow

    return run


def test_the_harden_playbook_hardens_a_primary_and_its_replica(sandbox, server, shipped):
    pair = [server, sandbox.replica(server)]
    shipped("harden", pair)
    assert [client(each).config_get("slowlog-log-slower-than").popitem()[1] for each in pair] == ["5000"] * 2


def test_the_nightly_playbook_trims_and_archives(server, db, shipped, tmp_path):
    db.zadd("rank:daily:1", {str(n): n for n in range(50)})
    db.hset("promo:activity:spring:coupons", "code", "x")
    shipped("nightly-trim", [server], "--var", "keep=5", "--var", "finished_campaigns=[spring]")
    assert db.keys() == [b"rank:daily:1"]
    assert db.zcard("rank:daily:1") == 5
    assert "code" in (tmp_path / "coupons-spring.ndjson").read_text()


def test_the_weekly_playbook_writes_one_report_for_all_hosts(sandbox, shipped, tmp_path):
    servers = [sandbox.server(), sandbox.server()]
    for each in servers:
        client(each).set(f"blob:{each.name}", "x" * 2**21)
    shipped("weekly-report", servers)
    for report in ("bigkeys.csv", "bigkeys.html"):
        assert all(f"blob:{each.name}" in (tmp_path / report).read_text() for each in servers)


def test_the_split_playbook_goes_through_its_phases_by_tag(server, db, shipped):
    db.hset("user:profile:cache", mapping={n: json.dumps({"name": f"n{n}"}) for n in range(20)})
    shipped("split", [server])
    assert db.hget("user:profile:7", "name") == b"n7"
    assert db.dbsize() == 21
    shipped("split", [server], "--tags", "cutover", "--var", "quiet_for=100ms")
    shipped("split", [server], "--tags", "cleanup")
    assert db.dbsize() == 20


def test_the_rebalance_playbook_evens_out_a_cluster(cluster, shipped):
    keys = cluster_client(cluster)
    for key in [key for key in map(str, range(900)) if keys.keyslot(key) < 5000]:
        keys.set(key, 1)
    before = client(cluster[0]).dbsize()
    shipped("rebalance", cluster)
    sizes = [client(node).dbsize() for node in cluster]
    assert sum(sizes) == before
    assert max(sizes) < before * 0.4


def test_an_intersection_that_yaml_takes_for_an_anchor_does_not_widen_a_play(play, db):
    outcome = play("- delete: {key: a}", "--yes", head="- hosts:\n  - all\n  - &staging\n  tasks:\n")
    assert outcome.code == 2
    assert lengths(db) == [10, 10, 10]
    assert "quote a pattern that starts with &" in outcome.text


def test_a_backslash_escapes_in_a_condition_and_not_between_braces(play, db):
    step = r"""
        - delete:
            key: >-
              {{ 'xa' | regex_replace('x(\w)', '\1') }}
          when: keep is match('\\d')
    """
    assert play(step, "--yes").code == 0
    assert lengths(db) == [0, 10, 10]


def test_a_file_beside_the_playbook_wins_over_one_in_the_working_folder(play, db, tmp_path):
    (tmp_path / "README.md").write_text("b")
    outcome = play("""- delete: {key: "{{ lookup('file', 'README.md') }}"}""", "--yes")
    assert outcome.code == 0
    assert lengths(db) == [10, 0, 10]


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("-F json --list", 0, '"play"'),
        ("-eT 5 play --help", 0, "Run a playbook"),
        ("--help lint play book.yml --yes -- --check", 2, "would drop what comes after --"),
    ],
)
def test_invoke_s_own_flags_are_read_as_invoke_reads_them(line, code, said):
    outcome = invoke(*line.split())
    assert outcome.code == code
    assert said in outcome.text


def test_the_guarded_playbook_stops_at_its_bound(server, db, shipped):
    db.mset({f"tmp:{number}": 1 for number in range(20)})
    stopped = remedis("play", SHIPPED / "guarded-cleanup.yml", "--url", server.url, "--yes", "-e", "most=19")
    assert stopped.code == 1
    assert db.dbsize() == 20
    shipped("guarded-cleanup", [server])
    assert db.dbsize() == 0


def test_the_guarded_playbook_does_not_take_a_glob_for_a_list(server, db):
    db.mset({"a": 1, "ab": 1})
    outcome = remedis("play", SHIPPED / "guarded-cleanup.yml", "--url", server.url, "--yes", "-e", "pattern=[ab]")
    assert outcome.code == 1
    assert db.dbsize() == 2


def test_the_split_playbook_goes_through_a_rolling_deploy(server, db, shipped):
    db.hset("user:profile:cache", mapping={n: json.dumps({"name": f"n{n}"}) for n in range(20)})
    shipped("split", [server], "-e", "deploy=dual-write")
    for tag in ("verify", "cutover", "cleanup"):
        shipped("split", [server], "--tags", tag, "--var", "quiet_for=100ms")
    assert db.dbsize() == 20


def test_the_upgrade_playbook_restarts_each_server_and_checks_its_version(sandbox, shipped):
    fleet = Fleet(sandbox, "plain")
    with Supervisor(fleet.servers) as supervisor:
        shipped("rolling-upgrade", fleet.servers, "-e", f"version={fleet.servers[0].client.release.number}")
    assert supervisor.restarts == ["cache-2", "cache-1"]


def test_the_upgrade_playbook_restarts_nothing_if_a_replica_is_sick(sandbox):
    fleet = Fleet(sandbox, "plain", 2)
    with fleet.servers[2].config_file.open("a") as config:
        config.write("appendonly yes\n")  # it would come back empty
    with Supervisor(fleet.servers) as supervisor:
        outcome = fleet.run("play", SHIPPED / "rolling-upgrade.yml")
    assert "no later batch or play was started" in outcome.text
    assert supervisor.restarts == []


def test_the_playbook_that_replaces_a_machine(sandbox, shipped):
    fleet = Fleet(sandbox, "cluster", 0)
    fleet.servers[0].put_on_machine("old-box")
    (new := sandbox.cluster_node(name="new")).variables["redis_replica_of"] = "node-1"
    cluster_client(fleet.servers).set("b", 1)
    shipped("replace-machine", [*fleet.servers, new], "-e", "old=old-box")
    assert client(new).info("replication")["role"] == "master"
    assert client(new).get("b") == b"1"
    assert len(new.call("CLUSTER", "NODES").splitlines()) == 3


def test_the_upgrade_playbook_stops_if_doctor_cannot_look(server, tmp_path):
    inventory = tmp_path / "hosts"
    restart = "ansible_connection=local redis_restart_command=/bin/false"
    inventory.write_text(f"a redis_host=127.0.0.1 redis_port={server.port} redis_password=typo {restart}\n")
    outcome = remedis("play", SHIPPED / "rolling-upgrade.yml", "-i", inventory, "--check", "--json")
    assert [result["task"] for result in outcome.json["results"]] == ["doctor"]


def test_the_count_of_a_loop_is_that_of_all_its_items(play):
    steps = """
        - {delete: {key: "{{ item }}"}, loop: [a, b], check_mode: true, register: plan}
        - assert: {that: "plan.counts['keys'] == 2"}
    """
    assert play(steps, "--yes").code == 0


def test_under_serial_no_source_replaces_the_copy_of_another(sandbox, tmp_path):
    first, second, target = servers = [sandbox.server(name=name) for name in ("first", "second", "target")]
    for server in (first, second):
        server.call("SET", "k", server.name)
    (book := tmp_path / "book.yml").write_text(
        "- {hosts: old, serial: 1, tasks: [copy: {key: k, to: target, replace: true}, delete: {key: k}]}"
    )
    outcome = remedis("play", book, "-i", sandbox.inventory(old=[first, second], new=[target]), "--yes")
    assert "another source has this key too" in outcome.text
    assert {server.call("GET", "k") for server in servers} == {b"first", b"second", None}
