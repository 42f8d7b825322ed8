"""What the runs of one split tell each other while they work side by side, through its journal."""

import json
import os
import socket
import sqlite3
import time
from typing import Any, Literal, NamedTuple

_BEAT_EVERY = 1.0  # seconds
_OVERDUE = 2.5  # seconds without a sign of life, after which a follower is held up
_PRESUMED_DEAD = 15.0  # seconds without one
_LONGEST_WAIT = 600.0  # the same, while its process exists: it may be waiting for a replica

# In a dual-write deploy, which side is right where a field and its target differ:
#   source     the reads have not moved yet
#   unproven   the two were verified, but no dual write had been seen; each keeps what only it has changed
#   targets    verify has handed over, so the reads may have moved
Lead = Literal["source", "unproven", "targets"]


class Follower(NamedTuple):
    """The last sign of life of a `follow`."""

    at: float
    by: str  # stream or scan
    lag: float  # seconds
    machine: str
    pid: int

    @classmethod
    def now(cls, by: str, lag: float) -> "Follower":
        """Return a heartbeat of this process, at this moment. `by` is "stream" or "scan", and `lag` is in seconds."""
        return cls(time.time(), by, lag, socket.gethostname(), os.getpid())

    @property
    def lag_now(self) -> float:
        """The lag in seconds: the one in the heartbeat, plus the heartbeat's age if the next one is overdue."""
        silence = time.time() - self.at
        return self.lag + silence if silence > _OVERDUE else self.lag

    @property
    def is_alive(self) -> bool:
        """Whether this `follow` seems to be running, by the age of its heartbeat.

        On this machine its process must exist, and the limit is 10 minutes. On another, the limit is 15 seconds.
        """
        if self.machine != socket.gethostname():
            return time.time() - self.at < _PRESUMED_DEAD
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        return time.time() - self.at < _LONGEST_WAIT


class Marks:
    """The facts that the processes of one split share through its journal, each written at once."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._assumed: dict[str, Any] = {}
        self._beat_at = 0.0

    @property
    def lead(self) -> Lead:
        """Which side is the truth in a dual-write split: "source" at first, and "targets" after the hand-over.

        It is "unproven" if `verify` found the two equal, but had seen no dual write.
        """
        lead: Lead = self.get("lead") or "source"
        return lead

    @property
    def follower(self) -> Follower | None:
        """The last heartbeat of `follow`, or None if no `follow` is running."""
        last = self.get("follower")
        return Follower(*last) if last and Follower(*last).is_alive else None

    @property
    def on_trial(self) -> bool:
        """Whether a `verify` is finding out if the targets stay right without `follow`."""
        return bool(time.time() - (self.get("trial") or 0) < _PRESUMED_DEAD)

    def beat(self, name: Literal["follower", "trial"], value: object) -> None:
        """Store a heartbeat under this name, at most once a second.

        Readers ignore an old one, since its run may have been killed.
        """
        if time.monotonic() - self._beat_at >= _BEAT_EVERY:
            self.set(name, value)
            self._beat_at = time.monotonic()

    def get(self, name: str) -> Any:
        """Return the value of the mark `name`: the one given to `assume`, or else the stored one, or else None."""
        if name in self._assumed:
            return self._assumed[name]
        row = self._database.execute("SELECT value FROM marks WHERE name = ?", [name]).fetchone()
        return json.loads(row[0]) if row else None

    def assume(self, name: str, value: object) -> None:
        """Make `get` return this value without storing it, so that a plan sees what its step will set."""
        self._assumed[name] = value

    def set(self, name: str, value: object) -> None:
        """Store a mark and commit, if its value has changed. Any assumed value is dropped."""
        self._assumed.pop(name, None)
        if self.get(name) != value:
            with self._database:
                self._database.execute("REPLACE INTO marks VALUES (?, ?)", (name, json.dumps(value)))
