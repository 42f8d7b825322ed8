"""The `split` task."""

from remedis.operations.data.split.operation import Split

__all__ = ["Split"]
