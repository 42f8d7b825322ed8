"""Reading the source hash, and noticing when it changes."""

from collections.abc import Iterator, Sequence

from remedis.errors import Disrupted, Failure
from remedis.fleet.keyspace import Keyspace
from remedis.operations.removal.scanned import field_expiries
from remedis.server.connection import Server, parse_fields
from remedis.server.wire import Command, ErrorReply
from remedis.text import show

_TTL_JITTER_MS = 1000  # before 7.0 an expiry is worked out from PTTL, and so differs a little each time
_PAGE = 2000

# A field's value, and when it expires: with the key, or sooner.
Fields = dict[bytes, tuple[bytes, int | None]]


class Source:
    def __init__(self, keyspace: Keyspace, key: bytes, expired_at_before: int | None) -> None:
        self.key = key
        self._keyspace = keyspace
        if (kind := keyspace.call("TYPE", key).decode()) not in ("hash", "none"):
            raise Failure(f"{show(key)} is a {kind}, and split takes a hash")
        self.length: int = keyspace.call("HLEN", key)
        (self.expires_at,) = keyspace.expiries([key])
        if self.expires_at and expired_at_before and abs(self.expires_at - expired_at_before) < _TTL_JITTER_MS:
            self.expires_at = expired_at_before
        stats = parse_fields(keyspace.primary_of(key).info("keyspace").get(f"db{keyspace.db}", ""))
        timed_hashes = stats.get("subexpiry") or stats.get("keys_with_volatile_items")
        self._field_ttls = keyspace.offers("hpexpiretime") and timed_hashes != "0"

    def pages(self) -> Iterator[Fields]:
        """Every field that is there from start to end, at least once. Batches are pooled, for the journal's sake."""
        size, cursor = self._keyspace.session.batch_size(start=1, limit=_PAGE), b"0"
        page: Fields = {}
        spent = 0.0
        while True:
            cursor, flat = self._keyspace.call("HSCAN", self.key, cursor, "COUNT", size.value)
            size.observe(self._keyspace.spent, size.value)
            spent += self._keyspace.spent
            page |= self._with_expiries(flat[::2], flat[1::2])
            if cursor == b"0" or len(page) >= _PAGE or spent > 2 * self._keyspace.session.budget:
                yield page
                page, spent = {}, 0.0
            if cursor == b"0":
                return

    def read(self, names: Sequence[bytes]) -> Fields:
        found = zip(names, self._keyspace.call("HMGET", self.key, *names), strict=True)
        values = {name: value for name, value in found if value is not None}
        return self._with_expiries(list(values), list(values.values()))

    def _with_expiries(self, names: list[bytes], values: list[bytes]) -> Fields:
        if not self._field_ttls:
            return {name: (value, self.expires_at) for name, value in zip(names, values, strict=True)}
        own = (at for reply in self._keyspace.pipeline(field_expiries(self.key, names)) for at in reply)
        return {
            name: (value, min(at, self.expires_at or at) if at > 0 else self.expires_at)
            for name, value, at in zip(names, values, own, strict=True)
        }


class Watch:
    """WATCH as a change feed: it costs the server nothing, and needs no setting."""

    def __init__(self, keyspace: Keyspace, key: bytes) -> None:
        self._key = key
        self._server = Server(keyspace.primary_of(key).endpoint, keyspace.session, keyspace.db)
        self._server.call("WATCH", key)

    def changed(self) -> bool:
        """Since the last time that this was asked."""
        return self._server.pipeline([("MULTI",), ("EXEC",), ("WATCH", self._key)])[1] is None

    def unless_changed(self, command: Command) -> bool:
        """Run the command if the key is still unchanged. Returns whether it ran."""
        replies = self._server.pipeline([("MULTI",), command, ("EXEC",), ("WATCH", self._key)])[2]
        if replies and isinstance(replies[0], ErrorReply):
            raise Disrupted(str(replies[0]))
        return replies is not None

    def close(self) -> None:
        self._server.close()
