"""Which commands are gentle on a big key. Any other is refused there. Every `words` is a command in capitals."""

from collections.abc import Sequence
from typing import NamedTuple

from remedis.operations.runs.redis.rules import FEW, MANY, READS_A_PAGE, numbers_after
from remedis.operations.runs.redis.words import names, number_at

_BIG_SIZE = 2**20  # bytes
_BIG_TO_COMPARE = 2048  # bytes; the time of LCS grows with the product of the lengths
MOST_BYTES = 8 * 2**20  # that one command may read or free
_FREED_AT_ONCE = 64  # UNLINK frees up to this many elements, or nodes of a list or stream, on the command thread

# These take about as long on a big key as on a small one.
_GENTLE = names(
    """
    APPEND EXISTS EXPIRETIME GETBIT HDEL HEXISTS HGET HINCRBY HLEN HMGET HSET HSETNX HSTRLEN LINDEX LLEN LPUSH MEMORY
    OBJECT PERSIST PEXPIRETIME PTTL RENAMENX RPUSH SADD SCARD SETNX SISMEMBER SMISMEMBER SREM STRLEN TOUCH TTL TYPE
    XACK XADD XDEL XINFO XLEN ZADD ZCARD ZCOUNT ZINCRBY ZMSCORE ZRANK ZREM ZREVRANK ZSCORE
    """
)
_COSTLY_OPTIONS = {"MEMORY": ("SAMPLES",), "XINFO": ("FULL",), "XADD": ("MAXLEN", "MINID")}
_BY_INDEX = names("LRANGE ZRANGE ZREVRANGE GETRANGE ZREMRANGEBYRANK")
_WITH_COUNT = names("LPOP RPOP SPOP ZPOPMIN ZPOPMAX SRANDMEMBER HRANDFIELD ZRANDMEMBER")
_WITH_LIMIT = names("ZRANGE ZRANGEBYSCORE ZREVRANGEBYSCORE")
_MOVES_ONE = names("LMOVE RPOPLPUSH SMOVE")
_READS_WHOLE = names(
    """
    DUMP GET GETRANGE HGETALL HKEYS HVALS LRANGE MGET SDIFF SINTER SMEMBERS SORT_RO SUNION XRANGE XREAD XREVRANGE ZDIFF
    ZINTER ZRANGE ZRANGEBYLEX ZRANGEBYSCORE ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE ZUNION
    """
)
_READS_ENTRIES = names("XRANGE XREVRANGE XREAD XREADGROUP")


class MeasuredKey(NamedTuple):
    """A key that a command names."""

    type: str
    size: int  # bytes
    length: int | None  # None for a string, and where counting would reset the idle time


def is_always_gentle(words: Sequence[str]) -> bool:
    """Return whether the size of a key does not matter to the command."""
    if words[0] == "XPENDING":
        return len(words) <= 3
    return words[0] in _GENTLE and not any(option in words for option in _COSTLY_OPTIONS.get(words[0], ()))


def is_gentle_on(words: Sequence[str], key: MeasuredKey) -> bool:
    """Return whether the command is safe from stalling the server, given this key's type, size and length.

    Nearly any command is safe on a key below 1 MB and 10,000 elements. On a bigger one it must ask for at most 1,000
    elements and about 8 MB, or be an UNLINK that frees the key gently.
    """
    if words[0] in ("LCS", "STRALGO"):
        return key.size < _BIG_TO_COMPARE
    if key.size < _BIG_SIZE and (key.length or 0) < MANY:
        return True
    if words[0] == "UNLINK":
        return _is_freed_gently(key)
    elements = _elements_asked_for(words)
    if elements is None or elements > FEW:
        return False
    return not key.length or min(elements, key.length) * key.size / key.length <= MOST_BYTES


def are_gentle_together(words: Sequence[str], keys: Sequence[MeasuredKey]) -> bool:
    """Return whether these keys are small enough in total for the command not to stall the server.

    Both bytes and elements count, and for UNLINK only the bytes of strings. A command that takes one element,
    or a stated number, always passes. The caller has already checked each key alone, with `is_gentle_on`.
    """
    if len(keys) < 2 or words[0] in _MOVES_ONE or _elements_asked_for(words) is not None:
        return True
    if words[0] == "UNLINK":
        return sum(key.size for key in keys if key.type == "string") <= MOST_BYTES
    return sum(key.size for key in keys) <= MOST_BYTES and sum(key.length or 0 for key in keys) < MANY


def most_bytes_read(words: Sequence[str], keys: Sequence[MeasuredKey]) -> int:
    """Return about how many bytes the reply to a read of these keys may have.

    It is 0 for a command that is not known to return a whole key, a range or a number of elements.
    """
    asked = _elements_asked_for(words)
    if asked is None:
        return sum(key.size for key in keys) if words[0] in _READS_WHOLE else 0
    if words[0] == "GETRANGE":
        return min(asked, sum(key.size for key in keys))
    return sum(min(asked, key.length) * key.size // key.length for key in keys if key.length)


def task_for(name: str, kind: str) -> str:
    """Return the remedis task to suggest, as text, instead of the command `name` on a big key of the type `kind`."""
    if name in ("DEL", "UNLINK", "GETDEL", "SET", "RENAME"):
        return "delete"
    if name in ("EXPIRE", "PEXPIRE", "EXPIREAT", "PEXPIREAT"):
        return "delete, or expire for a TTL"
    if "TRIM" in name or "REM" in name or "POP" in name:
        return "trim"
    return f"bigkeys to size it, and {'split to take it apart' if kind == 'hash' else 'trim to shrink it'}"


def _is_freed_gently(key: MeasuredKey) -> bool:
    """Return whether UNLINK frees this big key quickly or in the background. It never does for a string."""
    if key.type == "string":  # even UNLINK frees it on the command thread
        return False
    enough = MANY if key.type in ("list", "stream") else _FREED_AT_ONCE
    return key.size <= MOST_BYTES or key.length is None or key.length > enough


def _elements_asked_for(words: Sequence[str]) -> int | None:
    """Return the most elements that a command reads or removes. None where it sets no bound."""
    name = words[0]
    if name in _WITH_COUNT:
        return abs(number_at(words, 2) or 1)
    if name in READS_A_PAGE:
        return max(numbers_after(words, "COUNT"), default=10)
    if name in _BY_INDEX and not {"BYSCORE", "BYLEX"} & set(words[4:]):
        first, last = number_at(words, 2), number_at(words, 3)
        return None if first is None or last is None or (first < 0) != (last < 0) else last - first + 1
    if name in _READS_ENTRIES:
        counts = numbers_after(words, "COUNT")
    elif name in _WITH_LIMIT and max(numbers_after(words, "LIMIT"), default=0) <= MANY:  # it walks the offset
        counts = numbers_after(words, "LIMIT", 2)
    else:
        return None
    return max(counts) if counts and min(counts) > 0 else None  # none, 0 and -1 mean all
