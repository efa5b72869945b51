"""Query vectors, in whatever container, as one array and then a .npy file."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchivf._containers import Numbers, is_nested, is_null, numbers, unwrap


@dataclass(frozen=True)
class Batch:
    """Queries along the first axis.  Those that are `missing` hold nothing of meaning."""

    values: Numbers
    missing: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.missing)

    def __getitem__(self, part: slice) -> "Batch":
        return Batch(self.values[part], self.missing[part])

    @property
    def given(self) -> bool:
        """Is there a query that is not missing?"""
        return not self.missing.all()

    def npy(self) -> bytes:
        """Return the file that the server reads.

        It has no way to say NULL, so a vector that any column accepts stands in for each missing
        query, which keeps the numbering; the statement drops their rows.
        """
        values = self.values
        if not self.given:
            values = np.empty((0, 1), np.float32)
        elif self.missing.any():
            values = values.copy()
            values[self.missing] = 0
            # Of a lone byte, the column may have only the high bits: borrow one that is sent.
            lone_byte = values.dtype == np.uint8 and values.shape[1:] == (1,)
            values[self.missing, ..., :1] = values.max() if lone_byte else 1
        header = io.BytesIO()
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
        np.lib.format.write_array_header_1_0(
            header, {"descr": values.dtype.str, "fortran_order": False, "shape": values.shape}
        )
        return b"".join([header.getvalue(), values.reshape(-1).data])


def whole(values: Numbers) -> Batch:
    return Batch(values, np.zeros(len(values), np.bool_))


def concatenate(parts: Sequence[Batch], first_index: int) -> Batch:
    """Join batches, padding short multivector queries with zero vectors."""
    if len(parts) == 1:
        return parts[0]
    missing = np.concatenate([part.missing for part in parts] or [np.zeros(0, np.bool_)])
    starts = np.cumsum([0, *map(len, parts)])
    present = [
        (int(at), part.values) for at, part in zip(starts, parts, strict=False) if part.given
    ]
    shapes = [values.shape[1:] for _, values in present]
    for (start, _), shape in zip(present, shapes, strict=True):
        if (len(shape), shape[-1]) != (len(shapes[0]), shapes[0][-1]):
            raise ValueError(
                f"query {first_index + start} has shape {shape}, "
                f"but an earlier one has shape {shapes[0]}"
            )
    dtype = np.result_type(np.uint8, *{values.dtype for _, values in present})
    joined = np.zeros((len(missing), *max(shapes, default=(0,))), dtype)
    for start, values in present:
        joined[start : start + len(values), : values.shape[1]] = values
    return Batch(joined, missing)


def null_query() -> Batch:
    return Batch(np.empty((1, 0), np.float32), np.ones(1, np.bool_))


def one_query(query: Any, query_index: int) -> Batch:
    try:
        query = unwrap(query)
        return null_query() if is_null(query) else whole(numbers(query)[None])
    except ValueError as error:
        raise ValueError(f"query {query_index}: {error}") from None


def as_batch(queries: Any, multivector: bool = False, first_index: int = 1) -> Batch:
    """Read a batch, or one query.  A missing value, alone or in a sequence, is a NULL query."""
    queries = unwrap(queries)
    if queries is None:
        return null_query()
    if is_nested(queries):
        parts = [one_query(query, n) for n, query in enumerate(queries, first_index)]
        batch = concatenate(parts, first_index)
    else:
        values = numbers(queries)
        batch = whole(values[None] if values.ndim == 1 and values.size else values)

    if multivector and batch.values.ndim == 2 and batch.given:
        if batch.missing.any():
            raise ValueError("a query must not contain None")
        return whole(batch.values[None])
    return batch


def is_single(queries: Any, batch: Batch) -> bool:
    """Was the batch read from one query, and not from a sequence of them?"""
    if len(batch) != 1 or not batch.given:
        return unwrap(queries) is None
    return numbers(queries).ndim < batch.values.ndim


def micro_batches(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Cut and join a stream of batches into those of `size` queries; the last may have fewer."""
    parts: list[Batch] = []
    held = 0
    first_index = 1
    for batch in batches:
        rest = batch
        while len(rest):
            parts.append(rest[: size - held])
            rest = rest[size - held :]
            held += len(parts[-1])
            if held == size:
                yield concatenate(parts, first_index)
                parts, held, first_index = [], 0, first_index + size
        if parts:
            # The producer may fill the same buffer again.
            parts[-1] = Batch(parts[-1].values.copy(), parts[-1].missing)
    if parts:
        yield concatenate(parts, first_index)
