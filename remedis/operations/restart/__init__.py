"""The `restart` task."""

from remedis.operations.restart.operation import Restart

__all__ = ["Restart"]
