"""The options and the plan of `timeline`."""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar

from pydantic import Field

from remedis.core.destinations import check_destination
from remedis.core.options import File, Period, as_typed
from remedis.core.results import Result, Table
from remedis.core.text import count, first_few
from remedis.framework.context import PlanContext, Run, Scope
from remedis.framework.events import Delivery, Event, Summary
from remedis.framework.operation import Impact, Operation
from remedis.framework.views import Layout, Sheet
from remedis.inventory.host import Host
from remedis.operations.diagnose.timeline.report import FleetPast, Row
from remedis.operations.diagnose.timeline.sources import ServerPast, look_back
from remedis.state.counters import readings_since
from remedis.toolkit.activity.past import PastEvent, past_events

_LONGEST_COMMAND = 120  # characters


def _pasts() -> dict[str, ServerPast]:
    """Return an empty map from a host to its past. `Run.shared` keeps it."""
    return {}


class Timeline(Operation[None]):
    """List what has happened in the fleet: stalls, restarts, failovers, syncs, forks, evictions, errors and runs.

    It draws on the slowlog, LATENCY, INFO, the servers' logs, and the counters that doctor, hosts and top leave in
    the state folder. Run one of those every few minutes, and it knows more.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REPORTS
    forks: ClassVar[int | None] = 32
    example: ClassVar[str] = "remedis timeline --since 2h --html timeline.html"

    since: Period = Field(as_typed("6h"), description="How far back to look.")
    html: File | None = Field(None, description="Write a self-contained page with charts here.")

    def output_layout(self, check: bool) -> Layout:
        """Return OVERVIEW: each host shows only a failure, and the run ends with one timeline of all hosts."""
        return Layout.OVERVIEW

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Check that the file for --html can be written."""
        check_destination("--html", self.html)

    def plan(self, context: PlanContext) -> Iterator[Event]:
        """Collect one server's events within --since, keep them for `conclude`, and yield how many there are."""
        past = yield from look_back(context, self.since)
        if not self.html:
            past.readings = past.readings[-1:]  # only the charts need them
        context.run.shared(_pasts)[context.host.name] = past
        yield Summary(count(len(past.events), "event"))

    def conclude(self, run: Run, results: Sequence[Result]) -> Iterator[Table | Sheet | Delivery]:
        """Yield one timeline of all servers' events and remedis's runs: as tables, a sheet, and the page for --html.

        The events of a server that is down come from its stored counters.
        """
        end = time.time()
        seen = run.shared(_pasts)
        start = end - self.since
        pasts = {
            result.host: seen.get(result.host) or _from_the_state_folder(run, result.host, start)
            for result in results
            if not result.same_as
        }
        timeline = FleetPast(start, end, pasts, list(_runs(run, start, {result.host for result in results})))
        yield timeline.table()
        yield timeline.blind_spots()
        yield timeline.sheet()
        if self.html and not run.check:
            yield timeline.page(self.html)


def _from_the_state_folder(run: Run, name: str, since: float) -> ServerPast:
    """Return the events since the Unix time `since` of the host `name`, which does not answer now.

    They come from the counters that earlier runs have stored. The last says that it stopped answering.
    """
    listed = [host for host in (run.fleet.usable if run.fleet else ()) if host.name == name]
    readings = readings_since(run.state, listed[0].endpoint.identity if listed else name, since)
    past = ServerPast(readings, past_events(readings, [], since))
    past.blind_spots.append("it could not be asked, so only its earlier counters are known")
    if readings:
        past.events.append(PastEvent(readings[-1].at, time.time(), "errors", "stopped answering remedis"))
    return past


def _runs(run: Run, since: float, hosts: Collection[str]) -> Iterator[Row]:
    """Yield a timeline row for each remedis run since that time that began to change one of these hosts."""
    for past in run.history.runs_that_wrote(since):
        touched = [record.host for record in past.undo_records if {record.host, *record.selected} & set(hosts)]
        if touched:
            command = (
                past.command if len(past.command) <= _LONGEST_COMMAND else past.command[:_LONGEST_COMMAND] + " ..."
            )
            what = f"{past.who} ran {command} ({past.outcome}; run {past.id[-6:]})"
            yield Row(
                PastEvent(past.started, past.ended or past.started, "run", what), first_few(sorted(set(touched)), 1)
            )
