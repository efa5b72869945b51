"""batchivf.llama_index on the real LlamaIndex: a batch is one search, and equals the loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from batchivf import each
from batchivf.llama_index import BatchIvfRetriever, BatchIvfVectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.callbacks import CallbackManager, CBEventType, LlamaDebugHandler
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.schema import QueryBundle, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, VectorStoreQuery
from llama_index.vector_stores.postgres import PGVectorStore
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


def where(key, operator, value):
    return MetadataFilters(filters=[MetadataFilter(key=key, operator=operator, value=value)])


def join(condition, *parts):
    return MetadataFilters(filters=parts, condition=condition)


# A filter of each operator, and the notes that pass it.
FILTERS = [
    (None, NOTES),
    (where("n", "==", 3), [3]),
    (where("n", "==", "3.0"), [3]),
    (where("n", ">", 36.5), NOTES[37:]),
    (join("and", where("n", ">=", 4), where("n", "<=", 7), where("n", "!=", 5)), [4, 6, 7]),
    (join("or", where("n", "<", 1), join("and", where("n", ">", 35), where("c", "==", "red"))),
     [0, 36, 38]),
    (where("n", "in", [1, 2]), [1, 2]),
    (where("c", "nin", ["red"]), NOTES[1::2]),
    (where("c", "!=", "red"), NOTES[1::2]),
    (where("c", "text_match", "e"), NOTES),
    (where("c", "text_match_insensitive", "LU"), NOTES[1::2]),
    (where("tags", "contains", "a1"), NOTES[1::3]),
    (where("tags", "any", ["a0", "a2"]), [n for n in NOTES if n % 3 != 1]),
    (where("tags", "all", ["a0", "b0"]), NOTES[::15]),
    (where("rare", "is_empty", None), NOTES[2:]),
    (where("n", ">", 99), []),
]  # fmt: skip


class Model(BaseEmbedding):
    def _get_query_embedding(self, query):
        return embed(query)

    async def _aget_query_embedding(self, query):
        return embed(query)

    def _get_text_embedding(self, text):
        """LlamaIndex puts the metadata before the text."""
        return embed(text.rpartition("\n")[2])


@pytest.fixture
def make_store(server, cluster, database):
    if not server.has_extension("vector"):
        pytest.skip("this server has no pgvector")

    def make(cls=BatchIvfVectorStore, driver="psycopg2", user="postgres", **more):
        addresses = [url(cluster, database, name) for name in (driver, "asyncpg")]
        addresses = [address.replace("postgres@", f"{user}@") for address in addresses]
        pool = {"poolclass": sa.NullPool}
        return cls(*addresses, "notes", "shop", embed_dim=64, create_engine_kwargs=pool, **more)

    return make


def index_of(store, notes=NOTES):
    index = VectorStoreIndex.from_vector_store(store, embed_model=Model())
    metadata = [
        {"n": n, "c": ("red", "blue")[n % 2], "tags": [f"a{n % 3}", f"b{n % 5}"]}
        | ({"rare": ODD, ODD: n} if n < 2 else {})
        for n in notes
    ]
    index.insert_nodes([TextNode(text=f"note {one['n']}", metadata=one) for one in metadata])
    return index


def contents(found):
    return [[node.text for node in nodes] for nodes in found]


def expected(numbers, k=3):
    return [nearest_notes(text, numbers, k) if numbers else [] for text in QUESTIONS]


@pytest.mark.parametrize(
    "options", [{}, {"driver": "psycopg", "use_jsonb": True, "use_halfvec": True}], ids=str
)
def test_filters(make_store, conn, options):
    index = index_of(make_store(**options, batchivf_kwargs={"quantizer": "sq8"}))
    kind = "halfvec" if options else "vector"
    assert definitions(conn) == [f"(embedding {kind}_cosine_ops) WITH (quantizer=sq8)"]
    theirs = index_of(make_store(PGVectorStore, **options), notes=[])
    for filters, numbers in FILTERS:
        retriever = BatchIvfRetriever(index, similarity_top_k=3, filters=filters)
        with statements() as sent:
            found = retriever.retrieve_batch(QUESTIONS)
        assert searches(sent) == (1, 0)
        assert contents(found) == expected(numbers), filters
        assert found[0] == retriever.retrieve(QUESTIONS[0])
        stock = theirs.as_retriever(similarity_top_k=3, filters=filters)
        assert found[1] == stock.retrieve(QUESTIONS[1])


def test_a_filter_for_each_query(make_store):
    retriever = BatchIvfRetriever(index_of(make_store()), similarity_top_k=3)
    cases = [
        *FILTERS,
        (MetadataFilters(filters=[]), NOTES),
        (where("n", "in", []), []),
        # Text that would end LlamaIndex's own literal is only a value.
        (where("rare", "==", ODD), [0, 1]),
        (where(ODD, "==", 1), [1]),
        (where("c", "==", "x' OR 'a' = 'a"), []),
    ]
    texts, filters = QUESTIONS[:1] * len(cases), each([one for one, _ in cases])
    truth = [expected(numbers)[0] for _, numbers in cases]
    assert contents(retriever.retrieve_batch(texts, filters)) == truth
    assert contents(asyncio.run(retriever.aretrieve_batch(texts, filters))) == truth

    async def one_by_one(index):
        own = [BatchIvfRetriever(index, similarity_top_k=3, filters=one) for one, _ in cases[-3:]]
        return [await retriever.aretrieve(QUESTIONS[0]) for retriever in own]

    assert contents(asyncio.run(one_by_one(retriever._index))) == truth[-3:]

    alike = each([where("n", "in", [n, n + 1]) for n in range(8)])
    with statements() as sent:
        found = retriever.retrieve_batch(QUESTIONS * 4, alike)
    assert searches(sent) == (1, 0)
    assert contents(found) == [expected([n, n + 1])[n % 2] for n in range(8)]


def test_queries_of_every_kind(make_store):
    store = make_store(hybrid_search=True)
    index = index_of(store)
    vector = embed(QUESTIONS[0])
    queries = [
        VectorStoreQuery(vector, 2),
        VectorStoreQuery(vector, 2, query_str="17", mode="hybrid"),
        VectorStoreQuery(vector, 5, filters=where("c", "==", "red")),
        VectorStoreQuery(None, 2, query_str="17", mode="sparse"),
        VectorStoreQuery(vector, 0),
    ]
    found = store.query_batch(queries, exact=True)
    assert [len(result.nodes) for result in found] == [2, 3, 5, 1, 0]
    assert found == [store.query(query) for query in queries]
    assert [r.nodes for r in found] == [r.nodes for r in asyncio.run(store.aquery_batch(queries))]
    assert store.query_batch([]) == []
    with pytest.raises(TypeError, match="k cannot be given"):
        store.query_batch(queries, k=3)

    sparse = BatchIvfRetriever(index, vector_store_query_mode="sparse")
    assert contents(sparse.retrieve_batch(["17", "4"])) == [["note 17"], ["note 4"]]
    assert contents(asyncio.run(sparse.aretrieve_batch(["17"]))) == [["note 17"]]

    handler = LlamaDebugHandler(print_trace_on_end=False)
    retriever = BatchIvfRetriever(index, 3, callback_manager=CallbackManager([handler]))
    found = retriever.retrieve_batch([QueryBundle("ignored", embedding=vector), QUESTIONS[1]])
    assert contents(found) == expected(NOTES)
    assert [
        end.payload["nodes"] for _, end in handler.get_event_pairs(CBEventType.RETRIEVE)
    ] == found
    with pytest.raises(TypeError, match="must be a list"):
        retriever.retrieve_batch("one question")

    # A store's own condition is never left out.
    custom = make_store(customize_query_fn=lambda sql, table, **_: sql.where(table.id <= 4))
    found = BatchIvfRetriever(index_of(custom, notes=[]), 3).retrieve_batch(QUESTIONS)
    assert contents(found) == expected(NOTES[:4])


def test_set_up(make_store, conn, database, caplog):
    index_of(make_store(PGVectorStore))
    query = VectorStoreQuery(embed(QUESTIONS[0]), 3)
    make_store(perform_setup=False).query(query)
    conn.execute(f"""CREATE ROLE {database} LOGIN; GRANT USAGE ON SCHEMA shop TO {database};
                     GRANT SELECT ON shop.data_notes TO {database}""")
    assert len(make_store(user=database).query_batch([query])[0].nodes) == 3
    assert "could not create the batchivf index" in caplog.text
    with pytest.raises(sa.exc.ProgrammingError, match="permission denied"):
        make_store(user=database, initialization_fail_on_error=True).query(query)
    with pytest.raises(TypeError, match="unknown index option"):
        make_store(batchivf_kwargs={"hnsw_m": 16})
    assert definitions(conn) == []

    stores = [make_store(initialization_fail_on_error=True) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda store: store.query(query), stores))
    make_store(user=database, initialization_fail_on_error=True).query(query)
    assert definitions(conn) == ["(embedding vector_cosine_ops)"]

    conn.execute("""INSERT INTO shop.data_notes (node_id, text, metadata_, embedding)
        SELECT n, '', '{}', ARRAY(SELECT random() - 0.5 + 0 * n FROM generate_series(1, 64))
        FROM generate_series(1, 4000) n""")
    conn.execute("VACUUM ANALYZE shop.data_notes")
    store = make_store(driver="psycopg")
    with statements() as sent:
        store.query(query)
        store.query_batch([query, query], probes=1)
    plans = [scans(conn, *one)[0] for one in sent if "distance" in one[0]]
    assert [(scan["Index Name"], scan["Queries"], "Trained" in scan) for scan in plans] == [
        ("data_notes_embedding_idx", count, False) for count in (1, 2)
    ]


def test_example(pgvector, cluster, monkeypatch):
    names = run_example("LlamaIndex", cluster, monkeypatch, embed_model=Model())
    assert contents(names["found"]) == expected(range(7, 100, 10), 5)
    assert contents(names["own"]) == [expected(range(n + 1, 100, 10), 5)[n] for n in (0, 1)]
    with cluster.connect("shop") as conn:
        assert definitions(conn) == ["(embedding vector_cosine_ops) WITH (recall='0.98')"]
