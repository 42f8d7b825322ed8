"""Error replies, turned into messages that say what to do."""

import re

from remedis.core.errors import CommandError, Failure, Loading, TransientError
from remedis.server.endpoint import Endpoint
from remedis.server.protocol import ErrorReply

_PASSING = {
    "LOADING": "is still loading its data; wait until `INFO persistence` shows loading:0, then run again",
    "BUSY": "is busy with a script; wait for it, or end it with SCRIPT KILL",
    "READONLY": "has become a replica",
    "MASTERDOWN": "is a replica that has lost its primary",
    "NOREPLICAS": "refuses writes until enough replicas are connected (min-replicas-to-write)",
    "CLUSTERDOWN": "says that the cluster is down",
    "TRYAGAIN": "is moving the key's slot",
    "MOVED": "no longer holds the key's slot",
    "ASK": "is moving the key's slot",
    "UNBLOCKED": "changed its role",
}
_PASSWORD_CURE = "redis_password in the inventory, or the environment variable REDISCLI_AUTH"


def explain(reply: ErrorReply, endpoint: Endpoint) -> Failure:
    """Return the exception for an error reply, with a message that says what the operator can do.

    It is a TransientError for a passing state, such as LOADING or READONLY, and otherwise a CommandError.
    """
    # A server echoes the arguments of a command that it does not know, and they may be secret.
    said = re.sub(r",? with args beginning with.*", "", str(reply), flags=re.DOTALL)
    user = endpoint.username or "default"
    if reply.code in _PASSING:
        kind = Loading if reply.code == "LOADING" else TransientError
        return kind(f"{endpoint.address} {_PASSING[reply.code]}")
    if "replica instances" in said or "only with masters" in said:
        return TransientError(f"{endpoint.address} {_PASSING['READONLY']}")
    match reply.code:
        case "NOAUTH":
            message = f"the server wants a password. Set {_PASSWORD_CURE}."
        case "WRONGPASS" if endpoint.username_is_guess:
            message = (
                "wrong password or user. With REDISCLI_AUTH set, the word before the @ in --url is a user name; "
                "if it is the password, unset REDISCLI_AUTH or write redis://:PASSWORD@host."
            )
        case "WRONGPASS" if endpoint.old_password:
            message = f"user {user} takes neither redis_password nor redis_old_password, or the user is disabled."
        case "WRONGPASS":
            message = (
                f"wrong password for user {user}, or the user is disabled. Check redis_username and {_PASSWORD_CURE}."
            )
        case "NOPERM":
            message = f"user {user} lacks an ACL right: {said.removeprefix('NOPERM ')}. {_grant(said, user)}"
        case "OOM":
            message = "the server is over maxmemory and refuses this write. Free memory, then run again."
        case _:
            message = f"the server said: {said}"
    return CommandError(message, said)


def is_busy(problem: str) -> bool:
    """Return whether an error message is the one that `explain` gives for BUSY: a script is blocking the server."""
    return _PASSING["BUSY"] in problem


def _grant(said: str, user: str) -> str:
    """Return advice with the ACL SETUSER command that grants `user` what the NOPERM error `said` has refused."""
    command = re.search(r"'([\w|-]+)' command", said)
    right = f"+{command[1]}" if command else "alldbs" if "database" in said else "~<key pattern>"
    return f"Grant it with: ACL SETUSER {user} {right}"
