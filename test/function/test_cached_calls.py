"""A cached call of batchivf_search follows its table's name, as plain SQL does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.sql import column

from tools.cluster import wait_until

CALLS = [
    "SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{0}', 1)",
    "SELECT (item).id FROM batchivf_search(CAST(NULL AS public.\"items\"), 'v', '{0}', 1)",
    "SELECT (item).id FROM batchivf_search(rel => null :: items, col => 'v', queries => '{0}')",
    "SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{0}', 1) WITH ORDINALITY",
]
SWAP = "ALTER TABLE items RENAME TO old; ALTER TABLE new RENAME TO items"


@pytest.fixture(autouse=True)
def tables(conn):
    conn.execute("CREATE TABLE items AS SELECT 1 AS id, '{1}'::real[] AS v")
    conn.execute("CREATE TABLE new AS SELECT '{1}'::real[] AS v, 2 AS id")
    for table in ["items", "new"]:
        conn.execute(f"CREATE INDEX ON {table} USING batchivf (v array_l2_ops)")


@pytest.mark.parametrize("state", ["not loaded", "loaded", "executed"])
def test_a_prepared_call_searches_the_table_that_took_the_name(conn, connect, state):
    sessions = [connect() for _ in CALLS]
    for session, call in zip(sessions, CALLS, strict=True):
        if state == "loaded":
            session.execute("LOAD 'batchivf'")
        session.execute(f"PREPARE nearest AS {call}")
        if state == "executed":
            assert column(session, "EXECUTE nearest") == [1]
    for change in [SWAP, "DROP TABLE old"]:
        conn.execute(change)
        assert [column(session, "EXECUTE nearest") for session in sessions] == [[2]] * len(CALLS)


def test_a_call_in_plpgsql_follows_the_name(conn, connect):
    conn.execute(
        "CREATE FUNCTION nearest() RETURNS int LANGUAGE plpgsql "
        f"AS $$BEGIN RETURN ({CALLS[0]}); END$$"
    )
    session = connect()
    assert column(session, "SELECT nearest()") == [1]
    conn.execute(f"{SWAP}; DROP TABLE old")
    assert column(session, "SELECT nearest()") == [2]


def test_a_prepared_call_follows_a_change_of_type(conn):
    conn.execute(f"PREPARE nearest AS SELECT id::text FROM ({CALLS[0]}) found")
    assert column(conn, "EXECUTE nearest") == ["1"]
    conn.execute("ALTER TABLE items ALTER id TYPE bigint USING id + 5000000000")
    assert column(conn, "EXECUTE nearest") == ["5000000001"]


def test_a_call_that_waits_for_the_swap_searches_the_new_table(conn, connect):
    session = connect()
    session.execute(f"PREPARE nearest AS {CALLS[0]}")
    assert column(session, "EXECUTE nearest") == [1]
    with ThreadPoolExecutor() as pool:
        with conn.transaction():
            conn.execute(SWAP)
            waiting = pool.submit(column, session, "EXECUTE nearest")
            wait_until(lambda: column(conn, "SELECT pid FROM pg_locks WHERE NOT granted"), "a wait")
        assert waiting.result() == [2]


def test_a_view_keeps_its_table(conn, connect):
    conn.execute(f"CREATE VIEW nearest AS {CALLS[0]}; {SWAP}")
    assert column(connect(), "TABLE nearest") == [1]
