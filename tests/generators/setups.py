"""Set-ups: a change of roles on some topology, versions and settings, over a link that is cut or late at any request.

It must be refused with nothing changed, or done with no write lost and a primary that serves. A case is the group
with its task, then its quirks, and then perhaps a fault.
"""

import os
import random
import re
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest import mock

from remedis.core.errors import Failure
from remedis.sandbox.servers import Sandbox
from tests.faults.victim import Victim
from tests.generators.networks import Loopback, Namespaces, settle_in
from tests.generators.setup_application import Application
from tests.generators.setup_group import Group, until

# Each release, and the newer ones that can follow it.
RELEASES = {
    "redis-6.2": ["redis-7.0", "redis-7.4", "valkey-9.1"],
    "redis-7.0": ["redis-7.4", "redis-8.8", "valkey-9.1"],
    "redis-7.4": ["redis-8.8"],
    "redis-8.8": ["redis-8.8"],
    "valkey-9.1": ["valkey-9.1"],
}
# No set-up with only these may be refused.
ORDINARY = (
    *("password", "acl file", "tls", "two ports", "host names", "chain", "priorities", "aof", "snapshots"),
    *("port-forwards", "small backlog", "sync from disk", "lru cache", "upgrade"),
)
ODD = (
    *("writable replicas", "min-replicas", "config renamed", "no stale data", "never promoted", "unannounced replica"),
    *("small replica", "newer replica", "primary lacks its login", "user in memory", "aof off live"),
    *("aof in the file only", "killed at restart", "tilt"),
)
CHANGES_SOMETHING = (
    rb"(?i)\n(FAILOVER|REPLICAOF|SLAVEOF|PAUSE|UNPAUSE|SET|REWRITE|MEET|FORGET|REPLICATE|RESET|KILL|BGSAVE|SETSLOT"
    rb"|MONITOR|REMOVE)\r"
)
_SERVES_WITHIN = 45  # seconds; Sentinel needs its down-after time, and more, to mend what a killed run has left


def generate(seed):
    chance = random.Random(f"setups {seed}")
    (kind,) = chance.choices(["plain", "sentinel", "cluster"], [5, 3, 2])
    tasks = {"failover": 5, "restart": 4, "add-node": 1, "remove-node": int(kind == "cluster")}
    (task,) = chance.choices(list(tasks), tasks.values())
    release = chance.choice(list(RELEASES))
    replicas = 1 if kind == "cluster" else chance.choice([1, 2, 2])
    if (kind, task) == ("plain", "restart") and chance.random() < 0.2:
        replicas = 0
    setup = {
        "kind": kind,
        "task": task,
        "release": release,
        "newer": chance.choice(RELEASES[release]),
        "replicas": replicas,
    }
    case = [setup, *(quirk for quirk in ORDINARY if chance.random() < 0.25)]
    case += chance.sample(ODD, chance.choice([0, 0, 1, 1, 2]))
    if chance.random() < 0.65:
        how = chance.choice(["cut", "lost reply", "kill", "dark", "dark", "all dark", "dark and kill"])
        at_a_change = chance.random() < 0.7
        request = int((6 if at_a_change else 300) * chance.random() ** 2)
        case.append((how, "change" if at_a_change else "request", request, chance.choice([1, 5, 12])))
    return case


class Bench(ExitStack):
    """Runs cases, each on a new group."""

    fixed_items = 1

    def __init__(self, *, namespaces=False):
        super().__init__()
        self.counts = Counter()
        self._network = Namespaces if namespaces else Loopback

    def check(self, case):
        setup, *items = case
        quirks = [item for item in items if isinstance(item, str)]
        fault = next((item for item in items if not isinstance(item, str)), None)
        if not setup["replicas"]:
            quirks = [quirk for quirk in quirks if quirk != "min-replicas"]
        with ExitStack() as resources:
            sandbox = resources.enter_context(Sandbox())
            (sandbox.folder / ".ssh").mkdir()
            resources.enter_context(mock.patch.dict(os.environ, HOME=str(sandbox.folder)))
            network = resources.enter_context(self._network(sandbox))
            group = resources.enter_context(Group(setup, quirks, sandbox.folder, network))
            group.build()
            trial = Trial(setup, group, network, resources.enter_context(Application(group)), sandbox.folder)
            try:
                verdict = trial.run(fault)
            except (AssertionError, Failure) as failure:
                raise AssertionError("\n".join([*trial.story, str(failure)])) from None
        self.counts.update([verdict, *trial.struck])


