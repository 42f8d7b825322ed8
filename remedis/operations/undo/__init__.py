"""The `undo` task."""

from remedis.operations.undo.operation import Undo

__all__ = ["Undo"]
