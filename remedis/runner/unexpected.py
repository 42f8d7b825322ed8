"""An exception that nothing was prepared for, as the message of the one host that it struck."""

import traceback
from pathlib import Path


def describe_unexpected(error: Exception, operation: object) -> str:
    """Return the message. The exception's own text is left out, since it can hold a password or a user's value."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "/".join(Path(frame.filename).parts[-3:])
    package = type(operation).__module__.partition(".")[0]  # a plug-in's own, for its tasks
    return f"unexpected {type(error).__name__} at {place}:{frame.lineno}. Please report this as a bug in {package}."
