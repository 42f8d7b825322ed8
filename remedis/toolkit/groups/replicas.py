"""Finding a replica that can stand in for its primary."""

from collections.abc import Iterable
from contextlib import suppress

from remedis.core.errors import Failure
from remedis.framework.context import PlanContext
from remedis.inventory.host import Host
from remedis.keyspace.topology import Shard
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import as_dict

_MOST_REPLICA_SILENCE = 15  # seconds; an idle primary pings every ten


def healthy_replica(context: PlanContext, shard: Shard) -> Host | None:
    """Return the first replica that is linked to the shard's primary and has lately heard from it, if there is one."""
    replication_id = context.keyspace.server(shard.primary).info("replication").get("master_replid")
    for replica in shard.replicas:
        with suppress(Failure):
            with context.session.connect_briefly(replica.endpoint) as server:
                info = server.info("replication")
            in_sync = info.get("master_link_status") == "up" and info.get("master_replid") == replication_id
            if in_sync and int(info["master_last_io_seconds_ago"]) <= _MOST_REPLICA_SILENCE:
                return replica
    return None


def lacks_masterauth(server: ReadOnlyServer, peers: Iterable[ReadOnlyServer]) -> bool:
    """Return whether a server has no masterauth, though one of its peers would ask for a login as its primary."""
    if server.setting("masterauth") != "":
        return False
    return any(peer.setting("requirepass") or (peer.setting("masterauth") and _wants_login(peer)) for peer in peers)


def _wants_login(server: ReadOnlyServer) -> bool:
    """Return whether a server needs a login.

    Its default user may have a password through the ACL, or be switched off.
    """
    about = server.attempt("ACL", "GETUSER", "default")
    return bool(about) and not {b"on", b"nopass"} <= set(as_dict(about)["flags"])
