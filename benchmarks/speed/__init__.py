"""Our solvers against their peers. Run `python -m benchmarks.speed --help`."""
