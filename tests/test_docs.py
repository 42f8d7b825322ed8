"""The manual is true: its commands run, its links lead somewhere, and its generated pages are current."""

import json
import re
import shlex

import pytest

from remedis.cli import catalog
from remedis.cli.reference import reference
from remedis.playbook.schema import playbook_schema
from remedis.sandbox.practice import start_practice_fleet
from tests.support.cli import ROOT, finish, remedis, start
from tests.support.servers import client

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(page, starts=("remedis ",)):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines if line.startswith(starts)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def hurried(words):
    """Return a runbook's command with a test's quick values in the place of production's."""
    if "--quiet-for" in words:
        value = words.index("--quiet-for") + 1
        return [*words[:value], "1s", *words[value + 1 :]]
    if "follow" in words:
        return [*words, "--max-runtime", "2s"]
    return words


@pytest.fixture
def practice(sandbox, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REMEDIS_INVENTORY", str(start_practice_fleet(sandbox, scale=0.012)))
    return sandbox.servers[0]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/runbook-big-keys.md", "docs/runbook-hot-node.md", "docs/split.md"])
def test_the_commands_of_a_runbook_run(page, practice):
    assert len(commands(page)) > 4
    for words in commands(page, ("remedis ", "redis-cli -p PORT ")):
        if words[0] == "-p":
            practice.call(*words[2:])
            continue
        words = [word.replace("redis://localhost:6379", practice.url) for word in hurried(words)]
        outcome = remedis(*words, *["--yes"] * catalog.load(words[0]).on_fleet)
        assert outcome.code in ((0, 3) if words[0] in ("doctor", "bigkeys", "slowlog") else (0,)), (words, outcome.text)
        assert "verify" not in words or "handed over: the reads may move" in outcome.out


def test_the_python_example_runs(practice):
    exec(blocks("docs/scripting.md", "python")[0], {})
    assert client(practice).zcard("rank:daily:20200908") == 10_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_flags_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for task, *flags in commands(page):
        assert isinstance(catalog.load(task).parse(flags), dict)


def test_generated_pages_are_current():
    assert (ROOT / "docs/tasks.md").read_text() == reference(), "run ./run docs"
    assert json.loads((ROOT / "playbooks/schema.json").read_text()) == playbook_schema(), "run ./run docs"


@pytest.mark.slow
@pytest.mark.needs_server
@pytest.mark.any_server
def test_the_demo_replays_and_cures_both_incidents():
    outcome = finish(start("demo", "--scale", 0.05), timeout=400)
    assert outcome.code == 0, outcome.text
    assert "The leaderboard has 10,000 members left" in outcome.out
    assert "user 7 is called Ann" in outcome.out
    assert "SMEMBERS on followers:* from feed-builder" in outcome.out
    assert re.search(r"TTL walletMember\d+ is -1.*TTL walletMember\d+ is now \d+.*moved", outcome.out, re.DOTALL)
