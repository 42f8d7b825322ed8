"""The options and the plan of `reclaim`."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from pydantic import Field

from remedis.core.results import Finding
from remedis.core.text import count
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Scope
from remedis.framework.events import Event, Tally
from remedis.framework.operation import Behaviour, Impact, Operation
from remedis.framework.steps import Action, Actions
from remedis.operations.cleanup.reclaim.actions import (
    Compact,
    FlushScripts,
    cannot_defragment,
    footprint,
)
from remedis.toolkit.config.borrowed import GiveBack, still_borrowed
from remedis.toolkit.keys.allocator import Footprint

_FLUSHED_GENTLY = 2000  # scripts, where SCRIPT FLUSH has no ASYNC


class Reclaim(Operation[Action]):
    """Give memory that deleted keys have left behind back to the system.

    It turns on the server's own defragmentation within --duty, purges, and puts every setting back.
    After a kill, the next run puts them back.
    """

    scope: ClassVar[Scope] = Scope.SERVER
    impact: ClassVar[Impact] = Impact.REMOVES
    no_undo: ClassVar[str] = "it changed no data, and has put its settings back"
    example: ClassVar[str] = "remedis reclaim --limit cache --duty 25"

    scripts: bool = Field(False, description="Also empty the cache of Lua scripts. Clients must then send them again.")
    allow_stall: bool = Field(False, description="Also purge or flush where the server has no gentle way.")

    @property
    def behaviour(self) -> Behaviour:
        """The task's scope and impact. It counts as removing data only with --scripts."""
        return Behaviour(self.scope, Impact.REMOVES if self.scripts else Impact.CHANGES)

    def lock_name(self) -> str:
        """Return the task's name, so that two runs of it cannot work on one server at once."""
        return self.task()

    def plan(self, context: PlanContext) -> Actions:
        """Yield the steps that put back a killed run's settings, flush scripts if asked, and compact if worthwhile.

        Warn instead of compacting if the server lacks jemalloc or CONFIG. End with the sizes of data and process.
        """
        before = footprint(context.server)
        if borrowed := still_borrowed(context, context.server):
            yield GiveBack(context.server, borrowed).as_step()
        if self.scripts and before.script_count:
            yield from self._flush_scripts(context, before)
        found = footprint(context.server)
        if found.is_worth_reclaiming:
            if not found.has_jemalloc:
                yield cannot_defragment(context, found, f"it is built with {found.allocator}, and not with jemalloc")
            elif context.server.setting("activedefrag") is None:
                yield cannot_defragment(
                    context, found, "CONFIG is not available, so turn activedefrag on in its console"
                )
            else:
                yield Compact(found, self.allow_stall).as_step()
        after = footprint(context.server)
        yield Tally(data_bytes=after.data, process_before=before.process, process_after=after.process)

    def apply(self, work: Action, context: ApplyContext) -> Iterator[Event]:
        """Run one step, which puts settings back, flushes the scripts or compacts the memory, and yield its events."""
        return work.run(context)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return the scripts flushed and the memory given back, and the process's size beside that of its data."""
        said = []
        if counts["scripts"]:
            said.append(f"{'would flush' if check else 'flushed'} {count(counts['scripts'], 'script')}")
        if counts["bytes"]:
            said.append(f"{'would give back up to' if check else 'gave back'} {format_size(counts['bytes'])}")
        sizes = (
            f"the process takes {format_size(counts['process_after'])} for {format_size(counts['data_bytes'])} of data"
        )
        return f"{', '.join(said) or 'nothing given back'}; {sizes}" if counts["process_after"] else ", ".join(said)

    def _flush_scripts(self, context: PlanContext, found: Footprint) -> Actions:
        """Yield the step that flushes the script cache, or a finding if that would stall without --allow-stall."""
        if context.server.release.version >= (6, 2):  # no command tells whether SCRIPT FLUSH takes ASYNC
            yield FlushScripts(found, ("SCRIPT", "FLUSH", "ASYNC")).as_step()
        elif found.script_count <= _FLUSHED_GENTLY or self.allow_stall:
            yield FlushScripts(found, ("SCRIPT", "FLUSH")).as_step()
        else:
            message = f"before Redis 6.2, flushing {found.script_count:,} scripts stalls the server"
            remedy = context.command("reclaim", scripts=True, allow_stall=True)
            yield Finding("would-stall", "critical", "script cache", message, remedy)
