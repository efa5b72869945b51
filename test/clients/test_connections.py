"""Other ways in: through PgBouncer, and from JDBC."""

import shutil
import subprocess
from pathlib import Path

import batchivf
import psycopg
import pytest

from tools.cluster import unprivileged, wait_until
from tools.examples import QUERIES, Shop, blocks
from tools.vectors import clustered, copy_rows

JAVA = """
import java.sql.*;

public class Example {
    public static void main(String[] arguments) throws SQLException {
        Connection conn = DriverManager.getConnection(arguments[0]);
        float[][] queries = %s;
        for (int round = 0; round < 12; round++) { %s }
    }
}"""


@pytest.fixture
def pooled(cluster, database):
    """The DSN of a transaction pooler that hands out its three server connections in turn."""
    folder = Path(cluster.host)
    port = cluster.port + 1  # only names a socket file
    (folder / "pgbouncer.ini").write_text(f"""
[databases]
{database} = host={cluster.host} port={cluster.port} user=postgres
[pgbouncer]
unix_socket_dir = {folder}
listen_port = {port}
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
""")
    program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
    with subprocess.Popen([program, folder / "pgbouncer.ini"], **unprivileged()) as pooler:
        try:
            wait_until((folder / f".s.PGSQL.{port}").exists, "PgBouncer to start", timeout=20)
            yield f"host={folder} port={port} dbname={database} user=postgres"
        finally:
            pooler.kill()
            (folder / f".s.PGSQL.{port}").unlink(missing_ok=True)


def test_transaction_pooler(conn, pooled, rng):
    vectors = clustered(rng, 20_050, 16)
    queries = vectors[20_000:]
    conn.execute("CREATE TABLE items (id int PRIMARY KEY, embedding real[])")
    conn.execute("CREATE TABLE queries (id int, embedding real[])")
    copy_rows(conn, "items", id=range(20_000), embedding=vectors[:20_000])
    copy_rows(conn, "queries", id=range(1, 51), embedding=queries)
    conn.execute("CREATE INDEX items_index ON items USING batchivf (embedding array_l2_ops)")
    conn.execute("VACUUM ANALYZE")
    join = """SELECT q.id, n.id FROM queries q CROSS JOIN LATERAL (
                  SELECT id FROM items WHERE id % 2 = 0
                  ORDER BY embedding <-> q.embedding LIMIT 10) n"""

    def rows(found):
        return found.to_arrow().to_pylist()

    direct = rows(batchivf.search(conn, "items", "embedding", queries))
    joined = conn.execute(join).fetchall()
    assert len(direct) == len(joined) == 500

    # Three transactions at once make the pooler open three server connections, all unused.
    clients = [psycopg.connect(pooled, prepare_threshold=None) for _ in range(3)]
    pids = {client.execute("SELECT pg_backend_pid()").fetchone() for client in clients}
    for client in clients:
        client.commit()
        client.close()

    with psycopg.connect(pooled, autocommit=True, prepare_threshold=None) as client:
        for _ in range(3):
            assert "BatchIvfReadAhead" in str(client.execute(f"EXPLAIN {join}").fetchall())
        for _ in range(3):
            assert client.execute(join).fetchall() == joined
        assert {client.execute("SELECT pg_backend_pid()").fetchone() for _ in range(3)} == pids
    with psycopg.connect(pooled, autocommit=True) as client:
        for _ in range(8):
            assert rows(batchivf.search(client, "items", "embedding", queries)) == direct
    with batchivf.open_search(pooled, "items", "embedding", connections=2, batch_size=7) as session:
        assert [row for found in session.map_batches(queries) for row in rows(found)] == direct


def test_jdbc(make_cluster, tmp_path):
    cluster = make_cluster({"listen_addresses": "127.0.0.1"})
    shop = Shop(cluster, tmp_path)
    shop.run()
    queries = ",".join("{" + ",".join(f"{x}f" for x in query) + "}" for query in QUERIES)
    source = tmp_path / "Example.java"
    source.write_text(JAVA % ("{" + queries + "}", *blocks("JDBC", "java")))
    url = f"jdbc:postgresql://127.0.0.1:{cluster.port}/shop?user=postgres"
    command = ["java", "-cp", "/usr/share/java/postgresql.jar", source, url]
    lines = subprocess.check_output(command, text=True).splitlines()

    # The later rounds run as a prepared statement, with results in binary.
    found = [[int(field) for field in line.split()[:2]] for line in lines]
    assert found == shop.expected("items WHERE tenant = 7") * 12
