"""What OpenSSH's own files say about a host, where paramiko needs help to read them."""

import glob
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from paramiko import HostKeys, PKey, SSHConfig, SSHException
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from remedis.errors import Failure
from remedis.server.endpoint import SshTarget

_MAX_INCLUDE_DEPTH = 16


def look_up(target: SshTarget) -> dict[str, Any]:
    """The ssh_config options for a target, under those that the inventory gives."""
    given = dict(reversed(target.options))  # the first mention wins, as in ssh
    path = Path(given.get("configfile", "~/.ssh/config")).expanduser()
    inline = "".join(f"{name} {value}\n" for name, value in target.options if name != "configfile")
    try:
        config = SSHConfig.from_text(inline + "".join(_lines(path, 0)))
        options: dict[str, Any] = dict(config.lookup(target.host))
        options["port"] = target.port or int(options.get("port", 22))
    except (SSHException, ValueError, OSError) as error:
        raise Failure(f"cannot read {path}: {error}") from None
    if "configfile" in given:
        options["configfile"] = str(path)  # for the jump hosts
    options["user"] = target.user or options.get("user")
    keys = [target.key_file] if target.key_file else options.get("identityfile", [])
    options["identityfile"] = [str(file) for key in keys if (file := Path(key).expanduser()).is_file()]
    if target.key_file and not options["identityfile"]:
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
            names = words[0].split(",")
            listed = name in names or (names[0].startswith("|1|") and HostKeys.hash_host(name, names[0]) == names[0])
            if listed and (entry := HostKeyEntry.from_line(" ".join(words[:3]))) and entry.key:
                keys.append(entry.key)
    return keys


def _lines(path: Path, depth: int) -> Iterator[str]:
    """A config file with its Include lines expanded, which paramiko would ignore."""
    if not path.is_file() or depth > _MAX_INCLUDE_DEPTH:
        return
    block = "Host *\n"
    for line in path.read_text(errors="replace").splitlines():
        if re.match(r"\s*(host|match)[\s=]", line, re.IGNORECASE):
            block = line + "\n"
        if not (include := re.match(r"\s*include[\s=]+(.*)", line, re.IGNORECASE)):
            yield line + "\n"
            continue
        for pattern in shlex.split(include[1]):
            for found in sorted(glob.glob(str(Path("~/.ssh").expanduser() / Path(pattern).expanduser()))):  # noqa: PTH207
                yield from _lines(Path(found), depth + 1)
                yield block
