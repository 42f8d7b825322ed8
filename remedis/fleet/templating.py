"""Variables, rendered only when something asks for them."""

import base64
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from remedis.documents import Map, Unsafe, Vaulted, read_text
from remedis.errors import UsageError
from remedis.text import did_you_mean

if TYPE_CHECKING:
    from jinja2 import Environment

_ONE_EXPRESSION = re.compile(r"\{\{((?:(?!\{\{|\}\}).)*)\}\}", re.DOTALL)
_SCOPE = "__variables__"


class Definition(NamedTuple):
    value: Any
    place: str


def definitions(mapping: Map) -> dict[str, Definition]:
    return {name: Definition(value, mapping.place(name)) for name, value in mapping.items()}


class Variables(Mapping[str, Any]):
    """A host's variables. One that nothing uses is never evaluated, so it may be vaulted or broken."""

    def __init__(
        self, defined: Mapping[str, Definition], facts: Mapping[str, Any], encrypted: tuple[Path, ...] = ()
    ) -> None:
        self.defined = defined
        self.facts = facts  # values that are never rendered: inventory_hostname, a registered result
        self.encrypted = encrypted

    def extended(
        self, defined: Mapping[str, Definition] | None = None, facts: Mapping[str, Any] | None = None
    ) -> "Variables":
        return Variables({**self.defined, **(defined or {})}, {**self.facts, **(facts or {})}, self.encrypted)

    def __getitem__(self, name: str) -> Any:
        if name in self.facts:
            return self.facts[name]
        return self._lazily(*self.defined[name], name)

    def __contains__(self, name: object) -> bool:
        return name in self.facts or name in self.defined

    def __iter__(self) -> Iterator[str]:
        return iter({**self.defined, **self.facts})

    def __len__(self) -> int:
        return len(self.defined.keys() | self.facts.keys())

    def place(self, name: str) -> str:
        return self.defined[name].place

    def resolve(self, name: str) -> Any:
        """The variable's value, rendered all the way down; None if it is not set."""
        return self.render(*self.defined[name], name) if name in self.defined else None

    def render(self, value: Any, place: str, name: str = "this value") -> Any:
        try:
            return _plain(self._lazily(value, place, name))
        except RecursionError:
            raise UsageError(f"{place}: {name} is defined in terms of itself") from None

    def _lazily(self, value: Any, place: str, name: str) -> Any:
        if isinstance(value, Vaulted):
            raise UsageError(f"{place}: {name} is encrypted. {VAULT_CURE}")
        if isinstance(value, dict):
            return _Nested(value, lambda key: self._lazily(value[key], place, f"{name}.{key}"))
        if isinstance(value, list):
            return [self._lazily(item, place, name) for item in value]
        if not isinstance(value, str) or isinstance(value, Unsafe) or not ("{{" in value or "{%" in value):
            return value
        from jinja2 import TemplateError, TemplateSyntaxError, Undefined, UndefinedError

        try:
            result = _compile(value)({_SCOPE: self})
            if isinstance(result, Undefined):
                str(result)  # raises, with the name
            return result
        except UndefinedError as error:
            missing = re.fullmatch(r"'(\w+)' is undefined", str(error))
            hint = did_you_mean(missing[1], set(self) - {name}) if missing else ""
            if self.encrypted:
                hint += f" It may be in {self.encrypted[0]}, which is encrypted. {VAULT_CURE}"
            raise UsageError(f"{place}: {error}.{hint}") from None
        except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError, re.error) as error:
            if isinstance(error, TemplateSyntaxError) and re.search("pass|auth", name):  # its message quotes the text
                raise UsageError(f"{place}: {name} is not a valid template; mark literal text with !unsafe") from None
            raise UsageError(f"{place}: cannot evaluate {name}: {error}") from None


VAULT_CURE = (
    "remedis does not open Ansible vaults: export the value, and set the variable to "
    "\"{{ lookup('env', 'NAME') }}\", or read it from a file with lookup('file', 'PATH')."
)


