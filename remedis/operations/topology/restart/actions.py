"""The steps of a rolling restart."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from remedis.core.errors import Failure, FileAccessError
from remedis.core.results import Change
from remedis.core.text import count
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Tally
from remedis.framework.steps import Action
from remedis.inventory.host import Host
from remedis.operations.topology.restart.checks import is_durable, require_sentinel_quorum, restart_script
from remedis.operations.topology.restart.goal import RestartGoal
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.groups.group import ServerGroup
from remedis.toolkit.groups.persistence import save_role
from remedis.toolkit.groups.planner import Reboot, require_safe
from remedis.toolkit.groups.successor import has_caught_up

_COMMAND_TIMEOUT = 900.0  # seconds; a server may first have to save a large dump
_COMMAND_SENT = "sent-restart"
_LONG_TTL_MS = 1_800_000
_COMMAND_GRACE = 30.0  # seconds for which the command of a killed run may still be at work
# The command comes on standard input, since it may hold a password. Its output goes to a file, since a server that it
# leaves running would keep a pipe open.
_RUN_COMMAND = """
trap '' HUP; command=$(cat); said=$(mktemp) || exit 1
(eval "$command") </dev/null >"$said" 2>&1; code=$?
tail -n 1 "$said" >&2; rm -f "$said"; exit $code
"""


@dataclass
class _RestartStep(Action):
    """What the restart of a server and that of a Sentinel share."""

    group: ServerGroup
    goal: RestartGoal
    host: Host

    def effects(self) -> Sequence[Effect]:
        return [Change(self.host.name, "running", "restarted"), Tally(restarted=1)]

    def plan_items(self) -> Sequence[bytes]:
        return [f"restart {self.host.name}".encode()]

    def _server(self) -> ReadOnlyServer | None:
        raise NotImplementedError

    def _not_restarted(self) -> str | None:
        if not (server := self._server()):
            return f"{self.host.name} does not answer"
        return None if self.goal.is_restarted(self.host.name, server) else f"{self.host.name} is still the same process"

    def _restart(self, context: ApplyContext) -> Iterator[Event]:
        name = self.host.name
        server = self._server()
        if server and context.records.get(server, _COMMAND_SENT, _COMMAND_GRACE) == self.goal.run_ids[name]:
            with suppress(Failure):
                yield from self.group.wait(self._not_restarted, _COMMAND_GRACE)
        if self._not_restarted():
            if server := self._server():
                context.records.put(server, _COMMAND_SENT, self.goal.run_ids[name])
            try:
                script = (restart_script(self.host) or "").encode()
                context.machine_of(self.host).run(_RUN_COMMAND, stdin=script, timeout=_COMMAND_TIMEOUT)
            except FileAccessError as error:
                if server:
                    context.records.remove(server, _COMMAND_SENT)
                raise Failure(f"the restart command of {name} failed: {error}") from None
            yield from self.group.wait(self._not_restarted, context.run.recover_for)
        yield from self.effects()


class RestartServer(_RestartStep):
    """Restart one server, and wait until it has loaded and caught up."""

    def _server(self) -> ReadOnlyServer | None:
        peer = self.group.peers.get(self.host.name)
        return peer.server if peer else None

    def run(self, context: ApplyContext) -> Iterator[Event]:
        group, name = self.group, self.host.name
        yield from group.wait(lambda: unsettled(group), context.run.recover_for)
        peer, roles = group.peers[name], group.roles()
        primary = roles[name].primary
        # The roles may have changed since the plan.
        require_safe(
            {**roles, name: replace(roles[name], durable=not primary and is_durable(context, peer))}, Reboot(name)
        )
        if primary and not group.is_cluster and (obstacle := save_role(context, peer)) and not group.sentinels:
            raise Failure(f"{name} would come back as a second primary, since its role cannot be saved: {obstacle}")
        lasting = 0 if primary else _lasting_keys(peer.live)
        address = group.address_of(group.peers[primary]) if primary and not group.is_cluster else None
        yield from self._restart(context)
        if address and group.peers[name].is_primary:
            yield from group.wait(
                lambda: f"{name} is loading" if group.peers[name].loading else None, context.run.recover_for
            )
            context.writable(group.peers[name].live).call("REPLICAOF", *address)
        yield from group.wait(lambda: unsettled(group), context.run.recover_for)
        now = group.peers[name].live.key_count()
        if lasting and now <= lasting // 2:
            raise Failure(f"{name} came back with {count(now, 'key')}, and it had {lasting:,} or more")


class RestartSentinel(_RestartStep):
    """Restart one Sentinel, and wait until it knows its fleet again."""

    def _server(self) -> ReadOnlyServer | None:
        return next((each.server for each in self.group.sentinels.all if each.host.name == self.host.name), None)

    def run(self, context: ApplyContext) -> Iterator[Event]:
        yield from self.group.wait(lambda: unsettled(self.group), context.run.recover_for)
        require_sentinel_quorum(self.group, self.host.name)
        yield from self._restart(context)
        yield from self.group.wait(self._not_informed, context.run.recover_for)

    def _not_informed(self) -> str | None:
        sentinels = self.group.sentinels
        for sentinel in sentinels.live:
            if sum(other["flags"] == b"sentinel" for other in sentinel.ask("SENTINELS")) < len(sentinels.live) - 1:
                return f"{sentinel.host.name} does not see the other Sentinels yet"
        return self._not_restarted() or unsettled(self.group)


def unsettled(group: ServerGroup) -> str | None:
    """Why no server of the group may go away now."""
    for peer in group.peers.values():
        if not peer.is_healthy:
            return f"{peer.name} is {'loading or synchronising' if peer.is_catching_up else 'down or not in sync'}"
        primary = group.peers.get(group.primary_of(peer) or "")
        if primary and not has_caught_up(primary.live, peer.live, 1.0):
            return f"{peer.name} is behind {primary.name}"
        if group.is_cluster and b"cluster_state:ok" not in peer.live.call("CLUSTER", "INFO"):
            return f"{peer.name} says that the cluster is down"
    for sentinel in group.sentinels.live:
        if sentinel.about["flags"] != b"master":
            return f"{sentinel.host.name} does not see a healthy primary"
    return group.disagreement() if group.is_cluster else None


def _lasting_keys(server: ReadOnlyServer) -> int:
    """Those that cannot have expired in the time of a restart, by and large."""
    return sum(
        int(fields["keys"]) - (0 if int(fields.get("avg_ttl", 0)) > _LONG_TTL_MS else int(fields["expires"]))
        for fields in server.databases().values()
    )
