"""The `harden` task."""

from remedis.operations.harden.operation import Harden

__all__ = ["Harden"]
