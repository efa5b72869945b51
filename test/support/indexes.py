"""Making `items_idx`, and looking at its state."""

import re

from psycopg.rows import namedtuple_row

from support.sql import debug_messages, scalar

OPERATORS = {"l2": "<->", "cosine": "<=>", "ip": "<#>", "maxsim": "<@#>"}
OPERATORS |= {"l1": "<+>", "hamming": "<~>", "jaccard": "<%%>"}  # as psycopg needs it
METRICS = ["l2", "cosine", "ip"]
QUANTIZERS = ["flat", "sq8", "pq4", "pq8", "rabitq"]


def create_index(conn, metric="l2", *, key=None, **options):
    """Replaces any earlier one.  `key` is another column or expression, with its operator class."""
    listed = ", ".join(f"{name} = {value}" for name, value in options.items())
    conn.execute("DROP INDEX IF EXISTS items_idx")
    conn.execute(
        f"CREATE INDEX items_idx ON items USING batchivf ({key or f'v array_{metric}_ops'})"
        + (f" WITH ({listed})" if listed else "")
    )


def info(conn):
    cursor = conn.cursor(row_factory=namedtuple_row)
    return cursor.execute("SELECT * FROM batchivf_info('items_idx')").fetchone()


def stats(conn):
    return scalar(conn, "SELECT batchivf_stats('items_idx')")


def index_bytes(conn):
    return scalar(conn, "SELECT pg_relation_size('items_idx')")


def check(conn):
    """Verify the index, and return its numbers of pages: all, free and orphaned."""
    messages = debug_messages(conn, "SELECT batchivf_check('items_idx')")
    return tuple(map(int, re.search(r"(\d+) pages: (\d+) free, (\d+) orph", messages).groups()))


def index_wal(conn, verbose_vacuum):
    """What the index says that it did, and the bytes of WAL that it says this took."""
    said = []

    def listen(notice):
        if notice.message_primary.startswith('index "items_idx"'):
            said.append(f"{notice.message_primary}. {notice.message_detail}")

    conn.add_notice_handler(listen)
    conn.execute(verbose_vacuum)
    conn.remove_notice_handler(listen)
    text = "\n".join(said)
    return text, sum(map(int, re.findall(r"WAL: (\d+) bytes", text)))
