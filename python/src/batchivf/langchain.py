"""LangChain: langchain-postgres's two stores with batchivf's index, and batches as one search."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import sqlalchemy as sa
from langchain_core.documents import Document
from langchain_core.vectorstores.utils import maximal_marginal_relevance
from langchain_postgres import PGVector, PGVectorStore
from langchain_postgres.v2.indexes import DEFAULT_INDEX_NAME_SUFFIX, BaseIndex, QueryOptions
from langchain_postgres.vectorstores import DistanceStrategy

from batchivf._batch import Batch, as_batch
from batchivf._call import TuningArguments
from batchivf._index import IndexOptions, storage_parameters
from batchivf._langchain_retriever import BatchIvfRetriever
from batchivf._store import Hit, Store, for_each_query

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "BatchIvfIndex",
    "BatchIvfPGVector",
    "BatchIvfQueryOptions",
    "BatchIvfRetriever",
    "BatchIvfVectorStore",
]

T = TypeVar("T")
Job = Callable[[sa.Connection], T]
Scored = list[tuple[Document, float]]

# By the names in the two stores' DistanceStrategy.
METRICS = {
    "COSINE": "cosine",
    "COSINE_DISTANCE": "cosine",
    "EUCLIDEAN": "l2",
    "INNER_PRODUCT": "ip",
    "MAX_INNER_PRODUCT": "ip",
}


class BatchIvfIndex(BaseIndex):
    """The index, for apply_vector_index().  Other keywords are its options.

    `keys` and `include` name metadata columns.  With this module's stores, the distance strategy
    is the store's; LangChain's own PGVectorStore needs it here unless it is cosine.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        distance_strategy: Any = None,
        partial_indexes: str | None = None,
        keys: Sequence[str] = (),
        include: Sequence[str] = (),
        **options: "Unpack[IndexOptions]",
    ) -> None:
        if isinstance(keys, str) or isinstance(include, str):
            raise TypeError("keys and include must be lists of columns")
        super().__init__(name, "batchivf", partial_indexes=partial_indexes)
        # LangChain puts this after CREATE EXTENSION IF NOT EXISTS.
        self.extension_name = "batchivf_pgvector CASCADE"
        self.metric = distance_strategy and METRICS[distance_strategy.name]
        self.keys, self.include, self.options = keys, include, options
        self.parameters = storage_parameters(options)

    def get_index_function(self) -> str:
        return f"vector_{self.metric or 'cosine'}_ops"

    def index_options(self) -> str:
        if self.keys or self.include:
            raise ValueError(
                "LangChain's store cannot add keys or include: use BatchIvfVectorStore"
            )
        # LangChain always writes WITH, which cannot be empty.
        parameters = self.parameters or {"quantizer": "auto"}
        return f"({', '.join(f'{name} = {value}' for name, value in parameters.items())})"

    def _create(
        self, conn: sa.Connection, store: Store, name: str, concurrently: bool, *keys: str
    ) -> None:
        if self.metric not in (None, store.metric):
            raise ValueError(f"the index is for {self.metric}, but the store uses {store.metric}")
        store.create_index(
            conn,
            self.options,
            name=name,
            keys=[*keys, *self.keys],
            include=self.include,
            where=self.partial_indexes,
            concurrently=concurrently,
        )


@dataclass
class BatchIvfQueryOptions(QueryOptions):
    """The settings batchivf.recall and so on, for a PGVectorStore's `index_query_options`."""

    recall: float | None = None
    probes: int | None = None
    min_probes: int | None = None
    max_probes: int | None = None
    refine: float | None = None

    def to_parameter(self) -> list[str]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return [f"batchivf.{name} = {float(value)}" for name, value in given.items()]

    def to_string(self) -> str:
        return ", ".join(self.to_parameter())


