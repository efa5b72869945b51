"""batchivf.each in searches and streams, against plain SQL for each query."""

import datetime
import uuid
from decimal import Decimal

import batchivf
import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
from batchivf import each
from batchivf._batch import as_batch
from batchivf._search import Search
from batchivf._steps import run
from support.plans import scans

from tools.vectors import clustered, copy_rows

COUNT = 24
DAY = datetime.date(2020, 2, 3)
ODD = 'it\'s \\ "{é,NULL}" %s $1'
TENANTS = [None if n == 5 else n * n % 7 for n in range(COUNT)]


@pytest.fixture
def queries(conn, rng):
    vectors = clustered(rng, 300 + COUNT, 6)
    conn.execute("CREATE TABLE items (id int PRIMARY KEY, tenant int, v real[])")
    copy_rows(conn, "items", id=range(300), tenant=np.arange(300) % 6, v=vectors[:300])
    conn.execute("ALTER TABLE items ADD query_index int DEFAULT 1")
    conn.execute("CREATE INDEX ON items USING batchivf (v array_l2_ops)")
    return vectors[300:]


def pairs(*results):
    return [(int(n), int(i)) for r in results for n, i in zip(r.query_index, r["id"], strict=True)]


def search(conn, queries, condition, *params):
    arguments = {"k": 3, "exact": True, "filter": condition, "params": params}
    return pairs(batchivf.search(conn, "items", "v", queries, **arguments))


def plain_sql(conn, queries, condition, values):
    statement = f"""SELECT id FROM items WHERE {condition.replace("$1", "%(value)s")}
                    ORDER BY (v <-> %(query)s) + 0 LIMIT 3"""
    found = [
        (n, row[0])
        for n, (query, value) in enumerate(zip(queries, values, strict=True), 1)
        if query is not None
        for row in conn.execute(statement, {"query": query, "value": value}, prepare=False)
    ]
    assert found
    return found


