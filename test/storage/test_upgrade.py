"""What a release wrote works with this tree, before and after ALTER EXTENSION UPDATE."""

from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pytest
from support.indexes import check, create_index, info
from support.plans import scans
from support.sql import debug_messages
from support.stored_indexes import catalogue
from support.tables import create_table, load
from support.truth import assert_exact

from tools.cluster import Cluster
from tools.provision import output
from tools.released import RELEASES
from tools.vectors import clustered

# Nothing is checkpointed, so that recovery has all of the release's WAL to replay.
SETTINGS = {"checkpoint_timeout": "1d", "bgwriter_lru_maxpages": 0}

MEMBERS = """(SELECT classid, objid FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
              WHERE extname LIKE 'batchivf%' AND deptype = 'e')"""
DEFINITIONS = f"""
    SELECT pg_describe_object(classid, objid, 0),
           CASE classid WHEN 'pg_proc'::regclass THEN pg_get_functiondef(objid) END
    FROM {MEMBERS} m ORDER BY 1"""
CALLABLE = f"""
    SELECT oid, proname, proargtypes::regtype[]::text[] FROM pg_proc
    WHERE (tableoid, oid) IN {MEMBERS} AND 'internal'::regtype <> ALL (proargtypes)"""
OPERATORS = f"""SELECT oprleft::regtype::text, oprname, oprright::regtype::text FROM pg_operator
                WHERE (tableoid, oid) IN {MEMBERS}"""

# The views over distances and casts are made from the catalog.
VIEWS = [
    "SELECT * FROM batchivf_search(NULL::items, 'v', '[[7.2,7.1],[90.3,9]]', 3, exact => true)",
    """SELECT * FROM batchivf_search(NULL::items, 'v', '[7.2,7.1]', 3, 'id <> $1', '{7}', 'l2',
           NULL, 99, 1, 99, 100, 0, 50, false, false, 'mask', '{}')""",
    "SELECT mean_recall, p05_recall, search_ms > 0 AS a, exact_ms > 0 AS b"
    " FROM batchivf_recall('items_idx', recall => 1)",
    "SELECT i.* FROM batchivf_info('blank_idx') i WHERE format_version = 1",
    "SELECT batchivf_check('items_idx')::text",
    "SELECT batchivf_prewarm('items_idx') > 0",
    "SELECT batchivf_calibrate('items_idx', '[[1,2]]'::text)::text",
    "SELECT batchivf_optimize('items_idx', retrain => true)::text",
    """SELECT q.id AS query, n.id FROM items q,
       LATERAL (SELECT id FROM items ORDER BY v <-> q.v LIMIT 1) n WHERE q.id < 4 ORDER BY 1""",
]


def literal(type_name, function, first):
    """A value of the type; for MaxSim, of two vectors."""
    if type_name in ("vector", "halfvec"):
        return f"'[{first},2]'::{type_name}"
    if type_name == "vector[]":
        return f"""'{{"[{first},2]","[3,1]"}}'::vector[]"""
    if function in ("batchivf_maxsim_distance", "<@#>", "batchivf_vector_array"):
        return f"'{{{{{first},2}},{{3,1}}}}'::{type_name}"
    return f"'{{{first},2}}'::{type_name}"


def create_views(conn):
    """Make views over every function and operator; returns each one's rows."""
    conn.execute("""
        CREATE TABLE items AS SELECT id, ARRAY[id, id]::real[] AS v FROM generate_series(1, 900) id;
        CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops);
        CREATE INDEX blank_idx ON items USING batchivf (v array_l2_ops) WHERE id < 0""")
    queries = list(VIEWS)
    functions = conn.execute(CALLABLE).fetchall()
    for _, name, types in functions:
        if name.endswith(("_distance", "_array")):
            arguments = [literal(type_name, name, 4 + n) for n, type_name in enumerate(types)]
            queries.append(f"SELECT {name}({', '.join(arguments)})")
    for left, name, right in conn.execute(OPERATORS).fetchall():
        queries.append(f"SELECT {literal(left, name, 4)} {name} {literal(right, name, 5)}")
    for number, query in enumerate(queries):
        conn.execute(f"CREATE VIEW view_{number} AS {query}")

    pinned = "SELECT refobjid FROM pg_depend WHERE classid = 'pg_rewrite'::regclass"
    assert {(oid,) for oid, *_ in functions} <= set(conn.execute(pinned))
    names = [f"view_{number}" for number in range(len(queries))]
    return {name: conn.execute(f"TABLE {name}").fetchall() for name in names}


@contextmanager
def naming(stored):
    try:
        yield
    except (AssertionError, psycopg.Error) as failure:
        raise AssertionError(f"{stored.name} is {stored}") from failure


def copy_cluster(cluster, server):
    """An unstarted cluster of another installation, on a copy of the data."""
    other = Cluster(server, SETTINGS)
    output("cp", "--archive", cluster.data_dir, other.data_dir)
    return other


