"""Whether a recall that is asked for, or left to the default, is met without tuning."""

import numpy as np

from bench import datasets
from bench.datasets import Dataset
from bench.extensions import Batchivf
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sweep import K, Setting
from bench.truth import Truth, count_within

# Arguments, and how many queries to try them on.
CASES: list[tuple[Setting, int]] = [
    ({}, 10_000),
    ({"recall": 0.9}, 5000),
    ({"recall": 0.99}, 3000),
    ({"k": 1}, 5000),
    ({"k": 100}, 1000),
    ({"k": 1000}, 200),
]
CALIBRATION_QUERIES = 1000
RANGE_QUERIES = 500


def recall_of(ours: Batchivf, setting: Setting, count: int) -> float:
    data, k = ours.data, int(setting.get("k", K))
    if k > data.truth.ids.shape[1]:
        data = data.derive(f"top{k}", queries=data.queries[:count], depth=k)
    return data.truth.recall(ours.prepare(setting)(data.queries[:count]), k)


def target_row(ours: Batchivf) -> Row:
    row: dict[str, object] = {"data": f"{ours.data.name}, {ours.data.metric}"}
    for setting, count in CASES:
        label = ", ".join(f"{name} => {value}" for name, value in setting.items()) or "defaults"
        wanted = float(setting.get("recall", 0.95))
        row[label] = recall_target(
            recall_of(ours, setting, count), wanted, None if setting else 0.975
        )
    return row


def range_row(ours: Batchivf) -> Row:
    """Ask for every row within the distance at which the median query has ten."""
    data, queries = ours.data, ours.data.queries[:RANGE_QUERIES]
    radius = float(np.median(data.truth.distances[:, K - 1]))
    answer = ours.client.search(ours.table, queries, {"k": None, "max_distance": radius})
    pairs = Truth.of_ids(
        data.base, queries[answer.query_index - 1], data.metric, answer.ids[:, None]
    )
    outside = int((pairs.distances > radius + 1e-5 * abs(radius)).sum())
    total = count_within(data.base, queries, data.metric, radius)
    return {
        "data": data.name,
        "max_distance": radius,
        "pairs in range": total,
        "share found": recall_target((len(answer.ids) - outside) / total),
        "returned from outside": Target(outside, at_most=0, unit=""),
    }


def varied_norms(data: Dataset) -> Dataset:
    """Scale rows so that their norms vary a thousandfold, for inner product."""
    scales = 10 ** np.random.default_rng(0).uniform(0, 3, (len(data.base), 1))
    return data.derive("norms", base=data.base * scales.astype(np.float32), metric="ip")


def unlike_row(run: Run, glosses: Dataset) -> Row:
    words = datasets.head_words()
    data = glosses.derive("words", queries=words[CALIBRATION_QUERIES:])
    with run.scratch_cluster() as cluster:
        ours = Batchivf(cluster, data, run.index_options)
        before = recall_of(ours, {}, 5000)
        sample = [f"{ours.table}_index", words[:CALIBRATION_QUERIES]]
        ours.client.conn.execute("SELECT batchivf_calibrate(%s, %s)", sample)
        after = recall_target(recall_of(ours, {}, 5000))
    return {
        "queries": "head words against glosses",
        "before": recall_target(before, 0.93),
        "calibrated": after,
    }


def measure(run: Run) -> None:
    systems = [run.batchivf(data) for data in run.datasets()]
    glosses = [ours.data for ours in systems if ours.data.name.startswith("wordnet")]
    scaled = [run.batchivf(varied_norms(data)) for data in glosses]
    run.report.table("Mean recall on held-out queries", [*map(target_row, systems + scaled)])
    run.report.table("Range search", [*map(range_row, systems)])
    for data in glosses:
        run.report.table("Recall@10 for queries unlike the rows", [unlike_row(run, data)])
