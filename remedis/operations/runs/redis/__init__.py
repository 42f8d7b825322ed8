"""The `redis` step of a playbook."""

from remedis.operations.runs.redis.operation import Redis

__all__ = ["Redis"]
