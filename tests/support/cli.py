"""Running the program as a user does."""

import io
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

from remedis.cli.program import main

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def results(self):
        return {result["host"]: result for result in self.json["results"]}

    @property
    def result(self):
        """The one result that is not a skipped host's."""
        (only,) = [result for result in self.json["results"] if result["status"] != "skipped"]
        return only

    @property
    def findings(self):
        """By code."""
        return {finding["code"]: finding for result in self.json["results"] for finding in result["findings"]}


def remedis(*words):
    """Run the program in this process, which is quick. It has no terminal."""
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err):
        code = main([str(word) for word in words])
    return Outcome(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def start(*words, program=("-m", "remedis"), **options):
    """Start the program as a process of its own, to signal or to kill it."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test run in the background of a shell ignores SIGINT, and its children would inherit that.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)
    return subprocess.Popen([sys.executable, *program, *map(str, words)], **{"env": environment, **pipes, **options})


def finish(process, timeout=120):
    out, err = process.communicate(timeout=timeout)
    return Outcome(process.returncode, out, err)


def invoke(*words):
    return finish(start(*words, program=("-m", "invoke", "--write-pyc"), cwd=ROOT))


class Dialogue:
    """The program in a terminal of its own, stopped at its question."""

    def __init__(self, *words, asks=True):
        self._terminal, theirs = pty.openpty()
        environment = {**os.environ, "TERM": "dumb"}
        self._process = start(*words, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        self.plan = self._read_until("[y/N]")
        assert ("[y/N]" in self.plan) == asks, self.plan

    def answer(self, text):
        os.write(self._terminal, f"{text}\n".encode())
        return self.end()

    def end(self):
        said = self._read_until(None)
        os.close(self._terminal)
        return Outcome(self._process.wait(60), said, "")

    def _read_until(self, words):
        said = ""
        with suppress(OSError):  # the other side has closed
            while not (words and words in said) and (data := os.read(self._terminal, 2**16)):
                said += data.decode(errors="replace")
        return said
