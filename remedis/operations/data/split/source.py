"""Reading the source, and noticing when it changes."""

from collections.abc import Iterator, Sequence
from typing import Any

from remedis.core.errors import Failure
from remedis.core.text import show
from remedis.keyspace.keyspace import Keyspace, ReadOnlyKeyspace
from remedis.keyspace.transaction import Transaction
from remedis.server.info import parse_fields
from remedis.toolkit.keys.key_types import LENGTH_COMMANDS
from remedis.toolkit.keys.reading.elements import CollectionType, ElementReader
from remedis.toolkit.keys.reading.values import ValueReader
from remedis.toolkit.keys.removal.scanned import field_expiries
from remedis.toolkit.keys.transfer.whole_key import CLOCK_ERROR_MS, outlives

_PAGE_FIELDS = 2000
_PAGE_BYTES = 4 * 2**20

# A field's value, and when it expires: with the key, or sooner.
Fields = dict[bytes, tuple[bytes, int | None]]


def require_type(keyspace: ReadOnlyKeyspace, key: bytes, wanted: str) -> None:
    """Raise Failure if the key exists with another type. A missing key passes."""
    if (kind := keyspace.call("TYPE", key).decode()) not in (wanted, "none"):
        raise Failure(f"{show(key)} is a {kind} now, and this split is of a {wanted}")


class Source:
    """One pass's view of the key that is being split. Its length and its TTL are those at the start."""

    def __init__(
        self,
        keyspace: ReadOnlyKeyspace,
        reader: ValueReader,
        key: bytes,
        kind: CollectionType,
        expired_at_before: int | None,
        *,
        retired: bool,
    ) -> None:
        """Read the key's length and its TTL. Raise Failure if its type is not `kind`.

        `expired_at_before` is the expiry time that the last pass saw. It is kept if the new one is within a second.
        For a `retired` source it is also kept if it is the later one, so that targets never get an operator's TTL.
        Also find out whether its fields may have TTLs of their own, which must then be read with them.
        """
        self.key = key
        self.bytes_scanned = 0
        self._keyspace = keyspace
        self._kind = kind
        self._reader = ElementReader(keyspace, reader, kind)
        require_type(keyspace, key, kind)
        self.length = self.current_length()
        (self.expires_at,) = keyspace.expiries([key])
        if self.expires_at and expired_at_before and abs(self.expires_at - expired_at_before) < CLOCK_ERROR_MS:
            self.expires_at = expired_at_before
        if retired and outlives(expired_at_before, self.expires_at):
            self.expires_at = expired_at_before
        stats = parse_fields(keyspace.primary_of(key).info("keyspace").get(f"db{keyspace.db}", ""))
        timed_hashes = stats.get("subexpiry") or stats.get("keys_with_volatile_items")
        self._field_ttls = kind == "hash" and keyspace.offers("hpexpiretime") and timed_hashes != "0"

    def current_length(self) -> int:
        """Ask the server how many fields the source has now."""
        return int(self._keyspace.call(LENGTH_COMMANDS[self._kind], self.key))

    def pages(self) -> Iterator[Fields]:
        """Scan the source, and yield its fields in pages, with their values and expiry times.

        A field that exists throughout comes at least once. A page joins several batches, to save journal writes.
        The size of the values read is added to `bytes_scanned`.
        """
        page: Fields = {}
        page_start = self.bytes_scanned
        for items in self._reader.pages(self.key):
            page |= self._with_expiries(items)
            self.bytes_scanned += sum([len(value) for _, value in items])
            if len(page) >= _PAGE_FIELDS or self.bytes_scanned - page_start >= _PAGE_BYTES:
                yield page
                page = {}
                page_start = self.bytes_scanned
        yield page

    def read(self, names: Sequence[bytes]) -> Iterator[tuple[list[bytes], Fields]]:
        """Read the named fields a batch at a time. Yield each batch's names, and the fields among them that exist."""
        for items in self._reader.read(self.key, names):
            yield [name for name, _ in items], self._with_expiries([item for item in items if item[1] is not None])

    def _with_expiries(self, items: Sequence[Any]) -> Fields:
        """Return (name, value) pairs as {name: (value, expiry)}, with the earlier of the field's and key's expiry."""
        if not self._field_ttls:
            return {name: (value, self.expires_at) for name, value in items}
        replies = self._keyspace.pipeline(field_expiries(self.key, [name for name, _ in items]))
        own = (at for reply in replies for at in reply)
        return {
            name: (value, min(at, self.expires_at or at) if at > 0 else self.expires_at)
            for (name, value), at in zip(items, own, strict=True)
        }


class SourceWatch:
    """WATCH as a sign that the source has changed: it costs the server nothing, and needs no setting."""

    def __init__(self, keyspace: Keyspace, key: bytes) -> None:
        """Begin to watch the key, on a connection of its own."""
        self._key = key
        self._server = keyspace.writable(keyspace.session.connect(keyspace.primary_of(key).endpoint, keyspace.db))
        self._transaction = Transaction(self._server)
        self._transaction.watch([key])

    def changed(self) -> bool:
        """Return whether the source has changed since the last call, or at the first call since the watch began.

        It finds out by an empty transaction, and then watches the key again.
        """
        return self._transaction.commit([], watch_again=[self._key]) is None

    def rename_unless_changed(self, new_name: bytes) -> int | None:
        """Rename the source to `new_name` in a transaction, unless it has changed since the last call of `changed`.

        Return 1 if it is renamed, 0 if that name is taken, and None if the source has changed.
        """
        replies = self._transaction.commit([("RENAMENX", self._key, new_name)], watch_again=[self._key])
        return None if replies is None else int(replies[0])

    def close(self) -> None:
        """Close the connection, which ends the WATCH."""
        self._server.close()
