"""The benchmark's data sets, with held-out queries and exact answers, cached as .npy files.

A row's id is its position in `base`.
"""

import math
import re
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import sources
from bench.sources import Floats, Ints
from bench.truth import Truth, nearest
from tools.cache import cache_dir, locked

QUERIES = 10_000
SHARES = 10_000
TRUTH_DEPTH = 110
TOKEN_ROWS = 20_000
TOKEN_QUERIES = 500
STANDARD = ("fashion", "sift", "wordnet", "lemmas")
LEMMA_ROWS = 100_000

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Dataset:
    """Rows, queries that are not among them, and each query's true neighbours."""

    name: str
    metric: str
    base: Floats
    queries: Floats
    truth: Truth
    labels: Ints | None = None
    query_labels: Ints | None = None

    @property
    def dimensions(self) -> int:
        return int(self.base.shape[1])

    @property
    def root_lists(self) -> int:
        """The power of two nearest the square root of the row count: where list sweeps start."""
        return 1 << round(math.log2(len(self.base)) / 2)

    @property
    def lots(self) -> Ints:
        """A random number below SHARES for each row; `lot < n` keeps n in SHARES of them."""
        return shuffled(len(self.base)) * SHARES // len(self.base)

    @property
    def spots(self) -> Ints:
        """Like lots, but rising with the class, so that `spot < n` keeps one region."""
        if self.labels is None:
            return self.lots
        return np.argsort(np.lexsort((self.lots, self.labels))) * SHARES // len(self.base)

    def derive(
        self,
        suffix: str,
        *,
        base: Floats | None = None,
        queries: Floats | None = None,
        metric: str | None = None,
        ids: Ints | None = None,
        depth: int = TRUTH_DEPTH,
    ) -> "Dataset":
        """Return a set with other rows, queries or metric, or with answers only among `ids`."""
        data = replace(
            self,
            name=f"{self.name}_{suffix}",
            metric=metric or self.metric,
            base=self.base if base is None else base,
            queries=self.queries if queries is None else queries,
            labels=self.labels if base is None else None,
        )
        truth = cached_truth(
            data.name, lambda: nearest(data.base, data.queries, data.metric, depth, ids)
        )
        return replace(data, truth=truth)

    def cut(self, rows: int) -> "Dataset":
        """Return the set of the first rows."""
        if rows >= len(self.base):
            return self
        labels = None if self.labels is None else self.labels[:rows]
        return replace(self.derive(str(rows), base=self.base[:rows]), labels=labels)


def cached(name: str, make: Callable[[], Arrays]) -> Arrays:
    """Return the arrays saved under a name, making them first if need be."""
    folder = cache_dir("data") / name
    with locked(f"data-{name}"):
        if not folder.exists():
            print(f"  computing {name}", file=sys.stderr)
            partial = cache_dir("data", f"{name}.partial")
            for key, array in make().items():
                np.save(partial / key, array)
            partial.rename(folder)
    return {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}


def with_truth(base: Floats, queries: Floats, metric: str) -> Arrays:
    """Name the arrays of a data set, computing its exact answers."""
    truth = nearest(base, queries, metric, TRUTH_DEPTH)
    return {"base": base, "queries": queries, "truth": truth.ids, "distances": truth.distances}


def shuffled(count: int) -> Ints:
    return np.random.default_rng(0).permutation(count)


def make_fashion() -> Arrays:
    base, labels = sources.fashion("train")
    queries, query_labels = sources.fashion("t10k")
    return with_truth(base, queries, "l2") | {"labels": labels, "query_labels": query_labels}


def make_sift() -> Arrays:
    vectors = sources.sift()
    vectors = vectors[shuffled(len(vectors))]
    return with_truth(vectors[QUERIES:], vectors[:QUERIES], "l2")


def wordnet_texts() -> tuple[list[str], list[str]]:
    """Return glosses and head words in the data set's order: queries first, then rows."""
    glosses, words = sources.wordnet()
    order = shuffled(len(glosses))
    return [glosses[i] for i in order], [words[i] for i in order]


