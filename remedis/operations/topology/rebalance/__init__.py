"""The `rebalance` task."""

from remedis.operations.topology.rebalance.operation import Rebalance

__all__ = ["Rebalance"]
