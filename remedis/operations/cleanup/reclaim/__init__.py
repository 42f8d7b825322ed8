"""The `reclaim` task."""

from remedis.operations.cleanup.reclaim.operation import Reclaim

__all__ = ["Reclaim"]
