"""batchivf.search: what it accepts, and what it returns."""

import asyncio
import datetime
import decimal
import enum
import ipaddress
import uuid

import batchivf
import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
from pgvector import Bit, Vector
from psycopg.rows import dict_row
from psycopg.types.enum import EnumInfo, register_enum
from psycopg.types.json import Jsonb
from psycopg.types.range import Range

from tools.examples import nearest
from tools.vectors import clustered, copy_rows


def pairs(found):
    return list(zip(found.query_index.tolist(), found["id"].tolist(), strict=True))


@pytest.fixture
def data(conn, rng):
    vectors = clustered(rng, 320, 8)
    conn.execute("CREATE TABLE items (id bigint PRIMARY KEY, tenant int, embedding real[])")
    copy_rows(conn, "items", id=range(300), tenant=np.arange(300) % 3, embedding=vectors[:300])
    conn.execute("CREATE INDEX ON items USING batchivf (embedding array_l2_ops)")
    return vectors[:300], vectors[300:]


@pytest.fixture
def search(conn):
    return lambda queries, **more: batchivf.search(conn, "items", "embedding", queries, **more)


def test_equals_brute_force(search, data):
    rows, queries = data
    found = search(queries, k=4, exact=True)
    assert pairs(found) == nearest(np.arange(300), rows, queries, 4)
    assert found.rank.tolist() == [1, 2, 3, 4] * 20
    true = np.linalg.norm(rows[found["id"]] - queries[found.query_index - 1], axis=1)
    np.testing.assert_allclose(found.distance, true, rtol=1e-5)
    assert found.queries == range(1, 21)
    assert list(found.columns) == ["query_index", "rank", "distance", "id"]


def test_containers(search, data):
    queries = data[1]
    expected = pairs(search(queries))
    flat = pa.array(queries.ravel())
    texts = [str(query) for query in queries.tolist()]
    for spelling in [
        queries.astype(">f8"),
        np.asfortranarray(queries),
        queries.tolist(),
        list(queries),
        [Vector(query) for query in queries],
        [[decimal.Decimal(float(x)) for x in query] for query in queries],
        pa.FixedSizeListArray.from_arrays(flat, 8),
        pa.chunked_array([queries[:5].tolist(), queries[5:].tolist()]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(queries),
        np.asfortranarray(queries.astype(">f4")),
        np.repeat(queries, 2, axis=1)[:, ::2],
        list(pa.array(queries.tolist())),
        pa.table({"v": queries.tolist()}),
        pa.table(list(queries.T), list("abcdefgh")),
        pd.DataFrame(queries),
        pd.DataFrame({"v": list(queries)}),
        texts,
        np.array(texts),
        pd.Series(texts),
        pa.array(texts),
        [text.replace("[", " {").replace("]", "}\r\n") for text in texts],
        f"\N{BYTE ORDER MARK}[{','.join(texts)}]",
    ]:
        assert pairs(search(spelling)) == expected
    for one in [queries[0], queries[0].tolist(), Vector(queries[0]), texts[0]]:
        assert pairs(search(one)) == expected[:10]
    for none in [[], queries[:0], None, [None, None], pd.NA, pd.Series([np.nan] * 3)]:
        assert len(search(none)) == 0

    gaps = [None, queries[1].tolist(), None, queries[3].tolist()]
    absent = np.array([True, False, True, False])
    blanked = np.where(absent[:, None], np.nan, queries[:4])
    fixed = pa.FixedSizeListArray.from_arrays(flat[:32], 8, mask=pa.array(absent))
    for spelling in [
        gaps,
        pa.array(gaps),
        pa.chunked_array([gaps[:1], gaps[1:]], pa.list_(pa.float64())),
        list(pa.array(gaps)),
        fixed,
        pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [8]), fixed),
        pa.array([gap or [None] * 8 for gap in gaps]),
        pa.Table.from_pandas(pd.DataFrame(blanked)),
        pd.Series(gaps),
        pd.Series(gaps, dtype=pd.ArrowDtype(pa.list_(pa.float64()))),
        pd.Series(list(queries[:4])).mask(absent),
        pd.Series(list(queries[:4])).mask(absent).tolist(),
        pd.Series(texts[:4], dtype="string").mask(absent),
        pd.Series(texts[:4], dtype="string").mask(absent).to_numpy(),
        pd.DataFrame(blanked),
        pd.DataFrame(blanked).astype("Float32"),
        np.ma.masked_invalid(blanked),
        ["null", texts[1], "NULL", texts[3]],
    ]:
        found = search(spelling)
        assert pairs(found) == [pair for pair in expected if pair[0] in (2, 4)], spelling
        assert found.queries == range(1, 5)


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_bits(cluster, database, conn, pgvector, search, rng, metric):
    rows, queries = np.split(rng.random((65, 21)) < 0.5, [60])
    conn.execute("CREATE TABLE items (id int PRIMARY KEY, embedding bit(21))")
    for n, row in enumerate(rows):
        conn.execute("INSERT INTO items VALUES (%s, %s)", [n, Bit(row).to_text()])
    conn.execute(f"CREATE INDEX ON items USING batchivf (embedding bit_{metric}_ops)")
    true = (queries[:, None] != rows).sum(axis=2)
    true = true / (queries[:, None] | rows).sum(axis=2) if metric == "jaccard" else true
    nearest_ids = np.argsort(true.round(9), kind="stable")[:, :3].tolist()

    packed, texts = np.packbits(queries, axis=1), [Bit(query).to_text() for query in queries]
    for spelling in [
        queries,
        queries.tolist(),
        queries.astype(float),
        [Bit(query) for query in queries],
        texts,
        pd.Series(texts),
        packed,
        [*map(bytes, packed)],
        pa.array(map(bytes, packed), pa.binary(3)),
    ]:
        distances, ids = search(spelling, k=3).to_matrices()
        assert ids.tolist() == nearest_ids
        np.testing.assert_allclose(distances, np.sort(true)[:, :3], rtol=1e-6)
    for one in [texts[1], bytes(packed[1]), queries[1]]:
        assert search(one, k=3)["id"].tolist() == nearest_ids[1]
        assert search([None, one], k=3).to_matrices()[1].tolist() == [[-1] * 3, nearest_ids[1]]
    assert search(rows[7], k=1, columns="embedding")["embedding"][0] == Bit(rows[7]).to_text()
    with batchivf.open_search(cluster.dsn(database), "items", "embedding", k=3) as session:
        [found] = session.map_batches([texts[0], queries[1:3], queries[3:].astype(float)])
    assert found.to_matrices()[1].tolist() == nearest_ids


