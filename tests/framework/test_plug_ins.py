"""The manual's plug-in, built and installed as a package, and the manual's tasks.py."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.cli import finish, start
from tests.test_docs import blocks

pytestmark = [pytest.mark.any_server]
PLUG_IN, CHECK, TASKS_PY = blocks("docs/plug-ins.md", "python")
MORE = """

from remedis import Expire


class Silent(KeepForever):
    def apply(self, work, context):
        pass


class Faulty(KeepForever):
    def plan_page(self, page, context):
        yield Tally(keys=context.keyspace.each(None, page.keys))


class Sessions(Expire):
    '''Give sessions an hour.'''

    ttl: float = 3600
"""
BUILD = """expire-sessions = "shop_tasks:Sessions"
silent = "shop_tasks:Silent"
faulty = "shop_tasks:Faulty"
broken = "shop_tasks:Missing"
trim = "shop_tasks:KeepForever"

[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[tool.hatch.build.targets.wheel]
include = ["shop_tasks.py"]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    package, site = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("site")
    (package / "shop_tasks.py").write_text(PLUG_IN + CHECK + MORE)
    tasks, checks = blocks("docs/plug-ins.md", "toml")
    (package / "pyproject.toml").write_text(f'{tasks}{BUILD}\n{checks}lost = "shop_tasks:MISSING"\n')
    install = ["install", "--no-build-isolation", "--no-deps", "--no-index", "--target", site, package]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    return site


@pytest.fixture
def remedis(site):
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    return lambda *words: finish(start(*words, env={**os.environ, "PYTHONPATH": path}))


@pytest.mark.slow
def test_it_has_help_completion_and_a_schema(remedis):
    overview = remedis("--help")
    assert "Take the TTL away from keys." in overview.out
    assert [line.split()[5] for line in overview.err.splitlines()] == ["broken", "trim"]
    assert "--min-ttl VALUE" in remedis("keep-forever", "--help").out
    assert "--min-ttl" in remedis("completion", "bash").out
    assert '"keep_forever"' in remedis("schema").out


@pytest.mark.slow
def test_it_plans_asks_and_acts(remedis, server, db):
    db.set("session:1", 1, ex=100)
    db.set("session:2", 1, ex=5000)
    words = ["keep-forever", "--url", server.url, "--match", "session:*", "--min-ttl", 1000]
    assert remedis(*words).code == 2
    assert remedis(*words, "--check").code == 0
    assert db.ttl("session:2") > 0
    assert remedis(*words, "--yes", "--json").result["message"] == "kept 1 keys"
    assert db.ttl("session:1") > 0
    assert db.ttl("session:2") == -1


def test_its_plan_claims_no_size(remedis, server, db):
    db.set("session:1", 1, ex=100)
    outcome = remedis("keep-forever", "--url", server.url, "--match", "session:*", "--check")
    assert "FAMILY" in outcome.out
    assert "0 B" not in outcome.out


@pytest.mark.parametrize(("task", "said"), [("silent", "the task's apply must yield"), ("faulty", "/shop_tasks.py:")])
def test_its_authors_mistake_is_named(remedis, server, db, task, said):
    db.set("session:1", 1, ex=100)
    outcome = remedis(task, "--url", server.url, "--key", "session:1", "--yes", "--json")
    assert outcome.code == 1
    assert said in outcome.result["message"]


def test_it_takes_the_lock(remedis, server, db):
    with db.pubsub() as rival:
        rival.subscribe("remedis:lock:keep-forever")
        rival.get_message(timeout=10)
        assert "another remedis run" in remedis("keep-forever", "--url", server.url, "--key", "a", "--yes").out


def test_it_is_a_step_and_may_extend_a_built_in_task(remedis, server, db, tmp_path):
    db.set("session:1", 1)
    steps = [{"expire_sessions": {"match": "session:*"}}]
    (tmp_path / "book.yml").write_text(json.dumps([{"hosts": "all", "tasks": steps}]))
    outcome = remedis("play", tmp_path / "book.yml", "--url", server.url, "--yes", "--json")
    assert outcome.result["task"] == "expire-sessions"
    assert 3500 < db.ttl("session:1") <= 3600


def test_a_check_joins_doctor_and_a_broken_one_does_not_pass(remedis, server, db, tmp_path):
    db.rpush("outbox", *[b"x" * 5000] * 1100)
    outcome = remedis("doctor", "--url", server.url, "--sample-for", "10ms", "--prometheus", tmp_path / "out.prom")
    assert outcome.code == 3
    assert "Do first: mail-stuck" in outcome.out
    assert "This explains: big-key" in outcome.out
    assert "the plug-in shop_tasks:MISSING cannot be loaded" in outcome.out
    assert "remedis_outbox_mails" in (tmp_path / "out.prom").read_text()


@pytest.fixture
def invoke(server, db, tmp_path):
    db.mset({"a": 1, "b": 2})
    own = "@task\ndef trim(context, name, loud=False):\n    print('own trim', name, context.remainder)\n"
    (tmp_path / "tasks.py").write_text(f"{TASKS_PY}\n{own}\nnamespace.add_task(trim)\n")

    def invoke(line):
        return finish(start(*line.replace("URL", server.url).split(), program=("-m", "invoke"), cwd=tmp_path))

    return invoke


@pytest.mark.parametrize(
    ("line", "said", "left"),
    [
        ("deploy --target redis.delete", "deploying redis.delete", 2),
        ("trim redis.harden --loud -- more", "own trim redis.harden more", 2),
        ("redis.delete --url URL --key a --yes deploy", "deploying web", 1),
        ("deploy redis.delete --url URL --key a --yes redis.delete --url URL --key b --yes", "deleted 1 key", 0),
        ("--dry redis.delete --url URL --key a --yes", "would delete", 2),
        ("redis.delete --url URL --key a --yes --help", "example:", 2),
        ("--list", "redis.harden", 2),
        ("--complete -- invoke redis.trim --keep-h", "--keep-highest", 2),
    ],
)
def test_a_teams_own_tasks_work_beside_ours(invoke, db, line, said, left):
    outcome = invoke(line)
    assert outcome.code == 0, outcome.text
    assert said in outcome.out, outcome.text
    assert db.dbsize() == left, outcome.text


@pytest.mark.parametrize("mistake", ["-- --check", "--limit --dry", "--chek", "--key", "--db 1 --db 2"])
def test_a_mistake_in_a_chain_stops_it_before_its_first_task(invoke, db, mistake):
    outcome = invoke(f"deploy redis.delete --url URL --key a --yes {mistake}")
    assert outcome.code == 2
    assert outcome.out == ""
    assert db.dbsize() == 2
