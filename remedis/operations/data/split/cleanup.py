"""Removing the copy that is no longer needed, once the other has been seen on the primaries and their replicas."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

from remedis.archive.format import Batch
from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change, Finding
from remedis.core.text import count, parse_name, show
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Event, Progress, Step, Summary, Tally
from remedis.framework.operation import PlanAgain
from remedis.framework.steps import Action, Actions
from remedis.operations.data.split.comparer import FieldState
from remedis.operations.data.split.copy import CopyFields, SplitStep
from remedis.operations.data.split.journal import SeenRows, other_splits
from remedis.operations.data.split.lifetimes import expiring_early, with_changed_ttl
from remedis.operations.data.split.limits import is_mass_deletion
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.rules import Verdict
from remedis.operations.data.split.source import Fields, Source
from remedis.operations.data.split.verification import Verification
from remedis.server.pacing import MAX_BATCH_BYTES
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS
from remedis.toolkit.keys.removal.archiving import Archiver
from remedis.toolkit.keys.removal.remover import BatchRemover
from remedis.toolkit.keys.removal.scanned import ScanRemoval
from remedis.toolkit.keys.sizing.sizer import FREED_AT_ONCE
from remedis.toolkit.keys.transfer.whole_key import outlives


def plan_cleanup(split: SplitRun, context: PlanContext) -> Actions:
    """Yield the steps that remove the copy which a split no longer needs, and then close its journal.

    After a cutover the retired source goes, and after a rollback the targets that only we have written.
    Raise Failure if what is to go may be the last copy of the data, or redis_protect covers the retired source.
    """
    if split.journal.about.stage == "rolled-back":
        split.approval.require_removal(split.layout.pattern)
        yield from _require_own_targets(split, context)
        keep_last_copies, length = False, 0
        if context.may_read_keys:
            length = split.keyspace.call(LENGTH_COMMANDS[split.layout.type], split.key)
            keep_last_copies = yield from _require_source(split)
        yield RemoveTargets(split, length, keep_last_copies=keep_last_copies).as_step()
    elif split.stages.retired:
        if context.protects(split.retired_key):
            raise Failure(f"redis_protect covers {show(split.retired_key)}, so it is not removed")
        split.approval.require_removal(split.retired_key)
        verification = None
        if context.may_read_keys:
            verification = yield from _require_targets(split, check=context.run.check)
        yield RemoveRetiredSource(split, verification).as_step()
    else:
        yield Finding("source-gone", "info", show(split.retired_key), "it was gone already, so nothing was verified")
    yield CloseJournal(split, [Change(f"journal of {show(split.key)}", "open", "closed")]).as_step()


def _require_own_targets(split: SplitRun, context: PlanContext) -> Iterator[Progress]:
    """Raise Failure if the --into pattern of another key's split matches a target, unless --prefer source is given.

    That split may rely on our targets, since it counts a target that already has its value as copied.
    """
    others = (other for other in other_splits(context, split.key) if other.stage not in ("new", "rolled-back"))
    patterns = {parse_name(other.options["into"]) for other in others}
    if split.prefer == "source" or not patterns:
        return
    layout = replace(split.layout, protected=None)
    for names in SeenRows(split.journal).unseen():
        keys = {layout.place(name).key for name in names}
        for pattern in patterns:
            head, _, tail = pattern.partition(b"*")
            if any(key.startswith(head) and key[len(head) :].endswith(tail) for key in keys):
                raise Failure(
                    f"another key was split into {show(pattern)} too, and these targets may be its only copy. "
                    "If the two keys have no target in common, add --prefer source"
                )
        yield Progress("looking for targets of other splits")


def _require_targets(split: SplitRun, *, check: bool) -> Generator[Step[Action] | Event, None, Verification]:
    """Verify the targets and return the Verification. Raise Failure unless they can replace the retired source.

    --prefer source yields a copy step first. Differences are only warnings with --prefer target, and with
    --prefer source in a --check run (`check`), which has copied nothing.
    """
    if split.prefer == "source":
        yield CopyFields(split).as_step()
    verification = yield from split.verify(departed=False)
    if split.prefer == "target":
        split.approval.require_targets(verification.counts["deleted_targets"], verification.source.length)
    if split.prefer == "target" or (split.prefer == "source" and check):  # a check has copied nothing
        yield from verification.findings("warning")
        return verification
    yield from verification.findings()
    if differences := verification.counts["differences"]:
        raise Failure(
            f"{show(split.retired_key)} stays in place, because of {count(differences, 'difference')}. "
            "--prefer source carries them over first, and --prefer target accepts the targets as they are."
        )
    verification.require_complete()
    return verification


def _require_source(split: SplitRun) -> Generator[Progress, None, bool]:
    """Raise Failure if the source lacks many of the copied fields, unless --prefer is given.

    Return whether to keep the targets of fields that the source lacks. That is True only with --prefer target.
    """
    if prefer := split.prefer:
        return prefer == "target"
    source = split.comparer.open(split.key)
    lacking = 0
    for journalled in SeenRows(split.journal).unseen():
        for names, fields in source.read(journalled):
            lacking += len(names) - len(fields)
            yield Progress("looking at the source")
    total = max(split.journal.about.most_fields, len(split.journal))
    if is_mass_deletion(lacking, total) or (lacking and not source.length):
        raise Failure(
            f"{show(split.key)} lacks {lacking:,} of the fields that were copied, so their targets may be the "
            "last copy. --prefer target keeps those, and --prefer source removes them too."
        )
    return False


@dataclass
class _Attempts:
    """How often one job has asked the replicas to confirm, in vain."""

    failed: int = 0


def _confirm_replicas(split: SplitRun, context: PlanContext) -> None:
    """Wait until the replicas have caught up. If they do not, raise TransientError, or Failure at the job's second try.

    Trying for longer would only wait until the primary gives up on the replica, and then go on without it.
    """
    try:
        split.confirm_replicas()
    except TransientError as fault:
        attempts = context.job.kept(_Attempts)
        attempts.failed += 1
        if attempts.failed > 1:
            raise Failure(f"{fault}, so the cleanup stops; run it again when the replicas are in sync") from None
        raise


def _save_last_copies(split: SplitRun, verification: Verification, context: ApplyContext) -> Iterator[Event]:
    """Archive in the state folder the source's fields that have no target or would outlive it, and warn of that.

    Nothing shows whether the application wants those targets gone.
    """
    source = verification.source
    state = context.run.state
    path = state.folder / "split" / f"{state.run_id}.ndjson"
    saved = []
    if names := verification.without_target:
        saved.append(f"{count(len(names), 'field')} without a target, such as {show(names[0])},")
    if verification.expire_early:
        saved.append(f"{count(verification.expire_early, 'field')} with a target that expires early")
    if not saved:
        return
    archiver = Archiver(context, path, "split")
    for fields in _last_copies(split, verification):
        items = [name if split.layout.type == "set" else [name, value] for name, (value, _) in fields.items()]
        if items:
            archiver.save_copy(Batch(source.key, split.layout.type, source.length, items))
        yield Progress("saving the fields that have no lasting target")
    yield Finding("last-copies-saved", "warning", show(source.key), f"saved {' and '.join(saved)} in {path}")


def _last_copies(split: SplitRun, verification: Verification) -> Iterator[Fields]:
    """Yield, a page at a time, the source's fields that have no target or would outlive it.

    Of those without a target, only the first 1,000 come, since `verification` keeps no more names.
    """
    for _, fields in verification.source.read(verification.without_target):
        yield fields
    if verification.expire_early:  # they may be all the fields, so their names were not kept
        for page in verification.source.pages():
            states = [state for state in split.comparer.compare(list(page), page) if isinstance(state, FieldState)]
            yield {state.name: page[state.name] for state in expiring_early(split.comparer, states)}


class RemoveRetiredSource(SplitStep):
    """Remove the retired source, whose targets the plan has just verified."""

    def __init__(self, split: SplitRun, verification: Verification | None) -> None:
        """Set up the step, with the one change that the plan shows for it: the retired source is deleted.

        That change names the source's type and number of fields if there is a `verification`, which is this plan's
        comparison of the source with its targets. It is None only in a --check run that may not read keys.
        """
        what = (
            f"{split.layout.type} of {count(verification.source.length, 'field')}"
            if verification
            else "the retired source"
        )
        super().__init__(split, [Change(show(split.retired_key), what, None)])
        self._verification = verification
        self._tried = False

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait for the replicas, remove the retired source, and yield the changes and a summary.

        Unless --prefer target is given, first archive the fields that have no target or would outlive it.
        On a retry after a fault, raise PlanAgain so that the targets are verified again.
        """
        split, verification = self._split, self._verification
        assert verification  # only a check goes without
        if self._tried and split.stages.retired:
            raise PlanAgain  # the fault may have cost targets, so they are verified again
        if not self._tried:
            self._tried = True
            _confirm_replicas(split, context)
            if split.prefer != "target":
                yield from _save_last_copies(split, verification, context)
            if not (yield from self._remove(context, verification.source)):
                return
        yield from self._effects
        yield Tally(verified=verification.counts["verified"])
        yield Summary(f"{verification.describe()}; the retired source is removed, and the journal is closed")

    def _remove(self, context: ApplyContext, source: Source) -> Generator[Event, None, bool]:
        """Delete the retired source by UNLINK or in batches. Return True, or False if UNLINK found it gone already.

        Batches are for a server without UNLINK, and for a key of few but big fields. The journal then enters the stage
        "cleaning" first, which rules out a rollback. Yield progress, and raise Failure if a part of the key stays.
        """
        keyspace = context.keyspace
        key = source.key
        length = source.length
        few_but_big = length <= FREED_AT_ONCE and source.bytes_scanned > MAX_BATCH_BYTES
        if keyspace.offers("unlink") and not few_but_big:
            return bool(keyspace.call("UNLINK", key))
        self._split.journal.enter("cleaning")  # half a source must not be rolled back to
        removal = ScanRemoval(key, self._split.layout.type, length, length, keyspace, whole=True)
        for _ in BatchRemover(context, None, None, allow_stall=self._split.allow_stall).remove([removal], keyspace):
            yield Progress("removing the retired source", removal.removed, length, "fields")
        yield from removal.findings
        if keyspace.call("EXISTS", key):
            raise Failure(f"{show(key)} is only partly removed; run --phase cleanup again")
        return True


