"""Run one generator at length, and print each failure as a small case."""

import argparse
import importlib
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.generators.networks import enter_own_network, why_no_namespaces
from tests.generators.search import try_seed


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.generators", description=__doc__)
    parser.add_argument("generator", choices=["routes", "sequences", "setups", "repairs", "rotations"])
    parser.add_argument("--seed", type=int, default=1, help="the first seed (default: 1)")
    parser.add_argument("--cases", type=int, default=100, help="how many seeds to try (default: 100)")
    parser.add_argument("--at-once", type=int, default=3, help="how many cases run at a time (default: 3)")
    parser.add_argument("--no-shrinking", action="store_true", help="print each failure as it was generated")
    parser.add_argument(
        "--namespaces", action="store_true", help="setups: each server in a network namespace; needs root"
    )
    return parser.parse_args()


def try_seeds(options, seeds):
    generator = importlib.import_module(f"tests.generators.{options.generator}")
    if options.namespaces:
        enter_own_network()
    with generator.Bench(**{"namespaces": True} if options.namespaces else {}) as bench:
        for seed in seeds:
            if report := try_seed(generator, bench, seed, shrinking=not options.no_shrinking):
                print(report, flush=True)
            bench.counts["failed" if report else "passed"] += 1
        return bench.counts


def main():
    options = parse_arguments()
    if options.namespaces and (cause := why_no_namespaces()):
        print(f"skipped: {cause}")
        return 0
    if options.generator == "repairs":
        options.namespaces = not (cause := why_no_namespaces())
        if cause:
            print(f"members are killed instead of parted: {cause}")
    seeds = range(options.seed, options.seed + options.cases)
    shares = [seeds[first :: options.at_once] for first in range(options.at_once)]
    with ProcessPoolExecutor(options.at_once) as pool:
        counts = sum(pool.map(partial(try_seeds, options), shares), Counter())
    print(f"{options.generator}: " + ", ".join(f"{number:,} {name}" for name, number in sorted(counts.items())))
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
