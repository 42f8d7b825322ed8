"""The Invoke collection: every remedis task, plus those for working on remedis itself."""

import shlex
import sys

from invoke.context import Context
from invoke.tasks import task

from remedis.cli.invocation import collection

PYTHON = shlex.quote(sys.executable)
PYTEST = f"{PYTHON} -m pytest -q -n 3 --dist worksteal"


@task
def lint(context: Context) -> None:
    """Run ruff, mypy strict and import-linter."""
    context.run(f"{PYTHON} -m ruff check . run")
    context.run(f"{PYTHON} -m ruff format --check . run")
    context.run(f"{PYTHON} -m mypy")
    context.run(shlex.quote(f"{sys.prefix}/bin/lint-imports"))


@task(lint, help={"only": "Run only the tests that match this pytest -k expression."})
def test(context: Context, only: str = "") -> None:
    """Run the linters, then the tests, on one server."""
    context.run(f"{PYTEST} -k {shlex.quote(only)}")


@task(help={"only": "Run only the benchmarks whose name holds this word."})
def bench(context: Context, only: str = "") -> None:
    """Measure every figure in docs/benchmarks.md, each beside its peer."""
    context.run(f"{PYTHON} -m benchmarks {shlex.quote(only)}")


namespace = collection(lint, test, bench)