def make_wordnet() -> Arrays:
    vectors = sources.sentence_embeddings(wordnet_texts()[0])
    return with_truth(vectors[QUERIES:], vectors[:QUERIES], "cosine")


def make_lemmas() -> Arrays:
    lemmas = sources.wordnet_lemmas()
    chosen = shuffled(len(lemmas))[: QUERIES + LEMMA_ROWS]
    vectors = sources.sentence_embeddings([lemmas[i] for i in chosen], sources.MPNET)
    return with_truth(vectors[QUERIES:], vectors[:QUERIES], "cosine")


MAKERS = {
    "fashion": (make_fashion, "l2"),
    "sift": (make_sift, "l2"),
    "wordnet": (make_wordnet, "cosine"),
    "lemmas": (make_lemmas, "cosine"),
}


def load(name: str) -> Dataset:
    """Load a standard set by name, or a user's by the path of its NAME_base.fvecs."""
    if name.endswith(".fvecs"):
        return load_fvecs(Path(name))
    if name not in MAKERS:
        raise ValueError(f"unknown data set {name}: give one of {STANDARD} or a NAME_base.fvecs")
    make, metric = MAKERS[name]
    arrays = cached(name, make)
    truth = Truth(arrays["truth"], arrays["distances"])
    labels = arrays.get("labels"), arrays.get("query_labels")
    return Dataset(name, metric, arrays["base"], np.array(arrays["queries"]), truth, *labels)


def load_fvecs(path: Path) -> Dataset:
    """Load NAME_base.fvecs, NAME_query.fvecs and, if there, NAME_groundtruth.ivecs, for L2."""
    if not path.name.endswith("_base.fvecs"):
        raise ValueError(f"{path} must be named NAME_base.fvecs, beside NAME_query.fvecs")
    stem = path.name.removesuffix("_base.fvecs")
    base = sources.read_vecs(path).view(np.float32)
    queries = sources.read_vecs(path.with_name(f"{stem}_query.fvecs")).view(np.float32)
    name = f"own_{re.sub(r'[^a-z0-9]', '_', stem.lower())[:16]}_{zlib.crc32(base.data):08x}"
    answers = path.with_name(f"{stem}_groundtruth.ivecs")
    if not answers.exists():
        return of_arrays(name, "l2", base, queries)
    truth = Truth.of_ids(base, queries, "l2", sources.read_vecs(answers).astype(np.int64))
    return Dataset(name, "l2", base, queries, truth)


def of_arrays(name: str, metric: str, base: Floats, queries: Floats) -> Dataset:
    truth = cached_truth(name, lambda: nearest(base, queries, metric, TRUTH_DEPTH))
    return Dataset(name, metric, base, queries, truth)


def cached_truth(name: str, make: Callable[[], Truth]) -> Truth:
    """Return exact answers saved under a name, computing them first if need be."""
    return Truth(**cached(f"{name}-truth", lambda: vars(make())))


def head_words() -> Floats:
    """Return WordNet's head words: queries that are unlike its glosses."""

    def make() -> Arrays:
        words = list(dict.fromkeys(wordnet_texts()[1][QUERIES:]))[:QUERIES]
        return {"queries": sources.sentence_embeddings(words)}

    return cached("wordnet-words", make)["queries"]


def token_sets() -> tuple[list[Floats], list[Floats]]:
    """Return glosses as multivector rows and queries: one unit vector per token."""

    def make() -> Arrays:
        glosses = wordnet_texts()[0]
        arrays: Arrays = {}
        for key, texts in (
            ("base", glosses[QUERIES : QUERIES + TOKEN_ROWS]),
            ("queries", glosses[:TOKEN_QUERIES]),
        ):
            rows = sources.token_embeddings(texts)
            arrays[key] = sources.normalized(np.concatenate(rows))
            arrays[f"{key}_offsets"] = np.cumsum([0] + [len(row) for row in rows])
        return arrays

    arrays = cached("wordnet-tokens", make)
    rows, queries = (np.split(arrays[k], arrays[f"{k}_offsets"][1:-1]) for k in ("base", "queries"))
    return rows, queries
