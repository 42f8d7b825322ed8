"""The `doctor` task."""

from remedis.operations.doctor.operation import Doctor

__all__ = ["Doctor"]
