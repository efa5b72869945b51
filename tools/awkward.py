"""Seeded data on which recall is hard to promise: rows, and new queries from the same source."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Generator = np.random.Generator
Split = tuple[Floats, Floats]


def surface(rng: Generator, count: int, dimensions: int, intrinsic: int | None = None) -> Floats:
    """Draw vectors near a bent surface, by default of a random number of dimensions."""
    intrinsic = intrinsic or int(rng.integers(6, 25))
    mixing = rng.standard_normal((intrinsic, dimensions)) / intrinsic**0.5
    bent = np.tanh(rng.standard_normal((count, intrinsic)) @ mixing)
    return np.asarray(bent + 0.02 * rng.standard_normal((count, dimensions)), np.float32)


def repeated(rng: Generator, sizes: NDArray[np.int64], source: Floats, noise: float) -> Split:
    """Store each first vector of the source so many times, with noise; the rest are queries."""
    rows = np.repeat(source[: len(sizes)], sizes, axis=0)
    rows += np.float32(noise * source.std()) * rng.standard_normal(rows.shape, np.float32)
    return rng.permutation(rows), source[len(sizes) :]


def copies(rng: Generator, rows: int, queries: int, dimensions: int) -> Split:
    times = int(rng.choice([2, 5, 10]))
    source = surface(rng, rows // times + queries, dimensions)
    return repeated(rng, np.full(rows // times, times), source, 0)


def groups(rng: Generator, rows: int, queries: int, dimensions: int) -> Split:
    source = surface(rng, rows // 20 + queries, dimensions)
    return repeated(rng, np.full(rows // 20, 20), source, rng.uniform(0.05, 0.3))


def uneven_groups(rng: Generator, rows: int, queries: int, dimensions: int) -> Split:
    sizes = np.minimum(rng.zipf(1.7, rows), rows // 20)
    sizes = sizes[: np.searchsorted(sizes.cumsum(), rows)]
    return repeated(rng, sizes, surface(rng, len(sizes) + queries, dimensions), 0.1)


def one_common_vector(rng: Generator, rows: int, queries: int, dimensions: int) -> Split:
    sizes = np.ones(int(rows * rng.uniform(0.3, 0.7)), np.int64)
    sizes[0] += rows - len(sizes)
    return repeated(rng, sizes, surface(rng, len(sizes) + queries, dimensions), 0)


def drift(rng: Generator, rows: int, queries: int, dimensions: int) -> Split:
    """The source moves as the rows arrive, and the queries are like the last tenth of them."""
    times = np.concatenate([np.linspace(0, 1, rows), rng.uniform(0.9, 1, queries)])
    path = 2 * np.outer(times, rng.standard_normal(dimensions))
    data = surface(rng, rows + queries, dimensions) + path.astype(np.float32)
    return data[:rows], data[rows:]


def plain(
    make: Callable[[Generator, int, int], Floats],
) -> Callable[[Generator, int, int, int], Split]:
    def draw(rng: Generator, rows: int, queries: int, dimensions: int) -> Split:
        data = np.asarray(make(rng, rows + queries, dimensions), np.float32)
        return data[:rows], data[rows:]

    return draw


# Each takes a generator, and the numbers of rows, queries and dimensions.
KINDS = {
    "copies": copies,
    "groups": groups,
    "uneven groups": uneven_groups,
    "one common vector": one_common_vector,
    "drift": drift,
    "heavy tails": plain(
        lambda rng, n, d: surface(rng, n, d) * np.exp(0.6 * rng.standard_normal((n, 1), np.float32))
    ),
    "low intrinsic dimension": plain(lambda rng, n, d: surface(rng, n, d, 3)),
    "high intrinsic dimension": plain(lambda rng, n, d: rng.standard_normal((n, d), np.float32)),
    "a large mean": plain(lambda rng, n, d: surface(rng, n, d) + np.float32(30)),
    "constant dimensions": plain(
        lambda rng, n, d: np.pad(
            surface(rng, n, d // 3), ((0, 0), (0, d - d // 3)), constant_values=1
        )
    ),
}
