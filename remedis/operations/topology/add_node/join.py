"""Making an empty server a member of a group, and taking that back if it fails."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change, Finding
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Tally
from remedis.framework.steps import Action
from remedis.keyspace.lock import Lock
from remedis.keyspace.members import Member
from remedis.keyspace.replication import within
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.activity.clients import read_clients
from remedis.toolkit.config.neighbours import shared_data_file
from remedis.toolkit.groups.addresses import address_for
from remedis.toolkit.groups.membership import Follow, follow, forget, meet, not_following
from remedis.toolkit.groups.operation import TOPOLOGY_LOCK
from remedis.toolkit.groups.persistence import save_roles
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.redirects import require_hostname
from remedis.toolkit.groups.sentinels import Sentinel
from remedis.toolkit.groups.settings import MUST_MATCH, read_settings, require_as_much, require_defaults
from remedis.toolkit.groups.successor import (
    libraries_lacking,
    libraries_of,
    library_count,
    missing_logins,
    require_databases,
    require_login,
    require_modules,
    require_same_keys,
    require_serves_alike,
)
from remedis.toolkit.groups.survey import GaveUp, look, wait_for
from remedis.toolkit.groups.versions import can_load, may_skip_commands
from remedis.toolkit.keys.headroom import check_backlog


def require_empty(server: ReadOnlyServer) -> None:
    """Raise Failure if the server holds any key."""
    if keys := server.key_count():
        raise Failure(f"it holds {count(keys, 'key')}, which joining would strand or erase")


def check_newcomer(
    context: PlanContext, group: Group, newcomer: Member, primary: Member | None, *, is_replica: bool
) -> Iterator[Finding]:
    """Raise Failure unless a new server can hold and serve the group's data. Yield warnings for lesser differences.

    Its release, modules, databases, functions and logins are compared with those of `primary`, or of the group's first
    live primary if that is None. In a cluster, so are its tls-cluster and its use of a host name. With `is_replica` it
    is to follow that primary, so its sync, its settings and its present clients are checked too.
    """
    model = primary or _owners(group)[0]
    ours = newcomer.server.release
    theirs = model.server.release
    if not can_load(ours, theirs):
        raise Failure(f"it runs {ours}, which cannot load the dump of {model.name} ({theirs})")
    if is_replica and may_skip_commands(ours, theirs):
        message = f"runs {ours}, and skips the commands of {theirs} that it does not know. Upgrade it"
        yield Finding("older-replica", "warning", newcomer.name, message)
    require_modules(model, newcomer)
    require_databases(model, newcomer)
    if is_replica:
        require_login(newcomer, model)
        _require_own_dumps(context, model, newcomer)
        yield from check_backlog(model.name, model.server)
        yield from _differences(group, model, newcomer)
        yield from _clients_to_be_refused(newcomer)
    if group.is_cluster:
        _require_same_bus(model, newcomer)
        require_hostname(model, newcomer)
    else:
        address_for(newcomer, model, group)
    if int(model.info.get("number_of_libraries", 0)) and not newcomer.server.offers("function"):
        raise Failure(f"it runs {ours}, which cannot have the functions that {model.name} has")
    if newcomer.is_primary and (own := _library_at_stake(newcomer, model, is_replica=is_replica)):
        raise Failure(f"it holds {own}, which joining would erase. Load that on {model.name}, or FUNCTION DELETE it")
    if lost := missing_logins(model, newcomer):
        message = f"lacks {first_few(lost)}, which {model.name} has. Run the same ACL SETUSER there, and save it"
        if not is_replica:
            raise Failure(f"it {message}")
        yield Finding("users-differ", "warning", newcomer.name, message)


def _require_own_dumps(context: PlanContext, primary: Member, replica: Member) -> None:
    """Raise Failure if a full sync would write its dump over the data file of another listed server."""
    is_diskless = primary.server.setting("repl-diskless-sync") == "yes"
    for member in (replica,) if is_diskless else (replica, primary):
        if shared := shared_data_file(context, member.host, member.server):
            raise Failure(
                f"the sync writes a dump on {member.name}, which shares {shared.path} with {shared.neighbour}. "
                "Give each its own dir"
            )


def _differences(group: Group, primary: Member, replica: Member) -> Iterator[Finding]:
    """Yield a warning for each reason why `failover` would refuse a new replica, and one if it has fewer databases.

    The reasons are unsafe settings, lower limits, other TLS settings, new evictions, missing commands and refused
    writes.
    """
    try:
        require_defaults([replica])
    except Failure as cause:
        yield Finding("replica-differs", "warning", replica.name, f"`failover` will refuse its shard: {cause}")
    try:
        require_as_much(primary, replica, MUST_MATCH)
        require_serves_alike(primary, replica, len(group.replicas_of(primary)) + 1)
    except Failure as cause:
        yield Finding("replica-differs", "warning", replica.name, f"`failover` will not promote it: {cause}")
    name = "cluster-databases" if replica.node else "databases"
    ours, theirs = (int(read_settings(member).get(name, 0)) for member in (replica, primary))
    if 0 < ours < theirs:
        message = (
            f"has {name} {ours}, and {primary.name} has {theirs}. It would put a write to database {ours} or above "
            "into another database. Give both the same"
        )
        yield Finding("replica-differs", "warning", replica.name, message)


def _clients_to_be_refused(newcomer: Member) -> Iterator[Finding]:
    """Yield a warning if a standalone primary has clients, since as a replica it will refuse their writes.

    An empty server can be in use, as a drained queue is.
    """
    if newcomer.node or not newcomer.is_primary:
        return
    try:
        clients = [each for each in read_clients(newcomer.server) if not each.is_part_of_the_fleet]
    except TransientError:
        raise
    except Failure as cause:
        yield Finding("not-checked", "info", newcomer.name, f"its clients were not checked: {cause}")
        return
    if clients:
        machines = first_few(sorted({each.machine for each in clients}))
        message = (
            f"has {count(len(clients), 'client')}, from {machines}. As a replica it will refuse their writes, and "
            "show them its primary's keys"
        )
        yield Finding("in-use", "warning", newcomer.name, message)


def _library_at_stake(newcomer: Member, model: Member, *, is_replica: bool) -> str | None:
    """Return, in words, a library of functions that the newcomer would lose by joining, or None.

    A replica loses any that `model` lacks. A primary loses one that `model` has under the same name with other code.
    """
    if is_replica:
        return libraries_lacking(newcomer, model)
    if not (library_count(newcomer) and (theirs := libraries_of(model))):
        return None
    replaced = [name for name, code in libraries_of(newcomer).items() if theirs.get(name, code) != code]
    return f"another version of the library {min(replaced).decode(errors='replace')}" if replaced else None


def _require_same_bus(model: Member, newcomer: Member) -> None:
    """Raise Failure if the two servers differ in tls-cluster."""
    ours, theirs = (read_settings(member).get("tls-cluster") for member in (newcomer, model))
    if ours and theirs and ours != theirs:
        raise Failure(f"it has tls-cluster {ours}, and {model.name} has {theirs}")


def _owners(group: Group) -> list[Member]:
    """Return the primaries that answer and, in a cluster, have slots. Raise Failure if there is none."""
    if not (owners := [each for each in group.primaries if not each.node or each.node.ranges]):
        raise Failure("no primary of the group that it is to join answers")
    return owners


@dataclass
class Join(Action):
    """Make an empty server a member of a group: a primary without slots, or a replica."""

    newcomer: Member
    primary: str | None

    def effects(self) -> Sequence[Effect]:
        """Return the server's change from "not a member" to its new role, and a count of one node."""
        role = f"replica of {self.primary}" if self.primary else "primary without slots"
        return [Change(self.newcomer.name, "not a member", role), Tally(nodes=1)]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, which names the server and the role in which it joins."""
        role = f"a replica of {self.primary}" if self.primary else "a primary"
        return [f"{self.newcomer.name} joins as {role}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Join the server under the topology lock, yield the change, and save its role in its config file.

        Raise Failure if its primary is not in the group. If the join times out, try to take the server out again, and
        raise Failure.
        """
        name = self.newcomer.name
        group = look(context)
        if self.primary and self.primary not in group.members:
            raise Failure(f"{self.primary} is not in the cluster; select it too, so that it joins first")
        with closing(Lock(TOPOLOGY_LOCK)) as lock:
            lock.acquire([primary.server for primary in group.primaries if primary.name != name])
            try:
                yield from self._join(context, group)
            except GaveUp as cause:
                is_taken_back = yield from self._take_back(context)
                outcome = "It is on its own again" if is_taken_back else "It could not be taken out again"
                raise Failure(f"{cause}; its log says why. {outcome}") from None
        yield from self.effects()
        yield from save_roles(context, [self.newcomer])

    def _join(self, context: ApplyContext, group: Group) -> Iterator[Event]:
        """Have the server meet the cluster, if any. Load the functions on a new primary, or have a new replica sync.

        Raise Failure if a server that is to be a replica holds keys, or lacks its primary's keys after the sync.
        """
        name = self.newcomer.name
        if group.is_cluster:
            if not self.primary:
                _copy_functions(context, _owners(group), self.newcomer)
            yield from meet(context, group, self.newcomer)
        if not (wanted := self.primary):
            return
        group = yield from wait_for(context, self._primary_missing)
        if self.newcomer.server.info("replication")["role"] == "master":
            require_empty(self.newcomer.server)
            follow(context, group, self.newcomer, group.member(wanted))
        group = yield from wait_for(context, lambda now: not_following(now, name, wanted))
        require_same_keys(group.member(wanted), group.member(name))

    def _take_back(self, context: ApplyContext) -> Generator[Event, None, bool]:
        """Take the server out of the group again, and return whether that has worked.

        A cluster forgets and resets it. Elsewhere it gets REPLICAOF NO ONE, and the Sentinels that list it are reset. A
        replica that cannot sync would have its primary fork without end.
        """
        server = context.writable(self.newcomer.server)
        with suppress(Failure):
            if not self.newcomer.node:
                server.call("REPLICAOF", "NO", "ONE")
                _have_sentinels_forget(context, self.newcomer)
                return True
            group = look(context)
            yield from forget(context, group, group.members.get(self.newcomer.name, self.newcomer))
            return True
        return False

    def _primary_missing(self, group: Group) -> str | None:
        """Return a reason to wait while the server to follow is no live primary."""
        primary = group.member(self.primary or "")
        return None if primary.is_healthy and primary.is_primary else f"{self.primary} is no live primary"


