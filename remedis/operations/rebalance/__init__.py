"""The `rebalance` task."""

from remedis.operations.rebalance.operation import Rebalance

__all__ = ["Rebalance"]
