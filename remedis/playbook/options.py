"""The flags that choose what a playbook does."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from remedis.core.documents import parse_yaml
from remedis.core.options import File, Metavar, Options, Repeated, Text, Url, as_pairs
from remedis.inventory.templating import Definition

# Other text stays text, so that a value such as `no` or `a: b` is not taken for YAML.
_TYPED = re.compile(r"-?\d+(\.\d+)?|[Tt]rue|[Ff]alse|\[.*\]")


class PlayOptions(Options):
    """Run a playbook.

    All of it is checked, for every host, before the first step runs. A host that fails takes no part in
    later steps. If a step removes or moves data, the whole playbook needs confirming.
    """

    file: File = Field(description="The playbook.")
    var: Annotated[dict[str, Any], BeforeValidator(as_pairs), Metavar("NAME=VALUE")] = Field(
        {}, repr=False, description="A variable that wins over all others. Repeatable."
    )
    tags: Annotated[Repeated[Text], Metavar("A,B")] = Field((), description="Only the steps with one of these tags.")
    skip_tags: Annotated[Repeated[Text], Metavar("A,B")] = Field(
        (), description="Not the steps with one of these tags."
    )
    only: Text | None = Field(None, description="Only the play with this name.")
    notify: Repeated[Url] = Field((), repr=False, description="Post to this Apprise URL if the run fails. Repeatable.")

    @property
    def definitions(self) -> dict[str, Definition]:
        return {
            name: Definition(
                parse_yaml(value, Path("--var")) if isinstance(value, str) and _TYPED.fullmatch(value) else value,
                "--var",
            )
            for name, value in self.var.items()
        }


def split_tags(given: tuple[str, ...]) -> set[str]:
    return {tag.strip() for listed in given for tag in listed.split(",") if tag.strip()}
