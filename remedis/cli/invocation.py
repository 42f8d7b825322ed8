"""The commands as Invoke tasks, alone or inside a team's own collection.

Invoke's parser drops whatever follows --, takes a flag for another's value, can run a task on --help, and exits
with 1 after a mistake. So our tasks' flags are read by our own parser, before any task runs, and Invoke is handed
the values. The flags of other tasks are left to Invoke.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

from invoke.collection import Collection
from invoke.context import Context
from invoke.exceptions import Exit
from invoke.main import program as invoke_program
from invoke.parser.argument import Argument
from invoke.parser.context import ParserContext
from invoke.program import Program
from invoke.tasks import Task

from remedis.cli import catalog
from remedis.cli.flags import Flag
from remedis.cli.program import no_such_task, warn_of_broken_plug_ins
from remedis.framework import registry

_VALUES = "parsed_flags"  # the one argument through which Invoke passes on what we have read
_VALUES_FLAG = "--parsed-flags"
_DROPPED = "remedis: Invoke would drop what comes after --; take the -- out"


def collection(*own_tasks: Any) -> Collection:
    """Return every remedis task, plus a project's own, which win where the names are the same."""
    namespace = Collection(*own_tasks)
    for name, summary in catalog.summaries().items():
        if name not in namespace:
            namespace.add_task(RemedisTask(name, summary))
    return namespace


class RemedisTask(Task[Any]):
    """One command. It is imported only when it runs, or when Invoke needs its flags."""

    def __init__(self, name: str, summary: str) -> None:
        """Make the Invoke task that runs the command `name`. `summary` is its line in the list of tasks."""

        def body(context: Context, /, **values: Any) -> None:
            """Run the command with the flags that our parser has read, or else with those that Invoke passes."""
            _run(name, context, json.loads(values[_VALUES]) if _VALUES in values else _by_field(values))

        body.__name__ = name
        body.__doc__ = summary
        super().__init__(body, positional=[], auto_shortflags=False)

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        """Return the task's flags as Invoke arguments.

        Under the `invoke` program, parse the command line here instead, and return one argument for all values.
        Raise Exit with 2 if the command line has `--`, since Invoke would drop what follows it.
        """
        # Invoke has no other hook between loading the tasks and parsing their flags.
        if _is_invoke_reading_tasks():
            _read_command_line(invoke_program)
            return [Argument(_VALUES_FLAG[2:], attr_name=_VALUES, default="{}")]
        if self.name in sys.argv and "--" in sys.argv and "--complete" not in sys.argv:
            raise Exit(_DROPPED, 2)
        command = catalog.load(self.name)
        return [_as_argument(flag) for flag in (*command.own_flags, *command.shared_flags)]

    def __eq__(self, other: object) -> bool:
        """Return whether `other` is a remedis task of the same name."""
        # Invoke would take tasks that share a body's code for one task.
        return isinstance(other, RemedisTask) and other.name == self.name

    def __hash__(self) -> int:
        """Return the hash of the task's name."""
        return hash(self.name)


def _run(name: str, context: Context, given: dict[str, Any]) -> None:
    """Run the remedis command `name` with the flags in `given`. Invoke's --dry turns it into a check.

    Raise Exit for an unknown option, for --dry on a command that has no check, and for a non-zero exit code.
    """
    command = catalog.load(name)
    known = {flag.field for flag in (*command.own_flags, *command.shared_flags)}
    if unknown := sorted(given.keys() - known):  # from a call in another task
        raise Exit(f"remedis: {name} has no option {unknown[0]}", 2)
    if context.config.run.dry:
        if not command.on_fleet:
            raise Exit(f"remedis: {name} has no dry run", 2)
        given = {**given, "check": True}
    if code := command.run({field: value for field, value in given.items() if value not in (None, [])}):
        raise Exit(code=code)


