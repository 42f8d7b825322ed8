"""Jinja2 as Ansible sets it up, in a sandbox. Jinja2 is slow to import, so this module is imported on first use."""

import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import ChainableUndefined, Environment, StrictUndefined, TemplateSyntaxError, meta, nodes, pass_context
from jinja2.lexer import Lexer
from jinja2.nativetypes import NativeCodeGenerator
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from remedis.core.documents import Unsafe, Vaulted, read_text
from remedis.core.text import HIDDEN
from remedis.inventory.filters import FILTERS, TESTS
from remedis.inventory.masking import is_masked
from remedis.inventory.template_limits import UnsetVariable, as_plain_value, metered, multiply, power
from remedis.inventory.vault import is_vault

SCOPE = "__variables__"  # the name under which a template gets its variables
_METER = "__metered__"


def _joined(output: Iterable[Any]) -> Any:
    """Return a template's output as one text. A single value keeps its type, as in Ansible.

    Raise ValueError if one of several parts is None.
    """
    if len(parts := list(output)) == 1:
        return parts[0]
    if any(part is None for part in parts):
        raise ValueError("a variable in it has no value")
    return "".join(str(as_plain_value(part) if isinstance(part, list | tuple | dict) else part) for part in parts)


@functools.lru_cache(maxsize=1024)
def compile_template(source: str) -> Callable[[dict[str, Any]], Any]:
    """Return a function that renders a template with the given variables, within the limits on its work."""
    environment = _environment()
    return environment.from_string(_meter(environment.parse(source))).render


def _meter(node: Any) -> Any:
    """Rewrite a parsed template in place so that its work counts against the limit, and return it.

    Each loop, output, call, filter and operator gets wrapped in the filter `metered`.
    """

    def visit(child: Any, repeated: bool) -> Any:
        """Rewrite a child node, and return it wrapped in the filter `metered` if its work must be counted.

        That is so for a filter, a call or an operator, and with `repeated`: for a loop's items or an output.
        """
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
    """Return the names of the variables that a template uses. Raise ValueError for a syntax error."""
    try:
        return meta.find_undeclared_variables(_meter(_environment().parse(source)))
    except TemplateSyntaxError as error:
        raise ValueError(error.message) from None


def _find_file(path: Path, variables: Any) -> Path:
    """Return the path of the file for lookup('file'), or `path` itself if none is found.

    As in Ansible, the playbook's folder is searched first, and then the inventory's, each with its folder `files`.
    """
    folders = [Path(variables.facts.get(name, ".")) for name in ("playbook_dir", "inventory_dir")]
    candidates = [where / path for folder in folders for where in (folder / "files", folder)]
    return next((candidate for candidate in candidates if candidate.is_file()), path)


class RawStringLexer(Lexer):
    """A lexer that keeps each backslash between {{ and }}, as Ansible does: '\\1' is a group, not the character 1."""

    def tokeniter(self, *arguments: Any, **named: Any) -> Iterator[tuple[int, str, str]]:
        """Yield the tokens, with the backslashes of an expression's strings doubled, so that they stay as written."""
        inside = False
        for line, kind, text in super().tokeniter(*arguments, **named):
            inside = kind == "variable_begin" or (inside and kind != "variable_end")
            yield line, kind, text.replace("\\", "\\\\") if inside and kind == "string" else text


class AnsibleEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox in which a template of one value keeps that value's type."""

    code_generator_class = NativeCodeGenerator
    concat = staticmethod(_joined)
    intercepted_binops = frozenset(["*", "**"])

    @functools.cached_property
    def lexer(self) -> Lexer:
        """The lexer that leaves backslashes in strings as Ansible does."""
        return RawStringLexer(self)


class ChainedUndefined(ChainableUndefined, StrictUndefined):
    """A missing value whose attributes are missing too, so that `a.b | default(1)` works without an a."""


class LazyContext(Context):
    """A context that looks a variable up only when a template asks for it."""

    def resolve_or_missing(self, key: str) -> Any:
        """Return a variable's value, which is rendered only now that it is used.

        A name that the template has set itself, or that the host lacks, is looked up in Jinja2's usual way.
        """
        variables = self.parent[SCOPE]
        if key in variables and key not in self.vars:
            return variables[key]
        return super().resolve_or_missing(key)


class FalseUndefined(StrictUndefined):
    """A missing value that may be tested, and not used."""

    def __bool__(self) -> bool:  # type: ignore[override]
        """Return False, where StrictUndefined would raise, so that a template can test the missing value."""
        return False


@pass_context
def _lookup(context: Context, plugin: str, term: str, default: str | None = None) -> Any:
    """Return an environment variable for lookup('env'), or a file's text for lookup('file'), decrypted if need be.

    `term` is the variable's name or the file's path. A variable that is unset or empty gives `default`, and without
    that is undefined. Raise ValueError for any other plug-in.
    While secrets are masked, an encrypted file or a variable whose name suggests a password gives stars.
    """
    match plugin.removeprefix("ansible.builtin."):
        case "env" if is_masked(term):
            return HIDDEN
        case "env":
            # Ansible gives '' for an unset variable, which would turn a prefix and * into every key.
            unset = FalseUndefined(hint=f"the environment variable {term} is not set, or is empty", exc=UnsetVariable)  # type: ignore[arg-type]
            return os.environ.get(term) or (unset if default is None else default)
        case "file":
            variables = context.parent[SCOPE]
            text = read_text(_find_file(Path(term).expanduser(), variables))
            return variables.render(Vaulted(text) if is_vault(text) else Unsafe(text), term, term).rstrip()
    raise ValueError(f"lookup('{plugin}') is not supported; there are lookup('env') and lookup('file')")


def now(utc: bool = False, fmt: str | None = None, *, at: float | None = None) -> datetime | str:
    """Return the local time, or UTC with `utc`, as a naive datetime, or as text in the strftime format `fmt`.

    This is Ansible's now(). `at` is a Unix time to use instead of the clock.
    """
    moment = datetime.fromtimestamp(at or time.time(), UTC if utc else None).replace(tzinfo=None)
    return moment.strftime(fmt) if fmt else moment


@functools.cache
def _environment() -> Environment:
    """Return the shared, sandboxed Jinja2 environment, which the first call builds.

    It has Ansible's filters and tests, `lookup` and `now`, and limits on the work that a template may cause.
    """
    environment = AnsibleEnvironment(undefined=ChainedUndefined, trim_blocks=True, optimized=False)
    environment.context_class = LazyContext
    environment.binop_table.update({"*": multiply, "**": power})
    environment.globals["lookup"] = _lookup
    environment.globals["now"] = now
    del environment.globals["lipsum"]
    environment.policies["json.dumps_kwargs"] = {"default": dict}
    # Asking for the context keeps Jinja2 from evaluating it while it compiles.
    environment.filters[_METER] = pass_context(lambda _, value: metered(value))
    environment.filters.update(FILTERS)
    environment.tests.update(TESTS)
    return environment
