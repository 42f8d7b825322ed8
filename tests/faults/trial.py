"""One trial: a workload on a topology, whose commands are run again and again through faults until they are done."""

import random
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from remedis.sandbox.servers import Sandbox
from tests.faults.faults import CRASHES, FAULTS, NEED_A_REPLICA, UNDO_WORK
from tests.faults.stages import Standalone
from tests.faults.victim import Victim
from tests.support.cli import remedis

MIXED = "mixed"  # in place of a fault's name: all that the workload lists
_MOST_CRASHES = 3  # in one trial; each takes seconds
_MOST_PARTITIONS = 4  # for the same reason
_SPARE_RUNS = 3  # after the last fault


@dataclass
class Verdict:
    """How a trial ended."""

    struck: Counter
    complaint: str  # the whole story if it went wrong, and else empty


class Trial:
    """Plays the operator for a workload, and strikes with faults while remedis runs."""

    def __init__(self, workload_class, fault, seed, density=1):
        self.chance = random.Random(f"{workload_class.__name__} {fault} {seed}")
        self.struck = Counter()
        self.story = []
        self._density = density
        self._workload_class = workload_class
        self._faults = workload_class.faults if fault == MIXED else (fault,)
        self._cleanup = ExitStack()

    def run(self):
        stages = self._workload_class.stages
        if set(self._faults) <= NEED_A_REPLICA:
            stages = [stage for stage in stages if stage is not Standalone]
        with self._cleanup:
            self.stage = self.start(self.chance.choice(stages))
            self.archive = self.stage.sandbox.folder / "saved.ndjson"
            self.story.append(f"on {type(self.stage).__name__}")
            self.workload = self._workload_class(self)
            self.workload.load()
            self.stage.await_replicas()
            self.stage.save_dumps()
            self.workload.application.start()
            try:
                self.workload.run()
            finally:
                self.workload.application.stop()
            self.workload.check()

    def start(self, stage_class):
        """Start a fleet. All fleets of a trial have the same host names, and share one state folder."""
        return stage_class(self._cleanup.enter_context(Sandbox(password="s3cret-Pw")))

    def keep(self, resource):
        """Until the trial ends."""
        self._cleanup.enter_context(resource)

    def run_calmly(self, *words, stage=None, exits=(0,)):
        """Run a command once, with no fault."""
        outcome = remedis(*words, *self._shared_flags(stage or self.stage))
        self._record(words, "no fault", outcome)
        assert outcome.code in exits, f"exit {outcome.code}"
        return outcome

    def run_interrupted(self, *words, action):
        """Run a command once, and call `action` soon after its first write."""
        victim = self._launch(words, {self.chance.randrange(1, 4)})
        assert victim.halts(), "the run ended too soon"
        action()
        victim.resume()
        victim.halts()
        outcome = victim.outcome()
        self._record(words, action.__name__, outcome)
        assert outcome.code in (0, 1), f"exit {outcome.code}"
        return outcome

    def finish(self, *words):
        """Run a command through faults, again and again, until it succeeds."""
        workload, faults_left = self.workload, self.workload.faults_per_command * self._density
        for _ in range(faults_left + _SPARE_RUNS):
            outcome, faults = self._run_through_faults(words, faults_left)
            faults_left -= len(faults)
            assert outcome.code in (0, 1, -9), f"exit {outcome.code}"
            if outcome.code != 0:
                excused = workload.follow_advice(outcome) or not set(faults) <= set(workload.survives)
                assert excused, "this run should have succeeded"
            elif not UNDO_WORK.intersection(faults):
                return
        raise AssertionError("it does not finish")

    def _run_through_faults(self, words, count):
        halt_at = {int(self.workload.sends * self.chance.random() ** 2) for _ in range(count)}
        if count and not self.struck and min(halt_at) > 2:  # a short run must meet a fault too
            halt_at = halt_at - {min(halt_at)} | {self.chance.randrange(3)}
        victim, faults = self._launch(words, halt_at), []
        try:
            while victim.halts():
                self._strike(victim, faults)
        finally:
            victim.kill()
            outcome = victim.outcome()
            self._record(words, f"{faults} at sends {sorted(halt_at)}", outcome)
        return outcome, faults

    def _strike(self, victim, faults):
        possible = [name for name in self._faults if self._is_possible(name, faults)]
        if not possible:
            victim.resume()
            return
        name = self.chance.choice(possible)
        faults.append(name)
        self.struck[name] += 1
        FAULTS[name](self, victim)
        if name in CRASHES:
            self.stage.await_healthy()

    def _is_possible(self, fault, earlier_in_run):
        if fault in NEED_A_REPLICA and not self.stage.replicas:
            return False
        if fault in CRASHES:
            return sum(self.struck[name] for name in CRASHES) < _MOST_CRASHES
        if fault == "partition":
            return self.struck[fault] < _MOST_PARTITIONS
        return fault != "disk" or "disk" not in earlier_in_run

    def _launch(self, words, halt_at):
        self.stage.await_healthy()
        return Victim([*words, *self._shared_flags(self.stage)], halt_at)

    def _shared_flags(self, stage):
        state = self.stage.sandbox.folder / "state"
        budget = self.workload.budget
        return ["-i", stage.inventory, "--state-dir", state, "--yes", "--json", "--budget", budget, "--duty", 100]

    def _record(self, words, faults, outcome):
        self.story.append(f"{' '.join(map(str, words))}: {faults}: exit {outcome.code}")
        if outcome.out:
            results = [result for result in outcome.json["results"] if result["status"] != "skipped"]
            for result in results:
                codes = sorted({finding["code"] for finding in result["findings"]})
                self.story.append(f"    {result['host']}: {result['message'][:500]} {codes}")
        if outcome.code != 0 and outcome.err:
            self.story.append(f"    {outcome.err[-1000:]}")


def attempt(workload_class, fault, seed, density=1):
    trial = Trial(workload_class, fault, seed, density)
    try:
        trial.run()
    except Exception:
        title = f"\nFailed: --workload {workload_class.__name__} --fault {fault} --seed {seed} --density {density}"
        return Verdict(trial.struck, "\n".join([title, *trial.story, traceback.format_exc(-3)]))
    return Verdict(trial.struck, "")
