"""Real servers on loopback, for practice, the demo, the tests and the benchmarks."""
