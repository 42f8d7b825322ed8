"""What can keep a server from taking writes although its role and its links are sound."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import count
from typing import Any
from uuid import uuid4

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Finding
from remedis.core.text import command_line
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Event
from remedis.keyspace.cluster import slot_of
from remedis.keyspace.members import Member
from remedis.server.connection import ReadOnlyServer
from remedis.server.protocol import Command, ErrorReply, pack
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.successor import is_stopped_by_a_snapshot
from remedis.toolkit.groups.survey import Survey, answering_within, look

_REFUSALS = ("NOREPLICAS", "MISCONF", "READONLY")


def failed_write(group: Group, context: PlanContext) -> str | None:
    """Send each primary a DEL of an absent key, and return a message on the first that refuses or holds it, or None.

    A CLIENT PAUSE shows in no other way. The DEL reaches no replica and no AOF. If our user may not run DEL, the
    primary passes.
    """
    for primary in (each for each in group.primaries if not each.node or each.node.ranges):
        if not (replies := replies_unless_held(ApplyContext(context), primary, [("DEL", absent_key(primary))])):
            return f"{primary.name} does not answer a write. If CLIENT PAUSE holds it, CLIENT UNPAUSE ends that"
        if isinstance(reply := replies[0], ErrorReply) and reply.code in _REFUSALS:
            return f"{primary.name} refuses writes: {reply}"
    return None


def disk_refusal(server: ReadOnlyServer) -> ErrorReply | None:
    """Return the MISCONF error with which a server that cannot save answers everybody's PING, or None."""
    (pong,) = server.pipeline([("PING",)], allow=("MISCONF", "NOPERM", "MASTERDOWN", "LOADING"))
    return pong if isinstance(pong, ErrorReply) and pong.code == "MISCONF" else None


def is_paused(context: ApplyContext, replica: Member, primary: Member) -> bool:
    """Return whether CLIENT PAUSE holds a replica's writes. The pause would outlast its promotion.

    Redis does not show a pause, and a replica refuses a write before it would hold it. So this sends PFCOUNT, a read
    that a pause holds too, for an absent key in the slots of `primary`.
    """
    commands: list[Command] = [("READONLY",)] if replica.node else []
    commands.append(("PFCOUNT", absent_key(primary)))
    return replies_unless_held(context, replica, commands) is None


def replies_unless_held(context: ApplyContext, member: Member, commands: Sequence[Command]) -> list[Any] | None:
    """Send commands on a new connection and return the replies, or None if they do not come in time, as in a pause."""
    with closing(context.writable(member.server.another_connection())) as server:
        wire = server.wire()
        with suppress(TransientError), answering_within(server, context.session.network.timeout):
            wire.send(pack(commands))
            return wire.receive(len(commands))
    return None


def reporting_failed_snapshots(context: ApplyContext, step: Iterator[Event]) -> Iterator[Event]:
    """Yield a step's events, and if it fails, a finding for each primary that a failed snapshot has stopped.

    The step's save, or a sync that it has set off, may be the first to meet a full disk.
    """
    try:
        yield from step
    except Failure as failure:
        if Survey.is_begun(context) and not isinstance(failure, TransientError):
            with suppress(Failure):
                yield from _failed_snapshots(look(context))
        raise


def _failed_snapshots(group: Group) -> Iterator[Finding]:
    """Yield a critical finding for each primary that refuses writes since its last snapshot has failed."""
    for primary in filter(is_stopped_by_a_snapshot, group.primaries):
        message = (
            "refuses all writes now, since its last snapshot has failed. Look at the space and the rights in its "
            "folder. The remedy lets it take writes, with no copy on disk; set that back once it saves again"
        )
        remedy = command_line(
            "harden", only=True, set=["stop-writes-on-bgsave-error=no"], persist="none", **primary.host.selector
        )
        yield Finding("writes-refused", "critical", primary.name, message, remedy)


def absent_key(primary: Member) -> bytes:
    """Return a random key name that is not in use. In a cluster, it hashes to one of this primary's slots."""
    prefix = f"remedis:absent:{uuid4().hex}"
    ranges = primary.node.ranges if primary.node else ()
    keys = (f"{prefix}:{number}".encode() for number in count())
    return next(key for key in keys if not ranges or any(first <= slot_of(key) <= last for first, last in ranges))
