"""The `split` task: its options, and which phase runs."""

from collections.abc import Callable, Generator, Iterator, Mapping
from functools import cached_property, partial
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from remedis.errors import Failure
from remedis.operations.base import Target
from remedis.operations.events import Effect, Event, Step, Summary, Tally
from remedis.operations.headroom import Memory
from remedis.operations.keys import DatabaseOperation
from remedis.operations.split.cleanup import Cleanup
from remedis.operations.split.examiner import Examiner
from remedis.operations.split.forecast import Forecast
from remedis.operations.split.journal import About, Journal, open_journal
from remedis.operations.split.layouts import Kind, Layout, fingerprint, retired_name
from remedis.operations.split.limits import DeletionLimit
from remedis.operations.split.phases import Phases
from remedis.operations.split.reconciler import Preference, Reconciler
from remedis.operations.split.rollback import Rollback
from remedis.operations.split.source import require_hash
from remedis.operations.split.stages import Stages
from remedis.options import Duration, Glob, Metavar, Name, Positive, as_typed, flag
from remedis.results import Change, Finding, Severity
from remedis.text import count, parse_name, show

Phase = Literal["copy", "follow", "verify", "cutover", "rollback", "cleanup"]
Work = Callable[[], Iterator[Event]]


class Split(DatabaseOperation[Work]):
    """Split a big hash into many keys while the application writes to it.

    The phases are copy, follow, verify, cutover and cleanup; rollback goes back. A journal in the state
    folder keeps the options, so after the first copy --key and --phase are enough.
    """

    example: ClassVar[str] = "remedis split --key user:profile:cache --into 'user:profile:*' --layout json --check"

    key: Name = Field(description="The hash to split.")
    into: Annotated[Glob, Metavar("PATTERN")] | None = Field(
        None, description="The targets' names. Its one * stands for the field, the prefix or the bucket's number."
    )
    layout: Kind | None = Field(
        None,
        description="json: each field's object becomes a hash. string: each field becomes a string. "
        "prefix: field 42:name becomes field name of key 42. buckets: N hashes, by the field's CRC32.",
    )
    separator: Annotated[Glob, Metavar("TEXT")] | None = Field(
        None, description="With --layout prefix: what ends the prefix (default: a colon)."
    )
    buckets: Positive | None = Field(None, description="With --layout buckets: how many hashes.")
    phase: Phase = Field("copy", description="What to do now.")
    quiet_for: Duration = Field(as_typed("10s"), description="How long the source must be unchanged before a cutover.")
    prefer: Preference | None = Field(
        None,
        description="Which side is right. source: overwrite the targets that remedis made, and delete or copy again "
        "many at once. target: keep every target as it is, even if many are gone.",
    )
    allow_stall: bool = Field(False, description="Also copy and read fields that are too big to be handled gently.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.into is not None and self.into.count(b"*") != 1:
            raise ValueError("--into needs exactly one *, as in 'user:profile:*'")
        if self.layout and (self.layout == "buckets") != (self.buckets is not None):
            raise ValueError("--layout buckets and --buckets N go together")
        if self.layout and self.layout != "prefix" and self.separator not in (None, b":"):
            raise ValueError("--separator goes with --layout prefix")
        return self

    @property
    def needs_confirmation(self) -> bool:
        return self.phase in ("cutover", "rollback", "cleanup") or self.prefer == "source"

    @property
    def reports(self) -> bool:
        return self.phase == "verify"

    @property
    def endless(self) -> bool:
        return self.phase == "follow"

    @property
    def lock_name(self) -> str | None:
        return None if self.phase == "verify" else f"split:{fingerprint(self.key) % 2**32:08x}"

    def plan(self, target: Target) -> Iterator[Step[Work] | Event]:
        read_only = target.run.check or self.phase == "verify"
        with open_journal(target, self.key, create=self._copies and not read_only, read_only=read_only) as journal:
            if journal.about.stage == "closed" and self.phase == "cleanup":
                yield from self._already_closed(target)
                return
            examiner = Examiner(target.keyspace, self._layout(journal, target), journal, allow_stall=self.allow_stall)
            stages = Stages(target, examiner.layout, journal)
            stages.catch_up()
            stages.require_order(self.phase)
            if stages.retired and target.keyspace.call("EXISTS", self.key):
                severity: Severity = "warning" if self.phase in ("cleanup", "rollback") else "critical"
                message = "old code has created it again since the cutover, and those writes reach no target"
                yield Finding("source-recreated", severity, show(self.key), message)
            if target.may_read_keys:
                yield from self._plan_phase(target, examiner, stages)
            else:
                yield from self._plan_without_reading(target, examiner, stages)
            yield from examiner.values.findings(show(self.key))

    def apply(self, work: Work, target: Target) -> Iterator[Event]:
        return work()

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        if check and self.phase in ("cutover", "rollback", "cleanup"):
            return f"ready for the {self.phase}"
        parts = []
        if done := _describe_writes(counts, check):
            parts.append(done)
        if self.phase == "cleanup":
            parts.append("the journal is closed")
        if left := counts["left_to_the_application"]:
            parts.append(f"{left:,} left to the application")
        said = "; ".join(parts) or "nothing to carry over"
        nouns = {"conflicts": "conflict", "misfits": "misfit", "lost": "lost target"}
        problems = [count(counts[name], noun) for name, noun in nouns.items() if counts[name]]
        return f"{said}, except for {' and '.join(problems)}" if problems else said

    @property
    def _copies(self) -> bool:
        return self.phase in ("copy", "follow")

    @cached_property
    def _given(self) -> dict[str, object]:
        names = {"into": self.into and show(self.into), "separator": self.separator and show(self.separator)}
        return {
            name: value for name, value in {**names, "layout": self.layout, "buckets": self.buckets}.items() if value
        }

    def _layout(self, journal: Journal, target: Target) -> Layout:
        about = journal.about
        if about.stage in ("new", "closed"):
            if not self._copies:
                raise Failure(
                    f"{target.run.state.folder} has no journal of a split of {show(self.key)}. "
                    "Start with --phase copy, or point --state-dir at the folder that the copy used."
                )
            if not (self.into and self.layout):
                raise Failure("a new split needs --into and --layout")
            if not target.keyspace.call("EXISTS", self.key):
                raise Failure(f"there is no key {show(self.key)}")
            about = journal.about = About(
                options={"separator": ":", "buckets": 0, **self._given}, identity=about.identity
            )
        for name, value in self._given.items():
            if value != about.options[name]:
                raise Failure(
                    f"this split was begun with {flag(name)} {about.options[name]}. Use that, "
                    "or end it with --phase rollback and --phase cleanup before you begin another."
                )
        head, _, tail = parse_name(about.options["into"]).partition(b"*")
        separator, buckets = parse_name(about.options["separator"]), about.options["buckets"]
        return Layout(about.options["layout"], self.key, head, tail, separator, buckets, retired_name(self.key))

    def _plan_phase(self, target: Target, examiner: Examiner, stages: Stages) -> Iterator[Step[Work] | Event]:
        limit = DeletionLimit(target, examiner.journal, approved=self.prefer == "source")
        reconciler = Reconciler(examiner, limit, self.prefer)
        phases = Phases(reconciler, stages)
        if self.phase == "verify":
            yield from _verify(phases)
            return
        cleanup = Cleanup(target, reconciler, phases, stages, allow_stall=self.allow_stall)
        effects: list[Effect] = []
        if self._needs_forecast(target):
            effects += yield from self._forecast(reconciler, phases, stages)
        if target.run.check and self.phase == "cleanup":
            yield from cleanup.foresee()
        if target.run.check:
            effects += self._phase_effects(examiner, stages)
        works: dict[Phase, Work] = {
            "copy": phases.copy,
            "follow": phases.follow,
            "cutover": partial(phases.cutover, self.quiet_for),
            "rollback": Rollback(target, examiner, stages).run,
            "cleanup": cleanup.run,
        }
        yield Step(works[self.phase], effects)
        if not target.run.check:
            problems = examiner.problems
            yield Tally(fields=len(examiner.journal), conflicts=problems["conflicts"], misfits=problems["misfits"])
            if problems["lost"]:
                yield Tally(lost=problems["lost"])

    def _plan_without_reading(self, target: Target, examiner: Examiner, stages: Stages) -> Iterator[Step[Work] | Event]:
        """Even HLEN would reset the source's idle time, so this tells only which keys would be written."""
        require_hash(target.keyspace, stages.source_key)
        yield target.keys_not_read()
        effects = list(self._phase_effects(examiner, stages))
        if self._copies:
            effects.append(Change(show(examiner.layout.pattern), None, "the source's fields, where they differ"))
        yield Step(lambda: iter(()), effects)
        yield Summary(f"would run --phase {self.phase}; the fields and their targets were not read")

    def _needs_forecast(self, target: Target) -> bool:
        if target.run.check:
            return self._copies or self.phase == "cutover"
        return self._copies and any(Memory.of(server).limit for server in target.keyspace.primaries)

    def _forecast(self, reconciler: Reconciler, phases: Phases, stages: Stages) -> Generator[Event, None, list[Effect]]:
        if self.phase == "cutover" and not stages.retired:
            phases.require_renamable()
        forecast = Forecast(reconciler, phases.source())
        yield from forecast.run()
        yield from forecast.tables()
        forecast.require_room()
        if self.phase == "cutover":
            forecast.require_ready_for_cutover()
        counts = forecast.counts
        if pending := counts["created"] + counts["updated"] + counts["deleted"]:
            return [
                Change(show(reconciler.examiner.layout.pattern), None, pending, "fields carried over"),
                Tally(counts),
            ]
        return []

    def _phase_effects(self, examiner: Examiner, stages: Stages) -> Iterator[Effect]:
        journal, layout = examiner.journal, examiner.layout
        key, retired = show(self.key), show(layout.retired)
        if self.phase == "cutover" and not stages.retired:
            yield Change(key, "the source", f"renamed to {retired}")
        elif self.phase == "cutover" and journal.about.stage == "cutting":
            yield Change(f"split of {key}", "cut off", "cut over")
        elif self.phase == "rollback" and stages.retired:
            yield Change(key, f"retired as {retired}", "the source")
        elif self.phase == "rollback" and journal.about.stage != "rolled-back":
            yield Change(f"split of {key}", "under way", "rolled back")
        elif self.phase == "cleanup":
            if stages.retired:
                yield Change(retired, "the retired source", None)
            elif journal.about.stage == "rolled-back":
                yield Change(show(layout.pattern), f"those of our {len(journal):,} that are untouched", None)
            yield Change(f"journal of {key}", "open", "closed")

    def _already_closed(self, target: Target) -> Iterator[Event]:
        if target.keyspace.call("EXISTS", retired := retired_name(self.key)):
            message = "it is back, as after a restart from an older dump; check the targets before you delete it"
            yield Finding("source-returned", "warning", show(retired), message)
        yield Summary("this split is finished, and its journal is closed")


def _verify(phases: Phases) -> Iterator[Event]:
    verification = yield from phases.verify()
    yield from verification.findings()
    yield Tally(verification.counts)
    yield Summary(f"{count(verification.counts['differences'], 'difference')}; {verification.describe()}")


def _describe_writes(counts: Mapping[str, int], check: bool) -> str:
    verbs = {"created": "create", "updated": "update", "deleted": "delete"}
    done = ", ".join(f"{verb if check else past} {counts[past]:,}" for past, verb in verbs.items() if counts[past])
    if not done:
        return ""
    said = f"would {done} of the targets" if check else f"{done} of the targets"
    if counts["keys"] not in (0, counts["created"]):
        said += f", in {count(counts['keys'], 'new key')}"
    return said
