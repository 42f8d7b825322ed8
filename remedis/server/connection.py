"""A conversation with one server, timed by the server's own clock."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from remedis.errors import Disrupted, Failure, Refused
from remedis.server.commands import only_reads
from remedis.server.endpoint import Endpoint
from remedis.server.network import Network
from remedis.server.pacing import Pacer
from remedis.server.protocol import Argument, Command, ErrorReply, pack, pack_each
from remedis.server.refusals import explain

if TYPE_CHECKING:
    from remedis.server.wire import Wire

CLIENT_NAME = "remedis"
REPLY_TIMEOUT = 10.0
_TIME = pack([("TIME",)])
# Without COMMAND, these are sent with no arguments. Each needs some, so it cannot run.
_SAFE_TO_PROBE = frozenset(
    [
        *("unlink", "pexpiretime", "hpexpireat", "hpexpiretime", "xautoclaim", "xgroup|create"),
        *("cluster|migration", "cluster|migrateslots", "cluster|slot-stats"),
    ]
)


@dataclass
class Session(Pacer):
    """The connections of one job."""

    network: Network = field(default_factory=Network)
    may_write: bool = False  # the runner opens this gate only while an operation applies a step
    name: str = CLIENT_NAME
    scripting: bool = True  # until a server refuses EVAL
    servers: list["Server"] = field(default_factory=list)
    # By server process: the ids of the connections that were lost with a write on its way.
    to_fence: dict[str, list[int | None]] = field(default_factory=dict)
    unfenced: set[str] = field(default_factory=set)  # addresses at which such a write may still arrive

    def connect(self, endpoint: Endpoint, db: int = 0) -> "Server":
        self.servers.append(server := Server(endpoint, self, db))
        return server

    def require_fenced(self) -> None:
        """Call this before concluding, from a look at the server, that an unconfirmed write did not happen."""
        if self.unfenced:
            raise Failure(
                f"a write to {min(self.unfenced)} got no reply and may still arrive, since this user cannot close "
                "the lost connection (CLIENT ID, CLIENT KILL). Run again when the network is sound."
            )

    def close(self) -> None:
        while self.servers:
            self.servers.pop().close()


class Server:
    """Connects on first use. It repeats a lost read, and never a lost write.

    A lost write can be held up in the network, and arrive late. So its connection is fenced, by CLIENT KILL,
    before the session sends that server anything else.
    """

    def __init__(self, endpoint: Endpoint, session: Session, db: int = 0) -> None:
        self.endpoint = endpoint
        self.session = session
        self.db = db
        self.spent = 0.0  # seconds that the last pipeline held the server
        self.writes = 0
        self.connections = 0  # how often it has connected
        self.connected_at = 0.0  # when `about` was read, in seconds since 1970
        self.read_from_replica = False
        self._client_id: int | None = None
        self._no_touch = False
        self._wire: Wire | None = None
        self._ahead: list[tuple[Any, float]] | None = None  # where the reply to a read sent ahead is to go
        self._about: dict[str, str] = {}
        self._clock_offset: float | None = None
        self._round_trip = 0.0
        self._offered: dict[str, bool] = {}

    def call(self, *command: Argument) -> Any:
        return self.pipeline([command])[0]

    def attempt(self, *command: Argument) -> Any:
        """`call`, or None where the command is renamed away or outside the user's ACL."""
        try:
            return self.call(*command)
        except Refused as refusal:
            if refusal.forbidden:
                return None
            raise

    def pipeline(self, commands: Sequence[Command], allow: Collection[str] = ()) -> list[Any]:
        """One batch. An error raises, unless its code is allowed: then it is an ErrorReply."""
        return self._exchange(pack(commands), len(commands), all(map(only_reads, commands)), allow)

    def each(
        self, prefix: Command, keys: Sequence[bytes], suffix: Command = (), allow: Collection[str] = ()
    ) -> list[Any]:
        """One batch of the same command on many keys."""
        return self._exchange(pack_each(prefix, keys, suffix), len(keys), only_reads(prefix), allow)

    def ask_ahead(self, *command: Argument) -> Callable[[], Any]:
        """Send a read now and take its reply later, so that the server works while we do."""
        assert only_reads(command)
        kept: list[tuple[Any, float]] = []
        if self._wire and self._clock_offset is not None and self._ahead is None:
            try:
                self._wire.send(_TIME + pack([command]) + _TIME)
                self._ahead = kept
            except Disrupted:
                self.close()

        def reply() -> Any:
            if self._wire and self._ahead is kept:
                try:
                    self._catch_up(self._wire)
                except Failure:
                    self.close()
            if not kept:  # it was not sent, or was lost or refused: the ordinary way deals with all of those
                return self.call(*command)
            answer, self.spent = kept[0]
            return answer

        return reply

    def info(self, section: str) -> dict[str, str]:
        return parse_info(self.call("INFO", section))

    def config(self, pattern: str) -> dict[str, str]:
        """Settings by name; none where the server hides CONFIG, whatever error it answers."""
        (reply,) = self.pipeline([("CONFIG", "GET", pattern)], allow=("ERR", "NOPERM"))
        if isinstance(reply, ErrorReply):
            return {}
        words = [(word or b"").decode(errors="surrogateescape") for word in reply]
        return dict(zip(words[::2], words[1::2], strict=True))

    def offers(self, command: str) -> bool:
        """Whether the server knows a command, or a subcommand such as 'xgroup|create'."""
        if command not in self._offered:
            (described,) = self.pipeline([("COMMAND", "INFO", command)], allow=("ERR", "NOPERM"))
            known = self._probe(command) if isinstance(described, ErrorReply) else bool(described and described[0])
            self._offered[command] = known
        return self._offered[command]

    @property
    def keeps_idle_times(self) -> bool:
        """Whether our reads leave the keys' idle times alone (CLIENT NO-TOUCH, from Redis 7.2 on)."""
        self.wire()
        return self._no_touch

    @property
    def about(self) -> dict[str, str]:
        """INFO's server section, which does not change while the process lives."""
        if not self._about:
            self.wire()
        return self._about

    @cached_property
    def release(self) -> "Release":
        return Release.of(self.about)

    def now_ms(self) -> int:
        """The time by the server's clock, which is the one that expires keys."""
        self.wire()
        return int((time.time() + (self._clock_offset or 0.0)) * 1000)

    def wire(self) -> "Wire":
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
        if self._wire:
            self._wire.close()
        self._wire = self._ahead = None

    def _catch_up(self, wire: "Wire") -> None:
        if (kept := self._ahead) is not None:
            self._ahead = None
            start, answer, end = replies = wire.receive(3)
            if ErrorReply not in map(type, replies):
                kept.append((answer, spent := max(0.0, _seconds(end) - _seconds(start))))
                self.session.charge(spent, to_batch=False)

    def _exchange(self, packed: bytes, count: int, reading: bool, allow: Collection[str]) -> list[Any]:
        if not reading and not self.session.may_write:
            raise AssertionError("an operation tried to write while it was planning")
        if not count:
            self.spent = 0.0
            return []
        if reading and self._wire:
            with suppress(_Lost):
                self._fence()
                return self._timed(packed, count, allow)
        self._fence()
        if reading:
            return self._timed(packed, count, allow)
        self.writes += 1
        try:
            return self._timed(packed, count, allow)
        except _Lost:
            self.session.to_fence.setdefault(self._process, []).append(self._client_id)
            raise

    @property
    def _process(self) -> str:
        """Client ids mean something only to the process that gave them."""
        return self.about.get("run_id") or self.endpoint.address

    def _fence(self) -> None:
        self.wire()
        lost = self.session.to_fence.get(self._process)
        while lost:
            killed = None
            if lost[-1] is not None:
                (killed,) = self._timed(pack([("CLIENT", "KILL", "ID", lost[-1])]), 1, ("ERR", "NOPERM"))
            if not isinstance(killed, int):
                self.session.unfenced.add(self.endpoint.address)
            lost.pop()

    def _probe(self, command: str) -> bool:
        if command not in _SAFE_TO_PROBE:
            return False
        (reply,) = self._timed(pack([tuple(command.split("|"))]), 1, ("ERR", "NOPERM", "OOM", "READONLY"))
        return f"wrong number of arguments for '{command}'" in str(reply).lower()

    def _timed(self, packed: bytes, count: int, allow: Collection[str]) -> list[Any]:
        wire = self.wire()
        clocked = self._clock_offset is not None
        errors_before, started = wire.errors, time.perf_counter()
        try:
            wire.send(_TIME + packed + _TIME if clocked else packed)
            self._catch_up(wire)
            replies = wire.receive(count + 2 * clocked)
        except Failure as failure:
            self.close()
            raise _Lost(str(failure)) from None
        self.spent = max(0.0, time.perf_counter() - started - self._round_trip)
        if clocked:
            end, start = replies.pop(), replies.pop(0)
            if isinstance(start, list) and isinstance(end, list):
                self.spent = max(0.0, _seconds(end) - _seconds(start))
        if not packed.startswith(_WAIT):  # WAIT blocks us, and nobody else
            self.session.charge(self.spent)
        if wire.errors != errors_before:
            for reply in replies:
                if isinstance(reply, ErrorReply) and reply.code not in allow:
                    raise explain(reply, self.endpoint)
        return replies

    def _greet(self, wire: "Wire") -> None:
        endpoint = self.endpoint
        needed: list[Command] = [("INFO", "server")]
        if self.db:
            needed.append(("SELECT", self.db))
        if self.read_from_replica:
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
        except Disrupted as lost:
            raise wire.lost_at_once(lost) from None
        if refusal is not None:
            raise explain(refusal, endpoint)
        about = parse_info(replies[0])
        if self._about and about.get("run_id") != self._about.get("run_id"):
            # Cursors and plans belong to the process that they were made with.
            raise Disrupted(f"{endpoint.address} has restarted")
        self._about, self.connected_at = about, time.time()
        self._client_id = client_id if isinstance(client_id, int) else None
        self._no_touch = not isinstance(no_touch, ErrorReply)

    def _time_the_link(self, wire: "Wire") -> None:
        """Where TIME is forbidden, a batch costs its round trip less that of an empty one."""
        trips = []
        for _ in range(3):
            started = time.perf_counter()
            wire.send(_TIME)
            (clock,) = wire.receive(1)
            trips.append(time.perf_counter() - started)
            if isinstance(clock, list):
                self._clock_offset = _seconds(clock) + trips[-1] / 2 - time.time()
                break
        self._round_trip = min(trips)


