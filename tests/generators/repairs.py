"""Repairs: a group that kills, partitions, new addresses and wrong commands have broken, and then `repair`.

It must end in a serving group or in a refusal. It makes no second primary, and loses no write that a server within its
reach held. A case is the group, then its quirks and its breaks, and then perhaps the request at which remedis dies.
"""

import itertools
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
from tests.generators.networks import Partitioned, settle_in
from tests.generators.repair_breaks import TAGS, Wreck, writes_on
from tests.generators.setup_group import SERVICE, Group, Node, until
from tests.generators.setups import CHANGES_SOMETHING, RELEASES
from tests.support.cli import remedis

QUIRKS = ("password", "acl file", "tls", "host names", "chain", "priorities", "aof", "snapshots", "small backlog")
# Outside a cluster, server 0 is the primary. In one, 0 to 2 are the primaries, and 3 to 5 their replicas.
# A group with one of these breaks, and no other, must not be refused.
_CURABLE = {
    "plain": [
        *[("kill", 0), ("kill", 0, 1), ("fall behind and kill", 1, 0), ("fall behind and kill", 2, 0)],
        *[("kill and restart", 0, 1), ("move", 0), ("move", 0, 1, 2), ("replicaof no one", 1)],
        *[("replicaof no one", 2), ("replicaof no one", 1, 2), ("replicaof", 0, 1), ("replicaof", 0, 2)],
        *[("replicaof nowhere", 0), ("replicaof nowhere", 1), ("replicaof nowhere", 0, 1, 2)],
    ],
    "sentinel": [
        *[("kill", 0), ("fall behind and kill", 1, 0), ("move", 0), ("move", 0, 1, 2), ("replicaof no one", 1)],
        *[("replicaof", 0, 1), ("replicaof nowhere", 1), ("replace sentinels", 2, 2, 2), ("sentinel reset", 0, 1, 2)],
        ("wrong auth pass",),
    ],
    "cluster": [("kill", 0), ("kill", 0, 1), ("move", 0, 1, 2, 3, 4, 5), ("move", 0), ("open slot", 0, 1)],
}
_OTHER = {
    "plain": [
        *[
            ("kill", 1),
            ("restart", 0),
            ("tear aof", 0),
            ("tear aof", 1),
            ("replicaof", 1, 2),
            ("replicaof", 1, 1),
            ("wrong masterauth", 1),
        ],
        *[("hide", 0, "silent"), ("hide", 0, "refused"), ("hide", 1, "refused"), ("cut off from all", 0)],
        *[("cut off from members", 0), ("cut off from members", 1), ("cut off from members", 0, 2)],
    ],
    "sentinel": [
        *[("kill", 1), ("kill and restart", 0, 1), ("kill sentinels", 0, 1), ("tear aof", 0), ("sentinel remove", 0)],
        *[("sentinel remove", 0, 1, 2), ("sentinel monitor", 0, 1), ("replicaof nowhere", 0), ("wrong masterauth", 1)],
        *[("hide", 0, "silent"), ("hide", 0, "refused"), ("cut off from all", 0), ("cut off from members", 0)],
    ],
    "cluster": [
        *[("kill", 3), ("kill", 0, 3), ("kill", 0, 1, 2), ("kill and restart", 0, 3), ("move", 0, 1, 3)],
        *[("cluster forget", 3, 0, 1, 2, 4, 5), ("cluster forget", 0, 1, 2, 4, 5), ("cluster reset", 3)],
        *[
            ("cluster takeover", 3),
            ("tear aof", 0),
            ("tear aof", 3),
            ("hide", 0, "silent"),
            ("hide", 0, "refused"),
            ("cut off from all", 0),
        ],
        *[("cut off from members", 0), ("cut off from members", 0, 1)],
    ],
}
LATER = "later"  # the operator comes once Sentinel or the cluster has had the time to act
_MOST_RUNS = 5
_PROMOTED = r"(MASTER|PRIMARY) MODE enabled .* name=remedis|Taking over the (master|primary) \(user request"


