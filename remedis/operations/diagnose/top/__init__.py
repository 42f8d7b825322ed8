"""The `top` task."""

from remedis.operations.diagnose.top.operation import Top

__all__ = ["Top"]
