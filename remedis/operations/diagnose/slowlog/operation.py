"""The options and the plan of `slowlog`."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import Field, model_validator

from remedis.core.destinations import check_destination
from remedis.core.errors import CommandError, Failure, TransientError
from remedis.core.options import Count, File, Period, Repeated, Url, as_typed
from remedis.core.results import Finding, Result, Table
from remedis.core.text import count, show
from remedis.core.units import format_duration
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event, Notice, Pause, Step, Summary, Tally
from remedis.framework.operation import Behaviour, Impact, Operation
from remedis.framework.views import Layout, Sheet
from remedis.inventory.host import Host
from remedis.operations.diagnose.slowlog import cursors
from remedis.operations.diagnose.slowlog.cursors import Purpose, SlowlogCursor
from remedis.operations.diagnose.slowlog.digest import Digest
from remedis.operations.diagnose.slowlog.shipping import ship
from remedis.server.connection import ReadOnlyServer
from remedis.server.link import Link
from remedis.toolkit.activity.slowlog import SlowlogEntry, read_entries, switched_off
from remedis.toolkit.advice import notices


@dataclass
class PassOn:
    """Entries to ship, alarms to post, and the cursor to store after that."""

    server: ReadOnlyServer
    entries: Sequence[SlowlogEntry]
    alarms: Sequence[Finding]
    cursor: SlowlogCursor


class Slowlog(Operation[PassOn]):
    """Digest the fleet's slow commands, and ship them as events.

    A slow DEL, KEYS, HGETALL, FLUSHALL or their kin is critical (exit 3) the first time that it is seen.
    The servers' slowlogs are never reset.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REPORTS
    example: ClassVar[str] = "remedis slowlog --ndjson /var/log/remedis/slowlog.ndjson --follow"

    ndjson: File | None = Field(None, description="Append new entries here, as Elastic Common Schema events.")
    with_values: bool = Field(False, description="Ship the commands' arguments too, which hold your users' data.")
    follow: bool = Field(False, description="Keep watching until stopped.")
    interval: Period = Field(as_typed("1s"), description="With --follow: how often to look.")
    since: Period | None = Field(None, description="Only entries of this last time. It does not go with --ndjson.")
    top: Count = Field(20, description="How many rows of the digest to show.")
    notify: Repeated[Url] = Field((), repr=False, description=notices.HELP)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Raise ValueError for --with-values without --ndjson, and for --since with it."""
        if self.with_values and not self.ndjson:
            raise ValueError("--with-values goes with --ndjson")
        if self.since and self.ndjson:
            raise ValueError("--since does not go with --ndjson, which ships every entry once")
        return self

    @property
    def behaviour(self) -> Behaviour:
        """The task's scope and impact. With --follow it runs until it is stopped."""
        return Behaviour(self.scope, self.impact, endless=self.follow)

    def output_layout(self, check: bool) -> Layout:
        """Return OVERVIEW: each host shows only a failure, and the run ends with one digest of all slow commands."""
        return Layout.OVERVIEW

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Refuse a bad --ndjson path or --notify URL. Except in a check, create the state folder if it is missing."""
        check_destination("--ndjson", self.ndjson)
        notices.check_urls(self.notify)
        if not run.check:
            run.state.prepare()

    def plan(self, context: PlanContext) -> Iterator[Step[PassOn] | Event]:
        """Read the server's slowlog, report its entries, and yield the steps that ship new ones and post alarms.

        Warn if the slowlog is switched off. If SLOWLOG is renamed or disabled, warn and read nothing.
        """
        server = context.server
        try:
            server.call("SLOWLOG", "GET", 0)
        except CommandError as refusal:
            if refusal.code != "ERR":
                raise
            message = "is renamed or disabled, as on a managed service. Look for slow commands in its console"
            yield Finding("slowlog-hidden", "warning", "SLOWLOG", message)
            yield Summary("the slow commands are not known")
            return
        if switched_off(server):
            message = "is switched off, so slow commands go unrecorded"
            yield Finding("slowlog-off", "warning", "slowlog", message, context.command("harden"))
        yield from self._watch(context, server)

    def _watch(self, context: PlanContext, server: ReadOnlyServer) -> Iterator[Step[PassOn] | Event]:
        """Read the slowlog once or, with --follow, at each interval, also after a lost connection.

        Yield the counts, the alarms, and the steps that ship and post.
        Each read adds its entries to the run's digest. With --check there is only one.
        """
        digested = SlowlogCursor()
        while True:
            try:
                digested = yield from self._look(context, server, digested)
            except TransientError as fault:
                if not self.follow:
                    raise
                server.close()
                server = ReadOnlyServer(Link(server.endpoint, context.session))  # which may find another process there
                yield Pause(self.interval, str(fault))
                continue
            if not self.follow or context.run.check:
                return
            yield Pause(self.interval, "")

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return how many slow commands there are, how many are new, and how many were shipped by --ndjson."""
        said = f"{count(counts['entries'], 'slow command')}, {counts['new']:,} new"
        return f"{said}, {counts['shipped']:,} shipped" if self.ndjson and not check else said

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Sheet]:
        """Yield the table and the sheet of the slow commands on all servers."""
        yield (digest := run.shared(Digest)).table(self.top)
        yield digest.sheet(self.top, results, self.since, shipping=bool(self.ndjson) and not run.check)

    def _look(
        self, context: PlanContext, server: ReadOnlyServer, digested: SlowlogCursor
    ) -> Generator[Step[PassOn] | Event, None, SlowlogCursor]:
        """Read the slowlog once, add its entries to the digest, and yield alarms and the step that ships and posts.

        `digested` says how far this run has read. Return that cursor, moved past the entries that were read.
        Only entries past the cursor that earlier runs have stored raise alarms. Those before --since are left out.
        It also yields the counts, and without --ndjson a warning if entries have left the slowlog unseen.
        """
        run_id = server.about.get("run_id", "")
        cursor = cursors.load(context.records, server, self._purpose)
        last = cursor.position(run_id)
        entries = yield from read_entries(server, min(last, digested.position(run_id)))
        if digested.run_id == run_id and not entries:
            return digested
        last_id = max([last, *(entry.id for entry in entries)])
        lost = next((entry.id - last - 1 for entry in entries if entry.id > last), 0) if cursor.run_id else 0
        if self.since:
            entries = [entry for entry in entries if entry.time >= server.now_ms() / 1000 - self.since]
        fresh = [entry for entry in entries if entry.id > digested.position(run_id)]
        context.run.shared(Digest).add(context, fresh)
        new = [entry for entry in entries if entry.id > last]
        yield Tally(entries=len(fresh), new=len(new))
        if not self.ndjson:  # which has a cursor of its own, and counts by that
            yield from _lost(context, lost)
        alarms = _alarms(context, new)
        yield from alarms
        newest = SlowlogCursor(run_id, last_id)
        yield Step(PassOn(server, entries, alarms, newest))
        return newest

    def apply(self, work: PassOn, context: ApplyContext) -> Iterator[Event]:
        """Ship the entries and post the alarms, where the options ask for it, and then store the cursor.

        Warn if entries left the slowlog unshipped. With --follow, a failed post is a warning instead of a Failure.
        """
        if self.ndjson:
            shipped, lost = ship(context, work.server, work.entries, self.ndjson, values=self.with_values)
            yield Tally(shipped=shipped)
            yield from _lost(context, lost)
        try:
            if work.alarms and self.notify:
                lines = [
                    f"{notices.escape_markup(alarm.subject)}: {notices.escape_markup_in_line(alarm.message)}"
                    for alarm in work.alarms
                ]
                title = f"Slow commands on {context.host.name}"
                context.run.deliver(Notice(self.notify, title, notices.abridged(lines), critical=True))
            cursors.save(context.records, work.server, self._purpose, work.cursor)
        except Failure as failure:  # the cursor stays, so the next look tries again
            if not self.follow:
                raise
            yield Finding("not-notified", "warning", context.host.name, str(failure))

    @property
    def _purpose(self) -> Purpose:
        """The name of the stored cursor that says which entries are new: "notified" with --notify, and else "seen".

        So a look by hand takes no alarm from the job that posts them.
        """
        return "notified" if self.notify else "seen"