def test_null_beside_fewer_bits_than_a_byte(conn, pgvector, search):
    conn.execute("CREATE TABLE items AS SELECT 1 AS id, B'101'::bit(3) AS embedding")
    assert pairs(search([None, b"\xa0"], metric="hamming")) == [(2, 1)]


def test_bytes_and_floats_in_one_batch(search, data):
    whole, fraction = np.arange(8, dtype=np.uint8), np.full(8, -0.5)
    assert pairs(search([whole, fraction])) == pairs(search(np.array([whole, fraction])))


def test_matrices(search, data):
    rows, queries = data
    distances, ids = search(queries, k=4, exact=True).to_matrices()
    true = np.linalg.norm(queries[:, None] - rows, axis=2)
    assert (distances.dtype, ids.dtype) == (np.float32, np.int64)
    assert ids.tolist() == np.argsort(true)[:, :4].tolist()
    np.testing.assert_allclose(distances, np.sort(true)[:, :4], rtol=1e-5)

    few = search([None, rows[1], None], k=3, filter="id IN (1, 2)", columns=["id", "embedding"])
    distances, ids = few.to_matrices("id")
    assert ids.tolist() == [[-1, -1, -1], [1, 2, -1], [-1, -1, -1]]
    assert np.isposinf(distances).tolist() == (ids == -1).tolist()
    assert few.to_matrices("embedding")[1][1, 2] is None
    np.testing.assert_allclose(few.to_matrices("embedding")[1][1, 0], rows[1])
    with pytest.raises(ValueError, match="which of the columns"):
        few.to_matrices()
    assert search(rows[:2], k=None, max_distance=0).to_matrices()[1].tolist() == [[0], [1]]
    assert search([]).to_matrices()[1].shape == (0, 10)


