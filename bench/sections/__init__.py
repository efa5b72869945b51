"""The parts of the benchmark.  Each has a measure(run) that writes tables to run.report."""
