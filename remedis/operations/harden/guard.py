"""--guard-user: a goal whose value is the dangerous commands that an ACL user may still run."""

import re
from collections.abc import Sequence

from remedis.errors import Failure
from remedis.operations.harden.goals import Goal
from remedis.server.connection import Server
from remedis.text import did_you_mean

PREFIX = "user "
NONE = "no KEYS, FLUSHALL or FLUSHDB"
_CATEGORIES = {
    "keys": {"all", "keyspace", "read", "slow", "dangerous"},
    "flushall": {"all", "keyspace", "write", "slow", "dangerous"},
    "flushdb": {"all", "keyspace", "write", "slow", "dangerous"},
}
_SYNONYMS = {"allcommands": "+@all", "nocommands": "-@all", "reset": "-@all"}


def user_of(name: str) -> str | None:
    """The user, if this goal's name is that of a guard."""
    return name.removeprefix(PREFIX) if name.startswith(PREFIX) else None


def guard_goal(user: str, server: Server) -> Goal:
    users = live_rules(server)
    if user not in users:
        raise Failure(f"there is no ACL user named {user!r}.{did_you_mean(user, users)}")
    # Nearly everything logs in as `default`, and neither of us sends these commands. A named user that we
    # or the replicas depend on is another matter: it is not the application's, so this is a mistake.
    if user != "default" and user == server.endpoint.username:
        raise Failure(f"refusing to restrict {user}, the user that remedis logs in as; name the application's user")
    if user != "default" and user == server.config("masteruser").get("masteruser"):
        raise Failure(f"refusing to restrict {user}, the user that replication logs in as; name the application's user")
    for selector in re.findall(r"(?<= )\((.*?)\)(?= |$)", " ".join(users[user])):
        if allowed(selector.split(), server) != NONE:
            raise Failure(
                f"a selector of user {user} allows {allowed(selector.split(), server)}; edit that ACL by hand"
            )
    return Goal(PREFIX + user, NONE, exact=True)


def live_rules(server: Server) -> dict[str, list[str]]:
    lines = [line.decode(errors="surrogateescape").split() for line in server.call("ACL", "LIST")]
    return {words[1]: words[2:] for words in lines}


def allowed(rules: Sequence[str], server: Server) -> str:
    permitted: set[str] = set()
    for rule in re.sub(r" \(.*?\)(?= |$)", "", " " + " ".join(rules)).lower().split():
        rule = _SYNONYMS.get(rule, rule)
        named = {
            command
            for command, groups in _CATEGORIES.items()
            if rule[1:].partition("|")[0] == command or (rule[1:2] == "@" and rule[2:] in groups)
        }
        if rule[0] == "+":
            permitted |= named
        elif rule[0] == "-":
            permitted -= named
    return " ".join(command.upper() for command in _existing(server) if command in permitted) or NONE


def rules_for(value: str, server: Server) -> list[str]:
    """The rules that leave a user with just the commands in `value`."""
    kept = [] if value == NONE else value.lower().split()
    return [("+" if command in kept else "-") + command for command in _existing(server)]


def _existing(server: Server) -> list[str]:
    """A rule for a command that is renamed away would stop some servers from starting."""
    return [command for command in _CATEGORIES if server.offers(command)]
