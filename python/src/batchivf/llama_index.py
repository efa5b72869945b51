"""LlamaIndex: its PGVectorStore with batchivf's index, and batches as one search."""

import copy
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from llama_index.core.async_utils import run_jobs
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.schema import NodeWithScore, ObjectType, QueryBundle
from llama_index.core.vector_stores.types import (
    FilterOperator,
    MetadataFilter,
    VectorStoreQuery,
    VectorStoreQueryMode,
    VectorStoreQueryResult,
)
from llama_index.vector_stores.postgres import PGVectorStore
from llama_index.vector_stores.postgres.base import DBEmbeddingRow

from batchivf._batch import as_batch
from batchivf._call import TuningArguments
from batchivf._index import storage_parameters
from batchivf._store import Store, for_each_query

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["BatchIvfRetriever", "BatchIvfVectorStore"]

logger = logging.getLogger(__name__)

AS_TEXT = "(metadata_ ->> CAST(:key AS text))"
AS_JSON = "(CAST(metadata_ AS jsonb) -> CAST(:key AS text))"
LIST_CONDITIONS = {
    FilterOperator.IN: f"{AS_TEXT} = ANY (CAST(:value AS text[]))",
    FilterOperator.NIN: f"{AS_TEXT} <> ALL (CAST(:value AS text[]))",
    FilterOperator.ANY: f"{AS_JSON} ?| CAST(:value AS text[])",
    FilterOperator.ALL: f"{AS_JSON} ?& CAST(:value AS text[])",
}


def condition(one: MetadataFilter, operator: str) -> tuple[str, Any]:
    """Return the SQL of a filter, with :key and :value, and what to bind to the latter."""
    if one.operator == FilterOperator.IS_EMPTY:
        return f"{AS_TEXT} IS NULL", None
    if one.operator in LIST_CONDITIONS:
        return LIST_CONDITIONS[one.operator], [str(value) for value in one.value]
    if one.operator == FilterOperator.CONTAINS:
        return f"{AS_JSON} @> CAST(CAST(:value AS text) AS jsonb)", json.dumps([str(one.value)])
    if one.operator in (FilterOperator.TEXT_MATCH, FilterOperator.TEXT_MATCH_INSENSITIVE):
        return f"{AS_TEXT} {operator} :value", f"%{one.value}%"
    with suppress(ValueError):
        return f"CAST({AS_TEXT} AS float) {operator} CAST(:value AS float)", float(one.value)
    return f"{AS_TEXT} {operator} :value", one.value


