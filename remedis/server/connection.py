"""One server as a task sees it: read-only while it plans, and writable while it applies."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

from remedis.core.errors import CommandError, ReadOnlyError
from remedis.server.commands import in_capitals, only_reads
from remedis.server.feed import Feed
from remedis.server.info import Release, parse_fields, parse_info
from remedis.server.link import Link
from remedis.server.protocol import Argument, Command, ErrorReply, Request

if TYPE_CHECKING:
    from remedis.server.wire import Wire

# Without COMMAND, these are sent with no arguments. Each needs some, so it cannot run.
_SAFE_TO_PROBE = frozenset(
    [
        *("unlink", "pexpire", "pexpiretime", "hpexpireat", "hpexpiretime", "xautoclaim", "xgroup|create"),
        *("cluster|migration", "cluster|migrateslots", "cluster|slot-stats"),
    ]
)


class ReadOnlyServer:
    """A connection that can only read. Two are equal if they share a link."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.endpoint = link.endpoint
        self.session = link.session
        self.db = link.db

    def __eq__(self, other: object) -> bool:
        """Return whether `other` uses the same link. A connection equals its writable counterpart."""
        return isinstance(other, ReadOnlyServer) and other.link is self.link

    def __hash__(self) -> int:
        """Return a hash of the link, so that a connection and its writable counterpart are one dictionary key."""
        return id(self.link)

    def call(self, *command: Argument) -> Any:
        """Send one command, and return its reply. An error reply raises."""
        return self.pipeline([command])[0]

    def attempt(self, *command: Argument) -> Any:
        """Send a command as `call` does, but return None if the command is renamed away or the ACL forbids it."""
        try:
            return self.call(*command)
        except CommandError as refusal:
            if refusal.forbidden:
                return None
            raise

    def pipeline(self, commands: Sequence[Command], allow: Collection[str] = ()) -> list[Any]:
        """Send the commands as one pipeline, and return their replies. A read-only connection refuses writes.

        An error reply raises, unless its code is in `allow`: then it is returned as an ErrorReply.
        """
        reading = self._check_reading(commands)
        return self.link.exchange(Request.of(commands), allow, reading=reading)

    def each(
        self, prefix: Command, keys: Sequence[bytes], suffix: Command = (), allow: Collection[str] = ()
    ) -> list[Any]:
        """Send `*prefix, key, *suffix` for each key in one pipeline, and return the replies as `pipeline` does."""
        reading = self._check_reading([prefix])
        return self.link.exchange(Request.for_each(prefix, keys, suffix), allow, reading=reading)

    def ask_ahead(self, *command: Argument) -> Callable[[], Any]:
        """Send a read now, so that the server works while we do. Return a function that gives its reply.

        Raise ReadOnlyError if the command is not a read.
        """
        if not only_reads(command):
            raise ReadOnlyError(in_capitals(command[0]))
        return self.link.read_ahead(command)

    def another_connection(self, db: int = 0) -> "ReadOnlyServer":
        """Return a new read-only connection to the database `db` of this server. It is closed with the session."""
        self.session.links.append(link := Link(self.endpoint, self.session, db))
        return ReadOnlyServer(link)

    def monitor(self) -> Feed:
        """Send MONITOR on a new connection, and return the feed of commands that follows. The caller must close it."""
        return Feed(Link(self.endpoint, self.session), ("MONITOR",))

    def listen(self, channel: str) -> Feed:
        """SUBSCRIBE to a channel on a new connection, and return the feed of its messages. The caller must close it."""
        return Feed(Link(self.endpoint, self.session), ("SUBSCRIBE", channel))

    def info(self, section: str) -> dict[str, str]:
        """Return one section of INFO, by field."""
        return parse_info(self.call("INFO", section))

    def databases(self) -> dict[int, dict[str, str]]:
        """Return the INFO keyspace fields, such as 'keys' and 'expires', of each database with keys, by its number."""
        listed = self.info("keyspace").items()
        return {int(name[2:]): parse_fields(line) for name, line in listed if name[2:].isdecimal()}

    def key_count(self) -> int:
        """Return the number of keys in all databases."""
        return sum(int(fields["keys"]) for fields in self.databases().values())

    def command_calls(self) -> dict[str, int]:
        """Return how often each command has run, by name, from INFO commandstats. Those with no calls are left out.

        A subcommand is named as in 'xgroup|create'.
        """
        lines = self.info("commandstats").items()
        calls = {name.removeprefix("cmdstat_"): int(parse_fields(line).get("calls", 0)) for name, line in lines}
        return {name: times for name, times in calls.items() if times}

    def config(self, pattern: str) -> dict[str, str]:
        """Return the settings that match a glob, by name. The result is empty if the server refuses CONFIG GET."""
        (reply,) = self.pipeline([("CONFIG", "GET", pattern)], allow=("ERR", "NOPERM"))
        if isinstance(reply, ErrorReply):
            return {}
        words = [(word or b"").decode(errors="surrogateescape") for word in reply]
        return dict(zip(words[::2], words[1::2], strict=True))

    def setting(self, name: str) -> str | None:
        """Return a setting's value, or None where the server lacks it or hides CONFIG."""
        return self.config(name).get(name)

    def offers(self, command: str) -> bool:
        """Return whether the server knows a command, or a subcommand such as 'xgroup|create'. The answer is cached.

        It asks COMMAND INFO. Where that is refused, a few safe commands are probed, and all others give False.
        """
        if command not in self.link.offered:
            (described,) = self.pipeline([("COMMAND", "INFO", command)], allow=("ERR", "NOPERM"))
            known = self._probe(command) if isinstance(described, ErrorReply) else bool(described and described[0])
            self.link.offered[command] = known
        return self.link.offered[command]

    @property
    def keeps_idle_times(self) -> bool:
        """Whether our reads leave the keys' idle times alone (CLIENT NO-TOUCH, from Redis 7.2 on).

        It connects first, if the connection is not open yet.
        """
        self.connect()
        return self.link.no_touch

    @property
    def about(self) -> dict[str, str]:
        """The server section of INFO, which does not change while the process lives."""
        return self.link.about

    @property
    def spent(self) -> float:
        """The seconds of server time that the last request on this connection took."""
        return self.link.spent

    @cached_property
    def release(self) -> "Release":
        """The server's engine, Redis or Valkey, and its version."""
        return Release.of(self.about)

    def now_ms(self) -> int:
        """Return the time in milliseconds since 1970 by the server's clock, which is the one that expires keys."""
        return self.link.now_ms()

    def connect(self) -> None:
        """Connect now, and not at the first command."""
        self.link.wire()

    def close(self) -> None:
        """Close the connection. The next command connects again."""
        self.link.close()

    def _check_reading(self, commands: Sequence[Command]) -> bool:
        """Return True if all the commands only read, and otherwise raise ReadOnlyError.

        A command that is not on our list of reads passes if the server's COMMAND INFO flags it as readonly.
        """
        for name in {in_capitals(command[0]) for command in filterfalse(only_reads, commands)}:
            # The server knows the reads that our list lacks, such as a module's.
            (described,) = self.pipeline([("COMMAND", "INFO", name)], allow=("ERR", "NOPERM"))
            if not (isinstance(described, list) and described[0] and b"readonly" in described[0][2]):
                raise ReadOnlyError(name)
        return True

    def _probe(self, command: str) -> bool:
        """Send a command without arguments, and return whether the error shows that the server knows it.

        A command that is not in `_SAFE_TO_PROBE` is never sent, and gives False.
        """
        if command not in _SAFE_TO_PROBE:
            return False
        probe = Request.of([tuple(command.split("|"))])
        (reply,) = self.link.exchange(probe, ("ERR", "NOPERM", "OOM", "READONLY"), reading=True)
        return f"wrong number of arguments for '{command}'" in str(reply).lower()


class Server(ReadOnlyServer):
    """A connection that can write too."""

    def write_spaced(self, commands: Sequence[Command], interval: float, allow: Collection[str] = ()) -> list[Any]:
        """Send the writes `interval` seconds apart, and only then read and return all replies.

        On a slow link, this saves a round trip for each write.
        An error reply raises, unless its code is in `allow`.
        """
        return self.link.write_spaced(commands, interval, allow)

    def wire(self) -> "Wire":
        """Return the raw connection, for traffic other than requests and replies, such as a replication stream."""
        return self.link.wire()

    def _check_reading(self, commands: Sequence[Command]) -> bool:
        """Return whether the commands only read. This connection takes writes too."""
        return all(map(only_reads, commands))