class _Nested(Mapping[str, Any]):
    def __init__(self, raw: Mapping[str, Any], render: Callable[[str], Any]) -> None:
        self._raw = raw
        self._render = render

    def __getitem__(self, key: str) -> Any:
        return self._render(key if key in self._raw else str(key))

    def __iter__(self) -> Iterator[str]:
        return iter(self._raw)

    def __len__(self) -> int:
        return len(self._raw)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Iterator):
        return [_plain(item) for item in value]
    if type(value).__name__.endswith("Undefined"):
        raise UsageError(value._undefined_message)
    return value


def to_bool(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("yes", "true", "on", "1", "no", "false", "off", "0"):
        raise ValueError(f"expected yes or no, not {value!r}")
    return word in ("yes", "true", "on", "1")


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> Callable[[dict[str, Any]], Any]:
    """A text that is one expression keeps its type, as in Ansible."""
    if whole := _ONE_EXPRESSION.fullmatch(source):
        expression = whole[1].removeprefix("-").removesuffix("-")
        return _environment().compile_expression(expression, undefined_to_none=False)
    return _environment().from_string(source).render


def referenced_names(source: str) -> set[str]:
    from jinja2 import TemplateSyntaxError, meta

    try:
        return meta.find_undeclared_variables(_environment().parse(source))
    except TemplateSyntaxError as error:
        raise ValueError(error.message) from None


@functools.cache
def _environment() -> "Environment":
    from jinja2 import StrictUndefined, pass_context
    from jinja2.runtime import Context
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class LazyContext(Context):
        def resolve_or_missing(self, key: str) -> Any:
            variables = self.parent[_SCOPE]
            if key in variables and key not in self.vars:
                return variables[key]
            return super().resolve_or_missing(key)

    class FalseUndefined(StrictUndefined):
        def __bool__(self) -> bool:  # type: ignore[override]
            return False

    @pass_context
    def lookup(context: Context, plugin: str, term: str, default: str | None = None) -> Any:
        match plugin.removeprefix("ansible.builtin."):
            case "env":
                # Ansible gives '' for an unset variable, which would turn a prefix and * into every key.
                unset = FalseUndefined(hint=f"the environment variable {term} is not set, or is empty")
                return os.environ.get(term) or (unset if default is None else default)
            case "file":
                return read_text(_find_file(Path(term).expanduser(), context.parent[_SCOPE])).rstrip()
        raise ValueError(f"lookup('{plugin}') is not supported; there are lookup('env') and lookup('file')")

    def spelling(value: Any) -> Any:
        if value is None:
            raise ValueError("a variable in it has no value")
        return getattr(value, "written", value) if isinstance(value, int | float) else value

    environment = ImmutableSandboxedEnvironment(
        undefined=StrictUndefined, keep_trailing_newline=True, finalize=spelling
    )
    environment.context_class = LazyContext
    environment.globals["lookup"] = lookup
    environment.filters.update(
        bool=to_bool,
        mandatory=lambda value: value,
        ternary=lambda test, yes, no: yes if test else no,
        b64decode=lambda text: base64.b64decode(text).decode(),
        combine=lambda *mappings: {key: value for mapping in mappings for key, value in mapping.items()},
        regex_replace=lambda text, pattern, new="": re.sub(pattern, new, text),
        split=lambda text, separator=None: text.split(separator),
    )
    environment.tests.update(
        changed=lambda result: result["changed"],
        failed=lambda result: result["failed"],
        skipped=lambda result: result["skipped"],
        succeeded=lambda result: not result["failed"],
        success=lambda result: not result["failed"],
        match=lambda text, pattern: bool(re.match(pattern, text)),
        search=lambda text, pattern: bool(re.search(pattern, text)),
    )
    return environment


def _find_file(path: Path, variables: Variables) -> Path:
    folders = [Path(variables[name]) for name in ("playbook_dir", "inventory_dir") if name in variables]
    candidates = [where / path for folder in folders for where in (folder / "files", folder)]
    return next((candidate for candidate in [path, *candidates] if candidate.is_file()), path)
