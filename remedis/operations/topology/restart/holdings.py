"""What a server without a replica holds before its restart, and whether it has come back with that."""

import time
from dataclasses import dataclass
from typing import Self

from remedis.core.text import count
from remedis.keyspace.members import Member
from remedis.server.memory import Memory

_SAMPLE = 100  # keys of each database
_MOST_DATABASES = 16  # that are sampled
# Clients may have deleted some keys by the time that we count. They do that more often to keys with a TTL.
_LEAST_OF_LASTING, _LEAST_OF_EXPIRING = 0.99, 0.5


@dataclass
class Holdings:
    """A server's numbers of keys, the folder in which it saves them, and whether they fit in its memory."""

    folder: str | None  # None where CONFIG is hidden
    lasting: int  # keys without a TTL
    expiring: int
    expiries: list[float]  # of a sample of the expiring keys, in seconds since 1970
    had_room: bool = False  # below a maxmemory

    @classmethod
    def of(cls, member: Member) -> Self:
        """Read a server's numbers of keys, a sample of their expiry times, its `dir`, and whether it has room."""
        databases = member.server.databases()
        keys, expiring = (sum(int(each[name]) for each in databases.values()) for name in ("keys", "expires"))
        expiries = []
        for db in [db for db, each in databases.items() if int(each["expires"])][:_MOST_DATABASES]:
            server = member.database(db)
            _, names = server.attempt("SCAN", 0, "COUNT", _SAMPLE) or (0, [])
            ttls = server.each(("PTTL",), names, allow=("NOPERM", "MOVED", "ASK")) if names else []
            expiries += [time.time() + ttl / 1000 for ttl in ttls if isinstance(ttl, int) and ttl > 0]
        return cls(
            member.server.setting("dir"), keys - expiring, expiring, expiries, bool(Memory.of(member.server).room)
        )

    def loss(self, restarted: Member, *, is_late: bool = False) -> str | None:
        """Return a message if the restarted server has lost data since these holdings were read, and else None.

        It may have another `dir`, too few keys, too little memory, or rejected commands in its AOF. Expired keys and a
        few deletions are allowed for. With `is_late` it has run unwatched for a while, so evictions do not count.
        """
        folder = restarted.server.setting("dir")
        if (self.lasting or self.expiring) and folder and self.folder not in (None, folder):
            return (
                f"{restarted.name} came back with `dir {folder}`, and its data is in {self.folder}. Put that `dir` in "
                "its config file, and start it again"
            )
        memory = Memory.of(restarted.server)
        evicted = int(restarted.server.info("stats").get("evicted_keys", 0))
        is_overfull = 0 < memory.limit < memory.used or evicted > (self.lasting + self.expiring) * (
            1 - _LEAST_OF_LASTING
        )
        if self.had_room and is_overfull and not is_late:
            return (
                f"{restarted.name} needs more memory since its restart than its maxmemory allows, and has evicted "
                f"{count(evicted, 'key')}. Copy its data files before it saves again, and raise its maxmemory"
            )
        unexpired = sum(at > time.time() for at in self.expiries) / max(len(self.expiries), 1)
        least = self.lasting * _LEAST_OF_LASTING + int(self.expiring * unexpired * _LEAST_OF_EXPIRING)
        keys = restarted.server.key_count() + (evicted if is_late else 0)
        keys = max(keys, int(restarted.info.get("rdb_last_load_keys_loaded", 0)))
        if keys < least:
            return f"{restarted.name} came back with {count(keys, 'key')}, and it had {self.lasting + self.expiring:,}"
        if rejected := int(restarted.info.get("unexpected_error_replies", 0)):
            return (
                f"{restarted.name} has rejected {count(rejected, 'command')} of its AOF, and lacks those writes. Copy "
                "its AOF before it is rewritten"
            )
        return None
