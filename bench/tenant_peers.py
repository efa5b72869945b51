"""FAISS for a batch in which each query has a tenant: with an ID selector, or an index for each.

Tenants of about one size form a class, and each class gets the fastest of its ways to search
that has the recall.  So a small tenant is scanned exactly, and a large one through lists.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import faiss
import numpy as np

from bench.sources import Floats, Ints
from bench.sweep import K, rungs, seconds
from bench.truth import Truth

Search = Callable[[int, Floats], Ints]
Ladder = list[Search]

INNER_PRODUCT = faiss.METRIC_INNER_PRODUCT
REFINES = (2, 4, 8)
TRAINING_ROWS = 8192
# A tenant with fewer rows gets no lists of its own.
ROWS_FOR_LISTS = 1000


@dataclass
class Tenants:
    """Unit vectors and their tenants; and a batch, with its tenants and true answers."""

    rows: Floats
    owners: Ints
    queries: Floats
    askers: Ints
    truth: Truth

    @cached_property
    def members(self) -> dict[int, Ints]:
        return {int(tenant): np.flatnonzero(self.owners == tenant) for tenant in set(self.askers)}

    @cached_property
    def quantizer(self) -> Any:
        """4-bit PQ with two dimensions to a subvector, which all the indexes share."""
        dimensions = self.rows.shape[1]
        quantizer = faiss.ProductQuantizer(dimensions, dimensions // 2, 4)
        quantizer.train(self.rows[:TRAINING_ROWS])
        return quantizer


def flat_index(rows: Floats) -> Any:
    index = faiss.IndexFlatIP(rows.shape[1])
    index.add(rows)
    return index


def list_indexes(data: Tenants, rows: Floats, lists: int) -> tuple[Any, Any]:
    """Return IVF over whole vectors, and IVF over fast-scan codes with the same lists."""
    dimensions = rows.shape[1]
    whole = faiss.IndexIVFFlat(faiss.IndexFlatIP(dimensions), dimensions, lists, INNER_PRODUCT)
    whole.cp.min_points_per_centroid = 1
    whole.train(rows)
    coded = faiss.IndexIVFPQFastScan(
        whole.quantizer, dimensions, lists, data.quantizer.M, 4, INNER_PRODUCT
    )
    coded.by_residual, coded.pq, coded.is_trained = False, data.quantizer, True
    coded.referenced_objects = [whole]
    whole.add(rows)
    coded.add(rows)
    return whole, coded


def search_lists(index: Any, queries: Floats, probes: int, selector: Any = None) -> Ints:
    options = faiss.SearchParametersIVF(nprobe=probes, sel=selector)
    found: Ints = index.search(queries, K, params=options)[1]
    return found


def search_refined(
    index: Any, queries: Floats, refine: int, probes: int = 0, selector: Any = None
) -> Ints:
    first = faiss.SearchParametersIVF(nprobe=probes, sel=selector) if probes else None
    options = faiss.IndexRefineSearchParameters(k_factor=refine, base_index_params=first)
    found: Ints = index.search(queries, K, params=options)[1]
    return found


class WithSelector:
    """One index of all the rows, and a bitmap for each tenant that is made beforehand."""

    name = "FAISS, ID selector"

    def __init__(self, data: Tenants) -> None:
        self.flat = flat_index(data.rows)
        self.lists = round(math.sqrt(len(data.rows)))
        self.whole, coded = list_indexes(data, data.rows, self.lists)
        self.refined = faiss.IndexRefine(coded, self.flat)
        self.bitmaps = {
            tenant: faiss.IDSelectorBitmap(np.packbits(data.owners == tenant, bitorder="little"))
            for tenant in data.members
        }
        self.arrays = {tenant: faiss.IDSelectorArray(ids) for tenant, ids in data.members.items()}

    def exactly(self, tenant: int, queries: Floats) -> Ints:
        options = faiss.SearchParameters(sel=self.arrays[tenant])
        found: Ints = self.flat.search(queries, K, params=options)[1]
        return found

    def by_lists(self, probes: int, refine: int, tenant: int, queries: Floats) -> Ints:
        if refine == 0:
            return search_lists(self.whole, queries, probes, self.bitmaps[tenant])
        return search_refined(self.refined, queries, refine, probes, self.bitmaps[tenant])

    def ladders(self, tenants: list[int]) -> Iterator[Ladder]:
        yield [self.exactly]
        for refine in (0, *REFINES):
            yield [partial(self.by_lists, probes, refine) for probes in rungs(1, self.lists, 1.3)]


class IndexForEach:
    """Indexes of several kinds for each tenant, of which the fastest is used."""

    name = "FAISS, an index for each"

    def __init__(self, data: Tenants) -> None:
        self.members = data.members
        self.flat, self.coded, self.whole, self.refined = {}, {}, {}, {}
        for tenant, ids in data.members.items():
            rows = data.rows[ids]
            self.flat[tenant] = flat_index(rows)
            coded = faiss.IndexPQFastScan(rows.shape[1], data.quantizer.M, 4, INNER_PRODUCT)
            coded.pq, coded.is_trained = data.quantizer, True
            coded.add(rows)
            self.coded[tenant] = faiss.IndexRefine(coded, self.flat[tenant])
            if len(ids) >= ROWS_FOR_LISTS:
                self.whole[tenant], coded = list_indexes(data, rows, round(math.sqrt(len(ids))))
                self.refined[tenant] = faiss.IndexRefine(coded, self.flat[tenant])

    def search(self, probes: int, refine: int, tenant: int, queries: Floats) -> Ints:
        """With no probes, all rows are scanned; with no refinement, whole vectors."""
        if probes and refine:
            found = search_refined(self.refined[tenant], queries, refine, probes)
        elif probes:
            found = search_lists(self.whole[tenant], queries, probes)
        elif refine:
            found = search_refined(self.coded[tenant], queries, refine)
        else:
            found = self.flat[tenant].search(queries, K)[1]
        return np.where(found >= 0, self.members[tenant][found], -1)

    def ladders(self, tenants: list[int]) -> Iterator[Ladder]:
        yield [partial(self.search, 0, 0)]
        yield [partial(self.search, 0, refine) for refine in REFINES]
        for refine in (0, *REFINES) if all(tenant in self.whole for tenant in tenants) else ():
            yield [partial(self.search, probes, refine) for probes in rungs(1, 128, 1.3)]


def search_tenants(data: Tenants, ways: dict[int, Search]) -> Ints:
    """Group the batch by tenant, and search the groups that have a way; the rest get -1."""
    found = np.full((len(data.queries), K), -1)
    order = np.argsort(data.askers, kind="stable")
    tenants, starts = np.unique(data.askers[order], return_index=True)
    for tenant, group in zip(tenants.tolist(), np.split(order, starts[1:]), strict=True):
        if tenant in ways:
            found[group] = ways[tenant](tenant, data.queries[group])
    return found


def fastest_way(
    data: Tenants, tenants: list[int], ladders: Iterator[Ladder], level: float
) -> Search:
    """Climb each ladder until it has the recall, or has become slower than the best so far."""
    chosen = np.isin(data.askers, tenants)
    truth = Truth(data.truth.ids[chosen], data.truth.distances[chosen])
    best: tuple[float, Search] | None = None
    for ladder in ladders:
        for way in ladder:
            job = partial(search_tenants, data, dict.fromkeys(tenants, way))
            recall = truth.recall(job()[chosen], K)
            time = min(seconds(job) for _ in range(2))
            if best is not None and time > best[0]:
                break
            if recall >= level:
                best = time, way
                break
    assert best is not None, "an exact search has the recall"
    return best[1]


def tune(data: Tenants, peer: WithSelector | IndexForEach, level: float) -> Callable[[], Ints]:
    """Return the peer's fastest search of the whole batch."""
    classes = defaultdict(list)
    for tenant, ids in data.members.items():
        classes[math.floor(math.log(len(ids) / ROWS_FOR_LISTS, 3))].append(tenant)
    ways: dict[int, Search] = {}
    for tenants in classes.values():
        ways |= dict.fromkeys(tenants, fastest_way(data, tenants, peer.ladders(tenants), level))
    return partial(search_tenants, data, ways)