class RemoveTargets(SplitStep):
    """Remove the targets that nobody else has written. With `keep_last_copies`, those that the source lacks stay."""

    def __init__(self, split: SplitRun, source_length: int, *, keep_last_copies: bool) -> None:
        """Set up the step, with the one change that the plan shows for it: our untouched targets are deleted.

        `source_length` is the number of fields that the plan saw in the source.
        """
        ours = f"those of our {len(split.journal):,} that are untouched"
        super().__init__(split, [Change(show(split.layout.pattern), ours, None)])
        self._keep_last_copies = keep_last_copies
        self._planned_length = source_length

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait for the replicas, delete the targets that are as the split wrote them, and yield the changes and counts.

        Warn of targets that stay because redis_protect covers them, or the application has extended their TTLs. Raise
        PlanAgain if the source has shrunk by half since the plan, and Failure if it loses many fields meanwhile.
        """
        split = self._split
        reconciler = self.reconciler(context)
        source = split.comparer.open(split.key)
        if source.length < self._planned_length // 2:
            raise PlanAgain  # the targets may be the last copy by now
        _confirm_replicas(split, context)
        done = 0
        total = len(split.journal)
        for journalled in SeenRows(split.journal).unseen():
            for names, fields in source.read(journalled):
                reconciler.limit.require_intact(source)
                allowed = list(filterfalse(split.layout.is_protected, names))
                if protected := len(names) - len(allowed):
                    yield Tally(protected_targets=protected)
                    message = "the targets that redis_protect covers stay, and no later cleanup removes them"
                    yield Finding("protected", "warning", show(split.layout.pattern), message)
                # Judged as if its field had left the source, an untouched target gets the verdict WRITE.
                states = [state for state in split.comparer.compare(allowed, {}) if isinstance(state, FieldState)]
                yield from reconciler.count_unanswered(states)
                ours = [state for state in states if state.verdict is Verdict.WRITE]
                if self._keep_last_copies:
                    ours = [state for state in ours if state.name in fields]
                if split.prefer != "source" and (renewed := _renewed(split, ours, fields)):
                    ours = [state for state in ours if state.name not in renewed]
                    message = "targets stay that the application has made to outlive their fields in the source"
                    yield Finding("targets-renewed", "warning", show(split.layout.pattern), message)
                if left := sum(state.held is not None for state in states) - len(ours):
                    yield Tally(left_to_the_application=left)
                done += len(names)
                progress = Progress("removing our targets", done, total, "fields")
                yield from reconciler.write(ours, progress)
                yield progress


def _renewed(split: SplitRun, states: Sequence[FieldState], fields: Fields) -> set[bytes]:
    """Return the fields whose targets the application has given a longer life than they have in the source.

    `fields` has the source's values and expiry times. For a field that it lacks, the journal's expiry counts.
    """
    given = {state.name: state.row.expires_at for state in states if state.row and state.row.expires_at}
    changed = with_changed_ttl(split.comparer, [state for state in states if state.name in given])
    return {name for name, at in changed.items() if outlives(at, fields[name][1] if name in fields else given[name])}


class CloseJournal(SplitStep):
    """End the split."""

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Wait for the replicas, mark the split as closed, which erases the journal's rows, and yield that change."""
        context.keyspace.await_replicas()
        self._split.journal.enter("closed")
        yield from self._effects