class Batches:
    """What both stores add to LangChain's.  Each supplies the private methods that follow."""

    def batch_search_with_score_by_vector(
        self, embeddings: Any, *, filter: Any = None, **arguments: "Unpack[TuningArguments]"
    ) -> list[Scored]:
        """Return similarity_search_with_score_by_vector() of each embedding, from one search.

        `filter` is one of LangChain's, or batchivf.each() of them.
        """
        k = arguments.get("k")
        return self._run_job(lambda conn: self._nearest(conn, embeddings, k, filter, arguments))

    async def abatch_search_with_score_by_vector(
        self, embeddings: Any, *, filter: Any = None, **arguments: "Unpack[TuningArguments]"
    ) -> list[Scored]:
        """Do what batch_search_with_score_by_vector() does, under asyncio."""
        k = arguments.get("k")
        return await self._arun_job(lambda c: self._nearest(c, embeddings, k, filter, arguments))

    def as_retriever(self, **kwargs: Any) -> BatchIvfRetriever:
        """Return a retriever whose batch() and abatch() run as one search."""
        tags = kwargs.pop("tags", None) or self._get_retriever_tags()  # type: ignore[attr-defined]
        return BatchIvfRetriever(vectorstore=self, tags=tags, **kwargs)

    def _hits(
        self,
        conn: sa.Connection,
        batch: Batch,
        k: int,
        filters: Any,
        arguments: Mapping[str, Any],
        with_vectors: bool = False,
    ) -> list[list[Hit]]:
        filters = for_each_query(filters, len(batch))
        store = self._open(conn)
        return store.search(conn, batch, [k] * len(batch), filters, arguments, with_vectors)

    def _nearest(
        self,
        conn: sa.Connection,
        embeddings: Any,
        k: int | None,
        filters: Any,
        arguments: Mapping[str, Any],
    ) -> list[Scored]:
        k = self._defaults()[0] if k is None else k
        found = self._hits(conn, as_batch(embeddings), k, filters, arguments)
        return [self._scored(hits) for hits in found]

    def _diverse(
        self,
        conn: sa.Connection,
        embeddings: Any,
        k: int | None,
        filters: Any,
        fetch_k: int | None,
        lambda_mult: float | None,
    ) -> list[Scored]:
        """Choose by maximal marginal relevance among each query's nearest."""
        given = zip((k, fetch_k, lambda_mult), self._defaults(), strict=True)
        count, fetched, weight = (default if value is None else value for value, default in given)
        batch = as_batch(embeddings)
        found = self._hits(conn, batch, int(fetched), filters, {}, with_vectors=True)
        chosen = []
        for query, hits in zip(batch.values, found, strict=True):
            vectors = [np.array(hit[-1], np.float32) for hit in hits]
            places = maximal_marginal_relevance(query, vectors, lambda_mult=weight, k=count)
            chosen.append(self._scored([hits[place][:-1] for place in sorted(places)]))
        return chosen

    def _run_job(self, job: Job[T]) -> T:
        """Run a job on one of the store's connections."""
        raise NotImplementedError

    async def _arun_job(self, job: Job[T]) -> T:
        raise NotImplementedError

    def _open(self, conn: sa.Connection) -> Store:
        """Make the connection ready for a search, and describe the table."""
        raise NotImplementedError

    def _scored(self, hits: Sequence[Hit]) -> Scored:
        raise NotImplementedError

    def _defaults(self) -> tuple[int, int, float]:
        """Return the k, fetch_k and lambda_mult of a single search that does not give them."""
        raise NotImplementedError

    def _searches_by_vector(self, settings: Mapping[str, Any]) -> bool:
        """Is a search with these settings only for the rows nearest a vector made in Python?"""
        return True


