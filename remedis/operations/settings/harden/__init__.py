"""The `harden` task."""

from remedis.operations.settings.harden.operation import Harden

__all__ = ["Harden"]
