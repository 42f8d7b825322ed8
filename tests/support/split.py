"""A hash to split, and the targets that it should become."""

import json
from zlib import crc32

from remedis.sandbox.incidents import fill
from tests.support.cli import remedis
from tests.support.servers import value_of

SOURCE = "user:cache"
RETIRED = "{user:cache}:remedis-retired"
LAYOUTS = {
    "json": ["--layout", "json"],
    "string": ["--layout", "string"],
    "prefix": ["--layout", "prefix"],
    "buckets": ["--layout", "buckets", "--buckets", 7],
}


def expected(layout, fields):
    """The targets, worked out here from the source's fields."""
    targets = {}
    for name, value in fields.items():
        if layout == "json":
            targets[b"u:" + name] = {k.encode(): str(v).encode() for k, v in json.loads(value).items()}
        elif layout == "string":
            targets[b"u:" + name] = value
        else:
            part, inner = name.split(b":", 1) if layout == "prefix" else (b"%d" % (crc32(name) % 7), name)
            targets.setdefault(b"u:" + part, {})[inner] = value
    return targets


def targets(db):
    return {key: value_of(db, key) for key in db.scan_iter("u:*", count=5000)}


def field(number):
    return f"{number // 3}:{'abc'[number % 3]}"


def load(server, count):
    fill(server, ("HSET", SOURCE), count, lambda number: (field(number), f'{{"n":{number},"v":"old"}}'))


def begin(layout):
    return ["--into", "u:*", *LAYOUTS[layout]]


def splitter(*where):
    """A function that runs one phase on the hosts that these flags select."""

    def split(phase, *flags):
        return remedis(
            "split", *where, "--key", SOURCE, "--phase", phase, "--quiet-for", "50ms", "--yes", "--json", *flags
        )

    return split


def protecting(server, folder, pattern):
    """A `splitter` for a server whose inventory has this pattern in redis_protect."""
    login = f"ansible_host=127.0.0.1 redis_port={server.port} redis_password={server.password}"
    (folder / "fleet.ini").write_text(f"shop {login} redis_protect={pattern}")
    return splitter("-i", folder / "fleet.ini")


def both(db, field, value):
    """Write a field and its target, as a dual write does under the layout `string`."""
    db.pipeline().hset(SOURCE, field, value).set(f"u:{field}", value).execute()
