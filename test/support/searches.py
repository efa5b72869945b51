"""Calls of batchivf_search, and the work that they do."""

import re

from support.plans import explain

STRATEGIES = ["auto", "exact", "mask", "recheck"]

# Every list probed and every candidate reranked: the index is read, and the answer is exact.
EVERYTHING = {"probes": 65536, "refine": 1e9}
THOROUGH = ", ".join(f"{name} => {value}" for name, value in EVERYTHING.items())


def be_thorough(conn):
    conn.execute("SET batchivf.probes = 10000; SET batchivf.refine = 100000")


def call(queries, table="items", **arguments):
    """A statement and its parameters."""
    named = "".join(f", {name} => %s" for name in arguments)
    return (
        "SELECT query_index, (item).id, distance "
        f"FROM batchivf_search(NULL::{table}, 'v', %s{named})",
        [queries, *arguments.values()],
    )


def search(conn, queries, **arguments):
    """For each query, its (id, distance) pairs in order."""
    answers = [[] for _ in queries]
    for index, *pair in conn.execute(*call(queries, **arguments), binary=True):
        answers[index - 1].append(tuple(pair))
    return answers


def ids_of(answers):
    return [[row_id for row_id, _ in answer] for answer in answers]


def search_ids(conn, queries, **arguments):
    return ids_of(search(conn, queries, **arguments))


def counters(conn, queries, **arguments):
    """What EXPLAIN ANALYZE says of the search and its scan."""
    plan = explain(conn, *call(queries, **arguments))
    return {name: value for node in plan for name, value in node.items()}


def index_work(conn, queries, **arguments):
    """Rows Scored and the other counters that repeat from run to run; the index must be used."""
    seen = counters(conn, queries, **arguments)
    assert seen["Index Name"] == "items_idx"
    return {name: n for name, n in seen.items() if re.fullmatch(r"(Lists|Rows) \w+", name)}