@dataclass
class Written:
    """A release's data, after a shutdown and after a crash, and what the release said of it."""

    stopped: Cluster
    crashed: Cluster
    indexes: list
    views: dict


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture(scope="module")
def written(request, release, server):
    with Cluster(release.install(server), SETTINGS) as cluster:
        with cluster.connect() as conn:
            conn.execute("CREATE EXTENSION batchivf")
            if server.has_extension("vector"):
                conn.execute("CREATE EXTENSION batchivf_pgvector CASCADE")
            indexes = list(catalogue(server.has_extension("vector")))
            for number, stored in enumerate(indexes):
                stored.name = f"t{number}"
                with naming(stored):
                    stored.create(conn, stored.name, request.config.getoption("seed"))
                    stored.remember(conn)
            assert max(leaf[4] for stored in indexes for leaf in stored.facts) > 4096
            views = create_views(conn)
            conn.execute("SELECT pg_logical_emit_message(true, 'flush', '')")
            # The files of an idle server are what a crash would leave.
            crashed = copy_cluster(cluster, server)
        (crashed.data_dir / "postmaster.pid").unlink()
        cluster.stop()
        yield Written(cluster, crashed, indexes, views)
        crashed.close()


def update_extensions(cluster):
    names = "SELECT extname FROM pg_extension WHERE extname LIKE 'batchivf%' ORDER BY 1"
    for (name,) in cluster.execute(names):
        cluster.execute(f"ALTER EXTENSION {name} UPDATE")


def assert_views(conn, written):
    for name, rows in written.views.items():
        assert conn.execute(f"TABLE {name}").fetchall() == rows, name


def assert_opens_whole(conn, stored):
    stored.verify_unchanged(conn)


def assert_takes_writes(conn, stored):
    stored.add(conn, 80)
    stored.delete(conn, 25, 3)
    stored.verify(conn)
    conn.execute(f"VACUUM {stored.name}")
    stored.verify(conn)


def assert_can_be_optimized(conn, stored):
    stored.add(conn, 20)
    conn.execute(f"SELECT batchivf_optimize('{stored.index}')")
    assert set(stored.info(conn, "unpacked_rows, advice")) == {(0, None)}
    stored.verify(conn)


def assert_can_be_retrained(conn, stored):
    conn.execute(f"SELECT batchivf_optimize('{stored.index}', retrain => true)")
    stored.verify(conn)
    if stored.state == "calibrated":
        assert_kept_its_sample(conn, stored)


def assert_can_be_calibrated(conn, stored):
    """The release's model gets a calibration from this library."""
    conn.execute(f"SELECT batchivf_calibrate('{stored.index}', %s)", [stored.queries])
    stored.verify(conn)


def assert_kept_its_sample(conn, stored):
    def work():
        [scan] = scans(conn, stored.call(""), [stored.unusual_queries()])
        return scan["Rows Scored"], scan["Rows Reranked"]

    kept = work()
    conn.execute(f"SELECT batchivf_calibrate('{stored.index}', '{{}}')")
    assert work() != kept
    stored.calibrate(conn)
    assert work() == kept


def go_through(cluster, written, *steps, crashed=False):
    with cluster.connect() as conn:
        warnings = []
        conn.add_notice_handler(lambda n: warnings.append((n.severity, n.message_primary)))
        for stored in deepcopy(written.indexes):
            if crashed and stored.layout == "unlogged":
                stored.live[:] = False
                stored.remember(conn)
            with naming(stored):
                for step in steps:
                    step(conn, stored)
                assert warnings == []
        assert_views(conn, written)


@pytest.mark.parametrize("updated", [False, True], ids=["before the update", "after the update"])
def test_indexes_and_views(release, written, server, own_clusters, updated):
    own_clusters.append(cluster := copy_cluster(written.stopped, server))
    cluster.start()
    if updated:
        update_extensions(cluster)
        fresh = cluster.create_database("fresh")
        if server.has_extension("vector"):
            cluster.execute("CREATE EXTENSION batchivf_pgvector CASCADE", fresh)
        assert cluster.execute(DEFINITIONS) == cluster.execute(DEFINITIONS, fresh)
    versions = "SELECT DISTINCT extversion FROM pg_extension WHERE extname LIKE 'batchivf%'"
    assert (cluster.execute(versions) != [(release.version,)]) == updated

    # The validator looks up a function's symbol in the library.
    cluster.execute(f"""SELECT fmgr_c_validator(p.oid) FROM pg_proc p
        JOIN pg_language l ON l.oid = prolang AND lanname = 'c'
        WHERE (p.tableoid, p.oid) IN {MEMBERS}""")

    def train(conn, stored):
        """Training is slow, so each index is retrained in one of the two runs; some calibrated."""
        number = int(stored.name[1:]) + updated
        if number % 2 == 0:
            assert_can_be_retrained(conn, stored)
        elif number % 6 == 1:
            assert_can_be_calibrated(conn, stored)

    steps = assert_opens_whole, assert_takes_writes, assert_can_be_optimized, train
    go_through(cluster, written, *steps)


