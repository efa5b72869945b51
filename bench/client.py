"""Searches as a client sees them: binary parameters in, ids and distances out.

Statements are prepared, and a batch's answer comes back as three binary arrays, so that
neither side spends time on rows of the wire protocol.  Every system in PostgreSQL is run so.
"""

import io
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from psycopg import errors, pq, sql

from bench.sources import Floats, Ints
from tools.cluster import Cluster
from tools.vectors import array_header, decode_array, encode, fill_rows

OPERATORS = {"l2": "<->", "cosine": "<=>", "ip": "<#>"}


@dataclass(frozen=True)
class Answer:
    """The rows of a batch's answer, ordered by query and then distance."""

    query_index: Ints
    ids: Ints
    distances: NDArray[np.float64]

    def matrix(self, queries: int, k: int) -> Ints:
        """Return a row of k ids for each query, padded with -1."""
        order = np.argsort(self.query_index, kind="stable")
        numbers, ids = self.query_index[order], self.ids[order]
        if len(ids) == queries * k:
            return ids.reshape(queries, k)
        found = np.full((queries, k), -1)
        found[numbers - 1, np.arange(len(ids)) - np.searchsorted(numbers, numbers)] = ids
        return found


def npy(queries: Floats) -> bytes:
    """Make a .npy file with one copy of the elements, where np.save takes two."""
    queries, header = np.ascontiguousarray(queries), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(queries))
    return b"".join((header.getvalue(), queries.data))


class Client:
    """One connection, and the statements prepared on it."""

    def __init__(self, cluster: Cluster, user: str = "postgres") -> None:
        self.conn = cluster.connect(user=user)
        self.conn.prepare_threshold = None
        self.prepared: dict[str, bytes] = {}
        self.settings: dict[str, object] = {}

    def set(self, settings: Mapping[str, object]) -> None:
        """Change those of the session's settings that differ."""
        for name, value in settings.items():
            if self.settings.get(name) != value:
                self.conn.execute("SELECT set_config(%s, %s, false)", [name, str(value)])
                self.settings[name] = value

    def run(self, statement: str, *parameters: bytes) -> pq.abc.PGresult:
        pgconn = self.conn.pgconn
        if statement not in self.prepared:
            name = f"search{len(self.prepared)}".encode()
            checked(pgconn.prepare(name, statement.encode()))
            self.prepared[statement] = name
        binary = [1] * len(parameters)
        return checked(pgconn.exec_prepared(self.prepared[statement], parameters, binary, 1))

    def answer(self, rows: str, *parameters: bytes) -> Answer:
        """Run a query whose columns are query_index, id and distance."""
        columns = "array_agg(query_index::int), array_agg(id), array_agg(distance)"
        result = self.run(f"SELECT {columns} FROM ({rows}) found", *parameters)
        index, ids, distances = (result.get_value(0, column) for column in range(3))
        return Answer(
            decode_array(index, ">i4"), decode_array(ids, ">i4"), decode_array(distances, ">f8")
        )

    def search(
        self, table: str, queries: Floats, arguments: Mapping[str, object], spelling: str = "bytea"
    ) -> Answer:
        """Call batchivf_search, with the queries as a .npy file in a bytea or as real[]."""
        named = "".join(f", {name} => {sql.quote(value)}" for name, value in arguments.items())
        call = f"batchivf_search(NULL::{table}, 'embedding', $1::{spelling}{named})"
        parameter = npy(queries) if spelling == "bytea" else encode(queries[None], "_float4").data
        return self.answer(f"SELECT query_index, (item).id, distance FROM {call}", bytes(parameter))

    @cached_property
    def vector_oid(self) -> int:
        return int(self.conn.execute("SELECT 'vector'::regtype::oid").fetchall()[0][0])

    def vector_array(self, queries: Floats) -> bytes:
        """Encode queries as pgvector's vector[]."""
        vectors = encode(queries, "vector")
        cells = fill_rows(len(queries), struct.pack(">i", vectors.shape[1]), (vectors, "u1"))
        return array_header((len(queries),), self.vector_oid) + cells.tobytes()

    def nearest(self, table: str, metric: str, query: Floats, k: int, type_name: str) -> Ints:
        """Search for one vector in plain SQL; its type is _float4 or vector."""
        rows = knn(table, metric, f"$1::{type_name}", k)
        result = self.run(rows, encode(query[None], type_name).tobytes())
        ids = b"".join(result.get_value(row, 0) or b"" for row in range(result.ntuples))
        return np.frombuffer(ids, ">i4").astype(np.int64)


def knn(table: str, metric: str, query: str, k: int, where: str = "true") -> str:
    """Write one query's search in plain SQL."""
    return f"""SELECT t.id, t.embedding {OPERATORS[metric]} {query} AS distance
               FROM {table} t WHERE {where} ORDER BY distance LIMIT {k}"""


def knn_join(queries: str, table: str, metric: str, k: int, where: str = "true") -> str:
    """Write a batch's search in plain SQL; `queries` is a FROM item q(embedding, query_index)."""
    inner = knn(table, metric, "q.embedding", k, where)
    return f"SELECT q.query_index, n.id, n.distance FROM {queries} CROSS JOIN LATERAL ({inner}) n"


def checked(result: pq.abc.PGresult) -> pq.abc.PGresult:
    if result.status == pq.ExecStatus.FATAL_ERROR:
        raise errors.error_from_result(result)
    return result
