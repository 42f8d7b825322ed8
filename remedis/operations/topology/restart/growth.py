"""Keys that grow at a restart: they were stored compactly under an encoding limit that has been lowered since."""

from collections import Counter
from collections.abc import Iterator, Mapping

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.units import format_size, parse_size
from remedis.framework.context import PlanContext
from remedis.keyspace.members import Member
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory
from remedis.server.protocol import ErrorReply
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.groups.settings import ENCODING_LIMITS, read_settings
from remedis.toolkit.keys.headroom import MOST_GROWTH

_PAGE = 100  # keys
_PAGES = 10  # that are sampled in each database
_MOST_DATABASES = 16  # that are sampled, the fullest first
_UNAVAILABLE = ("NOPERM", "ERR", "WRONGTYPE", "MOVED", "ASK")
# By type and compact encoding: the command that counts entries, and their limit. A load checks no other limit.
_COMPACT = {
    (b"hash", b"ziplist"): ("HLEN", "hash-max-listpack-entries"),
    (b"hash", b"listpack"): ("HLEN", "hash-max-listpack-entries"),
    (b"hash", b"listpackex"): ("HLEN", "hash-max-listpack-entries"),
    (b"zset", b"ziplist"): ("ZCARD", "zset-max-listpack-entries"),
    (b"zset", b"listpack"): ("ZCARD", "zset-max-listpack-entries"),
    (b"set", b"intset"): ("SCARD", "set-max-intset-entries"),
    (b"set", b"listpack"): ("SCARD", "set-max-listpack-entries"),
}


def check_growth(context: PlanContext, files: ConfigFiles, member: Member) -> Iterator[Finding]:
    """Raise Failure if a sample shows that a server's keys may not fit in its maxmemory after a restart.

    A compact key grows as it is loaded if it is over an encoding limit, such as hash-max-listpack-entries.
    Yield a note instead if the keys may not be read.
    """
    memory = Memory.of(member.server)
    bearable = max(memory.free, memory.reserve) if memory.evicts else memory.free
    if not memory.limit or memory.used * (MOST_GROWTH - 1) <= bearable:
        return
    settings = read_settings(member)
    limits = {
        name: parse_size((files.at_start(name) or settings[name]).lower()) for name in ENCODING_LIMITS.keys() & settings
    }
    sizes = {db: int(each["keys"]) for db, each in member.server.databases().items()}
    oversized: Counter[str] = Counter()
    try:
        for db in sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_DATABASES]:
            oversized += _oversized(member.database(db), sizes[db], limits, may_read=context.may_read_keys)
    except _Unreadable as cause:
        message = f"whether its keys grow past its maxmemory as they are loaded was not checked: {cause}"
        yield Finding("not-checked", "info", member.name, message)
        return
    if (growth := oversized.total() * (MOST_GROWTH - 1)) > bearable:
        name = oversized.most_common(1)[0][0]
        raise Failure(
            f"{member.name} has compact keys that are longer than its {name} {limits[name]}. Loaded anew, they could "
            f"take up to {format_size(growth)} more, and it would {memory.harm}. Raise that limit or its maxmemory"
        )


class _Unreadable(Exception):
    """The sample cannot be taken."""


def _oversized(server: ReadOnlyServer, keys: int, limits: Mapping[str, int], *, may_read: bool) -> Counter[str]:
    """Estimate from a sample how many bytes are in compact keys that have more entries than their encoding limit.

    `limits` and the result are by the setting's name. `keys` is the database's size, to which the sample is scaled.
    Raise _Unreadable if a command is refused, or if a key must be read and `may_read` is false.
    """
    found: Counter[str] = Counter()
    sampled = 0
    for names in _sample(server):
        sampled += len(names)
        kinds = list(zip(_each(server, ("TYPE",), names), _each(server, ("OBJECT", "ENCODING"), names), strict=True))
        for kind in _COMPACT.keys() & kinds:
            command, limit = _COMPACT[kind]
            if limit not in limits:
                continue
            if not may_read:
                raise _Unreadable("reading a key resets its idle time. Add --allow-touch")
            compact = [name for name, its_kind in zip(names, kinds, strict=True) if its_kind == kind]
            lengths = zip(compact, _each(server, (command,), compact), strict=True)
            above = [name for name, length in lengths if isinstance(length, int) and length > limits[limit]]
            found[limit] += sum(size for size in _each(server, ("MEMORY", "USAGE"), above) if isinstance(size, int))
    return Counter({limit: size * keys // sampled for limit, size in found.items()})


def _sample(server: ReadOnlyServer) -> Iterator[list[bytes]]:
    """Yield the key names of each of the first few pages of a SCAN. Raise _Unreadable if SCAN is not allowed."""
    cursor = b"0"
    for _ in range(_PAGES):
        if not (page := server.attempt("SCAN", cursor, "COUNT", _PAGE)):
            raise _Unreadable("SCAN is not allowed")
        cursor, names = page
        yield names
        if not int(cursor):
            return


def _each(server: ReadOnlyServer, command: tuple[str, ...], names: list[bytes]) -> list[bytes | int | None]:
    """Send the command for each key in `names`, and return the replies, with None for a key that changed or moved.

    Raise _Unreadable if the command is not allowed.
    """
    replies = server.each(command, names, allow=_UNAVAILABLE) if names else []
    if any(isinstance(reply, ErrorReply) and str(reply).startswith(("NOPERM", "ERR")) for reply in replies):
        raise _Unreadable(f"{' '.join(command)} is not allowed")
    return [None if isinstance(reply, ErrorReply) else reply for reply in replies]