def _lost(context: PlanContext, lost: int) -> Iterator[Event]:
    """Yield the tally of entries that left the slowlog unseen, and a warning if there are any."""
    yield Tally(lost=lost)
    if lost:
        message = f"{count(lost, 'entry')} left the slowlog unseen: it is too short for this pace, or it was reset"
        remedy = context.command("harden", set="slowlog-max-len=4096")
        yield Finding("entries-lost", "warning", context.host.name, message, remedy)


def _alarms(context: PlanContext, entries: Sequence[SlowlogEntry]) -> list[Finding]:
    """Return a critical finding for each command and family among the dangerous entries.

    Dangerous ones are those such as KEYS, DEL and HGETALL, unless remedis sent them. A finding names the slowest.
    """
    alike: dict[tuple[str, bytes | None], list[SlowlogEntry]] = {}
    for entry in entries:
        if entry.dangerous:
            alike.setdefault((entry.command, entry.family), []).append(entry)
    alarms = []
    for (command, family), some in alike.items():
        worst = max(some, key=lambda entry: entry.seconds)
        key = worst.key if all(entry.key == worst.key for entry in some) else family
        message = f"{command} from {worst.caller} held the server for {format_duration(worst.seconds)}"
        if len(some) > 1:
            message += f", the worst of {len(some):,}"
        alarms.append(
            Finding(
                f"slow-{command.lower()}",
                "critical",
                command if key is None else show(key),
                message,
                worst.advice(context).remedy,
            )
        )
    return alarms
