"""Run the benchmarks whose name holds the given word, and print their figures as Markdown."""

import pkgutil
import sys
from importlib import import_module

import benchmarks

wanted = "".join(sys.argv[1:])
print("| work | measured | target | met |\n| --- | --- | --- | --- |")
for module in pkgutil.iter_modules(benchmarks.__path__):
    if module.name == "__main__":
        continue
    for name, benchmark in vars(import_module(f"benchmarks.{module.name}")).items():
        if name.startswith("bench_") and wanted in f"{module.name}.{name}":
            for figure in benchmark():
                verdict = {True: "yes", False: "**no**", None: ""}[figure.met]
                cells = (cell.replace("|", "\\|") for cell in (figure.work, figure.measured, figure.target, verdict))
                print(f"| {' | '.join(cells)} |", flush=True)
