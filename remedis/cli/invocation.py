"""The commands as Invoke tasks.

Invoke's own parser drops whatever follows --, takes a flag for another's value, can run a task on --help,
and exits with 1 after a mistake. So a command line that names one of our tasks gets our strict reading first.
"""

import sys
from collections.abc import Sequence
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from invoke.collection import Collection
from invoke.context import Context
from invoke.exceptions import Exit
from invoke.program import Program
from invoke.tasks import Task

from remedis.cli import catalog
from remedis.cli.command import Command
from remedis.cli.program import no_such_task

_CORE_QUERIES = {"list", "complete", "version"}


def collection(*own_tasks: Any) -> Collection:
    """Every remedis task, plus a project's own."""
    namespace = Collection(*own_tasks)
    asked, words = _task_on_command_line(sys.argv)
    if asked and asked not in catalog.SUMMARIES and asked not in namespace:
        sys.stderr.write(no_such_task(asked, [*catalog.SUMMARIES, *namespace.task_names]))
        raise SystemExit(2)
    if asked not in catalog.SUMMARIES and "--" in words and catalog.SUMMARIES.keys() & words[: words.index("--")]:
        sys.stderr.write("remedis: Invoke would drop what comes after --; take the -- out\n")
        raise SystemExit(2)
    if asked in catalog.SUMMARIES:
        command = catalog.load(asked)
        namespace.add_task(_task(command, command.parse(words)))
    else:
        for name in catalog.SUMMARIES:
            namespace.add_task(_task(catalog.load(name), None))
    return namespace


def _task_on_command_line(argv: Sequence[str]) -> tuple[str, list[str]]:
    program = Path(argv[0])
    if (program.parent.name if program.name == "__main__.py" else program.stem) not in ("invoke", "inv"):
        return "", []
    core_flags = Program().initial_context.flags
    is_value = False
    for index, word in enumerate(argv[1:], 1):
        if is_value or word == "--":
            is_value = False
            continue
        first = word.partition("=")[0] if word.startswith("--") else word[:2]
        # A flag that is not Invoke's own stands where the task should, and is refused as one.
        if first not in core_flags:
            before = [flag for flag in argv[1:index] if flag in ("-h", "--help", "--dry", "--")]
            return word, [*argv[index + 1 :], *before]
        # Short flags may be run together, as in -ef FILE.
        apart = word.startswith("--") or core_flags[first].takes_value
        names = [first] if apart else [f"-{letter}" for letter in word[1:]]
        flags = [core_flags[name] for name in names if name in core_flags]
        if any(flag.name in _CORE_QUERIES for flag in flags):
            break
        is_value = flags[-1].takes_value and not flags[-1].optional and (word == first or not apart)
    return "", []


def _task(command: Command, strictly_read: dict[str, Any] | None) -> Task[Any]:
    flags = [*command.own_flags, *command.shared_flags]

    def body(context: Context, **values: Any) -> None:
        given = strictly_read
        if given is None:  # called from another task, or after one
            given = {name: value for name, value in values.items() if value is not False and value not in (None, [])}
        if context.config.run.dry:
            if not command.on_fleet:
                raise Exit(f"{command.name} has no dry run", 2)
            given = {**given, "check": True}
        if code := command.run(given):
            raise Exit(code=code)

    def parameter(name: str, default: object) -> Parameter:
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default)

    body.__name__, body.__doc__ = command.name, catalog.SUMMARIES[command.name]
    body.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter("context", Parameter.POSITIONAL_OR_KEYWORD)]
        + [parameter(flag.field, None if flag.metavar else False) for flag in flags]
    )
    # Invoke must see the positional word, or it would take it for another task's name.
    has_word = command.positional in (strictly_read or {})
    return _Task(
        body,
        help={flag.field: flag.help for flag in flags},
        iterable=[flag.field for flag in flags if flag.repeatable],
        positional=[command.positional] if command.positional and has_word else [],
        auto_shortflags=False,
    )


class _Task(Task[Any]):
    def arg_opts(self, name: str, default: Any, taken_names: set[str]) -> dict[str, Any]:
        options = super().arg_opts(name, default, taken_names)
        if name == "inventory":
            options["names"] = [*options["names"], "i"]
        return options

    def __eq__(self, other: object) -> bool:
        # Invoke would take tasks that share a body's code for one task.
        return self is other

    def __hash__(self) -> int:
        return hash(self.name)
