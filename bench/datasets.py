"""The benchmark's data sets, with held-out queries and exact answers, cached as .npy files.

A row's id is its position in `base`.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import sources
from bench.sources import Floats, Ints
from bench.truth import Truth, nearest
from tools.cache import cache_dir, locked

QUERIES = 10_000
TRUTH_DEPTH = 110
TOKEN_ROWS = 20_000
TOKEN_QUERIES = 500
STANDARD = ("fashion", "sift", "wordnet")

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Dataset:
    """Rows, queries that are not among them, and each query's true neighbours."""

    name: str
    metric: str
    base: Floats
    queries: Floats
    truth: Truth

    @property
    def dimensions(self) -> int:
        return int(self.base.shape[1])


def cached(name: str, make: Callable[[], Arrays]) -> Arrays:
    """Return the arrays saved under a name, making them first if need be."""
    folder = cache_dir("data") / name
    with locked(f"data-{name}"):
        if not folder.exists():
            print(f"making data set {name}", file=sys.stderr)
            partial = cache_dir("data", f"{name}.partial")
            for key, array in make().items():
                np.save(partial / key, array)
            partial.rename(folder)
    return {path.stem: np.load(path, mmap_mode="r") for path in folder.glob("*.npy")}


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


MAKERS = {
    "fashion": (make_fashion, "l2"),
    "sift": (make_sift, "l2"),
    "wordnet": (make_wordnet, "cosine"),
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
    return Dataset(name, metric, arrays["base"], arrays["queries"], truth)


def load_fvecs(path: Path) -> Dataset:
    """Load NAME_base.fvecs, NAME_query.fvecs and, if there, NAME_groundtruth.ivecs, for L2."""
    if not path.name.endswith("_base.fvecs"):
        raise ValueError(f"{path} must be named NAME_base.fvecs, beside NAME_query.fvecs")
    stem = path.name.removesuffix("_base.fvecs")
    base = sources.read_vecs(path).view(np.float32)
    queries = sources.read_vecs(path.with_name(f"{stem}_query.fvecs")).view(np.float32)
    name = "".join(c if c.isalnum() else "_" for c in stem.lower()) + f"_{len(base)}"
    answers = path.with_name(f"{stem}_groundtruth.ivecs")
    if answers.exists():
        truth = Truth.of_ids(base, queries, "l2", sources.read_vecs(answers).astype(np.int64))
    else:
        truth = cached_truth(name, lambda: nearest(base, queries, "l2", TRUTH_DEPTH))
    return Dataset(name, "l2", base, queries, truth)


def cached_truth(name: str, make: Callable[[], Truth]) -> Truth:
    """Return exact answers saved under a name, computing them first if need be."""
    return Truth(**cached(f"{name}-truth", lambda: vars(make())))


def fashion_labels() -> tuple[Ints, Ints]:
    """Return the classes of Fashion-MNIST's rows and of its queries."""
    arrays = cached("fashion", make_fashion)
    return arrays["labels"], arrays["query_labels"]


def head_words() -> Dataset:
    """WordNet's glosses, searched by head words: queries that are unlike the rows."""
    glosses = load("wordnet")

    def make() -> Arrays:
        words = list(dict.fromkeys(wordnet_texts()[1][QUERIES:]))[:QUERIES]
        arrays = with_truth(glosses.base, sources.sentence_embeddings(words), "cosine")
        return {key: array for key, array in arrays.items() if key != "base"}

    arrays = cached("wordnet-words", make)
    truth = Truth(arrays["truth"], arrays["distances"])
    return Dataset("wordnet", "cosine", glosses.base, arrays["queries"], truth)


def token_sets() -> tuple[list[Floats], list[Floats]]:
    """Return glosses as multivector rows and queries: one unit vector per token."""

    def make() -> Arrays:
        glosses = wordnet_texts()[0]
        arrays: Arrays = {}
        for key, texts in (
            ("base", glosses[QUERIES : QUERIES + TOKEN_ROWS]),
            ("queries", glosses[:TOKEN_QUERIES]),
        ):
            embedded = dict(sources.token_embeddings(texts))
            rows = [embedded[i] for i in range(len(texts))]
            arrays[key] = sources.normalized(np.concatenate(rows))
            arrays[f"{key}_offsets"] = np.cumsum([0] + [len(row) for row in rows])
        return arrays

    arrays = cached("wordnet-tokens", make)
    rows, queries = (np.split(arrays[k], arrays[f"{k}_offsets"][1:-1]) for k in ("base", "queries"))
    return rows, queries
