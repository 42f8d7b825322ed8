"""The steps of a rolling restart."""

import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass

from remedis.core.errors import Failure, TransientError
from remedis.core.results import Change, Finding
from remedis.core.text import count, first_few
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Tally
from remedis.framework.operation import PlanAgain
from remedis.framework.steps import Action
from remedis.inventory.host import Host
from remedis.keyspace.members import Member
from remedis.keyspace.replication import catches_up
from remedis.operations.topology.restart.checks import is_durable, require_sentinel_quorum, saves_its_data
from remedis.operations.topology.restart.goal import RestartGoal, answering
from remedis.operations.topology.restart.holdings import Holdings
from remedis.operations.topology.restart.snapshot import PAUSE_MS, holding_writes, save
from remedis.server.info import Release
from remedis.toolkit.config.logins import live_users, lost_access
from remedis.toolkit.config.restart_command import ServerLog, run_command
from remedis.toolkit.groups.membership import follow, note_gaps
from remedis.toolkit.groups.persistence import save_role
from remedis.toolkit.groups.picture import Group, is_ghost
from remedis.toolkit.groups.planner import needs_full_sync
from remedis.toolkit.groups.successor import refusal_by_settings, require_same_keys, roles_of
from remedis.toolkit.groups.survey import GaveUp, look, wait_for
from remedis.toolkit.groups.versions import can_load

_COMMAND_SENT = "sent-restart"
_UNVERIFIED = "unverified-restart"  # the old run id of a server without a replica, until its data is seen again
_HELD = "held-before-restart"  # the Holdings of that server
_LOSS_SEEN = "loss-at-restart"  # the old run id of that server, if it came back with a loss
_AWAITED_NODE = "awaited-node"  # the name and id of a cluster node, from its restart until it is a member again
_AWAITED_FOR = 86_400  # seconds
_COMMAND_GRACE = 30.0  # seconds for which the command of a killed run may still be at work


class _CommandFailed(Failure):
    """The restart command has ended with an error."""


