"""ansible.cfg, found where Ansible finds it, and the environment variables that override it."""

import configparser
import os
import stat
from pathlib import Path

from remedis.core.documents import Unsafe, read_text
from remedis.core.errors import UsageError
from remedis.inventory.templating import Definition

# The inventory variable that each setting is the default of. Where Ansible has two names, it is the one that loses.
_DEFAULTS = {
    "ansible_private_key_file": ("defaults", "private_key_file"),
    "ansible_ssh_port": ("defaults", "remote_port"),
    "ansible_become": ("privilege_escalation", "become"),
    "ansible_become_user": ("privilege_escalation", "become_user"),
}
REMOTE_USER = "remedis_remote_user"  # a login for the hosts that have ansible_connection, which implies none itself


class AnsibleConfig:
    """The few settings that remedis takes from ansible.cfg."""

    def __init__(self) -> None:
        """Find and read ansible.cfg, if there is one. Raise UsageError if it cannot be parsed."""
        self.warnings: list[str] = []
        self.path = self._find()
        self._parser = configparser.ConfigParser(inline_comment_prefixes=(";",), interpolation=None, strict=False)
        try:
            self._parser.read_string(read_text(self.path) if self.path else "")
        except configparser.Error as error:
            line = getattr(error, "lineno", None) or getattr(error, "errors", [[1]])[0][0]
            raise UsageError(f"{self.path}:{line}: expected a [section] or name = value") from None

    def get(self, name: str, section: str = "defaults") -> str:
        """Return a setting from the environment variable ANSIBLE_<NAME>, else from ansible.cfg, else ''."""
        value = os.environ.get(f"ANSIBLE_{name.upper()}") or self._parser.get(section, name, fallback="").strip()
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        return value[1:-1] if is_quoted else value

    def items(self, name: str) -> list[str]:
        """Return the parts of a setting that is a list with commas."""
        return [item.strip() for item in self.get(name).split(",") if item.strip()]

    def resolve(self, name: str, value: str) -> Path:
        """Return `value`, a path from the setting `name`, expanded. A path in ansible.cfg is relative to that file."""
        folder = self.path.parent if self.path and not os.environ.get(f"ANSIBLE_{name.upper()}") else Path()
        return folder / Path(os.path.expandvars(value)).expanduser()

    @property
    def inventories(self) -> list[Path]:
        """The paths in the setting `inventory`."""
        return [self.resolve("inventory", item) for item in self.items("inventory")]

    def variables(self, *, names_inventory: bool) -> dict[str, Definition]:
        """Return the defaults that Ansible's settings give to inventory variables, such as ansible_become.

        `names_inventory` says that Ansible's settings name the inventory in use. Only then does remote_user imply SSH.
        """
        values = {variable: self.get(name, section) for variable, (section, name) in _DEFAULTS.items()}
        values["ansible_ssh_user" if names_inventory else REMOTE_USER] = self.get("remote_user")
        if key := values["ansible_private_key_file"]:
            values["ansible_private_key_file"] = str(self.resolve("private_key_file", key))
        place = str(self.path or "the environment")
        return {variable: Definition(Unsafe(value), place) for variable, value in values.items() if value}

    def _find(self) -> Path | None:
        """Return the path of the first ansible.cfg that can be read, or None.

        The order is $ANSIBLE_CONFIG, the working folder (unless anyone can write to it), the home folder, /etc/ansible.
        An ansible.cfg that is skipped because anyone can write to its folder adds a warning.
        """
        candidates = [Path("~/.ansible.cfg").expanduser(), Path("/etc/ansible/ansible.cfg")]
        if (here := Path("ansible.cfg")).is_file():
            if Path().stat().st_mode & stat.S_IWOTH:
                self.warnings.append("ansible.cfg is ignored, as in Ansible, since anyone can write to its folder")
            else:
                candidates.insert(0, here)
        if named := os.environ.get("ANSIBLE_CONFIG"):
            path = Path(named).expanduser()
            candidates.insert(0, path / "ansible.cfg" if path.is_dir() else path)
        return next((path for path in candidates if os.access(path, os.R_OK)), None)
