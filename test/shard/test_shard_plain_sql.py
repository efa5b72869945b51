"""Plain SQL over shards, against the same rows in a local table that has no index."""

import numpy as np
import pytest
from support.plans import explain, nodes
from support.shards import (
    COLUMNS,
    DIMENSIONS,
    QUERIES,
    assert_cancel_stops_every_shard,
    remote_calls,
)
from support.sql import column

from tools.vectors import clustered, copy_rows

INDEX = "CREATE INDEX ON items USING batchivf (v array_{}_ops)"


def each(*calls):
    return {f"server_{n}": count for n, count in enumerate(calls * (3 // len(calls)))}


def join(condition="true", columns="id", tail="LIMIT 5", operator="<->"):
    return f"""SELECT q.id, n.* FROM q, LATERAL (
                   SELECT {columns}, v {operator} q.v AS distance FROM {{}} t WHERE {condition}
                   ORDER BY distance {tail}) n"""


def rows(conn, query, table):
    """As text, in which NaN equals NaN."""
    return [repr(row) for row in conn.execute(query.replace("{}", table), prepare=False)]


def check(conn, query, table="items", counter="Batches"):
    """Compare the rows, and return the number of calls of each server."""
    expected = rows(conn, query, "whole")
    assert expected
    assert rows(conn, query, table) == expected
    return remote_calls(conn, query.replace("{}", table), counter=counter)


@pytest.fixture
def exact(conn, queries):
    conn.execute(INDEX.format("l2"))
    conn.execute("CREATE TABLE q (id int, part int, v real[]); SET batchivf.recall = 1")
    copy_rows(conn, "q", id=np.arange(QUERIES), part=np.arange(QUERIES) % 4, v=queries)
    conn.execute("ANALYZE q")


@pytest.mark.usefixtures("exact")
def test_one_call_for_each_shard_and_group(conn):
    single = "SELECT id, note FROM {} ORDER BY v <-> (SELECT v FROM q WHERE id = 3) LIMIT 7"
    for query, calls in (
        (single, each(1)),
        (join(), each(1)),
        (join(columns="id, v, price + q.id", tail="LIMIT 3 OFFSET 4"), each(1)),
        (join("price < (SELECT max(id) FROM q) AND note IS NULL"), each(1)),
        (join("v <-> q.v BETWEEN 3 AND 3.5"), each(1)),
        (join("1 - (v <-> q.v) > -2.5"), each(1)),
        (join("price > q.part * 100"), each(4)),
        (join(tail="LIMIT q.part + 1"), each(4)),
        (join("part = q.part"), each(1)),
        (join("part <> q.part"), each(3)),
        (join("part = q.part AND q.part > 0"), each(0, 1, 1)),
        (join("part IN (1, 3)"), {"server_1": 1}),
        (join(tail=", id DESC LIMIT 5"), each(1)),
        ("SELECT ARRAY(SELECT id FROM {} ORDER BY v <-> q.v LIMIT 5) FROM q", each(1)),
    ):
        assert check(conn, query) == calls, query

    conn.execute("SET batchivf.batch_memory = '64kB'")
    assert 1 < check(conn, join())["server_0"] < QUERIES / 4
    conn.execute("RESET batchivf.batch_memory; SET batchivf.enable_batching = off")
    assert check(conn, join()) == each(QUERIES)


@pytest.mark.usefixtures("exact")
def test_the_counter_agrees_with_the_shard(conn, servers):
    conn.execute("ALTER SERVER server_0 OPTIONS (options '-c log_statement=all')")
    start = len(servers[0].log())
    rows(conn, join("price > q.part"), "items")
    log = servers[0].log()[start:]
    assert log.count("FROM public.batchivf_search(") == 4
    assert "FROM public.items" not in log


@pytest.mark.usefixtures("exact")
def test_an_inequality_is_tested_here(conn):
    conn.execute("TRUNCATE q; INSERT INTO q SELECT id, price, v FROM whole WHERE id < 60")
    assert check(conn, join("id <> q.id AND id >= 0")) == each(1)
    assert check(conn, join("id <> q.id AND 1 / (id - q.id) < 2") + " WHERE q.id < 3") == each(3)

    # This drops each query's nearest rows, so the shards are asked for more.
    for table in ("items", "whole"):
        conn.execute(f"UPDATE {table} SET price = 0 WHERE id % 9 > 0")
    conn.execute("UPDATE q SET part = 0")
    assert 1 < check(conn, join("price <> q.part"))["server_0"] < 15


@pytest.mark.usefixtures("exact")
def test_few_rows_are_fetched_and_not_searched(conn):
    query = join("id BETWEEN q.id AND q.id + 20")
    assert check(conn, query) == each(1)
    assert remote_calls(conn, query.format("items"), counter="Row Fetches") == each(QUERIES - 1)


@pytest.mark.usefixtures("exact")
def test_recall_and_a_batch_equals_its_queries(conn):
    conn.execute("RESET batchivf.recall; SET batchivf.filter_strategy = mask")
    query = join("price < 700", tail="LIMIT 10")
    found, expected = rows(conn, query, "items"), rows(conn, query, "whole")
    assert len(found) == len(expected)
    assert len(set(found) & set(expected)) >= 0.95 * len(expected)
    conn.execute("SET batchivf.enable_batching = off")
    assert rows(conn, query, "items") == found


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("condition", ["part < 3", "true"])
def test_pages_do_not_overlap(conn, condition):
    fourth = join(condition, tail="LIMIT 5 OFFSET 15")
    assert check(conn, fourth) == each(3)
    conn.execute(
        """RESET batchivf.recall; SET batchivf.probes = 1; SET batchivf.refine = 1;
           SET batchivf.filter_strategy = recheck"""
    )
    for keys in ("", ", id"):
        pages = [join(condition, tail=f"{keys} LIMIT 5 OFFSET {5 * n}") for n in range(5)]
        found = [row for page in pages for row in rows(conn, page, "items")]
        assert len(set(found)) == len(found) == 25 * QUERIES
    assert rows(conn, fourth, "items") != rows(conn, fourth, "whole"), "the search is not exact"


@pytest.mark.usefixtures("exact")
def test_a_cached_plan_follows_settings_and_parameters(conn):
    query = join("part = $1", tail="LIMIT $2")
    conn.execute(
        f"""SET plan_cache_mode = force_generic_plan;
            PREPARE sharded (int, int) AS {query.format("items")};
            PREPARE plain (int, int) AS {query.format("whole")}"""
    )
    for arguments in ("(1, 4)", "(0, 30)", "(3, 1)", "(2, 0)", "(9, 1)", "(1, NULL)"):
        if "NULL" in arguments:
            conn.execute("DELETE FROM q WHERE id > 1")
        found = rows(conn, f"EXECUTE {{}} {arguments}", "sharded")
        assert found == rows(conn, f"EXECUTE {{}} {arguments}", "plain")
    assert remote_calls(conn, "EXECUTE sharded (1, 4)") == {"server_1": 1}
    conn.execute("SET batchivf.probes = 1; SET batchivf.max_probes = 1")
    conn.execute("SET batchivf.filter_strategy = recheck")
    assert 0 < len(rows(conn, "EXECUTE {} (1, 1400)", "sharded")) < 2800


@pytest.mark.parametrize("unranked", [12, 4400])
def test_rows_without_a_distance_come_last(conn, empty, rng, unranked):
    ids = np.arange(8 + unranked)
    empty.load((0,), "cosine", id=ids, part=ids % 4, v=clustered(rng, len(ids), 4))
    conn.execute(INDEX.format("cosine"))
    for each_conn, table in [(conn, "whole"), (conn, "items_3")] + [
        (shard, "items") for shard in empty.shards
    ]:
        each_conn.execute(
            f"UPDATE {table} SET v = CASE WHEN id < 12 THEN '{{0,0,0,0}}'::real[] END WHERE id >= 8"
        )
    conn.execute("CREATE TABLE q AS SELECT id, v FROM whole WHERE id < 6")
    query = join(columns="CASE WHEN id < 12 THEN id END", tail="LIMIT 15", operator="<=>")
    query = query.replace("n.*", "n.distance")
    assert check(conn, query) == each(1)
    assert check(conn, query, counter="Row Fetches") == each(1)
    assert check(conn, query.replace("LIMIT 15", "LIMIT 6"), counter="Row Fetches") == each(0)

    conn.execute("INSERT INTO q VALUES (7, NULL), (8, '{0,0,0,0}')")
    check(conn, query)
    check(conn, join(tail=", id LIMIT 15", operator="<=>"))
    conn.execute("SET batchivf.recall = 1")
    check(conn, join("1 - (v <=> q.v) > 0.5", tail=", id LIMIT 15", operator="<=>"))
    check(conn, join("v <=> q.v > 0.1", tail=", id LIMIT 15", operator="<=>"))


def test_ties_break_by_table_then_position(conn, empty):
    ids = np.arange(200)
    empty.load(id=ids, part=ids % 4, v=np.ones((200, 4)))
    conn.execute(INDEX.format("l2"))
    query = "SELECT id FROM {} ORDER BY v <-> '{0,0,0,0}'"
    assert rows(conn, f"{query} LIMIT 170", "items") == rows(
        conn, f"{query}, part, id LIMIT 170", "whole"
    )
    assert check(conn, f"{query}, id DESC LIMIT 3") == each(3)
    assert len(rows(conn, f"{query} FETCH FIRST 2 ROWS WITH TIES", "items")) == 200
    located = "SELECT tableoid::regclass::text FROM items ORDER BY v <-> '{0,0,0,0}' LIMIT 51"
    assert column(conn, located)[-2:] == ["items_0", "items_1"]


@pytest.mark.usefixtures("exact")
def test_what_cannot_be_sent_gets_the_ordinary_plan(conn):
    conn.execute(
        """CREATE FUNCTION cheap(int) RETURNS bool LANGUAGE plpgsql
               AS 'BEGIN RETURN $1 < 99; END';
           DELETE FROM q WHERE id > 3"""
    )
    for query in (
        join("cheap(price)"),
        join("EXISTS (SELECT FROM q other WHERE other.id = t.price)"),
        join(columns="t::text"),
        join(tail="LIMIT 5 FOR UPDATE"),
        join(tail="DESC LIMIT 5"),
    ):
        assert check(conn, query) == {}, query


@pytest.mark.usefixtures("exact")
def test_a_shard_that_cannot_search_gets_the_ordinary_plan(conn, empty):
    conn.execute("DELETE FROM q WHERE id > 5")
    assert check(conn, join()) == each(1)
    empty.shards[1].execute("DROP EXTENSION batchivf CASCADE")
    assert check(conn, join()) == each(1, 0, 1)
    empty.shards[2].execute("ALTER TABLE items ALTER v TYPE text")
    assert check(conn, join()) == each(1, 0, 0)
    scans = nodes(explain(conn, join().format("items")), "BatchIvfShardScan")
    assert ["Index Not Used" in scan for scan in scans] == [False, True, True]


@pytest.mark.usefixtures("exact")
def test_what_marks_a_foreign_table(conn):
    conn.execute(
        f"""DELETE FROM q WHERE id > 5; DELETE FROM whole WHERE part <> 0;
            CREATE FOREIGN TABLE lone ({COLUMNS}) SERVER server_0 OPTIONS (table_name 'items')"""
    )
    assert check(conn, join(), "items_0") == {"server_0": 1}
    assert check(conn, join(), "lone") == {}
    conn.execute("DROP INDEX items_v_idx")
    assert check(conn, join(), "items_0") == {}
    conn.execute("ALTER SERVER server_0 OPTIONS (extensions 'batchivf')")
    assert check(conn, join(), "lone") == {"server_0": 1}
    assert check(conn, join("price < 9 AND q.id > 1"), "lone") == {"server_0": 1}


@pytest.mark.usefixtures("exact")
def test_a_connections_first_statement(conn, connect):
    conn.execute("DROP TABLE items_3")
    assert remote_calls(connect(), join().format("items")) == each(1)


@pytest.mark.usefixtures("pgvector")
def test_pgvectors_type_on_a_first_statement(conn, connect, empty, rng):
    vectors = clustered(rng, 300, DIMENSIONS)
    empty.load((), id=np.arange(300), part=np.arange(300) % 3, v=vectors)
    for shard in empty.shards:
        shard.execute("CREATE EXTENSION vector; ALTER TABLE items ALTER v TYPE vector")
    conn.execute(
        """DROP TABLE items_3; ALTER TABLE whole ALTER v TYPE vector;
           CREATE TABLE typed (id int, part int, v vector) PARTITION BY LIST (part);
           CREATE INDEX ON typed USING batchivf (v vector_l2_ops);
           CREATE TABLE q AS SELECT id, v FROM whole WHERE id < 9"""
    )
    for part in range(3):
        conn.execute(
            f"""CREATE FOREIGN TABLE typed_{part} PARTITION OF typed FOR VALUES IN ({part})
                SERVER server_{part} OPTIONS (table_name 'items')"""
        )
    assert check(conn, join(), "typed") == each(1)
    if conn.info.server_version >= 160000:
        assert remote_calls(connect(), join().format("typed")) == each(1)


@pytest.mark.usefixtures("exact")
def test_hash_partitions_are_pruned_for_each_query(conn):
    conn.execute(
        f"""CREATE TABLE hashed ({COLUMNS}) PARTITION BY HASH (price);
            CREATE INDEX ON hashed USING batchivf (v array_l2_ops);
            DELETE FROM items; DELETE FROM whole WHERE id >= 400;
            UPDATE whole SET price = id % 4"""
    )
    for part in range(3):
        conn.execute(
            f"""CREATE FOREIGN TABLE hashed_{part} PARTITION OF hashed
                FOR VALUES WITH (MODULUS 3, REMAINDER {part})
                SERVER server_{part} OPTIONS (table_name 'items')"""
        )
    conn.execute("INSERT INTO hashed TABLE whole")
    assert sum(check(conn, join("price = q.part"), "hashed").values()) == 4
    assert check(conn, join("price <> q.part", tail="LIMIT 1"), "hashed")["server_0"] < 9


@pytest.mark.usefixtures("exact")
def test_row_security_is_judged_here_and_first(conn, database):
    role = f"{database}_reader"
    conn.execute(f"CREATE ROLE {role}; GRANT SELECT ON items, whole, q TO {role}")
    for table in ("items", "whole"):
        conn.execute(
            f"""ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;
                CREATE POLICY own ON {table} USING (current_user = '{role}'
                    AND price + 0 + 0 + 0 + 0 + 0 > current_setting('app.floor')::int)"""
        )
    conn.execute(f"SET ROLE {role}; SET app.floor = 900")
    assert check(conn, join(columns="id, price")) == each(1)
    # This fails on hidden rows, and is the cheaper condition.
    assert check(conn, join("1 / (price / 900) = 1")) == each(1)
    assert check(conn, join("1 / (price / 900) = 1 AND id < 30")) == each(1)


@pytest.mark.usefixtures("exact")
def test_the_outer_rows_may_come_from_the_same_shards(conn):
    conn.execute("DROP TABLE q; CREATE VIEW q AS SELECT id, v FROM items WHERE id < 500")
    for part in range(3):
        conn.execute(f"ALTER SERVER server_{part} OPTIONS (async_capable 'true', fetch_size '7')")
    conn.execute("SET batchivf.batch_memory = '64kB'")
    query = join("id <> q.id", tail="LIMIT 2")
    assert sorted(rows(conn, query, "items")) == sorted(rows(conn, query, "whole"))


@pytest.mark.usefixtures("exact")
def test_shards_work_at_once_and_can_be_cancelled(conn, connect, empty):
    assert_cancel_stops_every_shard(
        conn, connect, empty.shards, lambda: rows(conn, join(), "items")
    )
    assert check(conn, join()) == each(1)
