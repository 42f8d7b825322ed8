"""The steps and keywords with which a playbook guards itself, on real servers."""

import re
import threading
from datetime import UTC, datetime

import pytest

from remedis.sandbox.incidents import fill
from tests.playbook.conftest import lengths, statuses
from tests.support.cli import Dialogue, remedis
from tests.support.proxy import Proxy
from tests.support.servers import cluster_client

GUARDED = """
    - {delete: {match: "[ab]"}, check_mode: true, register: plan}
    - assert: {that: "plan.counts['keys'] <= keep", fail_msg: "{{ plan.msg }}"}
    - delete: {match: "[ab]", archive: "{{ playbook_dir }}/{{ now(true, '%Y-%m-%d') }}.ndjson"}
"""


def test_plan_assert_a_bound_and_act(play, db, tmp_path):
    assert play(GUARDED, "--yes", "-e", "keep=1").code == 1
    assert lengths(db) == [10, 10, 10]
    assert play(GUARDED, "--yes").code == 0
    assert lengths(db) == [0, 0, 10]
    assert (tmp_path / f"{datetime.now(UTC):%Y-%m-%d}.ndjson").exists()


def test_a_name_made_from_the_time_is_the_one_that_was_approved(book, server, db, tmp_path):
    db.set("a", 1)
    path = book("""- delete: {key: a, archive: "{{ playbook_dir }}/{{ now(fmt='%H%M%S%f') }}.ndjson"}""")
    assert Dialogue("play", path, "--url", server.url).answer("y").code == 0
    assert db.dbsize() == 0


def test_check_mode_false_writes_nothing_in_a_check(play, db):
    outcome = play("- {delete: {key: a}, check_mode: false}", "-C")
    assert outcome.code == 0
    assert lengths(db) == [10, 10, 10]
    assert len(outcome.json["warnings"]) == 1


def test_a_removal_behind_a_fact_that_is_not_known_yet_needs_confirming(play, db):
    steps = """
        - {redis: {command: [LLEN, a]}, register: length}
        - {set_fact: {short: true}, when: length.reply < 5}
        - {delete: {key: a}, when: short is not defined}
    """
    assert play(steps).code == 2
    assert lengths(db) == [10, 10, 10]
    assert play(steps, "--yes").code == 0
    assert lengths(db) == [0, 10, 10]


def test_until_waits_for_a_server(play, db):
    (timer := threading.Timer(0.3, db.delete, ["a"])).start()
    outcome = play("- {redis: {command: [EXISTS, a]}, register: r, until: r.reply == 0, retries: 200, delay: 0.05}")
    timer.join()
    assert outcome.code == 0
    assert statuses(outcome) == ["ok"]
    assert outcome.result["reply"] == 0


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"one.yml": "- hosts:\n- delet: {key: b}"}, "one.yml:2: there is no task or keyword delet"),
        ({"one.yml": "- delete: {key: '{{ kep }}'}"}, "one.yml:1: 'kep' is undefined"),
        ({"one.yml": "- import_tasks: two.yml", "two.yml": "- include_tasks: one.yml"}, "two.yml:1: the files include"),
        ({}, "book.yml:5: there is no file"),
    ],
)
@pytest.mark.parametrize("name", ["one.yml", "'{{ \"one\" }}.yml'"])
def test_an_included_file_is_checked_before_the_first_step(play, db, tmp_path, files, said, name):
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    outcome = play(f"- delete: {{key: a}}\n- include_tasks: {name}", "--yes")
    assert outcome.code == 2
    assert lengths(db) == [10, 10, 10]
    assert said in outcome.text


def test_files_as_windows_saves_them_and_a_plan_that_covers_them(server, db, tmp_path):
    db.mset({"café": 1, "b": 1})
    files = {
        "site.yml": "- ansible.builtin.import_playbook: plays/clean.yml",
        "plays/clean.yml": "- hosts: all\n  vars_files: [names.yml]\n  tasks:\n"
        "    - include_tasks: drop.yml\n      loop: '{{ names }}'",
        "plays/vars/names.yml": "---\nnames: [café]",
        "plays/drop.yml": "- debug: msg='dropping {{ item }}'\n\n- delete: {key: '{{ item }}'}",
    }
    (tmp_path / "plays/vars").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert (
        "dropping café"
        in remedis("play", tmp_path / "site.yml", "--url", server.url, "--save-plan", tmp_path / "p").out
    )
    (tmp_path / "plays/drop.yml").write_text("- delete: {key: b}")
    assert remedis("apply", tmp_path / "p", "--url", server.url, "--yes").code == 2
    (tmp_path / "plays/drop.yml").write_text(files["plays/drop.yml"])
    assert remedis("apply", tmp_path / "p", "--url", server.url, "--yes").code == 0
    assert db.keys() == [b"b"]


def test_a_write_needs_confirming_and_does_not_run_in_a_check(play, db):
    step = "- {redis: {command: [GET, n]}}\n- {redis: {command: [INCR, n]}}"
    assert play(step).code == 2
    assert statuses(play(step, "-C")) == ["ok", "changed"]
    assert db.get("n") is None
    assert [result["reply"] for result in play(step, "--yes").json["results"]] == [None, 1]


