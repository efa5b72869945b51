"""Tables whose partitions are on other servers, against the same rows in one table."""

import itertools
import json

import numpy as np
import psycopg
import pytest
from support.plans import explain, nodes
from support.searches import THOROUGH
from support.shards import (
    COLUMNS,
    DIMENSIONS,
    QUERIES,
    ROWS,
    assert_cancel_stops_every_shard,
)
from support.sql import column
from support.truth import without_index

from tools.vectors import clustered, copy_rows


def call(table="items", arguments="k => 10", columns="(item).id", metric="l2"):
    return f"""SELECT query_index, rank, distance, {columns}
               FROM batchivf_search(NULL::{table}, 'v', %s, metric => '{metric}', {arguments})"""


def search(conn, queries, *args, **options):
    return conn.execute(call(*args, **options), [queries], prepare=False).fetchall()


def plan_of(conn, queries, *args, **options):
    return explain(conn, call(*args, **options), [queries])


def requests(plan):
    return [node for node in plan if "Shard Server" in node]


def truth(conn, queries, condition="true", k=10):
    """What plain SQL finds in the table that has neither shards nor an index."""
    query = f"""SELECT v <-> %s AS distance, id FROM whole WHERE {condition}
                ORDER BY distance, part, id LIMIT {k}"""
    return [
        (index, rank, *row)
        for index, vector in enumerate(queries, 1)
        for rank, row in enumerate(conn.execute(query, [vector]), 1)
    ]


def filtered(condition, arguments="exact => true"):
    return f"{arguments}, filter => $filter${condition}$filter$"


def test_a_filter_for_each_query(conn, queries):
    for condition, is_sent in [
        ("part = ('{0,3,1,1,2,NULL}'::int[])[query_index]", True),
        ("price < 100 * query_index AND id <> query_index", True),
        ("price < (SELECT 100 * query_index)", False),
    ]:
        expected = [
            (number, *row[1:])
            for number, query in enumerate(queries[:6], 1)
            for row in truth(conn, [query], condition.replace("query_index", str(number)))
        ]
        assert search(conn, queries[:6], "items", filtered(condition)) == expected, condition
        assert bool(requests(plan_of(conn, queries[:6], "items", filtered(condition)))) == is_sent
    conn.execute("DROP TABLE items_3; DELETE FROM whole WHERE part = 3")
    assert search(conn, queries[:6], "items", filtered("id >= query_index - 6")) == truth(
        conn, queries[:6]
    )


def test_keys_on_the_shards(conn, empty, rng):
    vectors = clustered(rng, 404, DIMENSIONS)
    ids = np.arange(400)
    empty.load(keys="price,", id=ids, part=ids % 4, price=ids % 7, v=vectors[:400])
    for condition in ("price = 3", "price = ('{1,2,2,9}'::int[])[query_index]"):
        expected = [
            (number, *row[1:])
            for number, query in enumerate(vectors[400:], 1)
            for row in truth(conn, [query], condition.replace("query_index", str(number)))
        ]
        assert search(conn, vectors[400:], "items", filtered(condition, "k => 10")) == expected


def test_exact_search_equals_one_table(conn, queries):
    expected = truth(conn, queries)
    for arguments in ("exact => true", THOROUGH):
        assert search(conn, queries, "items", arguments) == expected
    for options in (
        {"arguments": "exact => true", "columns": "item::text"},
        {"arguments": "exact => true", "columns": "(item).v, (item).part"},
        {"arguments": "exact => true", "columns": "1", "metric": "cosine"},
        {"arguments": "exact => true, k => NULL, min_distance => 3, max_distance => 3.5"},
        {"arguments": "exact => true, k => 2000", "metric": "ip"},
    ):
        found = search(conn, queries[:20], "items", **options)
        assert found
        assert found == search(conn, queries[:20], "whole", **options)


