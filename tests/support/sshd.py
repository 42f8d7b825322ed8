"""A real sshd on loopback. It admits the user who runs the tests, with keys and a home folder of the test's own.

Import the fixtures `home` and `sshd` into a test module to use them.
"""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from remedis.sandbox.servers import HOST, wait_until

# Stands in for sudo, so that no test depends on this machine's accounts or its sudoers file.
_SUDO = """#!/bin/sh
echo "$1 $2 $3" >>"$(dirname "$0")/sudo.log"
[ "$3" != forbidden ] || { echo "sudo: a password is required" >&2; exit 1; }
shift 4
exec "$@"
"""


def make_key(path, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-C", "", "-f", path], check=True)
    return path


def public(key):
    return Path(f"{key}.pub").read_text().strip()


class Sshd:
    def __init__(self, folder, port, home, address=HOST, launcher=()):
        """`launcher` is a command to run it through, such as one that enters a network namespace."""
        self.address, self._launcher = address, launcher
        (folder / "bin").mkdir(parents=True)
        self.folder, self.port, self.home, self.user = folder, port, home, getpass.getuser()
        self.key, self.host_key = make_key(folder / "client_key"), make_key(folder / "host_key")
        self.known_host = f"[{address}]:{port} {public(self.host_key)}\n"
        (folder / "authorized_keys").write_text(public(self.key) + "\n")
        (folder / "bin/sudo").write_text(_SUDO)
        (folder / "bin/sudo").chmod(0o755)
        settings = [
            f"ListenAddress {address}:{port}",
            f"HostKey {self.host_key}",
            f"AuthorizedKeysFile {folder}/authorized_keys",
            f"SetEnv HOME={home} PATH={folder}/bin:{os.defpath}",
            "PidFile none",
            "LogLevel VERBOSE",
            *(f"{name} no" for name in ("StrictModes", "UsePAM", "PermitUserRC", "PasswordAuthentication")),
            "KbdInteractiveAuthentication no",
        ]
        (folder / "sshd_config").write_text("\n".join(settings) + "\n")

    def __enter__(self):
        if not (program := shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")):
            pytest.skip("there is no sshd; ./run test installs it")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # for privilege separation
        log = self.folder / "sshd.log"
        log.touch()
        self._process = subprocess.Popen([*self._launcher, program, "-D", "-f", self.folder / "sshd_config", "-E", log])
        wait_until(lambda: "listening" in log.read_text() or self._process.poll() is not None, "sshd listens")
        assert self._process.poll() is None, log.read_text()
        with (self.home / ".ssh/known_hosts").open("a") as known_hosts:
            known_hosts.write(self.known_host)
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()

    @property
    def variables(self):
        """For an inventory."""
        return {
            "ansible_host": self.address,
            "ansible_port": self.port,
            "ansible_user": self.user,
            "ansible_ssh_private_key_file": str(self.key),
        }

    @property
    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted publickey")

    @property
    def sudo_calls(self):
        return (self.folder / "bin/sudo.log").read_text().splitlines()


@contextmanager
def agent(path, *keys):
    """An ssh-agent that listens at `path` and holds these keys."""
    process = subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def listens():
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(path)) == 0

    try:
        wait_until(listens, "ssh-agent listens")
        subprocess.run(["ssh-add", "-q", *keys], env={**os.environ, "SSH_AUTH_SOCK": str(path)}, check=True)
        yield str(path)
    finally:
        process.terminate()
        process.wait()


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home/.ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return tmp_path / "home"


@pytest.fixture
def sshd(sandbox, home):
    with Sshd(sandbox.folder / "sshd", sandbox.free_port(), home) as sshd:
        yield sshd
