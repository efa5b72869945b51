"""LangChain's and LlamaIndex's stores of a data set: as they come with hnsw, and with batchivf.

A query's text is its number, which a stand-in model looks up, and a row's text is its id.
"""

import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from batchivf import langchain, llama_index
from langchain_core.embeddings import Embeddings
from langchain_postgres import PGEngine, PGVector, PGVectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.schema import QueryBundle, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.core.vector_stores.utils import node_to_metadata_dict
from llama_index.vector_stores.postgres import PGVectorStore as LlamaStore

from bench.datasets import Dataset
from bench.sweep import K
from tools.cluster import Cluster
from tools.vectors import encode

TENANTS = 10
# Takes queries' numbers, and returns each one's documents or nodes.
Call = Callable[[Sequence[int]], list[list[Any]]]


@dataclass(frozen=True)
class Site:
    """A database, for one framework and one kind of index."""

    cluster: Cluster
    database: str
    data: Dataset
    ours: bool

    def url(self, driver: str) -> str:
        address = f"host={self.cluster.host}&port={self.cluster.port}"
        return f"postgresql+{driver}://postgres@/{self.database}?{address}"

    def load(self, table: str, columns: dict[str, str], rows: Iterable[Sequence[Any]]) -> None:
        """Copy in what the store's own inserts would write, and build hnsw if it is the peer's."""
        vectors = map(bytes, encode(self.data.base, "vector"))
        statement = f"COPY {table} ({', '.join(columns)}, embedding) FROM STDIN (FORMAT binary)"
        with self.cluster.connect(self.database) as conn:
            conn.execute(f"ALTER TABLE {table} ALTER embedding SET STORAGE PLAIN")
            with conn.cursor().copy(statement) as copy:
                copy.set_types([*columns.values(), "bytea"])
                for row, vector in zip(rows, vectors, strict=True):
                    copy.write_row((*row, vector))
            if not self.ours:
                conn.execute(f"CREATE INDEX ON {table} USING hnsw (embedding vector_cosine_ops)")

    def tenants(self) -> Iterable[tuple[int, dict[str, int]]]:
        return ((n, {"tenant": n % TENANTS}) for n in range(len(self.data.base)))


class Lookup(Embeddings):
    def __init__(self, vectors: list[list[float]]) -> None:
        self.vectors = vectors

    def embed_query(self, text: str) -> list[float]:
        return self.vectors[int(text)]

    async def aembed_query(self, text: str) -> list[float]:
        return self.embed_query(text)

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(map(self.embed_query, texts))


class LangChainStore:
    name = "LangChain's PGVectorStore"
    table = "notes"

    def __init__(self, site: Site) -> None:
        self.ours = site.ours
        self.store = self.make(site, Lookup(site.data.queries.tolist()))
        if site.ours:
            self.store.apply_vector_index(langchain.BatchIvfIndex())

    def make(self, site: Site, model: Lookup) -> Any:
        engine = PGEngine.from_connection_string(site.url("asyncpg"))
        engine.init_vectorstore_table(self.table, site.data.dimensions)
        columns = {"langchain_id": "uuid", "content": "text", "langchain_metadata": "json"}
        rows = ((uuid.UUID(int=n), str(n), metadata) for n, metadata in site.tenants())
        site.load(self.table, columns, rows)
        self.reconnect = lambda: engine._run_as_sync(engine._pool.dispose())
        kind = langchain.BatchIvfVectorStore if site.ours else PGVectorStore
        return kind.create_sync(engine, model, self.table)

    def calls(self, tenant: int | None) -> dict[str, Call]:
        """Return the ways to search for many queries."""
        settings = {"k": K, "filter": None if tenant is None else {"tenant": tenant}}
        retriever = self.store.as_retriever(search_kwargs=settings)
        batch: Call = lambda numbers: retriever.batch(list(map(str, numbers)))  # noqa: E731
        if self.ours:
            return {"batch": batch}
        return {
            "batch": batch,
            "invoke": lambda numbers: [retriever.invoke(str(n)) for n in numbers],
        }

    @staticmethod
    def row_id(document: Any) -> int:
        return int(document.page_content)


class OlderLangChainStore(LangChainStore):
    name = "LangChain's PGVector"
    table = "langchain_pg_embedding"

    def make(self, site: Site, model: Lookup) -> Any:
        kind = langchain.BatchIvfPGVector if site.ours else PGVector
        store = kind(model, connection=site.url("psycopg"), embedding_length=site.data.dimensions)
        [(own,)] = site.cluster.execute("SELECT uuid FROM langchain_pg_collection", site.database)
        columns = {"id": "text", "collection_id": "uuid", "document": "text", "cmetadata": "jsonb"}
        rows = ((str(uuid.UUID(int=n)), own, str(n), metadata) for n, metadata in site.tenants())
        site.load(self.table, columns, rows)
        self.reconnect = store._engine.dispose
        return store


class LlamaIndexStore:
    name = "LlamaIndex"

    def __init__(self, site: Site) -> None:
        self.ours, self.vectors = site.ours, site.data.queries.tolist()
        dimensions = site.data.dimensions
        where = site.url("psycopg2"), site.url("asyncpg"), "notes"
        store = LlamaStore(*where, embed_dim=dimensions)
        store.add([])
        nodes = (TextNode(text=str(n), metadata=metadata) for n, metadata in site.tenants())
        rows = ((n.node_id, n.text, node_to_metadata_dict(n, remove_text=True)) for n in nodes)
        site.load("data_notes", {"node_id": "text", "text": "text", "metadata_": "json"}, rows)
        if site.ours:
            store = llama_index.BatchIvfVectorStore(*where, embed_dim=dimensions)
            store.add([])
        self.index = VectorStoreIndex.from_vector_store(store, MockEmbedding(dimensions))
        self.reconnect = store.client.dispose

    def calls(self, tenant: int | None) -> dict[str, Call]:
        own = MetadataFilters(filters=[MetadataFilter(key="tenant", value=tenant)])
        settings = {"similarity_top_k": K, "filters": None if tenant is None else own}

        def bundles(numbers: Sequence[int]) -> list[Any]:
            return [QueryBundle(str(n), embedding=self.vectors[n]) for n in numbers]

        if self.ours:
            batched = llama_index.BatchIvfRetriever(self.index, **settings)
            return {"retrieve_batch": lambda numbers: batched.retrieve_batch(bundles(numbers))}
        retriever = self.index.as_retriever(**settings)
        return {"retrieve": lambda numbers: list(map(retriever.retrieve, bundles(numbers)))}

    @staticmethod
    def row_id(node: Any) -> int:
        return int(node.text)


AnyStore = LangChainStore | LlamaIndexStore
STORES: list[type[AnyStore]] = [LangChainStore, OlderLangChainStore, LlamaIndexStore]
