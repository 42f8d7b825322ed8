"""Handing a primary's role to a replica, so that no acknowledged write is lost and no kill leaves writes blocked.

In a cluster and in a plain pair one command does it, and the servers finish or abandon it by themselves.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from remedis.core.errors import CommandError, Failure, TransientError
from remedis.core.results import Change
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event, Pause, Tally
from remedis.framework.operation import PlanAgain
from remedis.framework.steps import Action
from remedis.inventory.host import is_port
from remedis.server.connection import ReadOnlyServer, Server, send_together
from remedis.server.protocol import ErrorReply, pack
from remedis.toolkit.config.borrowed import borrowing, rewrite_config
from remedis.toolkit.groups.group import Peer, ServerGroup
from remedis.toolkit.groups.persistence import save_roles
from remedis.toolkit.groups.planner import Promote, Roles
from remedis.toolkit.groups.replicas import lacks_masterauth
from remedis.toolkit.groups.sentinels import Sentinel
from remedis.toolkit.groups.successor import has_caught_up, require_fit_successor, within

_CATCH_UP_MS = 600  # the longest that writers wait for a replica, before the primary goes on as it was
_PAUSE_MS = 2000  # under Sentinel; it ends by itself
_LATEST_SWITCH = _PAUSE_MS / 1000 / 2  # seconds; half of the pause must be left for the switch
_BEST_MOMENT = 0.5  # seconds after Sentinel has last asked the replica for its INFO
_LATE_TAKEOVER = 0.3  # seconds
_CLOSE_ENOUGH = 0.1  # seconds behind
_CLUSTER_ATTEMPT = 5.5  # seconds; the servers give up after five
_SENTINEL_ATTEMPT = 5.0
_SENTINEL_REFRESH = 12.0  # seconds; it asks each server for its INFO every ten


@dataclass
class HandOver(Action):
    """Promote one replica."""

    group: ServerGroup
    primary: str
    replica: str

    def effects(self) -> Sequence[Effect]:
        return [
            Change(self.primary, "primary", f"replica of {self.replica}"),
            Change(self.replica, f"replica of {self.primary}", "primary"),
            Tally(failovers=1),
        ]

    def plan_items(self) -> Sequence[bytes]:
        return [f"{self.primary} hands over to {self.replica}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        group, patience = self.group, context.run.recover_for
        yield from group.wait(self._not_ready, patience)
        address = group.address_of(group.peers[self.replica])
        if group.is_cluster:
            self._in_cluster(context)
        elif group.sentinels:
            yield from self._under_sentinel(context, address)
        else:
            self._in_plain_group(context, address)
        yield from self.effects()
        if not (group.is_cluster or group.sentinels):
            group.look()
            yield from repoint_and_save_roles(context, group)
        yield from group.wait(self._not_settled, patience)
        # Sentinel rewrites the files of the servers that it has reconfigured, and the old primary is none of them.
        if group.sentinels:
            yield from save_roles(context, [group.peers[self.primary]])

    def _not_ready(self) -> str | None:
        group = self.group
        primary, replica = group.peers[self.primary], group.peers[self.replica]
        if primary.server and replica.server and group.primary_of(replica) != self.primary:
            raise PlanAgain(f"{self.replica} is no replica of {self.primary} any more")
        if not (primary.is_healthy and replica.is_healthy):
            return f"{self.replica} is not in sync with {self.primary}"
        if not has_caught_up(primary.live, replica.live, _CLOSE_ENOUGH):
            return f"{self.replica} is behind {self.primary}"
        require_fit_successor(primary, replica)
        return group.disagreement() if group.is_cluster else self._sentinels_not_ready()

    def _sentinels_not_ready(self) -> str | None:
        for sentinel in self.group.sentinels.live:
            if sentinel.is_failing_over:
                return f"{sentinel.host.name} is in the middle of a failover"
        if self.group.sentinels and not _is_eligible(self._as_sentinel_sees(self.replica)):
            return f"Sentinel does not see {self.replica} as a healthy replica yet"
        return None

    def _as_sentinel_sees(self, name: str) -> dict[str, Any]:
        return _replicas_seen(self.group).get(name, {})

    def _not_settled(self) -> str | None:
        group = self.group
        for peer in group.live:
            is_ours = peer.name == self.primary or group.primary_of(peer) in (self.primary, self.replica)
            if is_ours and not (peer.is_healthy and group.primary_of(peer) == self.replica):
                return f"{peer.name} does not follow {self.replica} yet"
        if not group.peers[self.replica].is_primary:
            return f"{self.replica} is no primary"
        for sentinel in group.sentinels.live:
            if sentinel.is_failing_over or group.locate(sentinel, sentinel.about) != self.replica:
                return f"{sentinel.host.name} does not name {self.replica} as the primary yet"
        return group.disagreement() if group.is_cluster else None

    def _in_cluster(self, context: ApplyContext) -> None:
        replica = context.writable(self.group.peers[self.replica].live)
        replica.call("CLUSTER", "FAILOVER")
        if not within(_CLUSTER_ATTEMPT, lambda: _role(replica) == "master"):
            raise Failure(f"{self.replica} has not caught up, or got no votes. {self.primary} goes on serving")

    def _in_plain_group(self, context: ApplyContext, address: tuple[str, int]) -> None:
        primary, replica = context.writable(self.group.peers[self.primary].live), self.group.peers[self.replica].live
        context.records.put(replica, "handover", True)
        with context.session.connect_briefly(replica.endpoint) as second_link:
            prompter = context.writable(second_link).wire()

            def has_ended() -> bool:
                # A paused primary asks for no acknowledgement, and a replica sends one only each second by itself.
                with suppress(TransientError):
                    prompter.send(pack([("REPLCONF", "GETACK", "*")]))  # it has no reply
                return primary.info("replication")["master_failover_state"] == "no-failover"

            primary.call("FAILOVER", "TO", *address, "TIMEOUT", _CATCH_UP_MS)
            if not within(2 * _CATCH_UP_MS / 1000, has_ended) and _role(replica) != "master":
                # The pause outlasts the abort, in case the replica takes over just then.
                primary.pipeline(
                    [("FAILOVER", "ABORT"), ("CLIENT", "PAUSE", _CATCH_UP_MS, "WRITE")], allow=("ERR", "NOPERM")
                )
                within(_LATE_TAKEOVER, lambda: _role(replica) == "master")
        if _role(replica) != "master":
            raise Failure(f"{self.replica} has not taken over in time. {self.primary} goes on serving")
        if _role(primary) == "master":  # the replica took over just as we gave up
            primary.call("REPLICAOF", *address)

    def _under_sentinel(self, context: ApplyContext, address: tuple[str, int]) -> Iterator[Event]:
        """Sentinel picks the replica itself, by priority. So where it has a choice, ours gets the best for a while."""
        seen = _replicas_seen(self.group)
        priorities = {name: int(entry["slave-priority"]) for name, entry in seen.items()}
        rivals = [name for name in seen if name != self.replica and 0 < priorities[name] <= priorities[self.replica]]
        if not rivals:
            yield from self._await_moment()
            self._switch(context, address)
            return
        if any(priorities[name] == 1 for name in rivals):
            raise Failure(f"Sentinel would not choose {self.replica}, since another replica has replica-priority 1")
        replica = context.writable(context.session.connect(self.group.peers[self.replica].host.endpoint))
        with borrowing(context, replica, {"replica-priority": "1"}):

            def not_heard() -> str | None:
                heard = self._as_sentinel_sees(self.replica).get("slave-priority") == b"1"
                return self._not_ready() if heard else f"Sentinel has not heard that it is to choose {self.replica}"

            yield from self.group.wait(not_heard, _SENTINEL_REFRESH + context.run.recover_for)
            yield from self._await_moment()
            self._switch(context, address)
        with suppress(CommandError):
            rewrite_config(context, replica)  # Sentinel's own rewrite has saved our priority

    def _await_moment(self) -> Iterator[Pause]:
        """Writers wait until Sentinel has seen the promotion, in an INFO that it asks for a second after its last.

        The promotion takes it up to 0.3 s. So the wait is shortest if the failover starts half way through that second.
        """
        deadline = time.monotonic() + _SENTINEL_REFRESH
        while time.monotonic() < deadline:
            age = int(self._as_sentinel_sees(self.replica).get("info-refresh", 0)) / 1000
            if age <= _BEST_MOMENT:
                time.sleep(_BEST_MOMENT - age)
                return
            yield Pause(0.1, "for the moment at which Sentinel is quickest")

    def _switch(self, context: ApplyContext, address: tuple[str, int]) -> None:
        """SENTINEL FAILOVER alone lets the old primary take writes for ten seconds more, and then drops them."""
        group, sentinel = self.group, self.group.sentinels.live[0]
        assert sentinel.server
        primary, replica = context.writable(group.peers[self.primary].live), group.peers[self.replica].live
        # With no valid port it can only fail, and shows whether we may demote this server.
        (objection,) = primary.pipeline([("REPLICAOF", address[0], "no-port")], allow=("ERR",))
        if "unknown command" in str(objection):
            raise Failure(f"{self.primary} has no REPLICAOF, so it would take writes beside its successor")
        try:
            primary.call("CLIENT", "PAUSE", _PAUSE_MS, "WRITE")
            paused_at = time.monotonic()
            caught_up = has_caught_up(primary, replica, _CATCH_UP_MS / 1000)
            if not caught_up or time.monotonic() - paused_at > _LATEST_SWITCH:
                raise Failure(f"{self.replica} has not caught up in time. {self.primary} goes on serving")
            # The demotion goes first, so that there are never two primaries. Nothing may come between the two.
            answers = send_together(
                (primary, ("REPLICAOF", *address)),
                (context.writable(sentinel.server), ("SENTINEL", "FAILOVER", sentinel.service)),
            )
            if isinstance(answers[0], ErrorReply):
                self._insist_on_demotion(primary, address, paused_at)
            refusal = answers[1] if isinstance(answers[1], ErrorReply) else None
            if refusal or not within(_SENTINEL_ATTEMPT, lambda: _has_switched(group, sentinel, self.replica)):
                self._take_back(primary, refusal)
        finally:
            with suppress(Failure):
                _retry_once(lambda: primary.call("CLIENT", "UNPAUSE"))
        _retry_once(
            lambda: primary.call("CLIENT", "KILL", "TYPE", "normal")
        )  # as Sentinel would, so that they ask it again

    def _insist_on_demotion(self, primary: Server, address: tuple[str, int], paused_at: float) -> None:
        """Sentinel may have its order by now, and a primary that went on taking writes would lose them all."""
        within(_SENTINEL_ATTEMPT, lambda: primary.call("REPLICAOF", *address).startswith(b"OK"))
        if time.monotonic() - paused_at > _PAUSE_MS / 1000:
            raise Failure(
                f"{self.primary} could not be demoted before its pause ran out, while Sentinel was failing over. "
                "Writes that it has taken since may be lost"
            )

    def _take_back(self, primary: Server, refusal: ErrorReply | None) -> None:
        self.group.look()
        busy = any(sentinel.is_failing_over for sentinel in self.group.sentinels.live)
        if busy or any(peer.is_primary for peer in self.group.live):
            return
        primary.call("REPLICAOF", "NO", "ONE")
        cause = f"Sentinel answers {refusal}" if refusal else "Sentinel has promoted no replica"
        raise Failure(f"{cause}. {self.primary} goes on serving")


def hand_over(group: ServerGroup, roles: Roles, promotion: Promote) -> HandOver:
    """Refuses what is known to go wrong half way."""
    primary = group.peers[roles[promotion.replica].primary or ""]
    replica = group.peers[promotion.replica]
    if lacks_masterauth(primary.live, [replica.live]):
        raise Failure(
            f"{primary.name} has no masterauth, so it could not follow {replica.name}. Run `remedis harden "
            "--masterauth` first"
        )
    require_fit_successor(primary, replica)
    if group.sentinels and not group.sentinels.live:
        raise Failure("none of its Sentinels answers")
    if group.is_cluster:
        owners = [role for role in roles.values() if role.serves and not role.primary]
        if sum(role.healthy for role in owners) <= len(owners) // 2:
            raise Failure("most primaries are down, so no replica would get its votes")
    return HandOver(group, primary.name, replica.name)


def require_write_pause(group: ServerGroup) -> None:
    if not group.is_cluster and (old := next((peer for peer in group.live if not peer.live.offers("failover")), None)):
        raise Failure(
            f"{old.name} ({old.live.release}) cannot pause writes alone, so a failover could lose some. That needs "
            "Redis 6.2, or a cluster. Stop the writers, and use REPLICAOF or SENTINEL FAILOVER by hand"
        )


def repoint_and_save_roles(context: ApplyContext, group: ServerGroup) -> Iterator[Event]:
    """Without Sentinel, the other replicas go on following the old primary, and no file has the new roles."""
    (primary,) = (peer for peer in group.live if peer.is_primary)
    address = group.address_of(primary)
    for peer in group.live:
        if not peer.is_primary and group.primary_of(peer) != primary.name:
            context.writable(peer.live).call("REPLICAOF", *address)
            yield Change(peer.name, f"replica of {group.primary_of(peer)}", f"replica of {primary.name}")
    # The new primary last: if the old one came back as a primary beside it, both would take writes.
    yield from save_roles(context, sorted(group.live, key=lambda peer: peer.is_primary))
    context.records.remove(primary.live, "handover")


def unfinished_handover(context: PlanContext, primary: Peer) -> bool:
    return bool(context.records.get(primary.live, "handover", max_age=86_400))


def _replicas_seen(group: ServerGroup) -> dict[str, dict[str, Any]]:
    if not group.sentinels.live:
        raise TransientError("none of its Sentinels answers")
    sentinel = group.sentinels.live[0]
    return {group.locate(sentinel, entry): entry for entry in sentinel.ask("SLAVES") if is_port(int(entry["port"]))}


def _is_eligible(entry: Mapping[str, Any]) -> bool:
    return entry.get("flags") == b"slave" and entry.get("master-link-status") == b"ok"


def _has_switched(group: ServerGroup, sentinel: Sentinel, name: str) -> bool:
    assert sentinel.server
    ip, port = sentinel.server.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", sentinel.service)
    return group.locate(sentinel, {"ip": ip, "port": port}) == name


def _role(server: ReadOnlyServer) -> str:
    return server.info("replication")["role"]


def _retry_once(send: Callable[[], object]) -> None:
    """Sentinel kills the clients of a server that it reconfigures, ours too."""
    try:
        send()
    except TransientError:
        send()
