"""What can go wrong, sorted by what the operator has to do about it."""

import re

# How servers and managed services say that a command is off limits.
_FORBIDDEN = re.compile(
    r"NOPERM|ERR .*(unknown (sub)?command|unsupported|not (allowed|supported|available)|is disabled)", re.IGNORECASE
)


class UsageError(Exception):
    """Bad flags or a bad input file. Nothing was changed; the exit code is 2."""


class Failure(Exception):
    """One host cannot be served. The others still are."""


class Disrupted(Failure):
    """A fault that may pass: a lost connection, a failover, a server that is loading."""


class Unreachable(Disrupted):
    """Nothing answers at the address."""


class Refused(Failure):
    """The server answered a command with an error."""

    def __init__(self, message: str, reply: str) -> None:
        super().__init__(message)
        self.reply = reply
        self.code = reply.partition(" ")[0]

    @property
    def forbidden(self) -> bool:
        """Whether the command is off limits here: renamed, disabled or outside the user's ACL."""
        return bool(_FORBIDDEN.match(self.reply))

    def forbids(self, command: str) -> bool:
        return self.forbidden and command in self.reply.lower()
