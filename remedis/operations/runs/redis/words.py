"""The words of a command: their bytes, and which of them a plan may hold."""

import re
from collections.abc import Sequence

from remedis.core.text import HIDDEN, Verbatim, is_secret, parse_name, quote, show


def names(text: str) -> frozenset[str]:
    """Return the set of the words in a text."""
    return frozenset(text.split())


SCRIPTS = names("EVAL EVALSHA EVAL_RO EVALSHA_RO FCALL FCALL_RO")

_QUOTED = re.compile(r'"(?:[^"\\]|\\x[0-9a-fA-F]{2}|\\[nrtab"\\])*"')
_ACL_RULE = re.compile(r"[-+~&%][^ ]*|on|off|nopass|reset[a-z]*|(all|no)(keys|channels|commands)", re.IGNORECASE)
# Their arguments are keys, numbers, ids, names and options.
_WITHOUT_VALUES = names(
    """
    BGSAVE BITFIELD BITOP CLIENT CLUSTER COMMANDLOG COPY DECRBY DEL EXPIRE EXPIREAT FLUSHALL FLUSHDB GETEX HOTKEYS
    INCRBY INCRBYFLOAT LATENCY LMOVE LMPOP LPOP LTRIM MEMORY MOVE PEXPIRE PEXPIREAT PFCOUNT PFMERGE RENAME RENAMENX
    RPOP RPOPLPUSH SDIFFSTORE SETBIT SINTERSTORE SLOWLOG SORT SPOP SUNIONSTORE SWAPDB TOUCH UNLINK XACK XACKDEL
    XAUTOCLAIM XCLAIM XDEL XDELEX XGROUP XREADGROUP XSETID XTRIM ZDIFFSTORE ZINTERSTORE ZMPOP ZPOPMAX ZPOPMIN
    ZRANGESTORE ZREMRANGEBYRANK ZREMRANGEBYSCORE ZUNIONSTORE
    """
)
# Where the values are. In any other command, all that follows the key or the subcommand counts as one.
_VALUES = {
    **dict.fromkeys(["SET", "HINCRBY", "HINCRBYFLOAT"], slice(2, 3)),
    **dict.fromkeys(["SETEX", "PSETEX", "SETRANGE", "LSET", "LREM", "SMOVE", "RESTORE", "ZINCRBY"], slice(3, 4)),
    **dict.fromkeys(["MSET", "MSETNX"], slice(2, None, 2)),
    **dict.fromkeys(["ECHO", "PING"], slice(1, None)),
    "LINSERT": slice(3, None),
}
_WITH_SETTINGS = {("CONFIG", "SET"): 2, ("SENTINEL", "SET"): 3, ("SENTINEL", "CONFIG"): 3}  # where the pairs start
_WITH_NAMES = {"ACL DELUSER", "ACL LOG", "FUNCTION DELETE", "FUNCTION FLUSH", "MODULE UNLOAD", "SCRIPT FLUSH"}


def as_bytes(word: str) -> bytes:
    """Return the bytes to send for a word of the command.

    A word in double quotes is unquoted only if it has a hex escape, or if remedis would show its bytes quoted.
    In any other word, the quotes are sent too.
    """
    if _QUOTED.fullmatch(word):
        unquoted = parse_name(word)
        if "\\x" in word or show(unquoted).startswith('"'):
            return unquoted
    return word.encode(errors="surrogateescape")


def as_word(reply: bytes) -> str:
    """Return bytes as text that `as_bytes` turns back into the same bytes: plain if possible, and else quoted."""
    try:
        text = reply.decode()
    except UnicodeDecodeError:
        return quote(reply)
    if as_bytes(text) != reply:
        return quote(reply)
    return text if parse_name(text) == reply else Verbatim(text)


def without_values(command: Sequence[str]) -> list[str]:
    """Return the command with stars for each word that may be a user's value, and so a secret."""
    hidden = set(_value_positions([word.upper() for word in command]))
    return [command[0].upper(), *(HIDDEN if at in hidden else word for at, word in enumerate(command) if at)]


def number_at(words: Sequence[str], position: int) -> int | None:
    """Return the word at this position as an integer, or None if it is missing or is no integer."""
    try:
        return int(words[position])
    except (IndexError, ValueError):
        return None


def _value_positions(words: Sequence[str]) -> Sequence[int]:
    """Return the positions of the words that may be a user's values or secrets, and so must be hidden."""
    name = words[0]
    positions = range(len(words))
    if name in SCRIPTS:
        script = [] if name.startswith("FCALL") else [1]
        return [*script, *positions[3 + (number_at(words, 2) or 0) :]]
    if words[1:] and (start := _WITH_SETTINGS.get((name, words[1]))):
        return _secret_settings(words, start)
    if list(words[:2]) == ["ACL", "SETUSER"]:
        return [at for at in positions[3:] if not _ACL_RULE.fullmatch(words[at])]
    if name in _WITHOUT_VALUES or name == "SENTINEL" or " ".join(words[:2]) in _WITH_NAMES:
        return []
    return positions[_VALUES.get(name, slice(2, None))]


def _secret_settings(words: Sequence[str], start: int) -> range:
    """Return the positions to hide in a command that sets settings, whose names and values begin at `start`.

    They are all that follow the first secret setting's name or rename-command, since not every setting takes one word.
    """
    for at in range(start, len(words)):
        if is_secret(words[at]) or words[at] == "RENAME-COMMAND":
            return range(at + 1, len(words))
    return range(0)
