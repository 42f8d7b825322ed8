"""Run each workload with each of its faults, and with all of them mixed. Print how many trials failed."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.faults.faults import FAULTS
from tests.faults.trial import MIXED, attempt
from tests.faults.workloads import WORKLOADS

_COLUMNS = [*FAULTS, MIXED]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="only this one; repeatable")
    parser.add_argument("--fault", action="append", choices=_COLUMNS, help="only this one; repeatable")
    parser.add_argument("--seed", type=int, default=1, help="the first round's seed (default: 1)")
    parser.add_argument("--rounds", type=int, default=1, help="how many seeds to try (default: 1)")
    parser.add_argument("--density", type=int, default=1, help="this many times the faults in each trial (default: 1)")
    parser.add_argument("--at-once", type=int, default=4, help="how many trials run at a time (default: 4)")
    return parser.parse_args()


def print_table(trials, failures):
    print(f"\n| failed of tried | {' | '.join(_COLUMNS)} |\n|{' --- |' * (len(_COLUMNS) + 1)}")
    for name in dict.fromkeys(name for name, _ in trials):
        cells = [f"{failures[name, fault]}/{trials[name, fault]}" if trials[name, fault] else "" for fault in _COLUMNS]
        print(f"| {name} | {' | '.join(cells)} |")


def main():
    options = parse_arguments()
    cases = [
        (name, fault, seed)
        for seed in range(options.seed, options.seed + options.rounds)
        for name in options.workload or WORKLOADS
        for fault in options.fault or _COLUMNS
        if fault == MIXED or fault in WORKLOADS[name].faults
    ]
    if not cases:
        return "None of these workloads has any of these faults."
    trials, failures, struck = Counter(), Counter(), Counter()
    with ProcessPoolExecutor(options.at_once) as pool:
        futures = [pool.submit(attempt, WORKLOADS[name], fault, seed, options.density) for name, fault, seed in cases]
        for (name, fault, _), future in zip(cases, futures, strict=True):
            verdict = future.result()
            trials[name, fault] += 1
            struck += verdict.struck
            if verdict.complaint:
                failures[name, fault] += 1
                print(verdict.complaint, flush=True)
    print_table(trials, failures)
    print(f"\n{struck.total()} faults in {trials.total()} trials; {failures.total()} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