@pytest.mark.parametrize("condition", ["true", "price < 300", "price < 2"])
def test_the_promises(conn, queries, condition):
    arguments = filtered(condition, "filter_strategy => 'mask'")
    found = search(conn, queries, "items", arguments)
    expected = truth(conn, queries, condition)
    assert [row[:2] for row in found] == [row[:2] for row in expected]
    pairs = {(index, id_) for index, _, _, id_ in found}
    assert np.mean([(index, id_) in pairs for index, _, _, id_ in expected]) >= 0.95

    for index, _, distance, id_ in found[::17]:
        pair = f"SELECT v <-> %s FROM whole WHERE id = %s AND {condition}"
        assert column(conn, pair, [queries[index - 1], id_]) == [distance]

    alone = search(conn, queries[6], "items", arguments)
    assert [row[1:] for row in alone] == [row[1:] for row in found if row[0] == 7]
    conn.execute("SET batchivf.batch_memory = '64kB'")
    assert search(conn, queries, "items", arguments) == found


@pytest.mark.parametrize("indexed", [(), (1, 3), (0, 1, 2, 3)])
def test_the_filter_comes_first(conn, empty, indexed):
    ids = np.arange(256)
    empty.load(indexed, id=ids, part=ids // 2 % 4, v=np.repeat(ids, 4).reshape(-1, 4) * 1.0)
    query = call(arguments="k => 5, filter => 'id %% 2 = 0'")
    assert [row[3] for row in conn.execute(query, [np.zeros(4)])] == [0, 2, 4, 6, 8]


def test_ties_break_by_table_then_position(conn, empty):
    ids = np.arange(40)
    empty.load(id=ids, part=ids % 4, v=np.ones((40, 4)))
    assert search(conn, np.zeros((3, 4)), "items", "k => 35") == truth(conn, np.zeros((3, 4)), k=35)


def test_one_request_for_each_shard_and_micro_batch(conn, queries):
    conn.execute("SET batchivf.batch_memory = '64kB'")
    plan = plan_of(conn, queries)
    [node] = nodes(plan, "BatchIvfSearch")
    assert node["Batches"] > 1
    assert "Index Not Used" not in node
    assert [shard["Shard Server"] for shard in requests(plan)] == [f"server_{n}" for n in range(3)]
    for shard in requests(plan):
        assert shard["Actual Loops"] == node["Batches"]
        assert shard["Actual Rows"] == pytest.approx(10 * QUERIES / node["Batches"], abs=1)
    assert "batchivf_search(NULL::public.items" in str(
        column(conn, f"EXPLAIN VERBOSE {call()}", [queries])
    )


@pytest.mark.parametrize(
    ("condition", "is_sent"),
    [
        ("price BETWEEN 10 AND 500 AND id <> ALL ('{1,2,3}')", True),
        ("price < (SELECT max(id) / 20 FROM whole)", True),
        ("price = ANY (ARRAY(SELECT id FROM whole WHERE id < 99))", True),
        ("note IS NULL OR note = 'it''s \\ $1'", True),
        ("price < length(current_user || current_setting('search_path'))", True),
        ("CASE part WHEN 1 THEN price < 50 ELSE now() > '2000-01-01' END", True),
        ("current_database() = 'another'", True),
        ("cheap(price)", False),
        ("id > 9 AND EXISTS (SELECT FROM whole other WHERE other.id = items.price * 60)", False),
    ],
)
def test_filters_are_sent_or_else_still_right(conn, queries, condition, is_sent):
    conn.execute(
        "CREATE FUNCTION cheap(int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN $1 < 99; END'"
    )
    expected = truth(conn, queries[:9], condition.replace("items.", "whole."))
    assert search(conn, queries[:9], "items", filtered(condition)) == expected
    plan = plan_of(conn, queries[:9], "items", filtered(condition))
    assert len(requests(plan)) == (3 if is_sent else 0)
    assert is_sent or "cannot be sent to a shard" in plan[0]["Index Not Used"]


def test_values_stay_values(conn, empty, queries):
    note = "'); DROP TABLE items; -- \\ \" {a,b} NULL"
    conn.execute("UPDATE items SET note = %s WHERE id < 8", [note])
    query = call(arguments="filter => 'note = $1', params => ARRAY[%s]", columns="(item).note")
    assert [row[3] for row in conn.execute(query, [queries[0], note])] == [note] * 8
    assert "DROP" not in requests(explain(conn, query, [queries[0], note]))[0]["Shard Filter"]


def test_arguments_and_settings_reach_the_shards(conn, empty, queries):
    def assert_as_on_the_shard(here, there):
        found = search(conn, queries, "items_0", here)
        assert found == search(empty.shards[0], queries, "items", there)
        return found

    narrow = "probes => 1, max_probes => 1, refine => 1, filter_strategy => 'recheck'"
    loose = "recall => 0.3, min_probes => 2, filter_strategy => 'recheck'"
    answers = [assert_as_on_the_shard(each, each) for each in (narrow, loose, "exact => true")]
    assert all(one != other for one, other in itertools.combinations(answers, 2))
    conn.execute(
        """SET batchivf.probes = 1; SET batchivf.max_probes = 1; SET batchivf.refine = 1;
           SET batchivf.filter_strategy = recheck"""
    )
    assert_as_on_the_shard("k => 10", narrow)
    assert_as_on_the_shard("exact => true", "exact => true")

    found = search(conn, queries, "items", "skip_unindexed => true", columns="(item).part")
    assert {row[3] for row in found} == {0, 1, 3}


def test_a_shards_notice_is_passed_on_once(conn, empty, queries):
    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    empty.shards[0].execute(
        """CREATE FUNCTION chatty() RETURNS bool LANGUAGE plpgsql STABLE
               AS $$BEGIN RAISE NOTICE 'for this server alone'; RETURN true; END$$;
           CREATE VIEW talking AS SELECT * FROM items WHERE (SELECT chatty())"""
    )
    conn.execute(
        """ALTER FOREIGN TABLE items_0 OPTIONS (SET table_name 'talking');
           SET batchivf.batch_memory = '64kB'"""
    )
    search(conn, queries)
    assert notices == []
    search(conn, queries, "items", "skip_unindexed => true")
    [notice] = notices
    assert notice.startswith('on server "server_2": skipping "items"')


def test_row_security_is_judged_here_and_first(conn, database, queries):
    role = f"{database}_reader"
    conn.execute(f"CREATE ROLE {role}; SET ROLE {role}")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        search(conn, queries)
    conn.execute(
        f"""RESET ROLE; GRANT SELECT ON items, whole TO {role};
            ALTER TABLE items ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own ON items USING (
                current_user = '{role}'
                AND price + 0 + 0 + 0 + 0 + 0 > current_setting('app.floor')::int);
            SET ROLE {role}; SET app.floor = 900"""
    )
    assert search(conn, queries, "items", "exact => true") == truth(conn, queries, "price > 900")

    # This fails on hidden rows, and is the cheaper condition.
    prying = filtered("1 / (price / 900) = 1")
    assert search(conn, queries, "items", prying) == truth(conn, queries, "price > 900")
    assert len(requests(plan_of(conn, queries, "items", prying))) == 3


def test_only_the_shards_that_can_match_are_asked(conn, queries):
    conn.execute("SET app.part = 1")
    for condition in ("part = 1", "part = current_setting('app.part')::int"):
        assert search(conn, queries, "items", filtered(condition)) == truth(
            conn, queries, condition
        )
        [shard] = requests(plan_of(conn, queries, "items", filtered(condition)))
        assert shard["Shard Server"] == "server_1"


def test_hash_partitions_filled_through_the_parent(conn, empty, rng):
    conn.execute(f"CREATE TABLE hashed ({COLUMNS}) PARTITION BY HASH (id)")
    for part in range(3):
        conn.execute(
            f"""CREATE FOREIGN TABLE hashed_{part} PARTITION OF hashed
                FOR VALUES WITH (MODULUS 3, REMAINDER {part})
                SERVER server_{part} OPTIONS (table_name 'items')"""
        )
    vectors = clustered(rng, 305, DIMENSIONS)
    copy_rows(conn, "whole", id=np.arange(300), v=vectors[:300])
    conn.execute("INSERT INTO hashed TABLE whole")
    queries = vectors[300:]
    for condition, shards in (("id > 7", 3), ("id = 7", 1)):
        arguments = filtered(condition)
        assert search(conn, queries, "hashed", arguments) == truth(conn, queries, condition)
        assert len(requests(plan_of(conn, queries, "hashed", arguments))) == shards


def test_views_and_remote_names(conn, empty, queries):
    empty.shards[1].execute(
        """CREATE SCHEMA "Odd ' one"; ALTER TABLE items RENAME id TO "The Id";
           ALTER TABLE items RENAME v TO "it's"; ALTER TABLE items SET SCHEMA "Odd ' one" """
    )
    conn.execute(
        """ALTER FOREIGN TABLE items_1 OPTIONS (schema_name 'Odd '' one'),
               ALTER id OPTIONS (column_name 'The Id'), ALTER v OPTIONS (column_name 'it''s');
           CREATE VIEW cheap AS SELECT v, id + price - price AS id FROM items WHERE price < 500;
           CREATE VIEW pair AS TABLE items_0 UNION ALL TABLE items_1;
           CREATE VIEW computed AS SELECT id, v[:] AS v FROM items"""
    )
    for view, condition, shards in (
        ("cheap", "price < 500", 3),
        ("pair", "part < 2", 2),
        ("computed", "true", 0),
    ):
        arguments = filtered("id > 9")
        assert search(conn, queries, view, arguments) == truth(
            conn, queries, f"{condition} AND id > 9"
        )
        assert len(requests(plan_of(conn, queries, view, arguments))) == shards


def test_partitions_that_share_a_server(conn, empty, queries):
    empty.shards[0].execute("CREATE TABLE more (LIKE items)")
    conn.execute(
        """CREATE FOREIGN TABLE more PARTITION OF items DEFAULT SERVER server_0;
           INSERT INTO whole SELECT -id - 1, 9, price, note, v FROM whole WHERE id < 500;
           INSERT INTO items SELECT * FROM whole WHERE part = 9;
           SET batchivf.batch_memory = '64kB'"""
    )
    assert search(conn, queries, "items", "exact => true") == truth(conn, queries)


def test_null_and_wrong_queries_keep_their_index(conn, queries):
    conn.execute("SET batchivf.batch_memory = '64kB'")
    batch = [None if n % 3 or n < 40 else query.tolist() for n, query in enumerate(queries)]
    found = search(conn, json.dumps(batch), "items", "exact => true")
    assert found == [row for row in truth(conn, queries) if batch[row[0] - 1]]
    batch[70] = [1, 2]
    with pytest.raises(psycopg.DataError, match=r"items_0.*2 dimensions") as error:
        search(conn, json.dumps(batch), "items_0")
    assert error.value.diag.message_detail == "Its query_index is 71."


def test_multivectors(conn, empty, rng):
    vectors = clustered(rng, 3 * 420, 8).reshape(-1, 3, 8)
    empty.load(metric="maxsim", id=np.arange(400), part=np.arange(400) % 4, v=vectors[:400])
    queries = vectors[400:]
    queries[::2, 1:] = 0
    options = {"arguments": "exact => true", "metric": "maxsim"}
    found = search(conn, queries, "items", **options)
    assert len(found) == 200
    assert found == search(conn, queries, "whole", **options)


def test_a_partitioned_index_names_the_metric(conn, queries):
    conn.execute("DROP TABLE items_3")
    query = "SELECT count(*) FROM batchivf_search(NULL::items, 'v', %s)"
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="metric must be given"):
        conn.execute(query, [queries])
    conn.execute("CREATE INDEX ON items USING batchivf (v array_l2_ops)")
    assert column(conn, query, [queries]) == [10 * QUERIES]


