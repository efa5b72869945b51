"""Each way to spell a search in plain SQL: with batchivf's index, with hnsw, and with no index."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np

from bench.client import Client
from bench.database import progress
from bench.extensions import ITERATIVE
from bench.report import Row, Target
from bench.run import Run
from bench.sources import Floats
from bench.sweep import interleave
from bench.truth import nearest
from tools.cluster import Cluster
from tools.vectors import clustered, copy_rows, encode

ROWS, DIMENSIONS = 30_000, 64
# A statement with a parameter is run for SINGLES vectors; a join has OUTER_ROWS.
SINGLES, OUTER_ROWS = 10, 32
TENANTS = 20
# Each is a schema with a copy of the tables.
METHODS = ("batchivf", "hnsw", "plain")
EF_SEARCHES = (10, 20, 40, 80, 160, 320, 640, 1000)
RECALL_ALLOWANCE = 0.01

SCHEMA = f"""
    CREATE TABLE c (id int PRIMARY KEY, doc int, team int, tenant int, v vector({DIMENSIONS}));
    CREATE INDEX ON c (doc);
    CREATE INDEX ON c (team);
    CREATE TABLE parts (LIKE c) PARTITION BY LIST (tenant);
    CREATE TABLE q (id int PRIMARY KEY, tenant int, v vector({DIMENSIONS}), nearest int);
    CREATE TABLE docs (id int PRIMARY KEY, owner int);
    CREATE TABLE members AS SELECT 'member'::name AS name, 7 AS team;
    CREATE VIEW by_distance AS SELECT id FROM c ORDER BY v <=> (SELECT v FROM q WHERE id = 0);
    ALTER TABLE c ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON c USING (team IN (SELECT team FROM members WHERE name = current_user));
    GRANT SELECT ON c, q, members TO member"""

Pairs = Counter[tuple[int, int]]

D = "c.v <=> $1::vector"
PAIR = "c.v <=> q.v"


@dataclass(frozen=True)
class Shape:
    """A statement, and the plainest spelling of the same search if there is a plainer one.

    A row is known by its first column, or in a statement over many queries by its first two.
    """

    name: str
    statement: str
    plainest: str | None = None
    user: str = "postgres"
    least_gain: float | None = None


def top(k: int, where: str = "true", query: str = "$1::vector") -> str:
    return f"SELECT c.id FROM c WHERE {where} ORDER BY c.v <=> {query} LIMIT {k}"


def lateral(subquery: str, outer: str = "q") -> str:
    return f"SELECT q.id, n.id FROM {outer}, LATERAL ({subquery}) n"


def knn_join(k: int, where: str = "true") -> str:
    return lateral(top(k, where, "q.v"))


def single_shapes(near: float) -> list[Shape]:
    ordered = f"SELECT id, doc FROM c ORDER BY {D}"
    by_row = "SELECT c.id FROM c, {} ORDER BY c.v <=> p.v LIMIT 10"
    like_row = top(10, query="(SELECT v FROM c WHERE id = 7)")
    return [
        Shape(
            "rank()", f"SELECT id, rank() OVER (ORDER BY {D}) FROM c ORDER BY {D} LIMIT 20", top(20)
        ),
        Shape("DISTINCT", f"SELECT DISTINCT id, {D} AS d FROM c ORDER BY d LIMIT 10", top(10)),
        Shape("DISTINCT ON", f"SELECT DISTINCT ON ({D}) id FROM c ORDER BY {D} LIMIT 10", top(10)),
        Shape("LIMIT outside", f"SELECT id FROM ({ordered}) s LIMIT 10", top(10)),
        Shape(
            "WHERE and LIMIT outside",
            f"SELECT id FROM ({ordered}) s WHERE doc > 99 LIMIT 10",
            top(10, "doc > 99"),
        ),
        Shape(
            "a sorted view",
            "SELECT id FROM by_distance LIMIT 10",
            top(10, query="(SELECT v FROM q WHERE id = 0)"),
        ),
        Shape("SKIP LOCKED", f"{top(10)} FOR UPDATE SKIP LOCKED", top(10)),
        Shape("similarity bound", top(10, f"1 - ({D}) > {1 - near}"), top(10, f"{D} < {near}")),
        Shape(
            "similarity DESC", f"SELECT id, 1 - ({D}) s FROM c ORDER BY s DESC LIMIT 10", top(10)
        ),
        Shape(
            "vector from a CTE",
            "WITH p AS (SELECT v FROM c WHERE id = 7) " + by_row.format("p"),
            like_row,
        ),
        Shape("vector from a self-join", by_row.format("c p WHERE p.id = 7"), like_row),
        Shape(
            "best of each doc",
            f"SELECT doc, min({D}) FROM c GROUP BY 1 ORDER BY 2 LIMIT 10",
            top(10),
        ),
        Shape("bound, huge LIMIT", top(1_000_000, f"{D} < {near}"), top(100, f"{D} < {near}")),
        Shape("loose bound", top(10, f"{D} < 1.5"), top(10)),
        Shape("first page", f"SELECT id FROM c ORDER BY {D}, id LIMIT 10 OFFSET 0", top(10)),
        Shape("fifth page", f"SELECT id FROM c ORDER BY {D}, id LIMIT 10 OFFSET 40", top(50)),
    ]


def join_shapes(near: float) -> list[Shape]:
    best = top(1, query="q.v")
    numbered = f"""SELECT q.id AS query, c.id,
                   row_number() OVER (PARTITION BY q.id ORDER BY {PAIR}) AS n FROM q, c"""
    in_range = f"SELECT c.id FROM c WHERE {PAIR} < {near}"
    some_rows = f"(SELECT id, v FROM c WHERE id < {OUTER_ROWS}) q"
    owned = knn_join(10, "doc = ANY (ARRAY(SELECT id FROM docs WHERE owner = 7))")
    return [
        Shape("row_number()", f"SELECT query, id FROM ({numbered}) r WHERE n <= 5", knn_join(5)),
        Shape("ARRAY()", f"SELECT q.id, ARRAY({top(5, query='q.v')}) FROM q", knn_join(5)),
        Shape("scalar subquery", f"SELECT q.id, ({best}) FROM q", knn_join(1)),
        Shape(
            "UPDATE",
            f"UPDATE q SET nearest = ({best}) RETURNING id, nearest",
            f"UPDATE q t SET nearest = n.id FROM q, LATERAL ({best}) n WHERE t.id = q.id",
        ),
        Shape(
            "threshold join",
            f"SELECT q.id, c.id FROM q JOIN c ON {PAIR} < {near}",
            lateral(in_range),
            least_gain=10,
        ),
        Shape(
            "threshold EXISTS",
            f"SELECT q.id, 0 FROM q WHERE EXISTS ({in_range})",
            lateral(in_range),
            least_gain=10,
        ),
        Shape(
            "threshold self-join",
            f"""SELECT q.id, c.id FROM c q JOIN c ON q.id < c.id AND {PAIR} < {near}
                WHERE q.id < {OUTER_ROWS}""",
            lateral(f"{in_range} AND q.id < c.id", some_rows),
            least_gain=10,
        ),
        Shape(
            "filter by a join",
            lateral(
                f"""SELECT c.id FROM c JOIN docs ON docs.id = c.doc WHERE docs.owner = 7
                    ORDER BY {PAIR} LIMIT 10"""
            ),
            owned,
        ),
        Shape(
            "filter by EXISTS",
            knn_join(10, "EXISTS (SELECT FROM docs WHERE docs.id = c.doc AND owner = 7)"),
            owned,
        ),
        Shape(
            "filter by a policy",
            knn_join(10),
            knn_join(10, "team = ANY (ARRAY(SELECT team FROM members WHERE name = 'member'))"),
            user="member",
        ),
        Shape("a few ids for each query", knn_join(10, "c.id BETWEEN q.id AND q.id + 20")),
        Shape(
            "a partition for each query",
            lateral(f"SELECT id FROM parts c WHERE c.tenant = q.tenant ORDER BY {PAIR} LIMIT 10"),
        ),
    ]


def load(cluster: Cluster, method: str, base: Floats, queries: Floats) -> None:
    progress(f"loading the tables for {method}")
    ids, outer = np.arange(len(base)), np.arange(len(queries))
    with cluster.connect() as conn:
        conn.execute(
            f"""CREATE SCHEMA {method}; GRANT USAGE ON SCHEMA {method} TO member;
                SET search_path = {method}, public; {SCHEMA}"""
        )
        for n in range(TENANTS):
            conn.execute(f"CREATE TABLE part{n} PARTITION OF parts FOR VALUES IN ({n})")
        copy_rows(conn, "c", id=ids, doc=ids // 10, team=ids // 50, tenant=ids % TENANTS, v=base)
        copy_rows(conn, "q", id=outer, tenant=outer % TENANTS, v=queries)
        conn.execute("INSERT INTO parts TABLE c")
        conn.execute("INSERT INTO docs SELECT DISTINCT doc, doc % 100 FROM c")
        for table in ("c", "parts") if method != "plain" else ():
            conn.execute(f"CREATE INDEX ON {table} USING {method} (v vector_cosine_ops)")
        conn.execute("VACUUM (FREEZE, ANALYZE) c, parts, q, docs, members")


class Statement:
    """A statement on one copy of the tables, with a connection and settings of its own."""

    def __init__(
        self, cluster: Cluster, method: str, user: str, text: str, queries: Floats
    ) -> None:
        self.client = Client(cluster, user)
        self.client.set({"search_path": f"{method}, public"})
        self.text = text
        self.is_single = "$1" in text or "q.v" not in text
        self.queries = queries[: SINGLES if self.is_single else 1]
        self.parameters = [
            [encode(query[None], "vector").tobytes()] if "$1" in text else []
            for query in self.queries
        ]

    def run(self) -> None:
        for parameters in self.parameters:
            self.client.run(self.text, *parameters)

    def rows(self) -> Pairs:
        """Return the pairs of query and row that it finds."""
        pairs: Pairs = Counter()
        for number, query in enumerate(self.queries):
            for row in self.client.conn.execute(self.text.replace("$1", f"'{query.tolist()}'")):
                owner, found = (number, row[0]) if self.is_single else row[:2]
                pairs.update(
                    (owner, id_) for id_ in (found if isinstance(found, list) else [found])
                )
        return pairs


def recall(found: Pairs, truth: Pairs) -> float:
    return (found & truth).total() / truth.total() if truth else 1.0


def tune_hnsw(hnsw: Statement, truth: Pairs, ours: Pairs) -> str:
    """Give hnsw its cheapest setting that finds about as much as batchivf, or else its last."""
    wanted = recall(ours, truth) - RECALL_ALLOWANCE
    hnsw.client.set(ITERATIVE)
    for ef_search in EF_SEARCHES:
        for scan in ("off", ITERATIVE["hnsw.iterative_scan"]):
            hnsw.client.set({"hnsw.ef_search": ef_search, "hnsw.iterative_scan": scan})
            found = hnsw.rows()
            label = f"{recall(found, truth):.3f}, ef {ef_search}" + ", iterative" * (scan != "off")
            if found.total() >= ours.total() and recall(found, truth) >= wanted:
                return label
    return f"{label}, short of batchivf's"


def compare(run: Run, cluster: Cluster, shape: Shape, queries: Floats) -> Row:
    statements = {m: Statement(cluster, m, shape.user, shape.statement, queries) for m in METHODS}
    if shape.plainest:
        statements["plainest"] = Statement(cluster, "batchivf", "postgres", shape.plainest, queries)
    truth, found = statements["plain"].rows(), statements["batchivf"].rows()
    hnsw_label = tune_hnsw(statements["hnsw"], truth, found)

    jobs = {name: statement.run for name, statement in statements.items()}
    interleave(jobs, 1)  # to prepare the statements and warm the backends
    times = interleave(jobs, run.rounds, median)
    ms = {name: 1000 * time / len(statements[name].queries) for name, time in times.items()}
    for statement in statements.values():
        statement.client.conn.close()
    gain = ms["plain"] / ms["batchivf"]
    return {
        "shape": shape.name,
        "ms": ms["batchivf"],
        "recall": f"{recall(found, truth):.3f}",
        "hnsw, ms": ms["hnsw"],
        "hnsw's recall": hnsw_label,
        "no index, ms": ms["plain"],
        "gain on hnsw": Target(ms["hnsw"] / ms["batchivf"], 1),
        "over the plainest": shape.plainest and Target(ms["batchivf"] / ms["plainest"], at_most=2),
        "gain on no index": Target(gain, shape.least_gain) if shape.least_gain else f"{gain:.2f}x",
        "of twice no index + 1 ms": Target(ms["batchivf"] / (2 * ms["plain"] + 1), at_most=1),
    }


def measure(run: Run) -> None:
    if not run.cluster.server.has_extension("vector"):
        print("This section needs pgvector.\n")
        return
    vectors = clustered(np.random.default_rng(0), (run.rows or ROWS) + OUTER_ROWS, DIMENSIONS)
    queries, base = vectors[:OUTER_ROWS], vectors[OUTER_ROWS:]
    # A bound that a few rows are within.
    near = round(float(np.median(nearest(base, queries, "cosine", 3).distances[:, -1])), 5)
    with run.scratch_cluster() as cluster:
        cluster.execute("CREATE EXTENSION batchivf_pgvector; CREATE ROLE member LOGIN")
        for method in METHODS:
            load(cluster, method, base, queries)
        row = partial(compare, run, cluster, queries=queries)
        about = f"{len(base):,} x {DIMENSIONS}, cosine, medians of {run.rounds} rounds"
        run.report.table(f"One query; {about}", [*map(row, single_shapes(near))])
        run.report.table(f"Joins from {OUTER_ROWS} rows; {about}", [*map(row, join_shapes(near))])
