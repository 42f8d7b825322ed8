"""Where the key is, in the commands that clients send."""

from collections.abc import Iterable

from remedis.server.connection import ReadOnlyServer
from remedis.server.protocol import ErrorReply

# For servers without COMMAND: the common commands whose first argument is a key.
_KEY_FIRST = frozenset(
    b"""
    del unlink exists expire pexpire expireat pexpireat persist ttl pttl type rename dump restore copy sort sort_ro
    get set setex psetex setnx getset getdel getex mget mset append strlen getrange setrange incr incrby decr decrby
    getbit setbit bitcount bitfield pfadd pfcount pfmerge geoadd georadius geosearch
    hget hset hsetnx hmget hmset hdel hexists hlen hgetall hkeys hvals hincrby hincrbyfloat hscan hrandfield
    lpush rpush lpop rpop blpop brpop llen lindex lrange ltrim lrem linsert lset lpos lmove rpoplpush
    sadd srem scard sismember smismember smembers spop srandmember sscan sunion sinter sdiff
    zadd zrem zcard zcount zscore zincrby zrank zrevrank zpopmin zpopmax zscan zrange zrevrange zrangebyscore
    zrevrangebyscore zrangebylex zremrangebyrank zremrangebyscore zremrangebylex
    xadd xlen xdel xack xrange xrevrange xtrim xpending xclaim xautoclaim
    """.split()
)


def first_key_positions(server: ReadOnlyServer, names: Iterable[bytes]) -> dict[bytes, int]:
    """Return the position of each command's first key, by its name in lower case. 0 or no entry means none is known.

    It asks COMMAND INFO. If the server refuses, it uses a list of common commands whose first argument is a key.
    """
    if not (asked := list(set(names))):
        return {}
    (described,) = server.pipeline([("COMMAND", "INFO", *asked)], allow=("ERR", "NOPERM"))
    if isinstance(described, ErrorReply) or len(described) != len(asked):
        return dict.fromkeys(_KEY_FIRST.intersection(asked), 1)
    return {name: about[3] for name, about in zip(asked, described, strict=True) if about}
