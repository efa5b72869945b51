"""Search batches of vectors in PostgreSQL with the batchivf extension.

The adapters are imported by name: batchivf.sqlalchemy, .django, .ray and .spark.
"""

from batchivf._call import SearchArguments
from batchivf._each import Each, each
from batchivf._neighbors import Neighbors
from batchivf._search import search
from batchivf._session import ConnectionLost, SearchSession, open_search

__all__ = [
    "ConnectionLost",
    "Each",
    "Neighbors",
    "SearchArguments",
    "SearchSession",
    "each",
    "open_search",
    "search",
]
