"""What ACL rules allow. Each release lists the same rights in words of its own, so compare these and never the text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from remedis.server.connection import ReadOnlyServer

SKIPS_SANITIZING = "skip-sanitize-payload"
_SYNONYMS = {"allkeys": "~*", "allchannels": "&*", "allcommands": "+@all", "nocommands": "-@all"}


@dataclass(frozen=True)
class Vocabulary:
    """One server's commands by ACL category. Without ACL CAT there are none, and a category counts as a command."""

    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    gives_channels: bool = False  # to a user whose rules name none

    @classmethod
    def of(cls, server: ReadOnlyServer) -> "Vocabulary":
        """Ask the server for its ACL categories and their commands, and whether users get all channels by default."""
        names = [name.decode() for name in server.attempt("ACL", "CAT") or ()]
        listed = server.pipeline([("ACL", "CAT", name) for name in names])
        categories = {
            f"@{name}".lower(): [command.decode(errors="replace").lower() for command in commands]
            for name, commands in zip(names, listed, strict=True)
        }
        by_release = "allchannels" if server.release.version < (7,) else "resetchannels"
        return cls(categories, (server.setting("acl-pubsub-default") or by_release) == "allchannels")

    @classmethod
    def of_commands(cls, server: ReadOnlyServer, commands: Sequence[str]) -> "Vocabulary":
        """Return the categories of these commands alone, as COMMAND INFO gives them."""
        categories: dict[str, list[str]] = {}
        for described in filter(None, server.attempt("COMMAND", "INFO", *commands) or ()):
            for category in described[6]:
                categories.setdefault(category.decode(), []).append(described[0].decode())
        return cls(categories)

    @cached_property
    def commands(self) -> set[str]:
        """All commands and subcommands that the server's categories name."""
        return {command for commands in self.categories.values() for command in commands}

    @cached_property
    def subcommands(self) -> dict[str, list[str]]:
        """The subcommands of each command that has some."""
        found: dict[str, list[str]] = {}
        for command in (command for command in self.commands if "|" in command):
            found.setdefault(command.partition("|")[0], []).append(command)
        return found


@dataclass
class Selector:
    """Commands, with the keys, channels and databases that they may touch."""

    keys: set[str] = field(default_factory=set)  # each as %R~pattern or %W~pattern
    channels: set[str] = field(default_factory=set)  # each as &pattern
    databases: set[str] | None = None  # None for all
    all_commands: bool = False
    exceptions: set[str] = field(default_factory=set)  # the commands for which the opposite holds

    def allows(self, command: str, vocabulary: Vocabulary) -> bool:
        """Return whether this selector allows a command, a subcommand, or a command with this first argument."""
        parent, _, argument = command.partition("|")
        if argument and command not in vocabulary.commands:  # a first argument is an exception to its command
            return self.allows(parent, vocabulary) != (command in self.exceptions)
        return self.all_commands != (command in self.exceptions)

    def take(self, rule: str, vocabulary: Vocabulary) -> None:
        """Apply one ACL rule to this selector."""
        if rule[0] in "~%":
            access, _, pattern = rule.partition("~")
            self.keys |= {f"%{letter}~{pattern}" for letter in access[1:].upper() or "RW"}
            self.keys = {key for key in self.keys if key[3:] == "*" or f"{key[:3]}*" not in self.keys}
        elif rule[0] == "&":
            self.channels = {"&*"} if "&*" in (rule, *self.channels) else {rule, *self.channels}
        elif rule in ("+@all", "-@all"):
            self.all_commands = rule[0] == "+"
            self.exceptions = set()
        elif rule[0] in "+-":
            for command in vocabulary.categories.get(rule[1:], [rule[1:]]):
                self._set(command, vocabulary, allowed=rule[0] == "+")
        elif rule == "resetkeys":
            self.keys = set()
        elif rule == "resetchannels":
            self.channels = set()
        elif rule in ("alldbs", "resetdbs") or rule.startswith("db="):
            self.databases = None if rule == "alldbs" else set(re.findall(r"\d+", rule))

    def _set(self, command: str, vocabulary: Vocabulary, *, allowed: bool) -> None:
        """Allow or deny a command with its subcommands, or one first argument of a command."""
        if "|" in command and command not in vocabulary.commands:
            is_exception = allowed != self.allows(command.partition("|")[0], vocabulary)
            self.exceptions = self.exceptions | {command} if is_exception else self.exceptions - {command}
            return
        self.exceptions = {name for name in self.exceptions if command not in (name, name.partition("|")[0])}
        if allowed != self.all_commands:
            self.exceptions |= {command, *vocabulary.subcommands.get(command, ())}

    def lacks(self, other: "Selector", vocabulary: Vocabulary) -> Iterator[str]:
        """Yield, as ACL rules, the keys, channels, databases and commands that `other` allows and this one does not."""
        keys = {key for key in other.keys if not {key, f"{key[:3]}*"} & self.keys}
        yield from sorted({key[2:] if {f"%R{key[2:]}", f"%W{key[2:]}"} <= keys else key for key in keys})
        yield from sorted(other.channels - self.channels) if "&*" not in self.channels else ()
        if self.databases is not None:
            yield from ["alldbs"] if other.databases is None else (f"db={n}" for n in other.databases - self.databases)
        if other.all_commands and not self.all_commands:
            yield "+@all"
        for command in sorted(self.exceptions | other.exceptions):
            if other.allows(command, vocabulary) and not self.allows(command, vocabulary):
                yield f"+{command}"