def test_matrices_of_a_stream(cluster, database, search, data):
    with batchivf.open_search(cluster.dsn(database), "items", "embedding", batch_size=7) as session:
        ids = [found.to_matrices()[1] for found in session.map_batches(data[1])]
    assert np.vstack(ids).tolist() == search(data[1]).to_matrices()[1].tolist()


def test_pandas(conn):
    conn.execute("""CREATE TABLE t (v real[], big bigint, flag bool, name text);
                    INSERT INTO t VALUES ('{1}', 9007199254740993, true, 'a');
                    INSERT INTO t VALUES ('{2}')""")
    found = batchivf.search(conn, "t", "v", [0], metric="l2", columns=["v", "big", "flag", "name"])
    frame = found.to_pandas()
    assert frame.iloc[0].tolist() == [1, 1, 1.0, [1.0], 9007199254740993, True, "a"]
    assert frame.iloc[1].isna().tolist() == [False] * 4 + [True] * 3
    assert (frame["big"].dtype, frame["flag"].dtype) == ("Int64", "boolean")
    assert found.to_matrices("big")[1][0, :3].tolist() == [9007199254740993, None, None]
    assert list(batchivf.search(conn, "t", "v", [], metric="l2").to_pandas())[3:] == list(frame)[4:]


@pytest.mark.parametrize("autocommit", [False, True])
def test_asyncio(cluster, database, search, data, autocommit):
    rows, queries = data
    own = np.arange(0, 300, 3)

    async def main():
        dsn = cluster.dsn(database)
        async with await psycopg.AsyncConnection.connect(dsn, autocommit=autocommit) as conn:

            def find(**arguments):
                return batchivf.asearch(conn, "items", "embedding", queries, k=3, **arguments)

            # The second has the wrong type for the driver, and is sent again.
            for condition in ["tenant = $1", "tenant::text = $1"]:
                found = await find(filter=condition, params=[0], exact=True)
                assert pairs(found) == nearest(own, rows[own], queries, 3)
            async with conn.pipeline():
                found = await find(columns=["id", "embedding"])
            assert pairs(found) == pairs(search(queries, k=3))
            with pytest.raises(TypeError, match="asearch"):
                batchivf.search(conn, "items", "embedding", queries)

            # The loop runs meanwhile, and the timeout reaches the server.
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(find(filter="pg_sleep(600) IS NOT NULL"), 0.2)
            await conn.rollback()
            with pytest.raises(psycopg.errors.UndefinedColumn):
                await find(filter="nope = $1", params=[1])

    asyncio.run(main())


def test_pipeline_mode(conn, search, data):
    expected = pairs(search(data[1]))
    with conn.pipeline():
        assert pairs(search(data[1])) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        {"k": np.int64(3), "metric": "cosine", "recall": 0.9},
        {"probes": 1, "refine": 2, "filter_strategy": "mask", "options": {}},
        {"min_probes": 1, "max_probes": 2, "skip_unindexed": False},
        {"k": None, "min_distance": 1, "max_distance": np.float32(2.5)},
        {"filter": "id % 2 = 0 AND tenant = $1", "params": [1]},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_arguments_reach_the_function(conn, search, data, arguments):
    written = {"options": "'{}'", "params": "'{1}'", "k": arguments.get("k") or "NULL"}
    named = ", ".join(f"{n} => {written.get(n, repr(str(v)))}" for n, v in arguments.items())
    expected = conn.execute(
        "SELECT query_index, (item).id FROM batchivf_search(NULL::items, 'embedding', %s, "
        + f"{named})".replace("%", "%%"),
        [data[1]],
    ).fetchall()
    assert expected
    assert pairs(search(data[1], **arguments)) == expected


def test_params_are_values(search, data):
    text = "it's \"{1,NULL}\" \\ 100% $1'); --"
    found = search(
        data[1][0],
        filter="id = ANY ($1) AND md5($2) = md5($3::jsonb ->> 'a') AND $4::int IS NULL AND $5"
        " AND $6::date = '2020-02-03' AND $7::bytea = '\\x00ff'",
        params=[
            np.array([5, 6]),
            text,
            {"a": text},
            None,
            True,
            datetime.date(2020, 2, 3),
            b"\0\xff",
        ],
    )
    assert sorted(found["id"]) == [5, 6]