@dataclass
class _RestartStep(Action):
    """What the restart of a server and that of a Sentinel share."""

    goal: RestartGoal
    host: Host

    def effects(self) -> Sequence[Effect]:
        """Return the host's change from "running" to "restarted", and a count of one restart."""
        return [Change(self.host.name, "running", "restarted"), Tally(restarted=1)]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, which names the host to restart."""
        return [f"restart {self.host.name}".encode()]

    def _not_restarted(self, group: Group) -> str | None:
        """Return a reason to wait until the host answers as a new process."""
        name = self.host.name
        if not (server := answering(group).get(name)):
            return f"{name} does not answer"
        return None if self.goal.is_restarted(name, server) else f"{name} is still the same process"

    def _await_earlier_command(self, context: ApplyContext) -> Generator[Event, None, Group]:
        """Wait for a restart command that a killed run may have sent, and return the group once it has settled.

        Raise PlanAgain if the host has been restarted meanwhile, and TransientError if it does not answer.
        """
        server = answering(look(context)).get(self.host.name)
        old = self.goal.run_ids[self.host.name]
        if not server or context.records.get(server, _COMMAND_SENT, _COMMAND_GRACE) == old:
            with suppress(GaveUp):
                yield from wait_for(context, self._not_restarted, _COMMAND_GRACE)
        group = yield from wait_for(context, unsettled)
        if self.host.name not in answering(group):
            raise TransientError(f"{self.host.name} does not answer")
        if not self._not_restarted(group):
            yield from self.effects()
            raise PlanAgain(f"{self.host.name} has been restarted meanwhile")
        return group

    def _restart(self, context: ApplyContext, before: Group, log: ServerLog) -> Generator[Event, None, Group]:
        """Run the restart command, wait until the host answers as a new process, and return the group as it is then.

        Raise Failure if the command fails, the host does not come back, or another server restarts meanwhile. `before`
        is the group before the restart. A failure quotes the end of the host's `log`. Records of the command, and of a
        cluster node's id, let a later run go on if this one is killed.
        """
        name = self.host.name
        servers = answering(before)
        context.records.put(servers[name], _COMMAND_SENT, self.goal.run_ids[name])
        if before.is_cluster:
            context.records.put(context.keyspace, _AWAITED_NODE, [name, before.member(name).id])
        if failure := run_command(context, self.host):
            context.records.remove(servers[name], _COMMAND_SENT)
            raise _CommandFailed(failure + ("" if name in answering(look(context)) else log.quote()))

        def obstacle(group: Group) -> str | None:
            """Return why the restart is not done yet, or None. Raise Failure if another server has restarted."""
            for other, server in answering(group).items():
                if other != name and other in servers and server.link.run_id != servers[other].link.run_id:
                    raise Failure(f"{other} has restarted in the turn of {name}. See whose command that is")
            require_same_node(context, group)
            return self._not_restarted(group)

        try:
            group = yield from wait_for(context, obstacle)
        except GaveUp as cause:
            raise Failure(f"{cause}{log.quote()}") from None
        if before.is_cluster:
            context.records.remove(context.keyspace, _AWAITED_NODE)
        yield from self.effects()
        return group


@dataclass
class RestartServer(_RestartStep):
    """Restart one server, wait until it has loaded and caught up, and see that it has lost nothing."""

    primary: str | None  # the server that it follows by then
    expected: Release | None
    take_back: Sequence[Action] = ()  # gives a primary its role back, if its command fails

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Restart the server, as a replica or as a primary that has none, and check how it has come back.

        A cluster node saves its nodes.conf first. If the restart command fails, a former primary gets its role back.
        Raise Failure then, or if it has lost data or logins. Raise PlanAgain if its role or its release is not the
        planned one.
        """
        name = self.host.name
        group = yield from self._await_earlier_command(context)
        member = group.member(name)
        if group.primary_of(member) != self.primary or (not self.primary and member.has_replicas and _serves(member)):
            raise PlanAgain(f"the role of {name} has changed")
        if member.node:  # without that file it would come back as a new node
            context.writable(member.server).call("CLUSTER", "SAVECONFIG")
        users = live_users(member.server, name)
        release = member.server.release
        log = ServerLog(context, self.host, member.server)
        try:
            group = yield from (self._as_replica if self.primary else self._alone)(context, group, log)
        except _CommandFailed:
            yield from self._give_the_role_back(context)
            raise
        restarted = group.member(name).server
        if lost := list(lost_access(users, release, live_users(restarted, name), restarted)):
            raise Failure(f"{name} came back without {first_few(lost)}. Put that back with ACL SETUSER, and save it")
        if restarted.release != self.expected:
            raise PlanAgain(f"{name} came back as {restarted.release}")

    def _as_replica(self, context: ApplyContext, group: Group, log: ServerLog) -> Generator[Event, None, Group]:
        """Save a replica's role, rewrite its AOF if it has one, restart it, and return the group once it is in sync.

        If it comes back as a primary, make it follow again. Raise Failure if its role cannot be saved, or if it then
        cannot load its primary's dump, does not catch up, or lacks keys. If it may have skipped commands, first record
        that it needs a full sync.
        """
        name = self.host.name
        member = group.member(self.host.name)
        primary = group.member(self.primary or "")
        if (obstacle := save_role(context, member)) and not group.sentinels:
            raise Failure(f"{name} could come back as a second primary, since its role cannot be saved: {obstacle}")
        if has_gaps := needs_full_sync(roles_of(context, group), name):
            note_gaps(context, member, primary)
        with ExitStack() as held:
            if member.info.get("aof_enabled") == "1":  # it loads that before it asks its primary
                yield from save(context, name, held.enter_context(holding_writes(context, member)))
            group = yield from self._restart(context, group, log)
        if not can_load(release := group.member(name).server.release, primary.server.release):
            raise Failure(
                f"{name} came back as {release}, which cannot load the dump of {primary.server.release}. Stop it, "
                f"since each of its attempts makes {primary.name} fork, and put the old program back"
            )
        try:
            group = yield from wait_for(
                context, lambda now: f"{name} is loading" if now.member(name).is_loading else None
            )
            if not group.is_cluster and group.member(name).is_primary:
                _follow_again(context, group, group.member(name), group.member(primary.name))
            group = yield from wait_for(context, unsettled)
        except GaveUp as cause:
            raise Failure(f"{cause}{log.quote()}") from None
        if not has_gaps:
            require_same_keys(group.member(group.primary_of(group.member(name)) or name), group.member(name))
        return group

    def _alone(self, context: ApplyContext, group: Group, log: ServerLog) -> Generator[Event, None, Group]:
        """Restart a primary that has no replica, after saving its data, and return the group once it has settled.

        Yield a count of its downtime. Raise Failure if it has data and saves none to disk, or comes back without it.
        The records of what it held are removed once its data is seen again. A loss is recorded for the next run.
        """
        name = self.host.name
        member = group.member(self.host.name)
        if not is_durable(member):
            raise Failure(f"{name} has no replica and saves nothing to disk, so it would come back empty")
        began = time.monotonic()
        if _serves(member) and saves_its_data(member):
            held = yield from self._save_and_restart(context, group, log)
        else:
            held = Holdings.of(member)
            yield from self._restart(context, group, log)
        group = yield from wait_for(context, unsettled)
        yield Tally(no_primary_ms=round((time.monotonic() - began) * 1000) if _serves(member) else 0)
        restarted = group.member(name)
        if loss := held.loss(restarted):
            context.records.put(restarted.server, _LOSS_SEEN, self.goal.run_ids[name])
            raise Failure(f"{loss}{log.quote()}")
        context.records.remove(restarted.server, _UNVERIFIED)
        context.records.remove(restarted.server, _HELD)
        return group

    def _save_and_restart(
        self, context: ApplyContext, group: Group, log: ServerLog
    ) -> Generator[Event, None, Holdings]:
        """Pause the server's writes, save its data, and restart it. Return what it held.

        That is also recorded, so that a later run can verify the data if this one is killed. If the restart fails,
        raise Failure and leave the pause to run out, since the command may still end the process.
        """
        name = self.host.name
        member = group.member(self.host.name)
        with holding_writes(context, member) as hold:
            yield from save(context, name, hold)
            held = Holdings.of(member)
            context.records.put(member.server, _HELD, asdict(held))
            context.records.put(member.server, _UNVERIFIED, self.goal.run_ids[name])
            hold.is_left_to_lapse = True  # a command that fails or is slow may still end the process
            try:
                yield from self._restart(context, group, log)
            except Failure as failure:
                if isinstance(failure, TransientError) or not (hold.is_in_force and _still_runs(member)):
                    raise
                raise Failure(
                    f"{failure}. The restart may still come, so the writes of {name} stay paused for "
                    f"{PAUSE_MS // 1000} s. A restart after that can lose those that it takes from then on. If none "
                    "is pending, CLIENT UNPAUSE ends the pause now"
                ) from None
        return held

    def _give_the_role_back(self, context: ApplyContext) -> Iterator[Event]:
        """Run the `take_back` steps, which make this server the primary again after its restart command has failed.

        They run only if the server is still healthy. A failure of theirs is ignored.
        """
        with suppress(Failure, PlanAgain):
            if look(context).member(self.host.name).is_healthy:
                for action in self.take_back:
                    yield from action.run(context)


