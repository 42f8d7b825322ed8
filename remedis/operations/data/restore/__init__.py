"""The `restore` task."""

from remedis.operations.data.restore.operation import Restore

__all__ = ["Restore"]
