"""A keyspace as a source: it gives keys whole, in replies that are bounded before they are built."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

from remedis.core.key_page import PAGE_BYTES, PAGED_TYPES, SMALL_KEY_BYTES, SMALL_KEY_WORDS, KeyPage
from remedis.core.units import format_size
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.keyspace.transaction import Transaction
from remedis.rdb.payload import portable
from remedis.server.connection import Server
from remedis.server.protocol import Command, ErrorReply
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS, KeyInfo, is_module_type
from remedis.toolkit.keys.reading.elements import CollectionType, ElementReader
from remedis.toolkit.keys.reading.round_trips import ask_each, run_reads
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.freeing import LARGEST_GENTLE_FREE, has_few_parts, heavy_groups, stall_of_groups
from remedis.toolkit.keys.removal.scanned import field_expiries
from remedis.toolkit.keys.removal.stream_state import read_state
from remedis.toolkit.keys.sizing.sizer import KeySizer, has_memory_usage
from remedis.toolkit.keys.transfer.whole_key import WholeKey

# The command and the arguments that read a small key. Each is bounded, in case the key has grown since it was sized.
SMALL_READS: dict[str, tuple[str, Command]] = {
    "string": ("GETRANGE", (0, SMALL_KEY_BYTES)),
    "list": ("LRANGE", (0, SMALL_KEY_WORDS)),
    "zset": ("ZRANGE", (0, SMALL_KEY_WORDS // 2, "WITHSCORES")),
    "hash": ("HSCAN", (0, "COUNT", SMALL_KEY_WORDS + 1)),
    "set": ("SSCAN", (0, "COUNT", SMALL_KEY_WORDS + 1)),
}
NAMED_ELEMENTS: dict[str, CollectionType] = {"hash": "hash", "set": "set", "zset": "zset"}
_GONE = -2
_MOST_IN_A_BATCH = 8192


class Survey(NamedTuple):
    """The keys that exist, sorted without a look inside any."""

    small: dict[str, dict[bytes, int]]  # by type: each key with its size
    others: list[bytes]

    @property
    def small_keys(self) -> list[bytes]:
        """The names of the small keys of all types."""
        return [key for sizes in self.small.values() for key in sizes]


class KeyReader:
    """Reads the keys of one keyspace. It uses no script and no command on two keys, so it works on any topology."""

    def __init__(self, keyspace: ReadOnlyKeyspace, *, allow_stall: bool = False) -> None:
        """Set up to read keys of this keyspace. With `allow_stall`, no single element is too large."""
        self.keyspace = keyspace
        self.values = ValueReader(keyspace, allow_stall)
        self.elements = {name: ElementReader(keyspace, self.values, kind) for name, kind in NAMED_ELEMENTS.items()}
        self._sizer = KeySizer(keyspace, may_read_keys=False)
        self._lookups = keyspace.session.batches(start=128, limit=_MOST_IN_A_BATCH)
        self._reads = {kind: keyspace.session.batches(start=32, limit=_MOST_IN_A_BATCH) for kind in PAGED_TYPES}

    @cached_property
    def knows_memory(self) -> bool:
        """Whether the servers have MEMORY USAGE. Without it, a survey resets the idle times of strings."""
        return all(map(has_memory_usage, self.keyspace.primaries))

    def by_type(self, keys: Sequence[bytes]) -> dict[str, list[bytes]]:
        """Return those of the keys that exist, by their type."""
        types = ask_each(self.keyspace, self._lookups, ("TYPE",), keys)
        return {kind.decode(): list(compress(keys, map(kind.__eq__, types))) for kind in sorted(set(types) - {b"none"})}

    def existing(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return those of these keys that exist."""
        return {key for alike in self.by_type(keys).values() for key in alike}

    def survey(self, keys: Sequence[bytes]) -> Survey:
        """Sort the keys that exist into small ones, by type and with their sizes, and all others."""
        survey = Survey({}, [])
        for kind, alike in self.by_type(keys).items():
            small = self._small(kind, alike)
            if small:
                survey.small[kind] = small
            if len(small) < len(alike):
                survey.others.extend(key for key in alike if key not in small)
        return survey

    def read(self, keys: Sequence[bytes]) -> Iterator["KeyPage | LiveKey"]:
        """Yield the keys that exist: the small ones in pages with their values, and each other one as a LiveKey."""
        small, others = self.survey(keys)
        for kind, sizes in small.items():
            yield from self.pages(kind, sizes, others)
        yield from self.whole_keys(others)

    def whole_keys(self, keys: Sequence[bytes]) -> Iterator["LiveKey"]:
        """Yield a LiveKey, with its type and expiry, for each of these keys that exists when its turn comes."""
        for key in keys:  # each is looked at when its turn has come, since the one before may take long
            if found := self.whole_key(key):
                yield found

    def whole_key(self, key: bytes) -> "LiveKey | None":
        """Return a reader for one key of any size, or None if it does not exist.

        The key's type and expiry are read now, and its contents only when they are asked for.
        """
        kind = self.keyspace.call("TYPE", key).decode()
        expires_at = self.expiries([key])[0]
        return None if kind == "none" or expires_at == _GONE else LiveKey(self, key, kind, expires_at)

    def pages(self, kind: str, sizes: Mapping[bytes, int], unfit: list[bytes]) -> Iterator[KeyPage]:
        """Read small keys of one type, and yield them in pages. `sizes` maps the keys to their sizes in bytes.

        Keys that have grown, gone or have TTLs on fields are added to `unfit` instead.
        """
        command, arguments = SMALL_READS[kind]
        keys = list(sizes)
        most_bytes = self.values.budget.for_batch(keys[0])
        names: list[bytes] = []
        replies: list[Any] = []
        size = 0
        for batch in self._reads[kind].split(keys, sizes.__getitem__, max_bytes=most_bytes):
            replies += self.keyspace.each((command,), batch, arguments, allow=("WRONGTYPE",))
            names += batch
            size += sum(map(sizes.__getitem__, batch))
            if size >= PAGE_BYTES:
                yield from self._page(kind, names, replies, unfit)
                names = []
                replies = []
                size = 0
        yield from self._page(kind, names, replies, unfit)

    def expiries(self, keys: Sequence[bytes]) -> list[int]:
        """Return when each key expires, in Unix milliseconds: 0 without a TTL, and a negative number if it is gone."""
        if self.keyspace.offers("pexpiretime"):
            times = ask_each(self.keyspace, self._lookups, ("PEXPIRETIME",), keys)
            return [0 if at == -1 else at for at in times]
        times = []
        for batch in self._lookups.split(keys):
            remaining, now = self.keyspace.each(("PTTL",), batch), self.keyspace.primary_of(batch[0]).now_ms()
            times += [now + left if left >= 0 else 0 if left == -1 else left for left in remaining]
        return times

    def may_have_field_ttls(self) -> bool:
        """Return whether a hash in this database may have a field with a TTL, as far as INFO tells."""
        if not self.keyspace.offers("hpexpiretime"):
            return False
        counts = (primary.databases().get(self.keyspace.db) for primary in self.keyspace.primaries)
        return any(each.get("subexpiry", each.get("keys_with_volatile_items")) != "0" for each in counts if each)

    def with_field_ttls(self, key: bytes, items: Sequence[Any]) -> list[Any]:
        """Ask when these fields of a hash expire, and return the [name, value] items with any expiry (Unix ms) added.

        Fields that have gone are left out.
        """
        replies = self.keyspace.pipeline(field_expiries(key, [item[0] for item in items]))
        times = (at for reply in replies for at in reply)
        return [[*item, at] if at > 0 else item for item, at in zip(items, times, strict=True) if at != _GONE]

    def sizes(self, keys: Sequence[bytes]) -> list[int]:
        """Return about how many bytes each key takes: 0 if it is gone, and 1 if the server has no MEMORY USAGE."""
        return [size or 0 for size in self._sizer.estimate(keys)]

    def stall_of_unlink(self, held: "LiveKey") -> str:
        """Return why unlinking this key would stall the server, or '' if it would not, or if stalls are allowed."""
        if self.values.budget.allow_stall:
            return ""
        if held.is_opaque:
            size = self.sizes([held.key])[0] if is_module_type(held.type) else 0
            return f"a module may free its {format_size(size)} in one piece" if size > LARGEST_GENTLE_FREE else ""
        info = KeyInfo(held.key, held.type, length := held.length())
        if groups := heavy_groups(self.keyspace, info):
            return stall_of_groups(self.keyspace, held.key, groups)
        is_string = held.type == "string"
        size = length if is_string else self.sizes([held.key])[0]
        if size <= LARGEST_GENTLE_FREE:
            return ""
        is_at_once = is_string or not self.keyspace.offers("unlink") or has_few_parts(self._sizer, info)
        return f"freeing its {format_size(size)} in one piece stalls the server" if is_at_once else ""

    def _small(self, kind: str, keys: list[bytes]) -> dict[bytes, int]:
        """Return those of the keys that are known to be small enough for a page, with their sizes.

        It goes by MEMORY USAGE. Without that, only strings can be known to be small, by STRLEN.
        """
        if kind not in PAGED_TYPES:
            return {}
        if self.knows_memory:
            estimates = _within_limit(dict(zip(keys, self._sizer.estimate(keys), strict=True)))
            return estimates if kind == "string" else _within_limit(self._sizer.refine(estimates))
        if kind != "string":  # nothing tells how big its elements are
            return {}
        lengths = ask_each(self.keyspace, self._lookups, ("STRLEN",), keys)
        return _within_limit({key: len(key) + (length or 0) + 1 for key, length in zip(keys, lengths, strict=True)})

    def _page(self, kind: str, keys: list[bytes], replies: list[Any], unfit: list[bytes]) -> Iterator[KeyPage]:
        """Yield one page of these keys, with the values in `replies` and with their expiries, which are read now.

        Keys that have grown, gone or have TTLs on fields are added to `unfit` instead. An empty page is not yielded.
        """
        if not keys:
            return
        page = KeyPage(kind, keys, _values(kind, replies), self.expiries(keys))
        if kind == "string" and b"" in page.values:
            self._confirm_empty_strings(page)
        if kind == "hash" and self.may_have_field_ttls():
            self._leave_out_timed_hashes(page)
        if None in page.values or min(page.expiries) < 0:
            fits = [value is not None and at >= 0 for value, at in zip(page.values, page.expiries, strict=True)]
            unfit += (key for key, is_fit in zip(keys, fits, strict=True) if not is_fit)
            page = page.pick(compress(range(len(page)), fits))
        if page:
            yield page

    def _confirm_empty_strings(self, page: KeyPage) -> None:
        """Check the page's empty strings again, and set the value to None where the key is missing or not empty.

        GETRANGE gives a missing key as an empty string, and the key may be back by the time its TTL is read.
        """
        for batch in self._lookups.split([index for index, value in enumerate(page.values) if value == b""]):
            reads: list[Command] = [(name, page.keys[index]) for index in batch for name in ("STRLEN", "EXISTS")]
            replies = self.keyspace.pipeline(reads, allow=("WRONGTYPE",))
            for index, length, exists in zip(batch, replies[::2], replies[1::2], strict=True):
                if length != 0 or not exists:
                    page.values[index] = None

    def _leave_out_timed_hashes(self, page: KeyPage) -> None:
        """Set the page's value to None for each hash that has TTLs on its fields, or has lost a field meanwhile."""
        read = [index for index, words in enumerate(page.values) if words]
        for batch in self._reads["hash"].split(read, lambda index: 32 * len(page.values[index])):
            reads = [field_expiries(page.keys[index], page.values[index][::2])[0] for index in batch]
            for index, times in zip(batch, self.keyspace.pipeline(reads, allow=("WRONGTYPE",)), strict=True):
                if isinstance(times, ErrorReply) or set(times) != {-1}:
                    page.values[index] = None