_WAIT = b"*3\r\n$4\r\nWAIT\r\n"


class _Lost(Disrupted):
    """The connection broke, so whether the server ran the batch is unknown."""


@dataclass(frozen=True)
class Release:
    engine: str
    version: tuple[int, ...]

    @classmethod
    def of(cls, info: dict[str, str]) -> "Release":
        engine = "valkey" if "valkey_version" in info else "redis"
        number = info.get(f"{engine}_version", "0").partition("-")[0]
        return cls(engine, tuple(int(part) for part in number.split(".") if part.isdigit()))

    @property
    def number(self) -> str:
        return ".".join(map(str, self.version))

    def __str__(self) -> str:
        return f"{self.engine.title()} {self.number}"


def parse_info(reply: bytes) -> dict[str, str]:
    lines = reply.decode(errors="surrogateescape").split("\r\n")
    return dict(line.split(":", 1) for line in lines if ":" in line and not line.startswith("#"))


def parse_fields(value: str) -> dict[str, str]:
    """An INFO value such as 'keys=3,expires=0'."""
    return dict(item.split("=", 1) for item in value.split(",") if "=" in item)


def as_dict(flat: Sequence[Any]) -> dict[str, Any]:
    """A reply that alternates names and values."""
    return {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}


def _seconds(clock: list[bytes]) -> float:
    return int(clock[0]) + int(clock[1]) / 1e6
