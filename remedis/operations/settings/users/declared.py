"""The inventory's redis_users, and whether a server would take their rules."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from remedis.core.options import as_written
from remedis.core.secrets import remember_password
from remedis.core.text import did_you_mean
from remedis.inventory.host import Host
from remedis.toolkit.config.logins import User
from remedis.toolkit.config.rights import SKIPS_SANITIZING, spelt, whole_rules
from remedis.toolkit.config.users import ServerUsers

_KEYS = ("passwords", "rules")
_OF_THE_USER = ("on", "off", "nopass", "sanitize-payload", SKIPS_SANITIZING)  # which no selector may hold
_RULE = re.compile(
    r"([~&]|%(?i:R|W|RW|WR)~)[^\0]+|[+-]@?[^|@]+(\|[^|]+)?|reset(keys|channels|dbs)|alldbs|db=\d+(,\d+)*"
)


@dataclass(frozen=True)
class Declared:
    """One user of redis_users."""

    user: User = field(repr=False)
    passwords: Sequence[str] = field(repr=False)


def declared_users(host: Host) -> Mapping[str, Declared] | None:
    """Return the users in a host's redis_users, or None if that is not set."""
    return host.get("redis_users", read_users)


def read_users(given: object) -> dict[str, Declared]:
    """Parse redis_users into users by name. Raise ValueError, which names the user, for a bad entry."""
    if not isinstance(given, Mapping):
        raise ValueError("expected a mapping of names to passwords and rules")
    users = {}
    for name, entry in given.items():
        try:
            if not re.fullmatch(r"""[^\s"'\0]+""", text := as_written(name)):
                raise ValueError("a name holds no space and no quote")
            users[text] = _read_user(entry)
        except ValueError as error:
            raise ValueError(f"the user {name}: {error}") from None
    return users


def _read_user(entry: object) -> Declared:
    """Parse one user, and register its passwords for masking. Raise ValueError for bad passwords or rules."""
    if not isinstance(entry, Mapping):
        raise ValueError("expected a mapping with passwords and rules")
    for key in entry.keys() - set(_KEYS):
        raise ValueError(f"it takes only passwords and rules.{did_you_mean(str(key), _KEYS)}")
    if not isinstance(listed := entry.get("passwords", []), list):
        raise ValueError("passwords is a list, also of one")
    if not all(passwords := [as_written(password) for password in listed]):
        raise ValueError("a password is empty")
    for password in passwords:
        remember_password(password)
    if entry.get("rules") is None:
        raise ValueError('it has no rules, such as "~app:* +@read"')
    words = " ".join(whole_rules(_read_rules(as_written(entry["rules"])))).split()
    if passwords and "nopass" in words:
        raise ValueError("nopass lets anybody in, so it goes with no passwords")
    # Redis 6.2 would give every channel to a user whose rules name none, and later releases give none.
    user = User.of(["on", *(f">{password}" for password in passwords), "resetchannels", *words])
    if user.enabled and not user.passwords:
        raise ValueError("it has no passwords. Give it one, or add off or nopass to its rules")
    return Declared(user, passwords)


def _read_rules(text: str) -> Iterator[str]:
    """Yield each ACL rule in its normal spelling, and start selectors with resetchannels. Raise ValueError if bad."""
    for rule in whole_rules(text.split()):
        if rule[0] != "(":
            yield spelt(rule) if rule.lower() in _OF_THE_USER else _read_rule(rule)
        elif rule[-1] != ")":
            raise ValueError("a selector lacks its closing bracket")
        else:
            yield f"({' '.join(['resetchannels', *map(_read_rule, rule[1:-1].split())])})"


def _read_rule(rule: str) -> str:
    """Return an ACL rule in its normal spelling. Raise ValueError for a password, or a rule that is not allowed."""
    if rule[0] in "<>#!":
        raise ValueError("a password goes in passwords, and not in rules")
    if not _RULE.fullmatch(spelt(rule)):
        raise ValueError(f"{rule} is no rule that can stand there")
    return spelt(rule)


def objections(rights: Sequence[str], users: ServerUsers) -> Iterator[str]:
    """Yield each reason why this server would refuse these ACL rules, such as an unknown command or a newer syntax."""
    rules = whole_rules(rights)
    release = users.member.server.release
    selectors = [rule[1:-1].split() for rule in rules if rule[0] == "("]
    if selectors and release.version < (7,):
        yield "selectors came with Redis 7.0"
    for selector in ([rule for rule in rules if rule[0] != "("], *selectors):
        covered: set[str] = set()
        for rule in selector:
            if rule[0] in "+-":
                yield from _unknown_command(rule, users)
            elif rule[0] == "%" and release.version < (7,):
                yield f"{rule}: rights to only read or write a key came with Redis 7.0"
            elif re.match(r"db=|alldbs|resetdbs", rule) and (release.engine != "valkey" or release.version < (9, 1)):
                yield f"{rule}: rights to databases came with Valkey 9.1"
            elif (whole := {"~": "~*", "%": "~*", "&": "&*"}.get(rule[0])) in covered and rule != whole:
                yield f"{rule} comes after {whole}, which covers it"
            covered = {rule, *covered} - {{"resetkeys": "~*", "resetchannels": "&*"}.get(rule, "")}


def _unknown_command(rule: str, users: ServerUsers) -> Iterator[str]:
    """Yield an objection if a + or - rule names no known command or category, or takes away only one argument."""
    name = rule[1:]
    vocabulary = users.vocabulary
    server = users.member.server
    command, _, argument = name.partition("|")
    known = {"@all", *vocabulary.categories, *vocabulary.commands}
    if name in known or (name[0] != "@" and server.offers(name)):  # ACL CAT may leave out a module's commands
        return
    takes_any_argument = argument and command in vocabulary.commands and command not in vocabulary.subcommands
    if not takes_any_argument:
        yield f"{rule} names no command or category.{did_you_mean(name, known)}".removesuffix(".")
    elif rule[0] == "-":
        yield f"{rule}: it can only take away the whole of {command}"
