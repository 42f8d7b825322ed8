"""Routes: one task by each way of asking for it. All must end alike, and --check must foretell that.

A case is the task with its options, and then the quirks of the fleet that it meets.
"""

import hashlib
import json
import os
import pty
import random
import select
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import NamedTuple

import remedis as api
from remedis.framework import registry
from tests.generators.route_cases import QUIRKS, draw_options, start_world
from tests.generators.words import as_words
from tests.support.cli import finish, remedis, start

# Counts that are measurements, or that only the real run can make.
_NOT_FORETOLD = ("bytes", "process_", "_permille", "_ms", "clients", "entries", "new", "sampled_", "checks")


class Ending(NamedTuple):
    """How one route has ended."""

    code: int
    counts: dict
    servers: object
    story: str


def generate(seed):
    chance, tasks = random.Random(f"routes {seed}"), sorted(registry.summaries())
    task = tasks[seed % len(tasks)]
    return [(task, draw_options(task, chance)), *(quirk for quirk in QUIRKS if chance.random() < 0.35)]


class Bench(ExitStack):
    """Runs cases. It keeps the servers that the next case can use again."""

    fixed_items = 1

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.kept = {}

    def check(self, case):
        (task, options), *quirks = case
        expected = self._end(by_yes, task, options, quirks)
        assert expected.code != 2, f"the case is refused as bad input:\n{expected.story}"
        for route in (by_prompt, by_saved_plan, by_playbook, by_serial_playbook, by_serial_flag, by_python):
            if self._takes(route, task):
                _compare(route, self._end(route, task, options, quirks), expected)
                self.counts["routes"] += 1

    def _takes(self, route, task):
        if task in ("apply", "history"):  # a plan is the route itself, and history has no hosts
            return route in (by_prompt, by_python)
        return route is not by_saved_plan or registry.load(task).impact.name != "REPORTS"

    def _end(self, route, task, options, quirks):
        with ExitStack() as resources:
            folder = Path(tempfile.mkdtemp(prefix="routes-"))
            resources.callback(shutil.rmtree, folder)
            resources.enter_context(chdir(folder))
            world = start_world(self, resources, task, quirks)
            shared = {"inventory": str(world.inventory), "state_dir": str(folder / "state"), "duty": 100}
            options = world.prepare(options, shared)
            before = world.look()
            if route is by_yes:
                foretold = _check(task, options, shared, world, folder)
            code, document = route(task, options, shared)
            ending = Ending(code, _counts(document), world.look(), _story(document))
            if route is by_yes:
                _require_foretold(foretold, ending, task)
            self.counts["changes"] += ending.servers != before
            return ending._replace(servers=None if ending.servers == before else ending.servers)


def _words(task, options, shared):
    return [*as_words(task, options), *as_words("", shared)[1:], "--json", "--allow-touch"]


def _by_cli(*words):
    outcome = remedis(*words)
    return outcome.code, outcome.json


def by_yes(task, options, shared):
    return _by_cli(*_words(task, options, shared), "--yes")


def by_serial_flag(task, options, shared):
    return _by_cli(*_words(task, options, shared), "--yes", "--serial", 1)


def by_prompt(task, options, shared):
    ours, theirs = pty.openpty()
    os.write(ours, b"y\n")
    with os.fdopen(ours, "rb") as terminal, os.fdopen(theirs, "wb"):
        os.set_blocking(ours, False)
        process = start(*_words(task, options, shared), stdin=theirs, stderr=theirs, env={**os.environ, "TERM": "dumb"})
        while process.poll() is None and not select.select([process.stdout], [], [], 0.02)[0]:
            terminal.read()  # or a long plan would fill the terminal
        outcome = finish(process)
    return outcome.code, outcome.json


def by_saved_plan(task, options, shared):
    planned = _by_cli(*_words(task, options, shared), "--save-plan", "route.plan")
    return by_yes("apply", {"file": "route.plan"}, shared) if Path("route.plan").exists() else planned


def by_playbook(task, options, shared, **keywords):
    play = {"hosts": "all", **keywords, "tasks": [{task: options}]}
    Path("route.yml").write_text(json.dumps([play]))
    return _by_cli("play", "route.yml", *_words("", {}, shared)[1:], "--yes")


def by_serial_playbook(task, options, shared):
    return by_playbook(task, options, shared, serial=1)


def by_python(task, options, shared):
    report = api.run(registry.load(task)(**options), yes=True, allow_touch=True, **shared)
    return report.exit_code, report.to_dict()


def _check(task, options, shared, world, folder):
    before = world.look(), _files(folder)
    code, document = _by_cli(*_words(task, options, shared), "--check")
    assert world.look() == before[0], "--check has changed a server"
    assert _files(folder) == before[1], "--check has changed a file"
    return Ending(code, _counts(document), None, _story(document))


def _files(folder):
    """SQLite makes its -wal and -shm files for a reader too."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(("-wal", "-shm")))
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def _counts(document):
    counts = Counter()
    for result in document.get("results", ()):
        counts.update({name: n for name, n in result["counts"].items() if not any(p in name for p in _NOT_FORETOLD)})
    return dict(+counts)


def _story(document):
    lines = [f"  {each['host']}: {each['status']}: {each['message'][:300]}" for each in document.get("results", ())]
    return "\n".join(lines) or json.dumps(document)


def _require_foretold(foretold, ending, task):
    stories = f"--check:\n{foretold.story}\n--yes:\n{ending.story}"
    assert foretold.code == ending.code, f"--check exits {foretold.code}, and the run {ending.code}\n{stories}"
    names = ("created",) if task == "split" else ("keys", "elements", "slots", "failovers", "restarted", "nodes")
    for name in names:
        assert foretold.counts.get(name) == ending.counts.get(name), f"--check miscounts {name}\n{stories}"


def _compare(route, found, expected):
    stories = f"by_yes:\n{expected.story}\n{route.__name__}:\n{found.story}"
    assert found.code == expected.code, f"exit {found.code}, and {expected.code} with --yes\n{stories}"
    if route in (by_serial_playbook, by_serial_flag) and expected.code == 1 and expected.servers is not None:
        return  # serial stops at the first failure, as it should
    assert found.servers == expected.servers, f"the servers end otherwise\n{stories}"
    if route in (by_serial_playbook, by_serial_flag) and expected.code == 1:
        return
    if route is not by_serial_playbook or expected.servers is not None:  # each batch of hosts gets a report of its own
        assert found.counts == expected.counts, f"counts {found.counts}, and {expected.counts} with --yes\n{stories}"