def test_columns_of_every_kind(conn):
    conn.execute("""
        CREATE SCHEMA "É %s";
        CREATE TABLE "É %s"."a""b" ("v:%" real[], n int2, flag bool, name text, rank numeric,
            key uuid, doc jsonb, at timestamptz, grid int[]);
        INSERT INTO "É %s"."a""b" VALUES
            ('{1}', 1, true, 'é', 1.5, '00000000-0000-0000-0000-000000000001', '{"a": 1}',
             '2020-01-01 00:00+00', '{{1},{2}}');
        INSERT INTO "É %s"."a""b" VALUES ('{2}')""")
    conn.row_factory = dict_row
    conn.cursor_factory = psycopg.ClientCursor

    def search(columns, queries=(0,), table=("É %s", 'a"b')):
        return batchivf.search(conn, table, "v:%", queries, metric="l2", columns=columns)

    packed = search(["n", "flag"], table='"É %s"."a""b"')
    assert packed["n"].dtype == np.int16
    assert (packed["n"].tolist(), packed["flag"].tolist()) == ([1, None], [True, None])

    names = {name: name for name in ["v:%", "n", "name", "key", "doc", "at", "grid"]}
    found = search(names | {"score": "rank"})
    assert (found["key"][0], found["doc"][0]) == (uuid.UUID(int=1), {"a": 1})
    first, second = found.to_arrow().to_pylist()
    assert first == {
        "query_index": 1,
        "rank": 1,
        "distance": 1,
        "v:%": [1],
        "n": 1,
        "name": "é",
        "key": str(uuid.UUID(int=1)),
        "doc": '{"a": 1}',
        "grid": [[1], [2]],
        "score": "1.5",
        "at": datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc),
    }
    assert [name for name, v in second.items() if v is not None] == list(first)[:4]
    del names["grid"]
    assert search(names, []).to_arrow().schema == search(names).to_arrow().schema
    with pytest.raises(ValueError, match="'rank' has the name of an output"):
        search(None)


def test_pgvector_column(conn, pgvector):
    conn.execute("CREATE TABLE items AS SELECT 1 AS id, '[3,4]'::halfvec AS embedding")
    found = batchivf.search(conn, "items", "embedding", [0, 0], metric="l2", columns="embedding")
    assert (found.distance.tolist(), found["embedding"].tolist()) == ([5], [[3, 4]])


def test_multivectors(conn, search):
    conn.execute("""
        CREATE TABLE items (id int PRIMARY KEY, embedding real[]);
        INSERT INTO items VALUES (1, '{{1,0},{0,1}}'), (2, '{{2,0}}');
        CREATE INDEX ON items USING batchivf (embedding array_maxsim_ops);
        CREATE VIEW renamed AS SELECT id, embedding AS tokens FROM items""")
    long, short = np.array([[1, 0], [0, 3]]), np.array([[1, 0]])
    found = search([short, None, long], k=1)
    assert (pairs(found), found.distance.tolist()) == ([(1, 2), (3, 1)], [-2, -4])
    assert (pairs(search(long, k=1)), search(long).queries) == ([(1, 1)], range(1, 2))
    with batchivf.open_search(conn.info.dsn, "renamed", "tokens", k=1) as session:
        [found] = session.map_batches([short, None, long, [long, short]])
    assert pairs(found) == [(1, 2), (3, 1), (4, 1), (5, 2)]


