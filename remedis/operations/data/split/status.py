"""Where a split stands, and what to do next."""

from collections.abc import Iterator
from typing import NamedTuple

from remedis.core.results import ColumnKind, Finding, Table, Value
from remedis.core.text import count, show
from remedis.core.units import format_duration
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Summary
from remedis.operations.data.split.migration import SplitRun
from remedis.operations.data.split.usage import LOOK, SourceUsage, look_at_usage

_COLUMNS: dict[str, ColumnKind] = {
    "deploy": "text",
    "stage": "text",
    "fields": "count",
    "follow": "text",
    "lag": "seconds",
    "source_reads": "count",
    "source_writes": "count",
}


class NextStep(NamedTuple):
    """What the operator does next, and the phase that goes with it."""

    advice: str
    phase: str


def report_status(split: SplitRun, context: PlanContext) -> Iterator[Event]:
    """Watch the source's traffic briefly with MONITOR, and yield the split's status and its next step.

    The status has the stage, the number of copied fields, the lag of `follow`, and the source's reads and writes.
    """
    about, marks = split.journal.about, split.journal.marks
    usage = yield from look_at_usage(context, split.key)
    stage = _stage(split)
    follower = marks.follower
    lag = round(follower.lag_now, 3) if follower else None
    row: list[Value] = [
        about.options.get("deploy", "switch"),
        stage,
        len(split.journal),
        follower.by if follower else "off",
        lag,
    ]
    yield Table("status", _COLUMNS, [row + list(usage or (None, None))])
    said = [
        stage,
        f"following by {follower.by}, {format_duration(lag or 0)} behind" if follower else "not following",
    ]
    if usage:
        said.append(
            f"{count(usage.reads, 'read')} and {count(usage.writes, 'write')} of the source in {format_duration(LOOK)}"
        )
    else:
        said.append("who uses the source is not known, since MONITOR or CLIENT LIST is not allowed")
    yield Summary("; ".join(said))
    step = _next_step(split, usage)
    command = context.command("split", key=split.key, phase=step.phase, db=context.keyspace.db or None)
    yield Finding("next-step", "info", show(split.key), step.advice, command)


def _stage(split: SplitRun) -> str:
    """Return the split's stage, in the words that `status` shows."""
    about = split.journal.about
    if about.stage == "copying" and split.comparer.lead == "targets":
        return "handed over"
    if about.stage == "copying":
        return "copied" if about.copied else "copying"
    return {"cut": "cut over", "cutting": "cutting over"}.get(about.stage, about.stage.replace("-", " "))


def _next_step(split: SplitRun, usage: SourceUsage | None) -> NextStep:
    """Return the advice on what the operator is to do next, and the phase to run for it.

    It goes by the split's stage, and by `usage`: the source's recent reads and writes, if they are known.
    """
    about, marks = split.journal.about, split.journal.marks
    if step := _BY_STAGE.get(about.stage):
        return step
    if split.comparer.lead == "targets":
        if usage and usage.reads:
            return NextStep("deploy the code that reads the new keys, and look again", "status")
        if usage and usage.writes:
            return NextStep("deploy the code that no longer writes the source, and look again", "status")
        return NextStep("once no code reads or writes the source, cut over", "cutover")
    if not marks.follower:
        return NextStep("start follow, and leave it running", "follow")
    if not about.copied:
        return NextStep("wait until follow has made its first copy", "status")
    if about.dual_write:
        return NextStep("deploy the code that writes both forms. When no older code is left, verify", "verify")
    return NextStep("change all writers at once, stop follow, and cut over", "cutover")


_BY_STAGE = {
    "cutting": NextStep("a cutover was cut off; finish it", "cutover"),
    "cut": NextStep("once you will not go back, remove the retired source", "cleanup"),
    "cleaning": NextStep("a cleanup was cut off; finish it", "cleanup"),
    "rolling-back": NextStep("a rollback was cut off; finish it", "rollback"),
    "rolled-back": NextStep(
        "once the old code is back, remove our targets; or start again with --phase copy", "cleanup"
    ),
}
