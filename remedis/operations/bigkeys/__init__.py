"""The `bigkeys` task."""

from remedis.operations.bigkeys.operation import Bigkeys

__all__ = ["Bigkeys"]
