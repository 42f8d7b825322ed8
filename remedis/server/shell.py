"""Short POSIX shell scripts on a server's machine. One code path serves this machine and SSH, with or without sudo."""

import shlex
import subprocess
from dataclasses import dataclass

from remedis.core.errors import Failure, FileAccessError
from remedis.server.endpoint import SshLogin
from remedis.server.network import Network

TIMEOUT = 30.0
_MARK = b"remedis-output\n"  # a login shell may print a greeting first


@dataclass(frozen=True)
class Shell:
    """A way to run scripts: over SSH, or here where `ssh` is None, and as the user `become` if there is one."""

    network: Network
    ssh: SshLogin | None
    become: str | None

    @property
    def name(self) -> str:
        """The machine's name for messages."""
        return self.ssh.host if self.ssh else "this machine"

    def run(self, script: str, *arguments: object, stdin: bytes = b"", timeout: float = TIMEOUT) -> bytes:
        """Run a script with `sh`, here or over SSH, and return its output. With `become`, it runs under sudo.

        The arguments become $1, $2 and so on.
        Raise FileAccessError if the script exits with an error, and Failure if it cannot run or takes too long.
        """
        script = f"export LC_ALL=C; echo {_MARK.decode()}{script}"
        words = ["sh", "-c", script, "sh", *map(str, arguments)]
        if self.become:
            words = ["sudo", "-n", "-u", self.become, "--", *words]
        if self.ssh:
            code, output, errors = self.network.ssh.run(self.ssh, shlex.join(words), stdin, timeout)
        else:
            try:
                # In a session of its own, Ctrl-C cannot cut an edit in half.
                raw = [word.encode(errors="surrogateescape") for word in words]  # UTF-8 whatever the locale
                done = subprocess.run(raw, input=stdin, capture_output=True, timeout=timeout, start_new_session=True)
            except (OSError, subprocess.TimeoutExpired) as error:
                raise Failure(f"cannot run {words[0]}: {getattr(error, 'strerror', 'no answer in time')}") from None
            code = done.returncode
            output = done.stdout
            errors = done.stderr
        said = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {code}"
        if _MARK not in output:
            cure = " ansible_become needs sudo without a password." if self.become else ""
            raise Failure(f"cannot run commands on {self.name}: {said}.{cure}")
        if code:
            raise FileAccessError(said)
        return output.partition(_MARK)[2]
