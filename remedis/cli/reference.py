"""The task reference, docs/tasks.md, made from the commands."""

import sys
from collections.abc import Iterable, Sequence

from remedis.cli import catalog
from remedis.cli.flags import Flag, documentation


def reference() -> str:
    """Return the Markdown of docs/tasks.md."""
    purposes = catalog.by_purpose()
    parts = [
        "# Task reference",
        "`./run docs` makes this page from the tasks themselves. In a playbook or in Python, `--keep-last` is\n"
        "`keep_last`. Durations need a unit (`500ms`, `5s`, `30m`, `2h`, `7d`). Sizes are as in redis.conf: `1mb` is\n"
        "2^20 and `1m` is 10^6.",
        "| to | use |\n| --- | --- |\n" + "\n".join(_purpose(*each) for each in purposes.items()),
        "## Flags that tasks share",
        _table(catalog.load("hosts").shared_flags),
    ]
    for command in (catalog.load(name) for names in purposes.values() for name in names):
        parts += [f"## {command.name}", documentation(command.model), f"```sh\n{command.example}\n```"]
        parts += [_table(command.own_flags, command.positional)] if command.own_flags else []
    return "\n\n".join(parts) + "\n"


def _purpose(purpose: str, names: Iterable[str]) -> str:
    """Return one row of the overview: a purpose, and links to its tasks."""
    links = ", ".join(f"[{name}](#{name})" for name in names)
    return f"| {purpose} | {links} |"


def _table(flags: Sequence[Flag], positional: str | None = None) -> str:
    """Return a Markdown table of flags and their meanings."""
    rows = [(f"`{flag.metavar if flag.field == positional else flag.usage}`", flag.help) for flag in flags]
    cells = ((usage.replace("|", "\\|"), text.replace("*", "\\*")) for usage, text in rows)
    return "| flag | meaning |\n| --- | --- |\n" + "\n".join(f"| {usage} | {text} |" for usage, text in cells)


if __name__ == "__main__":
    sys.stdout.write(reference())
