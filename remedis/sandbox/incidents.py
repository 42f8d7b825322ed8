"""The keys of the incidents, at their real element counts or a fraction of them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count as numbers
from itertools import islice

from remedis.keyspace.cluster import read_nodes, slot_of
from remedis.sandbox.servers import LocalServer, Sandbox, wait_until
from remedis.server.protocol import Argument, Command

COUPONS, COUPON_COUNT = b"promo:activity:20200909:coupons", 1_803_421
RANKING, RANKING_COUNT = b"rank:daily:20200908", 892_341
PROFILES, PROFILE_COUNT = b"user:profile:cache", 512_004
SNAPSHOT = b"item:snapshot:88213"

_PER_COMMAND = 500


def send_all(server: LocalServer, commands: Iterable[Command], per_batch: int = 2000) -> None:
    """Send the commands in pipelines of `per_batch`."""
    remaining = iter(commands)
    while batch := list(islice(remaining, per_batch)):
        server.client.pipeline(batch)


def fill(server: LocalServer, prefix: Command, count: int, element: Callable[[int], tuple[Argument, ...]]) -> None:
    """Add `count` elements to a server, by commands that begin with `prefix`, such as ("RPUSH", key).

    `element(n)` gives the arguments of element n. Each command carries up to 500 elements.
    """
    spans = (range(start, min(count, start + _PER_COMMAND)) for start in range(0, count, _PER_COMMAND))
    send_all(server, ((*prefix, *[part for number in span for part in element(number)]) for span in spans), 20)


def coupon(number: int, size: int = 100) -> bytes:
    """Return the coupon with this number as a JSON object, padded to `size` bytes."""
    return (b'{"coupon":%d,"terms":"' % number).ljust(size - 2, b"x") + b'"}'


def profile(number: int) -> bytes:
    """Return the profile of the user with this number as a JSON object, for the big hash of profiles."""
    return b'{"name":"user %d","level":%d,"vip":false,"tags":["new","app"]}' % (number, number % 60)


def load_coupons(server: LocalServer, count: int = COUPON_COUNT, size: int = 100) -> None:
    """Fill the list `COUPONS` with `count` coupons of `size` bytes. In the incident, each took 700 bytes."""
    fill(server, ("RPUSH", COUPONS), count, lambda number: (coupon(number, size),))


def load_ranking(server: LocalServer, count: int = RANKING_COUNT) -> None:
    """Add `count` players to the big sorted set `RANKING`, each with its number as its score."""
    fill(server, ("ZADD", RANKING), count, lambda number: (number, b"player:%d" % number))


def load_profiles(server: LocalServer, count: int = PROFILE_COUNT) -> None:
    """Add `count` JSON profiles to the big hash `PROFILES`, each under its user's number."""
    fill(server, ("HSET", PROFILES), count, lambda number: (number, profile(number)))


def load_small_keys(server: LocalServer, count: int, pattern: bytes = b"session:%d") -> None:
    """Write `count` small strings. Each key's name is `pattern` with its number filled in."""
    fill(server, ("MSET",), count, lambda number: (pattern % number, b"value-%d" % number))


def start_shop(sandbox: Sandbox, *lines: str) -> LocalServer:
    """Start a server named shop with these config lines, and 500 `order:*` keys that no remedy may touch."""
    server = sandbox.server(*lines, name="shop")
    load_small_keys(server, 500, b"order:%d")
    return server


def fill_cache(server: LocalServer, share: float, policy: str = "allkeys-lru") -> None:
    """Set the eviction policy, and set maxmemory so that the memory in use is this share of it. Write no keys."""
    server.call("CONFIG", "SET", "maxmemory-policy", policy)
    server.call("CONFIG", "SET", "maxmemory", int(int(server.client.info("memory")["used_memory"]) / share))


def load_incident_a(server: LocalServer, scale: float = 1.0) -> None:
    """Load the keys of the big-key incident: a list, a sorted set, a hash and a string. Then reset the slowlog.

    `scale` is the share of the incident's real numbers of elements that the three collections get.
    """
    load_coupons(server, int(COUPON_COUNT * scale))
    load_ranking(server, int(RANKING_COUNT * scale))
    load_profiles(server, int(PROFILE_COUNT * scale))
    server.call("SET", SNAPSHOT, b"x" * 2 * 2**20)
    server.call("SLOWLOG", "RESET")


def wallet_key(number: int) -> bytes:
    """Return the name of the `walletMember*` key with this number, as in the incident of the hot cluster node."""
    return b"walletMember5%017d" % number


def load_incident_b(primaries: Sequence[LocalServer], keys: int, skew: float = 1.5) -> None:
    """Load about `keys` keys with a TTL into a cluster. The first primary gets `skew` times as many as each other.

    They are `walletMember*` strings that expire in a day, each written to the primary that owns its slot.
    """
    share = keys / (skew + len(primaries) - 1)
    for index, server in enumerate(primaries):
        (own,) = (set(node.slots) for node in read_nodes(server.client) if "myself" in node.flags)
        here = (key for key in map(wallet_key, numbers(1)) if slot_of(key) in own)
        wanted = round(share * (1 if index else skew))
        send_all(server, (("SET", key, 1, "EX", 86_400) for key in islice(here, wanted)))


def fragment(server: LocalServer, keys: int) -> None:
    """Fragment a server's memory: write `keys` strings, delete four in five, and wait until INFO shows the gaps."""
    send_all(server, (("SET", b"cached:%d" % number, b"x" * 200) for number in range(keys)))
    send_all(server, (("DEL", b"cached:%d" % number) for number in range(keys) if number % 5))
    wait_until(lambda: int(server.client.info("memory")["allocator_frag_bytes"]) > 100 * keys, "INFO shows it")
