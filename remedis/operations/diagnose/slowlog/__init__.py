"""The `slowlog` task."""

from remedis.operations.diagnose.slowlog.operation import Slowlog

__all__ = ["Slowlog"]