def test_containers(conn, queries):
    expected = plain_sql(conn, queries, "tenant = $1", TENANTS)
    for values in [
        TENANTS,
        iter(TENANTS),
        np.array(TENANTS),
        np.ma.masked_equal([-1 if t is None else t for t in TENANTS], -1),
        pd.Series(TENANTS, index=range(COUNT, 0, -1)),
        pd.Series(TENANTS, dtype="Int16"),
        pd.Series(TENANTS, dtype="category"),
        pa.array(TENANTS),
        pa.chunked_array([TENANTS[:9], TENANTS[9:]]),
    ]:
        assert search(conn, queries, "tenant = $1", each(values)) == expected, type(values)

    lists = np.arange(2 * COUNT).reshape(-1, 2)
    expected = plain_sql(conn, queries, "id = ANY ($1)", lists.tolist())
    for values in [lists, pd.Series(list(lists)), pa.array(list(lists)), map(set, lists.tolist())]:
        assert search(conn, queries, "id = ANY ($1)", each(values)) == expected

    days = np.datetime64(DAY, "ns") + np.arange(COUNT).astype("m8[D]")
    condition = f"date '{DAY}' + id = $1"
    for values in [days, list(days), pd.Series(days), pa.array(days)]:
        assert search(conn, queries, condition, each(values)) == [(n + 1, n) for n in range(COUNT)]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("tenant::int8", [1, 2**40, 3]),
        ("tenant::int2", ["1", "2", "3"]),
        ("tenant::numeric", [1, 2, 3]),
        ("tenant / 2.0", [Decimal("0.5"), 1, Decimal("1.5")]),
        (f"(ARRAY['', 'NULL', $${ODD}$$])[tenant]", ["", "NULL", ODD]),
        ("tenant::varchar(3)", ["1", "2", "1   long"]),
        ("tenant::text", [1, 2, 3]),
        ("lpad(tenant::text, 32, '0')::uuid", [uuid.UUID(int=n) for n in (1, 2, 3)]),
        ("lpad(tenant::text, 32, '0')::uuid", [str(uuid.UUID(int=n)) for n in (1, 2, 3)]),
        ("(enum_range(NULL::mood))[tenant]", ["sad", "calm", "glad"]),
        (f"date '{DAY}' + tenant", ["2020-02-04", DAY, "2020-02-05"]),
        ("ARRAY[tenant, 1]", [[1, 1], [2, 1], []]),
    ],
)
def test_queries_with_equal_values_go_together(conn, queries, column, values):
    conn.execute("CREATE TYPE mood AS ENUM ('sad', 'calm', 'glad')")
    conn.execute(f"CREATE TABLE typed AS SELECT id, {column} AS x, v FROM items")
    conn.execute("DROP TABLE items; ALTER TABLE typed RENAME TO items")
    conn.execute("CREATE INDEX ON items USING batchivf (v array_l2_ops)")
    values = values * (COUNT // 3)
    texts = [str(value).replace("[", "{").replace("]", "}") for value in values]
    expected = plain_sql(conn, queries, "x = $1", texts)
    assert search(conn, queries, "x = $1", each(values)) == expected

    arguments = {"filter": "x = $1", "params": [each(values)]}
    plan = run(conn, Search.describe(conn, "items", "v", "id", arguments))
    statement = run(conn, plan.start(conn, as_batch(queries)))[0].statement(as_batch(queries))
    [scan] = scans(conn, statement.sql, statement.values)
    assert scan["Queries"] == COUNT
    assert scan["Batches"] <= 3


def test_an_index_with_keys(conn, queries):
    conn.execute("DROP INDEX items_v_idx; ALTER TABLE items ALTER tenant TYPE bigint")
    conn.execute("CREATE INDEX keyed ON items USING batchivf (tenant, v array_l2_ops) INCLUDE (id)")
    plan = run(conn, Search.describe(conn, "items", "v", None, {}))
    assert run(conn, plan.indexes(conn)) == {"keyed": "l2"}
    arguments = {"k": 3, "probes": 1000, "filter": "tenant = $1", "params": [each(TENANTS)]}
    found = batchivf.search(conn, "items", "v", queries, **arguments)
    assert pairs(found) == plain_sql(conn, queries, "tenant = $1", TENANTS)


def test_conditions(conn, queries):
    for condition, values in [
        ("tenant > $1", [1, 2.5, 4.5, 2**70]),
        ("$1 IS NULL OR tenant = $1", [1, None, 2, None]),
        ("$1 IS NULL", [None] * 4),
        ("tenant IS NOT DISTINCT FROM $1 AND query_index = 1", [1, None, 2, 9]),
        ("ARRAY[tenant::text, 'a'] && $1", [["1", ODD], [], None, ["a", None]]),
        ("id = ANY ($1)", [[1, 2**40], [], None, [3, 4, 5, 6]]),
        ("id IN (SELECT i * 2 FROM generate_series(1, $1) i)", [1, 2, 40000, 0]),
    ]:
        own = condition.replace("$1 IS NULL", "$1::int IS NULL").replace("(1, $1)", "(1, $1::int)")
        expected = plain_sql(conn, queries[:4], own, values)
        assert search(conn, queries[:4], condition, each(values)) == expected, condition

    condition = "tenant = $3 /* $3 */ AND id > $2 AND id <> $1 AND '$3' = chr(36) || $$3$$ -- $1"
    gaps = [None if n % 5 == 1 else query for n, query in enumerate(queries)]
    found = search(conn, gaps, condition, each(range(COUNT)), 50, each(TENANTS))
    assert found == plain_sql(conn, gaps, "tenant = $1 AND id > 50", TENANTS)
    assert search(conn, [None, None], "id = $1", each([1, 2])) == []
    assert search(conn, [], "id = $1", each([])) == []


def test_a_multivector_is_one_query(conn):
    conn.execute("""
        CREATE TABLE items (id int PRIMARY KEY, v real[]);
        INSERT INTO items VALUES (1, '{{1,0},{0,1}}'), (2, '{{2,0}}');
        CREATE INDEX ON items USING batchivf (v array_maxsim_ops)""")
    assert search(conn, np.eye(2), "id = $1", each([2])) == [(1, 2)]
    with pytest.raises(psycopg.DataError, match="it has 2, for 1"):
        search(conn, np.eye(2), "id = $1", each([1, 2]))
    with stream(conn, "id = $1", each("t")) as session:
        items = [{"v": np.eye(2), "t": 2}, {"v": [np.eye(2)], "t": [1]}]
        assert pairs(*session.map_batches(items)) == [(1, 2), (2, 1)]


def test_bad_values(conn, queries):
    for error, message, values in [
        (ValueError, "one value for each query: it has 1, for 2", [1]),
        (ValueError, "it has 3, for 2", [1, 2, 3]),
        (TypeError, "names a column", "tenant"),
        (TypeError, "sequence of values, not int", 7),
        (TypeError, "sequence of values, not set", {1, 2}),
        (TypeError, "not a table", pd.DataFrame({"a": [1, 2], "b": [1, 2]})),
        (TypeError, "one type.*date.*int4", [1, DAY]),
        (psycopg.DataError, "query_index is 2", ["1", "1) OR (true"]),
    ]:
        with pytest.raises(error, match=message):
            search(conn, queries[:2], "tenant = $1", each(values))


def stream(conn, condition, *params):
    arguments = {"k": 3, "exact": True, "filter": condition, "params": params}
    return batchivf.open_search(
        conn.info.dsn, "items", "v", batch_size=5, connections=2, **arguments
    )


def test_each_part_of_a_stream_gets_its_own_values(conn, queries):
    expected = plain_sql(conn, queries, "tenant = $1 AND id > 50", TENANTS)
    frame = pd.DataFrame({"q": list(queries), "t": pd.array(TENANTS)})
    table = pa.Table.from_pandas(frame)

    def reused_buffers():
        item = {"q": np.empty((12, 6), "f4"), "t": np.empty(12, object)}
        for start in (0, 12):
            item["q"][:], item["t"][:] = queries[start : start + 12], TENANTS[start : start + 12]
            yield item

    for condition in ["tenant = $1 AND id > $2", "tenant::text = $1 AND id > $2"]:
        with stream(conn, condition, each("t"), 50) as session:
            for items in [
                frame,
                table,
                {"q": queries, "t": TENANTS},
                [frame[:1], frame[1:1], frame[1:13], frame[13:]],
                table.to_batches(7),
                table.to_pylist(),
                reused_buffers(),
            ]:
                assert pairs(*session.map_batches(items)) == expected
            assert pairs(*session.map_batches(frame.assign(more=1), vector="q")) == expected
            gaps = [{"q": [None] * 6, "t": [1] * 6}, {"q": None, "t": 1}, frame[7:]]
            assert pairs(*session.map_batches(gaps)) == [p for p in expected if p[0] > 7]
    with stream(conn, "tenant = $1 AND id > $2", each(TENANTS), each([50] * COUNT)) as session:
        for items in [queries, iter(queries), np.split(queries, [3, 17])]:
            assert pairs(*session.map_batches(items)) == expected


def test_bad_streams(conn, queries):
    for error, message, param, items in [
        (ValueError, "it has 3, for at least 24", each([1, 2, 3]), queries),
        (ValueError, "it has 24, for 3", each(TENANTS), queries[:3]),
        (ValueError, "column 't' .* it has 1, for 24", each("t"), {"q": queries, "t": [1]}),
        (ValueError, "no column 't'", each("t"), {"q": queries}),
        (ValueError, "vector=", each("t"), {"q": queries, "t": TENANTS, "u": TENANTS}),
        (TypeError, "items must be dicts", each("t"), queries),
        (psycopg.DataError, "stream, its query_index is 7", each([*"123456x"]), queries[:7]),
    ]:
        with stream(conn, "tenant = $1", param) as session, pytest.raises(error, match=message):
            list(session.map_batches(items))
