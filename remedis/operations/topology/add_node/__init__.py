"""The `add-node` task."""

from remedis.operations.topology.add_node.operation import AddNode

__all__ = ["AddNode"]
