"""Everything that a copy must keep, read through redis-py."""

import time

from tests.support.cleanup import groups_of
from tests.support.cli import remedis
from tests.support.servers import value_of

PLAIN_TYPES = (b"string", b"list", b"set", b"hash", b"zset", b"stream")


def exact_snapshot(connection, *, field_ttls=False):
    """Each key's value and expiry. Expiries are to the nearest ten seconds, since Redis 6 cannot tell them exactly."""
    held = {}
    for key in connection.scan_iter(count=1000):
        if (kind := connection.type(key)) not in PLAIN_TYPES:
            continue
        ttl, now = connection.pttl(key), time.time()
        held[key] = [
            value_of(connection, key),
            ttl > 0 and round((now * 1000 + ttl) / 10_000),
        ]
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
