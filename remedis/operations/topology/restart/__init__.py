"""The `restart` task."""

from remedis.operations.topology.restart.operation import Restart

__all__ = ["Restart"]
