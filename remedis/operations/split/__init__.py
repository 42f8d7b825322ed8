"""The `split` task."""

from remedis.operations.split.operation import Split

__all__ = ["Split"]
