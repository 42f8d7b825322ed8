"""Four seeded generators that look, on real servers, for the faults that nobody has thought of.

Each module has `generate(seed)`, which returns a case as a list of plain values, and `Bench.check(case)`, which raises
AssertionError. A case with some of its items left out is a case too, so a failure can be shrunk.
"""
