"""batchivf.langchain on the real langchain-postgres: a batch is one search, and equals the loop."""

import asyncio

import pytest
import sqlalchemy as sa
from batchivf import each
from batchivf.langchain import (
    BatchIvfIndex,
    BatchIvfPGVector,
    BatchIvfQueryOptions,
    BatchIvfVectorStore,
)
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.embeddings import Embeddings
from langchain_postgres import Column, PGEngine, PGVectorStore
from langchain_postgres.v2.hybrid_search_config import HybridSearchConfig
from langchain_postgres.v2.indexes import DistanceStrategy, HNSWIndex
from support.frameworks import (
    QUESTIONS,
    definitions,
    embed,
    nearest_notes,
    run_example,
    searches,
    statements,
    url,
)
from support.plans import scans

NOTES = range(40)
ODD = "it's 100% \\ :a {b} $1"
# Filters in the dialect that both stores have, and the notes that pass them.
FILTERS = [
    (None, NOTES),
    ({"tenant": 3}, NOTES[3::4]),
    ({"kind": ODD}, NOTES[::5]),
    ({"n": {"$gte": 37}}, NOTES[37:]),
    ({"n": {"$between": [4, 9]}, "tenant": {"$ne": 1}}, [4, 6, 7, 8]),
    ({"tenant": {"$in": [0, 2]}}, NOTES[::2]),
    ({"kind": {"$nin": ["plain"]}}, NOTES[::5]),
    ({"kind": {"$ilike": "IT'S%"}}, NOTES[::5]),
    ({"$or": [{"n": 1}, {"$and": [{"flag": True}, {"n": {"$lt": 7}}]}]}, [0, 1, 3, 6]),
    ({"$not": {"n": {"$gt": 1}}}, [0, 1]),
    ({"missing": {"$exists": True}}, []),
]
STRATEGIES = {
    "cosine": (DistanceStrategy.COSINE_DISTANCE, "cosine"),
    "l2": (DistanceStrategy.EUCLIDEAN, "l2"),
    "ip": (DistanceStrategy.INNER_PRODUCT, "inner"),
}


class Model(Embeddings):
    def embed_query(self, text):
        if text == "too long":
            raise OverflowError(text)
        return embed(text)

    def embed_documents(self, texts):
        return [embed(text) for text in texts]


@pytest.fixture
def make_store(server, cluster, database, conn):
    """make_store("new" or "old", ...) returns a store of the notes, which has no index yet."""
    if not server.has_extension("vector"):
        pytest.skip("this server has no pgvector")
    texts = [f"note {n}" for n in NOTES]
    metadata = [
        {"tenant": n % 4, "n": n, "kind": "plain" if n % 5 else ODD, "flag": n % 3 == 0}
        for n in NOTES
    ]

    def make(kind, metric="cosine", driver="psycopg", cls=BatchIvfVectorStore, **more):
        address = url(cluster, database, driver)
        if kind == "new":
            engine = PGEngine.from_connection_string(address)
            engine.init_vectorstore_table("Notes", 64, metadata_columns=[Column("tenant", "int")])
            more |= {"metadata_columns": ["tenant"], "distance_strategy": STRATEGIES[metric][0]}
            store = cls.create_sync(engine, Model(), "Notes", **more)
        else:
            more |= {"connection": address, "distance_strategy": STRATEGIES[metric][1]}
            # Another collection holds the questions themselves, which must never be found.
            BatchIvfPGVector(Model(), collection_name="other", **more).add_texts(QUESTIONS)
            store = BatchIvfPGVector(Model(), **more)
        store.add_texts(texts, metadata)
        return store

    return make


def contents(found):
    return [[document.page_content for document in documents] for documents in found]


def expected(numbers, k=3, metric="cosine"):
    return [nearest_notes(text, numbers, k, metric) if numbers else [] for text in QUESTIONS]


@pytest.mark.parametrize(
    ("kind", "driver"), [("new", "psycopg"), ("new", "asyncpg"), ("old", "psycopg")]
)
def test_filters(make_store, kind, driver):
    store = make_store(kind, driver=driver)
    store.apply_vector_index(BatchIvfIndex())
    retriever = store.as_retriever(search_kwargs={"k": 3})
    for condition, numbers in FILTERS:
        with statements() as sent:
            found = retriever.batch(QUESTIONS, filter=condition)
        assert searches(sent) == (1, 0)
        assert contents(found) == expected(numbers), condition
        assert found == [retriever.invoke(text, filter=condition) for text in QUESTIONS]

    # Every filter in one batch; and filters of one form, which make one call.
    found = retriever.batch(QUESTIONS[:1] * len(FILTERS), filter=each([f for f, _ in FILTERS]))
    assert contents(found) == [expected(numbers)[0] for _, numbers in FILTERS]
    alike = [{"tenant": {"$in": [n % 4, 9]}, "n": {"$gt": n}, "kind": "plain"} for n in range(8)]
    with statements() as sent:
        found = retriever.batch(QUESTIONS * 4, filter=each(alike))
    assert searches(sent) == (1, 0)
    passing = [[m for m in NOTES if m % 4 == n % 4 and m > n and m % 5] for n in range(8)]
    assert contents(found) == [expected(passing[n])[n % 2] for n in range(8)]
    with pytest.raises(ValueError, match="one value for each query"):
        retriever.batch(QUESTIONS, filter=each(alike))


