"""How two keys of one name differ, down to one element."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from remedis.core.key_page import KeyPage
from remedis.core.text import show
from remedis.framework.events import Progress
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.toolkit.keys.key_types import TYPE_NAMES, UNITS
from remedis.toolkit.keys.stream_ids import id_order
from remedis.toolkit.keys.transfer.reader import NAMED_ELEMENTS, LiveKey
from remedis.toolkit.keys.transfer.whole_key import CLOCK_ERROR_MS, PagedKey, WholeKey

_NOUNS = {"hash": "field", "set": "member", "zset": "member", "stream": "entry"}


class Difference(NamedTuple):
    """One way in which two keys differ. The two sides are there so that a later look can tell which has moved."""

    what: str
    source: object
    target: object


# By the part of the key that they are about.
Differences = dict[object, Difference]
Comparing = Generator[Progress, None, Differences]


@dataclass(frozen=True)
class Clocks:
    """How a time on the source reads on the target."""

    shift: int = 0  # milliseconds
    tolerance: int = 0
    may_be_extended: bool = False  # whether a TTL that the target has extended or taken off is the same

    @classmethod
    def between(cls, source: ReadOnlyKeyspace | None, target: ReadOnlyKeyspace) -> "Clocks":
        """Return the shift from the source's clock to the target's, and the tolerance for comparing expiries.

        The shift is 0 unless they are over a second apart. Then it lets keys keep the time that they have left.
        A `source` of None, as for a file, has no shift.
        """
        ahead = target.primaries[0].now_ms() - source.primaries[0].now_ms() if source else 0
        shift = ahead if abs(ahead) > CLOCK_ERROR_MS else 0
        # Before Redis 7.0 an expiry is worked out from PTTL, and so differs a little each time.
        is_exact = not shift and all(side.offers("pexpiretime") for side in (source, target) if side)
        return cls(shift, 0 if is_exact else CLOCK_ERROR_MS)

    def on_target(self, expires_at: int) -> int:
        """Return an expiry of the source by the target's clock. 0, for none, stays 0."""
        return expires_at and expires_at + self.shift

    def agree(self, source: int, target: int) -> bool:
        """Return whether two expiries are equal within the tolerance.

        With `may_be_extended`, a later expiry in the target, or none, counts as equal too.
        """
        if self.may_be_extended and (not target or 0 < self.on_target(source) <= target):
            return True
        return abs(self.on_target(source) - target) <= self.tolerance


def same_value(kind: str, one: Any, other: Any) -> bool:
    """Return whether two small keys of the type `kind` have equal values, each a string or a flat list of words.

    The order of fields or members does not count, nor the spelling of scores, since servers differ in those.
    """
    if one == other or kind in ("string", "list") or len(one) != len(other):
        return bool(one == other)
    if kind == "set":
        return set(one) == set(other)
    read: Any = float if kind == "zset" else bytes
    ours, theirs = (dict(zip(words[::2], map(read, words[1::2]), strict=True)) for words in (one, other))
    return ours == theirs


def differing(source: KeyPage, target: KeyPage, clocks: Clocks | None) -> list[int]:
    """Return the indexes at which two pages of the same keys differ. Without `clocks`, TTLs do not count."""
    if source.type != target.type:
        return list(range(len(source)))
    if source.values == target.values and (not clocks or (source.expiries == target.expiries and not clocks.shift)):
        return []
    return [
        index
        for index, (ours, theirs) in enumerate(zip(source.values, target.values, strict=True))
        if not same_value(source.type, ours, theirs)
        or (clocks and not clocks.agree(source.expiries[index], target.expiries[index]))
    ]


def compare_keys(source: WholeKey | None, target: WholeKey | None, clocks: Clocks | None, most: int = 1) -> Comparing:
    """Return the differences between two keys, by the part that differs. Stop reading after `most` differences.

    None stands for a missing key. Without `clocks`, TTLs do not count. Progress is yielded while they are read.
    """
    if not (source and target):
        what = "only in the source" if source else "only in the target"
        return {"key": Difference(what, bool(source), bool(target))} if source or target else {}
    if source.type != target.type and not (source.is_opaque and target.is_opaque):
        ours, theirs = (TYPE_NAMES.get(key.type, key.type) for key in (source, target))
        return {"key": Difference(f"a {ours} in the source, and a {theirs} in the target", ours, theirs)}
    found: Differences = {}
    for event in chain(_contents(source, target, clocks), _ttl(source, target, clocks)):
        if isinstance(event, Progress):
            yield event
            continue
        found.setdefault(*event)
        if len(found) >= most:
            break
    return found


