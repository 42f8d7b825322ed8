"""When CONFIG REWRITE would leave a server that does not start, or not as it was."""

from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from pathlib import PurePosixPath

from remedis.core.errors import CommandError
from remedis.server.conf import Configuration
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import Release, as_dict, parse_fields
from remedis.toolkit.config import guard

_BUILT_IN_MODULES = {"vectorset", "lua"}
_STOCK_RULES = {
    "on",
    "nopass",
    "sanitize-payload",
    "~*",
    "&*",
    "+@all",
    "alldbs",
    "-keys",
    "-flushall",
    "-flushdb",
    "+flushall",
    "+flushdb",
}


def foreseen(server: ReadOnlyServer) -> Iterator[str]:
    """Yield in words each way in which CONFIG REWRITE could break this server's next start. No file is read.

    They are a known bug of the release, a module or a user that may be defined twice, and a password set through ACL.
    """
    if fault := known_fault(server.release, server.setting("save")):
        yield fault
    refuses_duplicates = server.release.version >= (7,)
    if (modules := loaded_modules(server)) and refuses_duplicates:
        yield (
            f"if the module {min(modules)} is loaded by an include or on the command line, "
            "a rewrite loads it twice and the server no longer starts"
        )
    if server.setting("aclfile"):
        return
    try:
        users = guard.live_rules(server)
    except CommandError as refusal:
        if not refusal.forbidden:
            raise
        yield "ACL LIST is not allowed, so it is unknown whether a rewrite would define a user twice"
        return
    default = users.pop("default", [])
    password = server.config("requirepass").get("requirepass", "")
    hashes = {rule for rule in default if rule.startswith("#")}
    if hashes != ({"#" + password_hash(password)} if password else set()):
        yield "the default user's password is set through ACL, so a rewrite leaves a stale or a second line for it"
    elif refuses_duplicates and (users or set(default) - hashes - _STOCK_RULES):
        yield (
            f"if the ACL user {min(users, default='default')} comes from an include, "
            "a rewrite defines it twice and the server no longer starts"
        )


def loaded_modules(server: ReadOnlyServer) -> set[str]:
    """Return the names of the modules that are not built in."""
    lines = server.call("INFO", "modules").decode(errors="replace").splitlines()
    return {parse_fields(line[7:])["name"] for line in lines if line.startswith("module:")} - _BUILT_IN_MODULES


def known_fault(release: Release, save: str | None) -> str | None:
    """Return the bug that CONFIG REWRITE has in this release with this `save` setting, if one is known."""
    if release.engine != "redis":
        return None
    if release.version == (6, 0, 7):
        return "Redis 6.0.7 rewrites oom-score-adj-values in a form that it cannot start with"
    if (6, 2, 0) <= release.version <= (6, 2, 1) and not save:
        return f'{release} drops `save ""` in a rewrite, which turns snapshots on again'
    if release.version == (7, 0, 0):
        return "Redis 7.0.0 drops include and rename-command lines in a rewrite"
    return None


def live_only(name: str, release: Release) -> str | None:
    """Return why no config file may hold this setting, if CONFIG SET takes it and the parser of files does not."""
    if name == "watchdog-period" and release.version < (7,):
        return f"it is live only, since {release} does not start with it in a config file"
    return None


def module_not_loaded(name: str, server: ReadOnlyServer, *configurations: Configuration) -> str | None:
    """Return why a module's setting cannot be saved, or None if it can.

    A server does not start with the setting of a module that was loaded only by MODULE LOAD.
    """
    module, dot, _ = name.partition(".")
    if not dot or module in _BUILT_IN_MODULES:
        return None
    lines = [line for configuration in configurations for line in configuration.all("loadmodule") if line.arguments]
    at_start = {PurePosixPath(line.arguments[0]).name for line in lines}
    for loaded in map(as_dict, server.attempt("MODULE", "LIST") or []):
        if loaded["name"].decode(errors="replace").lower() == module:
            path = loaded.get("path", b"").decode(errors="surrogateescape")
            if not path or PurePosixPath(path).name in at_start:
                return None
    return (
        f"it is live only, since remedis cannot see that the module {module} is loaded at the start, and without "
        "it the server would not start with this setting. Add its loadmodule line, and allow MODULE LIST"
    )


def startup_faults(configuration: Configuration, release: Release) -> Iterator[str]:
    """Yield a sentence for each known fault that stops a start: a live-only setting, a duplicate module or user."""
    for line in configuration.directives:
        if live_only(line.name, release):
            yield f"{line.place} sets {line.name}, which this release takes only live; remove that line"
    unique = {"loadmodule": "module", "user": "ACL user"} if release.version >= (7,) else {"loadmodule": "module"}
    for name, what in unique.items():
        seen = Counter(line.arguments[0] for line in configuration.all(name) if line.arguments)
        yield from (f"the {what} {first} is defined twice" for first, times in seen.items() if times > 1)


def damage(before: Configuration, after: Configuration, release: Release, arguments: list[str] | None) -> Iterator[str]:
    """Yield a sentence for each thing that CONFIG REWRITE has broken, by comparing the files before and after it.

    That is a fault that stops the start, lost include or rename-command lines, or a module or a user given twice.
    `arguments` is the server's command line, or None if that cannot be read.
    """
    yield from startup_faults(after, release)
    for name in ("include", "rename-command"):
        if len(after.all(name)) < len(before.all(name)):
            yield f"{name} lines are lost"
    if len(after.all("loadmodule")) > len(before.all("loadmodule")) and (
        arguments is None or "--loadmodule" in arguments
    ):
        yield "a module from the command line is loaded by the file too"
    if len(after.all("user")) > len(before.all("user")) and "--user" in (arguments or ()):
        yield "an ACL user from the command line is defined in the file too"


def password_hash(password: str) -> str:
    """Return a password's SHA-256, as ACL LIST shows it."""
    return sha256(password.encode(errors="surrogateescape")).hexdigest()
