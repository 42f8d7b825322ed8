"""What can go wrong, sorted by what the operator has to do about it."""

import re
from typing import Self

# How servers and managed services say that a command is off limits.
_FORBIDDEN = re.compile(
    r"NOPERM|ERR .*(unknown (sub)?command|unsupported|not (allowed|supported|available)|is disabled)", re.IGNORECASE
)


class UsageError(Exception):
    """Bad flags or a bad input file. Nothing was changed; the exit code is 2."""

    def at(self, place: str) -> Self:
        """Put `place`, such as `file:line`, in front of this error's message, and return the error."""
        self.args = (f"{place}: {self}",)
        return self


class Failure(Exception):
    """One host cannot be served. The others still are."""


class TransientError(Failure):
    """A fault that may pass: a lost connection, a failover, a server that is loading."""


class Unreachable(TransientError):
    """Nothing answers at the address."""


class TurnedAway(Unreachable):
    """A server has said why it takes no connection of ours, as at maxclients. It is alive."""


class NoSuchDatabase(Failure):
    """The keyspace has no database of that number, as a cluster may have only one."""


class CommandError(Failure):
    """The server answered a command with an error."""

    def __init__(self, message: str, reply: str) -> None:
        """Keep the server's own text as `reply`, and its first word, such as WRONGTYPE, as `code`."""
        super().__init__(message)
        self.reply = reply
        self.code = reply.partition(" ")[0]

    @property
    def forbidden(self) -> bool:
        """Whether the command is off limits here: renamed, disabled or outside the user's ACL."""
        return bool(_FORBIDDEN.match(self.reply))

    def forbids(self, command: str) -> bool:
        """Return whether the error says that `command` (lower case) is renamed, disabled or outside the ACL."""
        return self.forbidden and command in self.reply.lower()


class Loading(TransientError):
    """The server is loading its data, and serves few commands until it has."""


class FileAccessError(Failure):
    """A machine was reached, but a file there could not be read or written."""


class FileChanged(FileAccessError):
    """A file was edited between our reading it and our writing it."""


class UnusableConfig(FileAccessError):
    """A config file that no other user or mode would help with: it is broken, or may be another server's."""


class MissingEnvironment(UsageError):
    """A template needs an environment variable that is not set."""


class ReadOnlyError(TypeError):
    """A task tried to write through a connection that can only read. That is a bug in the task."""

    def __init__(self, command: str) -> None:
        """Make the message, which says that a task's plan sent `command`, and that it belongs in `apply`."""
        super().__init__(f"the task's plan sent {command}, which is not known to only read. Send it from apply instead")


def exit_code_of(error: BaseException) -> int:
    """Return the exit code for an exception: 130 for Ctrl-C, 2 for bad input, else 1."""
    if isinstance(error, KeyboardInterrupt):
        return 130
    return 2 if isinstance(error, UsageError) else 1
