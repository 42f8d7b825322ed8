"""Rotations: both runs of `rotate`, with a kill, a restart or a failover at any request, while clients log in.

No client and no replica may be refused. In the end only the new password works, also after all have restarted.
A case is the group, then its quirks, and then the faults: what, in which run, at which request, and on which host.
"""

import random
from collections import Counter
from contextlib import ExitStack, suppress

from remedis.core.errors import CommandError
from remedis.sandbox.servers import wait_until
from tests.faults.victim import Victim
from tests.support.rotation import LOGINS, NEW, OLD, Rotating

_CHANGES = rb"\n(SETUSER|SET|SAVE|REWRITE)\r"
_MOST_RUNS = 4  # of one command


def generate(seed):
    chance = random.Random(f"rotations {seed}")
    case = [{"kind": chance.choice(["plain", "sentinel", "sentinel", "cluster"]), "login": chance.choice(LOGINS)}]
    case += [quirk for quirk in ("sharing", "no file access") if chance.random() < 0.35]
    for run in ("first", "finish"):
        for _ in range(chance.choice([1, 1, 2])):
            at = ("change", chance.randrange(6)) if chance.random() < 0.6 else ("request", chance.randrange(400))
            case.append((chance.choice(["kill", "cut", "restart", "failover"]), run, *at, chance.randrange(12)))
    return case


class Bench(ExitStack):
    """Runs cases, each on a new group."""

    fixed_items = 1

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def check(self, case):
        group, *items = case
        is_blind = "no file access" in items
        with Rotating(**group, sharing="sharing" in items, file_access=not is_blind) as rotating:
            flags = ["--state-dir", rotating.sandbox.folder / "state", *["--persist", "rewrite"] * is_blind]
            rotating.start_clients()
            self._run(rotating, flags, [item for item in items if item[1] == "first"])
            rotating.await_logins()
            assert rotating.failed_logins() == []
            rotating.deploy()
            self._run(rotating, [*flags, "--finish"], [item for item in items if item[1] == "finish"])
            rotating.restart_all()
            rotating.await_logins()
            assert rotating.refusals == []
            assert rotating.refused_replicas() == []
            assert rotating.failed_logins() == []
            assert rotating.accepting(OLD) == []
            assert len(rotating.accepting(NEW)) == len(rotating.guarded)

    def _run(self, rotating, flags, faults):
        """Run the command until it succeeds. Each run meets the next fault."""
        for fault, _, counted, number, host in (*faults, *[("none", "", "request", -1, 0)] * _MOST_RUNS):
            victim = Victim(rotating.words(*flags), {number}, writes=False, only=_CHANGES * (counted == "change"))
            is_struck = False
            while victim.halts():
                victim.send()
                self._strike(rotating, victim, fault, host)
                is_struck = True
            outcome = victim.outcome()
            assert outcome.code == 0 or (is_struck and outcome.code in (1, -9)), outcome.text
            self.counts["runs"] += 1
            _await_rest(rotating)
            if outcome.code == 0:
                return

    def _strike(self, rotating, victim, fault, host):
        self.counts[f"{fault}s"] += 1
        everyone = [*rotating.servers, *rotating.sentinels]
        if fault == "kill":
            victim.kill()
        if fault == "failover" and rotating.sentinels:
            with suppress(CommandError):  # just after a start, it knows of no good replica
                rotating.sentinels[0].call("SENTINEL", "FAILOVER", "cache")
        elif fault == "failover" and len(everyone) > 2:
            rotating.replicas()[host % 2].call("CLUSTER", "FAILOVER")
        elif fault != "cut":  # also after a kill, which is when a change that is not yet saved gets lost
            rotating.restart(everyone[host % len(everyone)])
        if fault != "kill":
            victim.resume("cut" if fault == "cut" else "resume")


def _await_rest(rotating):
    def is_at_rest():
        (primary,) = {server.port for server in rotating.servers} - {server.port for server in rotating.replicas()}
        states = [rotating.connect(sentinel).sentinel_master("cache") for sentinel in rotating.sentinels]
        return all(state["port"] == primary and state["flags"] == "master" for state in states)

    rotating.await_links()
    if rotating.sentinels:
        wait_until(lambda: len(rotating.replicas()) == 1 and is_at_rest(), "the Sentinels agree", 90)
        rotating.await_links()
