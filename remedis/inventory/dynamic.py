"""Inventory scripts and plug-ins, which Ansible itself runs for us."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from remedis.core.errors import UsageError

_TIMEOUT = 300  # seconds
_PLUG_IN = re.compile(r"^[\"']?plugin[\"']?: *[\"']?\w", re.MULTILINE)


def is_dynamic(path: Path, text: str) -> bool:
    return text.startswith("#!") or (path.suffix.lower() in (".yml", ".yaml", "") and bool(_PLUG_IN.search(text)))


def list_with_ansible(path: Path) -> str:
    """As JSON. group_vars and host_vars are left to us, so that we know which values come from a vault."""
    program = shutil.which("ansible-inventory") or shutil.which("ansible-inventory", path=Path(sys.executable).parent)
    if not program:
        raise UsageError(
            f"{path} has a script or a plug-in, which needs ansible-inventory, and that is not installed. Install "
            "ansible-core, or save the output of `ansible-inventory --list` elsewhere and use that."
        )
    strict = {"ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true", "ANSIBLE_VARS_ENABLED": "", "ANSIBLE_NOCOLOR": "1"}
    try:
        done = subprocess.run(
            [program, f"--inventory={path}", "--list", "--export"],
            env={**os.environ, **strict, "LC_ALL": "C.UTF-8", "PYTHONWARNINGS": "ignore"},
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
        raise UsageError(f"{path}: `ansible-inventory --list` has failed: {said[:800]}")
    return done.stdout
