"""What every check gets to look at."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from remedis.core.errors import Failure
from remedis.core.results import Finding, Severity
from remedis.framework.context import PlanContext
from remedis.framework.events import Event, Progress
from remedis.inventory.host import Host
from remedis.keyspace.members import Member, identify
from remedis.operations.diagnose.doctor.sample import KeySample
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory
from remedis.toolkit.activity.clients import Client, read_clients
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.survey import look


def _cluster_examiners() -> dict[str, Host]:
    """Return an empty map from a cluster to the host that examines it as a whole. `Run.shared` keeps it."""
    return {}


@dataclass
class CheckContext:
    """One server, the thresholds of this run, and what its checks share."""

    context: PlanContext
    client_timeout: float
    since: float
    sample_for: float
    stats: dict[str, str]  # INFO's, from before our own looking added to them
    errors: dict[str, str]  # the same, for its errorstats
    started: float = field(default_factory=time.monotonic)
    samples: list[KeySample] = field(default_factory=list)  # one for each database, once the keys have been sampled
    found: list[Finding] = field(default_factory=list)  # by the checks so far
    metrics: dict[str, float] = field(default_factory=dict)
    is_sampled: bool = False  # whether `samples` has every database

    @property
    def server(self) -> ReadOnlyServer:
        """The connection to the server that is examined."""
        return self.context.server

    @property
    def member(self) -> Member:
        """What the server said of itself when the run began."""
        return self.context.members[0]

    @property
    def is_primary(self) -> bool:
        """Whether the examined server was a primary when the run began."""
        return self.member.is_primary

    @cached_property
    def memory_info(self) -> dict[str, str]:
        """The memory section of its INFO."""
        return self.server.info("memory")

    @cached_property
    def memory(self) -> Memory:
        """Its memory in use, its maxmemory and its eviction policy."""
        return Memory.from_info(self.memory_info)

    @cached_property
    def clients(self) -> list[Client]:
        """The connections from CLIENT LIST, without those of replicas, primaries, Sentinels and remedis.

        Listing them is costly, so ask only once INFO has shown a reason.
        """
        return [client for client in read_clients(self.server) if not client.is_part_of_the_fleet]

    @cached_property
    def group(self) -> Group:
        """The server's whole group, with each member's state at the time of the first access."""
        return look(self.context)

    @cached_property
    def examines_cluster(self) -> bool:
        """Whether this node runs the checks of the whole cluster. Only the first selected node that answers does.

        The choice is stored in the run, so that all nodes of the cluster agree. It is False outside a cluster.
        """
        if not self.member.nodes:
            return False
        examiners = self.context.run.shared(_cluster_examiners)
        cluster = self.member.keyspace_id
        if cluster not in examiners:
            examiners.setdefault(cluster, self._first_node())
        return examiners[cluster] is self.context.host

    def each_sample(self) -> Iterator[KeySample]:
        """Yield the samples of keys. Then raise Failure if a database was not sampled, so that no check passes unseen.

        On a replica, raise NotApplicable.
        """
        if not self.is_primary:
            raise NotApplicable
        yield from self.samples
        if not self.is_sampled:
            raise Failure("its keys could not be sampled")

    def finding(self, code: str, severity: Severity, subject: str, message: str, task: str, **flags: object) -> Finding:
        """Return a finding whose remedy is this task, with these flags, on the examined server."""
        return Finding(code, severity, subject, message, self.context.command(task, **flags))

    def _first_node(self) -> Host:
        """Return the first selected node of this cluster that answers, which may be this one."""
        context = self.context
        peers = {peer.name for peer in self.member.peers(context.fleet)}
        for host in list(context.selected.values()):
            if host is context.host:
                break
            if host.name in peers:
                with suppress(Failure), context.session.connect_briefly(host.endpoint) as server:
                    if identify(host, server).keyspace_id == self.member.keyspace_id:
                        return host
        return context.host


Check = Callable[[CheckContext], Iterator[Event]]


class NotApplicable(Exception):
    """The check has nothing to say of this kind of server, and so neither passes nor fails."""


def watch(seconds: float, label: str) -> Iterator[Progress]:
    """Sleep for `seconds`, and yield a Progress with this label ten times a second."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        yield Progress(label)
