"""The baseline, and when two spellings of a value mean the same."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from remedis.core.options import as_pairs, as_written
from remedis.core.text import HIDDEN, is_secret
from remedis.core.units import parse_size
from remedis.inventory.host import Host
from remedis.server.conf import canonical
from remedis.server.info import Release
from remedis.toolkit.config import buffer_limits


@dataclass(frozen=True)
class Goal:
    """A setting, and the value that it should have."""

    name: str
    value: str
    # For a baseline setting: which numbers are at least as strict.
    stricter: Callable[[int], bool] | None = None
    exact: bool = False  # the user asked for it

    def met_by(self, value: str | None) -> bool:
        """Return whether the value is the wanted one in any spelling, or a number that is at least as strict."""
        if value is None:
            return False
        if self.stricter and re.fullmatch(r"-?\d+", value):
            return self.stricter(int(value))
        return same(self.name, self.value, value)

    def as_the_server_spells_it(self, live: str) -> "Goal":
        """Return the goal, spelt as the `live` value if the user asked for it and that value meets it.

        A value that is live already is never sent, so only the server's spelling is known to be safe in a file.
        """
        whole = self.name != buffer_limits.NAME  # the other classes may hold temporary values
        return replace(self, value=live) if self.exact and whole and self.met_by(live) else self


LAZY_FREEING = (
    "lazyfree-lazy-eviction",
    "lazyfree-lazy-expire",
    "lazyfree-lazy-server-del",
    "lazyfree-lazy-user-del",
    "lazyfree-lazy-user-flush",
    "replica-lazy-flush",
)
BASELINE = (
    *(Goal(name, "yes") for name in LAZY_FREEING),
    Goal("slowlog-log-slower-than", "5000", lambda microseconds: 0 <= microseconds <= 5000),
    Goal("slowlog-max-len", "1024", lambda entries: entries >= 1024),
    Goal("latency-monitor-threshold", "25", lambda milliseconds: 0 < milliseconds <= 25),
)

_EVERY_EVENT = set("g$lshzxet")
_FLAG_SETS = ("shutdown-on-sigint", "shutdown-on-sigterm")
_FREE_TEXT = re.compile(r"pass|auth$|user$|file|dir$|name$|template$|-ip$|cipher|ident$")


def right_by_default(goal: Goal, release: Release) -> bool:
    """Return whether the goal is known to hold without a line in the file: lazy freeing, from Valkey 8 on."""
    lazy_by_default = release.engine == "valkey" and release.version >= (8,)
    return lazy_by_default and goal.name in LAZY_FREEING and goal.met_by("yes")


def departs_from_baseline(goal: Goal) -> bool:
    """Return whether a goal gives a setting of the baseline a value that the baseline does not accept."""
    return any(base.name == canonical(goal.name) and not base.met_by(goal.value) for base in BASELINE)


def shown(name: str, value: str | None) -> str | None:
    """Return a setting's value for display, with stars for a secret."""
    return HIDDEN if value and is_secret(name) else value


def same(name: str, wanted: str, actual: str) -> bool:
    """Return whether a setting has the wanted value, however the server spells it."""
    name = canonical(name)
    if wanted == actual:
        return True
    if name == "notify-keyspace-events":
        return _events(wanted) == _events(actual)
    if name == buffer_limits.NAME:  # setting one class leaves the others as they are
        return _buffer_limits(wanted).items() <= _buffer_limits(actual).items()
    if name in _FLAG_SETS:
        return set(wanted.lower().split()) == set(actual.lower().split())
    if name == "oom-score-adj":
        return wanted.lower().replace("relative", "yes") == actual.lower().replace("relative", "yes")
    return not _FREE_TEXT.search(name) and _words(wanted) == _words(actual)


def _words(value: str) -> list[object]:
    """Return a value's words in lower case, with sizes and numbers parsed, so that spellings compare equal."""
    return [_number(word) for word in value.lower().split()]


def _number(word: str) -> object:
    """Return a word as a number or a size, or unchanged if it is neither."""
    with suppress(ValueError):
        return float(word) if "." in word else parse_size(word)
    return word


def _events(flags: str) -> set[str]:
    """Return the flags of notify-keyspace-events in a form that can be compared.

    The flag `A` stands for a list that grows with each release, and a server writes it when the list is whole.
    """
    present = set(flags)
    if "A" in present or present >= _EVERY_EVENT | {"d"}:
        return present - _EVERY_EVENT - {"d"} | {"A"}
    return present


def _buffer_limits(value: str) -> dict[str, list[object]]:
    """Return the parsed limits in a value of client-output-buffer-limit, by client class."""
    return {kind: _words(" ".join(words[1:])) for kind, words in buffer_limits.by_class(value).items()}


def _require_once(given: object) -> None:
    """Raise ValueError if NAME=VALUE repeats a setting whose lines add up in a file: only the last would count."""
    names = [name.lower() for item in given for name in as_pairs(item)] if isinstance(given, list | tuple) else []
    for name in ("save", buffer_limits.NAME):
        if names.count(name) > 1:
            raise ValueError(f"{name} is given more than once; put all its parts in one value, with spaces between")


def read_settings(given: object) -> dict[str, str]:
    """Return settings as text, by lower-case name. Raise ValueError for a bad name, replicaof or a missing value."""
    _require_once(given)
    settings = {}
    for name, value in as_pairs(given).items():
        if not re.fullmatch(r"[A-Za-z][\w.-]*", name):
            raise ValueError("a setting's name holds only letters, digits and dashes")
        if canonical(name) == "replicaof":
            raise ValueError(f"{name} is a role, not a setting; change it with REPLICAOF or a failover")
        if value is None:
            raise ValueError(f'{name} has no value; write "" for an empty one')
        words = value if isinstance(value, list) else [value]
        # YAML reads yes and no as booleans.
        text = " ".join(("yes" if word else "no") if isinstance(word, bool) else as_written(word) for word in words)
        quoted = len(text) > 1 and text[0] == text[-1] == '"' and not is_secret(name)
        settings[name.lower()] = text[1:-1] if quoted else text
    return settings


def goals_for(host: Host, asked: Mapping[str, str] | None = None) -> list[Goal]:
    """Return one goal for each setting: `asked` overrides the host's redis_config, which overrides the baseline."""
    exact = {**(host.get("redis_config", read_settings) or {}), **(asked or {})}
    goals = [*BASELINE, *(Goal(name, value, exact=True) for name, value in exact.items())]
    return list({canonical(goal.name): goal for goal in goals}.values())
