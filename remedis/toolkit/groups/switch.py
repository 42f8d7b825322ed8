"""The moment at which a replica takes over. One command does it, and the servers finish or abandon it by themselves.

Writers wait meanwhile, so nothing here can be stopped, and no reply is awaited for long.
"""

import re
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from remedis.core.errors import Failure, TransientError
from remedis.framework.context import ApplyContext
from remedis.keyspace.members import Address, Member, replica_addresses
from remedis.keyspace.replication import within
from remedis.server.info import parse_info
from remedis.server.protocol import Argument, pack
from remedis.toolkit.groups.sentinels import Sentinel
from remedis.toolkit.groups.survey import answering_within

CATCH_UP = 0.6  # seconds; the longest that writers wait for a replica, before the primary goes on as it was
_HANDSHAKE = 2.0  # seconds for the old primary to connect to its successor, and log in
_PROMPT_REPLY = 0.5  # seconds
_CLUSTER_ATTEMPT_MS = 5000  # after which the servers give up
_VOTED = "voted-against:"  # the record of when a primary was last replaced


class NotSwitched(Failure):
    """The replica has not taken over, and the primary serves as before."""


def ask(context: ApplyContext, target: Member | Sentinel, *command: Argument) -> Any:
    """Send a command, which may write, to a member or a Sentinel, and return its reply.

    A reply that takes over about half a second counts as a lost connection.
    """
    with answering_within(target.server, _PROMPT_REPLY):
        return context.writable(target.server).call(*command)


def switch(context: ApplyContext, primary: Member, replica: Member, address: Address, catch_up: float) -> None:
    """Send FAILOVER to the primary, and return once the replica at `address` has taken over.

    Writes wait up to `catch_up` seconds for it. If it has not taken over, raise NotSwitched, or TransientError after a
    fault.
    A FAILOVER that is stuck is aborted. If a request is lost and neither server tells the outcome, raise Failure.
    """
    fault = None
    with closing(replica.server.another_connection()) as second_link:
        prompter = context.writable(second_link).wire()

        def prompt() -> bool:
            """Ask the replica to acknowledge its offset to the primary now, ignoring a lost connection. Return True."""
            # A paused primary asks for no acknowledgement, and a replica sends one only each second by itself.
            with suppress(TransientError):
                prompter.send(pack([("REPLCONF", "GETACK", "*")]))  # it has no reply
            return True

        try:
            ask(context, primary, "FAILOVER", "TO", *address, "TIMEOUT", int(catch_up * 1000))
            deadline = time.monotonic() + catch_up + _HANDSHAKE
            while prompt() and _is_handing_over(context, primary) and time.monotonic() < deadline:
                time.sleep(0.001)
            has_switched = settle(context, primary, replica)
        except TransientError as lost:
            fault = lost
            has_switched = _find_out(context, primary, replica, prompt)
    if not has_switched:
        cause = f"{replica.name} has not taken over in time. {primary.name} goes on serving"
        raise TransientError(f"{fault}; {cause}") if fault else NotSwitched(cause)


def _find_out(context: ApplyContext, primary: Member, replica: Member, prompt: Callable[[], bool]) -> bool:
    """After a lost request, end any stuck FAILOVER so that one server serves, and return whether that is the replica.

    `prompt` asks the replica to acknowledge its offset. Once the primary replies, the lost request can no longer
    arrive. Raise Failure if neither server tells within --recover-for.
    """
    deadline = time.monotonic() + context.run.recover_for
    while time.monotonic() < deadline:
        if within(CATCH_UP, lambda: prompt() and _has_taken_over(context, replica, primary)):
            return True
        with suppress(TransientError):
            return settle(context, primary, replica)
    raise Failure(
        f"cannot tell whether {replica.name} has taken over, since {primary.name} does not answer. Run it again"
    )


def settle(context: ApplyContext, primary: Member, replica: Member) -> bool:
    """End a FAILOVER that may be stuck, so that exactly one server takes writes. Return True if that is the replica.

    Unless the outcome is clear already, pause the replica's writes and send the primary FAILOVER ABORT.
    If the primary then keeps its role, a replica that has promoted itself is made to follow it again.
    """
    info = _replication(context, primary)
    if info["master_failover_state"] == "no-failover" and info["role"] == "slave":
        return True
    if info["master_failover_state"] != "waiting-for-sync" and _is_known_to_be_primary(context, replica):
        if info["role"] == "slave":
            return True  # all that is left is for the old primary to connect
    elif info["master_failover_state"] == "no-failover":
        return False
    # The order to take over may still be on its way to the replica, which must not take writes if it arrives.
    with suppress(Failure):
        ask(context, replica, "CLIENT", "PAUSE", int(2 * _HANDSHAKE * 1000), "WRITE")
    try:
        context.writable(primary.server).pipeline([("FAILOVER", "ABORT")], allow=("ERR",))
        if _replication(context, primary)["role"] == "slave":
            return True
        within(_HANDSHAKE, lambda: _follows_again(context, replica))
        return False
    finally:
        with suppress(Failure):
            ask(context, replica, "CLIENT", "UNPAUSE")


