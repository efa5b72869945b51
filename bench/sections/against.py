"""The headline's figures for batchivf, from this tree and from another revision, side by side."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from bench.extensions import Batchivf
from bench.report import Row
from bench.run import Run
from bench.sections.lateral import count_self_join
from bench.sources import Floats, Ints
from bench.sweep import BATCH, K, Setting, Sweep, interleave, seconds
from tools.package import unpacked, write_archive

LEVEL = 0.95
SINGLES = 200


@dataclass(frozen=True)
class Trial:
    """A search of some queries.  Of a side's several, the fastest counts."""

    search: Callable[[Floats], Ints]
    queries: Floats
    setting: Setting

    def __call__(self) -> Ints:
        return self.search(self.queries)


def batches(system: Batchivf, settings: list[Setting]) -> list[Trial]:
    return [Trial(system.prepare(each), system.data.queries[:BATCH], each) for each in settings]


def by_default(system: Batchivf) -> list[Trial]:
    return batches(system, [{}])


def swept(system: Batchivf) -> list[Trial]:
    return batches(system, [point.setting for point in Sweep(system).fastest(LEVEL)])


def in_plain_sql(system: Batchivf) -> list[Trial]:
    nearest = partial(system.client.nearest, system.table, system.data.metric)

    def search(queries: Floats) -> Ints:
        return np.array([nearest(query, K, "_float4") for query in queries])

    return [Trial(search, system.data.queries[:SINGLES], {})]


MEASUREMENTS = {
    f"batches of {BATCH:,}, no settings": by_default,
    f"batches of {BATCH:,}, best setting for recall {LEVEL}": swept,
    "one query in plain SQL, no settings": in_plain_sql,
}


def compare(systems: Mapping[str, Batchivf], measurement: str, rounds: int) -> Row:
    """Time the first system against the second."""
    trials = {
        (side, number): trial
        for side, system in systems.items()
        for number, trial in enumerate(MEASUREMENTS[measurement](system))
    }
    found = {key: trial() for key, trial in trials.items()}
    times = interleave(trials, rounds, median)
    row: dict[str, object] = {"measurement": measurement}
    speeds = []
    for side, system in systems.items():
        best = min((key for key in times if key[0] == side), key=times.__getitem__)
        speeds.append(len(trials[best].queries) / times[best])
        row[f"{side}, q/s"] = speeds[-1]
        row[f"{side}, recall"] = system.data.truth.recall(found[best], K)
        row[f"{side}, setting"] = ", ".join(f"{n} {v}" for n, v in trials[best].setting.items())
    return row | {"ratio of speeds": f"{speeds[0] / speeds[1]:.2f}x"}


def cost_row(side: str, system: Batchivf) -> Row:
    return {
        "side": side,
        "build, CPU s": system.cost.seconds,
        "size, MB": system.cost.size / 1e6,
        "self-join, s": seconds(partial(count_self_join, system.client, system)),
    }


def measure(run: Run) -> None:
    assert run.against
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "source.tar")
        write_archive(run.against, archive)
        with unpacked(run.cluster.server, archive) as other:
            other.install()
            for data in run.datasets():
                with run.scratch_cluster() as here, run.scratch_cluster(server=other) as there:
                    systems = {
                        "this tree": Batchivf(here, data, run.index_options),
                        run.against: Batchivf(there, data),
                    }
                    rows = [compare(systems, name, run.rounds) for name in MEASUREMENTS]
                    costs = [cost_row(side, system) for side, system in systems.items()]
                run.report.table(f"{data.name}: medians of {run.rounds} rounds", rows)
                run.report.table(f"{data.name}: the index, and one self-join", costs)