@pytest.mark.parametrize("kind", ["new", "old"])
@pytest.mark.parametrize("metric", STRATEGIES)
def test_metrics_scores_and_search_types(make_store, conn, kind, metric):
    store = make_store(kind, metric)
    store.apply_vector_index(BatchIvfIndex(quantizer="sq8"), concurrently=metric == "l2")
    key = "collection_id, " if kind == "old" else ""
    assert definitions(conn) == [f"({key}embedding vector_{metric}_ops) WITH (quantizer=sq8)"]

    vectors = [embed(text) for text in QUESTIONS]
    found = store.batch_search_with_score_by_vector([*vectors, None], exact=True)
    assert found.pop() == []
    assert contents([[d for d, _ in one] for one in found]) == expected(NOTES, 4, metric)
    for scored, vector in zip(found, vectors, strict=True):
        single = store.similarity_search_with_score_by_vector(vector)
        assert scored == [(document, pytest.approx(score)) for document, score in single]

    scores = sorted(s for _, s in store.similarity_search_with_relevance_scores(QUESTIONS[0]))
    for search_type, settings in [
        ("similarity_score_threshold", {"score_threshold": (scores[1] + scores[2]) / 2}),
        ("mmr", {}),
        ("mmr", {"k": 3, "fetch_k": 12, "lambda_mult": 0.1, "filter": {"n": {"$gt": 4}}}),
    ]:
        retriever = store.as_retriever(search_type=search_type, search_kwargs=settings)
        with statements() as sent:
            found = retriever.batch(QUESTIONS)
        assert searches(sent) == (1, 0)
        assert len(found[0]) == settings.get("k", 2 if "score_threshold" in settings else 4)
        assert found == [retriever.invoke(text) for text in QUESTIONS]


@pytest.mark.parametrize("kind", ["new", "old"])
def test_single_searches_and_batches_use_the_index(make_store, conn, kind):
    store = make_store(kind)
    copied = "collection_id, document, cmetadata"
    table, columns, values = {
        "new": ('"Notes"', "langchain_id, content", "gen_random_uuid(), content"),
        "old": ("langchain_pg_embedding", f"id, {copied}", f"gen_random_uuid(), {copied}"),
    }[kind]
    conn.execute(f"""INSERT INTO {table} ({columns}, embedding)
        SELECT {values}, ARRAY(SELECT random() - 0.5 + 0 * n FROM generate_series(1, 64))
        FROM {table}, generate_series(1, 100) n""")
    store.apply_vector_index(BatchIvfIndex("chosen"))
    conn.execute("ANALYZE")
    with statements() as sent:
        store.similarity_search(QUESTIONS[0])
        store.batch_search_with_score_by_vector([embed(text) for text in QUESTIONS], probes=1)
    single, batch = [one for one in sent if "distance" in one[0]]
    assert [scan["Index Name"] for scan in scans(conn, *single)] == ["chosen"]
    [scan] = scans(conn, *batch)
    assert (scan["Index Name"], scan["Queries"], scan["Probes"]) == ("chosen", 2, 1)


@pytest.mark.parametrize("kind", ["new", "old"])
def test_asyncio(make_store, cluster, database, conn, kind):
    made = make_store(kind)

    async def main():
        address = url(cluster, database, "psycopg")
        store = made
        if kind == "old":
            with pytest.raises(ValueError, match="async_mode=True"):
                await made.as_retriever().abatch(QUESTIONS)
            store = BatchIvfPGVector(Model(), connection=address, async_mode=True)
        await store.aapply_vector_index(BatchIvfIndex())
        for as_documents in (False, True):
            retriever = store.as_retriever(embed_as_documents=as_documents)
            with statements() as sent:
                found = await retriever.abatch(QUESTIONS, k=3, filter={"tenant": 3})
            assert searches(sent) == (1, 0)
            assert contents(found) == expected(NOTES[3::4])
        [scored] = await store.abatch_search_with_score_by_vector([embed("note 5")], k=1)
        assert [document.page_content for document, _ in scored] == ["note 5"]

    asyncio.run(main())
    assert len(definitions(conn)) == 1


class Recorder(BaseCallbackHandler):
    def __init__(self):
        self.queries, self.ends = {}, {}

    def on_retriever_start(self, serialized, query, *, run_id, tags, **_):
        self.queries[run_id] = query, "mine" in tags

    def on_retriever_end(self, documents, *, run_id, **_):
        self.ends[self.queries[run_id]] = len(documents)

    def on_retriever_error(self, error, *, run_id, **_):
        self.ends[self.queries[run_id]] = type(error)