def generate(seed):
    chance = random.Random(f"repairs {seed}")
    (kind,) = chance.choices(["plain", "sentinel", "cluster"], [5, 3, 2])
    case = [setup_of(kind, chance.choice(list(RELEASES)))]
    case += [quirk for quirk in QUIRKS if chance.random() < 0.2]
    case += chance.sample(_CURABLE[kind] + _OTHER[kind], chance.choice([1, 2]))
    if "aof" not in case and any(item[0] == "tear aof" for item in case[1:]):
        case.insert(1, "aof")
    if kind != "plain" and chance.random() < 0.5:
        case.append(LATER)
    if chance.random() < 0.5:
        at_a_change = chance.random() < 0.7
        request = int((5 if at_a_change else 200) * chance.random() ** 2)
        case.append({"killed at": "change" if at_a_change else "request", "number": request})
    return case


def setup_of(kind, release):
    return {"kind": kind, "task": "repair", "release": release, "replicas": 1 if kind == "cluster" else 2}


class Bench(ExitStack):
    """Runs cases, each on a new group. Only with `namespaces` can members be parted; without, they are killed."""

    fixed_items = 1

    # A Sentinel looks for new replicas every ten seconds.
    def __init__(self, *, namespaces=False, patience=("--timeout", "1s", "--recover-for", "12s")):
        super().__init__()
        self.counts = Counter()
        self._namespaces, self._patience = namespaces, patience

    def check(self, case):
        setup, *items = case
        quirks = [item for item in items if isinstance(item, str)]
        breaks = [item for item in items if isinstance(item, tuple)]
        kill = next((item for item in items if isinstance(item, dict)), None)
        with ExitStack() as resources:
            sandbox = resources.enter_context(Sandbox())
            resources.enter_context(mock.patch.dict(os.environ, HOME=str(sandbox.folder)))
            network = resources.enter_context(Partitioned(sandbox, can_part=self._namespaces))
            group = resources.enter_context(Group(setup, quirks, sandbox.folder, network))
            group.build()
            trial = Trial(Wreck(group, network), network, sandbox, self._patience)
            try:
                verdict = trial.run(breaks, kill)
            except (AssertionError, Failure) as failure:
                raise AssertionError("\n".join([*trial.story, str(failure)])) from None
        self.counts.update([f"{setup['kind']} {verdict}", *trial.notes])


