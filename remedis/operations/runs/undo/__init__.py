"""The `undo` task."""

from remedis.operations.runs.undo.operation import Undo

__all__ = ["Undo"]
