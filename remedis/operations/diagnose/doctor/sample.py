"""A bounded sample of one database, from which the checks of the data draw."""

from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from remedis.framework.events import Progress
from remedis.keyspace.scan import scan_server
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.keys.families import Families
from remedis.toolkit.keys.sizing.sizer import KeySizer


class SampledKey(NamedTuple):
    """What can be known of a key without a look inside it."""

    name: bytes
    type: str
    size: int
    ttl: int  # milliseconds; negative without one


@dataclass
class KeySample:
    """A sample of one server's keys, the largest first."""

    server: ReadOnlyServer
    keys: list[SampledKey]
    total: int  # keys in the database

    @property
    def scale(self) -> float:
        """How many keys each sampled one stands for."""
        return max(1.0, self.total / max(1, len(self.keys)))

    @cached_property
    def families(self) -> dict[bytes, list[SampledKey]]:
        """The sampled keys, by their families."""
        counter = Families()
        names = [key.name for key in self.keys]
        counter.add(names, [key.size for key in self.keys], [])
        counter.largest()  # which settles how general the patterns are
        members: dict[bytes, list[SampledKey]] = defaultdict(list)
        for family, key in zip(counter.names_of(names), self.keys, strict=True):
            members[family].append(key)
        return dict(sorted(members.items()))

    def largest(self, most: int, *types: str) -> list[SampledKey]:
        """Return the first `most` sampled keys of these types. The sample has the largest first."""
        return [key for key in self.keys if key.type in types][:most]


def take_sample(
    server: ReadOnlyServer, sizer: KeySizer, quota: int, total: int
) -> Generator[Progress, None, KeySample]:
    """Scan about `quota` keys, yield progress, and return them with type, size and TTL, the largest first.

    `total` is the number of keys in the database.
    """
    found: dict[bytes, SampledKey] = {}
    for names, _, _ in scan_server(server, b"*", min(quota, 1000)):
        facts = zip(names, sizer.ask(("TYPE",), names), sizer.measure(names), sizer.ask(("PTTL",), names), strict=True)
        for name, kind, size, ttl in facts:
            if kind and size and ttl not in (None, -2):
                found[name] = SampledKey(name, kind.decode(errors="replace"), size, ttl)
        yield Progress("sampling keys", len(found), min(quota, total))
        if len(found) >= quota:
            break
    return KeySample(server, sorted(found.values(), key=lambda key: (-key.size, key.name)), total)
