"""What the tests of the search engine share: loading, searching, and independent answers."""

import numpy as np

from tools.vectors import copy_rows

OPERATORS = {"l2": "<->", "cosine": "<=>", "ip": "<#>", "maxsim": "<@#>"}
METRICS = ["l2", "cosine", "ip"]
QUANTIZERS = ["flat", "sq8", "pq4", "pq8", "rabitq"]
EVERYTHING = {"probes": 65536, "refine": 1e9}


def curved(rng, count, dimensions, intrinsic=12):
    """Vectors near a bent surface, whose neighbours straddle lists as real embeddings' do."""
    latent = rng.standard_normal((count, intrinsic), np.float32)
    mixing = rng.standard_normal((intrinsic, dimensions), np.float32) / np.float32(intrinsic**0.5)
    noise = rng.standard_normal((count, dimensions), np.float32)
    return np.tanh(latent @ mixing) + np.float32(0.05) * noise


def load(conn, rows, **columns):
    conn.execute("CREATE TABLE items (id int, tag int, v real[]) WITH (autovacuum_enabled = off)")
    conn.execute("ALTER TABLE items ALTER v SET STORAGE EXTERNAL")
    copy_rows(conn, "items", id=np.arange(len(rows)), v=rows, **columns)


def create_index(conn, metric="l2", **options):
    listed = ", ".join(f"{name} = {value}" for name, value in options.items())
    conn.execute("DROP INDEX IF EXISTS items_idx")
    conn.execute(
        f"CREATE INDEX items_idx ON items USING batchivf (v array_{metric}_ops)"
        + (f" WITH ({listed})" if listed else "")
    )


def call(queries, arguments):
    named = "".join(f", {name} => %s" for name in arguments)
    return (
        "SELECT query_index, (item).id, distance "
        f"FROM batchivf_search(NULL::items, 'v', %s{named})",
        [queries, *arguments.values()],
    )


def search(conn, queries, **arguments):
    """For each query, its (id, distance) pairs in order."""
    answers = [[] for _ in queries]
    for index, *pair in conn.execute(*call(queries, arguments), binary=True):
        answers[index - 1].append(tuple(pair))
    return answers


def counters(conn, queries, **arguments):
    """What EXPLAIN ANALYZE says of the search and its scan."""
    statement, values = call(queries, arguments)
    [[[plan]]] = conn.execute("EXPLAIN (ANALYZE, FORMAT JSON) " + statement, values)
    merged, nodes = {}, [plan["Plan"]]
    for node in nodes:
        merged |= node
        nodes += node.get("Plans", [])
    return merged


def plain_sql(conn, queries, metric="l2", k=10, where="true"):
    """The same answers from the operator and a sort, behind a fence that keeps the index out."""
    statement = f"""
        WITH scored AS MATERIALIZED (
            SELECT id, v {OPERATORS[metric]} %s AS distance, ctid AS place FROM items WHERE {where})
        SELECT id, distance FROM scored WHERE distance <> 'NaN'
        ORDER BY distance, place LIMIT {k}"""
    return [conn.execute(statement, [query], binary=True).fetchall() for query in queries]


def distances(rows, queries, metric="l2"):
    """[query][row], in NumPy and double precision."""
    rows, queries = rows.astype(np.float64), queries.astype(np.float64)
    products = queries @ rows.T
    row_squares, query_squares = (rows**2).sum(1)[None], (queries**2).sum(1)[:, None]
    if metric == "l2":
        return np.sqrt(np.maximum(0, row_squares + query_squares - 2 * products))
    return 1 - products / np.sqrt(row_squares * query_squares) if metric == "cosine" else -products


def recall(answers, true_distances, k=10):
    truth = np.argpartition(true_distances, k - 1, axis=1)[:, :k]
    assert {len(answer) for answer in answers} == {k}
    found = [
        len({row for row, _ in got} & set(best)) for got, best in zip(answers, truth, strict=True)
    ]
    return sum(found) / truth.size
