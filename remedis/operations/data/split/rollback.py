"""Going back to the source, and listing what it lacks."""

from collections.abc import Iterator, Sequence

from remedis.core.errors import Failure
from remedis.core.globs import escape_glob
from remedis.core.results import Change, Finding
from remedis.core.text import count, show
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Progress, Summary, Tally
from remedis.framework.steps import Actions
from remedis.operations.data.split.carry_back import CarryBack, not_compared
from remedis.operations.data.split.comparer import FieldState
from remedis.operations.data.split.copy import SplitStep
from remedis.operations.data.split.journal import SeenRows
from remedis.operations.data.split.lifetimes import with_changed_ttl
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.rules import UNKNOWN, Row, Verdict
from remedis.operations.data.split.source import Source
from remedis.toolkit.keys.reading.elements import ElementReader
from remedis.toolkit.keys.selection.selector import scanning
from remedis.toolkit.keys.transfer.whole_key import outlives


def plan_rollback(split: SplitRun, context: PlanContext, *, carry_back: bool) -> Actions:
    """Yield the step that rolls back. With `carry_back`, first yield the findings of `CarryBack.forecast`.

    Warn if the retired source has been given a TTL, since it keeps that under its old name.
    """
    if split.stages.retired and outlives(split.journal.about.expires_at, *split.keyspace.expiries([split.retired_key])):
        message = "it keeps the TTL that it got after the cutover, so remove or extend that if it must last"
        yield Finding("ttl-not-carried", "warning", show(split.key), message)
    if context.run.check:  # a real rollback looks when it ends
        yield from split.stages.missing_source()
    changes = 0
    if carry_back and context.may_read_keys:
        changes = yield from CarryBack(split, split.stages.source_key).forecast()
    yield RollBack(split, carry_back=carry_back, to_carry_back=changes).as_step()


