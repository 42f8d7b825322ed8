"""One command, sent once."""

import hashlib
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from remedis.core.errors import Failure, TransientError
from remedis.core.options import Metavar, as_written
from remedis.core.results import Change, Finding
from remedis.core.secrets import without_secrets
from remedis.core.text import HIDDEN, count, is_secret, show
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Scope
from remedis.framework.events import Event, Reply, Step, Summary, Tally
from remedis.framework.operation import Behaviour, Impact
from remedis.framework.views import Layout
from remedis.inventory.host import Host
from remedis.keyspace.members import mode_of, replicas_in
from remedis.keyspace.replication import within
from remedis.keyspace.routing import is_same_term
from remedis.operations.runs.redis import big_keys, rules, sort
from remedis.operations.runs.redis.words import as_bytes, as_word, number_at, without_values
from remedis.server.commands import only_reads
from remedis.server.connection import ReadOnlyServer
from remedis.server.protocol import Command, ErrorReply
from remedis.server.replication_stream import head_of
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS
from remedis.toolkit.keys.operation import DatabaseOperation
from remedis.toolkit.keys.reading.byte_budget import ByteBudget
from remedis.toolkit.keys.sizing.sizer import KeySizer

_LONGEST_MESSAGE = 200  # characters of the reply; a registered result has all of it
_LIST_OR_LINE = WithJsonSchema({"type": ["array", "string"]})


def _words(given: object) -> tuple[str, ...]:
    """Return the words of a command that is given as a line or a list. Raise ValueError if it has none."""
    words = shlex.split(given) if isinstance(given, str) else given
    if not isinstance(words, list | tuple) or not words:
        raise ValueError("expected a list, such as [GET, mykey]")
    return tuple(as_written(word) for word in words)


class _SentTo(list[str]):
    """The terms of the primaries that a job has sent its write to."""


