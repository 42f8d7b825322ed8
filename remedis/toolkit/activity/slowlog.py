"""Slowlog entries: reading them, and what to do about each kind."""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from remedis.core.results import Finding
from remedis.core.text import printable
from remedis.framework.context import PlanContext
from remedis.server.connection import ReadOnlyServer
from remedis.server.link import is_our_name
from remedis.server.memory import Memory
from remedis.toolkit.activity.key_positions import first_key_positions
from remedis.toolkit.activity.traffic import SCRIPTS
from remedis.toolkit.advice.remedies import Advice, advise
from remedis.toolkit.keys.families import family_of

UNKNOWN_CLIENT = "an unknown client"
MOST_ENTRIES = 16_384
_LARGEST_ENTRY = 5500  # bytes in a reply: 32 arguments, each cut to 128 bytes
_SMALLEST_REPLY = 64 * 1024  # bytes that may be asked for even on a full server
# Commands that free keys, and the setting that lets them do so in the background.
_FREEING = {
    **dict.fromkeys(["DEL", "UNLINK", "GETDEL"], "lazyfree-lazy-user-del"),
    **dict.fromkeys(["FLUSHALL", "FLUSHDB"], "lazyfree-lazy-user-flush"),
}
STALL = 0.025  # seconds; the baseline's latency threshold
# What each event of LATENCY is, and the setting or the deed that cures it.
LATENCY_CAUSES = {
    "expire-del": ("freeing a key that expired", "lazyfree-lazy-expire"),
    "expire-cycle": ("expiring keys", "lazyfree-lazy-expire"),
    "eviction-del": ("freeing a key that was evicted", "lazyfree-lazy-eviction"),
    "eviction-cycle": ("evicting keys", "lazyfree-lazy-eviction"),
    "fork": ("a fork", "Let a replica take the snapshots, or keep less data on each server"),
    "command": ("a command that is no longer in the slowlog", "A longer slowlog would name the next one"),
    "fast-command": ("a command that is no longer in the slowlog", "A longer slowlog would name the next one"),
}
# Commands whose cost grows with a whole key, by the key's type.
_WHOLE_KEY = {
    **dict.fromkeys(["HGETALL", "HKEYS", "HVALS"], "hash"),
    **dict.fromkeys(["LRANGE", "LTRIM", "LREM", "LINSERT"], "list"),
    **dict.fromkeys(["ZRANGE", "ZREVRANGE", "ZRANGEBYSCORE", "ZREVRANGEBYSCORE", "ZRANGEBYLEX"], "zset"),
    **dict.fromkeys(["ZREMRANGEBYRANK", "ZREMRANGEBYSCORE", "ZREMRANGEBYLEX"], "zset"),
    **dict.fromkeys(["XRANGE", "XREVRANGE", "XTRIM"], "stream"),
    **dict.fromkeys(["SMEMBERS", "SUNION", "SINTER", "SDIFF", "SORT", "SORT_RO"], None),
}
_DANGEROUS = {"KEYS", *_FREEING, *_WHOLE_KEY} - {"UNLINK"}
_WITH_SUBCOMMAND = {
    "ACL",
    "CLIENT",
    "CLUSTER",
    "CONFIG",
    "DEBUG",
    "FUNCTION",
    "MEMORY",
    "OBJECT",
    "SCRIPT",
    "XGROUP",
    "XINFO",
}
_WITH_SECRETS = {"ACL", "AUTH", "CONFIG", "HELLO", "MIGRATE", "SENTINEL"}
_CUT_SHORT = re.compile(rb"\.\.\. \(\d+ more bytes\)$")


@dataclass(frozen=True)
class SlowlogEntry:
    """One slow command."""

    id: int
    time: int
    seconds: float
    command: str
    key: bytes | None
    arguments: list[bytes]  # none where they may hold a password
    client: str
    client_name: str

    @property
    def is_remedis(self) -> bool:
        """Whether remedis sent the command, going by the client's name."""
        return is_our_name(self.client_name)

    @property
    def is_from_script(self) -> bool:
        """Whether it has no client, as a command inside a script has none."""
        return self.client in ("", "?:0")

    @property
    def caller(self) -> str:
        """The client, in words for a person."""
        if self.is_from_script:
            return "a script"
        return f"{self.client_name} ({self.client})" if self.client_name else self.client

    @property
    def client_label(self) -> str:
        """The client's name, or else its machine: the same for all connections of one application."""
        return "a script" if self.is_from_script else self.client_name or self.client.rpartition(":")[0] or self.client

    @property
    def dangerous(self) -> bool:
        """Whether it is one of the commands that are known to stall a server, and not our own."""
        return self.command in _DANGEROUS and not self.is_remedis

    @property
    def family(self) -> bytes | None:
        """The pattern of its key's family, or None without a key. For KEYS it is the argument, a pattern already."""
        return self.key if self.key is None or self.command == "KEYS" else family_of(self.key)

    def advice(self, context: PlanContext) -> Advice:
        """Return the remedy and the note for this slow command, by its kind.

        A delete or flush gets lazy freeing, KEYS gets `harden --guard-user`, and a read of a whole hash gets `split`.
        Others get only a note.
        """
        if self.command in _FREEING:
            return lazy_freeing_advice(context, _FREEING[self.command])
        if self.command == "KEYS":
            return Advice(context.command("harden", guard_user="default", check=True))
        kind = _WHOLE_KEY.get(self.command)
        if kind == "hash" and self.key and not _CUT_SHORT.search(self.key):
            return advise(self.key, kind, None, 0, context.host.selector)
        if kind:
            return Advice("", "Have that client take a short range at a time; bigkeys says how to shorten the key")
        return Advice("", "Have that client do the work in smaller parts")