def time_until_election(context: ApplyContext, primary: Member, replica: Member) -> float:
    """Return the seconds to wait before CLUSTER FAILOVER is safe on this replica, because of an earlier election.

    It is 0 if there was none lately, and always from Valkey 8.1 on.
    """
    server = replica.server
    if server.release.engine == "valkey" and server.release.version >= (8, 1):
        return 0.0
    node_timeout = int(server.setting("cluster-node-timeout") or 15_000) / 1000
    # A voter gives no second vote against one primary within two node timeouts.
    voted_at = context.records.get(context.keyspace, _VOTED + primary.id) or 0.0
    waits = [0.0, voted_at + 2 * node_timeout + 1 - time.time()]
    # For four, a replica goes on with its last election. If it won that, it wins again at once with the old epoch,
    # takes writes, and is then deposed. No server tells when that was, but it was before it became a replica again.
    if b"auth-req_sent" in server.call("CLUSTER", "INFO"):
        age = re.search(rb" age=(\d+) ", server.attempt("CLIENT", "LIST", "TYPE", "master") or b"")
        waits.append(max(4 * node_timeout, 4.0) + 1 - (int(age[1]) if age else 0))
    return max(waits)


def switch_in_cluster(context: ApplyContext, primary: Member, replica: Member) -> None:
    """Send CLUSTER FAILOVER to the replica, and return once it is the primary.

    If it is not in time, raise NotSwitched, or TransientError after a lost request. If it stays silent, raise Failure.
    The time of the attempt is first stored in a record, which `time_until_election` reads.
    """
    attempt = int(replica.server.setting("cluster-manual-failover-timeout") or _CLUSTER_ATTEMPT_MS) / 1000
    context.records.put(context.keyspace, _VOTED + primary.id, time.time())
    fault = None
    try:
        ask(context, replica, "CLUSTER", "FAILOVER")
    except TransientError as lost:
        fault = lost
    if within(attempt + _PROMPT_REPLY, lambda: _replication(context, replica)["role"] == "master"):
        return
    if not within(context.run.recover_for, lambda: _replication(context, replica)):
        raise Failure(f"cannot tell whether {replica.name} has taken over, since it does not answer. Run it again")
    if _replication(context, replica)["role"] != "master":
        cause = f"{replica.name} has not caught up, or got no votes. {primary.name} goes on serving"
        raise TransientError(f"{fault}; {cause}") if fault else NotSwitched(cause)


def end_pause(context: ApplyContext, old_primary: Member) -> bool:
    """End the pause of a cluster's old primary after a failover, and return whether its clients are served again.

    Before Redis 7.0 that takes CLIENT UNPAUSE, once it has become a replica. Later releases need nothing.
    """
    if old_primary.server.release.version >= (7,):
        return True
    with suppress(Failure):
        # Until it has heard of its successor, it would acknowledge those writes.
        if within(context.run.recover_for, lambda: _replication(context, old_primary)["role"] == "slave"):
            ask(context, old_primary, "CLIENT", "UNPAUSE")
            return True
    return False


def address_of_old_primary(context: ApplyContext, successor: Member) -> Address:
    """Return the address at which the successor now lists the old primary as its replica.

    `successor` must be from before the switch. Raise Failure unless it has gained exactly one replica since.
    """
    listed = set(replica_addresses(_replication(context, successor))) - set(replica_addresses(successor.info))
    if len(listed) != 1:
        raise Failure(f"{successor.name} does not list the old primary as its replica")
    return listed.pop()


def _replication(context: ApplyContext, member: Member) -> dict[str, str]:
    """Return the replication section of a server's INFO, read now."""
    return parse_info(ask(context, member, "INFO", "replication"))


def _is_handing_over(context: ApplyContext, member: Member) -> bool:
    """Return whether a server is in a FAILOVER now."""
    return _replication(context, member)["master_failover_state"] != "no-failover"


def _has_taken_over(context: ApplyContext, replica: Member, primary: Member) -> bool:
    """Return whether `replica` is now a primary, promoted from `primary`, and has more replicas than before the switch.

    The new replica can only be the old primary.
    """
    info = _replication(context, replica)
    is_heir = info["role"] == "master" and info["master_replid2"] == primary.replication_id
    return is_heir and int(info["connected_slaves"]) > int(replica.info["connected_slaves"])


def _is_known_to_be_primary(context: ApplyContext, member: Member) -> bool:
    """Return whether a server says now that it is a primary. One that does not answer is not."""
    with suppress(TransientError):
        return _replication(context, member)["role"] == "master"
    return False


def _follows_again(context: ApplyContext, replica: Member) -> bool:
    """Send the replica back with REPLICAOF if it has become a primary, and return whether its link was up."""
    info = _replication(context, replica)
    if info["role"] == "master":
        ask(context, replica, "REPLICAOF", *replica.followed_address)
    return info.get("master_link_status") == "up"
