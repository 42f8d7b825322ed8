"""--guard-user: a goal whose value is the dangerous commands that an ACL user may still run."""

import re
from collections.abc import Generator, Sequence

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.core.text import did_you_mean
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import Release
from remedis.toolkit.config.goals import Goal
from remedis.toolkit.config.rights import Rights

PREFIX = "user "
NONE = "no KEYS, FLUSHALL or FLUSHDB"
_CATEGORIES = {
    "keys": {"all", "keyspace", "read", "slow", "dangerous"},
    "flushall": {"all", "keyspace", "write", "slow", "dangerous"},
    "flushdb": {"all", "keyspace", "write", "slow", "dangerous"},
}
_SYNONYMS = {"allcommands": "+@all", "nocommands": "-@all", "reset": "-@all"}


def user_of(name: str) -> str | None:
    """Return `app` for `user app`, the name of a --guard-user goal. Return None for the name of a setting."""
    return name.removeprefix(PREFIX) if name.startswith(PREFIX) else None


def guard_goal(user: str, server: ReadOnlyServer) -> Goal:
    """Return the goal that denies an ACL user KEYS, FLUSHALL and FLUSHDB.

    Raise Failure if the user is unknown, or if one of its selectors allows such a command.
    Also raise it if remedis or replication logs in as this user, unless it is `default`.
    """
    users = live_rules(server)
    if user not in users:
        raise Failure(f"there is no ACL user named {user!r}.{did_you_mean(user, users)}")
    # Nearly everything logs in as `default`, and neither of us sends these commands. A named user that we
    # or the replicas depend on is another matter: it is not the application's, so this is a mistake.
    if user != "default" and user == server.endpoint.username:
        raise Failure(f"refusing to restrict {user}, the user that remedis logs in as; name the application's user")
    if user != "default" and user == server.setting("masteruser"):
        raise Failure(f"refusing to restrict {user}, the user that replication logs in as; name the application's user")
    for selector in re.findall(r"(?<= )\((.*?)\)(?= |$)", " ".join(users[user])):
        if allowed(selector.split(), server) != NONE:
            raise Failure(
                f"a selector of user {user} allows {allowed(selector.split(), server)}; edit that ACL by hand"
            )
    return Goal(PREFIX + user, NONE, exact=True)


def safe_for_aof(goal: Goal, server: ReadOnlyServer, *, turns_aof_on: bool) -> Generator[Finding, None, Goal | None]:
    """Return the --guard-user goal, a weaker one that still allows flushes, or None if the user may not flush already.

    Some releases replay the AOF as the default user, who must then keep the right to flush. A critical finding is
    yielded unless the goal stays whole. With `turns_aof_on`, the AOF counts as on even if it is off now.
    """
    has_aof = turns_aof_on or server.info("persistence").get("aof_enabled") == "1"
    flushes = [command.upper() for command in _existing(server) if command != "keys"]
    if user_of(goal.name) != "default" or not (has_aof and flushes and _loads_aof_as_default(server.release)):
        return goal
    cause = (
        f"{server.release} loads its AOF as this user, and would skip a flush inside MULTI or a script, "
        "so that flushed data came back at a restart"
    )
    if not set(flushes) <= set(allowed(live_rules(server)["default"], server).split()):
        grant = " ".join("+" + command.lower() for command in flushes)
        message = f"may not flush, which is unsafe: {cause}. Run ACL SETUSER default {grant}, and save that"
        yield Finding("not-guarded", "critical", goal.name, message)
        return None
    message = f"loses only KEYS, and keeps {' and '.join(flushes)}: {cause}. Give the application a user of its own"
    yield Finding("not-guarded", "critical", goal.name, message)
    return Goal(goal.name, " ".join(flushes), exact=True)


def skips_writes_in_its_aof(
    server: ReadOnlyServer, before: Rights, after: Rights, *, turns_aof_on: bool = False
) -> bool:
    """Return whether a server would skip writes in its AOF, once its default user has `after` in place of `before`.

    With `turns_aof_on`, the AOF counts as on even if it is off now.
    That needs an AOF, a release that loads it as that user, and a key, database or write that only `before` allows.
    """
    writes = {"+@all", "+select", *(f"+{command}" for command in before.vocabulary.categories.get("@write", ()))}
    loses_writes = any(
        rule.startswith(("~", "%", "(", "alldbs", "db=")) or rule in writes for rule in after.lacks(before)
    )
    if not (loses_writes and _loads_aof_as_default(server.release)):
        return False
    return turns_aof_on or server.info("persistence")["aof_enabled"] == "1"


def _loads_aof_as_default(release: Release) -> bool:
    """Return whether a release loads its AOF with the default user's rights: Redis 7.0 until 8.8, and Valkey."""
    return release.engine == "valkey" or (7,) <= release.version < (8, 8)


def live_rules(server: ReadOnlyServer) -> dict[str, list[str]]:
    """Return each user's rules, by ACL LIST."""
    lines = [line.decode(errors="surrogateescape").split() for line in server.call("ACL", "LIST")]
    return {words[1]: words[2:] for words in lines}


def allowed(rules: Sequence[str], server: ReadOnlyServer) -> str:
    """Return which of KEYS, FLUSHALL and FLUSHDB these ACL rules allow, as text, or NONE. Selectors do not count."""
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


def rules_for(value: str, server: ReadOnlyServer) -> list[str]:
    """Return ACL rules for KEYS, FLUSHALL and FLUSHDB that allow those named in `value`, and deny the others."""
    kept = [] if value == NONE else value.lower().split()
    return [("+" if command in kept else "-") + command for command in _existing(server)]


def _existing(server: ReadOnlyServer) -> list[str]:
    """Return those of `keys`, `flushall` and `flushdb` that this server has, or all three if COMMAND is hidden.

    A rule for a command that is renamed away would stop some servers from starting.
    """
    if not server.offers("info"):  # COMMAND is hidden. ACL SETUSER then refuses such a rule before it is saved.
        return list(_CATEGORIES)
    return [command for command in _CATEGORIES if server.offers(command)]
