"""Which commands only read, and where a command's key is."""

from remedis.server.protocol import Command
from remedis.server.scripts import ReadOnlyScript

# What a connection may send while an operation plans. Anything that is not listed counts as a write.
_READS = frozenset(
    """
    ASKING AUTH COMMAND DBSIZE ECHO EXISTS INFO PING PUBSUB READONLY ROLE SCAN SELECT SUBSCRIBE TIME WAIT
    RANDOMKEY TYPE PTTL PEXPIRETIME GET GETRANGE MGET STRLEN LINDEX LLEN LRANGE
    HEXISTS HGET HGETALL HKEYS HLEN HMGET HPEXPIRETIME HSCAN HSTRLEN SCARD SISMEMBER SRANDMEMBER SSCAN
    ZCARD ZCOUNT ZRANGE ZRANGEBYSCORE ZREVRANGE ZREVRANGEBYSCORE ZSCAN ZSCORE
    XINFO XLEN XPENDING XRANGE XREVRANGE OBJECT
    BITCOUNT BITPOS DUMP EXPIRETIME GEODIST GEOHASH GEOPOS GETBIT HPTTL HRANDFIELD HTTL HVALS LASTSAVE LPOS SDIFF SINTER
    SINTERCARD SMEMBERS SMISMEMBER SUNION TTL ZLEXCOUNT ZMSCORE ZRANDMEMBER ZRANGEBYLEX ZRANK ZREVRANGEBYLEX ZREVRANK
    """.split()  # noqa: SIM905
)
_READING_SUBCOMMANDS = {
    "ACL": {"GETUSER", "LIST", "USERS", "WHOAMI"},
    "CLIENT": {"ID", "INFO", "LIST", "NO-TOUCH"},
    "CLUSTER": {
        *("COUNTKEYSINSLOT", "GETKEYSINSLOT", "GETSLOTMIGRATIONS", "INFO", "MYID", "NODES", "SHARDS", "SLOT-STATS"),
        *("KEYSLOT", "REPLICAS", "SLOTS"),
    },
    "CONFIG": {"GET"},
    "LATENCY": {"DOCTOR", "HISTORY", "LATEST"},
    "MEMORY": {"DOCTOR", "STATS", "USAGE"},
    "MODULE": {"LIST"},
    "SENTINEL": {"GET-MASTER-ADDR-BY-NAME", "MASTER", "MASTERS", "SENTINELS", "SLAVES"},
    "SLOWLOG": {"GET", "LEN"},
}
_KEY_POSITIONS = {"EVAL": 3, "MEMORY": 2, "OBJECT": 2, "XGROUP": 2, "XINFO": 2}


def only_reads(command: Command) -> bool:
    name = command[0]
    return (
        name in _READS
        or (len(command) > 1 and command[1] in _READING_SUBCOMMANDS.get(str(name), ()))
        or (name == "EVAL" and isinstance(command[1], ReadOnlyScript))
        or command[:3] == ("CLUSTER", "MIGRATION", "STATUS")
    )


def key_of(command: Command) -> bytes:
    key = command[_KEY_POSITIONS.get(str(command[0]), 1)]
    assert isinstance(key, bytes)
    return key