class Redis(DatabaseOperation[Sequence[ReadOnlyServer]]):
    """Send one command, and show or register its reply. One that could stall a server is refused.

    A command about keys goes to their primary, once. SENTINEL goes to each selected Sentinel, and a command about
    a server, such as CONFIG or INFO, to each selected server. PUBLISH goes to one primary, and the rest to every one.
    """

    impact: ClassVar[Impact] = Impact.REMOVES
    no_undo: ClassVar[str] = "remedis does not know what a command has done"
    positional: ClassVar[str | None] = "command"
    example: ClassVar[str] = "remedis redis --limit cache CONFIG GET maxmemory"

    command: Annotated[tuple[str, ...], BeforeValidator(_words), _LIST_OR_LINE, Metavar("WORD...")] = Field(
        repr=False, description="The command and its arguments."
    )

    @model_validator(mode="after")
    def _is_gentle(self) -> Self:
        """Raise ValueError if the command is one that is refused on any server."""
        if problem := rules.refusal(self._capitals):
            raise ValueError(problem)
        return self

    @property
    def behaviour(self) -> Behaviour:
        """The task's scope and impact, which depend on the command.

        A read only reports. A command about a server goes to each server, and SENTINEL to each selected host.
        """
        scope = Scope.SERVER if rules.is_for_each_server(self._capitals) else Scope.KEYSPACE
        if self._capitals[0] == "SENTINEL":
            scope = Scope.HOST
        return Behaviour(scope, Impact.REPORTS if only_reads(self._as_sent) else Impact.REMOVES)

    def output_layout(self, check: bool) -> Layout:
        """Return how the terminal shows the result: as a report for a read, and host by host for a write."""
        return Layout.REPORT if self.behaviour.impact is Impact.REPORTS else Layout.EACH_HOST

    def as_given(self) -> dict[str, Any]:
        """Return the options for the history and a saved plan, with stars for the command's values."""
        return {**super().as_given(), "command": without_values(self.command)}

    def lock_name(self) -> None:
        """Return None: one command needs no lock."""
        return

    def options_for(self, host: Host) -> dict[str, Any]:
        """Return the options that a saved plan holds for a host: --db, and the command with stars for its values.

        A value may be a password, which even a hash would help to guess.
        """
        return {"command": without_values(self.command), "db": self.db}

    def released_options_for(self, host: Host) -> dict[str, Any]:
        """Return the options as the plans of earlier releases hold them: the command's start, its SHA-256, and --db."""
        name = self._capitals[0]
        return {
            "command": name if name.startswith("EVAL") else " ".join([name, *self.command[1:2]]),
            "sha256": hashlib.sha256(json.dumps(self.command).encode()).hexdigest(),
            "db": self.db,
        }

    def plan(self, context: PlanContext) -> Iterator[Step[Sequence[ReadOnlyServer]] | Event]:
        """Send a read at once, or yield the step for a write. Raise Failure for a command that could stall a server.

        A write to a key that redis_protect covers is not sent. If it names other keys too, that is a Failure.
        The server is asked which keys the command names, and they are measured unless their size does not matter.
        Also raise Failure if a write to keys has been sent, and their primary has since restarted or been replaced.
        """
        sent_to = context.job.kept(_SentTo)
        if not all(any(is_same_term(term, now) for now in context.keyspace.router.terms) for term in sent_to):
            raise Failure(f"{self._label} may be lost, since its primary has just been replaced. It is not sent again")
        keys = self._keys(context)
        writes = self.behaviour.impact is Impact.REMOVES
        if writes and context.scope.has_keyspace and context.protected and not keys and self._capitals[0] != "PUBLISH":
            raise Failure(f"{self._capitals[0]} names no key, so it could change those that redis_protect covers")
        if writes and (protected := [key for key in keys if context.protects(key)]):
            yield Tally(protected_keys=len(protected))
            if others := [key for key in keys if key not in protected]:  # a later step may count on that part
                raise Failure(
                    f"not sent: redis_protect covers {show(protected[0])}, so nothing is done with {show(others[0])}"
                )
            yield Summary(f"not sent: redis_protect covers {show(protected[0])}")
            return
        if not big_keys.is_always_gentle(self._capitals):
            self._require_gentle(context, keys, is_read=not writes)
        servers = self._servers(context, keys)
        self._require_fitting(servers)
        if self._capitals[0] == "WAITAOF":
            message = "covers only its own connection, so its reply says nothing of an earlier step's writes"
            yield Finding("writes-not-covered", "warning", "WAITAOF", message)
        if writes:
            yield Step(servers, [Change(self._label, None, "sent")], idempotent=False, once="sent")
            if keys and not sent_to:
                sent_to += map(context.keyspace.router.term_of, servers)
        else:
            yield from self._report([self._read(server) for server in servers])

    def apply(self, work: Sequence[ReadOnlyServer], context: ApplyContext) -> Iterator[Event]:
        """Send the command once to each server in `work`, and yield the change and the replies.

        After a transient error, raise Failure and do not retry, since the command may have run.
        """
        try:
            replies = [context.writable(server).call(*self._as_sent) for server in work]
        except TransientError as fault:
            raise Failure(f"{fault}; {self._label} may or may not have run, and is not sent again") from None
        yield Change(self._label, None, "sent")
        yield from self._report(replies)

    def summarise(self, counts: Mapping[str, int], check: bool) -> str:
        """Return "would send ..." in a check, and else '', since the reply is the message then."""
        return f"would send {self._label}" if check else ""

    @cached_property
    def _capitals(self) -> list[str]:
        """The command's words, unquoted and in capitals, so that quoting a word cannot get it past a rule."""
        return [as_bytes(word).upper().decode(errors="replace") for word in self.command]

    @cached_property
    def _as_sent(self) -> Command:
        """The command as it goes to the server: its name in capitals, and its arguments as bytes."""
        names = 2 if rules.has_subcommand(self._capitals) else 1
        return (*self._capitals[:names], *map(as_bytes, self.command[names:]))

    @property
    def _label(self) -> str:
        """The command's name, with its key or subcommand."""
        return " ".join(word for word in without_values(self.command)[:2] if word != HIDDEN)

    def _keys(self, context: PlanContext) -> list[bytes]:
        """Ask the server which keys the command names, and return them. A command about a server has none.

        Raise Failure if the server cannot tell, or if the command is unknown, has the wrong number of arguments,
        blocks, or names no key and is not known to be gentle.
        """
        if not context.scope.has_keyspace:
            return []
        name = self._capitals[0]
        questions: list[Command] = [("COMMAND", "GETKEYS", *self._as_sent), ("COMMAND", "INFO", name)]
        keys, described = context.keyspace.primaries[0].pipeline(questions, ("ERR", "NOPERM"))
        flags = described[0][2] if isinstance(described, list) and described[0] else []
        if isinstance(keys, ErrorReply):
            if keys.code == "NOPERM" or "unknown command" in str(keys):
                raise Failure("without COMMAND GETKEYS, there is no telling whether the command is about a big key")
            if described == [None]:
                raise Failure(f"{name} is refused: it is an unknown command on this server")
            if "number of arguments" in str(keys) and self.command[1:]:
                raise Failure(f"{name} is refused: it has the wrong number of arguments")
            keys = []
        if b"blocking" in flags and name not in ("WAIT", "WAITAOF", "XREAD", "XREADGROUP"):  # see `rules.refusal`
            raise Failure(f"{name} is refused: it blocks. Use until")
        if not (keys or b"module" in flags or rules.needs_no_key(self._capitals)):
            raise Failure(f"{name} is refused: it names no key, and {rules.UNKNOWN}")
        return list(keys)

    def _servers(self, context: PlanContext, keys: Sequence[bytes]) -> Sequence[ReadOnlyServer]:
        """Return the servers that the command is to be sent to.

        That is the primary of its first key, or the host itself for a command about a server, or else every primary.
        PUBLISH and SPUBLISH go to one primary.
        """
        if context.scope is Scope.HOST:
            return [context.server]
        if not context.scope.has_keyspace:
            return [context.session.connect(context.host.endpoint, context.db) if context.db else context.server]
        if keys:
            return [context.keyspace.primary_of(keys[0])]
        if self._capitals[0] == "SPUBLISH" and self.command[1:]:
            return [context.keyspace.primary_of(as_bytes(self.command[1]))]
        return context.keyspace.primaries[: 1 if self._capitals[0] == "PUBLISH" else None]

    def _require_fitting(self, servers: Sequence[ReadOnlyServer]) -> None:
        """Raise Failure if a SENTINEL command would go to a server that is no Sentinel.

        Also raise it if a server holds too many keys for the command, as CLUSTER REPLICATE needs an empty node.
        """
        most = rules.most_keys_on_server(self._capitals)
        for server in servers:
            if self._capitals[0] == "SENTINEL" and mode_of(server) != "sentinel":
                raise Failure(f"{self._label} is not sent: this server is no Sentinel. Select the Sentinels alone")
            if most is not None and (keys := server.key_count()) > most:
                raise Failure(
                    f"{self._label} is refused: the server holds {count(keys, 'key')}, so it could stall or lose "
                    "data. Use rebalance, add_node or bigkeys"
                )

    def _require_gentle(self, context: PlanContext, keys: Sequence[bytes], *, is_read: bool) -> None:
        """Measure the keys, and raise Failure if they are so big that the command would stall the server.

        The keys behind the patterns of SORT count too.
        For a read (`is_read`), also raise it if the reply is so big that the server might evict keys.
        """
        name = self._capitals[0]
        measured = []
        for key in keys:
            if not (found := _measure(context, key)):
                continue
            measured.append(found)
            if not big_keys.is_gentle_on(self._capitals, found):
                raise Failure(
                    f"{name} is refused: {show(key)} is a big key, of {format_size(found.size)}, and it would stall "
                    f"the server. Use {big_keys.task_for(name, found.type)}"
                )
        if not big_keys.are_gentle_together(self._capitals, measured):
            raise Failure(f"{name} is refused: its keys together are so big that it would stall the server. Use a loop")
        indirect = 0
        if name in ("SORT", "SORT_RO") and (is_read or context.may_read_keys):
            indirect = sort.bytes_behind_patterns(context, keys[0], [as_bytes(word) for word in self.command[2:]])
        if indirect > big_keys.MOST_BYTES:
            raise Failure(
                f"{name} is refused: its patterns lead to keys of {format_size(indirect)}, and it would stall the "
                "server. Read them in a loop"
            )
        reply = big_keys.most_bytes_read(self._capitals, measured) + indirect if is_read else 0
        if reply and reply > ByteBudget(context.keyspace).for_element(keys[0]):
            raise Failure(f"{name} is refused: a reply of {format_size(reply)} could make the server evict keys")

    def _read(self, server: ReadOnlyServer) -> Any:
        """Send a command that only reads, and return its reply.

        WAIT is answered from the replicas' offsets instead, so that it covers the writes of earlier steps.
        """
        if self._capitals[0] == "WAIT" and len(self.command) == 3:
            wanted, timeout = number_at(self._capitals, 1), number_at(self._capitals, 2)
            if wanted and timeout:
                return _replicas_caught_up(server, wanted, timeout / 1000)
        return server.call(*self._as_sent)

    def _report(self, replies: Sequence[Any]) -> Iterator[Event]:
        """Yield the replies as the step's result, and as a short summary that shows no secrets.

        The secret settings in a reply to CONFIG GET are hidden in the result too.
        """
        reply = _plain(replies[0] if len(replies) == 1 else list(replies))
        if self._capitals[:2] == ["CONFIG", "GET"]:
            for index in range(1, len(reply), 2):
                if reply[index] and is_secret(reply[index - 1]):
                    reply[index] = HIDDEN
        shown = without_secrets(reply)  # before it is cut or escaped
        said = shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
        yield Reply(reply)
        yield Summary(f"{self._label}: {said[:_LONGEST_MESSAGE]}{'...' if said[_LONGEST_MESSAGE:] else ''}")


