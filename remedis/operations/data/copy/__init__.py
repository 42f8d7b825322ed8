"""The `copy` task."""

from remedis.operations.data.copy.operation import Copy

__all__ = ["Copy"]
