"""Reading known_hosts as OpenSSH does, which paramiko cannot."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from paramiko import HostKeys, PKey, SSHException
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey


def known_keys(name: str, files: Sequence[Path]) -> list[PKey]:
    """Return the SSH host keys that these known_hosts files list for the host `name`, without the revoked ones."""
    paths = [path for path in files if path.is_file()]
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
    """Return whether the host field of a known_hosts line matches a host name, by hash or by pattern.

    A matching `!pattern` excludes the host. Brackets, as in `[host]:port`, are literal.
    """
    if field.startswith("|1|"):
        return HostKeys.hash_host(name, field) == field
    patterns = field.lower().replace("[", "[[]").split(",")
    matching = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!"))]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)
