"""The `doctor` task."""

from remedis.operations.diagnose.doctor.operation import Doctor

__all__ = ["Doctor"]
