"""Small keys in columns, so that they travel without an object for each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

PAGED_TYPES = ("string", "hash", "list", "set", "zset")
SMALL_KEY_BYTES = 64 * 1024
SMALL_KEY_WORDS = 1024  # a field and its value are two, and so are a member and its score
PAGE_BYTES = 2**20  # a source ends a page once it has this much
_WORD_COST = 48  # bytes; a server handles a word in about the time that it takes to copy this many


@dataclass(slots=True)
class KeyPage:
    """Whole keys of one type. No hash among them has a field with a TTL."""

    type: str
    keys: list[bytes] = field(default_factory=list)
    # A string's bytes. For the others a flat list: elements, fields and values, or members and scores.
    values: list[Any] = field(default_factory=list)
    expiries: list[int] = field(default_factory=list)  # in milliseconds since 1970; 0 without a TTL

    def __len__(self) -> int:
        """Return the number of keys in the page."""
        return len(self.keys)

    def add(self, key: bytes, value: Any, expires_at: int) -> None:
        """Append a key with its value, and its expiry in milliseconds since 1970, or 0."""
        self.keys.append(key)
        self.values.append(value)
        self.expiries.append(expires_at)

    def pick(self, indexes: Iterable[int]) -> "KeyPage":
        """Return a page of the keys at these indexes."""
        columns: tuple[list[Any], ...] = (self.keys, self.values, self.expiries)
        if isinstance(indexes, range):
            return KeyPage(self.type, *(column[indexes.start : indexes.stop] for column in columns))
        chosen = list(indexes)
        return KeyPage(self.type, *(list(map(column.__getitem__, chosen)) for column in columns))

    def costs(self) -> list[int]:
        """Return each key's estimated cost in bytes: its name and value, plus a fixed amount for each element."""
        if self.type == "string":
            return [len(key) + len(value) for key, value in zip(self.keys, self.values, strict=True)]
        pairs = zip(self.keys, self.values, strict=True)
        return [len(key) + len(b"".join(words)) + _WORD_COST * len(words) for key, words in pairs]

    def items(self, index: int) -> list[Any]:
        """Return the elements of the key at this index: pairs for a hash or a sorted set, and one item for a string."""
        return [self.values[index]] if self.type == "string" else as_items(self.type, self.values[index])

    def length(self, index: int) -> int:
        """Return the number of elements of the key at this index, or of bytes for a string."""
        return len(self.values[index]) // words_per_item(self.type)


def words_per_item(kind: str) -> int:
    """Return how many entries of a flat reply make one element: two for a hash or a sorted set, else one."""
    return 2 if kind in ("hash", "zset") else 1


def as_items(kind: str, words: Sequence[bytes]) -> list[Any]:
    """Return a flat reply as a list of elements: pairs if `kind` is a hash or a sorted set, and else single words."""
    if words_per_item(kind) == 1:
        return list(words)
    return list(map(list, zip(words[::2], words[1::2], strict=True)))