class Trial:
    """One case on its way."""

    def __init__(self, setup, group, network, application, folder):
        self.story, self.struck = [], []
        self._setup, self._group, self._network, self._application = setup, group, network, application
        self._home = folder
        self._words = [*self._task(), "-i", group.inventory(), "--state-dir", folder / "state", "--yes", "--json"]

    def run(self, fault):
        """Return "done" or "refused", or raise AssertionError."""
        group, application = self._group, self._application
        application.await_writes(_SERVES_WITHIN)
        before = group.roles()
        outcome = self._attempt(fault)
        if outcome.code and self.struck:
            outcome = self._attempt(None)  # the operator runs it again
        application.await_writes(_SERVES_WITHIN)
        application.stop()
        assert not (lost := application.missing_on_primaries()), f"{lost} acknowledged writes are lost"
        if outcome.code == 0:
            self._require_goal(before, group.roles())
            return "done"
        assert not self._is_ordinary(), "an ordinary set-up is refused"
        assert group.roles() == before, "it failed, and has changed the group"
        return "refused"

    def _task(self):
        setup = self._setup
        match setup["task"]:
            case "failover":
                return [
                    "failover",
                    "--limit",
                    "server-1",
                    "--to",
                    "server-4" if setup["kind"] == "cluster" else "server-2",
                ]
            case "add-node":
                return ["add-node", "--limit", "spare", "--replica-of", "server-1"]
            case "remove-node":
                return ["remove-node", "--limit", "server-2", "--node", "server-1"]
        return ["restart"]

    def _is_ordinary(self):
        setup, quirks = self._setup, set(self._group.quirks)
        is_mixed = setup["task"] == "add-node" and setup["newer"] != setup["release"]
        keeps_its_data = setup["replicas"] or "aof" in quirks
        return quirks <= set(ORDINARY) and keeps_its_data and not is_mixed

    def _attempt(self, fault):
        how, counted, request, seconds = fault or (None, None, -1, 0)
        only = CHANGES_SOMETHING if counted == "change" else b""
        prepare = partial(settle_in, self._home, self._network.routing())
        victim = Victim(self._words, {request}, writes=False, only=only, prepare=prepare, patience=400)
        while victim.halts():
            self.struck.append(f"faults of kind '{how}'")
            self._strike(victim, how, seconds)
        outcome = victim.outcome()
        self._network.await_light()
        self.story.append(
            f"{' '.join(self._task())}: {how if self.struck and fault else 'no fault'}: exit {outcome.code}"
        )
        for result in outcome.json["results"] if outcome.out else ():
            if result["status"] != "skipped":
                self.story.append(f"    {result['host']}: {result['message'][:600]}")
        assert outcome.code in (0, 1, -9), outcome.text[-2000:]
        assert not re.search("report this as a bug|Traceback", outcome.text), outcome.text[-2000:]
        return outcome

    def _strike(self, victim, how, seconds):
        if "dark" in how:
            self._network.darken(None if how == "all dark" else victim.peer, seconds)
        if how in ("lost reply", "kill", "dark and kill"):
            victim.send()
        if "kill" in how:
            victim.kill()
        else:
            victim.resume("resume" if "dark" in how else "cut")

    def _require_goal(self, before, after):
        group, task = self._group, self._setup["task"]
        if task == "failover":
            assert after[self._task()[-1]][1] is None, "exit 0, and the chosen replica is no primary"
        elif task == "restart":
            same = [name for name in before if after[name][0] == before[name][0]]
            assert not same, f"exit 0, and {same} did not restart"
        elif task == "add-node":
            assert after["spare"][1], "exit 0, and the new server is no replica"
        else:
            assert len(group.servers[0].call("CLUSTER NODES")) == 1, "exit 0, and the node is still in the cluster"
        members = [*group.servers[task == "remove-node" :], *filter(None, [group.spare])]
        replicas = [node for node in members if after[node.name][1]]
        assert len(members) - len(replicas) == (3 if group.kind == "cluster" else 1), "exit 0, with a primary too many"
        for replica in replicas:
            until(lambda: not self._application.missing_on(replica), f"{replica.name} has every write", 10)  # noqa: B023
