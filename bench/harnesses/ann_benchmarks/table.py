"""A harness's rows in PostgreSQL.  It is copied elsewhere, so needs only psycopg and NumPy."""

import io
import struct
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import psycopg
from psycopg import sql

FLOAT4_OID = psycopg.postgres.types["float4"].oid


def real_array(vector: Any) -> bytes:
    """Encode a vector as a binary real[], with no Python object for each element."""
    cells = np.empty(len(vector), [("length", ">i4"), ("value", ">f4")])
    cells["length"], cells["value"] = 4, vector
    return struct.pack(">5i", 1, 0, FLOAT4_OID, len(vector), 1) + cells.tobytes()


def bit_string(vector: Any) -> bytes:
    return struct.pack(">i", len(vector)) + np.packbits(np.asarray(vector, bool)).tobytes()


class Table:
    """One connection, and the table harness_items in its database."""

    def __init__(self, dsn: str, metric: str) -> None:
        self.conn = psycopg.connect(dsn, autocommit=True, prepare_threshold=0)
        self.metric = metric
        self.bits = metric == "hamming"
        self.condition: sql.Composable = sql.SQL("")
        self.statements: dict[int, bytes] = {}

    def create(self) -> None:
        """Replace the table with an empty one."""
        extension, kind = ("batchivf_pgvector", "varbit") if self.bits else ("batchivf", "real[]")
        self.conn.execute(f"CREATE EXTENSION IF NOT EXISTS {extension} CASCADE")
        self.conn.execute("DROP TABLE IF EXISTS harness_items")
        self.conn.execute(
            f"CREATE TABLE harness_items (id bigint PRIMARY KEY, label text, embedding {kind})"
        )
        # ANALYZE would spend minutes counting the array's most common elements.
        self.conn.execute("ALTER TABLE harness_items ALTER embedding SET STATISTICS 0")

    def insert(self, ids: Sequence[int], vectors: Any, labels: Sequence[str] | None = None) -> None:
        with self.conn.cursor().copy("COPY harness_items FROM STDIN (FORMAT binary)") as copy:
            copy.set_types(["int8", "text", "bytea"])
            for key, label, vector in zip(ids, labels or repeat(None), vectors, strict=False):
                copy.write_row((key, label, (bit_string if self.bits else real_array)(vector)))

    def index(self, options: Mapping[str, Any], keyed: bool = False) -> None:
        """Build the index anew.  If `keyed`, the label is its key."""
        parameters = [
            sql.SQL("{} = {}").format(sql.Identifier(name), str(value))
            for name, value in options.items()
        ]
        self.conn.execute("DROP INDEX IF EXISTS harness_index")
        self.conn.execute(
            sql.SQL(
                "CREATE INDEX harness_index ON harness_items USING batchivf ({}embedding {}) {}"
            ).format(
                sql.SQL("label, " if keyed else ""),
                sql.Identifier(f"{'bit' if self.bits else 'array'}_{self.metric}_ops"),
                sql.SQL("WITH ({})" if options else "").format(sql.SQL(", ").join(parameters)),
            )
        )
        self.conn.execute("VACUUM (ANALYZE) harness_items")
        self.conn.execute("SELECT batchivf_prewarm('harness_index')")

    def index_bytes(self) -> int:
        query = "SELECT coalesce(pg_relation_size(to_regclass('harness_index')), 0)"
        return int(self.conn.execute(query).fetchall()[0][0])

    def set(self, name: str, value: object) -> None:
        self.conn.execute("SELECT set_config(%s, %s, false)", [name, str(value)])

    def filter(self, condition: str, value: object) -> None:
        """Search only the rows that pass a condition with one parameter."""
        self.condition = sql.SQL(", filter => {}, params => ARRAY[{}]").format(
            condition, str(value)
        )
        self.statements.clear()

    def search(self, queries: Any, k: int) -> list[list[int]]:
        """Return the ids of each query's nearest rows, from one prepared statement."""
        if k not in self.statements:
            call = sql.SQL("NULL::harness_items, 'embedding', $1::bytea, {}, metric => {}{}")
            statement = sql.SQL(
                "SELECT array_agg(query_index), array_agg((item).id) FROM batchivf_search({})"
            ).format(call.format(k, self.metric, self.condition))
            self.statements[k] = statement.as_bytes(self.conn)
        file = io.BytesIO()
        np.save(file, np.ascontiguousarray(queries, bool if self.bits else np.float32))
        cursor = psycopg.RawCursor(self.conn)
        [(numbers, ids)] = cursor.execute(self.statements[k], [file.getvalue()], binary=True)
        found: list[list[int]] = [[] for _ in range(len(queries))]
        for number, key in zip(numbers or (), ids or (), strict=True):
            found[number - 1].append(key)
        return found
