"""The step that keeps the targets up to date until it is stopped, or until `verify` hands over."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Literal

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Finding
from remedis.core.text import count, show
from remedis.core.units import format_duration
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Pause, Progress, Summary
from remedis.framework.operation import PlanAgain
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.operations.data.split.changes import changes_in
from remedis.operations.data.split.copy import POLL, SplitStep, take_back_the_lead
from remedis.operations.data.split.marks import Follower
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.source import SourceWatch
from remedis.server.connection import ReadOnlyServer
from remedis.server.replication_stream import NoStream, ReplicationStream, StreamPosition
from remedis.toolkit.groups.replicas import healthy_replica
from remedis.toolkit.keys.transfer.feed import TICK, ChangeFeed, StreamHealth, attach

FollowBy = Literal["auto", "stream", "scan"]

_PASS_ANYWAY = 60.0  # seconds; a write can fall between one WATCH and the next
_SCAN_POLL = 1.0  # seconds between two looks at a source that has been quiet for a while
_RETRY_STREAM = 15.0  # seconds


class HandedOver(Exception):
    """The signal that ends `follow`, once `verify` has made the targets the truth."""


@dataclass
class _Following:
    """What a job knows of its following, from one plan to the next."""

    has_streamed: bool = False  # if so, a moment without a healthy replica is no reason to give up
    behind_since: float | None = None  # when the oldest change that is not carried over may have been made

    @property
    def lag(self) -> float:
        """The seconds for which the targets have been behind the source, or 0 if they are in sync."""
        return 0.0 if self.behind_since is None else time.monotonic() - self.behind_since

    def fall_behind(self, since: float) -> None:
        """Note that the targets have been behind since this monotonic time, unless an earlier time is noted."""
        self.behind_since = min(since, self.behind_since or since)


class Follow(SplitStep):
    """Follows a replica's stream where there is one, and else scans the source whenever it has been written."""

    def __init__(self, split: SplitRun, effects: Sequence[Effect], follow_by: FollowBy) -> None:
        """Prepare the step. `effects` is what the plan shows for it, and `follow_by` is the value of --follow-by."""
        super().__init__(split, effects)
        self._follow_by = follow_by
        self._marks = split.journal.marks
        self._by = "scan"
        self._state = _Following()

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Keep the targets up to date with the source, until stopped or until `verify` hands over to the targets.

        Record a heartbeat with the lag for `status`. Write nothing while `verify` tests the dual writes.
        In a dual-write split, --prefer source or an earlier rollback first makes the source the truth again.
        """
        take_back_the_lead(self._split)
        self._state = context.job.kept(_Following)
        self._state.fall_behind(time.monotonic())
        self.reconciler(context).may_write = self._may_write
        goes_on = False
        try:
            for event in self._follow(context):
                self._marks.beat("follower", Follower.now(self._by, self._state.lag))
                yield event
                if isinstance(event, Pause):
                    yield from self._stand_by()
        except HandedOver:
            yield Summary("verify has handed over to the targets, so there is nothing more to follow")
        except (TransientError, PlanAgain):
            goes_on = True  # once the runner has recovered, and `status` must show the lag until then
            raise
        finally:
            if not goes_on:
                self._marks.set("follower", None)

    def _may_write(self) -> bool:
        """Return whether `follow` may write now. It may not while `verify` tests the application's dual writes.

        Raise HandedOver once `verify` has made the targets the truth.
        """
        if self._split.journal.about.dual_write and self._marks.lead == "targets":
            raise HandedOver
        return not (self._split.journal.about.dual_write and self._marks.on_trial)

    def _stand_by(self) -> Iterator[Event]:
        """Yield pauses while `verify` tests whether the application keeps the targets right, and keep up the heartbeat.

        Raise HandedOver once `verify` has made the targets the truth.
        """
        while not self._may_write():
            self._marks.beat("follower", Follower.now(self._by, self._state.lag))
            yield Pause(TICK, "while verify finds out whether the application keeps the targets right")

    def _follow(self, context: ApplyContext) -> Iterator[Event]:
        """Keep the targets up to date without end, from a replica's stream or else by scans, and yield the events.

        When the stream ends, attach again. Raise PlanAgain if the topology has changed by then.
        """
        while True:
            try:
                stream, resumed = self._attach(context)
            except NoStream as obstacle:
                yield from self._without_stream(context, obstacle)
                continue
            self._by = "stream"
            self._state.has_streamed = True
            with closing(ChangeFeed(stream, partial(changes_in, self._split.key, context.keyspace.db))) as feed:
                yield from self._follow_stream(context, feed, resumed=resumed)
            yield Pause(POLL, "the replica's stream has ended")
            self._look_again(context)

    def _without_stream(self, context: ApplyContext, obstacle: NoStream) -> Iterator[Event]:
        """Follow by scans until a stream can be opened. `obstacle` is the reason why there is none now.

        Warn of the scans' lag, unless --follow-by scan is given.
        Raise Failure instead if --follow-by stream is given, and this job has never had a stream.
        """
        if self._follow_by == "stream" and not self._state.has_streamed:
            raise Failure(f"cannot follow the stream: {obstacle}. --follow-by scan works without one.")
        if self._follow_by != "scan":
            message = f"following by scans, whose lag grows with the key: {obstacle}"
            yield from self.once_each(iter([Finding("following-by-scan", "warning", show(self._split.key), message)]))
        self._by = "scan"
        yield from self._follow_by_scanning(context)

    def _attach(self, context: ApplyContext) -> tuple[ReplicationStream, bool]:
        """Return a replica's stream, and whether it goes on from the saved position without a gap.

        Raise NoStream if none can be opened, or if --follow-by scan is given.
        Raise PlanAgain if the source's server is not among the known primaries.
        """
        keyspace = context.keyspace
        about = self._split.journal.about
        if self._follow_by == "scan":
            raise NoStream("--follow-by says scan")
        primary = keyspace.primary_of(self._split.key)
        if primary not in keyspace.primaries:
            raise PlanAgain
        replica = healthy_replica(context, keyspace.topology.shards[keyspace.primaries.index(primary)])
        return attach(primary, replica, [StreamPosition(*about.stream)] if about.stream and not about.restarted else [])

    def _follow_stream(self, context: ApplyContext, feed: ChangeFeed[bytes], *, resumed: bool) -> Iterator[Event]:
        """Carry the changes in `feed` over to the targets, until the stream fails or is unhealthy.

        First make a full pass, unless the stream has `resumed` from its saved position.
        Save the position in the journal, and yield the changes and the lag.
        """
        reconciler = self.reconciler(context)
        journal = self._split.journal
        primary = context.keyspace.primary_of(self._split.key)
        health = StreamHealth(primary, feed, partial(_has_moved, context.keyspace, self._split.key, primary))
        if not resumed:
            journal.about.stream = None
            start = feed.position
            yield from self._pass(context, "copying")
            journal.about.stream = None if reconciler.raced else list(start)
        saved_at = 0.0
        while not feed.fault and health.is_good():
            pending = feed.take(0 if reconciler.raced else TICK)
            if pending.changes or pending.everything:
                self._state.fall_behind(pending.since)
            if pending.everything or self._marks.get("look_at_all"):
                yield from self._pass(context, "catching up")
            elif names := list({*pending.changes, *reconciler.raced}):
                yield from self._carry_over(context, names)
            if not reconciler.raced:
                self._state.behind_since = health.behind_since(pending.position)
                journal.about.stream = list(pending.position)
            if time.monotonic() - saved_at > TICK:
                journal.commit()
                saved_at = time.monotonic()
            if self._state.lag > TICK:
                yield Pause(0, f"the replica's stream is {format_duration(self._state.lag)} behind")
            else:
                yield Pause(0, "" if pending.changes else "in sync, by the replica's stream")
        journal.commit()

    def _carry_over(self, context: ApplyContext, names: list[bytes]) -> Iterator[Event]:
        """Bring the targets of these fields in line with the source, and yield the changes and any new findings.

        In a cluster, first wait for the source's replicas, so that no value is copied which a failover could undo.
        """
        if context.keyspace.is_cluster:  # else a target could keep a value that a failover takes from its field
            self._split.confirm_replicas(of=self._split.key)
        progress = Progress(f"following, lag {format_duration(self._state.lag)}", 0, None, "fields")
        yield from self.once_each(self.reconciler(context).carry_over(self._split.open_source(), names, progress))

    def _pass(self, context: ApplyContext, label: str) -> Iterator[Event]:
        """Make one pass over the whole source, and write the targets that differ. `label` names the progress.

        If the mark "look_at_all" is set, clear it, and also read the targets of unchanged fields.
        """
        look_at_all = bool(self._marks.get("look_at_all"))
        self._marks.set("look_at_all", False)
        yield from self.copy(context, label, look_at_all=look_at_all)

    def _follow_by_scanning(self, context: ApplyContext) -> Iterator[Event]:
        """Make a pass over the source after each change to it, and at least once a minute.

        Return when a replica's stream can be opened. With --follow-by scan, never return.
        It drops the stream's saved position, keeps the lag up to date, and yields the changes and pauses.
        """
        problems = self._split.comparer.problems
        label = "following" if self._first_pass_done else "copying"
        retry_at = time.monotonic() + _RETRY_STREAM
        self._split.journal.about.stream = None
        with closing(SourceWatch(context.keyspace, self._split.key)) as watch:
            while True:
                started = time.monotonic()
                self._state.fall_behind(started)
                yield from self._pass(context, label)
                # A write just after the scan passed its field waits for the rest of this pass, and then the next.
                self._state.behind_since = started
                finished = time.monotonic()
                label = f"following, lag {format_duration(self._state.lag)}"
                waiting = f"in sync, but for {count(problems.total(), 'field')}" if problems.total() else "in sync"
                while True:
                    yield Pause(0, "")
                    if self._follow_by != "scan" and time.monotonic() > retry_at:
                        if self._has_replica(context):
                            return
                        retry_at = time.monotonic() + _RETRY_STREAM
                    due = (
                        problems["raced"] or self._marks.get("look_at_all") or time.monotonic() - started > _PASS_ANYWAY
                    )
                    if watch.changed() or due or self.reconciler(context).raced:
                        break
                    self._state.behind_since = None
                    yield Pause(min(_SCAN_POLL, max(POLL, (time.monotonic() - finished) / 4)), waiting)

    def _has_replica(self, context: ApplyContext) -> bool:
        """Return whether a replica's stream can be opened now, by opening one and closing it again.

        It first refreshes the topology, and raises PlanAgain if that has changed.
        """
        self._look_again(context)
        try:
            self._attach(context)[0].close()
        except NoStream:
            return False
        return True

    def _look_again(self, context: ApplyContext) -> None:
        """Refresh the topology, and raise PlanAgain if it has changed."""
        router = context.keyspace.router
        before = router.fingerprint
        router.refresh()
        if router.fingerprint != before:
            raise PlanAgain


def _has_moved(keyspace: ReadOnlyKeyspace, key: bytes, primary: ReadOnlyServer) -> bool:
    """Return whether `key` is now served by another server than `primary`, as after its slot has moved.

    It sends EXISTS first, so that a redirect updates the keyspace's map of slots.
    """
    keyspace.call("EXISTS", key)  # which follows the key if its slot has moved
    return keyspace.primary_of(key) != primary
