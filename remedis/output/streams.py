"""Writing to standard output and standard error, whose reader may have gone."""

import os
from typing import TextIO


def write(stream: TextIO, text: str) -> None:
    """Write the text at once. If the stream takes no more, drop this text and all that follows."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # `| head` has closed the pipe, or the log's disk is full. The work goes on.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