def test_bad_input(conn, search, data):
    good = data[1][0]
    for error, message, queries, arguments in [
        (ValueError, r"query 3 has shape \(7,\)", [good, None, good[:7]], {}),
        (ValueError, "must not contain None", [[1.0, None]], {}),
        (ValueError, "masked elements", np.ma.masked_greater(good, good.min()), {}),
        (ValueError, "query 1: .*must not contain None", pa.array([[1.0, None]]), {}),
        (ValueError, "query 2: .*must not contain None", pd.DataFrame([[1, 2], [1, None]]), {}),
        (ValueError, r"query 2: '\[1. 2.\]' is not a vector.*commas", [good, "[1. 2.]"], {}),
        (ValueError, "query 1: '1,2' is not a vector.*brackets", ["1,2"], {}),
        (ValueError, "query 1: '' is not a vector", [""], {}),
        (TypeError, "arrays of numbers", {"v": [1, 2]}, {}),
        (psycopg.DataError, "NaN", [float("nan")] * 8, {}),
        (TypeError, "unknown search argument 'limit'", good, {"limit": 3}),
        (TypeError, "params must be a sequence", good, {"params": "7"}),
        (ValueError, "no column 'nope'", good, {"columns": ["nope"]}),
        (psycopg.DataError, "(?s)NaN.*query_index is 3", [None, good, good * np.nan], {}),
        (psycopg.DataError, "7 dimensions", good[:7], {}),
    ]:
        with pytest.raises(error, match=message):
            search(queries, **arguments)
    with pytest.raises(psycopg.errors.UndefinedTable):
        batchivf.search(conn, "nope", "embedding", good)
    conn.execute("DROP EXTENSION batchivf CASCADE")
    with pytest.raises(ValueError, match="CREATE EXTENSION"):
        search(good)


class Mood(enum.Enum):
    sad = 1
    glad = 2


NOON = datetime.datetime(2020, 2, 3, 12)
EAST = datetime.timezone(datetime.timedelta(hours=5))
ODD_TEXT = 'it\'s \\ "{é,NULL}" %s'

# A column's type, values for its rows, and a condition that some pass under the last value.
PARAMETERS = [
    ("bytea", [b"a''b", b"a'b"], "x = $1", b"a'b"),
    ("bytea", [b"\\\\", b"\\\0\xff"], "x = $1", memoryview(b"\\\0\xff")),
    ("bytea", [b"a''b", b"a'b"], "x = ANY ($1)", [b"a'b", None]),
    ("bytea", [b"a''b", b"a'b"], "x = $1", psycopg.Binary(b"a'b")),
    ("text", ["", ODD_TEXT], "x = $1", ODD_TEXT),
    ("text", ["NULL", ODD_TEXT, None], "x = ANY ($1)", [ODD_TEXT, None]),
    ("text", ["", None], "x IS NOT DISTINCT FROM $1", None),
    ("int", [1, 2], "x > $1", 1.5),
    ("int", [1, 2], "x > $1 OR x = 7 -- $1", decimal.Decimal("1.5")),
    ("int", [1, None], "NOT x > $1", 2**70),
    ("int", [1, 2], "x / $1 = 0.5", 2.0),
    ("real", [0.1, 0.05], "x > $1", 0.1),
    ("float8", [1, float("inf")], "x = $1", float("inf")),
    ("bool", [True, False], "x = $1", np.True_),
    ("date", ["2020-02-03", "2020-02-04"], "x < $1", NOON),
    ("timestamp", ["2020-02-03 12:00", "2020-02-03 07:00"], "x = $1", NOON.replace(tzinfo=EAST)),
    ("date", ["2020-02-03", "2999-01-01"], "x < now() - $1", datetime.timedelta(days=-1, hours=1)),
    ("time", ["12:00", "13:00"], "x = $1", NOON.time()),
    ("uuid", [uuid.UUID(int=1), uuid.UUID(int=2)], "x = ANY ($1)", [uuid.UUID(int=2)]),
    ("jsonb", ["[7]", '{"0": 7}'], "x -> $1 = '7'", 0),
    ("jsonb", [Jsonb([ODD_TEXT]), "null"], "x @> $1", Jsonb([ODD_TEXT])),
    ("int4range", ["[1,3)", "[3,5)"], "x @> $1::int", 4),
    ("int4range", ["[1,3)", "[3,5)"], "x && $1", Range(4, 9)),
    ("inet", ["10.0.0.1", "10.1.0.1"], "x << $1", ipaddress.ip_network("10.0.0.0/24")),
    ("mood", ["sad", "glad"], "x = $1", Mood.glad),
    ("pair", ["(1,a)", "(1,b)"], "x = $1::pair", (1, "b")),
]


def make_values(conn, sql_type, values):
    conn.execute("DROP TABLE IF EXISTS items")
    conn.execute(
        f"CREATE TABLE items (id serial PRIMARY KEY, x {sql_type}, v real[] DEFAULT '{{1}}')"
    )
    conn.cursor().executemany("INSERT INTO items (x) VALUES (%s)", [[value] for value in values])


