"""Indexes of every kind and state, for one library to write and another to use."""

import itertools
import zlib
from dataclasses import dataclass

import numpy as np
import psycopg
import pytest

from support.indexes import OPERATORS, QUANTIZERS
from support.plans import scans
from support.tables import curved
from support.truth import distances
from tools.vectors import copy_rows

K = 10
RELEASED_METRICS = ["l2", "cosine", "ip", "maxsim"]
EVERYTHING = ", probes => 65536, refine => 1e6"
# Few lists and little reranking, so that the answer depends on the centroids and the codes.
ROUGH = ", probes => 2, refine => 2"
TYPES = {"array": "real[]", "vector": "vector", "halfvec": "halfvec"}
VECTORS_IN_A_ROW = 3
FACTS = """trained, metric, quantizer, dimensions, lists, rows, rows_at_training, unpacked_rows,
           list_skew"""


@dataclass
class Stored:
    """A table with an index, and what it should hold.  Row i has the value vectors[i]."""

    state: str
    metric: str = "l2"
    options: str = "quantizer = auto"
    family: str = "array"
    dimensions: int = 14
    rows: int = 1_200
    layout: str = "plain"

    def create(self, conn, name, seed):
        self.name = name
        self.index = f"{name}_idx"
        shape = (VECTORS_IN_A_ROW,) * (self.metric == "maxsim") + (self.dimensions,)
        count = self.rows + 500
        rng = np.random.default_rng([zlib.crc32(repr(self).encode()), seed])
        values = curved(rng, count * np.prod(shape[:-1], dtype=int), self.dimensions, intrinsic=6)
        values = values.astype(np.float16).astype(np.float32).reshape(count, *shape)
        self.queries, self.vectors = np.split(values, [40])
        self.vectors[7] = 0
        self.live = np.zeros(len(self.vectors), bool)
        self.added = 0
        self.distances = self.all_distances()

        column = "vector[]" if (self.family, self.metric) == ("vector", "maxsim") else None
        kind = "UNLOGGED" if self.layout == "unlogged" else ""
        parts = "PARTITION BY HASH (id)" if self.layout == "partitioned" else ""
        conn.execute(
            f"CREATE {kind} TABLE {name} (id int, v {column or TYPES[self.family]}) {parts}"
        )
        for part in range(2 if parts else 0):
            conn.execute(f"""CREATE TABLE {name}_{part} PARTITION OF {name}
                             FOR VALUES WITH (MODULUS 2, REMAINDER {part})""")
        if self.state not in ("empty", "untrained", "trained by vacuum"):
            self.add(conn, self.rows)
        conn.execute(f"""CREATE INDEX {self.index} ON {name}
            USING batchivf (v {self.family}_{self.metric}_ops) WITH ({self.options})""")
        self.reach_state(conn)

    def reach_state(self, conn):
        if self.state in ("empty", "built"):
            return
        if self.state in ("untrained", "trained by vacuum"):
            self.add(conn, self.rows)
        if self.state == "calibrated":
            self.calibrate(conn)

        # Free pages, then entries that VACUUM has marked in runs and in pending lists.
        self.add(conn, 10)
        if self.state != "untrained":
            self.delete(conn, 16, 1)
            conn.execute(f"VACUUM {self.name}")
            self.add(conn, 10)
            self.delete(conn, 100, self.added % 100 - 2)
            conn.execute(f"VACUUM (INDEX_CLEANUP on) {self.name}")

        # The new generation is published before the first temporary file is written.
        if self.state == "retraining":
            conn.execute("SET temp_file_limit = 0")
            with pytest.raises(psycopg.errors.ConfigurationLimitExceeded):
                conn.execute(f"SELECT batchivf_optimize('{self.index}', retrain => true)")
            conn.execute("RESET temp_file_limit")

        # Unpacked rows, and dead ones that no VACUUM has seen.
        self.add(conn, 40)
        self.delete(conn, 50, 2)

        for trained, unpacked, advice in self.info(conn, "trained, unpacked_rows, advice"):
            assert trained == (self.state != "untrained") and unpacked > 0
            assert ("interrupted" in (advice or "")) == (self.state == "retraining")

    def unusual_queries(self):
        return np.random.default_rng(0).standard_normal((100, self.dimensions), np.float32)

    def calibrate(self, conn):
        conn.execute(f"SELECT batchivf_calibrate('{self.index}', %s)", [self.unusual_queries()])

    def add(self, conn, count):
        """Add the next rows, and one without a vector."""
        ids = np.arange(self.added, self.added + count)
        if (self.family, self.metric) == ("vector", "maxsim"):
            conn.execute("CREATE TEMP TABLE staged (id int, v real[])")
            copy_rows(conn, "staged", id=ids, v=self.vectors[ids])
            conn.execute(f"INSERT INTO {self.name} SELECT id, batchivf_vector_array(v) FROM staged")
            conn.execute("DROP TABLE staged")
        else:
            copy_rows(conn, self.name, id=ids, v=self.vectors[ids])
        conn.execute(f"INSERT INTO {self.name} VALUES (-1, NULL)")
        self.live[ids] = True
        self.added += count

    def delete(self, conn, modulus, remainder):
        conn.execute(f"DELETE FROM {self.name} WHERE id % {modulus} = {remainder % modulus}")
        self.live[remainder % modulus :: modulus] = False

    def info(self, conn, columns):
        query = f"SELECT {columns} FROM batchivf_info('{self.index}') ORDER BY index::text"
        return conn.execute(query).fetchall()

    def all_distances(self):
        """[query][row], in NumPy."""
        if self.metric == "maxsim":
            products = np.einsum("qid,rjd->qrij", self.queries, self.vectors, optimize=True)
            return -products.max(3).sum(2, dtype=np.float64)
        with np.errstate(invalid="ignore"):
            return distances(self.vectors, self.queries, self.metric)

    def true_distances(self):
        """Infinite for rows that no search may return."""
        return np.where(self.live & ~np.isnan(self.distances), self.distances, np.inf)

    def call(self, arguments):
        return f"""SELECT query_index, (item).id, distance
                   FROM batchivf_search(NULL::{self.name}, 'v', %s, {K} {arguments})"""

    def ordered(self):
        """The same search in plain SQL, for one query."""
        query = "%s" if self.metric == "maxsim" else f"%s::{TYPES[self.family]}"
        return f"""SELECT 1, id, v {OPERATORS[self.metric]} {query} FROM {self.name}
                   ORDER BY 3 LIMIT {K}"""

    def recall(self, conn, statement, truth, queries):
        """Ties count.  Whatever the recall, each query must get its rows at true distances."""
        wanted = min(K, np.isfinite(truth[0]).sum())
        rows = conn.execute(statement, [queries], binary=True).fetchall()
        assert len({row[:2] for row in rows}) == len(rows) == wanted * len(truth)
        if not rows:
            return 1
        numbers, ids, found = map(np.array, zip(*rows, strict=True))
        np.testing.assert_allclose(found, truth[numbers - 1, ids], rtol=1e-4, atol=1e-4)
        farthest = np.partition(truth, wanted - 1, axis=1)[:, wanted - 1]
        return np.mean(truth[numbers - 1, ids] <= farthest[numbers - 1] + 1e-5)

    def remember(self, conn):
        """Note what the library that wrote the index says of it, and finds in it."""
        truth = self.true_distances()
        self.facts = self.info(conn, FACTS)
        self.rough_recall = self.recall(conn, self.call(ROUGH), truth, self.queries)
        self.default_recall = self.recall(conn, self.call(""), truth, self.queries)

    def verify_unchanged(self, conn):
        assert self.info(conn, FACTS) == self.facts
        truth = self.true_distances()
        assert self.recall(conn, self.call(ROUGH), truth, self.queries) >= self.rough_recall - 0.03
        assert self.recall(conn, self.call(""), truth, self.queries) >= min(
            0.93, self.default_recall - 0.03
        )
        self.verify(conn)

    def verify(self, conn):
        conn.execute(f"SELECT batchivf_check('{self.index}')")
        truth = self.true_distances()
        assert self.recall(conn, self.call(EVERYTHING), truth[:4], self.queries[:4]) == 1
        # MaxSim is not calibrated, so it is held to what the writer's library reached.
        least = self.default_recall - 0.1 if self.metric == "maxsim" else 0.9
        assert self.recall(conn, self.call(""), truth, self.queries) >= least
        if not self.live.any():
            return
        for scan in scans(conn, self.call(EVERYTHING), [self.queries[:1]]):
            assert scan["Index Name"].startswith(self.name) and scan["Lists Read"] > 0
        with conn.transaction(force_rollback=True):
            conn.execute("""SET LOCAL batchivf.probes = 65536; SET LOCAL batchivf.refine = 1e6;
                            SET LOCAL enable_seqscan = off""")
            assert self.recall(conn, self.ordered(), truth[:1], self.queries[0]) == 1
            assert scans(conn, self.ordered(), [self.queries[0]])


