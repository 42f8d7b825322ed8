"""The command that gives a key a TTL."""

from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.protocol import Command


def ttl_command(keyspace: ReadOnlyKeyspace, key: bytes, ms: int) -> Command:
    """Return the PEXPIRE command that gives a key a TTL of `ms`, without sending it.

    Some Ansible roles rename PEXPIRE away. Then it is EXPIRE, rounded up so that no key expires early.
    """
    return ("PEXPIRE", key, ms) if keyspace.offers("pexpire") else ("EXPIRE", key, -(-ms // 1000))
