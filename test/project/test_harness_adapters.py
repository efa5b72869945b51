"""The adapters under bench/harnesses.  Neither harness is among the tests' requirements."""

import json
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from bench.harnesses.ann_benchmarks.table import Table
from tools.cache import SOURCE
from tools.vectors import clustered


def true_ids(rows, queries, k, metric="euclidean"):
    if metric == "angular":
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return np.argsort(np.linalg.norm(queries[:, None] - rows, axis=2))[:, :k].tolist()


@pytest.mark.parametrize("metric", ["euclidean", "angular"])
def test_ann_benchmarks(cluster, database, conn, rng, monkeypatch, metric):
    """Makes the calls of the harness's runner, in its order."""
    base = SimpleNamespace(BaseANN=object)
    monkeypatch.setitem(sys.modules, "ann_benchmarks.algorithms.base.module", base)
    monkeypatch.setenv("BATCHIVF_DSN", cluster.dsn(database))
    rows, queries = np.split(clustered(rng, 2020, 16), [2000])
    algorithm = import_module("bench.harnesses.ann_benchmarks.module").BatchIvf(
        metric, {"lists": 9}
    )
    assert algorithm.get_memory_usage() == 0
    algorithm.fit(rows)
    assert algorithm.get_memory_usage() > rows.nbytes / 1024
    assert conn.execute("SELECT lists FROM batchivf_info('harness_index')").fetchall() == [(9,)]

    algorithm.set_query_arguments(1)
    assert str(algorithm) == "BatchIvf(lists=9, recall=1)"
    assert [algorithm.query(query, 5) for query in queries] == true_ids(rows, queries, 5, metric)
    algorithm.batch_query(queries, 7)
    assert algorithm.get_batch_results() == true_ids(rows, queries, 7, metric)
    algorithm.done()


def test_hamming(pgvector, cluster, database):
    table = Table(cluster.dsn(database), "hamming")
    table.create()
    rows = np.tri(11, dtype=bool)
    table.insert(range(11), rows)
    table.index({})
    assert table.search(rows[[0, 10]], 3) == [[0, 1, 2], [10, 9, 8]]


def test_filters(cluster, database):
    table = Table(cluster.dsn(database), "l2")
    table.create()
    table.insert(range(6), [[n] for n in range(6)], ["a", "it's"] * 3)
    table.index({}, keyed=True)
    assert table.search([[0], [9]], 2) == [[0, 1], [5, 4]]
    for condition, value, ids in [("id >= $1", 4, [4, 5]), ("label = $1", "it's", [1, 3])]:
        table.filter(condition, value)
        assert table.search([[0]], 2) == [ids]
    table.filter("label = $1", "none")
    assert table.search([[0]], 2) == [[]]


@pytest.mark.stress
@pytest.mark.skipif(not find_spec("vectordb_bench"), reason="VectorDBBench is not installed")
def test_vectordbbench(cluster, database, rng, tmp_path):
    """Runs the real harness on a data set of our own, so that it downloads nothing."""
    import pandas as pd

    rows, queries = np.split(clustered(rng, 3050, 16), [3000])
    for name, column, values in [
        ("train", "emb", rows),
        ("test", "emb", queries),
        ("neighbors", "neighbors_id", true_ids(rows, queries, 10)),
    ]:
        frame = pd.DataFrame({"id": range(len(values)), column: list(values)})
        frame.to_parquet(tmp_path / f"{name}.parquet")
    options = f"""--case-type PerformanceCustomDataset --custom-case-name small --k 10
        --custom-dataset-name small --custom-dataset-dir {tmp_path} --custom-dataset-size 3000
        --custom-dataset-dim 16 --custom-dataset-metric-type L2 --custom-dataset-file-count 1
        --num-concurrency 2 --concurrency-duration 1 --recall 0.99 --option lists 9"""
    module = [sys.executable, "-m", "bench.harnesses.vectordbbench"]
    folders = dict.fromkeys(["RESULTS_LOCAL_DIR", "DATASET_LOCAL_DIR"], str(tmp_path))
    environment = os.environ | folders | {"PYTHONPATH": str(SOURCE)}
    command = [*module, "--dsn", cluster.dsn(database), *options.split()]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    [saved] = tmp_path.glob("*/result_*.json")
    [result] = json.loads(saved.read_text())["results"]
    assert result["task_config"]["db_config"]["db_label"].startswith("batchivf")
    assert result["metrics"]["recall"] >= 0.95
    assert result["metrics"]["qps"] > 0
    assert cluster.execute("SELECT lists FROM batchivf_info('harness_index')", database) == [(9,)]
