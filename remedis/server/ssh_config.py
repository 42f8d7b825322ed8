"""What OpenSSH's own files say about a host, where paramiko needs help to read them."""

import getpass
import glob
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from paramiko import HostKeys, PKey, SSHConfig, SSHException
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from remedis.errors import Failure
from remedis.server.endpoint import SshTarget

_MAX_INCLUDE_DEPTH = 16
_SETTING = re.compile(r"\s*(\w+)[\s=]+(\S.*)")
_UP_TO_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|(?<=\S)#|[^#])*""")
_CRITERIA = ("host", "originalhost", "user", "localuser", "exec")


def look_up(target: SshTarget) -> dict[str, Any]:
    """The ssh_config options for a target, under those that the inventory gives."""
    # ProxyCommand and Match exec hand the name to a shell, and a peer's name comes from a server.
    if not re.fullmatch(r"[\w:][\w.:%+@/-]*", target.host):
        raise Failure(f"{target.host!r} is not a host name that SSH can use")
    given = dict(reversed(target.options))  # the first mention wins, as in ssh
    given |= {name: value for name, value in target.options if name == "configfile"}  # but the last -F does
    path = Path(given.get("configfile", "~/.ssh/config")).expanduser()
    if given.get("configfile", "none") != "none" and not path.exists():
        raise Failure(f"there is no SSH config file {path}")
    # The inventory's port and user go in too, since %p, %r and `Match user` must see them.
    settings = [("port", target.port), ("user", target.user), *target.options]
    inline = [f"{name} {value}" for name, value in settings if value and name != "configfile"]
    try:
        config = SSHConfig.from_text("\n".join([*_translated(inline, [], 0), *_included(path, [], 0)]))
        options: dict[str, Any] = dict(config.lookup(target.host))
        options["port"] = int(options.get("port", 22))
    except (SSHException, ValueError, OSError, KeyError) as error:
        raise Failure(f"cannot read {path}: {error}") from None
    if "configfile" in given:
        options["configfile"] = str(path)  # for the jump hosts
    options["user"] = options.get("user") or getpass.getuser()
    tokens = {"h": options["hostname"], "n": target.host, "p": options["port"], "r": options["user"], "%": "%"}
    tokens |= {"d": Path.home(), "k": options.get("hostkeyalias", target.host)}
    if "route" in options:
        keyword, _, route = options.pop("route").partition(" ")
        options[keyword] = route
    for keyword in options.keys() & {"proxycommand", "proxyjump", "userknownhostsfile"}:
        options[keyword] = re.sub("%(.)", lambda token: str(tokens.get(token[1], token[0])), options[keyword])
    keys = filter(None, [target.key_file, *options.get("identityfile", [])])
    options["identityfile"] = [str(file) for key in keys if (file := Path(key).expanduser()).is_file()]
    if target.key_file and not Path(target.key_file).expanduser().is_file():
        raise Failure(f"ansible_ssh_private_key_file: there is no file {target.key_file}")
    return options


def known_keys(name: str, options: dict[str, Any]) -> list[PKey]:
    """The keys on record for a host, less those that are revoked."""
    files = options.get("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2").split()
    files += options.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts").split()
    paths = [path for file in files if (path := Path(file).expanduser()).is_file()]
    lines = [line.split() for path in paths for line in path.read_text(errors="replace").splitlines()]
    revoked = {words[3] for words in lines if words[:1] == ["@revoked"] and len(words) > 3}
    keys = []
    for words in lines:
        # paramiko cannot read @cert-authority lines, nor check a host's certificate.
        if len(words) < 3 or words[0][0] in "#@" or words[2] in revoked:
            continue
        with suppress(InvalidHostKey, SSHException, ValueError, AssertionError):
            if _lists(words[0], name.lower()) and (entry := HostKeyEntry.from_line(" ".join(words[:3]))) and entry.key:
                keys.append(entry.key)
    return keys


def _lists(field: str, name: str) -> bool:
    """Whether the first field of a known_hosts line covers a name. Its brackets are literal."""
    if field.startswith("|1|"):
        return HostKeys.hash_host(name, field) == field
    patterns = field.lower().replace("[", "[[]").split(",")
    matching = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!"))]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _included(path: Path, outer: list[str], depth: int) -> Iterator[str]:
    if path.is_file() and depth <= _MAX_INCLUDE_DEPTH:
        yield from _translated(path.read_text(errors="replace").splitlines(), outer, depth)


def _translated(lines: Iterable[str], outer: list[str], depth: int) -> Iterator[str]:
    """Config lines in a form that paramiko reads as ssh does. `outer` is the condition that an Include stands under."""
    condition, opened = outer, False
    for line in lines:
        if not (setting := _SETTING.match(line)):
            continue
        keyword, value = setting[1].lower(), setting[2].strip()
        if keyword != "proxycommand":
            value = _UP_TO_COMMENT.findall(value)[0].strip()
        opened &= keyword not in ("host", "match", "include")
        if keyword == "host":
            condition = [*outer, "originalhost", ",".join(shlex.split(value))]
        elif keyword == "match":
            condition = [*outer, *_criteria(value)]
        elif keyword == "include":
            for pattern in shlex.split(value):
                for found in sorted(glob.glob(str(Path("~/.ssh").expanduser() / Path(pattern).expanduser()))):  # noqa: PTH207
                    yield from _included(Path(found), condition, depth + 1)
        else:
            if not opened:
                yield f"Match {shlex.join(condition) or 'all'}"
                opened = True
            # Of ProxyCommand and ProxyJump the first wins, so they share a keyword.
            yield f"route {keyword} {value}" if keyword in ("proxycommand", "proxyjump") else f"{keyword} {value}"


def _criteria(match: str) -> Iterator[str]:
    """paramiko takes a criterion that it does not know, or one with a capital, for one that holds."""
    words = iter(shlex.split(match))
    for word in map(str.lower, words):
        if word.lstrip("!") in ("canonical", "final"):
            yield word
        elif word != "all":
            argument = next(words, "")
            yield from (word, argument) if word.lstrip("!") in _CRITERIA else ("originalhost", "!*")
