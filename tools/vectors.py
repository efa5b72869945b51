"""NumPy arrays to and from PostgreSQL in binary, and seeded vectors to test with."""

import struct
from typing import Any

import numpy as np
import psycopg
from numpy.typing import NDArray
from psycopg import sql
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, PyFormat

Connection = psycopg.Connection[tuple[Any, ...]]
Array = NDArray[Any]

SCALARS = {
    "bool": "?",
    "int2": ">i2",
    "int4": ">i4",
    "int8": ">i8",
    "float4": ">f4",
    "float8": ">f8",
}
PGVECTOR = {"vector": ">f4", "halfvec": ">f2"}
COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
COPY_CHUNK_BYTES = 8 << 20


def fill_rows(count: int, *fields: bytes | tuple[Array, str]) -> NDArray[np.uint8]:
    """Lay out rows of bytes from constant fields and (a value per row, its dtype) pairs."""
    parts = [
        np.broadcast_to(np.frombuffer(field, np.uint8), (count, len(field)))
        if isinstance(field, bytes)
        else np.ascontiguousarray(*field).reshape(count, -1).view(np.uint8)
        for field in fields
    ]
    return np.concatenate(parts, axis=1)


def array_header(shape: tuple[int, ...], element_oid: int) -> bytes:
    bounds = [number for length in shape for number in (length, 1)]
    return struct.pack(f">iiI{len(bounds)}i", len(shape), 0, element_oid, *bounds)


def encode_arrays(values: Array, element: str) -> NDArray[np.uint8]:
    """Encode each of `values` as an array of a built-in element type, one to a row."""
    header = array_header(values.shape[1:], psycopg.postgres.types[element].oid)
    cell = np.dtype([("length", ">i4"), ("value", SCALARS[element])])
    rows = np.empty(len(values), [("header", f"V{len(header)}"), ("cells", cell, values.shape[1:])])
    rows["header"] = header
    rows["cells"]["length"] = cell["value"].itemsize
    rows["cells"]["value"] = values
    return rows.view(np.uint8).reshape(len(values), -1)


def encode(values: Array, type_name: str) -> NDArray[np.uint8]:
    """Encode each of `values` in the binary format of the type that pg_type calls so."""
    if type_name in SCALARS:
        return fill_rows(len(values), (values, SCALARS[type_name]))
    if type_name in PGVECTOR:
        header = struct.pack(">hh", values.shape[1], 0)
        return fill_rows(len(values), header, (values, PGVECTOR[type_name]))
    if type_name in ("bit", "varbit"):
        length = struct.pack(">i", values.shape[1])
        return fill_rows(len(values), length, (np.packbits(values != 0, axis=1), "u1"))
    if type_name.removeprefix("_") in SCALARS:
        return encode_arrays(values, type_name.removeprefix("_"))
    raise TypeError(f"cannot send NumPy values as {type_name}")


def decode_array(data: Buffer | None, dtype: str) -> Array:
    """Read a binary 1-D array without NULLs, whose elements have a big-endian dtype."""
    if data is None:
        return np.empty(0, dtype)
    return np.frombuffer(data, [("length", ">i4"), ("value", dtype)], offset=20)["value"]


class RealArrayDumper(Dumper):
    """Sends an array of floats, of any shape, as real[]."""

    format = psycopg.pq.Format.BINARY
    element = "float4"
    oid = psycopg.postgres.types[element].array_oid

    def get_key(self, obj: Array, format: PyFormat) -> Any:
        return (np.ndarray, np.int64) if obj.dtype.kind in "iu" else np.ndarray

    def upgrade(self, obj: Array, format: PyFormat) -> Dumper:
        return BigintArrayDumper(self.cls) if obj.dtype.kind in "iu" else self

    def dump(self, obj: Array) -> Buffer:
        return encode_arrays(obj[None], self.element).ravel().data


class BigintArrayDumper(RealArrayDumper):
    """Sends an array of integers as bigint[]."""

    element = "int8"
    oid = psycopg.postgres.types[element].array_oid


def register_numpy(connection: Connection) -> None:
    connection.adapters.register_dumper(np.ndarray, RealArrayDumper)


def copy_rows(connection: Connection, table: str, **columns: Array) -> None:
    """Load a table by binary COPY: copy_rows(conn, "items", id=ids, embedding=vectors).

    Columns may be booleans, numbers, arrays of those, vector, halfvec or bit.
    """
    query = """SELECT attname, typname FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
               WHERE attrelid = %s::regclass"""
    target = sql.Identifier(*table.split("."))
    types = {row[0]: row[1] for row in connection.execute(query, [target.as_string()])}
    columns = {name: np.asarray(values) for name, values in columns.items()}
    [count] = {len(values) for values in columns.values()}
    step = 1 + COPY_CHUNK_BYTES // (1 + sum(values[:1].nbytes for values in columns.values()))
    names = sql.SQL(", ").join(map(sql.Identifier, columns))
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT binary)").format(target, names)
    with connection.cursor().copy(statement) as copy:
        copy.write(COPY_HEADER)
        for start in range(0, count, step):
            fields: list[bytes | tuple[Array, str]] = [struct.pack(">h", len(columns))]
            for name, values in columns.items():
                encoded = encode(values[start : start + step], types[name])
                fields += [struct.pack(">i", encoded.shape[1]), (encoded, "u1")]
            copy.write(fill_rows(min(step, count - start), *fields).tobytes())
        copy.write(struct.pack(">h", -1))


def clustered(
    rng: np.random.Generator, count: int, dimensions: int, clusters: int = 50, spread: float = 0.3
) -> NDArray[np.float32]:
    """Draw vectors around random centres.  Slice one draw into rows and like queries."""
    centres = rng.standard_normal((clusters, dimensions), np.float32)
    noise = rng.standard_normal((count, dimensions), np.float32)
    return centres[rng.integers(clusters, size=count)] + np.float32(spread) * noise