def _measure(context: PlanContext, key: bytes) -> big_keys.MeasuredKey | None:
    """Return a key's type, size in bytes and number of elements, or None if it does not exist.

    The number is None for a string or a module's type, and if keys may not be read.
    """
    kind = context.keyspace.call("TYPE", key).decode(errors="replace")
    if kind == "none":
        return None
    (size,) = KeySizer(context.keyspace, may_read_keys=context.may_read_keys).measure([key])
    can_count = context.may_read_keys and kind != "string" and kind in LENGTH_COMMANDS
    return big_keys.MeasuredKey(kind, size, context.keyspace.call(LENGTH_COMMANDS[kind], key) if can_count else None)


def _replicas_caught_up(primary: ReadOnlyServer, wanted: int, seconds: float) -> int:
    """Wait up to `seconds` for `wanted` replicas to have all that the primary has now, and return how many have.

    WAIT itself covers only the writes of its own connection, and the earlier steps have used others.
    """
    head = head_of(primary.info("replication"))

    def caught_up() -> int:
        """Return how many online replicas have reached `head`. If too few have, make the primary ask them again."""
        info = primary.info("replication")
        online = [each for each in replicas_in(info) if each["state"] == "online"]
        if head_of(info).replication_id != head.replication_id:  # the offsets are of another stream
            return 0
        found = sum(int(each["offset"]) >= head.offset for each in online)
        if found < wanted:  # asking for one too many makes the primary ask them all for their offsets now
            primary.call("WAIT", len(online) + 1, 1)
        return found

    within(seconds, lambda: caught_up() >= wanted)
    return caught_up()


def _plain(reply: Any) -> Any:
    """Return a reply with its bytes and errors as text, also inside lists."""
    if isinstance(reply, list):
        return [_plain(item) for item in reply]
    if not isinstance(reply, bytes):
        return str(reply) if isinstance(reply, ErrorReply) else reply
    return as_word(reply)
