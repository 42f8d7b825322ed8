"""The flags that choose what a playbook does."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from remedis.core.documents import parse_yaml
from remedis.core.options import File, Metavar, Options, Repeated, Text, Url, as_pairs
from remedis.inventory.templating import Definition

# Other text stays text, so that a value such as `no` or `a: b` is not taken for YAML.
_TYPED = re.compile(r"-?\d+(\.\d+)?|[Tt]rue|[Ff]alse|\[.*\]")


def _extra_variables(given: object) -> dict[str, Any]:
    """Return the variables that --var gives. An @FILE is not read yet: it becomes the key "@FILE", with no value."""
    pairs: dict[str, Any] = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str) and item.startswith("@"):
            new = {item.removesuffix("="): ""}
        else:
            new = as_pairs(json.loads(item) if isinstance(item, str) and item.startswith("{") else item)
        # A name that is given again moves to the end, so that it wins over an @FILE in between.
        pairs = {name: value for name, value in pairs.items() if name not in new} | new
    return pairs


class PlayOptions(Options):
    """Run a playbook.

    All of it is checked, for every host, before the first step runs. A host that fails takes no part in
    later steps. If a step removes or moves data, the whole playbook needs confirming.
    """

    file: File = Field(description="The playbook.")
    var: Annotated[dict[str, Any], BeforeValidator(_extra_variables), Metavar("NAME=VALUE")] = Field(
        {}, repr=False, description="A variable that wins over all others; or @FILE, or a JSON object. Repeatable."
    )
    tags: Annotated[Repeated[Text], Metavar("A,B")] = Field((), description="Only the steps with one of these tags.")
    skip_tags: Annotated[Repeated[Text], Metavar("A,B")] = Field(
        (), description="Not the steps with one of these tags."
    )
    only: Text | None = Field(None, description="Only the play with this name.")
    notify: Repeated[Url] = Field(
        (), repr=False, description="Post to this Apprise URL if the run fails (default: $REMEDIS_NOTIFY). Repeatable."
    )

    def definitions(self, read_file: Callable[[Path], dict[str, Definition]]) -> dict[str, Definition]:
        """Return the variables that --var defines, with each @FILE read, and numbers, booleans and lists parsed."""
        defined: dict[str, Definition] = {}
        for name, value in self.var.items():
            if name.startswith("@"):
                defined |= read_file(Path(name[1:]).expanduser())
            elif isinstance(value, str) and _TYPED.fullmatch(value):
                defined[name] = Definition(parse_yaml(value, Path("--var")), "--var")
            else:
                defined[name] = Definition(value, "--var")
        return defined


def split_tags(given: tuple[str, ...]) -> set[str]:
    """Return the tags in these values, each of which may list several with commas."""
    return {tag.strip() for listed in given for tag in listed.split(",") if tag.strip()}