class MoveBack(Follow):
    """Give a replica the primary that the inventory names."""

    def effects(self) -> Sequence[Effect]:
        """Return the replica's change of primary, and a count of one moved replica."""
        return [*super().effects(), Tally(moved=1)]


def _copy_functions(context: ApplyContext, owners: Sequence[Member], newcomer: Member) -> None:
    """Load the function libraries of the primaries `owners` on a new primary. They replicate only within a shard."""
    libraries: dict[bytes, bytes] = {}
    for owner in owners:
        libraries = libraries_of(owner) | libraries
    for code in libraries.values():
        context.writable(newcomer.server).call("FUNCTION", "LOAD", "REPLACE", code)


def _have_sentinels_forget(context: ApplyContext, member: Member) -> None:
    """Send SENTINEL RESET to each Sentinel that lists this server as a replica, one Sentinel at a time.

    Otherwise the Sentinel would make the server a replica again.
    """
    group = look(context)
    for sentinel in group.live_sentinels:
        if any(group.named_in(sentinel, entry) == member.name for entry in sentinel.replicas):
            context.writable(sentinel.server).call("SENTINEL", "RESET", sentinel.service)
            within(context.run.recover_for, partial(_knows_the_others, sentinel, len(group.live_sentinels) - 1))


def _knows_the_others(sentinel: Sentinel, others: int) -> bool:
    """Return whether a Sentinel knows at least so many other Sentinels."""
    return len(Sentinel.read(sentinel.host, sentinel.server).others) >= others
