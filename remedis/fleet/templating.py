"""Variables, rendered only when something asks for them."""

import base64
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from remedis.documents import CHARACTERS_PER_VALUE, Constants, Map, Unsafe, Vaulted, read_text
from remedis.errors import UsageError
from remedis.text import did_you_mean

if TYPE_CHECKING:
    from jinja2 import Environment

MAX_WORK = 2_000_000  # for one value: turns of loops, and items that filters, calls and operators make
_TEMPLATE_WORK = 20  # what it costs to start on a template
_MAX_BITS = 2**14  # of a whole number
_MISTAKES = (ArithmeticError, AssertionError, AttributeError, LookupError, SyntaxError, TypeError, ValueError, re.error)
_SCOPE = "__variables__"
_METER = "__metered__"

_work_left: ContextVar[int] = ContextVar("work_left", default=MAX_WORK)


class _TooCostly(Exception):
    pass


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
        outer = _work_left.set(MAX_WORK)
        try:
            return _plain(self._lazily(value, place, name))
        except RecursionError:
            raise UsageError(f"{place}: {name} is defined in terms of itself, or nested too deeply") from None
        except (_TooCostly, MemoryError):
            raise UsageError(f"{place}: {name} takes more than the limit of {MAX_WORK:,} steps to evaluate") from None
        finally:
            _work_left.reset(outer)

    def _lazily(self, value: Any, place: str, name: str) -> Any:
        if isinstance(value, Vaulted):
            raise UsageError(f"{place}: {name} is encrypted. {VAULT_CURE}")
        if isinstance(value, dict):
            return _Nested(value, lambda key: self._lazily(value[key], place, f"{name}.{key}"))
        if isinstance(value, list) and not isinstance(value, Constants):
            _spend(len(value))
            return [self._lazily(item, place, name) for item in value]
        if not isinstance(value, str) or isinstance(value, Unsafe) or not ("{{" in value or "{%" in value):
            return value
        from jinja2 import TemplateError, TemplateSyntaxError, Undefined, UndefinedError

        try:
            _spend(_TEMPLATE_WORK)
            result = _compile(value)({_SCOPE: self})
            if isinstance(result, Undefined):
                str(result)  # raises, with the name
            # Jinja2 drops a last line break, which Ansible puts back on text.
            lost = isinstance(result, str) and value.endswith("\n") and not result.endswith("\n")
            return result + "\n" if lost else result
        except UndefinedError as error:
            missing = re.fullmatch(r"'(\w+)' is undefined", str(error))
            hint = did_you_mean(missing[1], set(self) - {name}) if missing else ""
            if self.encrypted:
                hint += f" It may be in {self.encrypted[0]}, which is encrypted. {VAULT_CURE}"
            raise UsageError(f"{place}: {error}.{hint}") from None
        except (TemplateError, *_MISTAKES) as error:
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

    def __repr__(self) -> str:
        return repr(_plain(self))


def _spend(work: int) -> None:
    _work_left.set(left := _work_left.get() - work)
    if left < 0:
        raise _TooCostly


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value) // CHARACTERS_PER_VALUE
    return len(value) if isinstance(value, list | tuple | range | dict) else 0


def _metered(value: Any) -> Any:
    """As in Ansible, what a filter yields becomes a list: else `not (names | select)` would never hold."""
    if isinstance(value, Iterator | MappingView):
        value = list(islice(cast("Iterable[Any]", value), _work_left.get() + 1))
    _spend(MAX_WORK + 1 if isinstance(value, int) and value.bit_length() > _MAX_BITS else 1 + _size(value))
    return value


def _multiply(left: Any, right: Any) -> Any:
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, str | list | tuple) and isinstance(times, int):
            items = len(repeated) * times
            if items > MAX_WORK * (CHARACTERS_PER_VALUE if isinstance(repeated, str) else 1):
                raise _TooCostly
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and (base.bit_length() - 1) * exponent > _MAX_BITS:
        raise _TooCostly
    return base**exponent


def _plain(value: Any) -> Any:
    _spend(1 + _size(value) if isinstance(value, str) else 1)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | Iterator):
        return [_plain(item) for item in value]
    if type(value).__name__.endswith("Undefined"):
        raise UsageError(value._undefined_message)
    return value


def _joined(output: Iterable[Any]) -> Any:
    """A template that puts out one value keeps its type, as in Ansible."""
    if len(parts := list(output)) == 1:
        return parts[0]
    if any(part is None for part in parts):
        raise ValueError("a variable in it has no value")
    return "".join(str(_plain(part) if isinstance(part, list | tuple | dict) else part) for part in parts)


