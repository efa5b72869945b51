"""The option "distinct_on": each query's k nearest groups."""

import json

import batchivf
import psycopg
import pytest
from support.plans import scans
from support.searches import THOROUGH
from support.tables import make_items
from support.truth import without_index


def call(keys, arguments="k => 10", table="items"):
    return f"""SELECT query_index, distance, (item).id
               FROM batchivf_search(NULL::{table}, 'v', %s, metric => 'l2', {arguments},
                                    options => '{json.dumps({"distinct_on": keys})}')"""


def truth(conn, keys, where="true", k=10):
    listed = keys if isinstance(keys, str) else ", ".join(keys)
    query = f"""SELECT q.id + 1, d, n.id FROM queries q, LATERAL (
                    SELECT * FROM (SELECT DISTINCT ON ({listed}) id, v <-> q.v AS d FROM items
                                   WHERE {where} ORDER BY {listed}, d) g
                    ORDER BY d LIMIT {k}) n ORDER BY 1, 2"""
    return without_index(conn, query)


def make_documents(conn, rng, **options):
    """A doc's rows lie close together, and some rows have none."""
    queries = make_items(conn, rng, **options)
    conn.execute(
        """ALTER TABLE items ADD doc text;
           UPDATE items SET doc = nullif(round(v[1] * 4) || ' ' || round(v[2] * 4), '0 0')"""
    )
    conn.execute("VACUUM FULL ANALYZE items")
    return queries


@pytest.mark.parametrize("partitions", [0, 3])
def test_groups_equal_those_of_plain_sql(conn, rng, partitions):
    queries = make_documents(conn, rng, queries=8, partitions=partitions)
    conn.execute("CREATE VIEW fenced AS SELECT * FROM items OFFSET 0")
    own = "price > query_index * 100"
    for keys, arguments, where, k in [
        ("doc", "k => 10", "true", 10),
        (["flag", "doc"], "k => 25, filter => 'price < 500'", "price < 500", 25),
        ("tenant", "k => 10", "true", 10),
        ("doc", "k => 3, min_distance => 1", "v <-> q.v >= 1", 3),
        ("doc", "k => NULL, max_distance => 1.5", "v <-> q.v <= 1.5", "ALL"),
        ("doc", f"filter => '{own}'", own.replace("query_index", "(q.id + 1)"), 10),
    ]:
        expected = truth(conn, keys, where, k)
        assert expected
        for table, tuning in [
            ("items", THOROUGH),
            ("items", "exact => true"),
            ("fenced", THOROUGH),
        ]:
            found = conn.execute(call(keys, f"{arguments}, {tuning}", table), [queries]).fetchall()
            assert found == expected, (keys, arguments, table, tuning)


def test_recall_batches_and_workers(conn, rng):
    queries = make_documents(conn, rng, rows=20000, queries=40)
    found = conn.execute(call("doc"), [queries]).fetchall()
    expected = truth(conn, "doc")
    assert len(found) == len(expected)
    assert len(set(found) & set(expected)) >= 0.95 * len(expected)
    [scan] = scans(conn, call("doc"), [queries])
    assert scan["Batches"] <= 5
    assert scan["Rows Reranked"] < 40 * 20000 / 10

    conn.execute("SET batchivf.filter_strategy = recheck")
    batch = conn.execute(call("doc"), [queries]).fetchall()
    for number in range(5):
        alone = conn.execute(call("doc"), [queries[number]]).fetchall()
        assert [row[1:] for row in alone] == [row[1:] for row in batch if row[0] == number + 1]
    conn.execute("SET parallel_setup_cost = 0")
    assert scans(conn, call("doc"), [queries])[0]["Workers Planned"] > 0
    assert conn.execute(call("doc"), [queries], prepare=False).fetchall() == batch


def test_bad_keys(conn, rng):
    queries = make_items(conn, rng, rows=100, queries=1)
    conn.execute("ALTER TABLE items ADD extra json")
    for keys, error, words in [
        ("nothing", psycopg.errors.UndefinedColumn, "nothing"),
        ("ctid", psycopg.errors.UndefinedColumn, "ctid"),
        ("extra", psycopg.errors.UndefinedFunction, "type json"),
        ([], psycopg.errors.InvalidParameterValue, "distinct_on"),
        (["id", 3], psycopg.errors.InvalidParameterValue, "distinct_on"),
        ({"id": 1}, psycopg.errors.InvalidParameterValue, "distinct_on"),
    ]:
        with pytest.raises(error, match=words):
            conn.execute(call(keys), [queries])
    assert len(conn.execute(call(None), [queries]).fetchall()) == 10

    with conn.transaction(force_rollback=True):
        conn.execute("CREATE ROLE grouper; GRANT SELECT (id, v) ON items TO grouper")
        conn.execute("SET LOCAL ROLE grouper")
        conn.execute(call("id"), [queries])
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            conn.execute(call("price"), [queries])


def test_from_python(conn, rng):
    queries = make_documents(conn, rng, queries=4)
    for keys in ["doc", ("doc", "flag")]:
        hits = batchivf.search(
            conn, "items", "v", queries, columns=["id"], distinct_on=keys, exact=True
        )
        assert hits["id"].tolist() == [row[2] for row in truth(conn, keys)]
