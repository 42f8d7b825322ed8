"""An exception that nothing was prepared for, as the message of the one host that it struck."""

import traceback
from pathlib import Path


def describe_unexpected(error: Exception) -> str:
    """The exception's own text is left out, since it can hold a password or a user's value."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "/".join(Path(frame.filename).parts[-3:])
    return f"unexpected {type(error).__name__} at {place}:{frame.lineno}. Please report this as a bug in remedis."
