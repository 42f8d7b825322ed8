"""Which commands a playbook may send, where they go, and which of them are safe on a big key."""

from collections.abc import Sequence

_FEW = 1000  # elements that one command may ask for
_ONE_CONNECTION = "it needs a connection that lasts, and a step sends one command"
_REFUSED = {
    "KEYS": "it walks every key in one go. Use bigkeys, or the match option of trim, delete and expire",
    "SAVE": "it stalls the server until the dump is written. Use BGSAVE, or bigkeys with snapshot",
    "DEBUG": "it can stall or crash the server",
    "MIGRATE": "it stalls both servers. Use rebalance",
    "SHUTDOWN": "it can lose writes. Use restart",
    "SELECT": "give the step a db",
    "CLIENT LIST": "it stalls a server with many clients. Use clients",
    **dict.fromkeys(["FAILOVER", "CLUSTER FAILOVER", "SENTINEL FAILOVER"], "it can lose writes. Use failover"),
    **dict.fromkeys(["REPLICAOF", "SLAVEOF"], "it can erase the server's data. Use failover or add_node"),
    "CLUSTER RESET": "it can erase the server's data. Use remove_node",
    **dict.fromkeys(
        "AUTH HELLO MULTI EXEC WATCH MONITOR SUBSCRIBE PSUBSCRIBE SSUBSCRIBE SYNC PSYNC REPLCONF RESET QUIT".split(),  # noqa: SIM905
        _ONE_CONNECTION,
    ),
    "CLIENT REPLY": _ONE_CONNECTION,
    **dict.fromkeys("BLPOP BRPOP BLMOVE BLMPOP BRPOPLPUSH BZPOPMIN BZPOPMAX BZMPOP".split(), "it blocks. Use until"),  # noqa: SIM905
}
_FLUSHES = {"FLUSHALL": "delete", "FLUSHDB": "delete", "SCRIPT FLUSH": "reclaim", "FUNCTION FLUSH": "reclaim"}
_OF_A_SERVER = frozenset(
    """
    ACL BGREWRITEAOF BGSAVE CLIENT CLUSTER COMMAND CONFIG DBSIZE ECHO INFO LASTSAVE LATENCY MEMORY MODULE PING PUBSUB
    RANDOMKEY ROLE SCAN SCRIPT SLOWLOG TIME
    """.split()  # noqa: SIM905
)
# These take about as long on a big key as on a small one. Any other command is refused there.
_GENTLE = frozenset(
    """
    APPEND EXISTS EXPIRETIME GETBIT HDEL HEXISTS HGET HINCRBY HLEN HMGET HSET HSETNX HSTRLEN LINDEX LLEN LPUSH MEMORY
    OBJECT PERSIST PEXPIRETIME PTTL RENAMENX RPUSH SADD SCARD SETNX SISMEMBER SMISMEMBER SREM STRLEN TOUCH TTL TYPE
    XACK XADD XDEL XINFO XLEN ZADD ZCARD ZCOUNT ZINCRBY ZMSCORE ZRANK ZREM ZREVRANK ZSCORE
    """.split()  # noqa: SIM905
)
_COSTLY_OPTIONS = {"MEMORY": ("SAMPLES",), "XINFO": ("FULL",), "XADD": ("MAXLEN", "MINID")}
_FARTHEST_OFFSET = {"SETRANGE": 2**23, "SETBIT": 2**26}  # 8 MB
_BY_INDEX = ("LRANGE", "ZRANGE", "ZREVRANGE", "GETRANGE", "ZREMRANGEBYRANK")
_WITH_COUNT = ("LPOP", "RPOP", "SPOP", "ZPOPMIN", "ZPOPMAX", "SRANDMEMBER", "HRANDFIELD", "ZRANDMEMBER")
_READS_A_PAGE = ("SCAN", "HSCAN", "SSCAN", "ZSCAN")
_READS_A_RANGE = ("XRANGE", "XREVRANGE", "XREAD", "XREADGROUP", "ZRANGE", "ZRANGEBYSCORE", "ZREVRANGEBYSCORE")


def refusal(words: Sequence[str]) -> str | None:
    """`words` are the command in capitals."""
    for name in (words[0], " ".join(words[:2])):
        if name in _REFUSED:
            return f"{name} is refused: {_REFUSED[name]}"
        if name in _FLUSHES and "ASYNC" not in words:
            return f"{name} is refused: without ASYNC it stalls the server. Add that, or use {_FLUSHES[name]}"
    if words[0] in _READS_A_PAGE and (_asked_for(words) or 0) > _FEW:
        return f"{words[0]} is refused: a COUNT above {_FEW:,} stalls the server. Use bigkeys"
    if (_number(words, 2) or 0) > _FARTHEST_OFFSET.get(words[0], float("inf")):
        return f"{words[0]} is refused: so far an offset makes a big key, and stalls the server"
    if words[0] in ("XREAD", "XREADGROUP") and "BLOCK" in words:
        return f"{words[0]} with BLOCK is refused. Use until"
    return None


def is_for_each_server(words: Sequence[str]) -> bool:
    return words[0] in _OF_A_SERVER and list(words[:2]) != ["MEMORY", "USAGE"]


def suits_a_big_key(words: Sequence[str], kind: str) -> bool:
    name = words[0]
    if name == "UNLINK":
        return kind != "string"  # a string is freed on the command thread all the same
    if name in ("EXPIRE", "PEXPIRE"):
        return (_number(words, 2) or 0) > 0
    if name in _WITH_COUNT:
        return abs(_number(words, 2) or 0) <= _FEW
    if name in _BY_INDEX and not {"BYSCORE", "BYLEX"} & set(words):
        first, last = _number(words, 2), _number(words, 3)
        return first is not None and last is not None and (first < 0) == (last < 0) and last - first < _FEW
    if name in _READS_A_RANGE:
        return 0 < (_asked_for(words) or 0) <= _FEW
    if name == "XPENDING":
        return len(words) <= 3
    takes_all = any(option in words for option in _COSTLY_OPTIONS.get(name, ()))
    return name in _READS_A_PAGE or (name in _GENTLE and not takes_all)


def task_for(name: str, kind: str) -> str:
    """What to use on a big key in place of a command."""
    if name in ("DEL", "UNLINK", "GETDEL", "SET", "RENAME", "EXPIRE", "PEXPIRE"):
        return "delete"
    if "TRIM" in name or "REM" in name or "POP" in name:
        return "trim"
    return (
        "bigkeys to size it, and split to take it apart"
        if kind == "hash"
        else "bigkeys to size it, and trim to shrink it"
    )


def _asked_for(words: Sequence[str]) -> int | None:
    """The largest number after COUNT or LIMIT, since a key or a pattern may have such a name too."""
    distances = {"COUNT": 1, "LIMIT": 2}
    numbers = [_number(words, position + distances[word]) for position, word in enumerate(words) if word in distances]
    return max((number for number in numbers if number is not None), default=None)


def _number(words: Sequence[str], position: int) -> int | None:
    try:
        return int(words[position])
    except (IndexError, ValueError):
        return None