class BatchIvfVectorStore(PGVectorStore):
    """PGVectorStore, which sets up a batchivf index with the options in `batchivf_kwargs`."""

    batchivf_kwargs: dict[str, Any] | None = None

    def __init__(
        self, *args: Any, batchivf_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._set_options(batchivf_kwargs)

    @classmethod
    def class_name(cls) -> str:
        return "BatchIvfVectorStore"

    @classmethod
    def from_params(
        cls, *args: Any, batchivf_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> "BatchIvfVectorStore":
        store: BatchIvfVectorStore = super().from_params(*args, **kwargs)
        store._set_options(batchivf_kwargs)
        return store

    def query_batch(
        self, queries: Sequence[VectorStoreQuery], **arguments: "Unpack[TuningArguments]"
    ) -> list[VectorStoreQueryResult]:
        """Return query() of each query.  Those in the default mode are searched together."""
        self._initialize()
        with self._engine.connect() as conn:
            together = self._search(conn, queries, arguments)
        return [together[n] if n in together else self.query(q) for n, q in enumerate(queries)]

    async def aquery_batch(
        self, queries: Sequence[VectorStoreQuery], **arguments: "Unpack[TuningArguments]"
    ) -> list[VectorStoreQueryResult]:
        """Do what query_batch() does, under asyncio."""
        self._initialize()
        async with self._async_engine.connect() as conn:
            together = await conn.run_sync(self._search, queries, arguments)
        return [
            together[n] if n in together else await self.aquery(q) for n, q in enumerate(queries)
        ]

    def _set_options(self, options: Mapping[str, Any] | None) -> None:
        storage_parameters(options or {})
        self.batchivf_kwargs = dict(options or {})

    def _initialize(self) -> None:
        if self._is_initialized:
            return
        super()._initialize()
        try:
            if self.perform_setup:
                with self._engine.connect() as conn:
                    self._store().ensure_index(conn, self.batchivf_kwargs or {})
        except sa.exc.DBAPIError as error:
            # Like the other steps of LlamaIndex's set-up, this only warns unless told otherwise.
            if self.initialization_fail_on_error:
                raise
            logger.warning("could not create the batchivf index: %s", error)

    def _build_filter_clause(self, filter_: MetadataFilter) -> Any:
        """Mean what LlamaIndex's clause does, which has the key and the value in its text."""
        sql, value = condition(filter_, self._to_postgres_operator(filter_.operator))
        values = {"key": filter_.key} | ({} if value is None else {"value": value})
        return sa.text(sql).bindparams(*(sa.bindparam(*v, unique=True) for v in values.items()))

    def _store(self) -> Store:
        def clause(filters: Any) -> Any:
            return self._recursively_apply_filters(filters) if filters and filters.filters else None

        fields = ["node_id", "text", "metadata_"]
        return Store(self._table_class.__table__, "embedding", "cosine", fields, clause)

    def _is_batched(self, mode: VectorStoreQueryMode) -> bool:
        return bool(mode == VectorStoreQueryMode.DEFAULT and self._customize_query_fn is None)

    def _search(
        self, conn: sa.Connection, queries: Sequence[VectorStoreQuery], arguments: Mapping[str, Any]
    ) -> dict[int, VectorStoreQueryResult]:
        """Return the results of the queries that can be searched together, by their positions."""
        if fixed := {"k", "metric"} & arguments.keys():
            raise TypeError(f"{fixed.pop()} cannot be given: it follows the queries and the store")
        chosen = {n: query for n, query in enumerate(queries) if self._is_batched(query.mode)}
        found = self._store().search(
            conn,
            as_batch([query.query_embedding for query in chosen.values()]),
            [query.similarity_top_k for query in chosen.values()],
            [query.filters for query in chosen.values()],
            arguments,
        )
        return {
            n: self._db_rows_to_query_result(
                [DBEmbeddingRow(*fields, {}, 1 - distance) for distance, *fields in hits]
            )
            for n, hits in zip(chosen, found, strict=True)
        }


class Answers:
    """Stands in for the store, and answers each query with the next of a batch's results."""

    is_embedding_query = False

    def __init__(self, results: Iterable[VectorStoreQueryResult]) -> None:
        self.results = iter(results)

    def query(self, *_: Any, **__: Any) -> VectorStoreQueryResult:
        return next(self.results)

    async def aquery(self, *_: Any, **__: Any) -> VectorStoreQueryResult:
        return next(self.results)


class BatchIvfRetriever(VectorIndexRetriever):
    """VectorIndexRetriever, for an index on a BatchIvfVectorStore, with batches."""

    def retrieve_batch(
        self, queries: Iterable[str | QueryBundle], filters: Any = None
    ) -> list[list[NodeWithScore]]:
        """Return retrieve() of each query, from one search.

        `filters` takes the place of the retriever's own, and may be batchivf.each() of them.
        """
        bundles, own_filters = self._read(queries, filters)
        if not self._vector_store._is_batched(self._vector_store_query_mode):
            pairs = zip(bundles, own_filters, strict=True)
            return [self._with(_filters=own).retrieve(bundle) for bundle, own in pairs]
        for bundle in self._unembedded(bundles):
            bundle.embedding = self._embed_model.get_agg_embedding_from_queries(
                bundle.embedding_strs
            )
        results = self._vector_store.query_batch(self._store_queries(bundles, own_filters))
        # LlamaIndex's own code does the rest: the docstore, recursion, callbacks and spans.
        answered = self._with(_vector_store=Answers(results))
        return [answered.retrieve(bundle) for bundle in bundles]

    async def aretrieve_batch(
        self, queries: Iterable[str | QueryBundle], filters: Any = None
    ) -> list[list[NodeWithScore]]:
        """Do what retrieve_batch() does, under asyncio."""
        bundles, own_filters = self._read(queries, filters)
        if not self._vector_store._is_batched(self._vector_store_query_mode):
            pairs = zip(bundles, own_filters, strict=True)
            return [await self._with(_filters=own).aretrieve(bundle) for bundle, own in pairs]

        async def embed(bundle: QueryBundle) -> None:
            texts = bundle.embedding_strs
            bundle.embedding = await self._embed_model.aget_agg_embedding_from_queries(texts)

        jobs = [embed(bundle) for bundle in self._unembedded(bundles)]
        await run_jobs(
            jobs, workers=self._embed_model.num_workers or self._embed_model.embed_batch_size
        )
        results = await self._vector_store.aquery_batch(self._store_queries(bundles, own_filters))
        answered = self._with(_vector_store=Answers(results))
        return [await answered.aretrieve(bundle) for bundle in bundles]

    def _determine_nodes_to_fetch(self, query_result: VectorStoreQueryResult) -> list[str]:
        """LlamaIndex hashes each node to learn its type, which a batch would notice."""
        nodes = query_result.nodes
        if nodes and all(node.get_type() == ObjectType.TEXT for node in nodes):
            return []
        return list(super()._determine_nodes_to_fetch(query_result))

    def _read(
        self, queries: Iterable[str | QueryBundle], filters: Any
    ) -> tuple[list[QueryBundle], Sequence[Any]]:
        if not isinstance(self._vector_store, BatchIvfVectorStore):
            kind = type(self._vector_store).__name__
            raise TypeError(f"a batch needs an index on a BatchIvfVectorStore, not on a {kind}")
        if isinstance(queries, str):
            raise TypeError("queries must be a list; for one query, use retrieve()")
        bundles = [QueryBundle(query) if isinstance(query, str) else query for query in queries]
        return bundles, for_each_query(self._filters if filters is None else filters, len(bundles))

    @staticmethod
    def _unembedded(bundles: Sequence[QueryBundle]) -> list[QueryBundle]:
        return [bundle for bundle in bundles if bundle.embedding is None and bundle.embedding_strs]

    def _store_queries(
        self, bundles: Sequence[QueryBundle], filters: Sequence[Any]
    ) -> list[VectorStoreQuery]:
        queries = [self._build_vector_store_query(bundle) for bundle in bundles]
        for query, own in zip(queries, filters, strict=True):
            query.filters = own
        return queries

    def _with(self, **attributes: Any) -> "BatchIvfRetriever":
        """Return a copy with other attributes, so that other threads may go on using this one."""
        other = copy.copy(self)
        for name, value in attributes.items():
            setattr(other, name, value)
        return other