def matches(conn, condition, *params):
    found = batchivf.search(conn, "items", "v", [0], metric="l2", filter=condition, params=params)
    return found["id"].tolist()


def test_params_match_what_the_driver_matches(conn):
    conn.execute("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE pair AS (n int, t text)")
    conn.execute(f"ALTER DATABASE {conn.info.dbname} SET timezone = UTC; SET timezone = UTC")
    for sql_type, values, condition, param in PARAMETERS:
        make_values(conn, sql_type, values)
        own = f"SELECT id FROM items WHERE {condition.replace('$1', '%(p)s')}"
        expected = [row[0] for row in conn.execute(own, {"p": param}, prepare=False)]
        assert len(expected) == 1
        assert matches(conn, condition, param) == expected, (sql_type, condition)
        assert matches(conn, condition, batchivf.each([param])) == expected, (sql_type, condition)
        arguments = {"metric": "l2", "filter": condition, "params": [param]}
        with batchivf.open_search(conn.info.dsn, "items", "v", **arguments) as session:
            [found] = session.map_batches([[0]])
        assert found["id"].tolist() == expected, (sql_type, condition)


def test_params_use_the_connections_adapters(conn):
    conn.execute("CREATE TYPE \"Mood\" AS ENUM ('glad', 'é'); SET client_encoding = LATIN1")
    mapping = {Mood.sad: "glad", Mood.glad: "é"}
    register_enum(EnumInfo.fetch(conn, '"Mood"'), conn, Mood, mapping=mapping)
    make_values(conn, '"Mood"', [Mood.sad, Mood.glad])
    assert matches(conn, "x = $1", Mood.glad) == [2]
    assert matches(conn, "x = ANY ($1)", [Mood.sad]) == [1]


def test_params_that_the_driver_cannot_place_take_the_filters_types(conn):
    for sql_type, values, condition, param in [
        ("text", ["6", "7"], "x = $1", 7),
        ("bigint[]", ["{6}", "{7}"], "x && $1", [7, 8]),
        ("int", [6, 7], "x = ANY ($1)", (7, 8)),
    ]:
        make_values(conn, sql_type, values)
        assert matches(conn, condition, param) == [2]
        with conn.transaction():
            assert matches(conn, condition, param) == [2]
            assert matches(conn, condition, batchivf.each([param])) == [2]
        arguments = {"metric": "l2", "filter": condition, "params": [param]}
        with batchivf.open_search(conn.info.dsn, "items", "v", **arguments) as session:
            assert [found["id"].tolist() for found in session.map_batches([[0]])] == [[2]]
    with pytest.raises(psycopg.errors.SyntaxError):
        matches(conn, "x = $1) OR (true", 7)
    with pytest.raises(psycopg.DataError, match="needs 1 parameter, but params has 2"):
        matches(conn, "x = $1", 7, 8)


@pytest.mark.parametrize("kind", ["", "TEMP"])
def test_table_is_the_one_that_sql_names(conn, kind):
    conn.execute("CREATE SCHEMA first; SET search_path = first, public")
    for name in ["line", "name", "text", "oid", "int4", "regclass", '"A.b%s"']:
        conn.execute(f"CREATE TABLE public.{name} AS SELECT 1 AS id, '{{1}}'::real[] AS v")
        conn.execute(f"CREATE {kind} TABLE {name} AS SELECT 2 AS id, '{{1}}'::real[] AS v")
        found = batchivf.search(conn, name, "v", [[0]], metric="l2", filter="id > $1", params=[0])
        assert found["id"].tolist() == [2]


def test_typed_params_still_imply_a_partial_index(conn, search, data):
    conn.execute("DROP INDEX items_embedding_idx")
    conn.execute("CREATE INDEX ON items USING batchivf (embedding array_l2_ops) WHERE tenant = 1")
    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_detail))
    for tenant, expected in [(1, []), (2, ["The filter does not imply its WHERE condition."])]:
        search(data[1], filter="id > $2 AND tenant = $1", params=[tenant, 0.5])
        assert notices == expected
