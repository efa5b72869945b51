"""PySpark: the neighbours of a DataFrame's vectors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import pyarrow
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructField, StructType

from batchivf._keyed import input_columns, name_keys, result_schema, search_keyed
from batchivf._session import SearchSession

__all__ = ["search"]


def search(
    session: SearchSession, frame: DataFrame, *, key: str | Sequence[str], vector: str
) -> DataFrame:
    """Return a row for each neighbour: query_<key>, rank, distance and the session's columns.

    Each partition is searched over one connection, on one of the session's snapshots, so run
    the action while the session is open.  `vector` is a column of arrays.
    """
    ticket = session.ticket
    keys = name_keys(ticket, key)
    fields = [StructField(new, frame.schema[old].dataType) for old, new in keys.items()]
    fields += from_arrow_schema(result_schema(ticket), prefer_timestamp_ntz=True).fields

    def search_partition(batches: Iterable[pyarrow.RecordBatch]) -> Iterator[pyarrow.RecordBatch]:
        task = TaskContext.get()
        with closing(ticket.join(task.partitionId() if task else 0)) as own:
            for table in search_keyed(own, batches, keys, vector):
                yield from table.to_batches()

    quoted = ["`" + name.replace("`", "``") + "`" for name in input_columns(ticket, keys, vector)]
    return frame.select(*quoted).mapInArrow(search_partition, StructType(fields))
