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


def count_within(base: Floats, queries: Floats, metric: str, radius: float) -> int:
    """Count the (query, row) pairs that are at most a distance apart."""
    if metric == "cosine":
        base, queries, radius = normalized(base), normalized(queries), radius - 1
    norms, total = np.einsum("ij,ij->i", base, base), 0
    for chunk in np.array_split(queries, 1 + len(queries) // 64):
        distances = -(chunk @ base.T)
        if metric == "l2":
            squares = 2 * distances + norms + np.einsum("ij,ij->i", chunk, chunk)[:, None]
            distances = np.sqrt(np.maximum(squares, 0))
        total += int((distances <= radius).sum())
    return total


def nearest_by_maxsim(rows: list[Floats], queries: list[Floats], k: int) -> Truth:
    """Rank multivector rows by the sum, over a query's vectors, of the best inner product."""
    vectors = np.concatenate(rows)
    starts = np.cumsum([0] + [len(row) for row in rows[:-1]])
    scores = [
        np.maximum.reduceat(query @ vectors.T, starts, axis=1).sum(axis=0) for query in queries
    ]
    distances = -np.array(scores, np.float64)
    ids = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return Truth(ids, np.take_along_axis(distances, ids, 1))
