"""Answers that owe nothing to the index, and comparisons with them."""

import numpy as np

from support.indexes import OPERATORS
from support.searches import EVERYTHING, ids_of, search


def without_index(conn, query, params=None):
    """What PostgreSQL answers by itself."""
    with conn.transaction(force_rollback=True):
        conn.execute("SET LOCAL batchivf.enable_scan = off")
        return conn.execute(query, params, prepare=False).fetchall()


def plain_sql(conn, queries, metric="l2", k=10, where="true"):
    """What search() should give: the operator and a sort, behind a fence that keeps indexes out."""
    statement = f"""
        WITH scored AS MATERIALIZED (
            SELECT id, v {OPERATORS[metric]} %s AS distance, ctid AS place FROM items WHERE {where})
        SELECT id, distance FROM scored WHERE distance <> 'NaN'
        ORDER BY distance, place LIMIT {k}"""
    return [conn.execute(statement, [query], binary=True).fetchall() for query in queries]


def plain_ids(conn, queries, **arguments):
    return ids_of(plain_sql(conn, queries, **arguments))


def assert_exact(conn, queries, k=10):
    assert search(conn, queries, k=k, **EVERYTHING) == plain_sql(conn, queries, k=k)


def distances(rows, queries, metric="l2"):
    """[query][row], in NumPy and double precision."""
    rows, queries = rows.astype(np.float64), queries.astype(np.float64)
    products = queries @ rows.T
    row_squares, query_squares = (rows**2).sum(1)[None], (queries**2).sum(1)[:, None]
    if metric == "l2":
        return np.sqrt(np.maximum(0, row_squares + query_squares - 2 * products))
    return 1 - products / np.sqrt(row_squares * query_squares) if metric == "cosine" else -products


def recall(answers, true_distances, k=10, first_id=0):
    truth = first_id + np.argpartition(true_distances, k - 1, axis=1)[:, :k]
    assert {len(answer) for answer in answers} == {k}
    found = [
        len({row for row, _ in got} & set(best)) for got, best in zip(answers, truth, strict=True)
    ]
    return sum(found) / truth.size


def default_recall(conn, queries, vectors, first_id=0):
    """Mean recall@10 with no settings; `vectors` are the table's rows."""
    return recall(search(conn, queries), distances(vectors, queries), first_id=first_id)
