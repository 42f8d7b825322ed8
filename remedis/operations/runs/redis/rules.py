"""Which commands may be sent, and where they go. What is not known to be gentle is refused.

A command that names keys is judged by those keys, in `big_keys`. Any other must be listed here.
Every `words` is a command in capitals.
"""

from collections.abc import Sequence

from remedis.operations.runs.redis.words import SCRIPTS, names, number_at

FEW = 1000  # elements that one command may ask for
MANY = 10_000  # elements that make a key big
READS_A_PAGE = names("SCAN HSCAN SSCAN ZSCAN CLUSTERSCAN")
UNKNOWN = "it is not known to be gentle"

_LONGEST_WAIT = 60_000  # milliseconds
_FARTHEST_BIT = 2**26  # 8 MB

_OF_A_SERVER = names(
    """
    ACL BGREWRITEAOF BGSAVE CLIENT CLUSTER COMMAND CONFIG DBSIZE ECHO INFO LASTSAVE LATENCY MEMORY MODULE PING PUBSUB
    RANDOMKEY ROLE SCAN SCRIPT SLOWLOG TIME
    """
)
_WITHOUT_KEYS = names("CLUSTERSCAN FLUSHALL FLUSHDB LOLWUT PUBLISH SPUBLISH SWAPDB WAIT WAITAOF") | SCRIPTS
_ON_AN_EMPTY_NODE = names("DELSLOTS DELSLOTSRANGE FLUSHSLOTS REPLICATE SETSLOT")  # of CLUSTER
_SUBCOMMANDS = {
    "ACL": names("CAT DELUSER DRYRUN GENPASS GETUSER LIST LOAD LOG SAVE SETUSER USERS WHOAMI"),
    "CLIENT": names("GETNAME GETREDIR ID INFO KILL TRACKINGINFO UNBLOCK UNPAUSE"),
    "CLUSTER": _ON_AN_EMPTY_NODE
    | names(
        """
        ADDSLOTS ADDSLOTSRANGE BUMPEPOCH CANCELSLOTMIGRATIONS COUNT-FAILURE-REPORTS COUNTKEYSINSLOT FORGET GETKEYSINSLOT
        GETSLOTMIGRATIONS INFO KEYSLOT LINKS MEET MIGRATION MYID MYSHARDID NODES REPLICAS SAVECONFIG SET-CONFIG-EPOCH
        SHARDS SLAVES SLOT-STATS SLOTS
        """
    ),
    "COMMAND": names("COUNT DOCS GETKEYS GETKEYSANDFLAGS INFO LIST"),
    "COMMANDLOG": names("GET LEN RESET"),
    "CONFIG": names("GET RESETSTAT REWRITE SET"),
    "FUNCTION": names("DELETE DUMP FLUSH KILL LIST LOAD RESTORE STATS"),
    "HOTKEYS": names("GET RESET START STOP"),
    "LATENCY": names("DOCTOR GRAPH HISTOGRAM HISTORY LATEST RESET"),
    "MEMORY": names("DOCTOR MALLOC-STATS PURGE STATS USAGE"),
    "MODULE": names("LIST LOAD LOADEX UNLOAD"),
    "PUBSUB": names("CHANNELS NUMPAT NUMSUB SHARDCHANNELS SHARDNUMSUB"),
    "SCRIPT": names("EXISTS FLUSH KILL LOAD SHOW"),
    "SENTINEL": names(
        """
        CKQUORUM CONFIG FLUSHCONFIG GET-MASTER-ADDR-BY-NAME GET-PRIMARY-ADDR-BY-NAME INFO-CACHE MASTER MASTERS MONITOR
        MYID PENDING-SCRIPTS PRIMARIES PRIMARY REMOVE REPLICAS RESET SENTINELS SET SLAVES
        """
    ),
    "SLOWLOG": names("GET LEN RESET"),
}

# The causes of the refusals that an operator is likely to meet. These come before the first step runs.
_ONE_CONNECTION = "it needs a connection that lasts, and a step sends one command"
_CAUSES = {
    "KEYS": "it walks every key in one go. Use bigkeys, or the match option of trim, delete and expire",
    "SAVE": "it stalls the server until the dump is written. Use BGSAVE, or bigkeys with snapshot",
    "MIGRATE": "it stalls both servers. Use rebalance",
    "SHUTDOWN": "it can lose writes. Use restart",
    "SELECT": "give the step a db",
    "CLIENT LIST": "it stalls a server with many clients. Use clients",
    "CLIENT PAUSE": "it stalls the server's clients",
    "CLUSTER RESET": "it can erase the server's data. Use remove_node",
    **dict.fromkeys(["DEBUG", "PFDEBUG", "PFSELFTEST", "SCRIPT DEBUG"], "it can stall or crash the server"),
    **dict.fromkeys(["FAILOVER", "CLUSTER FAILOVER", "SENTINEL FAILOVER"], "it can lose writes. Use failover"),
    **dict.fromkeys(["REPLICAOF", "SLAVEOF"], "it can erase the server's data. Use failover or add_node"),
    **dict.fromkeys(["TRIMSLOTS", "CLUSTER FLUSHSLOT"], "it erases the keys of whole slots. Use rebalance or delete"),
    **dict.fromkeys(["CLUSTER MIGRATESLOTS", "CLUSTER MIGRATION IMPORT"], "it can stall both servers. Use rebalance"),
    **dict.fromkeys(
        names(
            """
            ASKING AUTH DISCARD EXEC HELLO MONITOR MULTI PSUBSCRIBE PSYNC PUNSUBSCRIBE QUIT READONLY READWRITE REPLCONF
            RESET SSUBSCRIBE SUBSCRIBE SUNSUBSCRIBE SYNC UNSUBSCRIBE UNWATCH WATCH
            """
        ),
        _ONE_CONNECTION,
    ),
    **{
        f"CLIENT {name}": _ONE_CONNECTION
        for name in names("CACHING CAPA IMPORT-SOURCE NO-EVICT NO-TOUCH REPLY SETINFO SETNAME TRACKING")
    },
    **dict.fromkeys(names("BLPOP BRPOP BLMOVE BLMPOP BRPOPLPUSH BZPOPMIN BZPOPMAX BZMPOP"), "it blocks. Use until"),
}
# For each, the task that does the same gently, if there is one.
_FLUSHES = {"FLUSHALL": "delete", "FLUSHDB": "delete", "SCRIPT FLUSH": "reclaim", "FUNCTION FLUSH": ""}


