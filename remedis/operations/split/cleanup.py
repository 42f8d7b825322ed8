"""Removing the copy that is no longer needed, once the other has been seen on the primaries and their replicas."""

from collections.abc import Generator, Iterator

from remedis.errors import Disrupted, Failure
from remedis.operations.base import Target
from remedis.operations.events import Event, Progress, Summary, Tally
from remedis.operations.removal.scanned import ScanCut
from remedis.operations.removal.shredder import Shredder
from remedis.operations.split.examiner import Case
from remedis.operations.split.journal import Seen
from remedis.operations.split.limits import is_mass_deletion
from remedis.operations.split.phases import Phases, confirm_replicas
from remedis.operations.split.reconciler import Reconciler
from remedis.operations.split.rules import Verdict
from remedis.operations.split.source import Source
from remedis.operations.split.stages import Stages
from remedis.operations.split.verification import Verification
from remedis.results import Change, Finding
from remedis.server.pacing import MAX_BATCH_BYTES
from remedis.text import count, show

_FREED_AT_ONCE = 64  # UNLINK frees a hash of up to this many fields on the command thread


class Cleanup:
    """After a cutover it removes the retired source, and after a rollback the targets that only we have written."""

    def __init__(
        self, target: Target, reconciler: Reconciler, phases: Phases, stages: Stages, *, allow_stall: bool
    ) -> None:
        self._target = target
        self._reconciler = reconciler
        self._phases = phases
        self._stages = stages
        self._allow_stall = allow_stall
        self._examiner = examiner = reconciler.examiner
        self._keyspace, self._journal = examiner.keyspace, examiner.journal
        self._key, self._retired = examiner.layout.source, examiner.layout.retired
        self._removal: list[Event] = []  # what to report once the retired source is gone
        self._unconfirmed_before = False

    def foresee(self) -> Iterator[Event]:
        """For --check: stop where the real run would."""
        if self._journal.about.stage == "rolled-back":
            yield from self._require_source(self._examiner.open(self._key))
        elif self._stages.retired:
            verification = yield from self._phases.verify(departed=False)
            if self._reconciler.prefer == "source":
                yield from verification.findings("warning")
            else:
                yield from self._require_targets(verification)

    def run(self) -> Iterator[Event]:
        if self._journal.about.stage == "rolled-back":
            yield from self._remove_targets()
        elif self._stages.retired:
            yield from self._remove_retired()
        elif not self._removal:
            yield Finding("source-gone", "info", show(self._retired), "it was gone already, so nothing was verified")
        removal, self._removal = self._removal, []
        yield from removal
        self._keyspace.await_replicas()
        self._journal.enter("closed")
        yield Change(f"journal of {show(self._key)}", "open", "closed")

    def _remove_retired(self) -> Iterator[Event]:
        keyspace = self._keyspace
        if self._reconciler.prefer == "source":
            yield from self._phases.copy(delete=False)
        verification = yield from self._phases.verify(departed=False)
        yield from self._require_targets(verification)
        self._confirm_replicas()
        source = verification.source
        self._removal = self._removal or [
            Change(show(self._retired), f"hash of {count(source.length, 'field')}", None),
            Tally(verified=verification.counts["verified"]),
            Summary(f"{verification.describe()}; the retired source is removed, and the journal is closed"),
        ]
        few_but_big = source.length <= _FREED_AT_ONCE and source.bytes_scanned > MAX_BATCH_BYTES
        if few_but_big or not keyspace.offers("unlink"):
            yield from self._remove_in_batches(source.length)
        elif not keyspace.call("UNLINK", self._retired):
            self._removal = []  # it has expired, or someone else was quicker

    def _confirm_replicas(self) -> None:
        """Trying for longer would only wait until the primary gives up on the replica, and then go on without it."""
        try:
            confirm_replicas(self._keyspace)
        except Disrupted as fault:
            if self._unconfirmed_before:
                raise Failure(f"{fault}, so the cleanup stops; run it again when the replicas are in sync") from None
            self._unconfirmed_before = True
            raise

    def _require_targets(self, verification: Verification) -> Iterator[Finding]:
        if self._reconciler.prefer == "target":
            yield from verification.findings("warning")
            return
        yield from verification.findings()
        if differences := verification.counts["differences"]:
            raise Failure(
                f"{show(self._retired)} stays in place, because of {count(differences, 'difference')}. "
                "--prefer source carries them over first, and --prefer target accepts the targets as they are."
            )
        verification.require_complete()

    def _remove_in_batches(self, length: int) -> Iterator[Event]:
        self._journal.enter("cleaning")  # half a source must not be rolled back to
        cut = ScanCut(self._retired, "hash", length, length, self._keyspace, whole=True)
        for _ in Shredder(self._target, allow_stall=self._allow_stall).rounds([cut]):
            yield Progress("removing the retired source", cut.removed, length, "fields")
        yield from cut.findings
        if self._keyspace.call("EXISTS", self._retired):
            raise Failure(f"{show(self._retired)} is only partly removed; run --phase cleanup again")

    def _remove_targets(self) -> Iterator[Event]:
        source = self._examiner.open(self._key)
        keep_last_copies = yield from self._require_source(source)
        self._confirm_replicas()
        done, total = 0, len(self._journal)
        for journalled in Seen(self._journal).unseen():
            for names, fields in source.read(journalled):
                self._reconciler.limit.require_intact(source)
                # Judged as if its field had left the source, an untouched target gets the verdict WRITE.
                cases = [case for case in self._examiner.examine(names, {}) if isinstance(case, Case)]
                yield from self._reconciler.count_unanswered(cases)
                ours = [case for case in cases if case.verdict is Verdict.WRITE]
                if keep_last_copies:
                    ours = [case for case in ours if case.name in fields]
                if left := sum(case.held is not None for case in cases) - len(ours):
                    yield Tally(left_to_the_application=left)
                done += len(names)
                progress = Progress("removing our targets", done, total, "fields")
                yield from self._reconciler.write(ours, progress)
                yield progress

    def _require_source(self, source: Source) -> Generator[Progress, None, bool]:
        """Returns whether to keep the targets whose fields the source lacks."""
        if prefer := self._reconciler.prefer:
            return prefer == "target"
        lacking = 0
        for journalled in Seen(self._journal).unseen():
            for names, fields in source.read(journalled):
                lacking += len(names) - len(fields)
                yield Progress("looking at the source")
        total = max(self._journal.about.most_fields, len(self._journal))
        if is_mass_deletion(lacking, total) or (lacking and not source.length):
            raise Failure(
                f"{show(self._key)} lacks {lacking:,} of the fields that were copied, so their targets may be the "
                "last copy. --prefer target keeps those, and --prefer source removes them too."
            )
        return False
