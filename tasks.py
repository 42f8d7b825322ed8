"""The Invoke collection: every remedis task, plus those for working on remedis itself."""

import os
import shlex
import sys
from pathlib import Path

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.tasks import task

from remedis.cli.invocation import collection

PYTHON = shlex.quote(sys.executable)
PYTEST = f"{PYTHON} -m pytest -q"


@task
def lint(context: Context) -> None:
    """Run ruff, mypy strict and import-linter."""
    context.run(f"{PYTHON} -m ruff check . run")
    context.run(f"{PYTHON} -m ruff format --check . run")
    context.run(f"{PYTHON} -m mypy")
    context.run(shlex.quote(f"{sys.prefix}/bin/lint-imports"))


@task(
    help={
        "only": "Run only this file or folder, or the tests that match this pytest -k expression. No linter runs.",
        "slow": "Run the slow tests in place of the linters and the others.",
    }
)
def test(context: Context, only: str = "", slow: bool = False) -> None:
    """Run the linters, then the tests that are not slow, on one server."""
    if only:
        _pytest(context, "-m", "not platform", *([only] if Path(only.partition("::")[0]).exists() else ["-k", only]))
    elif slow:
        _pytest(context, "-m", "slow and not platform")
    else:
        lint(context)
        _pytest(context, "-m", "not slow and not platform")


@task(
    help={
        "skip": "Leave out this version, such as redis-7.4.",
        "shared": "Share the tests out, so that each runs on one of the versions.",
    },
    auto_shortflags=False,
)
def matrix(context: Context, skip: str = "", shared: bool = False) -> None:
    """Run the tests that depend on the server on Redis 6.2, 7.0, 7.4 and 8.8, and Valkey 9.1."""
    servers = [server for server in os.environ["REMEDIS_MATRIX"].split(os.pathsep) if not (skip and skip in server)]
    for number, server in enumerate(servers):
        context.run(f"{shlex.quote(server)} --version")
        share = [f"--share={number + 1}/{len(servers)}"] if shared else []
        _pytest(context, "-m", "not no_server and not any_server and not platform", *share, REMEDIS_SERVER=server)


@task
def platforms(context: Context) -> None:
    """Run the tests that need Kubernetes, Kvrocks, twemproxy, HAProxy or node_exporter."""
    context.run(f"{PYTEST} -n 2 -m platform tests/platforms")


@task(
    help={
        "only": "Run only this one: harness, routes, sequences, setups, namespaces, repairs or rotations.",
        "rounds": "This many times the cases.",
        "seed": "The first seed.",
        "density": "For the harness: this many times the faults.",
    }
)
def faults(context: Context, only: str = "", rounds: int = 1, seed: int = 1, density: int = 1) -> None:
    """Run the fault harness and the generators at length."""
    commands = {
        "harness": f"tests.faults --rounds {rounds:d} --density {density:d}",
        "routes": f"tests.generators routes --cases {200 * rounds:d}",
        "sequences": f"tests.generators sequences --cases {2000 * rounds:d}",
        "setups": f"tests.generators setups --cases {500 * rounds:d} --at-once 6",
        "namespaces": f"tests.generators setups --namespaces --cases {50 * rounds:d}",
        "repairs": f"tests.generators repairs --cases {300 * rounds:d} --at-once 5",
        "rotations": f"tests.generators rotations --cases {100 * rounds:d}",
    }
    if only and only not in commands:
        raise Exit(f"--only takes one of {', '.join(commands)}", 2)
    for name in [only] if only else commands:
        context.run(f"{PYTHON} -m {commands[name]} --seed {seed:d}")


@task
def docs(context: Context) -> None:
    """Write the task reference and the playbooks' schema, which are made from the operations."""
    context.run(f"{PYTHON} -m remedis.cli.reference > docs/tasks.md")
    context.run(f"{PYTHON} -m remedis schema > playbooks/schema.json")


@task(help={"only": "Run only the benchmarks whose name holds this word."})
def bench(context: Context, only: str = "") -> None:
    """Measure every figure in docs/benchmarks.md, each beside its peer."""
    context.run(f"{PYTHON} -m benchmarks {shlex.quote(only)}")


def _pytest(context: Context, *arguments: str, **environment: str) -> None:
    # Most tests wait for servers, so more of them than there are cores run at once.
    # Many start a Python of their own, which must not compile the package anew.
    environment["PYTHONDONTWRITEBYTECODE"] = ""
    context.run(f"{PYTEST} -n 5 --dist worksteal {shlex.join(arguments)}", env=environment)


namespace = collection(lint, test, matrix, platforms, faults, docs, bench)
