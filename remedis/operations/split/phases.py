"""Copy, follow and the cutover. Each can be run again, from wherever it was cut off."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing

from remedis.errors import Failure, Refused
from remedis.fleet.keyspace import Keyspace
from remedis.fleet.replication import ReplicaConfirmation
from remedis.operations.events import Event, Pause, Progress, Summary, Tally
from remedis.operations.split.examiner import Case
from remedis.operations.split.limits import many_are_gone
from remedis.operations.split.reconciler import Reconciler
from remedis.operations.split.source import Source, Watch
from remedis.operations.split.stages import Stages
from remedis.operations.split.verification import Verification, gone_finding
from remedis.results import Change, Finding
from remedis.text import count, show
from remedis.units import format_duration

_POLL = 0.05
_PASS_ANYWAY = 60.0  # seconds; a write can fall between one WATCH and the next
_SAMPLE = 500  # targets


class Phases:
    """The phases that lead from the source to the targets."""

    def __init__(self, reconciler: Reconciler, stages: Stages) -> None:
        self._reconciler = reconciler
        self._stages = stages
        self._examiner = examiner = reconciler.examiner
        self._keyspace, self._journal = examiner.keyspace, examiner.journal
        self._key, self._retired = examiner.layout.source, examiner.layout.retired
        self._told: set[Finding] = set()
        self._first_pass_done = False
        self._renaming = False  # a rename has been sent, and not yet reported

    def source(self) -> Source:
        """Begin a pass."""
        source = self._examiner.open(self._stages.source_key)
        self._reconciler.limit.begin_pass(source)
        return source

    def verify(self, *, departed: bool = True) -> Generator[Progress, None, Verification]:
        verification = Verification(self._examiner, self.source(), accept_gone=self._reconciler.prefer == "target")
        yield from verification.run(departed=departed)
        return verification

    def copy(self, label: str = "copying", *, delete: bool = True) -> Iterator[Event]:
        if not self._stages.retired:
            self._journal.enter("copying")
        self._journal.merge()
        gone = 0
        if not self._first_pass_done:
            gone = yield from self._count_if_many_gone()
        source, copy_gone = self.source(), gone > 0 and self._reconciler.prefer == "source"
        for event in self._reconciler.run(source, label, copy_gone=copy_gone, delete=delete):
            if not isinstance(event, Finding) or event not in self._told:
                yield event
            if isinstance(event, Finding) and len(self._told) < 10_000:
                self._told.add(event)
        self._first_pass_done = True
        if gone and not copy_gone:
            yield gone_finding(source, gone, "warning")

    def follow(self) -> Iterator[Event]:
        problems = self._examiner.problems
        with closing(Watch(self._keyspace, self._key)) as watch:
            label = "copying"
            while True:
                started = time.monotonic()
                yield from self.copy(label)
                # A write just after the scan passed its field waits for the rest of this pass, and then the next.
                label = f"following, lag {format_duration(time.monotonic() - started)}"
                waiting = "in sync, lag 0s"
                if problems.total():
                    waiting += f", but for {count(problems.total(), 'field')}"
                while not watch.changed() and not problems["raced"] and time.monotonic() - started < _PASS_ANYWAY:
                    yield Pause(_POLL, waiting)

    def cutover(self, quiet_for: float) -> Iterator[Event]:
        self._stages.catch_up()
        verification = None
        if not self._stages.retired:
            self.require_renamable()
            with closing(Watch(self._keyspace, self._key)) as watch:
                verification = yield from self._rename_when_quiet(watch, quiet_for)
        if self._renaming:
            self._renaming = False
            yield Change(show(self._key), "the source", f"renamed to {show(self._retired)}")
        confirm_replicas(self._keyspace)
        # Where the rename could not be made conditional, a write may have slipped in before it.
        for event in self.copy("checking for late writes"):
            if isinstance(event, Tally | Finding):
                verification = None
            yield event
        self._journal.enter("cut")
        verification = verification or (yield from self.verify())
        yield from verification.findings()
        verification.require_complete()
        yield from self._warn_of_expiry(verification.source)
        yield Tally(verified=verification.counts["verified"])
        yield Summary(f"{verification.describe()}; the source is retired as {show(self._retired)}")

    def require_renamable(self) -> None:
        if self._keyspace.call("EXISTS", self._retired):
            raise self._name_taken()
        if not self._keyspace.call("EXISTS", self._key):
            raise Failure(f"{show(self._key)} is gone, so there is nothing to cut over from")

    def _count_if_many_gone(self) -> Generator[Progress, None, int]:
        """A pass trusts the journal for fields that have not changed, so the first one checks that trust."""
        if not self._journal.last_id:
            return 0
        if self._reconciler.prefer != "source":
            names, gone = self._journal.sample(_SAMPLE), 0
            for case in self._examiner.look_up(self.source(), names, Progress("sampling the targets")):
                if isinstance(case, Progress):
                    yield case
                elif isinstance(case, Case):
                    gone += case.is_gone
            if not many_are_gone(gone, len(names)):
                return 0
        verification = yield from self.verify(departed=False)
        return verification.counts["deleted_targets"] if verification.many_gone else 0

    def _rename_when_quiet(self, watch: Watch, quiet_for: float) -> Generator[Event, None, Verification]:
        while True:
            quiet_since = time.monotonic()
            yield from self.copy("reconciling")
            while not (changed := watch.changed()) and (left := quiet_since + quiet_for - time.monotonic()) > 0:
                yield Pause(min(_POLL, left), f"until the source has been unchanged for {format_duration(quiet_for)}")
            if changed:
                yield Pause(_POLL, "until old code stops writing to the source")
                continue
            verification = yield from self.verify()
            if watch.changed():
                continue
            yield from verification.findings()
            verification.require_complete()
            if self._rename(watch):
                return verification

    def _rename(self, watch: Watch) -> bool:
        """False if the source has changed since it was verified."""
        self.require_renamable()
        self._journal.enter("cutting")
        self._renaming = True
        try:
            reply = watch.rename_unless_changed(self._retired)
        except Refused as refusal:
            if refusal.code != "OOM":
                raise
            # Over maxmemory, Redis 7.0 and earlier refuse a transaction.
            reply = self._keyspace.call("RENAMENX", self._key, self._retired)
        if reply != 1:
            self._journal.enter("copying")
        if reply == 0:
            raise self._name_taken()
        return reply == 1

    def _name_taken(self) -> Failure:
        return Failure(f"{show(self._retired)} exists, and is not from this split; rename or delete it first")

    def _warn_of_expiry(self, source: Source) -> Iterator[Finding]:
        if source.expires_at:
            left = max(0, source.expires_at - self._keyspace.primaries[0].now_ms()) // 1000
            message = f"the targets have its TTL, and expire in {format_duration(left)} unless new code renews them"
            yield Finding("targets-expire", "warning", show(self._key), message)


def confirm_replicas(keyspace: Keyspace) -> None:
    """Wait until the replicas have all that their primaries hold now, whoever wrote it."""
    for shard, primary in zip(keyspace.layout.shards, keyspace.primaries, strict=True):
        primary.info("server")  # this fails if it has restarted since we looked
        ReplicaConfirmation(primary, [keyspace.server(host) for host in shard.replicas]).wait()
