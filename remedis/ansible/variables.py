"""Ansible's hosts and variables, as a fleet."""

import threading
from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import cache, partial
from typing import Any

from ansible.errors import AnsibleError

from remedis.core.documents import Unsafe
from remedis.core.errors import UsageError
from remedis.core.secrets import remember_password
from remedis.core.text import is_secret
from remedis.inventory.ansible_config import AnsibleConfig
from remedis.inventory.fleet import Fleet
from remedis.inventory.templating import Definition, Variables

_PLACE = "Ansible's variables"
_FACTS = ("inventory_hostname", "inventory_dir", "playbook_dir", "group_names")


class AnsibleFleet(Fleet):
    """The hosts of Ansible's inventory. Ansible renders each variable, when remedis first asks for it."""

    def __init__(
        self, task_vars: Mapping[str, Any], templar_of: Callable[[str], Any], defaults: Mapping[str, Any]
    ) -> None:
        """Take the hosts and groups from Ansible's `task_vars`.

        `templar_of` returns the templar for a host's name. `defaults` are used for variables that a host does not set.
        """
        self._templar_of = cache(templar_of)
        self._defaults = AnsibleConfig().variables(names_inventory=True)
        self._defaults |= {name: Definition(plain(value), _PLACE) for name, value in defaults.items() if value}
        # Jobs run in threads. Ansible's templating expects only one, and keeps its state in context variables.
        self._lock = threading.RLock()
        self._context = copy_context()
        sources = task_vars.get("ansible_inventory_sources", [])
        self.source = {"inventory": str(sources[0])} if len(sources) == 1 else {}
        self.groups = plain(task_vars["groups"])
        self.names = dict.fromkeys([*self.groups["all"], plain(task_vars["inventory_hostname"])])
        self.warnings = []
        self._selector = self.source
        self._hosts = {}

    def _variables_of(self, name: str) -> Variables:
        """Return a host's variables, each of which Ansible renders when it is first used."""
        with self._lock:
            known = self._context.run(self._templar_of, name).available_variables
        defined = {key: Definition(f"{{{{ from_ansible({key!r}) }}}}", _PLACE) for key in plain(list(known))}
        facts = {key: plain(known[key]) for key in _FACTS if known.get(key) is not None}
        return Variables(self._defaults | defined, {**facts, "from_ansible": cache(partial(self._render, name))})

    def _render(self, host: str, name: str) -> Any:
        """Have Ansible evaluate one variable of a host. Raise UsageError if it cannot."""
        with self._lock:
            templar = self._templar_of(host)
            try:
                return self._context.run(lambda: plain(templar.template(templar.available_variables[name]), name))
            except AnsibleError as error:
                cause = "" if is_secret(name) else f": {error}"  # its message may quote the value
                raise UsageError(f"Ansible cannot evaluate {name} of {host}{cause}") from None


def plain(value: Any, name: str = "") -> Any:
    """Return a value from Ansible in plain Python types, with its text marked so that it is never rendered again.

    If `name` or a key in the value suggests a password, that password is hidden in all output from now on.
    """
    if isinstance(value, Mapping):
        return {plain(key): plain(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item, name) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if is_secret(name):
        remember_password(str(value))
    return Unsafe(value)
