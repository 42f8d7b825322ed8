"""Inventory scripts and plug-ins, which Ansible itself runs for us."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from remedis.core.errors import UsageError
from remedis.inventory.vault import Vault

_TIMEOUT = 300  # seconds
_SETTINGS = {
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
    "ANSIBLE_ASK_VAULT_PASS": "false",
    "ANSIBLE_NOCOLOR": "1",
    "LC_ALL": "C.UTF-8",
    "PYTHONWARNINGS": "ignore",
}
_PLUG_IN = re.compile(r"^[\"']?plugin[\"']?: *[\"']?\w", re.MULTILINE)


def is_dynamic(path: Path, text: str) -> bool:
    """Return whether an inventory file with this text is a script, or configures an Ansible inventory plug-in."""
    return text.startswith("#!") or (path.suffix.lower() in (".yml", ".yaml", "") and bool(_PLUG_IN.search(text)))


def list_with_ansible(path: Path, texts: Collection[str], vault: Vault, *, has_secrets: bool) -> str:
    """Run `ansible-inventory --list`, and return its JSON. Raise UsageError if the program is missing or fails.

    The passwords of `vault` reach it through pipes. `texts` are the contents of the inventory's files: Ansible reads
    group_vars and host_vars only if one of them mentions use_vars_plugins.
    `has_secrets` says that one of them was encrypted. An error then leaves out Ansible's message, which may quote it.
    """
    program = shutil.which("ansible-inventory") or shutil.which("ansible-inventory", path=Path(sys.executable).parent)
    if not program:
        raise UsageError(
            f"{path} has a script or a plug-in, which needs ansible-inventory, and that is not installed. Install "
            "ansible-core, or save the output of `ansible-inventory --list` elsewhere and use that."
        )
    environment = {**os.environ, **_SETTINGS}
    # We read group_vars and host_vars ourselves, to know which values come from a vault. Ansible reads them too only
    # for a plug-in that builds on them, since it stops at a vault that it cannot open.
    if not any("use_vars_plugins" in text for text in texts):
        environment["ANSIBLE_VARS_ENABLED"] = ""
    try:
        with _in_pipes(vault.passwords) as pipes:
            passwords = [f"--vault-password-file=/dev/fd/{pipe}" for pipe in pipes]
            done = subprocess.run(
                [program, f"--inventory={path}", "--list", "--export", *passwords],
                env=environment,
                pass_fds=pipes,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT,
                check=False,
            )
    except subprocess.TimeoutExpired:
        raise UsageError(f"{path}: ansible-inventory has not ended in {_TIMEOUT} s") from None
    if done.returncode:
        said = " ".join(done.stderr[max(0, done.stderr.find("[WARNING]")) :].split())
        if has_secrets or (vault and "ANSIBLE_VARS_ENABLED" not in environment):
            said = "run it to see why; its message may quote a vault"
        raise UsageError(f"{path}: `ansible-inventory --list` has failed: {said[:800]}")
    return done.stdout


@contextmanager
def _in_pipes(passwords: Iterable[bytes]) -> Iterator[list[int]]:
    """Yield a list of file descriptors, each of a pipe that holds one password, and close them afterwards.

    That keeps the passwords out of files and out of the process list.
    """
    with ExitStack() as stack:
        pipes = []
        for password in passwords:
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            with open(writer, "wb") as file:  # noqa: PTH123
                file.write(password)
            pipes.append(reader)
        yield pipes