class RollBack(SplitStep):
    """Gives the source its name back. The targets stay until the cleanup."""

    def __init__(self, split: SplitRun, *, carry_back: bool, to_carry_back: int = 0) -> None:
        """Prepare the rollback. With `carry_back`, it also writes the targets' changes into the source.

        `to_carry_back` is the forecast number of such fields, for the report.
        """
        super().__init__(split)
        self._carry_back = carry_back
        self._to_carry_back = to_carry_back
        self._comparer = split.comparer
        self._keyspace = split.keyspace
        self._layout = split.layout
        self._journal = split.journal
        self._key = split.key
        self._retired = split.retired_key

    def effects(self) -> Sequence[Effect]:
        """Return the rename or the change of stage, if one is still due, and the fields that are carried back."""
        if not self._to_carry_back:
            return self._going_back()
        carried = Change(show(self._key), None, self._to_carry_back, "fields carried back")
        return [*self._going_back(), carried, Tally(carried_back=self._to_carry_back)]

    def _going_back(self) -> list[Effect]:
        """Return the change for the report: the source gets its name back, or else the split becomes rolled back.

        The list is empty if the split is rolled back already.
        """
        if self._split.stages.retired:
            return [Change(show(self._key), f"retired as {show(self._retired)}", "the source")]
        if self._journal.about.stage != "rolled-back":
            return [Change(f"split of {show(self._key)}", "under way", "rolled back")]
        return []

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Rename the source back if it is retired, wait for the replicas, and set the journal's stage to "rolled-back".

        After a hand-over, also record the dual writes in the journal. Then carry back or list what others have written
        to the targets. Warn of TTLs that the application has changed on the targets. A missing source is critical.
        """
        effects = self._going_back()
        self._comparer.read_lead()
        if self._split.stages.retired:
            context.session.require_fenced()
            self._rename_back(context)
        yield from effects
        self._split.confirm_replicas()
        handed_over = self._comparer.open(self._key) if self._comparer.lead == "targets" else None
        self._journal.enter("rolled-back")
        if handed_over:
            yield from self._note_dual_writes(handed_over)
        self._comparer.read_lead()
        if self._carry_back and self._keyspace.call("EXISTS", self._key):
            yield from CarryBack(self._split, self._key).run(context.keyspace)
            yield from self._changed_ttls()
            return
        yield from self._changed_ttls()
        written = 0
        self._comparer.problems.clear()
        for event in self._written_since():
            written += isinstance(event, Finding)
            yield event
        yield from not_compared(self._split, "warning")
        if self._keyspace.call("EXISTS", self._key):
            yield Summary(f"the source is in place; {count(written, 'target')} written by others")
        else:
            yield from self._split.stages.missing_source()
            yield Summary("the split is rolled back, but the source is gone")

    def _note_dual_writes(self, source: Source) -> Iterator[Progress]:
        """Journal the fields that the application has written alike to the source and the target keys. Yield progress.

        Old code's later writes can then be told from those. A field that has changed in the source alone is journalled
        as a conflict, since its target may be the newer.
        """
        rows: dict[bytes, Row | None] = {}
        for state in self._comparer.compare_all(source, "looking at the source"):
            if isinstance(state, Progress):
                self._journal.put(rows)
                rows = {}
                yield state
            elif isinstance(state, FieldState) and state.verdict is Verdict.AGREED:
                rows[state.name] = None if state.value is None else state.wanted
            elif isinstance(state, FieldState) and state.verdict is Verdict.WRITE and not state.matches:
                rows[state.name] = Row(UNKNOWN, UNKNOWN, UNKNOWN)

    def _rename_back(self, context: ApplyContext) -> None:
        """Set the journal's stage to "rolling-back", and give the retired source its name back.

        If a key of that name exists again, set the stage back to "cut" and raise Failure.
        """
        self._journal.enter("rolling-back")
        if not context.keyspace.call("RENAMENX", self._retired, self._key):
            self._journal.enter("cut")
            aside = context.command("delete", key=self._key, archive="recreated.ndjson", db=self._keyspace.db or None)
            raise Failure(
                f"old code has created {show(self._key)} again, and a rollback would overwrite it. Save it with "
                f"`{aside}`, roll back, and then `restore --merge` that file."
            )

    def _changed_ttls(self) -> Iterator[Finding | Progress]:
        """Yield progress, and one warning if any targets have other TTLs than remedis gave them.

        A rollback does not carry those TTLs into the source.
        """
        changed = 0
        example = b""
        for names in SeenRows(self._journal).unseen():
            states = [state for state in self._comparer.compare(names, {}) if isinstance(state, FieldState)]
            fields = with_changed_ttl(self._comparer, states)
            changed += len(fields)
            example = example or next(iter(fields), b"")
            yield Progress("looking at the targets' TTLs")
        if changed:
            message = (
                f"the application has changed the TTL of {count(changed, 'target')}, such as that of {show(example)}. "
                "The source expires as before, so renew its TTLs now if it must last"
            )
            yield Finding("ttl-not-carried", "warning", show(self._key), message)

    def _written_since(self) -> Iterator[Finding | Progress]:
        """Yield a warning for each target that someone else has written or deleted since remedis last wrote it.

        Then scan the keys that match --into, and warn of each that holds data which the journal does not know, however
        old it is. Yield progress too.
        """
        done = 0
        total = len(self._journal)
        for names in SeenRows(self._journal).unseen():
            # Judged as if its field had left the source, an untouched target gets the verdict WRITE.
            for state in self._comparer.compare(names, {}):
                if isinstance(state, FieldState) and state.row and state.verdict is not Verdict.WRITE:
                    deed = "deleted" if state.held is None else "written"
                    message = f"the application has {deed} it; the source lacks that"
                    yield Finding("written-since", "warning", show(state.cell.place.key), message)
            done += len(names)
            yield Progress("looking at the targets", done, total, "fields")
        for page in self._keyspace.scan(escape_glob(self._layout.head) + b"*" + escape_glob(self._layout.tail)):
            for key in self._not_only_ours([key for key in page.keys if key not in (self._key, self._retired)]):
                yield Finding("written-since", "warning", show(key), "it holds data that remedis did not write")
            yield scanning(page)

    def _not_only_ours(self, keys: list[bytes]) -> list[bytes]:
        """Return those of these target keys that remedis did not make, or that hold fields unknown to the journal."""
        if self._layout.shares_keys:
            owned = self._journal.owned(keys)
            return [key for key in keys if key not in owned or self._has_other_fields(key)]
        known = self._journal.rows(list(map(self._variable_part, keys)))
        return [key for key in keys if self._variable_part(key) not in known]

    def _has_other_fields(self, key: bytes) -> bool:
        """Scan a shared target key, and return whether it has a field that the journal does not know.

        A key of another type than the source gives True.
        """
        if self._keyspace.call("TYPE", key) != self._layout.type.encode():
            return True
        prefix = self._variable_part(key) + self._layout.separator if self._layout.kind == "prefix" else b""
        for page in ElementReader(self._keyspace, self._comparer.values, self._layout.type).pages(key):
            names = list({prefix + inner for inner, _ in page})
            if len(self._journal.rows(names)) < len(names):
                return True
        return False

    def _variable_part(self, key: bytes) -> bytes:
        """Return the part of a target's name that stands for the * of --into."""
        return key[len(self._layout.head) : len(key) - len(self._layout.tail)]
