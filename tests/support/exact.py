"""Everything that a copy must keep, read through redis-py."""

import time
from dataclasses import dataclass

from tests.support.cleanup import groups_of
from tests.support.cli import remedis
from tests.support.servers import value_of

PLAIN_TYPES = (b"string", b"list", b"set", b"hash", b"zset", b"stream")


@dataclass
class Expiry:
    """When a key expires, in seconds since 1970. Redis 6 cannot tell it exactly, so close times are equal."""

    at: float

    def __eq__(self, other):
        return isinstance(other, Expiry) and abs(self.at - other.at) < 5


def exact_snapshot(connection, *, field_ttls=False):
    """Return each key's value and expiry."""
    held = {}
    for key in connection.scan_iter(count=1000):
        if (kind := connection.type(key)) not in PLAIN_TYPES:
            continue
        ttl, now = connection.pttl(key), time.time()
        held[key] = [value_of(connection, key), ttl > 0 and Expiry(now + ttl / 1000)]
        if kind == b"stream":
            held[key] += [groups_of(connection, key), connection.xinfo_stream(key)["last-generated-id"]]
        if kind == b"hash" and field_ttls:
            names = sorted(held[key][0])
            held[key].append(connection.hpexpiretime(key, *names))
    return held


def copy(source, target, *flags):
    return remedis("copy", "--url", source.url, "--to", target.url, "--duty", 100, "--json", *flags)


def compare(source, target, *flags):
    return remedis("compare", "--url", source.url, "--to", target.url, "--duty", 100, "--json", *flags)


def restore(target, *flags):
    return remedis("restore", "--url", target.url, "--duty", 100, "--json", *flags)


def dump_of(server, path):
    server.call("SAVE")
    return (server.folder / "dump.rdb").rename(path)