class RestartSentinel(_RestartStep):
    """Restart one Sentinel, and wait until it knows its group again."""

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Restart the Sentinel if the others keep their quorum, and wait until it knows the group again."""
        group = yield from self._await_earlier_command(context)
        require_sentinel_quorum(group, self.host.name)
        yield from self._restart(context, group, ServerLog(context, self.host, answering(group)[self.host.name]))
        yield from wait_for(context, self._not_informed)

    def _not_informed(self, group: Group) -> str | None:
        """Return a reason to wait until this Sentinel has restarted, all see each other, and the group has settled."""
        for sentinel in group.live_sentinels:
            if sum(other["flags"] == b"sentinel" for other in sentinel.others) < len(group.live_sentinels) - 1:
                return f"{sentinel.name} does not see the other Sentinels yet"
        return self._not_restarted(group) or unsettled(group)


def require_same_node(context: PlanContext, group: Group) -> None:
    """Raise Failure if the cluster node that was restarted last has come back with a new node id.

    The next node to restart would lose its id too.
    """
    if not (awaited := group.is_cluster and context.records.get(context.keyspace, _AWAITED_NODE, _AWAITED_FOR)):
        return
    name, node_id = awaited
    if any(each.node and each.id == node_id and not each.node.has_address for each in group.members.values()):
        raise Failure(
            f"{name} came back as a new node, outside its cluster. See that a restart keeps each node's "
            "cluster-config-file. Then join it with `remedis add-node`, and forget its old entry with "
            "`remedis remove-node --dead`"
        )


def unverified_restarts(context: PlanContext, group: Group, goal: RestartGoal) -> Iterator[Finding]:
    """Yield a finding for each server without a replica that has restarted, and whose data was not verified after.

    It is critical if the server lacks data that it had before. Otherwise it is a warning that writes may be lost.
    """
    for member in group.live:
        old = goal.run_ids.get(member.name)
        if old and old != member.run_id and context.records.get(member.server, _UNVERIFIED) == old:
            held = context.records.get(member.server, _HELD)
            is_late = context.records.get(member.server, _LOSS_SEEN) != old
            if held and (loss := Holdings(**held).loss(member, is_late=is_late)):
                yield Finding("keys-missing", "critical", member.name, loss)
                continue
            message = (
                "has restarted, and remedis could not verify its data. If the pause of its writes had ended by then, "
                "it may have lost those that it took afterwards"
            )
            if evicted := int(member.info.get("evicted_keys", 0)):
                message += f". It has evicted {count(evicted, 'key')}, at its start or for later writes"
            yield Finding("not-checked", "warning", member.name, message)


def _still_runs(member: Member) -> bool:
    """Return whether a server answers a PING, and is still the process from before the restart command."""
    with suppress(Failure):  # the link refuses a new process
        return bool(member.server.call("PING"))
    return False


def _follow_again(context: ApplyContext, group: Group, member: Member, primary: Member) -> None:
    """Make a server that has come back as a primary follow `primary` again, with its writes paused meanwhile.

    Raise Failure instead if it has run a write command since its start, since the sync would erase that write.
    """
    with holding_writes(context, member):
        described = member.server.attempt("COMMAND", "INFO", *member.server.command_calls()) or ()
        if any(command and b"write" in command[2] for command in described):
            raise Failure(
                f"{member.name} came back as a second primary, and has taken writes that {primary.name} lacks. Both "
                f"are left as they are, and `remedis compare` shows how they differ. See why {member.name} does not "
                "start from the config file in which its role was saved"
            )
        follow(context, group, member, primary)


def unsettled(group: Group) -> str | None:
    """Return why the group is not ready for the next restart, or None if it is.

    It is ready when all members are healthy and caught up, and all nodes and Sentinels agree on the roles.
    """
    for member in (each for each in group.members.values() if not is_ghost(each)):
        if not member.is_healthy:
            return f"{member.name} is {'loading or synchronising' if member.is_catching_up else 'down or not in sync'}"
        primary = group.members.get(group.primary_of(member) or "")
        if primary and not catches_up(primary.server, member.server, 1.0):
            return f"{member.name} is behind {primary.name}"
        # A cluster without slots is always down. A node that has left its cluster is such a one.
        if group.is_cluster and any(group.owners) and b"cluster_state:ok" not in member.server.call("CLUSTER", "INFO"):
            return f"{member.name} says that the cluster is down"
    for sentinel in group.live_sentinels:
        if sentinel.primary["flags"] != b"master":
            return f"{sentinel.name} does not see a healthy primary"
    return group.disagreement()


def refusing_writes(group: Group, restarted: Collection[str]) -> str | None:
    """Return a message if its settings make a primary refuse writes, as min-replicas-to-write can, and else None.

    Only the shards of the `restarted` servers are checked.
    """
    shards = {group.primary_of(member) or member.name for member in group.live if member.name in restarted}
    for primary in (each for each in group.primaries if each.name in shards and _serves(each)):
        if cause := refusal_by_settings(primary, int(primary.info.get("min_slaves_good_slaves", 0))):
            return f"{primary.name} refuses writes: {cause}"
    return None


def _serves(primary: Member) -> bool:
    """Return whether a primary serves keys. In a cluster it needs slots for that."""
    return not primary.node or bool(primary.node.ranges)
