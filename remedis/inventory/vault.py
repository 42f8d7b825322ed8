"""Ansible's vaults, formats 1.1 and 1.2.

After its header, a vault is the hex of three lines of hex: a salt, an HMAC and the ciphertext. PBKDF2 with SHA-256
turns the password into the AES key, the HMAC key and the counter's start.
"""

import getpass
import hashlib
import hmac
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from remedis.core.documents import read_text
from remedis.core.errors import UsageError

SIGNATURE = "$ANSIBLE_VAULT"
NO_PASSWORD = "Give its password with --vault-password-file FILE or --ask-vault-pass."
_ROUNDS = 10_000
_SCRIPT_TIMEOUT = 120  # seconds; a script may ask for a passphrase


class PasswordSource(NamedTuple):
    """A file that holds a password, a script that prints one, or with no path the terminal."""

    path: Path | None
    label: str = "default"


class Vault:
    """The vault passwords of a run. They are fetched when the first vault is met."""

    def __init__(self, sources: Sequence[PasswordSource] = ()) -> None:
        self.sources = sources
        self._opened: dict[str, str] = {}

    def __bool__(self) -> bool:
        """Return whether any source of a password was given."""
        return bool(self.sources)

    def open(self, text: str, what: str) -> str:
        """Return a vault's decrypted text. Raise UsageError, which begins with `what`, if no password opens it."""
        if not self:
            raise UsageError(f"{what} is encrypted. {NO_PASSWORD}")
        if text not in self._opened:
            self._opened[text] = self._decrypt(text, what)
        return self._opened[text]

    @cached_property
    def passwords(self) -> list[bytes]:
        """The passwords from all sources. The first use may ask at the terminal."""
        return [_password(source) for source in self.sources]

    def _decrypt(self, text: str, what: str) -> str:
        """Return a vault's text, decrypted with the first password that fits its HMAC.

        Raise UsageError if none does. `what` names the file or the variable in the message.
        """
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        salt, signature, ciphertext = _parts(text, what)
        for password in self.passwords:
            keys = hashlib.pbkdf2_hmac("sha256", password, salt, _ROUNDS, 80)
            if hmac.compare_digest(hmac.digest(keys[32:64], ciphertext, "sha256"), signature):
                padded = Cipher(algorithms.AES(keys[:32]), modes.CTR(keys[64:])).decryptor().update(ciphertext)
                try:
                    return padded[: -padded[-1]].decode("utf-8-sig")
                except UnicodeDecodeError:
                    raise UsageError(f"{what} is not UTF-8 text once it is decrypted") from None
        raise UsageError(f"{what} cannot be decrypted: the vault password is wrong, or the vault is damaged")


def is_vault(text: str) -> bool:
    """Return whether a text is encrypted with Ansible Vault."""
    return text.lstrip().startswith(SIGNATURE)


def _parts(text: str, what: str) -> tuple[bytes, bytes, bytes]:
    """Return a vault's salt, HMAC and ciphertext. Raise UsageError, which begins with `what`, if it is malformed."""
    header, _, body = text.strip().partition("\n")
    fields = header.strip().split(";")
    if fields[0] != SIGNATURE or fields[1:2] not in (["1.1"], ["1.2"]) or fields[2:3] != ["AES256"]:
        raise UsageError(
            f"{what} is no vault of format 1.1 or 1.2; it must start with {SIGNATURE};1.1;AES256 on a line"
        )
    try:
        salt, signature, ciphertext = (
            bytes.fromhex(line) for line in bytes.fromhex("".join(body.split())).decode().split("\n")
        )
    except ValueError:
        raise UsageError(f"{what} is a damaged vault; was a part of it lost when it was pasted?") from None
    return salt, signature, ciphertext


def _password(source: PasswordSource) -> bytes:
    """Return the password from the terminal, a script or a file. Raise UsageError if it is empty."""
    if not source.path:
        password = _ask(source.label)
    elif _is_script(source.path):
        password = _run_script(source.path.absolute(), source.label)
    else:
        password = read_text(source.path).strip()
    if not password:
        raise UsageError(f"the vault password from {source.path or 'the terminal'} is empty")
    return password.encode(errors="surrogateescape")


def _is_script(path: Path) -> bool:
    """Return whether a password file is a program: it is executable, and starts with #! or is an ELF binary.

    The mode alone does not tell, since a plain file from Windows is often executable.
    """
    if not (path.is_file() and os.access(path, os.X_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))


@cache
def _ask(label: str) -> str:
    """Prompt for a vault password and return it, once for each label. Raise UsageError if there is no terminal."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("there is no terminal to ask for the vault password in; use --vault-password-file")
    try:
        return getpass.getpass("Vault password: " if label == "default" else f"Vault password ({label}): ").strip()
    except EOFError:
        return ""


def _run_script(path: Path, label: str) -> str:
    """Run a password script, and return what it prints. Raise UsageError if it fails or takes too long.

    As in Ansible, a script named *-client is given `--vault-id label`.
    """
    arguments = ["--vault-id", label] if path.stem.endswith("-client") else []
    try:
        done = subprocess.run([path, *arguments], stdout=subprocess.PIPE, timeout=_SCRIPT_TIMEOUT, check=False)
    except OSError as error:
        raise UsageError(f"cannot run the vault password script {path}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UsageError(f"the vault password script {path} has not ended in {_SCRIPT_TIMEOUT} s") from None
    if done.returncode:
        raise UsageError(f"the vault password script {path} has failed, with exit code {done.returncode}")
    return done.stdout.decode(errors="surrogateescape").strip("\r\n")
