"""Arrow batches of keys and vectors in, their neighbours out: what Ray and Spark share."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow

from batchivf._session import SearchSession, Ticket


def name_keys(ticket: Ticket, key: str | Sequence[str]) -> dict[str, str]:
    """Map each key column to its name in the output, where the table's columns also stand."""
    names = {name: f"query_{name}" for name in ([key] if isinstance(key, str) else key)}
    if not names:
        raise ValueError("name at least one key column")
    if clash := set(names.values()) & (set(ticket.search.types) - {"query_index"}):
        raise ValueError(f"the output would have two columns named {clash.pop()!r}")
    return names


def input_columns(ticket: Ticket, keys: Iterable[str], vector: str) -> list[str]:
    """Name the columns that a search reads, once each."""
    names = [*keys, vector]
    for param in ticket.search.each:
        if param.column is None:
            raise TypeError("rows are searched in no fixed order here: give each() a column's name")
        names.append(param.column)
    return list(dict.fromkeys(names))


def result_schema(ticket: Ticket) -> pyarrow.Schema:
    """Return the output's columns that follow the keys."""
    return ticket.search.no_neighbors().to_arrow().drop_columns("query_index").schema


def search_keyed(
    session: SearchSession,
    batches: Iterable[pyarrow.RecordBatch | pyarrow.Table],
    keys: dict[str, str],
    vector: str,
) -> Iterator[pyarrow.Table]:
    waiting: list[pyarrow.Table] = []

    def noting_keys() -> Iterator[pyarrow.RecordBatch | pyarrow.Table]:
        for rows in batches:
            waiting.append(pyarrow.table({new: rows.column(old) for old, new in keys.items()}))
            yield rows

    for found in session.map_batches(noting_keys(), vector=vector):
        held = pyarrow.concat_tables(waiting)
        waiting[:] = [held.slice(len(found.queries))]
        output = held.take(found.query_index - found.queries.start)
        results = found.to_arrow().drop_columns("query_index")
        for name in results.column_names:
            output = output.append_column(name, results[name])
        yield output