def _within_limit(sizes: Mapping[bytes, Any]) -> dict[bytes, int]:
    """Return the sizes of the keys that exist and are small enough for a page."""
    if all(sizes.values()) and max(sizes.values(), default=0) <= SMALL_KEY_BYTES:
        return dict(sizes)
    return {key: size for key, size in sizes.items() if size and size <= SMALL_KEY_BYTES}


def _values(kind: str, replies: list[Any]) -> list[Any]:
    """Return the values in the replies to SMALL_READS. None stands for a key that has grown, gone or changed type."""
    if kind == "string":
        return [reply if type(reply) is bytes and len(reply) <= SMALL_KEY_BYTES else None for reply in replies]
    if kind in ("hash", "set"):
        replies = [reply[1] if type(reply) is list and reply[0] == b"0" else None for reply in replies]
    return [words if type(words) is list and 0 < len(words) <= SMALL_KEY_WORDS else None for words in replies]


class LiveKey(WholeKey):
    """A key on a server. Clients may write it while it is read."""

    def __init__(self, reader: KeyReader, key: bytes, kind: str, expires_at: int) -> None:
        """Stand for a key of the type `kind`. Its contents are read through `reader` only when they are asked for."""
        super().__init__(key, kind, expires_at)
        self.reader = reader
        self._keyspace = reader.keyspace
        self._last_id: bytes | None = None
        self._watched_entry: Any = None

    def batches(self) -> Iterator[list[Any]]:
        """Read the key from the server, and yield its items in batches.

        A string comes in pieces, and an opaque value as one DUMP payload.
        """
        if self.is_opaque:
            return self._payload()
        if self.type in NAMED_ELEMENTS:
            return self._elements(self.reader.elements[self.type].pages(self.key))
        if self.type == "stream":
            return self.entries(b"-")
        return self._pieces() if self.type == "string" else self.reader.values.pages(self.key, self.type)

    def named(self, names: Sequence[bytes]) -> Iterator[list[Any]]:
        """Read the fields or members with these names from the server, and yield them in batches of items.

        Names that the key does not have are left out. This is for a hash, a set or a sorted set.
        """
        pages = self.reader.elements[self.type].read(self.key, names)
        return self._elements([item for item in page if item[1] is not None] for page in pages)

    def entries(self, start: bytes) -> Iterator[list[Any]]:
        """Yield pages of a stream's entries from the id `start` on, up to the last id that `stream_state` has seen.

        Before any call of `stream_state`, they go to the stream's end.
        """
        return self.reader.values.stream_pages(self.key, start, self._last_id or b"+")

    def stream_state(self) -> dict[str, Any] | None:
        """Read a stream's IDs and groups from the server, or return None for any other type.

        It notes the last ID, so that `batches` and `entries` end there.
        Raise TooManyConsumers if listing a group's consumers would stall the server.
        """
        if self.type != "stream":
            return None
        reads = read_state(self._keyspace, self.key, allow_stall=self.reader.values.budget.allow_stall)
        state, _ = run_reads(self._keyspace, reads)
        self._last_id = state["last_id"]
        return state

    def length(self) -> int:
        """Ask the server for the key's length. A key of an opaque type has 1."""
        return 1 if self.is_opaque else int(self._keyspace.call(LENGTH_COMMANDS[self.type], self.key))

    def watch(self) -> Callable[[], bool]:
        """WATCH the key, and return a function that tells, once, whether it has been written since.

        It also reads `expires_at` again, and notes a stream's first entry for `begins_as_watched`.
        """
        # An empty transaction writes nothing.
        transaction = Transaction(Server(self._keyspace.primary_of(self.key).link))
        transaction.watch([self.key])
        if (expires_at := self.reader.expiries([self.key])[0]) != _GONE:
            self.expires_at = expires_at
        self._watched_entry = self._first_entry()
        return lambda: transaction.commit([]) is None

    def is_gone(self) -> bool:
        """Ask the server whether the key has been removed."""
        return not self.reader.existing([self.key])

    def begins_as_watched(self) -> bool:
        """Read the stream's first entry again, and return whether `watch` saw the same. False for any other type."""
        return bool(self._watched_entry) and self._watched_entry == self._first_entry()

    def _first_entry(self) -> Any:
        """Return the reply with a stream's first entry, or None for any other key."""
        if self.type != "stream":
            return None
        (reply,) = self._keyspace.pipeline([("XRANGE", self.key, "-", "+", "COUNT", 1)], allow=("WRONGTYPE",))
        return None if isinstance(reply, ErrorReply) else reply

    def _elements(self, pages: Iterator[Sequence[Any]]) -> Iterator[list[Any]]:
        """Turn pages of (name, value) into batches of items, and yield them. Empty pages are left out.

        A set's items are its members alone. For a hash whose fields may have TTLs, the server is asked for those too.
        """
        is_timed = self.type == "hash" and self.reader.may_have_field_ttls()
        for items in filter(None, pages):
            if self.type == "set":
                yield [name for name, _ in items]
            else:
                yield self.reader.with_field_ttls(self.key, items) if is_timed else list(items)

    def _pieces(self) -> Iterator[list[bytes]]:
        """Yield a string's value in pieces that fit the budget of bytes, each as a list of one."""
        length, size = self.length(), self.reader.values.budget.for_batch(self.key)
        if not length and not self._keyspace.call("EXISTS", self.key):  # a missing key reads as an empty string
            return
        for start in range(0, max(1, length), size):
            yield [self._keyspace.call("GETRANGE", self.key, start, start + size - 1)]
            self._keyspace.session.rest()

    def _payload(self) -> Iterator[list[bytes]]:
        """Yield the DUMP of a key such as a module's, as a batch of one. Raise ElementTooLarge if it is too big."""
        self.reader.values.require_gentle(self.key, self.reader.sizes([self.key])[0])
        if payload := self._keyspace.call("DUMP", self.key):
            yield [portable(payload)]