_Found = Iterator[tuple[object, Difference] | Progress]


def _ttl(source: WholeKey, target: WholeKey, clocks: Clocks | None) -> _Found:
    """Yield ("ttl", a Difference) if two keys expire at different times. Without `clocks`, yield nothing."""
    if clocks and not clocks.agree(source.expires_at, target.expires_at):
        what = _ttl_words(clocks.on_target(source.expires_at), target.expires_at)
        yield "ttl", Difference(what, source.expires_at // CLOCK_ERROR_MS, target.expires_at // CLOCK_ERROR_MS)


def _ttl_words(source: int, target: int) -> str:
    """Return in words how the target's expiry time differs from the source's. Both are Unix ms, or 0 for no TTL."""
    if not (source and target):
        return f"has a TTL only in the {'source' if source else 'target'}"
    return f"expires {abs(target - source) / 1000:,.3f} s {'later' if target > source else 'sooner'} in the target"


def _contents(source: WholeKey, target: WholeKey, clocks: Clocks | None) -> _Found:
    """Yield (the part that differs, its Difference) for the elements of two keys of one type, and the progress."""
    if source.type in NAMED_ELEMENTS:
        return _by_name(source, target, clocks)
    return _stream(source, target) if source.type == "stream" else _in_order(source, target)


def _by_name(source: WholeKey, target: WholeKey, clocks: Clocks | None) -> _Found:
    """Yield (name, Difference) for each field or member that differs between two hashes, sets or sorted sets.

    Progress comes in between. If names cannot be looked up in the source, extra ones show only as another length.
    """
    noun = _NOUNS[source.type]
    for names, ours, theirs in _side_by_side(source, target):
        for name in names if ours != theirs else ():
            if what := _element_words(source.type, ours[name], theirs.get(name), clocks):
                yield name, Difference(f"{noun} {show(name)} {what}", hash(ours[name]), hash(theirs.get(name)))
        yield Progress(f"comparing {show(source.key)}")
    if (lengths := (source.length(), target.length()))[0] == lengths[1]:
        return
    if isinstance(source, LiveKey | PagedKey):  # in which a name can be looked up
        for names, _, ours in _side_by_side(target, source):
            for name in (name for name in names if name not in ours):
                yield name, Difference(f"{noun} {show(name)} is only in the target", None, True)
            yield Progress(f"comparing {show(source.key)}")
    else:
        yield "length", _other_length(source, *lengths)


def _side_by_side(one: WholeKey, other: WholeKey) -> Iterator[tuple[list[bytes], dict[bytes, Any], dict[bytes, Any]]]:
    """Yield (names, `one`'s items by name, `other`'s items by name) for each batch of `one`'s fields or members."""
    small = None if isinstance(other, LiveKey) else _by_names(other.type, other.batches())
    for items in one.batches():
        ours = _by_names(one.type, iter([items]))
        names = list(ours)
        yield names, ours, _by_names(other.type, other.named(names)) if isinstance(other, LiveKey) else small or {}


def _by_names(kind: str, batches: Iterator[Sequence[Any]]) -> dict[bytes, Any]:
    """Return the items by name, each as a tuple: a field's value and any expiry, a score, or nothing for a set."""
    items = chain.from_iterable(batches)
    if kind == "set":
        return dict.fromkeys(items, ())
    if kind == "zset":
        return {member: (float(score),) for member, score in items}
    return {item[0]: tuple(item[1:]) for item in items}


def _element_words(kind: str, ours: tuple[Any, ...], theirs: tuple[Any, ...] | None, clocks: Clocks | None) -> str:
    """Return in words how the target's element (`theirs`) differs from the source's (`ours`), or '' if not at all."""
    if theirs is None:
        return "is only in the source"
    if ours[:1] != theirs[:1]:
        return "has another score" if kind == "zset" else "has another value"
    source, target = (sum(side[1:]) for side in (ours, theirs))
    return _ttl_words(clocks.on_target(source), target) if clocks and not clocks.agree(source, target) else ""


def _other_length(key: WholeKey, source: int, target: int) -> Difference:
    """Return the Difference for a key whose length is `source` in the source, and `target` in the target."""
    return Difference(f"has {source:,} {UNITS[key.type]} in the source, and {target:,} in the target", source, target)


def _in_order(source: WholeKey, target: WholeKey) -> _Found:
    """Compare two lists, strings or payloads from the start. Yield progress, and ("value", the first Difference).

    There is at most one, since what follows it may only have shifted.
    """
    sides = [filter(None, _runs(key)) for key in (source, target)]
    ours, theirs = (next(side, b"") for side in sides)
    head = 1 if source.type == "list" else 64  # no more than every first batch has, whose size varies from look to look
    starts = (hash(tuple(ours[:head])), hash(tuple(theirs[:head])))
    place = 0
    while (shared := min(len(ours), len(theirs))) and ours[:shared] == theirs[:shared]:
        place += shared
        ours = ours[shared:] or next(sides[0], b"")
        theirs = theirs[shared:] or next(sides[1], b"")
        yield Progress(f"comparing {show(source.key)}")
    if not (ours or theirs):
        return
    offset = next((at for at in range(shared) if ours[at] != theirs[at]), shared)
    lengths = source.length(), target.length()
    if source.is_opaque:
        what = "its payload differs, and only its module could say whether the value does"
    elif shared:
        what = f"differs from {'byte' if source.type == 'string' else 'index'} {place + offset:,} on"
    else:
        what = _other_length(source, *lengths).what
    yield "value", Difference(what, (lengths[0], starts[0]), (lengths[1], starts[1]))


def _runs(key: WholeKey) -> Iterator[Any]:
    """Return a list's elements, or a string's bytes, in pieces that can be compared in order."""
    return key.batches() if key.type == "list" else map(b"".join, key.batches())


def _stream(source: WholeKey, target: WholeKey) -> _Found:
    """Read two streams, and yield (part, Difference) for each entry that differs, then for last IDs and groups.

    Progress is yielded in between.
    """
    states = [key.stream_state() or {} for key in (source, target)]
    sides = [chain.from_iterable(key.batches()) for key in (source, target)]
    ours, theirs = (next(side, None) for side in sides)
    passed = 0
    while ours or theirs:
        first = min((entry[0] for entry in (ours, theirs) if entry), key=id_order)
        in_source, in_target = (bool(entry and entry[0] == first) for entry in (ours, theirs))
        if not (ours and theirs and in_source and in_target and list(ours[1]) == list(theirs[1])):
            where = "source" if in_source else "target"
            what = "has other fields" if in_source and in_target else f"is only in the {where}"
            yield first, Difference(f"entry {first.decode()} {what}", in_source, in_target)
        ours = next(sides[0], None) if in_source else ours
        theirs = next(sides[1], None) if in_target else theirs
        if not (passed := passed + 1) % 256:
            yield Progress(f"comparing {show(source.key)}")
    if all(states):
        yield from _stream_state(*states)


def _stream_state(source: dict[str, Any], target: dict[str, Any]) -> _Found:
    """Yield (part, Difference) for each way in which two streams' last IDs, groups and pending entries differ.

    Times of delivery are not compared: they are worked out, and so differ a little.
    """
    if source["last_id"] != target["last_id"]:
        yield "last id", Difference("has another last ID", source["last_id"], target["last_id"])
    ours, theirs = ({group["name"]: group for group in state["groups"]} for state in (source, target))
    for name in sorted(ours.keys() | theirs.keys()):
        group = f"group {show(name)}"
        if name not in ours or name not in theirs:
            where = "source" if name in ours else "target"
            yield group, Difference(f"{group} is only in the {where}", name in ours, name in theirs)
            continue
        places = ours[name]["last_delivered_id"], theirs[name]["last_delivered_id"]
        if places[0] != places[1]:
            yield group, Difference(f"{group} has read up to another entry", *places)
        pending = [[(entry[0], entry[1], entry[3]) for entry in side[name]["pending"]] for side in (ours, theirs)]
        if first := next(((one or other)[0] for one, other in zip_longest(*pending) if one != other), None):
            what = f"{group} has other pending entries, from {first.decode()} on"
            yield (group, "pending"), Difference(what, hash(tuple(pending[0])), hash(tuple(pending[1])))
