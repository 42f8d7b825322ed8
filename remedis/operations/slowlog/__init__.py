"""The `slowlog` task."""

from remedis.operations.slowlog.operation import Slowlog

__all__ = ["Slowlog"]
