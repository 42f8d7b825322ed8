"""Families of keys, such as user:profile:*, counted in bounded memory."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from remedis.core.globs import escape_glob

MAX_FAMILIES = 10_000
OTHERS = b"*"
_DIGITS = b"0123456789"
_MAX_NAME = 200
_MANY_SIBLINGS = 24  # this many different words in one place are identifiers too
_IDENTIFIER = re.compile(
    rb"(?<![A-Za-z0-9])(?:[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"  # a UUID
    rb"|(?=[a-fA-F]*[0-9])[0-9a-fA-F]{6,}"  # a hash
    rb"|(?=(?:[A-Za-z]*[0-9]+[A-Za-z]){2})[A-Za-z0-9]{12,})(?![A-Za-z0-9])"  # a token
    rb"|[0-9]+"
)
_RUN_OF_STARS = re.compile(rb"(?<!\\)\*(?:[-_.]?\*)+")


def family_of(key: bytes) -> bytes:
    """Return a pattern for --match: the key's name with * in place of each number, UUID, hash or token."""
    pattern = _IDENTIFIER.sub(b"*", escape_glob(key[:_MAX_NAME]))
    if len(key) > _MAX_NAME:
        pattern += b"*"
    return _RUN_OF_STARS.sub(b"*", pattern)


def sample_of(keys: Sequence[bytes], stride: int) -> list[int]:
    """Return the indexes of every `stride`th key, and of one from each family, so that a rare family is not missed."""
    return list({*range(0, len(keys), stride), *dict(zip(_shapes(keys), range(len(keys)), strict=True)).values()})


def _shapes(keys: Sequence[bytes]) -> list[bytes]:
    """Return each key without its digits."""
    joined = b"\n".join(keys).translate(None, _DIGITS)
    first = joined.partition(b"\n")[0]
    if joined + b"\n" == (first + b"\n") * len(keys):  # one object for all, which is then hashed only once
        return [first] * len(keys)
    shapes = joined.split(b"\n")
    return shapes if len(shapes) == len(keys) else [key.translate(None, _DIGITS) for key in keys]


def _grouped(shapes: Sequence[bytes], sizes: Sequence[int]) -> dict[bytes, list[int]]:
    """Return the keys' sizes grouped by shape. `shapes` holds each key's name without its digits."""
    groups = defaultdict(list)
    for shape, size in zip(shapes, sizes, strict=True):
        groups[shape].append(size)
    return groups


@dataclass(slots=True)
class Family:
    """The totals of the keys that share a pattern."""

    example: bytes
    keys: int = 0
    size: int = 0
    ttl_known: int = 0  # keys whose TTL was looked at
    with_ttl: int = 0

    @property
    def percent_without_ttl(self) -> float | None:
        """The percentage of its keys that never expire, among those whose TTL is known. None if none is known."""
        return 100 * (1 - self.with_ttl / self.ttl_known) if self.ttl_known else None

    def absorb(self, other: "Family") -> None:
        """Add another family's counts to this one's."""
        self.keys += other.keys
        self.size += other.size
        self.ttl_known += other.ttl_known
        self.with_ttl += other.with_ttl


class Families:
    """Totals by pattern. The patterns grow more general as keys are added."""

    def __init__(self) -> None:
        """Start with no families, and with no prefix that is known to be followed by an identifier."""
        self._families: dict[bytes, Family] = {}
        self._open_prefixes: set[tuple[bytes, ...]] = set()  # after these, any word is an identifier

    def add(
        self, keys: Sequence[bytes], sizes: Sequence[int], with_ttl: Iterable[int], asked: Iterable[int] | None = None
    ) -> None:
        """Add these keys and their sizes in bytes to the totals of their families.

        `with_ttl` holds the indexes of the keys that have a TTL.
        `asked` holds the indexes of the keys whose TTL was looked up. None stands for all.
        If there are too many families afterwards, similar ones are merged.
        """
        # Keys that differ only in digits are grouped in bulk, so the patterns above run once for each group.
        shapes = _shapes(keys)
        sizes_by_shape: Mapping[bytes, Sequence[int]]
        if shapes and shapes.count(shapes[0]) == len(shapes):
            sizes_by_shape = {shapes[0]: sizes}
            examples = {shapes[0]: keys[-1]}
        else:
            sizes_by_shape = _grouped(shapes, sizes)
            examples = dict(zip(shapes, keys, strict=True))
        known = None if asked is None else Counter(map(shapes.__getitem__, asked))
        timed = Counter(map(shapes.__getitem__, with_ttl))
        for shape, key in examples.items():
            own_sizes = sizes_by_shape[shape]
            ttl_known = len(own_sizes) if known is None else known[shape]
            self._merge(self.name_of(key), Family(key, len(own_sizes), sum(own_sizes), ttl_known, timed[shape]))
        if len(self._families) > MAX_FAMILIES:
            self._generalise()

    def resize(self, key: bytes, by: int) -> None:
        """Correct the total size of a key's family by `by` bytes, once that key has been measured more exactly."""
        self._families.get(self.name_of(key), self._families.get(OTHERS, Family(key))).size += by

    def absorb(self, other: "Families") -> None:
        """Add the totals of `other` to these families, and merge those that now differ only in an identifier."""
        self._open_prefixes |= other._open_prefixes
        for name, family in other._families.items():
            self._merge(name, family)
        self._generalise()

    def name_of(self, key: bytes) -> bytes:
        """Return the pattern of the family that a key is counted in."""
        return self._open(family_of(key))

    def names_of(self, keys: Sequence[bytes]) -> list[bytes]:
        """Return the name of each key's family."""
        shapes = _shapes(keys)
        names = {shape: self.name_of(key) for shape, key in dict(zip(shapes, keys, strict=True)).items()}
        return [names[shape] for shape in shapes]

    def largest(self) -> list[tuple[bytes, Family]]:
        """Merge the families that look alike, and return each with its pattern, the largest in bytes first."""
        self._generalise()
        return sorted(self._families.items(), key=lambda item: (-item[1].size, item[0]))

    def _merge(self, name: bytes, family: Family) -> None:
        """Add a family's counts to the totals of the pattern `name`, which start at zero if the pattern is new."""
        self._families.setdefault(name, Family(family.example)).absorb(family)

    def _open(self, name: bytes) -> bytes:
        """Return the pattern `name` with * for each colon-separated word that is known to vary like an identifier.

        For example, user:alice:cart becomes user:*:cart once many different words were seen after user.
        """
        if not self._open_prefixes:
            return name
        words = name.split(b":")
        for index in range(1, len(words)):
            if tuple(words[:index]) in self._open_prefixes:
                words[index] = b"*"
        return b":".join(words)

    def _generalise(self) -> None:
        """Merge families that differ in one often-changing word, and fold the smallest into * if too many remain."""
        for depth in range(1, 8):
            siblings: dict[tuple[bytes, ...], set[bytes]] = defaultdict(set)
            for name in self._families:
                if len(words := self._open(name).split(b":")) > depth:
                    siblings[tuple(words[:depth])].add(words[depth])
            if len(self._open_prefixes) < MAX_FAMILIES:
                self._open_prefixes |= {prefix for prefix, words in siblings.items() if len(words) >= _MANY_SIBLINGS}
        before = self._families
        self._families = {}
        for name, family in before.items():
            self._merge(self._open(name), family)
        for name in sorted(self._families, key=lambda name: -self._families[name].size)[MAX_FAMILIES // 2 :]:
            self._merge(OTHERS, self._families.pop(name))
