"""The incident of users that were made on the primary alone."""

from collections.abc import Sequence

from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import LocalServer, Sandbox


def users_differ(sandbox: Sandbox) -> Sequence[LocalServer]:
    """Start a pair, and create an ACL user on the primary alone."""
    primary = start_shop(sandbox)
    replica = sandbox.replica(primary, name="shop-replica")
    primary.call("ACL", "SETUSER", "checkout", "on", ">practice", "~order:*", "+@read", "+@write")
    return [primary, replica]
