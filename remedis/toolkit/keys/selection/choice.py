"""The flags that choose keys. A key must pass every one."""

import re
from collections.abc import Callable
from itertools import filterfalse
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from remedis.core.errors import UsageError
from remedis.core.globs import compile_globs
from remedis.core.options import Count, File, Glob, Metavar, Name, Options, Period, Repeated, Size, parse_count
from remedis.core.text import show
from remedis.inventory.host import Host

KeyType = Literal["string", "list", "hash", "set", "zset", "stream"]


def _database(value: object) -> int | str:
    """Parse --db into a number or "all". Raise ValueError for anything else."""
    if str(value).strip().lower() == "all":
        return "all"
    try:
        return parse_count(value)
    except ValueError:
        raise ValueError(f"expected a database's number or all, not {value!r}") from None


def _type_name(value: object) -> str:
    """Return a value of --type as Redis names it: in lower case, and with zset for sortedset."""
    return str(value).lower().replace("sortedset", "zset")  # as the CSV of bigkeys spells it


def _one_pattern(pattern: bytes) -> bytes:
    """Return a value of --exclude. Raise ValueError if it looks like a list, such as a:*,b:*, which spares nothing."""
    parts = re.split(rb"(?<!\[)(?:[, ]+|(?<=\*);)", pattern)
    if len(parts) > 1 and all(b"*" in part and part.strip(b"*") for part in parts):
        raise ValueError(
            f"{show(pattern)} may be several patterns; give each on its own. If it is one, write [,], [;] or [ ]"
        )
    return pattern


Exclusion = Annotated[Glob, AfterValidator(_one_pattern)]
Databases = Annotated[
    int | str, BeforeValidator(_database), WithJsonSchema({"type": ["integer", "string"]}), Metavar("N|all")
]


class KeyFilters(Options):
    """The filters that reports share with the tasks that change keys."""

    match: Repeated[Glob] = Field((), description="Keys that match this pattern, as in SCAN. Repeatable.")
    exclude: Repeated[Exclusion] = Field((), description="Not the keys that match this pattern. Repeatable.")
    type: Repeated[Annotated[KeyType, BeforeValidator(_type_name)]] = Field(
        (), description="Only keys of this type. Repeatable."
    )
    no_ttl: bool = Field(False, description="Only keys that have no TTL.")

    def name_filter(self) -> Callable[[list[bytes]], list[bytes]]:
        """Return a function that keeps the names which pass --match and --exclude."""
        matches, excluded = compile_globs(self.match).fullmatch, compile_globs(self.exclude).fullmatch

        def keep(names: list[bytes]) -> list[bytes]:
            """Return the names that match a pattern of --match, if there is any, and none of --exclude."""
            names = list(filter(matches, names)) if self.match else names
            return list(filterfalse(excluded, names)) if self.exclude else names

        return keep


class KeyChoice(KeyFilters):
    """Which keys a task is to change."""

    key: Repeated[Name] = Field((), description="A key, taken literally even if it holds *. Repeatable.")
    keys_from: File | None = Field(
        None, description="The keys in this file: a name on each line, or the CSV of bigkeys. - is standard input."
    )
    db: Databases | None = Field(None, description="The database, or all (default: the one in --url, else 0).")
    idle: Period | None = Field(
        None, description="Only keys that nobody has read or written for this long. EXISTS, TTL and TYPE are no reads."
    )
    trust_idle: bool = Field(False, description="With --idle: go by a primary that may have been promoted since.")
    min_size: Size | None = Field(None, description="Only keys that take at least this much memory.")
    max_keys: Count | None = Field(None, description="If more keys would change, on all hosts together, change none.")

    @model_validator(mode="after")
    def _check_key_flags(self) -> Self:
        """Raise ValueError if no flag names the keys, or if the flags that choose them do not go together."""
        if not (self.key or self.match or self.keys_from):
            raise ValueError("name the keys with --key NAME or with --match GLOB, or list them in --keys-from FILE")
        if self.key and (self.match or self.keys_from):
            other = "--match GLOB" if self.match else "--keys-from FILE"
            raise ValueError(f"name the keys with --key NAME or with {other}, not both")
        if self.trust_idle and not self.idle:
            raise ValueError("--trust-idle goes with --idle")
        return self

    def chosen_database(self, host: Host) -> int | None:
        """Return the database that --db or the URL names, if any. Raise UsageError if they disagree."""
        if self.db is not None and host.db is not None and self.db != host.db:
            raise UsageError(f"--db says {self.db}, but the URL of {host.name} says {host.db}")
        return self.db if isinstance(self.db, int) else host.db

    def covers_database(self, db: int, host: Host) -> bool:
        """Return whether `db` is chosen on this host: any with --db all, else that of --db or the URL, else 0."""
        return self.db == "all" or db == (self.chosen_database(host) or 0)
