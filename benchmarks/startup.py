"""How soon the program answers."""

import sys

from benchmarks.harness import Figure, timed


def bench_help():
    def best(*words):
        return min(timed(sys.executable, *words).seconds for _ in range(5))

    overview, task, python = best("-m", "remedis", "--help"), best("-m", "remedis", "trim", "--help"), best("-c", "")
    measured = f"{overview:.2f} s; one task's --help {task:.2f} s; an empty Python {python:.2f} s"
    yield Figure("remedis --help", measured, "about 0.25 s", overview <= 0.25)