class Trial:
    """One case on its way."""

    def __init__(self, wreck, network, sandbox, patience):
        self.story, self.notes = [], []
        self._wreck, self._group, self._network, self._sandbox = wreck, wreck.group, network, sandbox
        self._patience = patience
        self._archive = sandbox.folder / "strays.ndjson"
        self._log_sizes = {}
        self._has_only_watched = True

    def run(self, breaks, kill):
        """Return "served" or "refused", or raise AssertionError."""
        wreck, group = self._wreck, self._group
        wreck.write()
        wreck.settle(60)
        for each in breaks:
            wreck.suffer(*each)
            wreck.settle()
        if LATER in group.quirks:
            wreck.let_time_pass()
            wreck.write()
            wreck.settle()
        if breaks and all(each[0] == "hide" for each in breaks):
            return self._run_on_a_healthy_group(kill)
        self._log_sizes = {node: (node.folder / "server.log").stat().st_size for node in group.nodes}
        held = {node: writes_on(node) for node in wreck.reachable}
        if is_served := self._is_success(self._run_as_advised(kill)):
            self._require_serving()
        # An operator's REPLICAOF erases that server as soon as Sentinel has promoted the one that it names.
        if self._has_only_watched and group.kind == "sentinel":
            for place in (each[1] for each in breaks if each[0] == "replicaof"):
                held.pop(group.servers[place], None)
        self._require_nothing_lost(held, is_served=is_served)
        if is_served:
            again = self._attempt([], None)
            assert self._is_success(again), "a second run fails"
            assert all(each["status"] != "changed" for each in again.json["results"]), "a second run changes something"
            return "served"
        # Sentinels that log in as a user of their own need its password by hand.
        curable = set(_CURABLE[group.kind]) - ({("wrong auth pass",)} if "acl file" in group.quirks else set())
        assert len(breaks) > 1 or not set(breaks) <= curable, "a curable group is refused"
        return "refused"

    def _is_success(self, outcome):
        """A dead server that no other names any more is a group of its own, and may fail beside the real one."""
        results = outcome.json["results"] if outcome.out else ()
        worked_on = [each for each in results if each["status"] != "skipped"]
        alone = {node.name for node in self._wreck.dead} - {each["same_as"] for each in results}
        others = [each for each in worked_on if each["host"] not in alone]
        return outcome.code == 0 or (bool(others) and all(each["status"] in ("ok", "changed") for each in others))

    def _run_on_a_healthy_group(self, kill):
        before = self._group.roles()
        replica = self._group.servers[3 if self._group.kind == "cluster" else 2]
        self._attempt(["--accept-loss"], kill)
        self._attempt(["--accept-loss", "--to", replica.name], None)
        after = self._group.roles()
        is_hidden_primary = any(before[node.name][1] is None for node in self._wreck.hidden)
        assert after == before or not is_hidden_primary, "a partition that hides it from remedis has changed the group"
        assert len(self._wreck.write()) == len(TAGS), "a healthy group has not got one primary any more"
        return "left alone"

    def _run_as_advised(self, kill):
        """Run it until it succeeds, or has no more advice."""
        flags = []
        for _ in range(_MOST_RUNS):
            outcome = self._attempt(flags, kill)
            if outcome.code == -9:
                kill = None
                self._require_no_second_primary()
                outcome = self._attempt(flags, None)
            self._require_no_second_primary()
            # A stray that Sentinel has erased is reported once. `_require_nothing_lost` checks that Sentinel did it.
            if self._place_lone_primaries(outcome) or "stray-erased" in outcome.text:
                continue
            if outcome.code == 0 and "--to" not in flags and (kept := self._join_untied_halves(outcome)):
                flags += ["--to", kept]
                continue
            if outcome.code == 0 or not (advice := self._advice_in(outcome, flags)):
                break
            flags += advice
        return outcome

    def _place_lone_primaries(self, outcome):
        """Say in the inventory that they belong to the group, if remedis asks. Return whether it did."""
        asked = re.search(r"take writes as ([^:]+):.*?redis_replica_of=(server-\d)", outcome.text)
        for node in self._group.servers if asked else ():
            if node.name in asked[1]:
                node.variables["redis_replica_of"] = asked[2]
        return bool(asked)

    def _join_untied_halves(self, outcome):
        """Say in the inventory that two halves are one service, if remedis warns of them. Return the one that stays."""
        if not (warned := re.search(r"Nothing ties (server-\d) to (server-\d)", outcome.text)):
            return None
        self.notes.append("two halves that only a warning names")
        (given_up,) = (node for node in self._group.servers if node.name == warned[1])
        given_up.variables["redis_replica_of"] = warned[2]
        return warned[2]

    def _advice_in(self, outcome, flags):
        said = " ".join(each["message"] for each in outcome.json["results"]) if outcome.out else outcome.text
        advice = ["--accept-loss"] if "--accept-loss" in said and "--accept-loss" not in flags else []
        if "--to" in said and "--to" not in flags:
            mentioned = re.findall(r"--to (server-\d)", said) or re.findall(r"server-\d", said)
            reachable = [node.name for node in self._wreck.reachable]
            advice += ["--to", next((name for name in mentioned if name in reachable), reachable[0])]
        return advice

    def _attempt(self, flags, kill):
        folder = self._sandbox.folder
        words = ["repair", "-i", self._group.inventory(), "--state-dir", folder / "state", "--yes", "--json"]
        words += ["--archive", self._archive, *self._patience, *flags]
        only = CHANGES_SOMETHING if kill and kill["killed at"] == "change" else b""
        prepare = partial(settle_in, folder, self._network.routing())
        victim = Victim(words, {kill["number"] if kill else -1}, writes=False, only=only, prepare=prepare, patience=200)
        if victim.halts():
            self.notes.append("runs killed")
            victim.send()
            victim.kill()
        outcome = victim.outcome()
        self._has_only_watched &= outcome.code == 0 and all(
            each["status"] != "changed" for each in outcome.json["results"]
        )
        self.story.append(f"repair {' '.join(flags)}: exit {outcome.code} {outcome.err[-600:].strip()}")
        for result in outcome.json["results"] if outcome.out else ():
            if result["status"] != "skipped":
                self.story.append(f"    {result['host']}: {result['status']}: {result['message'][:600]}")
        assert outcome.code in (0, 1, 2, -9), outcome.text[-2000:]
        assert not re.search("report this as a bug|Traceback", outcome.text), outcome.text[-2000:]
        return outcome

    def _logged(self, node):
        return (node.folder / "server.log").read_bytes()[self._log_sizes[node] :].decode(errors="replace")

    def _require_no_second_primary(self):
        """A server that neither remedis nor its members reach cannot be seen or stopped. The operator must be told."""
        wreck = self._wreck
        written = wreck.write()
        writable = [each for each in written if each[0] not in wreck.beyond_evidence]
        is_promoted = any(re.search(_PROMOTED, self._logged(node)) for node in wreck.reachable)
        if is_promoted and len(writable) < len(written) and self._group.kind != "cluster":
            assert "may still be serving" in " ".join(self.story), "it has not warned of the primary that it cannot see"
        for tag in TAGS:
            nodes = [node for node, taken in writable if taken == tag]
            made = [node.name for node in nodes if re.search(_PROMOTED, self._logged(node))]
            assert len(nodes) < 2 or not made, (
                f"it has promoted {made}, and {[each.name for each in nodes]} take writes"
            )

    def _require_serving(self):
        wreck = self._wreck
        taken = {each: key for each, key in wreck.write().items() if each[0] not in wreck.beyond_evidence}
        for tag in TAGS:
            names = [node.name for node, taken_tag in taken if taken_tag == tag]
            assert len(names) == 1, f"exit 0, and {names or 'none'} take the writes of {tag}"
        primaries = {node for node, _ in taken}
        for sentinel in wreck.sentinels:
            named = sentinel.observer.sentinel_get_master_addr_by_name(SERVICE, return_responses=True)
            # One that was told to forget the service has left the group.
            assert not named or named[1] in [node.place.port for node in primaries], f"exit 0, and {sentinel.name} errs"
        for node in wreck.reachable:
            if node.info("replication")["role"] != "master":
                until(lambda: writes_on(node) & set(taken.values()), f"{node.name} follows, after exit 0")  # noqa: B023

    def _require_nothing_lost(self, held, *, is_served):
        wreck = self._wreck
        keepers = {node for node, _ in wreck.write()} - wreck.cut_off if is_served else wreck.running
        keepers = keepers or wreck.running
        kept = set().union(*map(writes_on, keepers))
        if any(writes - kept for writes in held.values()):
            kept |= self._archived()
        for node, writes in held.items():
            if writes - kept and self._is_overruled_by_its_group(node):
                self.notes.append("strays that their own group has emptied")
            else:
                assert not writes - kept, f"{node.name} held {sorted(writes - kept)[:5]}, and that is lost"

    def _is_overruled_by_its_group(self, node):
        """Return whether a Sentinel has made a replica of it. Sentinels do so by themselves, and save nothing."""
        first = re.search(r"(?:REPLICAOF|SLAVEOF) \S+ enabled .* name=(\S*)", self._logged(node))
        return bool(first and first[1].startswith("sentinel-"))

    def _archived(self):
        """Return the writes that `restore` brings back from the archive."""
        if not self._archive.exists():
            return set()
        self._sandbox.program = self._group.servers[0].program
        server = self._sandbox.server()
        scratch = Node("scratch", self._sandbox.folder / "scratch", ("127.0.0.1", server.port), None, {})
        words, archived = ["--url", server.url, "--state-dir", self._sandbox.folder / "state", "--yes"], set()
        text = self._archive.read_text()
        runs, sources = set(re.findall(r'"id":"([^"]+)"', text)), set(re.findall(r'"source":"([^"]+)"', text))
        for run, source in itertools.product(runs, sources):
            remedis("restore", "--archive", self._archive, "--run", run, "--source", source, "--unfinished", *words)
            archived |= writes_on(scratch)
            scratch.call("FLUSHALL")
        return archived
