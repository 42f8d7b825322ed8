"""Generated playbooks, run by remedis and by ansible-core: the same messages in the same order, and the same recap."""

import json
import random
import re

import pytest

from tests.support.ansible import ansible
from tests.support.cli import remedis

CONDITIONS = [
    "n == 1",
    "n != 2",
    "total | default(0) | int > 1",
    "last is defined and last is failed",
    "last is defined and last is skipped",
    "false",
]


class Generator:
    def __init__(self, seed, folder):
        self.random, self.folder, self.count = random.Random(seed), folder, 0

    def steps(self, depth, most=4):
        return [self.step(depth) for _ in range(self.random.randint(1, most))]

    def step(self, depth):
        self.count += 1
        kinds = (
            ["debug"] * 4
            + ["fail", "assert", "set_fact", "judged"]
            + ["block", "block", "include", "import"] * (depth < 2)
        )
        step = getattr(self, "_" + self.random.choice(kinds))(f"s{self.count}", depth)
        if self.chance(0.25):
            step.setdefault("when", self.random.choice(CONDITIONS))
        if self.chance(0.15):
            step["tags"] = [self.random.choice(["slow", "never", "always"])]
        return step

    def chance(self, share):
        return self.random.random() < share

    def _debug(self, name, depth):
        step = {"debug": {"msg": f"<{name} {{{{ total | default(0) }}}} {{{{ passed_on | default('') }}}}>"}}
        if self.chance(0.2):
            return {"debug": {"msg": f"<{name} {{{{ item }}}}>"}, "loop": [1, 2], "when": "item != n"}
        return step | ({"run_once": True} if not depth and self.chance(0.2) else {"register": "last"})

    def _fail(self, name, depth):
        return {
            "fail": {"msg": name},
            "when": f"n == {self.random.randint(1, 3)}",
            "register": "last",
            "ignore_errors": self.chance(0.5),
        }

    def _assert(self, name, depth):
        return {"assert": {"that": ["n > 0", f"n != {self.random.randint(1, 5)}"], "quiet": True}}

    def _set_fact(self, name, depth):
        return {"set_fact": {"total": "{{ total | default(0) | int + item }}"}, "loop": [1, "{{ n }}"]}

    def _judged(self, name, depth):
        keyword = self.random.choice([{"failed_when": "n == 3"}, {"until": "n != 3", "retries": 1, "delay": 0}])
        return {"debug": {"msg": name}, "register": "last", "ignore_errors": self.chance(0.6), **keyword}

    def _block(self, name, depth):
        return {
            part: self.steps(depth + 1, 3)
            for part in ("block", "rescue", "always")
            if part == "block" or self.chance(0.6)
        }

    def _include(self, name, depth, keyword="include_tasks"):
        (self.folder / f"{name}.yml").write_text(json.dumps(self.steps(depth + 1, 3)))
        return {keyword: f"{name}.yml", "vars": {"passed_on": name}}

    def _import(self, name, depth):
        return self._include(name, depth, "import_tasks")


def playbook(seed, folder):
    """A rescue at the end of each play keeps hosts in, so that one run of Ansible covers many cases."""
    generator = Generator(seed, folder)
    rescue = [{"debug": {"msg": "<rescued>"}, "tags": ["always", "slow"]}]
    plays = [
        {"hosts": "all", "gather_facts": False, "tasks": [{"block": generator.steps(0), "rescue": rescue[:]}]}
        for _ in range(5)
    ]
    return [*plays, {"hosts": "all", "gather_facts": False, "tasks": generator.steps(0)}]


def gate(hosts, failing):
    return {"hosts": hosts, "gather_facts": False, "tasks": [{"fail": {"msg": "gate"}, "when": f"n in {failing}"}]}


@pytest.mark.parametrize(
    "gates", [[gate("a", [1])], [gate("a:b", [1])], [gate("a:b", [1]), gate("a:b", [2])]], ids=["all", "one", "in turn"]
)
def test_a_playbook_ends_where_ansible_ends_it(gates, tmp_path):
    (tmp_path / "hosts").write_text("a n=1\nb n=2\nc n=3\n[all:vars]\nansible_connection=local\n")
    last = {"hosts": "c", "gather_facts": False, "tasks": [{"debug": {"msg": "<reached>"}}]}
    (tmp_path / "site.yml").write_text(json.dumps([*gates, last]))
    theirs = ansible("playbook", "-i", "hosts", "site.yml", cwd=tmp_path).stdout
    ours = remedis("play", tmp_path / "site.yml", "-i", tmp_path / "hosts").out
    assert "gate" in theirs
    assert ("<reached>" in ours) == ("<reached>" in theirs)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_order_conditions_and_recap_are_those_of_ansible(seed, tmp_path):
    (tmp_path / "hosts").write_text("a n=1\nb n=2\nc n=3\n[all:vars]\nansible_connection=local\n")
    (tmp_path / "site.yml").write_text(json.dumps(playbook(seed, tmp_path)))
    theirs = ansible("playbook", "-i", "hosts", "site.yml", "--forks=1", cwd=tmp_path).stdout
    ours = remedis("play", tmp_path / "site.yml", "-i", tmp_path / "hosts", "--json")
    assert ours.code in (0, 1), ours.text
    said = re.findall(r'^ok: \[(\w)\].*\n\s+"msg": "(<.*>)"', theirs, re.MULTILINE)
    assert said
    for host in "abc":
        messages = [r["message"] for r in ours.json["results"] if r["host"] == host and r["message"].startswith("<")]
        assert messages == [message for name, message in said if name == host]
    recap = {
        host: {name: int(number) for name, number in re.findall(r"(\w+)=(\d+)", numbers)}
        for host, numbers in re.findall(r"^(\w) +: (ok=.*)$", theirs, re.MULTILINE)
    }
    assert ours.json["recap"] == recap
