"""The systems that run inside PostgreSQL: batchivf, and pgvector's hnsw and ivfflat."""

from collections.abc import Callable, Iterator
from copy import copy

from bench.client import Client, knn_join
from bench.database import Build, build_index, load_table, value
from bench.datasets import Dataset
from bench.sources import Floats, Ints
from bench.sweep import Setting, System, rungs
from tools.cluster import Cluster

REFINES = (10, 6, 4, 3, 2, 1.5, 1.2)
RECALLS = tuple(round(1 - 0.4 * 0.93**step, 4) for step in range(80))
GUCS = {"ef_search": "hnsw.ef_search", "probes": "ivfflat.probes"}
ITERATIVE = {
    "hnsw.iterative_scan": "relaxed_order",
    "hnsw.max_scan_tuples": 1_000_000,
    "hnsw.scan_mem_multiplier": 8,
    "ivfflat.iterative_scan": "relaxed_order",
}


def batchivf_definition(metric: str, options: str = "") -> str:
    return f"batchivf (embedding array_{metric}_ops)" + (f" WITH ({options})" if options else "")


def prewarm(client: Client, table: str) -> None:
    client.conn.execute("SELECT pg_prewarm(%s), pg_prewarm(%s)", [table, f"{table}_index"])


class Batchivf(System):
    """batchivf_search on a table of real[], which is loaded and indexed if need be."""

    name = "batchivf"
    spelling = "bytea"
    finalists = 3

    def __init__(self, cluster: Cluster, data: Dataset, options: str = "", table: str = "") -> None:
        self.client = Client(cluster)
        self.data = data
        self.table = table or data.name
        load_table(self.client.conn, self.table, data)
        definition = batchivf_definition(data.metric, options)
        self.cost = build_index(self.client.conn, self.table, definition)
        prewarm(self.client, self.table)

    def with_real_arrays(self) -> "Batchivf":
        """Return the same system, with its queries sent as real[]."""
        twin = copy(self)
        twin.name, twin.spelling = "batchivf, real[] in", "real[]"
        return twin

    def info(self, column: str) -> object:
        return value(self.client.conn, f"SELECT {column} FROM batchivf_info('{self.table}_index')")

    def stat(self, field: str) -> object:
        return value(self.client.conn, f"SELECT batchivf_stats('{self.table}_index') -> %s", field)

    def ladders(self) -> Iterator[list[Setting]]:
        yield [{"recall": recall} for recall in RECALLS]
        lists = int(str(self.info("lists")))
        yield [{"probes": probes} for probes in rungs(1, lists)]
        for refine in REFINES:
            yield [{"probes": probes, "refine": refine} for probes in rungs(1, lists)]

    def build(self, setting: Setting) -> Build:
        return self.cost

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        arguments = {"k": self.k, **setting}

        def search(queries: Floats) -> Ints:
            answer = self.client.search(self.table, queries, arguments, self.spelling)
            return answer.matrix(len(queries), int(arguments["k"]))

        return search


class Pgvector(System):
    """A kNN join on pgvector's indexes, each on a copy of the table.

    With a filter, the index scans are iterative.  A setting's `index` is its table's suffix.
    """

    shares_work = False

    def __init__(self, cluster: Cluster, data: Dataset, where: str = "", table: str = "") -> None:
        self.client = Client(cluster)
        self.data = data
        self.where = where
        self.stem = table or data.name
        self.costs: dict[str, Build] = {}
        version = value(
            self.client.conn, "SELECT extversion FROM pg_extension WHERE extname = 'vector'"
        )
        self.cache_name = f"{data.name}-{self.name.replace(' ', '-')}-{version}"
        self.client.set({"enable_seqscan": "off"})
        if where:
            self.queries = 100
            self.client.set(ITERATIVE)

    def table(self, setting: Setting) -> str:
        return f"{self.stem}_{setting['index']}"

    def build(self, setting: Setting) -> Build:
        table, index = self.table(setting), str(setting["index"])
        if table not in self.costs:
            method = index.rstrip("0123456789")
            definition = f"{method} (embedding vector_{self.data.metric}_ops)"
            if lists := index.removeprefix(method):
                definition += f" WITH (lists = {lists})"
            load_table(self.client.conn, table, self.data, f"vector({self.data.dimensions})")
            self.costs[table] = build_index(self.client.conn, table, definition)
            prewarm(self.client, table)
        return self.costs[table]

    def use(self, setting: Setting) -> None:
        """Put a setting in force on the connection."""
        self.build(setting)
        self.client.set({GUCS[name]: value for name, value in setting.items() if name in GUCS})

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        self.build(setting)
        batch = "unnest($1::vector[]) WITH ORDINALITY q(embedding, query_index)"
        rows = knn_join(batch, self.table(setting), self.data.metric, self.k, self.where or "true")

        def search(queries: Floats) -> Ints:
            self.use(setting)
            answer = self.client.answer(rows, self.client.vector_array(queries))
            return answer.matrix(len(queries), self.k)

        return search


class Hnsw(Pgvector):
    """pgvector's hnsw, built with its defaults."""

    name = "pgvector hnsw"
    finalists = 2

    def ladders(self) -> Iterator[list[Setting]]:
        # Only an iterative scan returns more rows than ef_search.
        for lowest in (self.k, 1) if self.where else (self.k,):
            yield [{"index": "hnsw", "ef_search": ef} for ef in rungs(lowest, 1000, 1.15)]


class Ivfflat(Pgvector):
    name = "pgvector ivfflat"
    queries = 300

    def ladders(self) -> Iterator[list[Setting]]:
        for lists in (2 * self.data.root_lists, self.data.root_lists):
            yield [{"index": f"ivfflat{lists}", "probes": n} for n in rungs(1, lists, 1.15)]


class BtreeAndSort(Pgvector):
    """pgvector's exact answer to a filtered query, by the filter's own index."""

    name = "pgvector exact"

    def ladders(self) -> Iterator[list[Setting]]:
        self.client.set({"enable_seqscan": "on", "enable_indexscan": "off"})
        yield [{"index": "hnsw"}]
