"""The `split` task: its options, and which phase runs."""

from collections.abc import Generator, Iterator, Mapping
from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self, cast, get_args

from pydantic import Field, model_validator

from remedis.core.errors import Failure
from remedis.core.options import Duration, Glob, Metavar, Name, Positive, as_typed, flag
from remedis.core.results import Change, Finding
from remedis.core.text import count, parse_name, show
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Bookkeeping, Effect, Event, Summary, Tally
from remedis.framework.operation import Behaviour, Impact
from remedis.framework.steps import Action, Actions
from remedis.operations.data.split.cleanup import plan_cleanup
from remedis.operations.data.split.copy import CopyFields, takes_back_the_lead
from remedis.operations.data.split.cutover import CutOver
from remedis.operations.data.split.follow import Follow, FollowBy
from remedis.operations.data.split.forecast import Forecast
from remedis.operations.data.split.handover import plan_handover
from remedis.operations.data.split.journal import JournalFile, SplitJournal, SplitState
from remedis.operations.data.split.layouts import Kind, Layout, fingerprint, retired_name
from remedis.operations.data.split.limits import many_are_gone
from remedis.operations.data.split.migration import Preference, SplitRun
from remedis.operations.data.split.rollback import plan_rollback
from remedis.operations.data.split.source import require_type
from remedis.operations.data.split.status import report_status
from remedis.operations.data.split.survey import has_targets
from remedis.server.memory import Memory
from remedis.toolkit.advice.split_advice import advise_split
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS, TYPE_NAMES
from remedis.toolkit.keys.operation import DatabaseOperation
from remedis.toolkit.keys.reading.elements import CollectionType

Phase = Literal["copy", "follow", "verify", "cutover", "rollback", "cleanup", "status"]


