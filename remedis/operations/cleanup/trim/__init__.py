"""The `trim` task."""

from remedis.operations.cleanup.trim.operation import Trim

__all__ = ["Trim"]
