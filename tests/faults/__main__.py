"""python -m tests.faults COUNT SEED: trials from that seed on, until COUNT faults have struck."""

import itertools
import sys
from collections import Counter, defaultdict
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

from tests.faults.trial import FAULTS, attempt

_AT_ONCE = 4  # trials mostly wait for servers


def main(count, first_seed):
    struck, failures, seeds = defaultdict(Counter), 0, itertools.count(first_seed)
    with ProcessPoolExecutor(_AT_ONCE) as pool:
        running = {pool.submit(attempt, next(seeds)) for _ in range(min(_AT_ONCE, count))}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for workload, faults, complaint in (future.result() for future in done):
                struck[workload] += faults
                failures += bool(complaint)
                print(complaint, end="", flush=True)
                if sum(map(Counter.total, struck.values())) < count:
                    running.add(pool.submit(attempt, next(seeds)))
    print(f"| workload | {' | '.join(FAULTS)} |\n|{' --- |' * (len(FAULTS) + 1)}")
    for workload, faults in sorted(struck.items()):
        print(f"| {workload} | {' | '.join(str(faults[fault]) for fault in FAULTS)} |")
    print(
        f"\n{sum(map(Counter.total, struck.values()))} faults in {next(seeds) - first_seed} trials; {failures} failed"
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
