"""The `reclaim` task."""

from remedis.operations.reclaim.operation import Reclaim

__all__ = ["Reclaim"]
