"""The connections of one job."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from remedis.core.errors import Failure
from remedis.server.connection import ReadOnlyServer
from remedis.server.endpoint import Endpoint
from remedis.server.link import Link, LinkGroup


@dataclass
class Session(LinkGroup):
    """Opens a job's connections, and remembers what they have learnt and lost."""

    done_writing: bool = False  # a task sets this after its last write, so that slow replicas no longer hold it up

    def connect(self, endpoint: Endpoint, db: int = 0, *, as_replica_reader: bool = False) -> ReadOnlyServer:
        """Return a read-only connection, which opens on first use and is closed with the session.

        `as_replica_reader` sends READONLY, without which a cluster's replica serves no keys.
        """
        self.links.append(link := Link(endpoint, self, db, as_replica_reader=as_replica_reader))
        return ReadOnlyServer(link)

    @contextmanager
    def connect_briefly(self, endpoint: Endpoint) -> Iterator[ReadOnlyServer]:
        """Yield a connection that is closed at the end of the block."""
        with closing(Link(endpoint, self)) as link:
            yield ReadOnlyServer(link)

    def require_fenced(self) -> None:
        """Raise Failure if a write got no reply and may still arrive, because its connection could not be killed.

        Call this before concluding, from a look at the server, that an unconfirmed write did not happen.
        """
        if self.unfenced:
            raise Failure(
                f"a write to {min(self.unfenced)} got no reply and may still arrive, since this user cannot close "
                "the lost connection (CLIENT ID, CLIENT KILL). Run again when the network is sound."
            )

    def start_over(self, keep: Sequence[Link]) -> None:
        """Close all links except those in `keep`, and reset `longest` and `done_writing` for the next job."""
        for link in self.links:
            if link not in keep:
                link.close()
        self.links = list(keep)
        self.longest = 0.0
        self.done_writing = False

    def close(self) -> None:
        """Close all connections of the job."""
        while self.links:
            self.links.pop().close()
