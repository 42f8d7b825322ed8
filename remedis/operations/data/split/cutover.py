"""The step that retires the source, once it is quiet and its targets are verified."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

from remedis.core.errors import Failure
from remedis.core.results import Change, Finding
from remedis.core.text import count, show
from remedis.core.units import format_duration
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Pause, Summary, Tally
from remedis.keyspace.keyspace import Keyspace
from remedis.keyspace.transaction import NoAtomicWrite
from remedis.operations.data.split.copy import POLL, SplitStep
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.source import Source, SourceWatch
from remedis.operations.data.split.usage import LOOK, look_at_usage
from remedis.operations.data.split.verification import Verification


class CutOver(SplitStep):
    """Rename the source aside. Where the server allows, only if nobody has written it since it was verified."""

    def __init__(self, split: SplitRun, quiet_for: float, pending: Sequence[Effect]) -> None:
        """Set up the step, and the change that reports the source's rename.

        The source must stay unchanged for `quiet_for` seconds before it is renamed. `pending` are the forecast effects
        of the copy that comes first.
        """
        super().__init__(split, pending)
        self._quiet_for = quiet_for
        self._renamed = Change(show(split.key), "the source", f"renamed to {show(split.retired_key)}")
        self._renaming = False  # a rename has been sent, and not yet reported

    def effects(self) -> Sequence[Effect]:
        """Return the changes for the plan: the pending writes to the targets, and the rename of the source.

        If a cutover was cut off after its rename, its completion is listed in place of the rename.
        """
        if not self._split.stages.retired:
            return [*self._effects, self._renamed]
        if self._split.journal.about.stage == "cutting":
            return [*self._effects, Change(f"split of {show(self._split.key)}", "cut off", "cut over")]
        return self._effects

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Rename the source aside once it is quiet, carry over late writes, and verify the targets.

        Raise Failure if they cannot replace the source, or if a client still reads the source of a dual-write split.
        The journal's stage becomes "cut". If `verify` had passed without seeing a dual write, the targets are first
        recorded as the truth. Yield the changes, the findings and a summary. A finished cutover that is run again
        deletes no target, since a field can expire in the retired source while new code renews its target.
        """
        self._split.stages.catch_up()
        verification = None
        unfinished = self._split.journal.about.stage != "cut"
        if self._split.comparer.lead == "unproven":
            self._split.journal.marks.set("presumed", True)
            self._split.journal.marks.set("lead", "targets")
        if not self._split.stages.retired:
            self._split.require_renamable()
            yield from self._require_no_readers(context)
            with closing(SourceWatch(context.keyspace, self._split.key)) as watch:
                verification = yield from self._rename_when_quiet(context, watch, self._quiet_for)
        if has_renamed := self._renaming:
            self._renaming = False
            yield self._renamed
        self._split.confirm_replicas()
        # Where the rename could not be made conditional, a write may have slipped in before it.
        for event in self.copy(context, "checking for late writes", delete=unfinished):
            if isinstance(event, Tally | Finding):
                verification = None
            yield event
        self._split.journal.enter("cut")
        verification = verification or (yield from self._split.verify(departed=unfinished))
        if has_renamed:  # else the plan has looked
            yield from self._split.stages.recreated_source("critical")
        yield from verification.findings()
        verification.require_complete()
        yield from self._warn_of_expiry(verification.source)
        yield Tally(verified=verification.counts["verified"])
        yield Summary(f"{verification.describe()}; the source is retired as {show(self._split.retired_key)}")

    def _require_no_readers(self, context: ApplyContext) -> Iterator[Event]:
        """Raise Failure if a client still reads the source of a dual-write split. Warn if that cannot be checked.

        In a rolling deploy, code that still reads the source would find nothing from the rename on.
        With --prefer target, readers are only a warning.
        """
        if not self._split.journal.about.dual_write:
            return
        usage = yield from look_at_usage(context, self._split.key)
        if usage is None:
            message = "whether any code still reads it was not checked, since MONITOR or CLIENT LIST is not allowed"
            yield Finding("not-checked", "warning", show(self._split.key), message)
        elif usage.reads and self._split.prefer == "target":
            message = (
                f"had {count(usage.reads, 'read')} in {format_duration(LOOK)}. Such readers find nothing from now on"
            )
            yield Finding("source-in-use", "warning", show(self._split.key), message)
        elif usage.reads:
            raise Failure(
                f"{show(self._split.key)} stays in place: it had {count(usage.reads, 'read')} in "
                f"{format_duration(LOOK)}. "
                "Finish the deploy that moves the reads. If these do not matter, add --prefer target."
            )

    def _rename_when_quiet(
        self, context: ApplyContext, watch: SourceWatch, quiet_for: float
    ) -> Generator[Event, None, Verification]:
        """Copy until the source has been unchanged for `quiet_for` seconds, then verify it and rename it.

        Return the Verification. Raise Failure if the targets differ, or many are gone.
        """
        while True:
            quiet_since = time.monotonic()
            yield from self.copy(context, "reconciling")
            while not (changed := watch.changed()) and (left := quiet_since + quiet_for - time.monotonic()) > 0:
                yield Pause(min(POLL, left), f"until the source has been unchanged for {format_duration(quiet_for)}")
            if changed:
                yield Pause(POLL, "until old code stops writing to the source")
                continue
            verification = yield from self._split.verify()
            if watch.changed():
                continue
            yield from verification.findings()
            verification.require_complete()
            if self._rename(context.keyspace, watch):
                return verification

    def _rename(self, keyspace: Keyspace, watch: SourceWatch) -> bool:
        """Rename the source to its retired name and return True, or return False if `watch` shows that it changed.

        The journal records the attempt first. Raise Failure if that name is taken, or the source is gone.
        """
        self._split.require_renamable()
        self._split.journal.enter("cutting")
        self._renaming = True
        try:
            reply = watch.rename_unless_changed(self._split.retired_key)
        except NoAtomicWrite:
            # Over maxmemory, Redis 7.0 and earlier refuse a transaction.
            reply = keyspace.call("RENAMENX", self._split.key, self._split.retired_key)
        if reply != 1:
            self._split.journal.enter("copying")
        if reply == 0:
            raise self._split.name_taken()
        return reply == 1

    def _warn_of_expiry(self, source: Source) -> Iterator[Finding]:
        """Yield a warning that says when the targets expire, if the source has a TTL. They have got that TTL too."""
        if source.expires_at:
            left = max(0, source.expires_at - self._split.keyspace.primaries[0].now_ms()) // 1000
            message = f"the targets have its TTL, and expire in {format_duration(left)} unless new code renews them"
            yield Finding("targets-expire", "warning", show(self._split.key), message)
