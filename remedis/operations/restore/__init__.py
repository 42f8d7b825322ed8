"""The `restore` task."""

from remedis.operations.restore.operation import Restore

__all__ = ["Restore"]
