"""The command that gives a key a TTL."""

from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.protocol import Command


def ttl_command(keyspace: ReadOnlyKeyspace, key: bytes, ms: int) -> Command:
    """Return PEXPIRE. Some Ansible roles rename that away: then return EXPIRE, rounded up so that no key goes early."""
    return ("PEXPIRE", key, ms) if keyspace.offers("pexpire") else ("EXPIRE", key, -(-ms // 1000))
