"""Query vectors, in whatever container, as one float32 array and then a .npy file."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Batch:
    """Queries along the first axis.  Those that are `missing` hold nothing of meaning."""

    values: Floats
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

        It has no way to say NULL, so a vector of ones stands in for each missing query, which
        keeps the numbering; the statement drops their rows.
        """
        values = self.values
        if not self.given:
            values = np.empty((0, 1), np.float32)
        elif self.missing.any():
            values = values.copy()
            values[self.missing] = 1
        header = io.BytesIO()
        values = np.ascontiguousarray(values, "<f4")
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f4", "fortran_order": False, "shape": values.shape}
        )
        return b"".join([header.getvalue(), values.reshape(-1).data])


def unwrap(value: Any) -> Any:
    """Take the NumPy form of Arrow's arrays, pandas' series and pgvector's vectors."""
    if hasattr(value, "chunks") and hasattr(value, "combine_chunks"):
        value = value.combine_chunks()
    if hasattr(value, "to_numpy_ndarray"):
        return value.to_numpy_ndarray()
    if hasattr(value, "null_count") and hasattr(value, "buffers"):
        return value.to_numpy(zero_copy_only=False)
    return value.to_numpy() if hasattr(value, "to_numpy") else value


def is_nested(value: Any) -> bool:
    """Is it a container of vectors that NumPy has not laid out as one block?"""
    if isinstance(value, np.ndarray):
        if value.dtype != object or value.ndim == 0:
            return False
    elif not isinstance(value, list | tuple):
        return False
    first = next((item for item in value if item is not None), None)
    return not np.isscalar(first)


def floats(value: Any) -> Floats:
    value = unwrap(value)
    if np.ma.is_masked(value):
        raise ValueError("a query must not have masked elements")
    array = np.asarray([unwrap(item) for item in value] if is_nested(value) else value)
    if array.dtype == object and None in array.ravel().tolist():
        raise ValueError("a query must not contain None")
    if array.dtype.kind not in "fiuO" or array.ndim == 0:
        raise TypeError(f"queries must be arrays of numbers, not {type(value).__name__}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


def whole(values: Floats) -> Batch:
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
    joined = np.zeros((len(missing), *max(shapes, default=(0,))), np.float32)
    for start, values in present:
        joined[start : start + len(values), : values.shape[1]] = values
    return Batch(joined, missing)


def as_batch(queries: Any, multivector: bool = False, first_index: int = 1) -> Batch:
    """Read a batch, or one query.  None, alone or in a sequence, is a NULL query."""
    queries = unwrap(queries)
    null = Batch(np.empty((1, 0), np.float32), np.ones(1, np.bool_))
    if queries is None:
        return null
    if is_nested(queries):
        parts = [null if query is None else whole(floats(query)[None]) for query in queries]
        batch = concatenate(parts, first_index)
    else:
        values = floats(queries)
        batch = whole(values[None] if values.ndim == 1 and values.size else values)

    if multivector and batch.values.ndim == 2 and batch.given:
        if batch.missing.any():
            raise ValueError("a query must not contain None")
        return whole(batch.values[None])
    return batch


def is_single(queries: Any, batch: Batch) -> bool:
    """Was the batch read from one query, and not from a sequence of them?"""
    if len(batch) != 1 or not batch.given:
        return queries is None
    return floats(queries).ndim < batch.values.ndim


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
