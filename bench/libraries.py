"""The peers that run inside the benchmark's own process, on one thread: the libraries."""

import json
import shutil
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from bench.client import Answer
from bench.database import Build, progress
from bench.datasets import Dataset
from bench.sources import Floats, Ints, normalized
from bench.sweep import K, Setting, System, rungs
from tools.cache import cache_dir, locked

REFINES = (30, 20, 14, 10, 7, 5, 4, 3, 2, 1.5)
MOST_REDUCED = 512


class Library(System):
    """A library whose indexes are files in the cache.  A setting's `index` names one."""

    package: str
    clock = time.process_time

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.cache_name = f"{data.name}-{self.package}-{version(self.package)}"
        self.opened: dict[str, Any] = {}

    @abstractmethod
    def write(self, index: str, folder: Path) -> None:
        """Build an index into a folder."""

    @abstractmethod
    def read(self, folder: Path) -> Any:
        """Open what write() made."""

    @cached_property
    def rows(self) -> Floats:
        """The rows, such that inner product serves for cosine."""
        return normalized(self.data.base) if self.data.metric == "cosine" else self.data.base

    def folder(self, setting: Setting) -> Path:
        return cache_dir("peers", str(self.cache_name)) / str(setting["index"]).replace(",", "-")

    def build(self, setting: Setting) -> Build:
        folder = self.folder(setting)
        record = folder.with_name(f"{folder.name}.json")
        with locked(str(self.cache_name)):
            if not record.exists():
                progress(f"building {self.name} {setting['index']} on {self.data.name}")
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                start = time.process_time()
                self.write(str(setting["index"]), folder)
                size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                record.write_text(json.dumps(asdict(Build(time.process_time() - start, size))))
        return Build(**json.loads(record.read_text()))

    def open(self, setting: Setting) -> Any:
        index = str(setting["index"])
        if index not in self.opened:
            self.build(setting)
            self.opened[index] = self.read(self.folder(setting))
        return self.opened[index]


