"""A table whose partitions are on other servers, and the same rows in one table."""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest
from support.servers import assert_no_crash
from support.shards import COLUMNS, DIMENSIONS, QUERIES, ROWS

from tools.cluster import Cluster
from tools.vectors import Connection, clustered, copy_rows


@pytest.fixture(scope="module")
def servers(server):
    with ExitStack() as stack:
        clusters = [stack.enter_context(Cluster(server)) for _ in range(3)]
        yield clusters
        assert_no_crash("".join(cluster.log() for cluster in clusters))


@dataclass
class Sharded:
    """`items` has parts 0 to 2 on three servers, and part 3 here.  `whole` is one plain table."""

    conn: Connection
    shards: list[Connection]

    def load(self, indexed=(0, 1, 3), metric="l2", keys="", **columns):
        copy_rows(self.conn, "whole", **columns)
        for part, conn in enumerate([*self.shards, self.conn]):
            table = "items_3" if part == 3 else "items"
            mine = columns["part"] == part
            copy_rows(conn, table, **{name: values[mine] for name, values in columns.items()})
            if part in indexed:
                conn.execute(
                    f"CREATE INDEX ON {table} USING batchivf ({keys} v array_{metric}_ops)"
                )
            conn.execute(f"ANALYZE {table}")


@pytest.fixture
def empty(conn, servers):
    conn.execute(
        f"""CREATE EXTENSION postgres_fdw; CREATE TABLE whole ({COLUMNS});
            CREATE TABLE items ({COLUMNS}) PARTITION BY LIST (part);
            CREATE TABLE items_3 PARTITION OF items FOR VALUES IN (3)"""
    )
    with ExitStack() as stack:
        shards = []
        for part, cluster in enumerate(servers):
            shards.append(stack.enter_context(cluster.connect()))
            shards[-1].execute(
                """DROP SCHEMA IF EXISTS public, "Odd ' one" CASCADE;
                   CREATE SCHEMA public; CREATE EXTENSION batchivf;
                   CREATE TABLE items (v real[], note text, price int, part int, id int)"""
            )
            conn.execute(
                f"""CREATE SERVER server_{part} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (
                        host '{cluster.host}', port '{cluster.port}', dbname 'postgres');
                    CREATE USER MAPPING FOR PUBLIC SERVER server_{part}
                        OPTIONS (user 'postgres', password_required 'false');
                    CREATE FOREIGN TABLE items_{part} PARTITION OF items FOR VALUES IN ({part})
                        SERVER server_{part} OPTIONS (table_name 'items')"""
            )
        yield Sharded(conn, shards)


@pytest.fixture
def queries(empty, rng):
    vectors = clustered(rng, ROWS + QUERIES, DIMENSIONS, spread=0.8)
    ids = np.arange(ROWS)
    empty.load(id=ids, part=ids % 4, price=rng.integers(1000, size=ROWS), v=vectors[:ROWS])
    return vectors[ROWS:]