def test_plain_sql_stays_right(conn, queries):
    conn.execute("SET batchivf.recall = 1")
    query = """SELECT q.id, n.* FROM whole q, LATERAL (
                   SELECT id, v <-> q.v AS distance FROM {} WHERE price < 500 AND id <> q.id
                   ORDER BY distance LIMIT 5) n WHERE q.id < 6"""
    expected = without_index(conn, query.format("whole"))
    assert len(expected) == 30
    assert conn.execute(query.format("items")).fetchall() == expected


def test_own_writes_and_the_transactions_snapshot(conn, empty, queries):
    def nearest():
        return [row[3] for row in search(conn, queries[:4], "items", "k => 1")]

    before = nearest()
    conn.execute("BEGIN; SAVEPOINT start")
    for part in range(4):
        conn.execute(
            "INSERT INTO items (id, part, v) VALUES (%s, %s, %s)", [-1 - part, part, queries[part]]
        )
    assert nearest() == [-1, -2, -3, -4]
    conn.execute("ROLLBACK TO start")
    assert nearest() == before
    empty.shards[0].execute("INSERT INTO items (id, part, v) VALUES (-9, 0, %s)", [queries[0]])
    assert nearest() == before
    conn.execute("COMMIT")
    assert nearest() == [-9, *before[1:]]


