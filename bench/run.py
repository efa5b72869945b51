"""What every section is given: the chosen data and peers, a server, and a report to write in."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from bench import datasets
from bench.database import SETTINGS, add_extensions
from bench.datasets import Dataset
from bench.extensions import Batchivf
from bench.report import Report
from tools.cluster import Cluster, Settings
from tools.server import Server


@contextmanager
def one_core(cluster: Cluster) -> Iterator[None]:
    """Confine this process's threads, all that they start, and new backends to one core.

    Between two virtual cores, a batch can take from one to four times as long to send.
    """
    assert cluster.process is not None
    cores, postmaster = os.sched_getaffinity(0), cluster.process.pid

    def confine(allowed: set[int]) -> None:
        for task in (postmaster, *map(int, os.listdir("/proc/self/task"))):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(task, allowed)

    confine({max(cores)})
    try:
        yield
    finally:
        confine(cores)


@dataclass(frozen=True)
class Run:
    cluster: Cluster
    report: Report
    data_names: Sequence[str] | None
    peers: Sequence[str]
    rows: int | None
    index_options: str
    rounds: int
    plot: bool
    against: str | None

    @property
    def short_rounds(self) -> int:
        """How often to repeat what is slow."""
        return min(self.rounds, 3)

    def load(self, name: str) -> Dataset:
        """Load a data set, cut short if this is a trial run."""
        data = datasets.load(name)
        return data.cut(self.rows) if self.rows else data

    def datasets(self, *defaults: str) -> Iterator[Dataset]:
        """Yield the data sets that were asked for, else the section's own, else all four."""
        return map(self.load, self.data_names or defaults or datasets.STANDARD)

    def batchivf(self, data: Dataset) -> Batchivf:
        return Batchivf(self.cluster, data, self.index_options)

    @contextmanager
    def scratch_cluster(
        self, settings: Settings | None = None, server: Server | None = None
    ) -> Iterator[Cluster]:
        """Start a throw-away cluster, for a section that changes its tables."""
        merged = {**SETTINGS, "shared_buffers": "3GB", **(settings or {})}
        with Cluster(server or self.cluster.server, merged) as cluster:
            add_extensions(cluster)
            cluster.execute("CREATE EXTENSION batchivf")
            yield cluster