def test_a_write_whose_reply_is_lost_is_not_sent_again(book, server, db):
    with Proxy(server) as proxy:
        proxy.cut_after("INCR", at=(3,))  # the first two are questions about it
        outcome = remedis("play", book("- redis: {command: [INCR, n]}"), "--url", proxy.url, "--yes")
    assert outcome.code == 1
    assert db.get("n") == b"1"
    assert "not sent again" in outcome.out


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ("[keys, '*']", 2, "bigkeys"),
        ("[HSCAN, count, 0, COUNT, 5000000]", 2, "bigkeys"),
        ("[FLUSHALL]", 2, "ASYNC"),
        ("[HGETALL, big]", 1, "split"),
        ("[DEL, a, big]", 1, "Use delete"),
        ("[SET, big, 1]", 1, "Use delete"),
        ("[EXPIRE, big, 0]", 1, "Use delete"),
        ("[HGET, big, 7]", 0, "HGET big: 7"),
        ("[LRANGE, a, 0, -1]", 0, "LRANGE a: "),
    ],
)
def test_redis_refuses_what_would_stall(play, server, db, command, code, said):
    fill(server, ("HSET", "big"), 20_000, lambda number: (number, number))
    outcome = play(f"- redis: {{command: {command}}}", "--yes")
    assert outcome.code == code
    assert said in outcome.text
    assert db.dbsize() == 4
    assert db.hlen("big") == 20_000


def test_a_write_goes_once_to_the_primary_of_its_key_and_spares_protected_keys(sandbox, cluster, book):
    inventory = sandbox.inventory(wallet=cluster)
    inventory.write_text(inventory.read_text() + "redis_protect=b\n")
    steps = "- {redis: {command: [INCR, '{{ item }}']}, loop: [a, b, c]}\n- redis: {command: DBSIZE}"
    outcome = remedis("play", book(steps), "-i", inventory, "--yes", "--json")
    assert [cluster_client(cluster).get(key) for key in "abc"] == [b"1", None, b"1"]
    assert [result["reply"] for result in outcome.json["results"][-3:]] == [0, 1, 1]


def test_a_command_that_names_two_keys_to_store_in_is_refused(play, db):
    db.geoadd("places", [1, 1, "here"])
    outcome = play("- redis: {command: [GEORADIUS, places, 1, 1, 5, km, STORE, near, STORE, far]}", "--yes")
    assert "two STORE options" in outcome.text
    assert not db.exists("far")


def test_a_loop_keeps_its_connections(play, db):
    db.mset({f"k{number}": 1 for number in range(300)})
    before = db.info("stats")["total_connections_received"]
    outcome = play("- {delete: {key: 'k{{ item }}'}, loop: '{{ range(300) | list }}'}", "--yes")
    assert outcome.code == 0
    assert db.dbsize() == 3
    assert db.info("stats")["total_connections_received"] - before < 60
    assert list(outcome.json["recap"].values()) == [
        {"ok": 1, "changed": 1, "unreachable": 0, "failed": 0, "skipped": 0, "rescued": 0, "ignored": 0}
    ]


@pytest.mark.parametrize(
    "steps",
    [
        "- {block: [{hosts: }], rescue: [{debug: }]}\n- {delete: {key: a}, when: ansible_failed_task is not defined}",
        "- {redis: {command: [PING]}, register: r}\n- {delete: {key: a}, when: r is mapping}",
    ],
)
def test_no_condition_lets_a_removal_run_unconfirmed(play, db, steps):
    assert play(steps).code in (1, 2)
    assert lengths(db) == [10, 10, 10]


def test_a_password_in_a_loop_is_not_shown(book, server):
    step = "- {hosts: , loop: [{password: hunter22}, '{{ db_password }}'], vars: {db_password: swordfish}}"
    assert not re.search("hunter22|swordfish", remedis("play", book(step), "--url", server.url).text)


def test_debug_shows_a_hosts_variables_and_no_error_shows_its_password(sandbox, server, book):
    steps = """
        - debug: {var: "hostvars[inventory_hostname]"}
        - redis: {command: [ACL, SETUSER, bob, "{{ redis_password }}"]}
    """
    outcome = remedis("play", book(steps), "-i", sandbox.inventory(cache=[server]), "--yes")
    assert outcome.code == 1
    assert f'"redis_port": {server.port}' in outcome.out
    assert server.password not in outcome.text


@pytest.mark.parametrize("step", ["{var: accounts}", "{msg: '{{ accounts.app.passwords[0] }}'}"])
def test_debug_hides_a_list_of_passwords(server, tmp_path, step):
    (path := tmp_path / "users.yml").write_text(
        f"- hosts: all\n  vars: {{accounts: {{app: {{passwords: [Tr0ub4dor-3]}}}}}}\n  tasks: [{{debug: {step}}}]"
    )
    outcome = remedis("play", path, "--url", server.url)
    assert outcome.code == 0
    assert "Tr0ub4dor-3" not in outcome.text


@pytest.mark.parametrize(
    ("step", "heading"),
    [
        ("debug: {}, loop: []", "Keep 2 of ..."),
        ("debug: {}, loop: [{key: a}], when: false", "Keep 2 of a"),
        ("debug: {}, when: false", "Keep 2 of ..."),
        ("include_tasks: more.yml, loop: [{key: a}]", "Keep 2 of ..."),
    ],
)
def test_a_heading_shows_what_is_known_of_its_name(server, book, tmp_path, step, heading):
    (tmp_path / "more.yml").write_text("[]")
    outcome = remedis(
        "play", book(f"- {{name: 'Keep {{{{ keep }}}} of {{{{ item.key }}}}', {step}}}"), "--url", server.url
    )
    assert f"TASK [{heading}]" in outcome.out


def test_a_failure_that_failed_when_clears_is_still_named(play):
    outcome = play("- {redis: {command: GET a}, failed_when: false}")
    assert outcome.code == 0
    assert outcome.result["message"].startswith("failed, but failed_when is false: ")
