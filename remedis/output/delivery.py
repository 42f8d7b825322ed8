"""Report files and notifications."""

from remedis.runner.observer import Observer


class Courier(Observer):
    """Delivers what operations produce, and prints nothing."""
