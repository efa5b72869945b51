"""Exact nearest neighbours, computed outside the database, and recall against them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bench.sources import Floats, Ints, normalized

SHORTLIST_MARGIN = 20


@dataclass(frozen=True)
class Truth:
    """Each query's nearest ids and their distances, nearest first."""

    ids: Ints
    distances: NDArray[np.float64]

    @staticmethod
    def of_ids(base: Floats, queries: Floats, metric: str, ids: Ints) -> "Truth":
        """Order each query's candidates by their distances in double precision."""
        distances = np.empty(ids.shape)
        for i, query in enumerate(np.asarray(queries, np.float64)):
            rows = base[ids[i]].astype(np.float64)
            if metric == "l2":
                distances[i] = np.linalg.norm(rows - query, axis=1)
            elif metric == "ip":
                distances[i] = -(rows @ query)
            else:
                norms = np.linalg.norm(rows, axis=1) * np.linalg.norm(query)
                distances[i] = 1 - rows @ query / norms
        order = np.argsort(distances, axis=1, kind="stable")
        return Truth(np.take_along_axis(ids, order, 1), np.take_along_axis(distances, order, 1))

    def __getitem__(self, key: slice | tuple[slice, slice]) -> "Truth":
        return Truth(self.ids[key], self.distances[key])

    def recall(self, found: Ints, k: int) -> float:
        """Mean recall@k of ids found for the first queries; a tie with the k-th row counts."""
        truth = self[: len(found)]
        k = min(k, truth.ids.shape[1])
        right = truth.distances <= truth.distances[:, k - 1 : k]
        depth = int(right.sum(axis=1).max())
        met = (truth.ids[:, :depth, None] == found[:, None, :k]).any(axis=2)
        return float((met & right[:, :depth]).sum() / (k * len(found)))


def nearest(base: Floats, queries: Floats, metric: str, k: int, ids: Ints | None = None) -> Truth:
    """Find each query's k nearest rows, among the given ids only if there are any."""
    import faiss

    rows = base if ids is None else base[ids]
    _, shortlist = faiss.knn(
        np.ascontiguousarray(queries),
        np.ascontiguousarray(normalized(rows) if metric == "cosine" else rows),
        min(k + SHORTLIST_MARGIN, len(rows)),
        faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT,
    )
    return Truth.of_ids(base, queries, metric, shortlist if ids is None else ids[shortlist])[:, :k]
