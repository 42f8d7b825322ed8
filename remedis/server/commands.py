"""Which commands only read, and where a command's key is."""

from remedis.server.protocol import Argument, Command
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
    "ACL": {"CAT", "DRYRUN", "GETUSER", "LIST", "LOG", "USERS", "WHOAMI"},
    "CLIENT": {"GETNAME", "ID", "INFO", "LIST", "NO-TOUCH"},
    "CLUSTER": {
        *("COUNTKEYSINSLOT", "GETKEYSINSLOT", "GETSLOTMIGRATIONS", "INFO", "MYID", "NODES", "SHARDS", "SLOT-STATS"),
        *("KEYSLOT", "COUNT-FAILURE-REPORTS", "LINKS", "MYSHARDID", "REPLICAS", "SLAVES", "SLOTS"),
    },
    "CONFIG": {"GET"},
    "COMMANDLOG": {"GET", "LEN"},
    "FUNCTION": {"DUMP", "LIST", "STATS"},
    "LATENCY": {"DOCTOR", "GRAPH", "HISTOGRAM", "HISTORY", "LATEST"},
    "MEMORY": {"DOCTOR", "MALLOC-STATS", "STATS", "USAGE"},
    "MODULE": {"LIST"},
    "SCRIPT": {"EXISTS"},
    "SENTINEL": {
        *("CKQUORUM", "GET-MASTER-ADDR-BY-NAME", "MASTER", "MASTERS", "MYID", "REPLICAS", "SENTINELS", "SLAVES"),
        *("GET-PRIMARY-ADDR-BY-NAME", "INFO-CACHE", "PENDING-SCRIPTS", "PRIMARIES", "PRIMARY"),
    },
    "SLOWLOG": {"GET", "LEN"},
}
_KEY_POSITIONS = {"EVAL": 3, "MEMORY": 2, "OBJECT": 2, "XGROUP": 2, "XINFO": 2}


def only_reads(command: Command) -> bool:
    """Return whether a command is known to only read. EVAL counts only with a ReadOnlyScript."""
    if command[0] in _READS:
        return True
    name = in_capitals(command[0])
    if name == "EVAL":
        return len(command) > 1 and isinstance(command[1], ReadOnlyScript)
    if name not in _READING_SUBCOMMANDS:
        return name in _READS
    words = [in_capitals(word) for word in command[1:3]]
    if (name, *words) in (("CLUSTER", "MIGRATION", "STATUS"), ("SENTINEL", "CONFIG", "GET")):
        return True
    return bool(words) and words[0] in _READING_SUBCOMMANDS[name] and (name, *words) != ("ACL", "LOG", "RESET")


def in_capitals(word: Argument) -> str:
    """Return one word of a command, such as its name, as an upper-case string."""
    return (word.decode(errors="replace") if isinstance(word, bytes) else str(word)).upper()


def key_of(command: Command) -> bytes:
    """Return the command's first key, which decides the cluster node that the command is sent to."""
    key = command[_KEY_POSITIONS.get(in_capitals(command[0]), 1)]
    return key if isinstance(key, bytes) else str(key).encode()
