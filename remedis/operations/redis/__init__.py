"""The `redis` step of a playbook."""

from remedis.operations.redis.operation import Redis

__all__ = ["Redis"]