@dataclass(frozen=True)
class Rights:
    """What a user may do: anything that one of its selectors allows. The first has the rules outside brackets."""

    selectors: Sequence[Selector]
    skips_sanitizing: bool
    vocabulary: Vocabulary

    @classmethod
    def of(cls, words: Iterable[str], vocabulary: Vocabulary) -> "Rights":
        """Return the rights that these ACL rules give, applied in order."""

        def make(rules: Iterable[str]) -> Selector:
            """Return a new Selector with these rules applied. It starts with all channels if that is the default."""
            selector = Selector(channels={"&*"} if vocabulary.gives_channels else set())
            for rule in rules:
                selector.take(spelt(rule), vocabulary)
            return selector

        selectors = [make(())]
        skips = False
        for rule in whole_rules(words):
            if rule[0] == "(":
                selectors.append(make(rule[1:-1].split()))
            elif (rule := spelt(rule)) == "reset":
                selectors = [make(())]
                skips = False
            elif rule == "clearselectors":
                del selectors[1:]
            elif rule.endswith("sanitize-payload") and rule[0] == "s":
                skips = rule == SKIPS_SANITIZING
            else:
                selectors[0].take(rule, vocabulary)
        return cls(selectors, skips, vocabulary)

    def allows(self, command: str, channel: str | None = None) -> bool:
        """Return whether one of the selectors allows a command, on this channel if one is given."""
        return any(
            selector.allows(command, self.vocabulary)
            and (channel is None or any(fnmatchcase(channel, pattern[1:]) for pattern in selector.channels))
            for selector in self.selectors
        )

    def lacks(self, other: "Rights") -> list[str]:
        """Return, as ACL rules, what `other` allows and these rights do not.

        Each selector of `other` must be covered by a single selector here, so this may list too much.
        """
        lacking = []
        for position, theirs in enumerate(other.selectors):
            gaps = [list(ours.lacks(theirs, self.vocabulary)) for ours in self.selectors]
            if all(gaps):
                least = min(gaps, key=len)
                lacking += [f"({' '.join(least)})"] if position else gaps[0]
        return lacking

    def same_as(self, other: "Rights") -> bool:
        """Return whether two sets of rights allow exactly the same."""
        return self.skips_sanitizing == other.skips_sanitizing and not self.lacks(other) and not other.lacks(self)


def spelt(rule: str) -> str:
    """Return an ACL rule in its shortest form, such as `~*` for `allkeys`. Patterns and selectors keep their case."""
    return rule if rule[0] in "~%&(" else _SYNONYMS.get(rule.lower(), rule.lower())


def whole_rules(words: Iterable[str]) -> list[str]:
    """Return the ACL rules in these words. A selector in brackets, which may span several words, becomes one rule."""
    rules: list[str] = []
    for word in filter(None, words):
        if rules and rules[-1][0] == "(" and rules[-1][-1] != ")":
            rules[-1] += f" {word}"
        else:
            rules.append(word)
    return rules
