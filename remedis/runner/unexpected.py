"""An exception that nothing was prepared for, as the message of the one host that it struck."""

import traceback
from pathlib import Path


def describe_unexpected(error: Exception, operation: object) -> str:
    """Return a message that names an unexpected exception's type, its line, and the package to report it to.

    The exception's own text is left out, since it can hold a password or a user's value.
    """
    package = type(operation).__module__.partition(".")[0]  # a plug-in's own, for its tasks
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__", "").partition(".")[0] == package]
    frame, line = (own or frames)[-1]
    place = "/".join(Path(frame.f_code.co_filename).parts[-3:])
    return f"unexpected {type(error).__name__} at {place}:{line}. Please report this as a bug in {package}."
