"""Variables, rendered only when something asks for them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from remedis.core.documents import Constants, Map, Unsafe, Vaulted
from remedis.core.errors import MissingEnvironment, UsageError
from remedis.core.secrets import hide_secrets, remember_password, remember_secret
from remedis.core.text import HIDDEN, did_you_mean, is_secret
from remedis.inventory.masking import is_masked, is_masking
from remedis.inventory.template_limits import MAX_WORK, TooCostly, UnsetVariable, as_plain_value, spend, work_left
from remedis.inventory.vault import NO_PASSWORD, Vault

_TEMPLATE_WORK = 20  # what it costs to start on a template
_LONGEST_PORT = 5  # digits; so short a number is a setting, and hiding it would spoil other numbers
_MISTAKES = (ArithmeticError, AssertionError, AttributeError, LookupError, SyntaxError, TypeError, ValueError, re.error)


class Definition(NamedTuple):
    """A variable's value as it was written, and the file and line."""

    value: Any
    place: str


@dataclass(frozen=True)
class Secret:
    """A value from a vault."""

    value: Any


@dataclass(frozen=True)
class RenderedValue:
    """A value that has been rendered already, and how it looks with its secrets hidden."""

    value: Any
    shown: Any

    def as_seen_under(self, name: str) -> Any:
        """Return the value that a template gets for the variable `name`.

        While secrets are masked, those in the value are stars. All of it is stars if `name` suggests a password.
        """
        if is_masked(name):
            return HIDDEN
        return self.shown if is_masking() else self.value


class ValueNotKnown(Exception):
    """The value depends on a step that has not run so far."""


class MaybeDefined:
    """A stand-in for a variable that a step may or may not have set by then."""


def _without_passwords(value: Any) -> Any:
    """Return a dict with stars for the values under secret names, while secrets are masked. Leave other values."""
    if not isinstance(value, dict):
        return value
    return {name: HIDDEN if is_masked(str(name)) else _without_passwords(item) for name, item in value.items()}


def definitions(mapping: Map) -> dict[str, Definition]:
    """Return {name: Definition} for a mapping's variables: each unrendered value, with its file and line."""
    return {name: Definition(value, mapping.place(name)) for name, value in mapping.items()}


