"""The `prune` task."""

from remedis.operations.cleanup.prune.operation import Prune

__all__ = ["Prune"]
