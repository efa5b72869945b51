"""To be copied into ann-benchmarks, as ann_benchmarks/algorithms/batchivf."""
