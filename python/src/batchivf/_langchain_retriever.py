"""LangChain's retriever, with batch() and abatch() as one search."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager
from langchain_core.runnables.config import get_config_list, get_executor_for_config
from langchain_core.runnables.utils import gather_with_concurrency
from langchain_core.vectorstores import VectorStoreRetriever

from batchivf._each import Each
from batchivf._store import for_each_query


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the function's result or its exception."""
    try:
        return function(*arguments)
    except Exception as error:
        return error


async def aattempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return await function(*arguments)
    except Exception as error:
        return error


def spread(outcome: Any, count: int) -> list[Any]:
    """A call for many queries gives a result for each, or one exception for them all."""
    return [outcome] * count if isinstance(outcome, Exception) else list(outcome)


def raised(outcomes: list[Any], return_exceptions: bool) -> list[Any]:
    for outcome in () if return_exceptions else outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def embedded(vectors: Sequence[Any]) -> list[Any]:
    """A query that could not be embedded is NULL in the batch, which keeps the numbering."""
    return [None if isinstance(vector, Exception) else vector for vector in vectors]


class BatchIvfRetriever(VectorStoreRetriever):
    """What the stores' as_retriever() returns.  Each query is still a run of its own."""

    embed_as_documents: bool = False
    """Embed a batch with one embed_documents(): for models that embed queries in the same way."""

    def batch(
        self,
        inputs: list[str],
        config: Any = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """Retrieve for all the queries with one search.  `filter` may be batchivf.each(filters)."""
        settings = self.search_kwargs | kwargs
        if not self._is_one_search(inputs, settings):
            return list(
                super().batch(inputs, config, return_exceptions=return_exceptions, **kwargs)
            )
        configs = get_config_list(config, len(inputs))
        runs = self._start_runs(CallbackManager, inputs, configs, kwargs)
        model = self.vectorstore.embeddings
        if self.embed_as_documents:
            vectors = spread(attempt(model.embed_documents, list(inputs)), len(inputs))
        else:
            with get_executor_for_config(configs[0]) as executor:
                vectors = list(executor.map(lambda text: attempt(model.embed_query, text), inputs))
        found = attempt(self.vectorstore._run_job, self._job(vectors, settings))
        outcomes = self._outcomes(vectors, found, settings)
        self._end_runs(runs, outcomes)
        return raised(outcomes, return_exceptions)

    async def abatch(
        self,
        inputs: list[str],
        config: Any = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """Do what batch() does, under asyncio."""
        settings = self.search_kwargs | kwargs
        if not self._is_one_search(inputs, settings):
            loop = super().abatch(inputs, config, return_exceptions=return_exceptions, **kwargs)
            return list(await loop)
        configs = get_config_list(config, len(inputs))
        runs = await asyncio.gather(
            *self._start_runs(AsyncCallbackManager, inputs, configs, kwargs)
        )
        model = self.vectorstore.embeddings
        if self.embed_as_documents:
            vectors = spread(await aattempt(model.aembed_documents, list(inputs)), len(inputs))
        else:
            calls = (aattempt(model.aembed_query, text) for text in inputs)
            vectors = await gather_with_concurrency(configs[0].get("max_concurrency"), *calls)
        found = await aattempt(self.vectorstore._arun_job, self._job(vectors, settings))
        outcomes = self._outcomes(vectors, found, settings)
        await asyncio.gather(*self._end_runs(runs, outcomes))
        return raised(outcomes, return_exceptions)

    def _is_one_search(self, inputs: Sequence[str], settings: dict[str, Any]) -> bool:
        """Hybrid search, and models that run in the database, are left to LangChain's loop."""
        filters = settings.get("filter")
        for_each_query(filters, len(inputs))
        if self.vectorstore._searches_by_vector(settings):
            return bool(inputs)
        if isinstance(filters, Each):
            raise ValueError("each() cannot be used with hybrid search or inline embeddings")
        return False

    def _start_runs(
        self, manager: Any, inputs: Sequence[str], configs: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[Any]:
        tracing, name = self._get_ls_params(**kwargs), self.get_name()
        return [
            manager.configure(
                config.get("callbacks"),
                verbose=kwargs.get("verbose", False),
                inheritable_tags=config.get("tags"),
                local_tags=self.tags,
                inheritable_metadata=(config.get("metadata") or {}) | tracing,
                local_metadata=self.metadata,
            ).on_retriever_start(
                None, text, name=config.get("run_name") or name, run_id=config.get("run_id")
            )
            for text, config in zip(inputs, configs, strict=True)
        ]

    @staticmethod
    def _end_runs(runs: Sequence[Any], outcomes: Sequence[Any]) -> list[Any]:
        return [
            run.on_retriever_error(out) if isinstance(out, Exception) else run.on_retriever_end(out)
            for run, out in zip(runs, outcomes, strict=True)
        ]

    def _job(self, vectors: Sequence[Any], settings: dict[str, Any]) -> Callable[[Any], Any]:
        store, k, filters = self.vectorstore, settings.get("k"), settings.get("filter")
        if self.search_type != "mmr":
            return lambda conn: store._nearest(conn, embedded(vectors), k, filters, {})
        diversity = settings.get("fetch_k"), settings.get("lambda_mult")
        return lambda conn: store._diverse(conn, embedded(vectors), k, filters, *diversity)

    def _outcomes(self, vectors: Sequence[Any], found: Any, settings: dict[str, Any]) -> list[Any]:
        """Return each query's documents, or the exception that it met."""

        def documents(scored: Any) -> Any:
            if isinstance(scored, Exception):
                return scored
            if self.search_type != "similarity_score_threshold":
                return [document for document, _ in scored]
            relevance = self.vectorstore._select_relevance_score_fn()
            least = settings.get("score_threshold")
            return [doc for doc, score in scored if least is None or relevance(score) >= least]

        return [
            vector if isinstance(vector, Exception) else documents(scored)
            for vector, scored in zip(vectors, spread(found, len(vectors)), strict=True)
        ]