class Split(DatabaseOperation[Action]):
    """Split a big hash into many keys while the application writes to it.

    The phases are copy, follow, verify, cutover and cleanup; rollback goes back, and status says what is next.
    A journal in the state folder keeps the options, so after the first copy --key and --phase are enough.
    Sets and sorted sets are split by buckets.
    """

    impact: ClassVar[Impact] = Impact.REMOVES
    no_undo: ClassVar[str] = "a split goes back by --phase rollback, until its cleanup"
    example: ClassVar[str] = "remedis split --key user:profile:cache --into 'user:profile:*' --layout json --check"

    key: Name = Field(description="The hash, set or sorted set to split.")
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
    deploy: Literal["dual-write", "switch"] | None = Field(
        None,
        description="How the application changes over. dual-write: in three rolling deploys. "
        "switch (the default): all writers at once.",
    )
    follow_by: FollowBy = Field(
        "auto", description="How follow learns of changes. auto reads a replica's stream if it can, and else scans."
    )
    carry_back: bool = Field(False, description="With rollback: write the application's later changes into the source.")
    quiet_for: Duration = Field(
        as_typed("10s"),
        description="How long the source must be unchanged before a cutover, or verify watches the dual writes.",
    )
    prefer: Preference | None = Field(
        None,
        description="Which side is right. source: overwrite the targets that remedis made, and delete or copy again "
        "many at once. target: keep every target as it is, even if many are gone.",
    )
    allow_stall: bool = Field(False, description="Also copy and read fields that are too big to be handled gently.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Raise ValueError unless --into has exactly one *, and the flags fit the layout and the phase."""
        if self.into is not None and self.into.count(b"*") != 1:
            raise ValueError("--into needs exactly one *, as in 'user:profile:*'")
        if self.layout and (self.layout == "buckets") != (self.buckets is not None):
            raise ValueError("--layout buckets and --buckets N go together")
        if self.layout and self.layout != "prefix" and self.separator not in (None, b":"):
            raise ValueError("--separator goes with --layout prefix")
        if self.carry_back and self.phase != "rollback":
            raise ValueError("--carry-back goes with --phase rollback")
        return self

    @property
    def behaviour(self) -> Behaviour:
        """The scope and the impact, by phase. `verify` and `status` only report, and `follow` has no end.

        `cutover`, `rollback` and `cleanup` count as removing. So does a copy or a follow with --prefer source.
        """
        if self.phase in ("verify", "status"):
            return Behaviour(self.scope, Impact.REPORTS)
        removes = self.phase in ("cutover", "rollback", "cleanup") or self.prefer == "source"
        return Behaviour(self.scope, Impact.REMOVES if removes else Impact.CHANGES, endless=self.phase == "follow")

    def lock_name(self) -> str | None:
        """Return a lock name for this key alone, so that other keys can be split too. A phase that reports has none."""
        return super().lock_name() and f"split:{fingerprint(self.key) % 2**32:08x}"

    def plan(self, context: PlanContext) -> Actions:
        """Open the split's journal, and yield the steps of --phase, or the status report.

        If no split has begun, `status` or a check without --into and --layout yields a suggested layout instead.
        Raise Failure if the phase is out of order, or would change a protected key.
        Unless the phase only reports, the journal's file is migrated first. A copy or a follow creates a missing one.
        """
        reports = self.behaviour.impact is Impact.REPORTS
        if context.protects(self.key) and not reports:
            raise Failure(f"redis_protect covers {show(self.key)}, so it is not split")
        file = JournalFile(context, self.key)
        if not reports:
            yield Bookkeeping(lambda _: file.prepare(create=self._copies))
        with file.open() as stored:
            journal = yield from self._unless_stale(stored, context)
            if journal.about.stage == "closed" and self.phase in ("cleanup", "status"):
                yield from self._already_closed(context)
            elif (
                journal.about.stage in ("new", "closed")
                and not (self.into and self.layout)
                and self._asks_for_advice(context)
            ):
                yield from self._advise(context)
            else:
                split = SplitRun(
                    context, self._layout(journal, context), journal, self.prefer, allow_stall=self.allow_stall
                )
                split.stages.catch_up()
                yield from report_status(split, context) if self.phase == "status" else self._plan_split(split, context)

    def _unless_stale(self, journal: SplitJournal, context: PlanContext) -> Generator[Event, None, SplitJournal]:
        """Return the journal, or an empty one if a new split begins and the servers hold nothing of the earlier one.

        With an empty one, also yield a finding, and an event that closes the stale journal and so erases its rows.
        """
        about = journal.about
        keyspace = context.keyspace
        if about.stage in ("new", "closed") or not (self._copies and self.into and self.layout):
            return journal
        options = {"deploy": "switch", **about.options}
        goes_on = about.stage in ("copying", "rolled-back") and self._given.items() <= options.items()
        if goes_on or keyspace.call("EXISTS", retired_name(self.key)) or not keyspace.call("EXISTS", self.key):
            return journal
        earlier = SplitRun(context, self._layout_of(about, context), journal, None, allow_stall=False)
        if (yield from has_targets(earlier)):
            return journal
        message = "the servers hold nothing of its earlier split, so this one begins anew"
        yield Finding("stale-journal", "info", show(self.key), message)
        yield Bookkeeping(lambda _: journal.enter("closed"))
        return journal if journal.about.stage == "closed" else journal.empty_copy()

    def _plan_split(self, split: SplitRun, context: PlanContext) -> Actions:
        """Yield the chosen phase's steps, after warnings such as that old code has created the source again.

        Raise Failure if the phase is out of order.
        With --prefer source, also raise it if the source has lost many fields since an approved plan.
        """
        stages = split.stages
        stages.require_order(self.phase)
        if self._has_just_handed_over(split, context):
            return
        self._require_right_lead(split)
        yield from stages.recreated_source("warning" if self.phase in ("cleanup", "rollback") else "critical")
        if self._copies and context.run.check and not split.journal.about.dual_write:
            message = (
                "with --deploy switch, all writers must change to the new keys at once, or writes are lost. "
                "For a rolling deploy, use --deploy dual-write"
            )
            yield Finding("switch-at-once", "info", show(self.key), message)
        if not context.may_read_keys:  # even HLEN would reset the source's idle time
            require_type(context.keyspace, stages.source_key, split.layout.type)
            yield context.keys_not_read()
            yield Summary(f"would run --phase {self.phase}; the fields and their targets were not read")
        elif self.prefer == "source" and self.phase not in ("verify", "rollback") and not stages.retired:
            length = context.keyspace.call(LENGTH_COMMANDS[split.layout.type], self.key)
            split.approval.require_source(self.key, length)
        yield from self._plan_phase(split, context)
        yield from split.comparer.values.findings(show(self.key))

    def _has_just_handed_over(self, split: SplitRun, context: PlanContext) -> bool:
        """Return whether this is a `follow` that is planned again after `verify` has handed over to the targets.

        It then has nothing left to do. After a failover the runner plans again, even if `follow` has come to its end.
        To find out, the comparer reads from the journal again which side is the truth.
        """
        split.comparer.read_lead()
        return self.phase == "follow" and split.comparer.lead == "targets" and context.job.plans > 1

    def _require_right_lead(self, split: SplitRun) -> None:
        """Raise Failure if the phase does not fit the side that is the truth in a dual-write split.

        That is a copy or a follow after the hand-over without --prefer source, or a cutover before `verify` has passed.
        If this copy will make the source the truth again, the rest of the plan assumes that it has.
        """
        if self._copies and split.comparer.lead == "targets" and self.prefer != "source":
            raise Failure(
                "verify has handed over to the targets, so the source may hold older values, and is copied no more. "
                "If no code reads the new keys yet, --prefer source goes back to copying."
            )
        if self.phase == "cutover" and split.comparer.lead == "source":
            raise Failure("--phase cutover is out of order: in a dual-write deploy, --phase verify must have passed")
        if self._copies and takes_back_the_lead(split):
            split.journal.marks.assume("lead", "source")

    def _asks_for_advice(self, context: PlanContext) -> bool:
        """Return whether this run may suggest a layout: it is `status`, or a --check of `copy` or `follow`."""
        return self.phase == "status" or (self._copies and context.run.check)

    def _advise(self, context: PlanContext) -> Iterator[Event]:
        """Suggest a layout for a key whose split has not begun.

        Yield it as a finding with the command to run. If the key may not be read, suggest --allow-touch instead.
        """
        kind = self._source_type(context)
        options = {"check": True, "db": context.keyspace.db or None}
        yield Summary("no split of it has begun")
        if not context.may_read_keys:
            message = "a look at its fields, to suggest a layout, would reset its idle time"
            yield Finding(
                "next-step",
                "info",
                show(self.key),
                message,
                context.command("split", key=self.key, allow_touch=True, **options),
            )
            return
        advice = advise_split(context.keyspace, self.key, kind, context.keyspace.call(LENGTH_COMMANDS[kind], self.key))
        flags = {**advice.options, "into": self.into or advice.options["into"], "deploy": self.deploy or "dual-write"}
        message = f"the layout {advice.options['layout']} fits, since {advice.reason}"
        yield Finding(
            "next-step", "info", show(self.key), message, context.command("split", key=self.key, **flags, **options)
        )

    def _source_type(self, context: PlanContext) -> CollectionType:
        """Return the key's type. Raise Failure if the key is missing, or its type cannot be split by this layout."""
        kind = context.keyspace.call("TYPE", self.key).decode()
        if kind == "none":
            raise Failure(f"there is no key {show(self.key)}")
        if kind not in get_args(CollectionType):
            raise Failure(f"{show(self.key)} is a {kind}, and split takes a hash, a set or a sorted set")
        if kind != "hash" and self.layout not in (None, "buckets"):
            raise Failure(f"{show(self.key)} is a {TYPE_NAMES.get(kind, kind)}, which only --layout buckets fits")
        return cast(CollectionType, kind)

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        """Run one step of the split, and return its events."""
        return work.run(context)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return the result's message: the targets written or left alone, and the fields that could not be copied.

        With --carry-back it gives the fields carried back. A check of cutover, rollback or cleanup says "ready".
        """
        if self.carry_back:
            return (
                f"{'would carry' if check else 'the source is in place; carried'} back "
                f"{count(counts['carried_back'], 'field')}"
            )
        if check and self.phase in ("cutover", "rollback", "cleanup"):
            return f"ready for the {self.phase}"
        parts = []
        if done := _describe_writes(counts, check):
            parts.append(done)
        if self.phase == "cleanup":
            parts.append("the journal is closed")
        if left := counts["left_to_the_application"]:
            parts.append(f"{left:,} left to the application")
        if protected := counts["protected_targets"]:
            parts.append(f"left {count(protected, 'target')} that redis_protect covers")
        if counts["dual_writes"]:
            parts.append(f"{count(counts['dual_writes'], 'dual write')} seen")
        said = "; ".join(parts) or "nothing to carry over"
        nouns = {"conflicts": "conflict", "misfits": "misfit", "lost": "lost target"}
        problems = [count(counts[name], noun) for name, noun in nouns.items() if counts[name]]
        return f"{said}, except for {' and '.join(problems)}" if problems else said

    @property
    def _copies(self) -> bool:
        """Whether the phase is `copy` or `follow`."""
        return self.phase in ("copy", "follow")

    @cached_property
    def _given(self) -> dict[str, object]:
        """A dict of those of --into, --separator, --layout, --buckets and --deploy that this run was given."""
        names = {"into": self.into and show(self.into), "separator": self.separator and show(self.separator)}
        return {
            name: value
            for name, value in {**names, "layout": self.layout, "buckets": self.buckets, "deploy": self.deploy}.items()
            if value
        }

    def _layout(self, journal: SplitJournal, context: PlanContext) -> Layout:
        """Return the split's layout. For a new split, first put the given options into the journal's state.

        Raise Failure if no split has begun and this run cannot begin one, or if a flag differs from the journal.
        """
        about = journal.about
        if about.stage in ("new", "closed"):
            if not self._copies:
                raise Failure(
                    f"{context.run.state.folder} has no journal of a split of {show(self.key)}. "
                    "Start with --phase copy, or point --state-dir at the folder that the copy used."
                )
            if not (self.into and self.layout):
                raise Failure("a new split needs --into and --layout; --check without them suggests some")
            options = {"separator": ":", "buckets": 0, "type": self._source_type(context), **self._given}
            about = journal.about = SplitState(options=options, identity=about.identity)
        about.options = {"deploy": "switch", "type": "hash", **about.options}
        for name, value in self._given.items():
            if value != about.options[name]:
                raise Failure(
                    f"this split was begun with {flag(name)} {about.options[name]}. Use that, "
                    "or end it with --phase rollback and --phase cleanup before you begin another."
                )
        return self._layout_of(about, context)

    def _layout_of(self, about: SplitState, context: PlanContext) -> Layout:
        """Return the layout that the journal's options describe."""
        head, _, tail = parse_name(about.options["into"]).partition(b"*")
        separator = parse_name(about.options["separator"])
        buckets = about.options["buckets"]
        kind = about.options["layout"]
        retired = retired_name(self.key)
        source_type = about.options.get("type", "hash")
        return Layout(kind, self.key, head, tail, separator, buckets, retired, source_type, context.protected)

    def _plan_phase(self, split: SplitRun, context: PlanContext) -> Actions:
        """Yield the steps of the chosen phase, or for `verify` its comparison.

        After the steps of a real run, yield the counts of fields, conflicts, misfits and lost targets.
        In a dual-write split before the hand-over, `verify` also yields the step that makes the targets the truth.
        """
        if self.phase == "verify":
            if context.may_read_keys:
                before_handover = split.comparer.lead in ("source", "unproven")
                yield from plan_handover(split, self.quiet_for) if before_handover else _verify(split)
            return
        if self.phase == "cleanup":
            yield from plan_cleanup(split, context)
        elif self.phase == "rollback":
            yield from plan_rollback(split, context, carry_back=self.carry_back)
        elif self.phase == "cutover":
            pending = yield from self._pending_writes(split, context)
            yield CutOver(split, self.quiet_for, pending).as_step()
        else:
            pending = yield from self._pending_writes(split, context)
            if self.phase == "copy":
                yield CopyFields(split, pending, is_last_step=True).as_step()
                yield from _many_left_behind(split)
            else:
                yield Follow(split, pending, self.follow_by).as_step()
        if not context.run.check:
            problems = split.comparer.problems
            yield Tally(fields=len(split.journal), conflicts=problems["conflicts"], misfits=problems["misfits"])
            if problems["lost"]:
                yield Tally(lost=problems["lost"])

    def _pending_writes(self, split: SplitRun, context: PlanContext) -> Generator[Event, None, list[Effect]]:
        """Forecast a copy by one pass over the source, and return the changes and counts that the plan is to show.

        Yield findings and tables. Raise Failure if memory is short, or the cutover is not ready.
        A real run makes no forecast and returns [], unless it is a copy or a follow and a server has a maxmemory.
        """
        pattern = show(split.layout.pattern)
        if self.phase == "cutover" and not split.stages.retired:
            split.require_renamable()
        if not context.may_read_keys:
            return [Change(pattern, None, "the source's fields, where they differ")] if self._copies else []
        has_limit = self._copies and any(Memory.of(server).limit for server in context.keyspace.primaries)
        if not (context.run.check or has_limit):
            return []
        forecast = Forecast(split, split.open_source())
        yield from forecast.run("critical" if self.phase == "copy" and not self.prefer else "warning")
        yield from forecast.tables()
        forecast.require_room()
        if self.phase == "cutover":
            forecast.require_ready_for_cutover()
        counts = forecast.counts
        if pending := counts["created"] + counts["updated"] + counts["deleted"]:
            return [Change(pattern, None, pending, "fields carried over"), Tally(counts)]
        return []

    def _already_closed(self, context: PlanContext) -> Iterator[Event]:
        """Yield the summary that the split is finished, after a warning if its retired source exists again."""
        if context.keyspace.call("EXISTS", retired := retired_name(self.key)):
            message = "it is back, as after a restart from an older dump; check the targets before you delete it"
            yield Finding("source-returned", "warning", show(retired), message)
        yield Summary("this split is finished, and its journal is closed")


def _verify(split: SplitRun) -> Iterator[Event]:
    """Compare the source with its targets, and yield the differences, the counts and the summary."""
    verification = yield from split.verify()
    yield from verification.findings()
    yield Tally(verification.counts)
    yield Summary(f"{count(verification.counts['differences'], 'difference')}; {verification.describe()}")


def _many_left_behind(split: SplitRun) -> Iterator[Finding]:
    """Yield a critical finding if the last pass left many fields as misfits, conflicts or lost targets."""
    problems = split.comparer.problems
    if left := problems["misfits"] + (0 if split.prefer == "target" else problems["conflicts"] + problems["lost"]):
        length = split.keyspace.call(LENGTH_COMMANDS[split.layout.type], split.stages.source_key)
        if many_are_gone(left, length):
            cure = "--prefer settles the lost targets" if problems["lost"] else "check --into and --layout"
            message = f"{left:,} of its {count(length, 'field')} cannot be copied; {cure}"
            yield Finding("not-copied", "critical", show(split.key), message)


def _describe_writes(counts: Mapping[str, int], check: bool) -> str:
    """Return in words how many targets were, or would be, created, updated and deleted."""
    verbs = {"created": "create", "updated": "update", "deleted": "delete"}
    done = [
        f"{verb if check else past} {count(counts[past], 'target')}" for past, verb in verbs.items() if counts[past]
    ]
    if check and counts["keys"]:
        done[0] = f"create {count(counts['keys'], 'key')}"
        if counts["keys"] != counts["created"]:
            done[0] += f" for {count(counts['created'], 'field')}"
    return f"would {', '.join(done)}" if check and done else ", ".join(done)
