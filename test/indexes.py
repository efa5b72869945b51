"""What the tests of storage and maintenance share: a table `items` with an index `items_idx`."""

import re
import threading
from contextlib import contextmanager

import numpy as np
from engine_support import distances
from plans import scans
from psycopg.rows import namedtuple_row

from tools.vectors import copy_rows

EVERYTHING = "probes => 65536, refine => 1e6"


def create_table(conn, vectors=None, options="autovacuum_enabled = off"):
    conn.execute(f"CREATE TABLE items (id bigint PRIMARY KEY, v real[]) WITH ({options})")
    if vectors is not None:
        load(conn, vectors)


def create_index(conn, options="", key="v array_l2_ops"):
    options = f"WITH ({options})" if options else ""
    conn.execute(f"CREATE INDEX items_idx ON items USING batchivf ({key}) {options}")


def load(conn, vectors, first_id=0):
    copy_rows(conn, "items", id=first_id + np.arange(len(vectors)), v=vectors)


def scalar(conn, query, params=None):
    return conn.execute(query, params).fetchone()[0]


def info(conn):
    cursor = conn.cursor(row_factory=namedtuple_row)
    return cursor.execute("SELECT * FROM batchivf_info('items_idx')").fetchone()


def index_bytes(conn):
    return scalar(conn, "SELECT pg_relation_size('items_idx')")


def debug_messages(conn, statement):
    messages = []

    def note(diagnostic):
        messages.append(diagnostic.message_primary)

    conn.execute("SET client_min_messages = debug1")
    conn.add_notice_handler(note)
    try:
        conn.execute(statement)
    finally:
        conn.remove_notice_handler(note)
    conn.execute("RESET client_min_messages")
    return "\n".join(messages)


def check(conn):
    """Verify the index, and return its numbers of pages: all, free and orphaned."""
    messages = debug_messages(conn, "SELECT batchivf_check('items_idx')")
    return tuple(map(int, re.search(r"(\d+) pages: (\d+) free, (\d+) orph", messages).groups()))


def call(table, k, arguments):
    return f"batchivf_search(NULL::{table}, 'v', %s, {k} {arguments and ','} {arguments})"


def search(conn, queries, k=10, arguments="", table="items"):
    """Each query's ids, nearest first."""
    statement = f"SELECT query_index, (item).id FROM {call(table, k, arguments)}"
    rows = conn.execute(statement, [queries])
    answers = [[] for _ in queries]
    for query_index, row_id in rows:
        answers[query_index - 1].append(row_id)
    return answers


def plain_search(conn, queries, k=10, where="true"):
    """The same from a sort of the table: no index serves this ORDER BY."""
    query = f"SELECT id FROM items WHERE {where} ORDER BY (v <-> %s) + 0, ctid LIMIT {k}"
    return [[row[0] for row in conn.execute(query, [vector])] for vector in queries]


def assert_exact(conn, queries, k=10):
    assert search(conn, queries, k, EVERYTHING) == plain_search(conn, queries, k)


def search_counters(conn, queries, arguments="", table="items"):
    """Rows Scored and the like, from EXPLAIN ANALYZE; the index must have been used."""
    [scan] = scans(conn, f"SELECT distance FROM {call(table, 10, arguments)}", [queries])
    assert scan["Index Name"] == "items_idx"
    return {name: n for name, n in scan.items() if re.fullmatch(r"(Lists|Rows) \w+", name)}


def recall(conn, queries, vectors, first_id=0):
    """Mean recall@10 with default settings, against NumPy; `vectors` are the table's rows."""
    truth = first_id + np.argpartition(distances(vectors, queries), 10)[:, :10]
    found = search(conn, queries)
    return np.mean([len(set(a) & set(b)) for a, b in zip(found, truth, strict=True)]) / 10


@contextmanager
def repeating(*actions, ends_with=()):
    """Call each action over and over in a thread of its own while the block runs.

    An exception listed in `ends_with` ends its thread quietly; any other fails the test.
    Yields how often each has finished.
    """
    stop = threading.Event()
    counts = [0] * len(actions)
    failures = []

    def run(number):
        try:
            while not stop.is_set():
                actions[number]()
                counts[number] += 1
        except ends_with:
            pass
        except BaseException as failure:
            failures.append(failure)
            counts[:] = [float("inf")] * len(counts)  # so that nobody waits for them

    threads = [threading.Thread(target=run, args=[i]) for i in range(len(actions))]
    for thread in threads:
        thread.start()
    try:
        yield counts
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]
