"""Input that would choose more than the operator means."""

import pytest

from tests.support.cleanup import left
from tests.support.cli import remedis

pytestmark = [pytest.mark.any_server]

KEYS = ["u:-x", "u:7", "u:abc"]
BOOK = """
- hosts: all
  vars: {keep: nothing, also: nothing}
  tasks:
    - delete: {match: "u:*", exclude: ["{{ keep }}", "{{ also }}"]}
"""


@pytest.fixture
def run(server, db, tmp_path, monkeypatch):
    """Run remedis with --yes on the host `a`, which has KEYS and these variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REDISCLI_AUTH", server.password)
    db.mset(dict.fromkeys(KEYS, 1))

    def run(*words, variables=""):
        (tmp_path / "hosts").write_text(f"a redis_host=127.0.0.1 redis_port={server.port} {variables}\n[empty]\n")
        return remedis(*words, "-i", "hosts", "--yes")

    return run


@pytest.mark.parametrize("flags", [("--match", "u:[a-é]*"), ("--match", "u:*", "--exclude", "u:[a-z_-]*")])
def test_a_range_that_a_server_misreads_is_refused(run, db, flags):
    assert run("delete", *flags).code == 2
    assert left(db) == KEYS


def test_such_a_range_is_refused_in_redis_protect(run, db):
    assert run("delete", "--match", "u:*", variables="redis_protect=u:[a-z_-]*").code == 2
    assert left(db) == KEYS


@pytest.mark.parametrize("pattern", ["u:[-a-z_]*", r"u:[a-z_\-]*", "u:[_a-z-]*"])
def test_a_hyphen_that_ends_no_range_is_a_member(run, db, pattern):
    assert run("delete", "--match", "u:*", "--exclude", pattern).code == 0
    assert left(db) == ["u:-x", "u:abc"]


def test_a_limit_that_has_lost_its_first_term_is_refused(run, db):
    assert run("delete", "--match", "u:*", "--limit", ":!empty").code == 2
    assert left(db) == KEYS


@pytest.mark.parametrize(("number", "warns"), [(3, True), (0, False)])
def test_a_database_in_the_inventory_gets_a_warning(run, number, warns):
    outcome = run("delete", "--match", "u:*", "--check", "--json", variables=f"redis_db={number}")
    assert any("does not read redis_db" in warning for warning in outcome.json["warnings"]) == warns


@pytest.mark.parametrize(
    "flags",
    [
        ("-e", "keep='u:a*' also=u:7"),
        ("-e", 'keep="u:a*" also="u:7"'),
        ("-e", "keep='u:a*'", "-e", r'also="u:\x37"'),
        ("-e", "keep=first", "-e", "@vars.yml", "-e", "keep=u:a* also=u:7"),
    ],
)
def test_extra_variables_are_read_as_in_ansible(run, db, tmp_path, flags):
    (tmp_path / "book.yml").write_text(BOOK)
    (tmp_path / "vars.yml").write_text("keep: second\n")
    assert run("play", "book.yml", *flags).code == 0
    assert left(db) == ["u:7", "u:abc"]


@pytest.mark.parametrize("listed", ["u:a*,u:7*", "u:a* u:7*", "u:a*, u:7*", "*:abc,*:7", "u:a*;u:7*"])
def test_several_exclusions_in_one_value_are_refused(run, db, listed):
    assert "give each on its own" in run("delete", "--match", "u:*", "--exclude", listed).text
    assert left(db) == KEYS


def test_redis_protect_in_a_file_of_variables_is_refused(run, db, tmp_path):
    (tmp_path / "book.yml").write_text(BOOK)
    (tmp_path / "vars.yml").write_text('redis_protect: ["u:*"]')
    assert "only in the inventory" in run("play", "book.yml", "-e", "@vars.yml").text
    assert left(db) == KEYS


@pytest.mark.parametrize("pattern", ["* foo *", "*, Inc*", "a*[,]b*"])
def test_one_exclusion_may_have_a_comma_or_a_space(run, pattern):
    assert run("delete", "--match", "u:*", "--exclude", pattern).code == 0


@pytest.mark.parametrize("listed", ["u:a*,u:7*", "u:a*;u:7*"])
def test_several_protected_patterns_in_one_value_are_refused(sandbox, server, db, listed):
    db.set("u:7", 1)
    server.variables["redis_protect"] = listed
    outcome = remedis("delete", "-i", sandbox.inventory(x=[server]), "--match", "u:*", "--yes")
    assert "write a list" in outcome.text
    assert db.exists("u:7")
