"""One command, sent once."""

import hashlib
import json
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from remedis.core.errors import Failure, TransientError
from remedis.core.options import as_written
from remedis.core.results import Change
from remedis.core.secrets import without_secrets
from remedis.core.text import HIDDEN, is_secret, parse_name, show
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Scope
from remedis.framework.events import Event, Reply, Step, Summary, Tally
from remedis.framework.operation import Behaviour, Impact
from remedis.inventory.host import Host
from remedis.operations.runs.redis import rules
from remedis.server.commands import only_reads
from remedis.server.connection import ReadOnlyServer
from remedis.server.protocol import Command, ErrorReply
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS
from remedis.toolkit.keys.operation import DatabaseOperation
from remedis.toolkit.keys.sizing.sizer import KeySizer

_BIG_SIZE, _BIG_LENGTH = 2**20, 10_000  # bytes, elements
_LONGEST_MESSAGE = 200  # characters of the reply; a registered result has all of it


def _words(given: object) -> tuple[str, ...]:
    words = shlex.split(given) if isinstance(given, str) else given
    if not isinstance(words, list | tuple) or not words:
        raise ValueError("expected a list, such as [GET, mykey]")
    return tuple(as_written(word) for word in words)


class Redis(DatabaseOperation[Sequence[ReadOnlyServer]]):
    """Send one command, and register its reply.

    A command about keys goes to their primary, once. Any other goes to each selected server.
    """

    impact: ClassVar[Impact] = Impact.REMOVES
    no_undo: ClassVar[str] = "remedis does not know what a command has done"

    command: Annotated[tuple[str, ...], BeforeValidator(_words), WithJsonSchema({"type": ["array", "string"]})] = Field(
        repr=False, description="The command and its arguments."
    )

    @model_validator(mode="after")
    def _is_gentle(self) -> Self:
        if problem := rules.refusal(self._capitals):
            raise ValueError(problem)
        return self

    @property
    def behaviour(self) -> Behaviour:
        scope = Scope.SERVER if rules.is_for_each_server(self._capitals) else Scope.KEYSPACE
        return Behaviour(scope, Impact.REPORTS if only_reads(self._as_sent) else Impact.REMOVES)

    def lock_name(self) -> None:
        return None

    def options_for(self, host: Host) -> dict[str, Any]:
        """An argument may be a password."""
        return {
            "command": self._label,
            "sha256": hashlib.sha256(json.dumps(self.command).encode()).hexdigest(),
            "db": self.db,
        }

    def plan(self, context: PlanContext) -> Iterator[Step[Sequence[ReadOnlyServer]] | Event]:
        keys = self._keys(context)
        writes = self.behaviour.impact is Impact.REMOVES
        if writes and context.scope.has_keyspace and context.protected and not keys and self._capitals[0] != "PUBLISH":
            raise Failure(f"{self._capitals[0]} names no key, so it could change those that redis_protect covers")
        if writes and (protected := [key for key in keys if context.protects(key)]):
            yield Tally(protected_keys=len(protected))
            yield Summary(f"not sent: redis_protect covers {show(protected[0])}")
            return
        for key in keys:
            self._require_gentle(context, key)
        servers = self._servers(context, keys)
        if not writes:
            yield from self._report([server.call(*self._as_sent) for server in servers])
        else:
            if context.run.check:
                yield Summary(f"would send {self._label}")
            yield Step(servers, [Change(self._label, None, "sent")], idempotent=False, once="sent")

    def apply(self, work: Sequence[ReadOnlyServer], context: ApplyContext) -> Iterator[Event]:
        try:
            replies = [context.writable(server).call(*self._as_sent) for server in work]
        except TransientError as fault:
            raise Failure(f"{fault}; {self._label} may or may not have run, and is not sent again") from None
        yield Change(self._label, None, "sent")
        yield from self._report(replies)

    @cached_property
    def _capitals(self) -> list[str]:
        return [word.upper() for word in self.command]

    @property
    def _has_subcommand(self) -> bool:
        return rules.is_for_each_server(self._capitals) and self._capitals[0] not in ("ECHO", "PING", "SCAN")

    @cached_property
    def _as_sent(self) -> Command:
        names = 2 if self._has_subcommand or self._capitals[0] == "MEMORY" else 1
        return (*self._capitals[:names], *map(parse_name, self.command[names:]))

    @property
    def _label(self) -> str:
        """Without the values."""
        if self._capitals[0].startswith("EVAL"):
            return self._capitals[0]
        return " ".join([self._capitals[0], *self.command[1:2]])

    def _keys(self, context: PlanContext) -> list[bytes]:
        if not context.scope.has_keyspace:
            return []
        (keys,) = context.keyspace.primaries[0].pipeline([("COMMAND", "GETKEYS", *self._as_sent)], ("ERR", "NOPERM"))
        if not isinstance(keys, ErrorReply):
            return list(keys)
        if keys.code == "NOPERM" or "unknown command" in str(keys):
            raise Failure("without COMMAND GETKEYS, there is no telling whether the command is about a big key")
        return []

    def _servers(self, context: PlanContext, keys: Sequence[bytes]) -> Sequence[ReadOnlyServer]:
        if not context.scope.has_keyspace:
            return [context.session.connect(context.host.endpoint, context.db) if context.db else context.server]
        if keys:
            return [context.keyspace.primary_of(keys[0])]
        return context.keyspace.primaries[: 1 if self._capitals[0] == "PUBLISH" else None]

    def _require_gentle(self, context: PlanContext, key: bytes) -> None:
        kind = context.keyspace.call("TYPE", key).decode(errors="replace")
        if kind == "none" or rules.suits_a_big_key(self._capitals, kind):
            return
        (size,) = KeySizer(context.keyspace, may_read_keys=context.may_read_keys).measure([key])
        counts = context.may_read_keys and kind != "string" and kind in LENGTH_COMMANDS
        if size >= _BIG_SIZE or (counts and context.keyspace.call(LENGTH_COMMANDS[kind], key) >= _BIG_LENGTH):
            name = self._capitals[0]
            raise Failure(
                f"{name} is refused: {show(key)} is a big key, of {format_size(size)}, and it would stall the server. "
                f"Use {rules.task_for(name, kind)}"
            )

    def _report(self, replies: Sequence[Any]) -> Iterator[Event]:
        reply = _plain(replies[0] if len(replies) == 1 else list(replies))
        if self._capitals[:2] == ["CONFIG", "GET"]:
            for index in range(1, len(reply), 2):
                if reply[index] and is_secret(reply[index - 1]):
                    reply[index] = HIDDEN
        shown = without_secrets(reply)  # before it is cut or escaped
        said = shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
        yield Reply(reply)
        yield Summary(f"{self._label}: {said[:_LONGEST_MESSAGE]}{'...' if said[_LONGEST_MESSAGE:] else ''}")


def _plain(reply: Any) -> Any:
    if isinstance(reply, list):
        return [_plain(item) for item in reply]
    if not isinstance(reply, bytes):
        return str(reply) if isinstance(reply, ErrorReply) else reply
    try:
        return reply.decode()
    except UnicodeDecodeError:
        return show(reply)
