"""The benchmark and the demo: `make bench`, `make demo`."""