def test_upkeep_replaces_the_releases_calibration_once(written, server, own_clusters):
    own_clusters.append(cluster := copy_cluster(written.stopped, server))
    chores = ["VACUUM {0.name}", "SELECT batchivf_optimize('{0.index}')"]
    indexes = [stored for stored in deepcopy(written.indexes) if stored.state == "calibrated"]
    with cluster.start().connect() as conn:
        for stored, chore in zip(indexes, chores, strict=True):
            assert ": calibrated" in debug_messages(conn, chore.format(stored))
            for again in chores:
                assert ": calibrated" not in debug_messages(conn, again.format(stored))
            assert set(stored.info(conn, "format_version")) == {(1,)}
            stored.verify(conn)
            assert_kept_its_sample(conn, stored)


def test_replay_of_the_wal(written, server, own_clusters):
    own_clusters.append(cluster := copy_cluster(written.crashed, server))
    assert "redo done" in cluster.start().log()
    go_through(cluster, written, assert_opens_whole, crashed=True)


def upgrade(old, server, own_clusters):
    """Returns the new cluster, started."""
    own_clusters += [old, new := Cluster(server, SETTINGS)]
    new.initialize()
    new.run(
        "pg_upgrade",
        f"--old-bindir={old.server.bindir}",
        f"--new-bindir={server.bindir}",
        f"--old-datadir={old.data_dir}",
        f"--new-datadir={new.data_dir}",
        f"--old-port={new.port}",
        f"--new-port={new.port}",
        f"--socketdir={new.host}",
        "--no-sync",
    )
    return new.start()


def test_pg_upgrade(written, server, own_clusters):
    old = copy_cluster(written.stopped, written.stopped.server)
    go_through(upgrade(old, server, own_clusters), written, assert_opens_whole)


def test_keys_hash_alike_after_pg_upgrade(server, own_clusters):
    """An enum is hashed and included by its OIDs."""
    old = Cluster(server, SETTINGS).start()
    old.execute("""
        CREATE EXTENSION batchivf;
        CREATE TYPE mood AS ENUM ('sad', 'glad');
        CREATE TABLE items AS SELECT i AS id, (enum_range(NULL::mood))[i % 2 + 1] AS mood,
                                     't' || i % 5 AS name, ARRAY[i]::real[] AS v
                              FROM generate_series(1, 100) i;
        CREATE INDEX items_idx ON items USING batchivf (mood, name, v array_l2_ops) INCLUDE (mood)
    """)
    old.stop()
    new = upgrade(old, server, own_clusters)
    new.execute("SELECT batchivf_check('items_idx')")
    found = new.execute("""SELECT (item).id FROM batchivf_search(
        NULL::items, 'v', '{0}', 3, filter => $$mood = 'glad' AND name = 't2'$$)""")
    assert found == [(7,), (17,), (27,)]


def test_an_index_with_more_subvectors_than_dimensions_lives_on(server, own_clusters, rng):
    """0.1.0 accepted what CREATE INDEX now refuses."""
    own_clusters.append(cluster := Cluster(RELEASES["0.1.0"].install(server)))
    vectors = clustered(rng, 700, 8)
    with cluster.start().connect() as conn:
        conn.execute("CREATE EXTENSION batchivf")
        create_table(conn, vectors)
        create_index(conn, dimensions=8, subvectors=9)
        conn.execute("""CREATE TABLE parts (v real[]) PARTITION BY LIST ((v[1] > 0));
            CREATE INDEX ON parts USING batchivf (v array_l2_ops)
                WITH (dimensions = 8, subvectors = 9)""")
    cluster.stop()
    cluster.server = server

    with cluster.start().connect() as conn:
        warnings = []
        conn.add_notice_handler(lambda notice: warnings.append(notice.message_detail))
        conn.execute("ALTER INDEX items_idx SET (recall = 0.9)")
        for statement in (
            "REINDEX INDEX items_idx",
            "REINDEX INDEX CONCURRENTLY items_idx",
            "VACUUM FULL items",
            "ALTER TABLE items ALTER v TYPE real[] USING v[1:8]",
            "CREATE TABLE part PARTITION OF parts DEFAULT",
            "CREATE TABLE twin (LIKE items INCLUDING INDEXES)",
            "TRUNCATE items",
        ):
            warnings.clear()
            conn.execute(statement)
            assert warnings == ["It counts as 8."], statement
        load(conn, vectors)

    dump = Path(cluster.host) / "dump"
    cluster.run("pg_dump", "--format=custom", f"--file={dump}", "postgres")
    restored = cluster.create_database("restored", extension=False)
    cluster.run("pg_restore", "--exit-on-error", f"--dbname={restored}", dump)
    with cluster.connect(restored) as conn:
        assert info(conn).quantizer == "pq4"
        check(conn)
        assert_exact(conn, vectors[:3])