def test_runnable_protocol(make_store):
    store = make_store("new")
    retriever = store.as_retriever(search_kwargs={"k": 3})
    texts = [QUESTIONS[0], "too long", QUESTIONS[1]]
    for batch in [retriever.batch, lambda *a, **k: asyncio.run(retriever.abatch(*a, **k))]:
        recorder = Recorder()
        config = {"callbacks": [recorder], "tags": ["mine"]}
        first, error, last = batch(texts, config, return_exceptions=True)
        assert isinstance(error, OverflowError)
        assert contents([first, last]) == expected(NOTES)
        assert [recorder.ends[text, True] for text in texts] == [3, OverflowError, 3]
        with pytest.raises(OverflowError):
            batch(texts)
        errors = batch(QUESTIONS, filter={"n": {"$nope": 1}}, return_exceptions=True)
        assert [type(error) for error in errors] == [ValueError] * 2
        assert batch([]) == []

    with statements() as sent:
        assert (retriever | len).batch(QUESTIONS) == [3, 3]
    assert searches(sent) == (1, 0)
    # embed_documents has no limit on length.
    assert len(store.as_retriever(embed_as_documents=True).batch(texts)) == 3

    # Hybrid search is LangChain's own.
    hybrid = {"hybrid_search_config": HybridSearchConfig(fts_query="17")}
    found = retriever.batch(QUESTIONS, **hybrid)
    assert found == [retriever.invoke(text, **hybrid) for text in QUESTIONS]
    assert "note 17" in contents(found)[0]
    with pytest.raises(ValueError, match="hybrid"):
        retriever.batch(QUESTIONS, filter=each([None, None]), **hybrid)


def test_index_and_query_options(make_store, conn):
    options = BatchIvfQueryOptions(recall=0.99, max_probes=7)
    store = make_store("new", "l2", index_query_options=options)
    with pytest.raises(ValueError, match="for cosine, but the store uses l2"):
        store.apply_vector_index(BatchIvfIndex(distance_strategy=DistanceStrategy.COSINE_DISTANCE))
    with pytest.raises(TypeError, match="unknown index option 'm'"):
        BatchIvfIndex(m=16)
    store.apply_vector_index(HNSWIndex(), "graph")
    index = BatchIvfIndex(keys=["tenant"], include=["content"], partial_indexes="tenant % 2 = 0")
    store.apply_vector_index(index)
    assert definitions(conn) == [
        "(tenant, embedding vector_l2_ops) INCLUDE (content) WHERE ((tenant % 2) = 0)"
    ]
    assert store.is_valid_index()

    # This view has rows only while the settings are in force.
    conn.execute("""ALTER TABLE "Notes" RENAME TO stored;
        CREATE VIEW "Notes" AS SELECT * FROM stored
        WHERE current_setting('batchivf.recall') = '0.99'
              AND current_setting('batchivf.max_probes') = '7'""")
    retriever = store.as_retriever(search_kwargs={"k": 3})
    assert contents(retriever.batch(QUESTIONS)) == expected(NOTES, metric="l2")
    assert contents(map(retriever.invoke, QUESTIONS)) == expected(NOTES, metric="l2")


def test_langchains_own_store_applies_the_index(make_store, conn):
    conn.execute("DROP EXTENSION batchivf")
    store = make_store("new", "ip", cls=PGVectorStore)
    store.apply_vector_index(BatchIvfIndex(distance_strategy=DistanceStrategy.INNER_PRODUCT))
    store.apply_vector_index(BatchIvfIndex("second", lists=2))
    assert definitions(conn) == [
        "(embedding vector_ip_ops) WITH (quantizer=auto)",
        "(embedding vector_cosine_ops) WITH (lists='2')",
    ]
    with pytest.raises(ValueError, match="use BatchIvfVectorStore"):
        store.apply_vector_index(BatchIvfIndex("third", keys=["tenant"]))


def test_pgvector_store_in_another_schema(make_store, cluster, database, conn):
    make_store("old")
    conn.execute("CREATE SCHEMA own")
    engine = sa.create_engine(url(cluster, database, "psycopg"))
    engine = engine.execution_options(schema_translate_map={None: "own"})
    store = BatchIvfPGVector.from_texts(["mine"], Model(), connection=engine)
    store.apply_vector_index(BatchIvfIndex())
    assert conn.execute("SELECT to_regclass('own.langchain_pg_embedding_cosine_idx')").fetchone()[0]
    assert contents(store.as_retriever().batch(QUESTIONS)) == [["mine"]] * 2


@pytest.mark.parametrize(
    ("heading", "key"), [("LangChain", "tenant"), ("The older PGVector", "collection_id")]
)
def test_example(pgvector, cluster, monkeypatch, heading, key):
    names = run_example(heading, cluster, monkeypatch, embeddings=Model())
    assert contents(names["found"]) == expected(range(7, 100, 10), 5)
    if heading == "LangChain":
        assert contents(names["own"]) == [expected(range(n + 1, 100, 10), 5)[n] for n in (0, 1)]
    with cluster.connect("shop") as conn:
        assert definitions(conn) == [f"({key}, embedding vector_cosine_ops)"]
