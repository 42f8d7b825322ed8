"""The `timeline` task."""

from remedis.operations.diagnose.timeline.operation import Timeline

__all__ = ["Timeline"]