def refusal(words: Sequence[str]) -> str | None:
    """Return the message on why this command is refused whatever the server holds, or None if it is not refused."""
    for name in (" ".join(words[:length]) for length in (1, 2, 3)):
        if name in _CAUSES:
            return f"{name} is refused: {_CAUSES[name]}"
        if name in _FLUSHES and "ASYNC" not in words:
            other_way = f", or use {_FLUSHES[name]}" if _FLUSHES[name] else ""
            return f"{name} is refused: without ASYNC it stalls the server. Add that{other_way}"
    if has_subcommand(words) and words[1:] and words[1] not in {*_SUBCOMMANDS[words[0]], "HELP"}:
        return f"{words[0]} {words[1]} is refused: {UNKNOWN}"
    cause = _bad_arguments(words)
    return cause and f"{words[0]} is refused: {cause}"


def has_subcommand(words: Sequence[str]) -> bool:
    """Return whether the command's second word is a part of its name, as in CONFIG GET."""
    return words[0] in _SUBCOMMANDS


def is_for_each_server(words: Sequence[str]) -> bool:
    """Return whether the command is about a server, and so goes to each one and not to the keyspace."""
    return words[0] in _OF_A_SERVER and list(words[:2]) != ["MEMORY", "USAGE"]


def needs_no_key(words: Sequence[str]) -> bool:
    """Return whether a command may be sent though it names no key.

    That holds for a known few, for those with a subcommand, and for a module's, which have a dot in their names.
    """
    return words[0] in _WITHOUT_KEYS or has_subcommand(words) or "." in words[0]


def most_keys_on_server(words: Sequence[str]) -> int | None:
    """Return how many keys a server may hold for the command to be harmless. None where that does not matter.

    Only CLUSTER has limits: 0 to give up slots or become a replica, and 10,000 for a GETKEYSINSLOT that asks for more.
    """
    if words[0] != "CLUSTER" or not words[1:]:
        return None
    if words[1] == "GETKEYSINSLOT" and (number_at(words, 3) or 0) > MANY:
        return MANY
    return 0 if words[1] in _ON_AN_EMPTY_NODE and words[-1] != "STABLE" else None


def numbers_after(words: Sequence[str], option: str, distance: int = 1) -> list[int]:
    """Return the integer that stands `distance` words after each mention of an option.

    There can be several, since a key or a pattern may have the option's name too.
    """
    numbers = [number_at(words, position + distance) for position, word in enumerate(words) if word == option]
    return [number for number in numbers if number is not None]


def _bad_arguments(words: Sequence[str]) -> str | None:
    """Return why these arguments are malformed, or would block or stall however small the key is. Otherwise None."""
    name = words[0]
    if name in SCRIPTS and not 0 <= _or(number_at(words, 2), -1) <= len(words) - 3:
        return "it takes a script or its name, the number of keys, and then that many keys"
    if name in ("WAIT", "WAITAOF") and set(words[1:-1]) != {"0"} and not 0 < _or(number_at(words, -1)) <= _LONGEST_WAIT:
        return f"it blocks. Give it a timeout from 1 to {_LONGEST_WAIT} milliseconds"
    if name in ("XREAD", "XREADGROUP") and numbers_after(words, "BLOCK"):
        return "with BLOCK it blocks. Use until"
    if name in READS_A_PAGE and max(numbers_after(words, "COUNT"), default=0) > FEW:
        return f"a COUNT above {FEW:,} stalls the server. Use bigkeys"
    if name in ("SRANDMEMBER", "HRANDFIELD", "ZRANDMEMBER", "VRANDMEMBER") and _or(number_at(words, 2)) < -MANY:
        return f"a count below -{MANY:,} repeats elements until it stalls the server"
    if name.startswith("GEORADIUS") and sum(word in ("STORE", "STOREDIST") for word in words[5:]) > 1:
        return "with two STORE options, the server does not say which key it writes"
    if name == "LOLWUT" and any(_or(number_at(words, position)) > 100 for position in range(len(words))):
        return "so large a picture stalls the server"
    if _farthest_bit(words) > _FARTHEST_BIT:
        return "so far an offset makes a big key, and stalls the server"
    return None


def _farthest_bit(words: Sequence[str]) -> int:
    """Return the highest offset, in bits, at which SETBIT, SETRANGE or BITFIELD writes. Other commands give 0."""
    if words[0] in ("SETBIT", "SETRANGE"):
        return _or(number_at(words, 2)) * (8 if words[0] == "SETRANGE" else 1)
    farthest = 0
    if words[0] == "BITFIELD":
        for action, encoding, offset in zip(words[2:], words[3:], words[4:], strict=False):
            if action in ("SET", "INCRBY"):
                width = _or(number_at([encoding[1:]], 0)) if offset.startswith("#") else 1
                farthest = max(farthest, width * _or(number_at([offset.removeprefix("#")], 0)))
    return farthest


def _or(number: int | None, default: int = 0) -> int:
    """Return the number, or the default for None."""
    return default if number is None else number
