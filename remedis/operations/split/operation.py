from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from remedis.errors import Failure
from remedis.operations.base import Target
from remedis.operations.events import Effect, Event, Step, Summary, Tally
from remedis.operations.headroom import Memory
from remedis.operations.keys import DatabaseOperation
from remedis.operations.split import survey
from remedis.operations.split.journal import About, Journal, open_journal
from remedis.operations.split.layouts import Kind, Layout, fingerprint, retired_name
from remedis.operations.split.phases import Phases
from remedis.operations.split.reconciler import Preference, Reconciler
from remedis.options import Duration, Glob, Metavar, Name, Positive, as_typed, flag
from remedis.results import Change, Finding
from remedis.text import count, parse_name, show

Phase = Literal["copy", "follow", "verify", "cutover", "rollback", "cleanup"]
Work = Callable[[], Iterator[Event]]

_AFTER_CUTOVER = "the cutover has been made; go on with --phase cleanup, or go back with --phase rollback"
_OUT_OF_ORDER = {
    ("cut", "copy"): _AFTER_CUTOVER,
    ("cut", "follow"): _AFTER_CUTOVER,
    ("cutting", "copy"): "a cutover was cut off; finish it with --phase cutover, or go back with --phase rollback",
    ("cutting", "follow"): "a cutover was cut off; finish it with --phase cutover, or go back with --phase rollback",
    ("cutting", "cleanup"): "a cutover was cut off; finish it with --phase cutover first",
    ("copying", "cleanup"): "the source is still in use; run --phase cutover first, or give up with --phase rollback",
    (
        "rolled-back",
        "cutover",
    ): "the split was rolled back; take it up again with --phase copy, or end it with --phase cleanup",
}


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
        None, description="Settle conflicts: overwrite the targets that remedis made, or keep every target as it is."
    )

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
        copying = self.phase in ("copy", "follow")
        with open_journal(target, self.key, create=copying and not target.run.check) as journal:
            if journal.about.stage == "closed" and self.phase == "cleanup":
                yield Summary("this split is finished and cleaned up")
                return
            reconciler = Reconciler(target.keyspace, self._layout(journal, target), journal, self.prefer)
            phases = Phases(target, reconciler, trust_emptiness=self.prefer == "source")
            self._check_order(journal.about, phases)
            _note_restarts(journal.about, target)
            if phases.retired and target.keyspace.call("EXISTS", self.key):
                message = "old code has created it again since the cutover, and those writes reach no target"
                yield Finding(
                    "source-recreated",
                    "warning" if self.phase in ("cleanup", "rollback") else "critical",
                    show(self.key),
                    message,
                )
            if self.phase == "verify":
                yield from self._verify(reconciler, phases)
                return
            effects: list[Effect] = []
            limited = any(Memory.of(server).limit for server in target.keyspace.primaries)
            if (target.run.check and self.phase not in ("rollback", "cleanup")) or (copying and limited):
                forecast = survey.Forecast(reconciler, phases.source())
                yield from forecast.run()
                yield from forecast.tables()
                forecast.require_room()
                problems = reconciler.problems
                blocking = problems["misfits"] + problems["conflicts"] * (not self.prefer)
                if blocking and self.phase == "cutover" and not phases.retired:
                    raise Failure(f"not ready for the cutover, because of {count(blocking, 'difference')}")
                effects += self._forecast_effects(forecast.counts, reconciler.layout)
            if target.run.check:
                effects += self._phase_effects(journal, phases, reconciler.layout)
            work = partial(phases.cutover, self.quiet_for) if self.phase == "cutover" else getattr(phases, self.phase)
            yield Step(work, effects)
            if not target.run.check:
                yield Tally(
                    fields=len(journal),
                    conflicts=reconciler.problems["conflicts"],
                    misfits=reconciler.problems["misfits"],
                )

    def apply(self, work: Work, target: Target) -> Iterator[Event]:
        return work()

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        if check and self.phase in ("cutover", "rollback", "cleanup"):
            return f"ready for the {self.phase}"
        verbs = {"created": "create", "updated": "update", "deleted": "delete"}
        done = [f"{verb if check else past} {counts[past]:,}" for past, verb in verbs.items() if counts[past]]
        said = f"{'would ' * check}{', '.join(done)} of the targets" if done else "the targets are current"
        if self.phase == "cleanup":
            said = f"{said}; " * bool(done) + "the journal is closed"
        said += f", in {count(counts['keys'], 'new key')}" * (counts["keys"] not in (0, counts["created"]))
        said += f"; {counts['left_to_the_application']:,} left to the application" * bool(
            counts["left_to_the_application"]
        )
        problems = [count(counts[name], name[:-1]) for name in ("conflicts", "misfits") if counts[name]]
        return said + f", except for {' and '.join(problems)}" * bool(problems)

    @cached_property
    def _given(self) -> dict[str, object]:
        names = {"into": self.into and show(self.into), "separator": self.separator and show(self.separator)}
        return {
            name: value for name, value in {**names, "layout": self.layout, "buckets": self.buckets}.items() if value
        }

    def _layout(self, journal: Journal, target: Target) -> Layout:
        about = journal.about
        if about.stage in ("new", "closed"):
            if self.phase not in ("copy", "follow"):
                raise Failure(
                    f"{target.run.state.folder} has no journal of a split of {show(self.key)}. "
                    "Start with --phase copy, or point --state-dir at the folder that the copy used."
                )
            if not (self.into and self.layout):
                raise Failure("a new split needs --into and --layout")
            if not target.keyspace.call("EXISTS", self.key):
                raise Failure(f"there is no key {show(self.key)}")
            about = journal.about = About(
                options={"separator": ":", "buckets": 0, **self._given}, servers=about.servers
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

    def _check_order(self, about: About, phases: Phases) -> None:
        if about.stage == "cutting" and not phases.retired:
            about.stage = "copying"
        if about.stage == "rolling-back" and self.phase != "rollback":
            raise Failure("a rollback was cut off; finish it with --phase rollback")
        if cure := _OUT_OF_ORDER.get((about.stage, self.phase)):
            raise Failure(f"--phase {self.phase} is out of order: {cure}")
        if about.stage == "cut" and not phases.retired and self.phase != "cleanup":
            raise Failure(f"the retired source, {show(retired_name(self.key))}, is gone; only --phase cleanup is left")

    def _verify(self, reconciler: Reconciler, phases: Phases) -> Iterator[Event]:
        counts: Counter[str] = Counter()
        yield from survey.verify(reconciler, phases.source(), counts)
        yield Tally(counts)
        theirs = counts["changed_targets"] + counts["deleted_targets"]
        said = f"{count(counts['differences'], 'difference')}; {counts['current']:,} targets are current"
        yield Summary(said + f", and the application has changed {theirs:,}" * bool(theirs))

    def _forecast_effects(self, counts: Counter[str], layout: Layout) -> Iterator[Effect]:
        if pending := counts["created"] + counts["updated"] + counts["deleted"]:
            yield Change(show(layout.head + b"*" + layout.tail), None, pending, "fields carried over")
            yield Tally(counts)

    def _phase_effects(self, journal: Journal, phases: Phases, layout: Layout) -> Iterator[Effect]:
        key, retired = show(self.key), show(layout.retired)
        if self.phase == "cutover" and not phases.retired:
            yield Change(key, "the source", f"renamed to {retired}")
        elif self.phase == "cutover" and journal.about.stage == "cutting":
            yield Change(f"split of {key}", "cut off", "cut over")
        elif self.phase == "rollback" and phases.retired:
            yield Change(key, f"retired as {retired}", "the source")
        elif self.phase == "rollback" and journal.about.stage != "rolled-back":
            yield Change(f"split of {key}", "under way", "rolled back")
        elif self.phase == "cleanup":
            if phases.retired:
                yield Change(retired, "the retired source", None)
            elif journal.about.stage == "rolled-back":
                yield Change(
                    show(layout.head + b"*" + layout.tail), f"those of our {len(journal):,} that are untouched", None
                )
            yield Change(f"journal of {key}", "open", "closed")


def _note_restarts(about: About, target: Target) -> None:
    """Writes that the replicas confirmed survive a failover. A primary that restarts may have lost some."""
    for server in target.keyspace.primaries:
        run_id = server.about.get("run_id", "")
        about.restarted |= about.run_ids.get(server.endpoint.address, run_id) != run_id
    about.run_ids = {server.endpoint.address: server.about.get("run_id", "") for server in target.keyspace.primaries}
