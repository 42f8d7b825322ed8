"""Whether two nodes move slots atomically or by MIGRATE, and which keys MIGRATE would stall on."""

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.core.units import format_duration, format_size
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.toolkit.advice.remedies import advise
from remedis.toolkit.groups.slots import atomic, checks, loads
from remedis.toolkit.groups.slots.options import RebalanceOptions


class MoveMethods:
    """The choices that --method, --stall-limit and --allow-stall leave."""

    def __init__(self, options: RebalanceOptions, context: PlanContext, contents: loads.Contents) -> None:
        self.options = options
        self.contents = contents
        self._context = context

    def is_atomic(self, source: Member, target: Member) -> bool:
        """Return whether slots go from source to target by atomic migration, and not by MIGRATE.

        --method auto uses it if both nodes can, and the target has no replica.
        Raise Failure if --method atomic is given and they cannot.
        """
        if self.options.method == "classic":
            return False
        if (obstacle := atomic.obstacle(source, target)) and self.options.method == "atomic":
            raise Failure(f"--method atomic is not possible: {obstacle}")
        if self.options.method == "auto" and target.has_replicas:
            return False  # the servers hand slots over, and drop the source's keys, without waiting for replicas
        return not obstacle

    def stall(self, peer: Member, slot: int) -> Finding | None:
        """Return a warning if MIGRATE of the slot's largest key would hold the node for longer than --stall-limit.

        Its code is `stall` with --allow-stall, and else `pinned`: the slot must stay. A scan must have found a big key
        in it.
        """
        (db, key) = self.contents.notable[slot]
        size = self.contents.largest[slot]
        kind, seconds = checks.stall_of(peer.database(db), key, size)
        if seconds <= self.options.stall_limit:
            return None
        cost = f"moving its {format_size(size)} stalls {peer.name} for about {format_duration(seconds)}"
        if self.options.allow_stall:
            return Finding("stall", "warning", show(key), cost)
        message = f"pins slot {slot}: {cost}. Shrink it, or add --allow-stall"
        if self.options.method == "auto" and atomic.obstacle(peer, peer) is None:
            message += " or --method atomic"
        advice = advise(key, kind, None, db, self._context.host.selector)
        return Finding("pinned", "warning", show(key), advice.after(message), advice.remedy)