class Variables(Mapping[str, Any]):
    """A host's variables. One that nothing uses is never evaluated, so it may be vaulted or broken."""

    def __init__(
        self,
        defined: Mapping[str, Definition],
        facts: Mapping[str, Any],
        encrypted: tuple[Path, ...] = (),
        vault: Vault | None = None,
    ) -> None:
        """Hold the variables. `facts` win and are never rendered; `encrypted` lists files that no password opened."""
        self.defined = defined
        self.facts = facts  # values that are never rendered: inventory_hostname, a registered result
        self.encrypted = encrypted  # files that were left closed, for want of a password
        self.vault = vault or Vault()

    def extended(
        self, defined: Mapping[str, Definition] | None = None, facts: Mapping[str, Any] | None = None
    ) -> "Variables":
        """Return a copy with more variables, which replace those of the same names.

        `defined` values are rendered when they are used. `facts` are never rendered, and win over all `defined` values.
        """
        return Variables(
            {**self.defined, **(defined or {})}, {**self.facts, **(facts or {})}, self.encrypted, self.vault
        )

    def __getitem__(self, name: str) -> Any:
        """Return a fact as it is, or a variable's rendered value.

        While templates are rendered for display, the passwords in the loop's `item` are stars.
        """
        if name in self.facts:
            return _without_passwords(self.facts[name]) if name == "item" and is_masking() else self.facts[name]
        return self._lazily(*self.defined[name], name)

    def __contains__(self, name: object) -> bool:
        """Return whether a variable or a fact has this name, without rendering it."""
        return name in self.facts or name in self.defined

    def __iter__(self) -> Iterator[str]:
        """Yield the names of all variables and facts, except `hostvars`."""
        return (name for name in {**self.defined, **self.facts} if name != "hostvars")  # which holds itself

    def __len__(self) -> int:
        """Return the number of variables and facts, without `hostvars`."""
        return sum(1 for _ in self)

    def place(self, name: str) -> str:
        """Return the file and the line where a variable was set."""
        return self.defined[name].place

    def resolve(self, name: str) -> Any:
        """Return a variable's value with all its templates rendered, or None if it is not set or is only a fact."""
        return self.render(*self.defined[name], name) if name in self.defined else None

    def render(self, value: Any, place: str, name: str = "this value") -> Any:
        """Return a value with all its templates rendered. `place` and `name` are for the message of an error.

        Raise UsageError if a template is invalid, refers to itself, or passes the limit on work.
        """
        outer = work_left.set(MAX_WORK)
        try:
            return as_plain_value(self._lazily(value, place, name))
        except RecursionError:
            raise UsageError(f"{place}: {name} is defined in terms of itself, or nested too deeply") from None
        except (TooCostly, MemoryError):
            raise UsageError(f"{place}: {name} takes more than the limit of {MAX_WORK:,} steps to evaluate") from None
        finally:
            work_left.reset(outer)

    def _lazily(self, value: Any, place: str, name: str) -> Any:
        """Return a value with its templates rendered. The values of a mapping are rendered only when they are read.

        A vaulted value is decrypted. Plain text whose `name` suggests a password is registered, so that output hides
        it. While secrets are masked, both give stars. Raise ValueNotKnown for a MaybeDefined value.
        """
        if isinstance(value, MaybeDefined):
            raise ValueNotKnown
        if isinstance(value, RenderedValue):
            return value.as_seen_under(name)
        if isinstance(value, Vaulted | Secret):
            return HIDDEN if is_masking() else self._reveal(value, f"{place}: {name}")
        if value and not isinstance(value, bool | dict | list) and is_masked(name):
            return HIDDEN
        if isinstance(value, str) and "{" not in value and is_secret(name):
            remember_password(value)
        if isinstance(value, dict):
            return _Nested(value, lambda key: self._lazily(value[key], place, f"{name}.{key}"))
        if isinstance(value, list) and (is_secret(name) or not isinstance(value, Constants)):
            spend(len(value))
            return [self._lazily(item, place, name) for item in value]
        if not isinstance(value, str) or isinstance(value, Unsafe) or not ("{{" in value or "{%" in value):
            return value
        return self._evaluate(value, place, name)

    def _reveal(self, value: Vaulted | Secret, what: str) -> Any:
        """Return a secret's plain value, and remember it so that no output shows it. `what` names it in an error.

        A number of up to five digits, such as a port, is not hidden.
        """
        plain = self.vault.open(value.text, what) if isinstance(value, Vaulted) else value.value
        if isinstance(plain, str) or len(str(plain)) > _LONGEST_PORT:
            remember_secret(str(plain))
        return plain

    def _evaluate(self, value: str, place: str, name: str) -> Any:
        """Render one Jinja2 template with these variables. Turn a mistake in it into a UsageError with its place."""
        from jinja2 import TemplateError, TemplateSyntaxError, Undefined, UndefinedError

        from remedis.inventory.jinja import SCOPE, compile_template

        try:
            spend(_TEMPLATE_WORK)
            result = compile_template(value)({SCOPE: self})
            if isinstance(result, Undefined):
                str(result)  # raises, with the name
            # Jinja2 drops a last line break, which Ansible puts back on text.
            lost = isinstance(result, str) and value.endswith("\n") and not result.endswith("\n")
            return result + "\n" if lost else result
        except UnsetVariable as error:
            raise MissingEnvironment(f"{place}: {error}.") from None
        except UndefinedError as error:
            missing = re.fullmatch(r"'(\w+)' is undefined", str(error))
            hint = did_you_mean(missing[1], set(self) - {name}) if missing else ""
            if self.encrypted:
                hint += f" It may be in {self.encrypted[0]}, which is encrypted. {NO_PASSWORD}"
            raise UsageError(f"{place}: {error}.{hint}") from None
        except (TemplateError, *_MISTAKES) as error:
            if isinstance(error, TemplateSyntaxError) and is_secret(name):  # its message quotes the text
                raise UsageError(f"{place}: {name} is not a valid template; mark literal text with !unsafe") from None
            raise UsageError(hide_secrets(f"{place}: cannot evaluate {name}: {error}")) from None


class HostVars(Mapping[str, Variables]):
    """Ansible's `hostvars`: each host's variables, gathered when they are asked for."""

    def __init__(
        self, names: Collection[str], variables_of: Callable[[str], Variables], unlisted: Collection[str] = ()
    ) -> None:
        """Offer the hosts in `names`. Those in `unlisted` are found by name, but left out of a loop over all."""
        self._names = names
        self._variables_of = variables_of
        self._unlisted = unlisted  # found by name, and left out of a loop over all hosts

    def __getitem__(self, name: str) -> Variables:
        """Return the variables of the host `name`, listed or not. Raise KeyError for an unknown host."""
        if name not in self._names and name not in self._unlisted:
            raise KeyError(name)
        return self._variables_of(name)

    def __iter__(self) -> Iterator[str]:
        """Iterate over the hosts' names, without the unlisted ones."""
        return iter(self._names)

    def __len__(self) -> int:
        """Return the number of hosts, without the unlisted ones."""
        return len(self._names)


class _Nested(Mapping[str, Any]):
    """A mapping whose values are rendered when they are read."""

    def __init__(self, raw: Mapping[str, Any], render: Callable[[str], Any]) -> None:
        """Wrap the unrendered mapping `raw`. `render` takes a key, and returns its rendered value."""
        self._raw = raw
        self._render = render

    def __getitem__(self, key: str) -> Any:
        """Return the rendered value of a key. A key that is missing, such as a number, is tried as text."""
        return self._render(key if key in self._raw else str(key))

    def __iter__(self) -> Iterator[str]:
        return iter(self._raw)

    def __len__(self) -> int:
        return len(self._raw)

    def __repr__(self) -> str:
        """Return the text of a plain dict with all the values rendered."""
        return repr(as_plain_value(self))
