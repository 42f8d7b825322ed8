"""The `bigkeys` task."""

from remedis.operations.diagnose.bigkeys.operation import Bigkeys

__all__ = ["Bigkeys"]
