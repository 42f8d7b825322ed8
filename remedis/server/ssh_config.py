"""The SSH settings for a machine, as `ssh -G` resolves them from the inventory and from OpenSSH's own files."""

import getpass
import os
import pwd
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from remedis.core.errors import Failure
from remedis.server.endpoint import SshLogin

_TIMEOUT = 30  # seconds; `Match exec` can run anything
# ssh lists these among others when no key is named. paramiko looks for the usual keys by itself.
_DEFAULT_KEYS = {"~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ecdsa_sk", "~/.ssh/id_ed25519"}


@dataclass(frozen=True)
class SshSettings:
    """What paramiko needs to connect to one machine."""

    hostname: str
    port: int
    user: str
    key_files: list[str]
    identities_only: bool
    agent: str | None  # its socket; None for the one in the environment, and empty for no agent
    host_key_name: str
    known_hosts_files: list[Path]
    proxy_jump: str | None
    proxy_command: str | None


def look_up(login: SshLogin) -> SshSettings:
    """Return the settings with which ssh would connect to this machine, by running `ssh -G`.

    Tokens such as %h are filled in, and key files that do not exist are left out.
    Raise Failure if the host name is unsafe to pass to a shell, or the login's own key file is missing.
    """
    # ProxyCommand and Match exec hand the name to a shell, and a peer's name comes from a server.
    if not re.fullmatch(r"[\w:][\w.:%+@/-]*", login.host):
        raise Failure(f"{login.host!r} is not a host name that SSH can use")
    if login.key_file and not Path(login.key_file).expanduser().is_file():
        raise Failure(f"ansible_ssh_private_key_file: there is no file {login.key_file}")
    listed = _resolve(login)
    first = dict(reversed(listed))  # the first mention wins, as in ssh
    hostname = first.get("hostname", login.host)
    port = int(first.get("port", 22))
    user = first.get("user") or getpass.getuser()
    tokens = {"h": hostname, "n": login.host, "p": port, "r": user, "%": "%", "d": Path.home()}
    tokens["k"] = first.get("hostkeyalias", login.host)

    def expand(text: str) -> str:
        """Return the text with ssh's tokens filled in, such as %h for the host name."""
        return re.sub("%(.)", lambda token: str(tokens.get(token[1], token[0])), text)

    def setting(name: str) -> str | None:
        """Return an ssh setting with its tokens filled in, or None if it is unset or 'none'."""
        return None if first.get(name, "none").lower() == "none" else expand(first[name])

    keys = [value for name, value in listed if name == "identityfile"]
    keys = [] if set(keys) >= _DEFAULT_KEYS else keys
    key_files = [_path(expand(key)) for key in ([login.key_file, *keys] if login.key_file else keys)]
    known_hosts = [
        *first.get("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2").split(),
        *first.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts").split(),
    ]
    return SshSettings(
        hostname=hostname,
        port=port,
        user=user,
        key_files=[str(path) for path in key_files if path.is_file()],
        identities_only=first.get("identitiesonly", "").lower() in ("yes", "true"),
        agent=_agent(expand(first.get("identityagent", "SSH_AUTH_SOCK"))),
        host_key_name=first.get("hostkeyalias") or (hostname if port == 22 else f"[{hostname}]:{port}"),
        known_hosts_files=[_path(expand(file)) for file in known_hosts],
        proxy_jump=setting("proxyjump"),
        proxy_command=setting("proxycommand"),
    )


def _resolve(login: SshLogin) -> list[tuple[str, str]]:
    """Return the (keyword, value) pairs that `ssh -G` prints for this login.

    If ssh is not installed, return the login's own settings, or raise Failure if there is a config file to read.
    """
    given = [(name, str(value)) for name, value in (("port", login.port), ("user", login.user)) if value]
    given += [(name, value) for name, value in login.options if name != "configfile"]
    config_file = _config_file(login)
    if not shutil.which("ssh"):
        if config_file or Path("~/.ssh/config").expanduser().exists():
            raise Failure("reading an SSH config file needs the program ssh; install the OpenSSH client")
        return given
    words = ["ssh", "-G", "-T", *(["-F", config_file] if config_file else [])]
    words += [f"-o{name} {value}" for name, value in given]
    try:
        done = subprocess.run(
            [*words, "--", login.host], capture_output=True, stdin=subprocess.DEVNULL, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"`ssh -G {login.host}` gave no answer in time") from None
    if done.returncode:
        said = os.fsdecode(done.stderr).strip().partition("\n")[0].strip()
        raise Failure(f"cannot read the SSH settings for {login.host}: {said}")
    lines = (line.partition(" ") for line in os.fsdecode(done.stdout).splitlines())
    return [(name, value) for name, _, value in lines]


def _config_file(login: SshLogin) -> str | None:
    """Return the file for ssh's -F, or None if ssh needs none. Raise Failure if the login names a missing file.

    ssh ignores $HOME. So if $HOME is not the account's home folder, the default is $HOME/.ssh/config.
    """
    if named := dict(login.options).get("configfile"):
        if named != "none" and not Path(named).expanduser().exists():
            raise Failure(f"there is no SSH config file {named}")
        return str(Path(named).expanduser())
    own = Path.home() / ".ssh/config"
    return str(own) if Path.home() != _account_home() and own.exists() else None


def _path(text: str) -> Path:
    """Return a path from ssh's settings, but prefer the same file in $HOME/.ssh to one in the account's ~/.ssh.

    ssh ignores $HOME, and goes by the home folder in the password database.
    """
    path = Path(text).expanduser()
    account = _account_home() / ".ssh"
    moved = Path.home() / ".ssh" / path.relative_to(account) if path.is_relative_to(account) else path
    return moved if moved.exists() else path


def _account_home() -> Path:
    """Return the user's home by the password database, as ssh does, or else by $HOME."""
    with suppress(KeyError):
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return Path.home()


def _agent(setting: str) -> str | None:
    """Return the socket that IdentityAgent names: None for the environment's agent, and '' for no agent."""
    if setting == "SSH_AUTH_SOCK":
        return None
    if setting.startswith("$"):
        return os.environ.get(setting[1:], "")
    return "" if setting.lower() == "none" else str(_path(setting))
