"""Search batches of vectors in PostgreSQL with the batchivf extension.

The adapters are imported by name: batchivf.sqlalchemy, .django, .langchain, .llama_index, .ray
and .spark.
"""

from batchivf._call import SearchArguments
from batchivf._each import Each, each
from batchivf._neighbors import Neighbors
from batchivf._search import asearch, search
from batchivf._session import ConnectionLost, SearchSession, open_search

__version__ = "0.2.0"

__all__ = [
    "ConnectionLost",
    "Each",
    "Neighbors",
    "SearchArguments",
    "SearchSession",
    "asearch",
    "each",
    "open_search",
    "search",
]
