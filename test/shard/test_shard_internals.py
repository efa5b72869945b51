"""What src/shard/fdw_internals.h assumes of postgres_fdw, and of other releases."""

import re

import pytest
from support.shards import remote_calls
from support.sql import column

from tools.cluster import Cluster
from tools.released import released_server

SEARCH = """SELECT (item).id FROM batchivf_search(
                NULL::items, 'v', '{0}'::real[], metric => 'l2', k => 250, %s)"""


def link(coordinator, shard):
    shard.execute(
        """CREATE EXTENSION IF NOT EXISTS batchivf;
           CREATE TABLE items AS SELECT id, ARRAY[id]::real[] v FROM generate_series(1, 300) id"""
    )
    coordinator.execute(
        f"""CREATE EXTENSION IF NOT EXISTS batchivf; CREATE EXTENSION postgres_fdw;
            CREATE SERVER shard FOREIGN DATA WRAPPER postgres_fdw OPTIONS (
                host '{shard.host}', port '{shard.port}', dbname 'postgres', extensions 'batchivf');
            CREATE USER MAPPING FOR PUBLIC SERVER shard OPTIONS (user 'postgres');
            CREATE FOREIGN TABLE items (id int, v real[]) SERVER shard"""
    )


def test_postgres_fdw_reads_each_item_of_the_plan(conn, make_cluster):
    shard = make_cluster({"log_statement": "all"})
    link(conn, shard)
    query = SEARCH % "filter => 'id > 7'"
    plan = "\n".join(column(conn, f"EXPLAIN VERBOSE {query}"))
    assert "Relations: public.items" in plan
    assert "Remote SQL: SELECT (item).id, query_index, distance FROM public.batchivf_search" in plan
    assert "Shard Filter: ((id > $1::integer))" in plan

    conn.execute("SET batchivf.batch_memory = '96kB'")
    assert column(conn, query) == list(range(8, 258))
    assert re.findall(r"FETCH (\d+)", shard.log()) == ["128", "128"]


@pytest.mark.parametrize("released", ["shard", "coordinator"])
def test_notices_and_rows_pass_between_releases(server, make_cluster, released):
    with Cluster(released_server(server)) as old:
        coordinator, shard = (make_cluster({}), old)[:: 1 if released == "shard" else -1]
        with coordinator.connect() as conn:
            link(conn, shard)
            notices = []
            conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
            assert column(conn, SEARCH % "filter => 'id > 7'") == list(range(8, 258))
            assert column(conn, SEARCH % "skip_unindexed => true") == []
            plain = "SELECT id FROM items WHERE id > 7 ORDER BY v <-> '{0}' LIMIT 3"
            assert column(conn, plain) == [8, 9, 10]
            assert released == "coordinator" or remote_calls(conn, plain) == {"shard": 1}
            [notice] = notices
            assert notice.startswith('on server "shard": skipping "items"')
