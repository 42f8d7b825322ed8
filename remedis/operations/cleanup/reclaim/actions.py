"""The steps of `reclaim`."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from remedis.core.results import Change, Finding
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Pause, Progress, Tally
from remedis.framework.steps import Action
from remedis.operations.cleanup.reclaim.patience import PROGRESS, DefragWork, Patience
from remedis.server.connection import ReadOnlyServer, Server
from remedis.server.protocol import Command
from remedis.toolkit.config.borrowed import CannotBorrow, borrowing
from remedis.toolkit.keys.allocator import Footprint, has_forked

_POLL = 0.1  # seconds
_MOST_HZ = 500
_MOST_CPU = 75  # percent, as in the servers' own limit
_GENTLE_PURGE = 48 * 2**20  # bytes; MEMORY PURGE gives pages back on the command thread
_DECAY_WAIT = 30  # seconds; jemalloc's own thread gives empty pages back within about ten


@dataclass
class FlushScripts(Action):
    """Empties the script cache. A client that gets NOSCRIPT sends its script again."""

    before: Footprint
    command: Command

    def effects(self) -> Sequence[Effect]:
        """Return the planned change of the script cache to 0 scripts, and the number of scripts that go."""
        return [Change("script cache", self.before.script_count, 0, "scripts"), Tally(scripts=self.before.script_count)]

    def plan_items(self) -> Sequence[bytes]:
        """Return "script cache", the one item that an approved plan must list for this step to run."""
        return [b"script cache"]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Flush the script cache, yield how many scripts went, and wait up to 30 seconds until they are freed."""
        context.server.call(*self.command)
        left = footprint(context.server).script_count
        yield Change("script cache", self.before.script_count, left, "scripts")
        yield Tally(scripts=max(0, self.before.script_count - left))
        deadline = time.monotonic() + _DECAY_WAIT
        while int(context.server.info("memory").get("lazyfree_pending_objects", 0)) and time.monotonic() < deadline:
            yield Pause(_POLL, "the server is freeing the scripts")


@dataclass
class Compact(Action):
    """Has the server move its data out of half-empty pages, and give the empty ones back."""

    before: Footprint
    allow_stall: bool

    def effects(self) -> Sequence[Effect]:
        """Return the planned change of the process's size, and the bytes given back, as if all its waste went."""
        process, waste = self.before.process, self.before.waste
        return [Change("process", format_size(process), f"{format_size(process - waste)} at best"), Tally(bytes=waste)]

    def plan_items(self) -> Sequence[bytes]:
        """Return "process", the one item that an approved plan must list for this step to run."""
        return [b"process"]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Defragment under temporary settings if that is worth it, purge, and yield by how much the process shrank.

        Warn if the settings cannot be changed, or if the purge would stall the server.
        """
        if self.before.matters(self.before.fragmented * 2):
            try:
                with borrowing(context, context.server, _defrag_settings(context)):
                    yield from self._defragment(context.server)
            except CannotBorrow as refusal:
                yield cannot_defragment(context, self.before, str(refusal))
        yield from self._last_purge(context)
        time.sleep(2 * _POLL)  # INFO's figures are renewed ten times a second
        after = footprint(context.server)
        if (freed := self.before.process - after.process) > self.before.process * PROGRESS:
            yield Change("process", format_size(self.before.process), format_size(after.process))
            yield Tally(bytes=freed)

    def _defragment(self, server: Server) -> Iterator[Event]:
        """Wait while the server defragments, purging in small amounts, until little is left or it makes no progress.

        Yield the pauses between looks, and the progress in bytes.
        """
        patience = Patience(self.before, server.key_count(), DefragWork.of(server.info("stats")))
        while patience.lasts:
            asked_at = time.monotonic()
            yield Pause(_POLL, "")
            if has_forked(server):  # the server does not defragment then, and so this is no lack of progress
                yield Pause(0, "the server is saving")
                continue
            now = footprint(server)
            if now.retained < _GENTLE_PURGE:  # often, so that each is small
                server.attempt("MEMORY", "PURGE")
            patience.note(now.fragmented, DefragWork.of(server.info("stats")), time.monotonic() - asked_at)
            yield Progress(
                "defragmenting", max(0, self.before.fragmented - now.fragmented), self.before.fragmented, "bytes"
            )
            if not now.matters(now.fragmented * 2):
                return

    def _last_purge(self, context: ApplyContext) -> Iterator[Event]:
        """Run MEMORY PURGE when it is small enough not to stall the server, or at once with --allow-stall.

        Yield pauses meanwhile. After 30 seconds, yield a warning and do not purge.
        """
        server = context.server
        deadline = time.monotonic() + _DECAY_WAIT
        while (retained := footprint(server).retained) >= _GENTLE_PURGE and not self.allow_stall:
            if time.monotonic() > deadline:
                message = f"giving back {format_size(retained)} at once would stall the server"
                yield Finding(
                    "would-stall", "warning", "MEMORY PURGE", message, context.command("reclaim", allow_stall=True)
                )
                return
            yield Pause(5 * _POLL, "the allocator is giving pages back")
        server.attempt("MEMORY", "PURGE")


def footprint(server: ReadOnlyServer) -> Footprint:
    """Read from INFO how much memory a server's data takes, and how much its process takes."""
    return Footprint.of(server.info("memory"))


def cannot_defragment(context: PlanContext, found: Footprint, cause: str) -> Finding:
    """Return the warning that a server cannot defragment, with a restart as the remedy."""
    message = f"it cannot defragment: {cause}. A restart would give back up to {format_size(found.waste)}"
    return Finding("cannot-defragment", "warning", context.host.name, message, context.command("restart", check=True))


def _defrag_settings(context: PlanContext) -> dict[str, str]:
    """Return the CONFIG settings that turn defragmentation on, within --duty and the latency budget.

    A server defragments for its share of each tick, so the ticks must be short enough for the budget.
    They set `activedefrag`, its thresholds and its share of the CPU, and `hz`.
    """
    budget = context.session.budget / 2  # a tick does other work too
    cpu = max(1, min(context.run.duty, _MOST_CPU, int(budget * _MOST_HZ * 100)))
    return {
        "hz": str(max(10, min(_MOST_HZ, math.ceil(cpu / 100 / budget)))),
        "active-defrag-ignore-bytes": str(2**20),
        "active-defrag-threshold-lower": "1",
        "active-defrag-cycle-max": str(cpu),
        "active-defrag-cycle-min": str(cpu),
        "activedefrag": "yes",
    }
