"""One trial: a workload on a topology, run again and again through faults until it is done."""

import itertools
import random
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager

from remedis.sandbox.servers import Sandbox
from tests.faults.victim import Victim
from tests.faults.workloads import WORKLOADS, shared_flags

FAULTS = ("kill", "cut", "restart", "failover", "disk")
_PER_TRIAL = 7  # points at which a fault is due; a run may end before it reaches them


class Application(threading.Thread):
    """Writes all the time, but for the moments in which a server is down: so no write of its own is in doubt."""

    def __init__(self, workload):
        super().__init__(daemon=True)
        self.turn = threading.Lock()
        self._workload, self._running, self._error = workload, True, None
        self.start()

    def run(self):
        try:
            for number in itertools.takewhile(lambda _: self._running, itertools.count()):
                with self.turn:
                    self._workload.write(number)
                time.sleep(0.002)
        except Exception as error:
            self._error = error

    def stop(self):
        self._running = False
        self.join()
        if self._error:
            raise self._error


class Trial:
    def __init__(self, seed):
        self.kind = WORKLOADS[seed % len(WORKLOADS)]
        self.struck = Counter()
        self.story = []
        self._seed = seed
        self._chance = random.Random(seed)

    def run(self):
        with Sandbox(password="s3cret-Pw") as sandbox:
            self._stage = self._chance.choice(self.kind.stages)(sandbox)
            self.story.append(f"{self.kind.__name__} on {type(self._stage).__name__}")
            self._workload = self.kind(self._stage, random.Random(self._seed))
            runs = self._workload.runs()
            self._application = Application(self._workload)
            try:
                for words in runs:
                    self._finish(words, max(2, _PER_TRIAL // (len(runs) - 1))) if words else self._application.stop()
            finally:
                self._application.stop()
            self._workload.check()

    def _finish(self, words, points):
        for attempt in range(points + 2):
            halt_at = {int(self.kind.sends * self._chance.random() ** 2) for _ in range(points - attempt)}
            victim = Victim([*words, *shared_flags(self._stage)], halt_at)
            faults = []
            while victim.halts():
                faults.append(self._strike(victim, faults))
            outcome = victim.outcome()
            self.story.append(f"{' '.join(map(str, words))}: {faults} at sends {sorted(halt_at)}: exit {outcome.code}")
            if outcome.code == 0:
                return
            self.story.append(outcome.text[:1500])
            assert outcome.code in (1, -9)
            assert self._workload.mend(outcome) or not set(faults) <= set(self.kind.survives)
        raise AssertionError("it does not finish")

    def _strike(self, victim, earlier):
        chance, stage = self._chance, self._stage
        fault = chance.choice(
            ["kill", "cut", "restart"] + ["disk"] * ("disk" not in earlier) + ["failover"] * 2 * bool(stage.replicas)
        )
        self.struck[fault] += 1
        if fault in ("restart", "failover"):
            with self._crashing(victim, failover=fault == "failover") as primary:
                stage.promote(primary) if fault == "failover" else primary.restart()
            return fault
        if chance.random() < 0.7:
            victim.send()
        if fault == "kill":
            victim.kill()
        elif fault == "cut":
            victim.resume("cut")
        else:
            archive = self._workload.archive
            victim.resume("fill", (archive.stat().st_size if archive.exists() else 0) + chance.randrange(300))
        return fault

    @contextmanager
    def _crashing(self, victim, *, failover):
        stage = self._stage
        primary = self._chance.choice(stage.primaries)
        with self._application.turn:
            stage.settle()
            if lossy := failover and self.kind.may_lose_writes and self._chance.random() < 0.6:
                stage.isolate(primary)
            victim.send()
            time.sleep(0.02)  # for the server to run it
            if not lossy:
                stage.settle()
            primary.stop()
            victim.resume()
            yield primary
            stage.settle()


def attempt(seed):
    """The workload's name, the faults that struck, and the whole story if it went wrong."""
    trial, complaint = Trial(seed), ""
    try:
        trial.run()
    except Exception:
        complaint = "\n".join([f"\nseed {seed} failed:", *trial.story, traceback.format_exc()])
    return trial.kind.__name__, trial.struck, complaint