class Faiss(Library):
    """IVF with 4-bit PQ fast scan, refined against the full vectors."""

    name = "FAISS"
    package = "faiss-cpu"
    finalists = 6

    @cached_property
    def flat(self) -> Any:
        """The exact index, which all the variants refine with."""
        l2 = self.data.metric == "l2"
        flat = faiss.IndexFlat(
            self.data.dimensions, faiss.METRIC_L2 if l2 else faiss.METRIC_INNER_PRODUCT
        )
        flat.add(self.rows)
        return flat

    def ladders(self) -> Iterator[list[Setting]]:
        dimensions, root = self.data.dimensions, self.data.root_lists
        widths = [w for w in (4, 2, 8) if dimensions % w == 0 and dimensions // w >= 32] or [1]
        # Residual codes need a table for each probe under L2, and are free under inner product.
        codes = ("x4fs",) if self.data.metric == "l2" else ("x4fsr", "x4fs")
        for lists in (root, 2 * root, 4 * root):
            for index in (f"IVF{lists},PQ{dimensions // w}{c}" for w in widths for c in codes):
                for refine in REFINES:
                    yield [{"index": index, "probes": n, "refine": refine} for n in rungs(1, lists)]

    def write(self, index: str, folder: Path) -> None:
        built = faiss.index_factory(self.data.dimensions, index, self.flat.metric_type)
        # Variants with as many lists share one k-means, whose time each of them is charged.
        centroids = folder.with_name(f"centroids{built.nlist}.npz")
        if not centroids.exists():
            start = time.process_time()
            built.train_q1(len(self.rows), faiss.swig_ptr(self.rows), False, built.metric_type)
            found = built.quantizer.reconstruct_n(0, built.nlist)
            np.savez(centroids, found=found, seconds=time.process_time() - start)
            (folder / "trained").touch()
        else:
            built.quantizer.add(np.load(centroids)["found"])
        built.train(self.rows)
        built.add(self.rows)
        faiss.write_index(built, str(folder / "index"))

    def read(self, folder: Path) -> Any:
        return faiss.read_index(str(folder / "index"))

    def build(self, setting: Setting) -> Build:
        own, folder = super().build(setting), self.folder(setting)
        lists = str(setting["index"]).partition(",")[0].removeprefix("IVF")
        kmeans = float(np.load(folder.with_name(f"centroids{lists}.npz"))["seconds"])
        shared = 0 if (folder / "trained").exists() else kmeans
        return Build(own.seconds + shared, own.size + self.data.base.nbytes)

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        coarse = self.open(setting)
        lists = faiss.extract_index_ivf(coarse)
        refined = faiss.IndexRefine(coarse, self.flat)
        refined.k_factor = setting["refine"]

        def search(queries: Floats) -> Ints:
            lists.nprobe = setting["probes"]
            return np.asarray(refined.search(queries, self.k)[1])

        return search


class FaissReduced(Faiss):
    """The same after PCA or OPQ, which may drop dimensions.  Cosine becomes L2, which PCA keeps."""

    name = "FAISS, PCA or OPQ"

    @cached_property
    def flat(self) -> Any:
        flat = faiss.IndexFlatL2(self.data.dimensions)
        flat.add(self.rows)
        return flat

    def ladders(self) -> Iterator[list[Setting]]:
        if self.data.metric == "ip":
            return
        dimensions, root = self.data.dimensions, self.data.root_lists
        sizes = {dimensions // part // 16 * 16 for part in (1, 1.5, 2, 4, 8)}
        for size in sorted(int(size) for size in sizes if 64 <= size <= MOST_REDUCED):
            for index in (
                f"PCAR{size},IVF{4 * root},PQ{size // 2}x4fs",
                f"OPQ{size // 2}_{size},IVF{4 * root},PQ{size // 2}x4fs",
            ):
                for refine in REFINES:
                    yield [{"index": index, "probes": n, "refine": refine} for n in rungs(1, root)]

    def write(self, index: str, folder: Path) -> None:
        built = faiss.index_factory(self.data.dimensions, index)
        rotation = faiss.downcast_VectorTransform(built.chain.at(0))
        if isinstance(rotation, faiss.OPQMatrix):
            # By default it is fitted to codes of 8 bits, and the index has 4.
            codes = faiss.ProductQuantizer(rotation.d_out, rotation.M, 4)
            rotation.pq, rotation.niter, rotation.max_train_points = codes, 20, 10_000
        built.train(self.rows[: 256 * self.data.root_lists])
        built.add(self.rows)
        faiss.write_index(built, str(folder / "index"))

    def build(self, setting: Setting) -> Build:
        own = Library.build(self, setting)
        return Build(own.seconds, own.size + self.data.base.nbytes)


class SymphonyQG(Library):
    """A graph whose nodes hold their neighbours' RaBitQ codes, and their own vector or 8 bits."""

    name = "SymphonyQG"
    package = "rabitqlib"
    finalists = 2

    def ladders(self) -> Iterator[list[Setting]]:
        for index in ("degree32,bits32", "degree32,bits8", "degree64,bits32"):
            yield [{"index": index, "ef": ef} for ef in rungs(self.k, 4000, 1.04)]

    def write(self, index: str, folder: Path) -> None:
        import rabitqlib

        degree, bits = map(int, index.removeprefix("degree").split(",bits"))
        # On rows of length 1, L2 ranks as cosine does.
        metric = "ip" if self.data.metric == "ip" else "l2"
        graph = rabitqlib.SymqgIndex(
            self.data.dimensions, nbits=bits, max_degree=degree, metric=metric, seed=0
        )
        graph.add(self.rows, num_threads=1)
        graph.save(folder / "index")

    def read(self, folder: Path) -> Any:
        import rabitqlib

        return rabitqlib.SymqgIndex.load(folder / "index")

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        graph = self.open(setting)
        return lambda queries: graph.search(queries, self.k, setting["ef"], num_threads=1)[0]


class Lorann(Library):
    """Clusters scored by reduced-rank regression, reranked against the full vectors."""

    name = "LoRANN"
    package = "lorann"
    finalists = 3

    def ladders(self) -> Iterator[list[Setting]]:
        for clusters in (self.data.root_lists, 2 * self.data.root_lists):
            for size in (size for size in (64, 128, 256) if size <= self.data.dimensions):
                index = f"clusters{clusters},dims{size}"
                for rerank in (int(self.k * times) for times in (60, 40, *REFINES)):
                    yield [
                        {"index": index, "probes": n, "rerank": rerank} for n in rungs(1, clusters)
                    ]

    def write(self, index: str, folder: Path) -> None:
        import lorann

        clusters, size = map(int, index.removeprefix("clusters").split(",dims"))
        distance = lorann.L2 if self.data.metric == "l2" else lorann.IP
        built = lorann.LorannIndex(self.rows, clusters, size, distance=distance)
        built.build(n_threads=1)
        built.save(str(folder / "index"))

    def read(self, folder: Path) -> Any:
        import lorann

        return lorann.LorannIndex.load(str(folder / "index"))

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        index, probes, rerank = self.open(setting), setting["probes"], setting["rerank"]
        return lambda queries: index.search(queries, self.k, probes, rerank, n_threads=1)


class Scann(Library):
    """A k-means tree with 4-bit asymmetric hashing, reordered against the full vectors."""

    name = "ScaNN"
    package = "scann"
    finalists = 2

    def ladders(self) -> Iterator[list[Setting]]:
        for leaves in (2 * self.data.root_lists, 4 * self.data.root_lists):
            for width in (2, 4) if self.data.dimensions >= 256 else (2,):
                for reorder in (self.k * times for times in (20, 14, 10, 7, 5, 3, 2)):
                    index = f"tree{leaves},ah{width}"
                    yield [
                        {"index": index, "leaves": n, "reorder": reorder} for n in rungs(1, leaves)
                    ]

    def write(self, index: str, folder: Path) -> None:
        import scann

        leaves, width = map(int, index.removeprefix("tree").split(",ah"))
        l2 = self.data.metric == "l2"
        builder = scann.scann_ops_pybind.builder(
            self.rows, K, "squared_l2" if l2 else "dot_product"
        )
        builder.set_n_training_threads(1)
        builder.tree(
            leaves, 1, min(len(self.rows), 250_000), 10, spherical=not l2, quantize_centroids=True
        )
        builder.score_ah(width, anisotropic_quantization_threshold=float("nan") if l2 else 0.2)
        builder.reorder(K).build().serialize(str(folder))

    def read(self, folder: Path) -> Any:
        import scann

        return scann.scann_ops_pybind.load_searcher(str(folder))

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        searcher, reorder, leaves = self.open(setting), setting["reorder"], setting["leaves"]
        return lambda queries: searcher.search_batched(queries, self.k, reorder, leaves)[0]


class Lance(Library):
    """Lance's IVF indexes, searched with its batch query."""

    name = "Lance"
    package = "pylance"

    def ladders(self) -> Iterator[list[Setting]]:
        lists = self.data.root_lists
        for index, refines in (("IVF_SQ", (0, 2)), ("IVF_RQ", (0, 2, 5, 10))):
            for refine in refines:
                yield [
                    {"index": index, "probes": n, "refine": refine} for n in rungs(1, lists, 1.15)
                ]

    def write(self, index: str, folder: Path) -> None:
        import lance
        import pyarrow

        vectors = pyarrow.FixedSizeListArray.from_arrays(self.rows.ravel(), self.data.dimensions)
        dataset = lance.write_dataset(pyarrow.table({"embedding": vectors}), folder / "table")
        metric = self.data.metric.replace("ip", "dot")
        dataset.create_index("embedding", index, metric=metric, num_partitions=self.data.root_lists)

    def read(self, folder: Path) -> Any:
        import lance

        dataset = lance.dataset(folder / "table")
        dataset.prewarm_index("embedding_idx")
        return dataset

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        dataset = self.open(setting)
        options = {"column": "embedding", "k": self.k, "nprobes": setting["probes"]}
        options["refine_factor"] = setting["refine"] or None

        def search(queries: Floats) -> Ints:
            # The table is one fragment, so a row's id is its position.
            found = dataset.to_table(
                ["_distance"], nearest=options | {"q": queries}, with_row_id=True
            )
            columns = (found[name].to_numpy() for name in ("query_index", "_rowid", "_distance"))
            index, ids, distances = columns
            return Answer(index + 1, ids.astype(np.int64), distances).matrix(len(queries), self.k)

        return search