def to_bool(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("yes", "true", "on", "1", "no", "false", "off", "0"):
        raise ValueError(f"expected yes or no, not {value!r}")
    return word in ("yes", "true", "on", "1")


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> Callable[[dict[str, Any]], Any]:
    environment = _environment()
    return environment.from_string(_meter(environment.parse(source))).render


def _meter(node: Any) -> Any:
    """Pass whatever can grow or repeat through `_metered`."""
    from jinja2 import nodes

    def visit(child: Any, repeated: bool) -> Any:
        if not isinstance(child, nodes.Node):
            return child
        child = _meter(child)
        grows = isinstance(child, nodes.Filter | nodes.Call | nodes.Concat | nodes.BinExpr)
        # The call of a {% call %} block and the filter of a {% filter %} block must stay what they are.
        if (grows or repeated) and not isinstance(node, nodes.CallBlock | nodes.FilterBlock):
            return nodes.Filter(child, _METER, [], [], None, None, lineno=child.lineno, environment=child.environment)
        return child

    for name, field in node.iter_fields():
        repeated = name == "iter" or isinstance(node, nodes.Output)
        children = [visit(child, repeated) for child in field] if isinstance(field, list) else visit(field, repeated)
        setattr(node, name, children)
    return node


def referenced_names(source: str) -> set[str]:
    from jinja2 import TemplateSyntaxError, meta

    try:
        return meta.find_undeclared_variables(_meter(_environment().parse(source)))
    except TemplateSyntaxError as error:
        raise ValueError(error.message) from None


@functools.cache
def _environment() -> "Environment":
    from jinja2 import ChainableUndefined, StrictUndefined, pass_context
    from jinja2.lexer import Lexer
    from jinja2.nativetypes import NativeCodeGenerator
    from jinja2.runtime import Context
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class RawStringLexer(Lexer):
        """As in Ansible, a backslash between {{ and }} stands for itself: '\\1' is a group, not the character 1."""

        def tokeniter(self, *arguments: Any, **named: Any) -> Iterator[tuple[int, str, str]]:
            inside = False
            for line, kind, text in super().tokeniter(*arguments, **named):
                inside = kind == "variable_begin" or (inside and kind != "variable_end")
                yield line, kind, text.replace("\\", "\\\\") if inside and kind == "string" else text

    class AnsibleEnvironment(ImmutableSandboxedEnvironment):
        code_generator_class = NativeCodeGenerator
        concat = staticmethod(_joined)
        intercepted_binops = frozenset(["*", "**"])

        @functools.cached_property
        def lexer(self) -> Lexer:
            return RawStringLexer(self)

    class ChainedUndefined(ChainableUndefined, StrictUndefined):
        """So that `a.b | default(1)` holds without an a."""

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

    def mandatory(value: Any, msg: str | None = None) -> Any:
        if isinstance(value, StrictUndefined):
            raise ValueError(msg or value._undefined_message)
        return value

    environment = AnsibleEnvironment(undefined=ChainedUndefined, trim_blocks=True, optimized=False)
    environment.context_class = LazyContext
    environment.binop_table.update({"*": _multiply, "**": _power})
    environment.globals["lookup"] = lookup
    del environment.globals["lipsum"]
    environment.policies["json.dumps_kwargs"] = {"default": dict}
    # Asking for the context keeps Jinja2 from evaluating it while it compiles.
    environment.filters[_METER] = pass_context(lambda _, value: _metered(value))
    environment.filters.update(
        bool=to_bool,
        mandatory=mandatory,
        ternary=lambda test, yes, no, none=None: none if test is None and none is not None else yes if test else no,
        b64decode=lambda text: base64.b64decode(text).decode(),
        combine=_combine,
        regex_replace=lambda text, pattern, new="": re.sub(pattern, new, str(text)),
        split=lambda text, separator=None, most=-1: text.split(separator, most),
    )
    environment.tests.update(
        changed=lambda result: result["changed"],
        failed=lambda result: result["failed"],
        skipped=lambda result: result["skipped"],
        succeeded=lambda result: not result["failed"],
        success=lambda result: not result["failed"],
        match=lambda text, pattern: bool(re.match(pattern, str(text))),
        search=lambda text, pattern: bool(re.search(pattern, str(text))),
    )
    return environment


def _combine(*given: Any, recursive: bool = False) -> dict[str, Any]:
    combined: dict[str, Any] = {}
    for mapping in (each for one in given for each in (one if isinstance(one, list) else [one])):
        for key, value in mapping.items():
            both = recursive and isinstance(value, Mapping) and isinstance(combined.get(key), Mapping)
            combined[key] = _combine(combined[key], value, recursive=True) if both else value
    return combined


def _find_file(path: Path, variables: Variables) -> Path:
    """As in Ansible, a file beside the playbook wins over one in the working folder."""
    folders = [Path(variables.facts.get(name, ".")) for name in ("playbook_dir", "inventory_dir")]
    candidates = [where / path for folder in folders for where in (folder / "files", folder)]
    return next((candidate for candidate in candidates if candidate.is_file()), path)
