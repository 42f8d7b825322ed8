"""Reading many small targets at once. Their sizes are asked first, because anyone may have written them."""

from collections.abc import Iterable, Sequence
from typing import Any

from remedis.core.errors import CommandError
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.operations.data.split.json_objects import MAX_MEMBERS
from remedis.operations.data.split.layouts import Content, Layout, Place
from remedis.server.pacing import MAX_BATCH_BYTES
from remedis.server.protocol import Command, ErrorReply
from remedis.toolkit.keys.reading.elements import read_element, value_of_reply
from remedis.toolkit.keys.reading.values import ValueReader

UNRECOGNISED = {b"": b"another type, or far more than we would write"}
_ASSUMED_SIZE = 8 * 1024  # where no size can be asked for, this makes the steps small
_LEAST_MEMBER = 4  # bytes that a field of a hash takes


class TargetReader:
    """What the targets hold, in batches that are bounded by time and by bytes."""

    def __init__(self, keyspace: ReadOnlyKeyspace, layout: Layout, values: ValueReader) -> None:
        """Set up separate batch sizes for asking about targets and for reading their contents."""
        self._keyspace = keyspace
        self._layout = layout
        self._values = values
        self._lookups = keyspace.session.batches(limit=1024)
        self._reads = keyspace.session.batches(limit=1024)
        self._forbidden: set[object] = set()  # names of commands

    def existing(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return those of these keys that exist."""
        keyspace = self._keyspace
        found: set[bytes] = set()
        for batch in self._lookups.split(keys):
            if keyspace.is_cluster or keyspace.call("EXISTS", *batch):
                found.update(
                    key for key, exists in zip(batch, keyspace.each(("EXISTS",), batch), strict=True) if exists
                )
        return found

    def filled(self, places: Sequence[Place]) -> list[bool]:
        """Return for each of these fields of shared hashes whether it exists."""
        is_hash = self._layout.type == "hash"
        replies = self._ask([("HEXISTS", key, inner or b"") for key, inner in places]) if is_hash else None
        if replies is None:
            return [held is not None for held in self.read(places)]
        return [reply != 0 for reply in replies]

    def expiries(self, keys: Sequence[bytes]) -> list[int | None]:
        """Return when each key expires, in milliseconds since 1970, or None if it has no TTL or does not exist."""
        return [at for batch in self._lookups.split(keys) for at in self._keyspace.expiries(batch)]

    def expiries_at(self, places: Sequence[Place]) -> list[int | None]:
        """Return when each target expires, in milliseconds since 1970, or None if it does not.

        For a field of a shared hash, that is the earlier of the key's expiry and the field's own.
        """
        of_keys = self.expiries([place.key for place in places])
        if not (self._layout.shares_keys and self._layout.type == "hash" and self._keyspace.offers("hpexpiretime")):
            return of_keys
        commands = [("HPEXPIRETIME", key, "FIELDS", 1, inner or b"") for key, inner in places]
        replies = (
            reply
            for batch in self._lookups.split(commands)
            for reply in self._keyspace.pipeline(batch, allow=("WRONGTYPE",))
        )
        own = [reply[0] if isinstance(reply, list) and reply[0] > 0 else None for reply in replies]
        return [min(filter(None, both), default=None) for both in zip(of_keys, own, strict=True)]

    def read(self, places: Sequence[Place]) -> list[Content | None]:
        """Return what each target holds: None if absent, UNRECOGNISED for another type or too many fields.

        Sizes are asked first, and a big hash is read in pages. Raise Failure if a value would stall the server.
        """
        max_bytes = self.batch_bytes(place.key for place in places)
        contents: dict[Place, Content | None] = {}
        plain = []
        for place, size in zip(places, self._sizes(places), strict=True):
            if size is None:
                contents[place] = UNRECOGNISED
            elif size <= max_bytes:
                plain.append((place, size))
            elif self._layout.kind == "json":
                pages = self._values.pages(place.key, "hash")
                contents[place] = {name: value for page in pages for name, value in page} or None
            else:
                self._values.require_gentle(place.key, size)
                plain.append((place, size))
        for batch in self._reads.split(plain, lambda item: item[1], max_bytes=max_bytes):
            replies = self._keyspace.pipeline([self.command(place) for place, _ in batch], allow=("WRONGTYPE",))
            contents.update((place, _content(reply)) for (place, _), reply in zip(batch, replies, strict=True))
        return [contents[place] for place in places]

    def command(self, place: Place) -> Command:
        """Return the command that reads a target."""
        if place.field is not None:
            return read_element(self._layout.type, place.key, place.field)
        # Not HGETALL: a key that is not ours may be huge.
        return ("HSCAN", place.key, 0, "COUNT", 2 * MAX_MEMBERS) if self._layout.kind == "json" else ("GET", place.key)

    def batch_bytes(self, keys: Iterable[bytes]) -> int:
        """Return the most bytes for one batch on these keys: the smallest budget among the servers that hold them."""
        keyspace = self._keyspace
        one_each = {}
        for key in keys:
            one_each[keyspace.primary_of(key)] = key
            if len(one_each) >= len(keyspace.primaries):
                break
        return min(map(self._values.budget.for_batch, one_each.values()), default=MAX_BATCH_BYTES)

    def _sizes(self, places: Sequence[Place]) -> Sequence[int | None]:
        """Return each target's size in bytes, or None for a hash with more fields than we would write."""
        if self._layout.kind == "json":
            return self._hash_sizes([place.key for place in places])
        if self._layout.type != "hash":
            return [len(place.field or b"") for place in places]
        return self._lengths([("STRLEN", key) if inner is None else ("HSTRLEN", key, inner) for key, inner in places])

    def _hash_sizes(self, keys: Sequence[bytes]) -> list[int | None]:
        """Return each hash's size in bytes: 0 if it is absent, and None if it has more fields than we would write."""
        usage = self._ask([("MEMORY", "USAGE", key, "SAMPLES", MAX_MEMBERS) for key in keys])
        sizes = dict(zip(keys, [size or 0 for size in usage], strict=True)) if usage is not None else {}
        unsure = [key for key in keys if usage is None or sizes[key] > MAX_MEMBERS * _LEAST_MEMBER]
        lengths = dict(zip(unsure, self._lengths([("HLEN", key) for key in unsure]), strict=True))
        if usage is None:
            sizes = self._sum_of_fields({key: length for key, length in lengths.items() if 0 < length <= MAX_MEMBERS})
        return [None if lengths.get(key, 0) > MAX_MEMBERS else sizes.get(key, 0) for key in keys]

    def _sum_of_fields(self, lengths: dict[bytes, int]) -> dict[bytes, int]:
        """Return each hash's size in bytes, as the sum of its fields and values, for a server without MEMORY USAGE.

        `lengths` has each hash's number of fields.
        """
        sizes = dict.fromkeys(lengths, 0)
        for keys in self._reads.split(list(lengths), lambda key: 64 * lengths[key]):
            replies = self._ask([("HKEYS", key) for key in keys])
            if replies is None:
                return dict.fromkeys(lengths, _ASSUMED_SIZE)
            hashes = [(key, names) for key, names in zip(keys, replies, strict=True) if isinstance(names, list)]
            fields = [(key, name) for key, names in hashes for name in names]
            for (key, name), size in zip(fields, self._lengths([("HSTRLEN", *field) for field in fields]), strict=True):
                sizes[key] += len(name) + size
        return sizes

    def _lengths(self, commands: Sequence[Command]) -> list[int]:
        """Send length commands such as STRLEN, and return the lengths.

        A key of another type gives 0. If the command is forbidden, each gives an assumed size.
        """
        replies = self._ask(commands)
        if replies is None:
            return [_ASSUMED_SIZE] * len(commands)
        return [reply if isinstance(reply, int) else 0 for reply in replies]

    def _ask(self, commands: Sequence[Command]) -> list[Any] | None:
        """Send these commands, all of one name, in batches, and return their replies. WRONGTYPE counts as a reply.

        Return None if the server or the ACL forbids that command. It is then not tried again.
        """
        if commands and commands[0][0] in self._forbidden:
            return None
        replies = []
        try:
            for batch in self._lookups.split(commands):
                replies += self._keyspace.pipeline(batch, allow=("WRONGTYPE",))
        except CommandError as refusal:
            if not refusal.forbidden:
                raise
            self._forbidden.add(commands[0][0])
            return None
        return replies


def _content(reply: Any) -> Content | None:
    """Return what a reply shows of a target: None if absent, UNRECOGNISED for another type or too many fields."""
    if isinstance(reply, ErrorReply):
        return UNRECOGNISED
    if not isinstance(reply, list):
        return value_of_reply(reply)
    cursor, flat = reply
    return UNRECOGNISED if cursor != b"0" else dict(zip(flat[::2], flat[1::2], strict=True)) or None
