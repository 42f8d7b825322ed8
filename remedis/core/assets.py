"""The templates, playbooks and example inventory that ship with remedis."""

import shlex
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def asset(name: str) -> Path:
    """Return the path of a bundled file or folder.

    A wheel carries the folders inside the package; a checkout has them beside it.
    """
    bundled = _PACKAGE / "bundled"
    return (bundled if bundled.is_dir() else _PACKAGE.parent) / name


def render(template: str, /, **values: object) -> str:
    """Return the text of a bundled Jinja2 template, rendered in a sandbox. An undefined variable is an error."""
    from jinja2 import FileSystemLoader, StrictUndefined, select_autoescape
    from jinja2.sandbox import SandboxedEnvironment

    environment = SandboxedEnvironment(
        loader=FileSystemLoader(asset("templates")),
        undefined=StrictUndefined,
        autoescape=select_autoescape(["html.j2"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["shell"] = shlex.quote
    return environment.get_template(template).render(values)
