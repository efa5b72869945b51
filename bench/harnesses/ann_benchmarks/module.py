"""batchivf for ann-benchmarks.  BATCHIVF_DSN names a database whose harness_items it replaces."""

import os
from collections.abc import Mapping
from typing import Any

from ann_benchmarks.algorithms.base.module import BaseANN

from .table import Table

METRICS = {"angular": "cosine", "euclidean": "l2", "hamming": "hamming"}


class BatchIvf(BaseANN):
    """`options` are the index's; the one query argument is the recall to aim for."""

    def __init__(self, metric: str, options: Mapping[str, Any]) -> None:
        if metric not in METRICS:
            raise ValueError(f"unknown metric {metric!r}: the metrics are {', '.join(METRICS)}")
        if not (dsn := os.environ.get("BATCHIVF_DSN")):
            raise ValueError("set BATCHIVF_DSN to the connection string of a scratch database")
        self.table = Table(dsn, METRICS[metric])
        self.options = dict(options)
        self.recall: float | None = None
        self.results: list[list[int]] = []
        self.table.create()

    def fit(self, vectors: Any) -> None:
        self.table.insert(range(len(vectors)), vectors)
        self.table.index(self.options)

    def set_query_arguments(self, recall: float) -> None:
        self.table.set("batchivf.recall", recall)
        self.recall = recall

    def query(self, vector: Any, n: int) -> list[int]:
        return self.table.search([vector], n)[0]

    def batch_query(self, vectors: Any, n: int) -> None:
        self.results = self.table.search(vectors, n)

    def get_batch_results(self) -> list[list[int]]:
        return self.results

    def get_memory_usage(self) -> float:
        """The harness takes the growth during fit(), in kilobytes, for the index's size."""
        return self.table.index_bytes() / 1024

    def done(self) -> None:
        self.table.conn.close()

    def __str__(self) -> str:
        settings = self.options | {"recall": self.recall}
        return f"BatchIvf({', '.join(f'{name}={value}' for name, value in settings.items())})"
