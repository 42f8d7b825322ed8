"""Old code, new code, passes and kills in a seeded order, against a model of who owns each target."""

import random

import pytest

from remedis.sandbox.servers import wait_until
from tests.faults.victim import Victim
from tests.support.cli import remedis

FIELDS = [f"{user}:{name}" for user in range(4) for name in "ab"]


class Machine:
    def __init__(self, server, db, state_dir, layout, seed):
        self.db, self.layout, self.chance = db, layout, random.Random(seed)
        self.words = ["split", "--url", server.url, "--state-dir", state_dir, "--json", "--key", "source"]
        self.words += ["--into", "u:*", "--layout", layout]
        self.source = {}
        self.theirs = {}  # what new code has written, which must stay whatever happens
        self.kills = self.clock = 0
        db.hset("source", "anchor:a", '{"v":"0"}')

    def old_code_writes(self, field):
        self.source[field] = f"old {self.clock}"
        self.db.hset("source", field, self.encoded(self.source[field]))

    def old_code_deletes(self, field):
        self.source.pop(field, None)
        self.db.hdel("source", field)

    def new_code_writes(self, field):
        if self.target(field) is None or len(self.theirs) >= 3:
            return
        self.theirs[field] = f"new {self.clock}"
        key, inner = self.place(field)
        self.db.hset(key, inner, self.theirs[field]) if inner else self.db.set(key, self.theirs[field])

    def a_pass_is_killed(self, _):
        victim = Victim(self.words, {self.chance.randrange(4)})
        if victim.halts():
            if self.chance.random() < 0.7:
                victim.send()
            victim.kill()
            self.kills += 1
        victim.outcome()
        wait_until(lambda: len(self.db.client_list()) == 2, "the server has run all that it was sent")

    def a_pass_runs(self, _):
        outcome = remedis(*self.words)
        assert outcome.code == 0, outcome.text
        wanted = self.source | self.theirs
        assert {field: self.target(field) for field in FIELDS} == {field: wanted.get(field) for field in FIELDS}
        disputed = {finding["subject"] for finding in outcome.result["findings"]}
        assert disputed <= {self.place(field)[0] for field in self.theirs}

    def step(self):
        self.clock += 1
        rules = [
            self.old_code_writes,
            self.old_code_deletes,
            self.new_code_writes,
            self.a_pass_is_killed,
            self.a_pass_runs,
        ]
        self.chance.choices(rules, [8, 3, 1, 4, 2])[0](self.chance.choice(FIELDS))
        assert {field: self.target(field) for field in self.theirs} == self.theirs

    def encoded(self, value):
        return f'{{"v":"{value}"}}' if self.layout == "json" else value

    def place(self, field):
        if self.layout == "prefix":
            return f"u:{field[0]}", field[2]
        return f"u:{field}", "v" if self.layout == "json" else None

    def target(self, field):
        key, inner = self.place(field)
        value = self.db.hget(key, inner) if inner else self.db.get(key)
        return value and value.decode()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", ["json", "string", "prefix"])
@pytest.mark.any_server
def test_no_order_of_writes_passes_and_kills_leaves_a_wrong_target(server, db, state_dir, layout, seed):
    machine = Machine(server, db, state_dir, layout, seed)
    for _ in range(150):
        machine.step()
    machine.a_pass_runs(None)
    assert machine.kills > 5
    assert machine.theirs
