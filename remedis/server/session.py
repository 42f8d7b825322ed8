"""The connections of one job."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from remedis.core.errors import Failure
from remedis.server.connection import ReadOnlyServer
from remedis.server.endpoint import Endpoint
from remedis.server.link import Link
from remedis.server.network import Network
from remedis.server.pacing import Pacer

CLIENT_NAME = "remedis"


@dataclass
class Session(Pacer):
    """Opens a job's connections, and remembers what they have learnt and lost."""

    network: Network = field(default_factory=Network)
    name: str = CLIENT_NAME
    scripting: bool = True  # until a server refuses EVAL
    done_writing: bool = False  # a task sets this after its last write, so that slow replicas no longer hold it up
    links: list[Link] = field(default_factory=list)
    # By server process: the ids of the connections that were lost with a write on its way.
    to_fence: dict[str, list[int | None]] = field(default_factory=dict)
    unfenced: set[str] = field(default_factory=set)  # addresses at which such a write may still arrive

    def connect(self, endpoint: Endpoint, db: int = 0, *, as_replica_reader: bool = False) -> ReadOnlyServer:
        """A connection that ends with the session. A cluster's replica serves only a replica reader."""
        self.links.append(link := Link(endpoint, self, db, as_replica_reader=as_replica_reader))
        return ReadOnlyServer(link)

    @contextmanager
    def connect_briefly(self, endpoint: Endpoint) -> Iterator[ReadOnlyServer]:
        with closing(Link(endpoint, self)) as link:
            yield ReadOnlyServer(link)

    def require_fenced(self) -> None:
        """Call this before concluding, from a look at the server, that an unconfirmed write did not happen."""
        if self.unfenced:
            raise Failure(
                f"a write to {min(self.unfenced)} got no reply and may still arrive, since this user cannot close "
                "the lost connection (CLIENT ID, CLIENT KILL). Run again when the network is sound."
            )

    def start_over(self, keep: Sequence[Link]) -> None:
        """For the next job."""
        for link in self.links:
            if link not in keep:
                link.close()
        self.links, self.longest, self.done_writing = list(keep), 0.0, False

    def close(self) -> None:
        while self.links:
            self.links.pop().close()