def lazy_freeing_advice(context: PlanContext, setting: str) -> Advice:
    """Return `harden` as the remedy if this lazy-freeing setting is off, and else a note on what to look for."""
    if context.job.kept(context.server.setting, setting) == "yes":
        return Advice("", f"{setting} is on now. If it was then, the cause is a huge string or very many keys at once")
    return Advice(context.command("harden"))


def outside_scripts(entries: Sequence[SlowlogEntry]) -> list[SlowlogEntry]:
    """Return the entries without those of commands inside scripts, if any entry is of a script itself.

    The script's own entry has their time and its client.
    """
    has_script = any(entry.command.lower().encode() in SCRIPTS for entry in entries)
    return [entry for entry in entries if not (has_script and entry.is_from_script)]


def latency_spikes(server: ReadOnlyServer) -> dict[str, list[tuple[int, float]]]:
    """Return the spikes of LATENCY HISTORY by the event's name, each as (Unix time, duration in seconds)."""
    names = [name for name, *_ in server.call("LATENCY", "LATEST")]
    histories = server.pipeline([("LATENCY", "HISTORY", name) for name in names])
    return {
        printable(name.decode(errors="replace")): [(at, milliseconds / 1000) for at, milliseconds in history]
        for name, history in zip(names, histories, strict=True)
    }


def switched_off(server: ReadOnlyServer) -> bool:
    """Return whether a server's slowlog records nothing.

    That is so if slowlog-log-slower-than is negative, or slowlog-max-len is 0.
    """
    settings = server.config("slowlog-*")
    return int(settings.get("slowlog-log-slower-than", 0)) < 0 or settings.get("slowlog-max-len") == "0"


def read_entries(server: ReadOnlyServer, after: int = -1) -> Generator[Finding, None, list[SlowlogEntry]]:
    """Return the slowlog's entries with an id above `after`, oldest first.

    The server lists only from the newest, so this asks for more and more, while the reply fits in its free memory.
    If memory stops it early, it yields a finding, and the older entries are missing.
    """
    memory = Memory.of(server)
    allowed = max(_SMALLEST_REPLY, memory.free // 2) if memory.limit else MOST_ENTRIES * _LARGEST_ENTRY
    wanted = min(64, allowed // _LARGEST_ENTRY)
    while len(raw := server.call("SLOWLOG", "GET", wanted)) == wanted < MOST_ENTRIES and raw[-1][0] > after + 1:
        if (more := (allowed - sum(map(_reply_size, raw))) // _LARGEST_ENTRY) < 1:
            message = f"only its newest {wanted:,} entries were read, since the server has no memory for a longer reply"
            yield Finding("slowlog-cut", "info", "slowlog", message)
            break
        wanted = min(wanted * 4, wanted + more, MOST_ENTRIES)
    raw = [entry for entry in reversed(raw) if entry[0] > after and entry[3]]
    first_keys = first_key_positions(server, (entry[3][0].lower() for entry in raw))
    return [_entry(entry, first_keys.get(entry[3][0].lower(), 0)) for entry in raw]


def _reply_size(raw: list[Any]) -> int:
    """Return about how many bytes a slowlog entry takes in a reply."""
    return 100 + sum(len(word) + 8 for word in raw[3])


def _entry(raw: list[Any], first_key: int) -> SlowlogEntry:
    """Parse one entry of SLOWLOG GET. A command that may hold a password loses its key and arguments.

    `first_key` is the position of the command's first key, or 0 if none is known.
    """
    words = raw[3]
    name = printable(words[0].decode(errors="replace").upper())
    command = name
    if name in _WITH_SUBCOMMAND and len(words) > 1:
        command += " " + printable(words[1].decode(errors="replace").upper())
    if name == "KEYS":
        first_key = 1
    elif words[0].lower() in SCRIPTS:
        first_key = 0 if words[2:3] == [b"0"] else 3
    elif command in ("MEMORY USAGE", "XINFO STREAM"):
        first_key = 2
    key = words[first_key] if 0 < first_key < len(words) and name not in _WITH_SECRETS else None
    # Redis Cloud names no client. Its entries have four fields, or a fifth about the command's complexity.
    client_fields = raw[4:6] if len(raw) >= 6 else [UNKNOWN_CLIENT.encode(), b""]
    client, client_name = (printable(text.decode(errors="replace")) for text in client_fields)
    return SlowlogEntry(
        raw[0], raw[1], raw[2] / 1e6, command, key, [] if name in _WITH_SECRETS else words[1:], client, client_name
    )
