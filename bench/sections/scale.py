"""How build and query time grow from the SIFT set to ten times as many, generated, rows."""

import numpy as np

from bench import datasets
from bench.database import build_index, load_table
from bench.datasets import Dataset
from bench.extensions import Batchivf, batchivf_definition
from bench.report import Target, recall_target
from bench.run import Run
from bench.sources import Floats
from bench.sweep import BATCH, Sweep, System, retime

FACTOR = 10
BUILD_MEMORY = "256MB"


def variant(descriptors: Floats, number: int) -> Floats:
    """Rearrange descriptors as if their patches were turned, mirrored or made negative.

    A descriptor is a 4 x 4 grid of histograms over 8 directions; there are 16 variants.
    """
    cells, turns = descriptors.reshape(-1, 4, 4, 8), number % 4
    cells = np.roll(np.rot90(cells, turns, (1, 2)), 2 * turns + 4 * (number // 8), axis=3)
    if number // 4 % 2:
        cells = cells[:, ::-1, :, -np.arange(8)]
    return cells.reshape(-1, 128)


def enlarged(data: Dataset) -> Dataset:
    def make() -> datasets.Arrays:
        return {"base": np.concatenate([variant(data.base, number) for number in range(FACTOR)])}

    base = datasets.cached(f"{data.name}-x{FACTOR}", make)["base"]
    return data.derive(f"x{FACTOR}", base=base, queries=data.queries[:BATCH])


def measure(run: Run) -> None:
    small = run.load("sift")
    sets, conn = [small, enlarged(small)], run.cluster.connect()
    conn.execute(f"SET maintenance_work_mem = '{BUILD_MEMORY}'")
    definition = batchivf_definition(small.metric, run.index_options)
    builds, systems = [], list[System]()
    for data in sets:
        load_table(conn, data.name, data)
        builds.append(build_index(conn, data.name, definition, reuse=False))
    for data in reversed(sets):
        systems.insert(0, Batchivf(run.cluster, data, run.index_options))
        systems[0].name = data.name
    points = retime([(system, Sweep(system).measure({})) for system in systems], run.rounds)

    rows: list[dict[str, object]] = [
        {
            "rows": len(data.base),
            "build, CPU s": build.seconds,
            "size, MB": build.size / 1e6,
            "recall": recall_target(point.recall),
            "q/s": point.qps,
        }
        for data, build, point in zip(sets, builds, points, strict=True)
    ]
    rows[1]["build time"] = Target(builds[1].seconds / builds[0].seconds, at_most=15)
    rows[1]["query time"] = Target(points[0].qps / points[1].qps, at_most=5)
    title = f"SIFT, and ten rearrangements of it; maintenance_work_mem = {BUILD_MEMORY}"
    run.report.table(title, rows)
