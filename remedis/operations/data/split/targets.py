"""Writing the targets. Every write is conditional on what was read."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

from remedis.keyspace.conditional import ConditionalWrite, still_expires, write_conditionally
from remedis.keyspace.keyspace import Keyspace
from remedis.operations.data.split.layouts import Content, Layout, Place
from remedis.server.protocol import Command
from remedis.toolkit.keys.reading.elements import add_element, element_is, write_element
from remedis.toolkit.keys.transfer.whole_key import CLOCK_ERROR_MS


class Cell(NamedTuple):
    """What one field of the source should be at its target."""

    place: Place
    content: Content | None
    expires_at: int | None


class Replacement(NamedTuple):
    """A cell to write, and what its target must still hold."""

    cell: Cell
    old: Content | None
    set_ttl: bool
    more_guards: Sequence[tuple[Command, Any]] = ()


def size_of(content: Content | None) -> int:
    """Return the bytes in a target's value, or in its fields and their values."""
    if isinstance(content, dict):
        return sum(map(len, content)) + sum(map(len, content.values()))
    return len(content or b"")


class TargetWriter:
    """Sends one batch of writes, and tells from the replies which were made."""

    def __init__(self, keyspace: Keyspace, layout: Layout) -> None:
        self._keyspace = keyspace
        self._layout = layout
        self.key_expires_at: int | None = None  # the source's own TTL, which shared hashes get as a whole

    def create(self, cells: Sequence[Cell]) -> list[bool]:
        """Add each cell as a field of its shared key unless that field exists. Return for each whether it was added."""
        if any(cell.expires_at for cell in cells):
            return self.replace([Replacement(cell, None, True) for cell in cells])
        kind = self._layout.type
        commands = [add_element(kind, key, inner or b"", cast(bytes, content)) for (key, inner), content, _ in cells]
        return [reply == 1 for reply in self._keyspace.pipeline(commands, allow=("WRONGTYPE",))]

    def replace(self, changes: Sequence[Replacement]) -> list[bool]:
        """Write each cell by compare-and-set, and return for each whether it was written."""
        conditional = []
        for cell, old, set_ttl, more_guards in changes:
            writes = self._writes(cell, old)
            if set_ttl:
                writes += self._ttl(cell)
            conditional.append(ConditionalWrite(cell.place.key, [*self._guards(cell.place, old), *more_guards], writes))
        return write_conditionally(self._keyspace, conditional)

    def replace_ttls(self, changes: Sequence[tuple[Cell, int]]) -> list[bool]:
        """Set or clear the TTL of each cell's key, and not its value. Return for each whether that was done.

        Each cell comes with its key's old expiry. A key that has got another one since is left alone.
        """
        conditional = []
        for cell, old in changes:
            guard = still_expires(self._keyspace, cell.place.key, old, CLOCK_ERROR_MS)
            conditional.append(ConditionalWrite(cell.place.key, [guard], self._ttl(cell)[:1]))
        return write_conditionally(self._keyspace, conditional)

    def expiry_of_key(self, cell: Cell) -> int | None:
        """Return when a target's key is to expire: with its field, or with the source if fields share the key."""
        return cell.expires_at if cell.place.field is None else self.key_expires_at

    def _guards(self, place: Place, old: Content | None) -> list[tuple[Command, Any]]:
        """Return the reads, with their expected replies, that show that a target still holds `old`."""
        if isinstance(old, dict):
            return [(("HLEN", place.key), len(old)), (("HMGET", place.key, *old), list(old.values()))]
        if old is None and place.field is None:
            return [(("EXISTS", place.key), 0)]
        if place.field is not None:
            return [element_is(self._layout.type, place.key, place.field, old)]
        return [(("GET", place.key), old)]

    def _writes(self, cell: Cell, old: Content | None) -> list[Command]:
        """Return the commands that turn a target from `old` into the cell's content, or delete it if that is None."""
        (key, inner), content, _ = cell
        if not isinstance(content, dict):
            if inner is not None:
                return [write_element(self._layout.type, key, inner, content)]
            return [self._keyspace.unlink(key) if content is None else ("SET", key, content, "KEEPTTL")]
        dropped = [name for name in old if name not in content] if isinstance(old, dict) else []
        write: Command = ("HSET", key, *chain.from_iterable(content.items()))
        return [write, ("HDEL", key, *dropped)] if dropped else [write]

    def _ttl(self, cell: Cell) -> list[Command]:
        """Return the commands that set or clear the TTL of a cell's key, and set its field's if that differs."""
        (key, inner), content, expires_at = cell
        if content is None:
            return []
        of_key = self.expiry_of_key(cell)
        commands: list[Command] = [("PEXPIREAT", key, of_key) if of_key else ("PERSIST", key)]
        if inner is not None and expires_at and expires_at != of_key:  # HSET has cleared the field's old TTL
            commands.append(("HPEXPIREAT", key, expires_at, "FIELDS", 1, inner))
        return commands
