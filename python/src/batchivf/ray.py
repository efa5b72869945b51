"""Ray Data: the neighbours of a dataset's vectors."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow
from ray.data import ActorPoolStrategy, Dataset

from batchivf._keyed import input_columns, name_keys, search_keyed
from batchivf._session import SearchSession, Ticket

__all__ = ["search"]

MICRO_BATCHES_PER_CALL = 8


class Searcher:
    """An actor, which keeps its connection from one batch to the next."""

    def __init__(self, ticket: Ticket, keys: dict[str, str], vector: str) -> None:
        self.session = ticket.join(os.getpid())
        self.keys = keys
        self.vector = vector

    def __call__(self, rows: pyarrow.Table) -> Iterator[pyarrow.Table]:
        yield from search_keyed(self.session, [rows], self.keys, self.vector)


def search(
    session: SearchSession,
    dataset: Dataset,
    *,
    key: str | Sequence[str],
    vector: str,
    actors: int = 4,
    **options: Any,
) -> Dataset:
    """Return a row for each neighbour: query_<key>, rank, distance and the session's columns.

    Up to `actors` actors search on the session's snapshots, so consume the dataset while the
    session is open.  `options` go to Dataset.map_batches.
    """
    ticket = session.ticket
    keys = name_keys(ticket, key)
    defaults: dict[str, Any] = {
        "batch_size": MICRO_BATCHES_PER_CALL * ticket.batch_size,
        "compute": ActorPoolStrategy(min_size=1, max_size=actors),
        # An actor mostly waits for the server.
        "num_cpus": 0.25,
    }
    return dataset.select_columns(input_columns(ticket, keys, vector)).map_batches(
        Searcher,
        fn_constructor_args=(ticket, keys, vector),
        batch_format="pyarrow",
        **defaults | options,
    )
