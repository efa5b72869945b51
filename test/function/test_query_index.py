"""A filter for each query, against one call for each with its values written out."""

import numpy as np
import psycopg
import pytest
from support.plans import scans
from support.tables import make_items

CALL = """SELECT query_index, (item).id, distance
          FROM batchivf_search(NULL::{table}, 'v', %s, {k}, %s, %s, {options})"""
THOROUGH = "probes => 10000, refine => 100000"
ELEMENT = "($1::int[])[query_index]"
FILTERS = [
    f"tenant = {ELEMENT}",
    f"tenant <> {ELEMENT}",
    f"tenant >= {ELEMENT} AND id <> query_index AND flag",
    f"tenant = {ELEMENT} AND id <> ('{{5,NULL,7}}'::int[])[query_index]",
    f"id BETWEEN query_index * 9 AND query_index * 9 + {ELEMENT}",
    f"{ELEMENT} > 2 AND price / ({ELEMENT} - 2) > 100",
    f"tenant = (SELECT tenant FROM queries q WHERE q.id = {ELEMENT})",
    f"price IN (SELECT i FROM generate_series(0, 40 * {ELEMENT}) i) AND id > query_index",
    f"NOT EXISTS (SELECT FROM queries q WHERE q.id = price / 20 AND q.tenant = {ELEMENT})",
    f"(SELECT max(query_index)) > 4 AND tenant::text = ({ELEMENT})::text",
]


def together(conn, queries, where, values, table="items", k=5, options=THOROUGH):
    statement = CALL.format(table=table, k=k, options=options)
    return conn.execute(statement, [queries, where, [values]]).fetchall()


def one_by_one(conn, queries, where, values, table="items", k=5, bound="true"):
    """Plain SQL without the index."""
    rows = []
    with conn.transaction(force_rollback=True):
        conn.execute("SET LOCAL batchivf.enable_scan = off")
        for number, query in enumerate(queries, 1):
            written = where.replace("query_index", str(number)).replace("$1", f"'{values}'")
            statement = f"""SELECT {number}, id, v <-> %(v)s AS d FROM {table}
                            WHERE {written} AND {bound} ORDER BY d LIMIT {k}"""
            rows += conn.execute(statement, {"v": query}).fetchall()
    return rows


def array_of(values):
    return "{" + ",".join("NULL" if value is None else str(value) for value in values) + "}"


@pytest.mark.parametrize("partitions", [0, 6])
def test_each_query_gets_its_own_filter(conn, rng, partitions):
    queries = make_items(conn, rng, rows=3600, queries=24, partitions=partitions)
    values = array_of([*rng.integers(6, size=20), None])
    for where in FILTERS:
        expected = one_by_one(conn, queries, where, values)
        assert expected, where
        for setting in [
            "batchivf.filter_strategy = auto",
            "batchivf.filter_strategy = mask; SET batchivf.batch_memory = '1MB'",
            "batchivf.filter_strategy = recheck",
        ]:
            conn.execute(f"RESET ALL; SET {setting}")
            assert together(conn, queries, where, values) == expected, (where, setting)


def test_workers_views_and_ranges(conn, rng):
    queries = make_items(conn, rng, queries=24)
    conn.execute("CREATE VIEW fenced WITH (security_barrier) AS TABLE items")
    conn.execute("SET parallel_setup_cost = 0")
    values = array_of(rng.integers(2, size=24))
    for where in FILTERS[:3]:
        expected = one_by_one(conn, queries, where, values)
        assert together(conn, queries, where, values) == expected
        assert together(conn, queries, where, values, "fenced") == expected
    conn.execute("SET batchivf.batch_memory = '256kB'")
    assert together(
        conn, queries, FILTERS[0], values, k="NULL", options="exact => true, max_distance => 99"
    ) == one_by_one(conn, queries, FILTERS[0], values, k="ALL")


@pytest.mark.parametrize(
    ("where", "batches"), [(f"tenant = {ELEMENT}", 3), (f"id <> {ELEMENT} + query_index", 1)]
)
def test_queries_are_batched_as_in_a_join(conn, rng, where, batches):
    queries = make_items(conn, rng, rows=20000, queries=90)
    statement = CALL.format(table="items", k=5, options="recall => 0.9")
    [scan] = scans(conn, statement, [queries, where, [array_of(np.arange(90) % 3)]])
    assert (scan["Queries"], scan["Batches"]) == (90, batches)


def test_a_column_of_that_name_wins(conn):
    conn.execute(
        """CREATE TABLE items AS SELECT i AS id, 9 - i AS query_index, ARRAY[i]::real[] AS v
           FROM generate_series(1, 8) i"""
    )
    found = together(conn, "{{0},{9}}", "query_index = $1", "3", options="'l2'")
    assert found == [(1, 6, 6), (2, 6, 3)]


def test_an_error_names_its_query(conn, rng):
    make_items(conn, rng)
    good = [0] * 8
    with pytest.raises(psycopg.DataError) as error:
        together(conn, str([good, good, good, [1, 2]]), FILTERS[0], "{1,2,1,2}")
    assert error.value.diag.message_detail == "Its query_index is 4."


def test_the_option_each(conn, rng):
    queries = make_items(conn, rng, rows=3600, queries=4, partitions=6)
    options = THOROUGH + """, options => '{"each": [1]}'"""
    for where in FILTERS:
        expected = one_by_one(conn, queries, where, "{3,NULL,5,3}")
        listed = where.replace(ELEMENT, "$1::int")
        assert together(conn, queries, listed, "{3,NULL,5,3}", options=options) == expected, where
    assert together(
        conn, queries, f"tenant = {ELEMENT}", '{"{1}","{1,2}","{}",NULL}', options=options
    ) == one_by_one(conn, queries, f"tenant = {ELEMENT}", "{1,2}")


def test_bad_uses_of_the_option_each(conn, rng):
    queries = make_items(conn, rng, rows=100, queries=2)
    numbers = ["1", "null", '{"1": 1}', '["1"]', "[0]", "[2]", "[1.5]", "[1e999]", "[[1]]"]
    for each, values, message in [
        *((each, "{1,2}", "must be an array of the numbers of params") for each in numbers),
        ("[1]", "{1}", r"\$1 needs one value for each query: it has 1, for 2"),
        ("[1]", "{1,2,3}", "it has 3, for 2"),
        ("[1]", "{{1},{2}}", "must be a one-dimensional array"),
        ("[1]", None, "must be a one-dimensional array"),
        ("[1]", "7", r"(?s)malformed array.*parameter \$1"),
        ("[1]", "{1,x}", r"(?s)type integer.*\$1 .* query_index is 2"),
    ]:
        with pytest.raises(psycopg.DataError, match=message):
            together(conn, queries, "id = $1", values, options=f"options => '{{\"each\": {each}}}'")
