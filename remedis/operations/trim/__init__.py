"""The `trim` task."""

from remedis.operations.trim.operation import Trim

__all__ = ["Trim"]
