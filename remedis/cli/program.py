"""The `remedis` program. It imports only the task that is asked for, so that it starts at once."""

import gc
import sys
from collections.abc import Sequence

from remedis import __version__
from remedis.cli import catalog
from remedis.core.text import did_you_mean, hide_url_passwords, printable
from remedis.framework import registry
from remedis.output.streams import write


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `remedis` program on these words, or on those of the process, and return its exit code.

    It prints the list of tasks for --help, and the version for --version. A missing or unknown task gives 2.
    Before a task runs, it makes Python's garbage collector run less often.
    """
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["help"]:
        words[0] = "--help"
    if words[:1] in (["--dry"], ["--help"], ["-h"]) and len(words) > 1:  # Invoke's order
        words[:2] = words[1], words[0]
    name = words[0] if words else ""
    if name not in registry.BUILT_IN:  # a built-in task loads no plug-in, so none can get in its way
        warn_of_broken_plug_ins()
    if name in ("--help", "-h", ""):
        write(sys.stdout if name else sys.stderr, _overview())
        return 0 if name else 2
    if name in ("--version", "-V"):
        write(sys.stdout, f"remedis {__version__}\n")
        return 0
    if not catalog.exists(name):
        write(sys.stderr, no_such_task(name, list(catalog.summaries())))
        return 2
    gc.set_threshold(50_000)  # a batch makes thousands of tuples and no cycles
    try:
        command = catalog.load(name)
        if arguments is None:  # as a program: what has been imported lasts until the end, and need not be searched
            gc.freeze()
        return command.run(command.parse(words[1:]))
    except SystemExit as early:
        return int(early.code or 0)


def warn_of_broken_plug_ins() -> None:
    """Print a warning for each plug-in that could not be loaded."""
    for warning in registry.plug_ins().warnings:
        write(sys.stderr, f"remedis: warning: {printable(warning)}\n")


def no_such_task(name: str, known: list[str]) -> str:
    """Return the error message for an unknown task, with a hint."""
    if name.startswith("-"):
        return "remedis: name the task first, and then its flags: remedis TASK --help\n"
    shown = printable(hide_url_passwords(name))
    return f"remedis: there is no task {shown}.{did_you_mean(name, known) or ' See remedis --help.'}\n"


def _overview() -> str:
    """Return the text of `remedis --help`."""
    groups = [
        "".join([f"{purpose}:\n", *(f"  {name:<11} {summary}\n" for name, summary in tasks.items())])
        for purpose, tasks in catalog.by_purpose().items()
    ]
    tasks = "\n".join(groups)
    return (
        "usage: remedis TASK [FLAGS]\n\nRepair Redis and Valkey fleets while they serve traffic.\n\n"
        f"{tasks}\n"
        "`remedis TASK --help` shows a task's flags and an example. With --check, a task only shows its plan.\n"
    )
