"""The shared reader of values returns every element, in replies that keep to the budget of bytes."""

import pytest

from remedis.sandbox.incidents import fill
from remedis.server.pacing import MAX_BATCH_BYTES
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.reading.values import ValueReader, size_of
from tests.support.cleanup import either_way

BIG = 300_000
VALUES = [b"%d" % number + b"x" * (BIG if 700 <= number < 706 else number % 50) for number in range(1000)]


def load(server, kind):
    prefix, element = {
        "list": ("RPUSH", lambda n: (VALUES[n],)),
        "set": ("SADD", lambda n: (VALUES[n],)),
        "zset": ("ZADD", lambda n: (n, VALUES[n])),
        "hash": ("HSET", lambda n: (n, VALUES[n])),
    }.get(kind, (None, None))
    if prefix:
        fill(server, (prefix, b"key"), len(VALUES), element)
    else:
        server.client.pipeline([("XADD", b"key", f"{n + 1}-0", "v", value) for n, value in enumerate(VALUES)])


VALUE_OF = {
    "list": lambda item: item,
    "set": lambda item: item,
    "zset": lambda item: item[0],
    "hash": lambda item: item[1],
    "stream": lambda item: item[1][1],
}


@either_way
@pytest.mark.parametrize("kind", VALUE_OF)
def test_pages_hold_every_element_and_at_most_one_beyond_the_budget(sandbox, kind, lines):
    load(server := sandbox.server(*lines), kind)
    reader = ValueReader(server.connect())
    pages = list(reader.pages(b"key", kind))
    values = [VALUE_OF[kind](item) for page in pages for item in page]
    assert sorted(set(values)) == sorted(VALUES) if kind in ("hash", "set") else values == VALUES
    if kind != "set":  # a scan cannot part the members of one bucket
        assert max(map(size_of, pages)) < MAX_BATCH_BYTES + BIG
    if kind != "hash":
        assert bool(list(reader.findings("host"))) == bool(lines)


@either_way
@pytest.mark.parametrize("kind", ["list", "zset"])
def test_a_range_may_count_from_either_end(sandbox, kind, lines):
    load(server := sandbox.server(*lines), kind)
    reader = ValueReader(server.connect())
    for start, count, expected in [
        (0, 1, VALUES[:1]),
        (690, 50, VALUES[690:740]),
        (990, 50, VALUES[990:]),
        (-310, 50, VALUES[690:740]),
        (-3, 3, VALUES[-3:]),
        (-1005, 10, VALUES[:5]),
    ]:
        assert [VALUE_OF[kind](item) for item in reader.range(b"key", kind, start, count)] == expected


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("list", ("RPUSH", b"key")),
        ("set", ("SADD", b"key")),
        ("zset", ("ZADD", b"key", 1)),
        ("hash", ("HSET", b"key", "field")),
        ("stream", ("XADD", b"key", "*", "field")),
    ],
)
def test_an_element_too_big_to_be_gentle_needs_permission(server, kind, command):
    server.call(*command, bytes(9 * 2**20))
    with pytest.raises(ElementTooLarge, match="--allow-stall"):
        list(ValueReader(server.connect()).pages(b"key", kind))
    assert size_of(list(ValueReader(server.connect(), allow_stall=True).pages(b"key", kind))) >= 9 * 2**20
