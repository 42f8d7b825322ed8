"""One connection to one server: it logs in, times each batch by the server's clock, and fences a lost write."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from remedis.core.errors import Failure, TransientError
from remedis.server.endpoint import Endpoint
from remedis.server.info import parse_info
from remedis.server.look_alikes import LookAlikeError, look_alike_in
from remedis.server.memory import REPLY_BUFFER, Memory
from remedis.server.network import Network
from remedis.server.pacing import AIM, Pacer
from remedis.server.protocol import Command, ErrorReply, Request, pack
from remedis.server.refusals import explain
from remedis.server.work_time import ONE_PACKET, STATISTICS, seconds_by_statistics

if TYPE_CHECKING:
    from remedis.server.wire import Wire

CLIENT_NAME = "remedis"
REPLY_TIMEOUT = 10.0
_TIME = pack([("TIME",)])
SLOW_LINK = 0.004  # seconds for a round trip
_TRIPS_PER_POLL = 25
_TRIPS_PER_LOOK = 50
_LOOK_EVERY = 0.1  # seconds between two readings of a server's memory
_WORTH_DOUBTING = 0.001  # seconds
_DOUBTED_FOR = 16  # requests
_TRUSTED_FOR = 4  # requests; each slow one shrinks the next batch, so this is short
_WAIT = b"*3\r\n$4\r\nWAIT\r\n"


class _Lost(TransientError):
    """The connection broke, so whether the server ran the batch is unknown."""


class _EarlyReply(NamedTuple):
    """The reply to a read that was sent ahead, with its seconds on the server and its bytes."""

    answer: Any
    seconds: float
    size: int


@dataclass
class LinkGroup(Pacer):
    """What the links of one job share: the network, the pace, and the writes that got no reply."""

    network: Network = field(default_factory=Network)
    name: str = CLIENT_NAME
    scripting: bool = True  # until a server refuses EVAL
    sharded: bool = False  # a server that is no cluster has refused keys of two slots, as a sharded endpoint does
    links: list["Link"] = field(default_factory=list)  # those that end with the job
    # By server process: the ids of the connections that were lost with a write on its way.
    to_fence: dict[str, list[int | None]] = field(default_factory=dict)
    unfenced: set[str] = field(default_factory=set)  # addresses at which such a write may still arrive
    write_guards: list[Callable[["Link"], None]] = field(default_factory=list)  # each may refuse a write, by raising


class Link:
    """One connection to a server, which opens on first use. It repeats a lost read, and never a lost write.

    A lost write can be held up in the network, and arrive late. So its connection is fenced, by CLIENT KILL,
    before the session sends that server anything else.
    """

    def __init__(self, endpoint: Endpoint, session: LinkGroup, db: int = 0, *, as_replica_reader: bool = False) -> None:
        """Set up a link, without connecting. `as_replica_reader` sends READONLY, to read from a cluster's replica."""
        self.endpoint = endpoint
        self.session = session
        self.db = db
        self.spent = 0.0  # seconds that the last pipeline held the server
        self.writes = 0
        self.connections = 0  # how often it has connected
        self.connected_at = 0.0  # when `about` was read, in seconds since 1970
        self.no_touch = False
        self.offered: dict[str, bool] = {}  # what is known of the server's commands
        self._as_replica_reader = as_replica_reader
        self._client_id: int | None = None
        self._wire: Wire | None = None
        self._ahead: list[_EarlyReply] | None = None  # where the reply to a read sent ahead is to go
        self._memory: Memory | None = None
        self._memory_read_at = 0.0
        self._about: dict[str, str] = {}
        self._clock_offset: float | None = None
        self._doubts_clock = 0  # for how many long requests to come
        self._trusts_clock = 0  # for how many slow requests to come
        self.round_trip = 0.0  # seconds, of a request that costs the server nothing

    @property
    def about(self) -> dict[str, str]:
        """The server section of INFO, which does not change while the process lives."""
        if not self._about:
            self.wire()
        return self._about

    @property
    def run_id(self) -> str:
        """The run id of the server that this link last reached, or ''. Asking does not connect."""
        return self._about.get("run_id", "")

    @property
    def password(self) -> str | None:
        """The password that the server accepted, for another server that must log in to it. Asking may connect."""
        return self.wire().password

    def reconnect(self) -> None:
        """Close the connection, forget what is known of the server, and connect again.

        Unlike an automatic reconnection, this accepts a server that has restarted.
        """
        self.close()
        self._about = {}
        self.offered = {}
        self._memory = None
        self.wire()

    def now_ms(self) -> int:
        """Return the time in milliseconds since 1970 by the server's clock, which is the one that expires keys.

        It is our own clock plus an offset that was measured on connecting. Where TIME is forbidden, the offset is 0.
        """
        self.wire()
        return int((time.time() + (self._clock_offset or 0.0)) * 1000)

    def wire(self) -> "Wire":
        """Return the open connection. If there is none, connect and log in first."""
        if self._wire is None:
            wire = self.session.network.open(self.endpoint)
            try:
                self._greet(wire)
            except Failure:
                wire.close()
                raise
            wire.socket.settimeout(max(REPLY_TIMEOUT, self.session.network.timeout))
            self._wire = wire
            self.connections += 1
        return self._wire

    def close(self) -> None:
        """Close the connection, and drop any read that was sent ahead. The next request connects again."""
        if self._wire:
            self._wire.close()
        self._wire = self._ahead = None

    def exchange(self, request: Request, allow: Collection[str], *, reading: bool) -> list[Any]:
        """Send a request, and return its replies. An error reply raises, unless its code is in `allow`.

        If an open connection breaks, a read is sent once more. A write is never repeated: it raises TransientError,
        and its connection is killed on the server before the next request.
        `reading` says that the request only reads. Before a write, the session's write guards may raise to refuse it.
        """
        if not request.count:
            self.spent = 0.0
            return []
        if reading and self._wire:
            with suppress(_Lost):
                self._fence()
                return self._timed(request, allow)
        self._fence()
        if reading:
            return self._timed(request, allow)
        self._begin_write()
        try:
            return self._timed(request, allow)
        except _Lost:
            self.session.to_fence.setdefault(self._process, []).append(self._client_id)
            raise

    @property
    def has_clock(self) -> bool:
        """Whether the server lets us use TIME."""
        return self._clock_offset is not None

    @property
    def is_slow(self) -> bool:
        """Whether a round trip takes at least SLOW_LINK seconds, which is longer than a usual batch's work."""
        return self.round_trip >= SLOW_LINK

    @property
    def poll_period(self) -> float:
        """The seconds to leave between routine checks: 25 round trips, so that they cost a slow link little."""
        return _TRIPS_PER_POLL * self.round_trip

    def recent_memory(self, *, fresh: bool = False) -> Memory:
        """Return the server's memory, from a reading that is kept for a moment. With `fresh`, ask in any case."""
        memory = self._memory
        # Over a slow link, the look must not take most of the time. Only a server without a limit can wait that long.
        period = _LOOK_EVERY if memory and memory.limit else max(_LOOK_EVERY, _TRIPS_PER_LOOK * self.round_trip)
        if memory is None or fresh or time.monotonic() - self._memory_read_at > period:
            spent = self.spent
            (info,) = self.exchange(Request.of([("INFO", "memory")]), (), reading=True)
            self.spent = spent
            self._memory = memory = Memory.from_info(parse_info(info))
            self._memory_read_at = time.monotonic()
        return memory

    def share_of_allowance(self, size: int) -> float:
        """Return what share `size` bytes are of the traffic that a nearly full cache can bear, or 0 for another server.

        This may read INFO. It never raises: if the server is lost, the next request finds that out.
        """
        if 2 * size <= REPLY_BUFFER:  # even a batch of twice the size needs no free memory
            return 0.0
        is_recent = time.monotonic() - self._memory_read_at < _TRIPS_PER_LOOK * self.round_trip
        if is_recent and self._memory and not self._memory.for_traffic:  # so that a slow link is spared the look
            return 0.0
        try:
            allowance = self.recent_memory().for_traffic
        except Failure:
            return 0.0
        return size / allowance if allowance else 0.0

    def write_spaced(self, commands: Sequence[Command], interval: float, allow: Collection[str]) -> list[Any]:
        """Send the writes `interval` seconds apart, and only then read and return all replies.

        Each write is timed as a batch of its own. An error reply raises, unless its code is in `allow`.
        The session's write guards may refuse them first. If the connection breaks, raise TransientError, and have that
        connection killed on the server before the next request.
        """
        self._fence()
        wire = self.wire()
        replies = []
        times = []
        self._begin_write()
        try:
            for number, command in enumerate(commands):
                time.sleep(interval if number else 0)
                wire.send(_TIME + pack([command]) + _TIME)
            self._catch_up(wire)
            for _ in commands:
                start, reply, end = wire.receive(3)
                replies.append(reply)
                if isinstance(start, list) and isinstance(end, list):
                    times.append(max(0.0, _seconds(end) - _seconds(start)))
        except Failure as failure:
            self.close()
            self.session.to_fence.setdefault(self._process, []).append(self._client_id)
            raise _Lost(str(failure)) from None
        # Among many batches one is slow by chance, and it must not set the size of all the next.
        for rank, seconds in enumerate(sorted(times)):
            self.session.charge(seconds, to_batch=rank <= len(times) * 3 // 4)
        self._raise_errors(replies, allow)
        return replies

    def read_ahead(self, command: Command) -> Callable[[], Any]:
        """Send a read now, so that the server works while we do. Return a function that gives its reply.

        If the read cannot be sent ahead, or its reply is lost, that function sends it in the ordinary way.
        """
        kept: list[_EarlyReply] = []
        if self._wire and self._clock_offset is not None and self._ahead is None:
            try:
                self._wire.send(_TIME + pack([command]) + _TIME)
                self._ahead = kept
            except TransientError:
                self.close()

        def reply() -> Any:
            """Return the reply to the read that was sent ahead. If none has come, or an error, send the read now.

            It also sets `spent` to the read's time on the server, and counts its bytes towards the running batch.
            """
            if self._wire and self._ahead is kept:
                try:
                    self._catch_up(self._wire)
                except Failure:
                    self.close()
            if not kept:  # it was not sent, or was lost or refused: the ordinary way deals with all of those
                return self.exchange(Request.of([command]), (), reading=True)[0]
            answer, self.spent, size = kept[0]
            self.session.charge_traffic(self, size)
            return answer

        return reply

    def _begin_write(self) -> None:
        """Call the session's write guards, any of which may raise to refuse the write. Then add one to `writes`."""
        for guard in self.session.write_guards:
            guard(self)
        self.writes += 1

    def _catch_up(self, wire: "Wire") -> None:
        """Receive the reply to a read that was sent ahead, if there is one, so that later replies stay in order.

        Unless it is an error, keep it for the caller of `read_ahead`, and add its server time to the session's total.
        """
        if (kept := self._ahead) is not None:
            self._ahead = None
            read_before = wire.bytes_read
            start, answer, end = replies = wire.receive(3)
            if ErrorReply not in map(type, replies):
                spent = max(0.0, _seconds(end) - _seconds(start))
                kept.append(_EarlyReply(answer, spent, wire.bytes_read - read_before))
                self.session.charge(spent, to_batch=False)

    @property
    def _process(self) -> str:
        """The server's run id, or else its address. A client id is valid only in the process that gave it."""
        return self.about.get("run_id") or self.endpoint.address

    def _fence(self) -> None:
        """Kill on the server each connection whose write got no reply, so that the write cannot arrive late.

        If one cannot be killed, add the server's address to `session.unfenced`.
        """
        self.wire()
        lost = self.session.to_fence.get(self._process)
        while lost:
            killed = None
            if lost[-1] is not None:
                (killed,) = self._timed(Request.of([("CLIENT", "KILL", "ID", lost[-1])]), ("ERR", "NOPERM"))
            if not isinstance(killed, int):
                self.session.unfenced.add(self.endpoint.address)
            lost.pop()

    def _timed(self, request: Request, allow: Collection[str]) -> list[Any]:
        """Send a request once, charge its server time and its bytes to the session, and return its replies.

        The time comes from a TIME before and after the request, where that is allowed, and is stored in `spent`.
        An error reply raises, unless its code is in `allow`. A broken connection is closed, and raises `_Lost`.
        """
        wire = self.wire()
        clocked = self._clock_offset is not None
        is_long = clocked and len(request.packed) > ONE_PACKET
        head, tail = (_TIME, _TIME) if clocked else (b"", b"")
        if with_statistics := is_long and (self.is_slow or self._doubts_clock > 0):
            head = STATISTICS + head
            tail = tail + STATISTICS
        errors_before = wire.errors
        started = time.perf_counter()
        try:
            wire.send(head + request.packed + tail)
            if clocked:
                self.session.work_until(wire.has_replied)
            self._catch_up(wire)
            read_before = wire.bytes_read
            replies = wire.receive(request.count + 2 * clocked + 2 * with_statistics)
        except LookAlikeError:
            raise
        except Failure as failure:
            self.close()
            raise _Lost(str(failure)) from None
        self.spent = max(0.0, time.perf_counter() - started - self.round_trip)
        statistics = (replies.pop(0), replies.pop()) if with_statistics else None
        reply_bytes = (
            wire.bytes_read - read_before - sum(len(each) for each in statistics or () if isinstance(each, bytes))
        )
        # The server holds one command at a time, and all replies until we have read them.
        self.session.charge_traffic(self, len(request.packed) // request.count + reply_bytes)
        if clocked:
            end, start = replies.pop(), replies.pop(0)
            if isinstance(start, list) and isinstance(end, list):
                self.spent = max(0.0, _seconds(end) - _seconds(start))
        if is_long:
            self._leave_out_link_time(statistics and seconds_by_statistics(request, *statistics))
        if not request.packed.startswith(_WAIT):  # WAIT blocks us, and nobody else
            self.session.charge(self.spent)
        if wire.errors != errors_before:
            self._raise_errors(replies, allow)
        return replies

    def _raise_errors(self, replies: Sequence[Any], allow: Collection[str]) -> None:
        """Raise Failure for the first error reply whose code is not allowed."""
        for reply in replies:
            if isinstance(reply, ErrorReply) and reply.code not in allow:
                raise explain(reply, self.endpoint)

    def _leave_out_link_time(self, by_statistics: float | None) -> None:
        """Lower `spent`, the last request's server time, to `by_statistics` if most of it was time on the network.

        `by_statistics` is the request's seconds by INFO commandstats, or None if those were not fetched.
        Fetching them costs time. So this also updates the counters that decide whether the next long requests fetch
        them: a request that seems slow turns that on, and requests on which both times agree turn it off.
        """
        if by_statistics is None:
            if self.spent > max(self.session.budget * AIM, _WORTH_DOUBTING):
                self._trusts_clock -= 1
                self._doubts_clock = max(self._doubts_clock, int(self._trusts_clock < 0))
        elif self.spent - by_statistics > max(by_statistics, _WORTH_DOUBTING / 2):
            self.spent = by_statistics
            self._doubts_clock = _DOUBTED_FOR
            self._trusts_clock = 0
        else:
            self._doubts_clock -= 1
            self._trusts_clock = _TRUSTED_FOR

    def _greet(self, wire: "Wire") -> None:
        """Set up a new connection: name it, turn on NO-TOUCH, select its database, read INFO and time a round trip.

        Store `about`, the client id and `no_touch`, and mark the wire if the server only imitates Redis.
        Raise TransientError if the server has restarted since this link last reached it.
        Raise Failure if it refuses INFO or SELECT, or if the address leads to a load balancer or a proxy like
        twemproxy.
        """
        endpoint = self.endpoint
        needed: list[Command] = [("INFO", "server")]
        if self.db:
            needed.append(("SELECT", self.db))
        if self._as_replica_reader:
            needed.append(("READONLY",))
        # An old server or a narrow ACL may refuse any of these.
        optional: list[Command] = [
            ("CLIENT", "SETNAME", self.session.name),
            ("CLIENT", "ID"),
            ("CLIENT", "NO-TOUCH", "ON"),
        ]
        try:
            wire.send(pack([*optional, *needed]))  # the name first, so that the slowlog shows the rest as ours
            _, client_id, no_touch, *replies = wire.receive(len(optional) + len(needed))
            refusal = next((reply for reply in replies if isinstance(reply, ErrorReply)), None)
            if refusal is None:
                self._time_the_link(wire)
        except TransientError as lost:
            if wire.was_hung_up_on:
                self.session.network.require_no_key_proxy(endpoint)
            raise wire.lost_at_once(lost) from None
        if refusal is not None:
            raise explain(refusal, endpoint)
        about = parse_info(replies[0])
        wire.look_alike = look_alike_in(about)
        self.session.network.require_one_server(endpoint, about.get("run_id", ""))
        if self._about and about.get("run_id") != self._about.get("run_id"):
            # Cursors and plans belong to the process that they were made with.
            raise TransientError(f"{endpoint.address} has restarted")
        self._about, self.connected_at = about, time.time()
        self._client_id = client_id if isinstance(client_id, int) else None
        self.no_touch = not isinstance(no_touch, ErrorReply)

    def _time_the_link(self, wire: "Wire") -> None:
        """Measure and store the round-trip time and, if TIME is allowed, the offset of the server's clock.

        Where TIME is forbidden, a batch's cost is later estimated as its elapsed time minus this round trip.
        """
        trips = []
        for _ in range(3):
            started = time.perf_counter()
            wire.send(_TIME)
            (clock,) = wire.receive(1)
            trips.append(time.perf_counter() - started)
            if isinstance(clock, list):
                self._clock_offset = _seconds(clock) + trips[-1] / 2 - time.time()
                break
        self.round_trip = min(trips)


def is_our_name(client_name: str) -> bool:
    """Return whether a client's name is one that remedis gives its connections."""
    return client_name.partition(":")[0] == CLIENT_NAME


def _seconds(clock: list[bytes]) -> float:
    """Return a reply of TIME in seconds."""
    return int(clock[0]) + int(clock[1]) / 1e6