def _as_argument(flag: Flag) -> Argument:
    """Return a flag for Invoke's own parser, which serves completion and a team's own `Program`."""
    if flag.repeatable:
        return Argument(flag.name[2:], kind=list, help=flag.help)
    return Argument(flag.name[2:], kind=str if flag.metavar else bool, help=flag.help)


def _by_field(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values under the names of their fields, which have underscores for a flag's hyphens."""
    return {name.replace("-", "_"): value for name, value in values.items()}


def _is_invoke_reading_tasks() -> bool:
    """Return whether the `invoke` program has loaded its tasks, in order to run, list or describe them."""
    return hasattr(invoke_program, "collection") and not invoke_program.args.complete.value


def _read_command_line(program: Program) -> None:
    """Parse the flags of remedis's tasks on Invoke's command line, and replace them by their values as JSON.

    Only the first call for a program does anything. It exits after --help, and with 2 after a mistake.
    A broken plug-in gets a warning if the tasks are being listed, or one that is not built in is named.
    """
    if getattr(program, "read_by_remedis", False):
        return
    program.read_by_remedis = True  # type: ignore[attr-defined]
    root = program.collection
    words = list(program.core.unparsed)
    asked_about = program.args.help.value
    named = [root[word].name for word in (str(asked_about), *words) if _is_ours(root, word)]
    if program.args.list.value or set(named) - set(registry.BUILT_IN):
        warn_of_broken_plug_ins()
    if _is_ours(root, str(asked_about)):
        catalog.load(root[asked_about].name).parse(["--help"])
    # Where our tasks are not in a sub-collection, a misspelt task is a mistake of ours to report.
    if (
        words
        and not _is_task(root, words[0])
        and (named or any(isinstance(t, RemedisTask) for t in root.tasks.values()))
    ):
        sys.stderr.write(no_such_task(words[0], list(root.task_names)))
        raise Exit(code=2)
    program.core.unparsed = list(_rewritten(root, words))
    if _VALUES_FLAG in program.core.unparsed and "--" in program.argv:
        raise Exit(_DROPPED, 2)


def _rewritten(root: Collection, words: list[str]) -> Iterator[str]:
    """Yield the command line's words, with the flags of each of our tasks replaced by their values as JSON."""
    while words:
        name, *words = words
        yield name
        if _is_ours(root, name):
            given, words = catalog.load(root[name].name).parse_until(words, lambda word: _is_task(root, word))
            yield from (_VALUES_FLAG, json.dumps(given))
        elif _is_task(root, name):
            taken = _words_of_other_task(root[name], words, root)
            yield from words[:taken]
            words = words[taken:]


def _words_of_other_task(task: Task[Any], words: list[str], root: Collection) -> int:
    """Return how many of the first `words` are arguments of `task`, an Invoke task that is not from remedis.

    Its flags are followed one by one, since a value may be the same word as the name of a task.
    """
    parser = ParserContext(args=task.get_arguments(ignore_unknown_help=True))
    positional = [argument for argument in parser.positional_args if argument.value is None]
    takes_value = False
    for index, word in enumerate(words):
        flag = parser.flags.get(parser.flags.aliases.get(word.partition("=")[0], word.partition("=")[0]))
        if takes_value:
            takes_value = False
        elif flag:
            takes_value = flag.takes_value and not flag.optional and "=" not in word
            positional = [argument for argument in positional if argument is not flag]
        elif positional and not word.startswith("-"):
            del positional[0]
        elif _is_task(root, word):
            return index
    return len(words)


def _is_ours(root: Collection, word: str) -> bool:
    """Return whether a word names a task of remedis in an Invoke collection."""
    return _is_task(root, word) and isinstance(root[word], RemedisTask)


def _is_task(root: Collection, word: str) -> bool:
    """Return whether a word names any task in an Invoke collection."""
    try:
        return bool(word) and word in root
    except ValueError:  # it names a sub-collection that has no default task
        return False
