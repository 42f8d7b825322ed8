"""WATCH, MULTI and EXEC: writes that happen only if nobody has written some keys since they were read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from remedis.core.errors import CommandError, Failure, TransientError
from remedis.server.connection import Server
from remedis.server.protocol import Command, ErrorReply
from remedis.server.refusals import explain


class NoAtomicWrite(Failure):
    """Neither a script nor a transaction can run here."""


class Transaction:
    """One WATCH after another on one connection. In a cluster, `asking` lets it into a slot that is on the move."""

    def __init__(self, server: Server, *, asking: bool = False) -> None:
        """Prepare transactions on this connection, without sending anything. With `asking`, ASKING goes first."""
        self._server = server
        self._lead: list[Command] = [("ASKING",)] if asking else []
        self._connection = 0  # the one that holds the WATCH

    def watch(self, keys: Sequence[bytes], reads: Sequence[Command] = ()) -> list[Any]:
        """Send WATCH for the keys, with `reads` in the same round trip, and return the replies to `reads`.

        It notes which connection holds the WATCH, so that `commit` can tell if that was lost.
        """
        self._server.connect()
        self._connection = self._server.link.connections
        return self.read([("WATCH", *keys), *reads])[1:]

    def read(self, commands: Sequence[Command]) -> list[Any]:
        """Send reads during the WATCH, and return their replies. WRONGTYPE counts as a reply."""
        batch = [part for command in commands for part in (*self._lead, command)]
        with self._ending_on_failure():
            replies = self._server.pipeline(batch, allow=("WRONGTYPE",))
        return replies[len(self._lead) :: len(self._lead) + 1]

    def commit(self, writes: Sequence[Command], watch_again: Sequence[bytes] = ()) -> list[Any] | None:
        """Run the writes in MULTI and EXEC, and return their replies, or None if a watched key has changed.

        Raise TransientError if the connection broke since WATCH. The keys in `watch_again` are watched after EXEC.
        An error among the replies raises too. A server that refuses for lack of memory gives NoAtomicWrite.
        """
        self._server.connect()
        if self._server.link.connections != self._connection:
            raise TransientError("the connection broke during a WATCH")
        batch: list[Command] = [*self._lead, ("MULTI",), *writes, ("EXEC",)]
        again: list[Command] = [("WATCH", *watch_again)] if watch_again else []
        with self._ending_on_failure():
            replies: list[Any] | None = self._server.pipeline(batch + again)[len(batch) - 1]
        for reply in replies or ():
            if isinstance(reply, ErrorReply):
                raise explain(reply, self._server.endpoint)
        return replies

    def abandon(self) -> None:
        """End the WATCH with an empty MULTI and EXEC. Left open, it would fail the connection's next transaction."""
        self.commit([])

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """Close the connection if the block raises Failure, and turn an OOM error into NoAtomicWrite."""
        try:
            yield
        except Failure as failure:
            self._server.close()  # which ends the WATCH too
            if isinstance(failure, CommandError) and failure.code == "OOM":
                raise NoAtomicWrite(
                    "the server is over maxmemory and refuses transactions, and a script cannot be used. "
                    "Allow EVAL for this user, or free some memory first."
                ) from None
            raise