class BatchIvfVectorStore(Batches, PGVectorStore):
    """PGVectorStore, made in the same ways, with batches and an index that may have keys."""

    def __init__(self, key: object, engine: Any, vs: Any) -> None:
        PGVectorStore.__init__(self, key, engine, vs)
        self._inner = vs

    def apply_vector_index(
        self, index: Any, name: str | None = None, concurrently: bool = False
    ) -> None:
        self._engine._run_as_sync(self._apply_index(index, name, concurrently))

    async def aapply_vector_index(
        self, index: Any, name: str | None = None, concurrently: bool = False
    ) -> None:
        await self._engine._run_as_async(self._apply_index(index, name, concurrently))

    async def _apply_index(self, index: Any, name: str | None, concurrently: bool) -> None:
        if isinstance(index, BatchIvfIndex):
            chosen = name or index.name or self._inner.table_name + DEFAULT_INDEX_NAME_SUFFIX
            await self._connected(lambda c: index._create(c, self._store(), chosen, concurrently))
        else:
            await self._inner.aapply_vector_index(index, name, concurrently=concurrently)

    async def _connected(self, job: Job[T]) -> T:
        async with self._inner.engine.connect() as conn:
            result: T = await conn.run_sync(job)
        return result

    def _run_job(self, job: Job[T]) -> T:
        result: T = self._engine._run_as_sync(self._connected(job))
        return result

    async def _arun_job(self, job: Job[T]) -> T:
        result: T = await self._engine._run_as_async(self._connected(job))
        return result

    def _store(self) -> Store:
        inner = self._inner

        def clause(filters: Any) -> Any:
            if not filters:
                return None
            sql, values = inner._create_filter_clause(filters)
            # As in LangChain's own statement, the driver alone gives the values their types.
            binds = (sa.bindparam(name, v, sa.types.NullType()) for name, v in values.items())
            return sa.text(sql).bindparams(*binds)

        table = sa.Table(inner.table_name, sa.MetaData(), schema=inner.schema_name)
        fields = [inner.id_column, inner.content_column, *inner.metadata_columns]
        fields += [inner.metadata_json_column] if inner.metadata_json_column else []
        metric = METRICS[inner.distance_strategy.name]
        return Store(table, inner.embedding_column, metric, fields, clause, False)

    def _open(self, conn: sa.Connection) -> Store:
        options = self._inner.index_query_options
        for setting in options.to_parameter() if options else ():
            conn.execute(sa.text(f"SET LOCAL {setting}"))
        return self._store()

    def _scored(self, hits: Sequence[Hit]) -> Scored:
        inner = self._inner
        names, has_json = inner.metadata_columns, bool(inner.metadata_json_column)
        # This store's score is the inner product itself, which the operator negates.
        sign = -1 if METRICS[inner.distance_strategy.name] == "ip" else 1
        scored = []
        for distance, key, content, *more in hits:
            metadata = (more[-1] if has_json else None) or {}
            metadata.update(zip(names, more, strict=False))
            scored.append((Document(content, metadata=metadata, id=str(key)), sign * distance))
        return scored

    def _defaults(self) -> tuple[int, int, float]:
        # A single search does not use the store's fetch_k either.
        return self._inner.k, self._inner.k, self._inner.lambda_mult

    def _searches_by_vector(self, settings: Mapping[str, Any]) -> bool:
        hybrid = settings.get("hybrid_search_config", self._inner.hybrid_search_config)
        return not hybrid and not hasattr(self.embeddings, "embed_query_inline_template")


class BatchIvfPGVector(Batches, PGVector):
    """The older PGVector, made in the same ways, with batches and an index."""

    def apply_vector_index(
        self, index: BatchIvfIndex, name: str | None = None, concurrently: bool = False
    ) -> None:
        """Index the table that all collections share, with the collection as the index's key."""
        self._run_job(self._index_job(index, name, concurrently))

    async def aapply_vector_index(
        self, index: BatchIvfIndex, name: str | None = None, concurrently: bool = False
    ) -> None:
        await self._arun_job(self._index_job(index, name, concurrently))

    def _index_job(self, index: BatchIvfIndex, name: str | None, concurrently: bool) -> Job[None]:
        def create(conn: sa.Connection) -> None:
            store = self._store(None)
            chosen = name or index.name or f"{store.table.name}_{store.metric}_idx"
            index._create(conn, store, chosen, concurrently, "collection_id")

        return create

    def _run_job(self, job: Job[T]) -> T:
        if self.async_mode:
            raise ValueError("this store is in async mode: use the method whose name begins with a")
        with self._engine.connect() as conn:
            return job(conn)

    async def _arun_job(self, job: Job[T]) -> T:
        if not self.async_mode:
            raise ValueError("to use its async methods, make the store with async_mode=True")
        # In async mode, PGVector makes its models and tables at its first call.
        await self.__apost_init__()
        async with self._async_engine.connect() as conn:
            result: T = await conn.run_sync(job)
        return result

    def _store(self, collection: Any) -> Store:
        rows = self.EmbeddingStore

        def clause(filters: Any) -> Any:
            own = rows.collection_id == collection
            return sa.and_(own, self._create_filter_clause(filters)) if filters else own

        strategy = DistanceStrategy(self._distance_strategy)
        fields = ["id", "document", "cmetadata"]
        return Store(rows.__table__, "embedding", METRICS[strategy.name], fields, clause)

    def _open(self, conn: sa.Connection) -> Store:
        collections = self.CollectionStore
        named = sa.select(collections.uuid).where(collections.name == self.collection_name)
        if (collection := conn.scalar(named)) is None:
            raise ValueError(f"there is no collection {self.collection_name!r}")
        return self._store(collection)

    def _scored(self, hits: Sequence[Hit]) -> Scored:
        return [
            (Document(content, metadata=metadata, id=str(key)), distance)
            for distance, key, content, metadata in hits
        ]

    def _defaults(self) -> tuple[int, int, float]:
        return 4, 20, 0.5
