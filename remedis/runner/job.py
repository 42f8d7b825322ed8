"""One operation on one target, from its plan to its result."""

import itertools
import sqlite3
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, cast

from remedis.errors import Disrupted, Failure, Unreachable, UsageError
from remedis.operations.base import Operation, Scope, Target
from remedis.operations.events import Effect, Event, Pause, Progress, Step
from remedis.results import Finding, Result
from remedis.runner.control import Control, Stopped
from remedis.runner.lock import Lock
from remedis.runner.observer import Observer
from remedis.runner.recorder import Recorder
from remedis.runner.settings import Settings
from remedis.runner.throttle import Throttle
from remedis.runner.unexpected import describe_unexpected
from remedis.text import count
from remedis.units import format_duration

_MAX_PASSES = 100


class _Moved(Exception):
    """The keyspace is on other servers now, so cursors are void and writes may be lost."""


class Job:
    def __init__(
        self,
        operation: Operation[Any],
        target: Target,
        settings: Settings,
        control: Control,
        observer: Observer,
    ) -> None:
        self._operation = operation
        self._target = target
        self._settings = settings
        self._control = control
        self._observer = observer
        self._check = target.run.check
        self._name = target.host.name
        self._result = Result(operation.task(), self._name)
        self._recorder = Recorder(self._result, None if self._check else target.run.state)
        self._throttle = Throttle(settings, control, target.session, self._say_waiting)
        target.session.rest = self._throttle.rest
        self._on_keyspace = operation.reach in (Scope.KEYSPACE, Scope.SHARD)
        self._lock = Lock(name) if (name := operation.lock_name) and not self._check else None
        self._started = False
        self._faults = 0
        self._troubled_since: float | None = None
        self._recovered_at = 0.0
        self._so_far: Sequence[Effect] = ()

    def run(self) -> Result:
        result, problem = self._result, ""
        try:
            self._control.sleep()
            self._converge()
        except Stopped:
            result.unfinished = True
        except (Failure, UsageError) as failure:
            lost = isinstance(failure, Unreachable) and not self._started
            result.status, problem = "unreachable" if lost else "failed", str(failure)
        except sqlite3.Error as error:  # in `apply`, which is outside the plan's own handling of its journal
            result.status, problem = "failed", f"cannot keep the journal in {self._target.run.state.folder}: {error}"
        except Exception as error:  # a fault of ours must not cost the other hosts their reports
            result.status, problem = "failed", describe_unexpected(error)
        finally:
            if self._lock:
                self._lock.release()
            self._target.session.close()
        return self._conclude(problem)

    def _converge(self) -> None:
        if not self._on_keyspace:
            self._pass()
            return
        keyspace = self._target.keyspace
        self._take_lock()
        unsettled_since = None
        for passes in itertools.count(1):
            fingerprint, changes = keyspace.fingerprint, self._recorder.changes
            why = "the keyspace keeps moving between servers"
            try:
                self._pass()
                if self._check or not self._operation.rechecks:
                    return
                # A failover that went unnoticed, or a slot on the move, can have hidden keys from this pass.
                keyspace.refresh()
                moving = keyspace.has_open_slots and self._recorder.changes > changes
                if keyspace.fingerprint == fingerprint and not moving:
                    return
                self._take_lock()
            except Disrupted as fault:
                self._recover(fault)
                why = str(fault).rstrip(".")
            except _Moved:
                pass
            self._recorder.start_over(keep_effects=not self._check)
            # While one node is down, each pass can get something done on the others, and so looks like progress.
            unsettled_since = unsettled_since or time.monotonic()
            overdue = time.monotonic() - unsettled_since > self._settings.recover_for
            if overdue and passes >= _MAX_PASSES and not self._operation.endless:
                raise Failure(f"{why}; run again when it has settled")
            self._control.sleep(min(0.5, (passes - 1) / 100))

    def _pass(self) -> None:
        with _closing(self._operation.plan(self._target)) as plan:
            for event in plan:
                if not isinstance(event, Step):
                    self._handle(event, planning=True)
                elif self._check:
                    for effect in event.effects:
                        self._recorder.record(effect)
                else:
                    self._step(event.work)

    def _step(self, work: object) -> None:
        if not self._started:
            # Written ahead, so that even a run that is killed leaves a trace.
            self._recorder.log({"started": True})
            self._started = True
        try:
            while True:
                try:
                    self._pace()
                    self._apply(work)
                    self._troubled_since = None
                    return
                except Disrupted as fault:
                    if not self._on_keyspace:
                        raise
                    if self._recover(fault):
                        raise _Moved from None
        finally:
            so_far, self._so_far = self._so_far, ()
            for effect in so_far:
                self._recorder.record(effect)

    def _apply(self, work: object) -> None:
        session = self._target.session
        session.may_write = True
        try:
            with _closing(self._operation.apply(work, self._target)) as events:
                for event in events:
                    self._handle(event, planning=False)
        finally:
            session.may_write = False

    def _handle(self, event: Event, *, planning: bool) -> None:
        if isinstance(event, Progress):
            if not planning and event.so_far and event.so_far != self._so_far:
                self._so_far, self._troubled_since = event.so_far, None
            self._observer.progress(self._name, event)
            self._throttle.rest()
            if event.safe:
                self._pace()
        elif isinstance(event, Pause):
            self._troubled_since = None
            self._say_waiting(event.reason)
            self._control.sleep(event.seconds)
        else:
            self._recorder.record(event, planning=planning)
            if isinstance(event, Finding) and self._operation.endless:
                self._observer.news(self._name, event)

    def _pace(self) -> None:
        writing = self._on_keyspace and self._started and not self._operation.reports
        writing = writing and not self._target.done_writing
        self._throttle.wait(self._target.keyspace.primaries if writing else ())
        if self._lock and not self._lock.is_held():
            self._take_lock()
        if time.monotonic() - self._recovered_at > self._settings.recover_for:
            self._troubled_since = None  # a long scan or wait has gone well, so the next fault is a new one

    def _recover(self, fault: Disrupted) -> bool:
        """Find the keyspace again. Returns whether it is on other servers than before."""
        keyspace = self._target.keyspace
        before = keyspace.fingerprint
        self._faults += 1
        self._troubled_since = self._troubled_since or time.monotonic()
        while (troubled := time.monotonic() - self._troubled_since) <= self._settings.recover_for:
            self._say_waiting(f"recovering: {fault}")
            self._control.sleep(min(0.5, 0.01 + troubled / 4))
            try:
                keyspace.refresh()
                self._take_lock()
                self._recovered_at = time.monotonic()
                return keyspace.fingerprint != before
            except Disrupted as again:
                fault = again
        waited = format_duration(self._settings.recover_for)
        raise Failure(f"gave up after {waited}: {str(fault).rstrip('.')}. Running again finishes the work.")

    def _take_lock(self) -> None:
        if self._lock and (warning := self._lock.acquire(self._target.keyspace)):
            self._recorder.record(warning)

    def _say_waiting(self, reason: str) -> None:
        self._observer.waiting(self._name, reason)

    def _conclude(self, problem: str) -> Result:
        result, recorder = self._result, self._recorder
        if self._faults and not problem:
            message = f"went on after {count(self._faults, 'lost connection')} or change of servers"
            recorder.record(Finding("recovered", "info", self._name, message))
        recorder.finish()
        result.longest_batch_ms = round(self._target.session.longest * 1000, 3)
        done = recorder.summary or self._operation.summarise(Counter(result.counts), self._check)
        critical = [finding for finding in result.findings if finding.severity == "critical"]
        if problem:
            result.message = f"{problem} (Until then: {done}.)" if recorder.changes and done else problem
        elif critical and not self._operation.reports:
            result.status = "failed"
            first = f"{critical[0].subject}: {critical[0].message}"
            result.message = f"{done}; {first}" if done and recorder.changes else first
        else:
            result.status = "changed" if recorder.changes else "ok"
            result.message = done
            if result.unfinished and self._operation.endless:
                result.unfinished = False
            elif result.unfinished:
                cause = "--max-runtime" if self._control.reason == "max-runtime" else self._control.reason
                result.status = "changed" if recorder.changes else "skipped"
                result.message = (
                    f"{done}; " * bool(recorder.changes) + f"stopped by {cause} with work left, run it again"
                )
        return result


def _closing(events: Iterator[Any]) -> closing[Generator[Any, None, None]]:
    """Let a generator's `finally` run now, while its connections are still open."""
    return closing(cast(Generator[Any, None, None], events))
