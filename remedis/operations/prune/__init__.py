"""The `prune` task."""

from remedis.operations.prune.operation import Prune

__all__ = ["Prune"]