def test_shards_work_at_once_and_can_be_cancelled(conn, connect, empty, queries):
    assert_cancel_stops_every_shard(conn, connect, empty.shards, lambda: search(conn, queries))
    assert len(search(conn, queries)) == 10 * QUERIES


def test_a_shard_without_the_extension_is_named(conn, empty, queries):
    empty.shards[2].execute("DROP EXTENSION batchivf")
    with pytest.raises(
        psycopg.errors.UndefinedFunction, match='"items_2" on server "server_2"'
    ) as e:
        search(conn, queries)
    assert "CREATE EXTENSION batchivf" in e.value.diag.message_hint


def test_a_stopped_shard_is_named(conn, empty, servers, queries):
    expected = search(conn, queries)
    conn.execute("BEGIN")
    search(conn, queries)
    empty.shards[1].close()
    servers[1].stop()
    try:
        for _ in ("in the middle of a transaction", "at the start of one"):
            with pytest.raises(psycopg.OperationalError, match='server "server_1"'):
                search(conn, queries)
            conn.rollback()
        assert search(conn, queries, "items", "filter => 'part <> 1'")
    finally:
        servers[1].start()
    assert search(conn, queries) == expected


def test_a_volatile_value_is_drawn_for_each_row(conn, queries):
    found = search(conn, queries[:1], "items", filtered("random() * 1000 < price", f"k => {ROWS}"))
    for part in range(3):
        prices = f"SELECT price, id = ANY (%s) FROM whole WHERE part = {part} ORDER BY 1, 2"
        passed = [row[1] for row in conn.execute(prices, [[row[3] for row in found]])]
        assert passed != sorted(passed), "one draw would split the rows at one price"


def test_the_nearest_groups_are_found_on_the_shards(conn, queries):
    """Each price has rows on several shards."""
    arguments = """k => 12, exact => true, options => '{"distinct_on": "price"}'"""
    best = """SELECT * FROM (SELECT DISTINCT ON (price) v <-> %s AS d, id FROM whole
                             ORDER BY price, d) s ORDER BY d LIMIT 12"""
    assert search(conn, queries[:5], arguments=arguments) == [
        (index, rank, *row)
        for index, vector in enumerate(queries[:5], 1)
        for rank, row in enumerate(conn.execute(best, [vector]), 1)
    ]
    sent = requests(plan_of(conn, queries[:5], arguments=arguments))
    assert sent
    assert all(node["Actual Rows"] == 5 * 12 for node in sent)