def catalogue(with_pgvector):
    """Every quantizer under every metric, and in each state that stores it differently."""
    metrics = itertools.cycle(RELEASED_METRICS)
    for quantizer in QUANTIZERS:
        options = f"quantizer = {quantizer}"
        yield from (Stored("used", metric, options) for metric in RELEASED_METRICS)
        yield Stored("retraining", next(metrics), options)
        yield Stored("used", next(metrics), f"{options}, store_vectors = off")
        next(metrics)
    yield from (Stored("untrained", metric, rows=50) for metric in RELEASED_METRICS)
    yield Stored("empty")
    yield Stored("empty", options="dimensions = 14")
    yield Stored("built", options="lists = 9, subvectors = 5, recall = 0.99")
    yield Stored("trained by vacuum", "cosine")
    yield Stored("retraining", options="quantizer = pq4, store_vectors = off")
    yield Stored("calibrated", rows=2_500)
    yield Stored("calibrated", options="quantizer = sq8, store_vectors = off", rows=2_500)
    yield Stored("used", layout="partitioned", rows=2_000)
    yield Stored("used", layout="unlogged")
    yield Stored("used", options="subvectors = 99")
    # Vectors that span pages, and centroids in two levels.
    yield Stored("used", options="quantizer = sq8", dimensions=2_100, rows=600)
    yield Stored("built", options="quantizer = sq8, lists = 4200", dimensions=3, rows=40_000)
    if with_pgvector:
        for family, metric in itertools.product(("vector", "halfvec"), ("l2", "cosine", "ip")):
            yield Stored("used", metric, family=family)
        yield Stored("used", "maxsim", family="vector")
        yield Stored("retraining", family="halfvec")
