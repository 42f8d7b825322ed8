"""Stopping a run at a safe point."""

import threading
import time

from remedis.core.results import StopReason


class Stopped(Exception):
    """Raised in a job at a safe point, to end it."""


class Control:
    """Whether a run is to stop, because of a signal or of --max-runtime."""

    def __init__(self) -> None:
        """Start with no request to stop, and no time limit."""
        self.reason: StopReason | None = None
        self._deadline = float("inf")
        self._signalled = threading.Event()

    def limit(self, seconds: float | None) -> None:
        """Set the run to stop `seconds` from now. None or 0 means no time limit."""
        self._deadline = time.monotonic() + (seconds or float("inf"))

    def stop(self, reason: StopReason) -> None:
        """Ask the run to stop, and wake whatever waits."""
        self.reason = reason
        self._signalled.set()

    @property
    def stopping(self) -> bool:
        """Whether the run is to stop: after a signal, or at --max-runtime.

        Once the time is up, reading this sets `reason` and wakes whatever waits.
        """
        if self.reason is None and time.monotonic() >= self._deadline:
            self.stop("max-runtime")
        return self.reason is not None

    def wait(self, seconds: float) -> None:
        """Sleep for `seconds`, but return early if the run is to stop. Unlike `sleep`, it never raises."""
        if seconds > 0:
            self._signalled.wait(min(seconds, self._deadline - time.monotonic()))

    def sleep(self, seconds: float = 0.0) -> None:
        """Sleep for `seconds`, but raise Stopped as soon as the run is to stop. With 0, only check for a stop."""
        self.wait(seconds)
        if self.stopping:
            raise Stopped
