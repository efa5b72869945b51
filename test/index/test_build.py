"""Building an index: memory, workers, progress, cancelling, sizes, dumps and pg_upgrade."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psycopg
import pytest
from support.indexes import check, create_index, index_bytes, info
from support.searches import index_work, search_ids
from support.sql import debug_messages, scalar
from support.tables import create_table, load
from support.truth import assert_exact, default_recall

from tools.cluster import Cluster, wait_until
from tools.vectors import clustered, copy_rows


def private_megabytes(pid):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@pytest.mark.stress
def test_build_stays_near_its_memory_and_reports_its_phases(connect, rng, scale):
    conn, watcher = connect(), connect()
    vectors = clustered(rng, (30_000 if scale == 1 else 100_000) + 50, 768)
    create_table(watcher)
    watcher.execute("ALTER TABLE items ALTER v SET STORAGE PLAIN")
    load(watcher, vectors[50:])
    conn.execute("SET maintenance_work_mem = '32MB'")
    pid = conn.info.backend_pid
    before = peak = private_megabytes(pid)
    phases = set()

    with ThreadPoolExecutor() as pool:
        build = pool.submit(create_index, conn)

        def done():
            nonlocal peak
            peak = max(peak, private_megabytes(pid))
            query = "SELECT phase FROM pg_stat_progress_create_index WHERE pid = %s"
            phases.update(row[0] for row in watcher.execute(query, [pid]))
            return build.done()

        wait_until(done, "the build", timeout=1200)
        build.result()

    assert peak - before < 32 * 1.5
    names = ["scanning table", "training", "encoding and calibrating", "writing lists"]
    assert phases >= {f"building index: {name}" for name in names}
    check(watcher)
    assert default_recall(conn, vectors[:50], vectors[50:]) >= 0.9
    assert index_bytes(conn) <= 1.3 * vectors[50:].nbytes


@pytest.mark.parametrize("lists", [1, 40, 400])
def test_lists_larger_than_memory_are_split_in_files(conn, rng, lists):
    """Half the rows are copies of one, so one bin and one list outgrow 1MB many times."""
    vectors = clustered(rng, 12_000, 64)
    vectors[::2] = vectors[0]
    create_table(conn, vectors)
    conn.execute("SET maintenance_work_mem = '1MB'")
    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_hint))
    create_index(conn, lists=lists)
    assert notices[-1].startswith("Raise maintenance_work_mem")
    assert check(conn)[1:] == (0, 0)
    assert_exact(conn, vectors[:6])


def page_contents(cluster, conn):
    """Every page's kind and payload, without what names it or says where its run lies."""
    conn.execute("CHECKPOINT")
    path = cluster.data_dir / scalar(conn, "SELECT pg_relation_filepath('items_idx')")
    pages = np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, 8192)
    blob_or_list, first = np.isin(pages[:, 28], (4, 5)), ~pages[:, 40:44].any(1)
    return sorted(
        bytes(page[64 + 1024 * start :])
        for page, start in zip(pages[blob_or_list], first[blob_or_list].astype(int), strict=True)
    )


@pytest.mark.parametrize("how", ["", "CONCURRENTLY"])
def test_workers_do_not_change_the_index(cluster, conn, rng, how):
    """Whole numbers make many distances equal.  The length is learned, after many NULLs."""
    vectors = np.round(clustered(rng, 14_050, 400, spread=1))
    create_table(conn)
    conn.execute("ALTER TABLE items ALTER v SET STORAGE PLAIN")
    conn.execute("INSERT INTO items SELECT -i, NULL FROM generate_series(1, 500) i")
    load(conn, vectors[50:])
    conn.execute("UPDATE items SET v = NULL WHERE id % 1000 = 7")
    conn.execute("VACUUM items")
    columns = "(mod(id, 5)), v" if how else "v"
    results = []
    for workers in (0, 2):
        conn.execute(f"ALTER TABLE items SET (parallel_workers = {workers})")
        build = f"CREATE INDEX {how} items_idx ON items USING batchivf ({columns} array_l2_ops)"
        jobs = re.findall(r"batchivf_(\w+)_job: .* with 2 parallel", debug_messages(conn, build))
        every_phase = {"scan", "gather", "assign", "split", "refine", "encode", "pack"}
        assert set(jobs) >= every_phase if workers else not jobs
        check(conn)
        rough = search_ids(conn, vectors[:50], probes=1, refine=1)
        work = index_work(conn, vectors[:50])
        results.append((info(conn), rough, work, page_contents(cluster, conn)))
        conn.execute("DROP INDEX items_idx")
    for alone, helped in zip(*results, strict=True):
        assert bool(alone == helped)
    assert scalar(conn, "SELECT count(*) FROM pg_ls_tmpdir()") == 0


def test_workers_come_by_default_and_keep_out_of_unsafe_expressions(conn, rng):
    """The table itself is small: its vectors are in TOAST."""
    create_table(conn)
    conn.execute("""
        ALTER TABLE items ALTER v SET STORAGE EXTERNAL;
        CREATE FUNCTION unsafe(v real[]) RETURNS real[] IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN RETURN v; EXCEPTION WHEN others THEN RETURN NULL; END $$;
        RESET maintenance_work_mem""")
    load(conn, clustered(rng, 3_500, 700))
    build = "CREATE INDEX items_idx ON items USING batchivf (unsafe(v) array_l2_ops)"
    jobs = debug_messages(conn, build)
    assert "batchivf_encode_job" in jobs and "batchivf_scan_job" not in jobs
    assert "batchivf_encode_job" in debug_messages(
        conn, "SELECT batchivf_optimize('items_idx', true)"
    )
    check(conn)

    conn.execute("DROP INDEX items_idx; INSERT INTO items VALUES (-1, '{1}')")
    with pytest.raises(psycopg.errors.DataException, match=r"has 1 dimensions, but .* 700"):
        create_index(conn)


@pytest.mark.parametrize("phase", ["training", "encoding and calibrating"])
def test_a_build_can_be_cancelled(connect, rng, phase):
    conn, watcher = connect(), connect()
    create_table(conn, clustered(rng, 20_000, 64), "parallel_workers = 1")
    cancel = """SELECT count(pg_cancel_backend(pid)) FROM pg_stat_progress_create_index
                WHERE phase = 'building index: ' || %s AND datname = current_database()"""
    with ThreadPoolExecutor() as pool:
        build = pool.submit(create_index, conn, lists=2000, quantizer="pq8")
        wait_until(lambda: scalar(watcher, cancel, [phase]) or build.done(), "the phase")
        with pytest.raises(psycopg.errors.QueryCanceled):
            build.result()
    assert scalar(conn, "SELECT count(*) FROM pg_ls_tmpdir()") == 0


@pytest.mark.parametrize(("options", "limit"), [({}, 1.3), ({"store_vectors": "off"}, 0.4)])
def test_size(conn, rng, options, limit):
    vectors = clustered(rng, 10_000, 128)
    create_table(conn, vectors)
    create_index(conn, **options)
    assert index_bytes(conn) <= limit * vectors.nbytes


@pytest.mark.parametrize(
    ("dimensions", "quantizer"), [(1, "pq4"), (127, "rabitq"), (2032, "flat"), (9000, "sq8")]
)
def test_vectors_and_codes_of_any_length_span_pages(conn, rng, dimensions, quantizer):
    """2,032 floats fill a page exactly; a code of 9,000 bytes is longer than one."""
    vectors = clustered(rng, 640, dimensions)
    create_table(conn)
    conn.execute("ALTER TABLE items ALTER v SET STORAGE EXTERNAL")
    load(conn, vectors[:520])
    create_index(conn, lists=3, quantizer=quantizer)
    load(conn, vectors[520:], 520)
    conn.execute("DELETE FROM items WHERE id % 40 = 7")
    for step in ("SELECT", "VACUUM items", "SELECT batchivf_optimize('items_idx')"):
        conn.execute(step)
        check(conn)
        assert_exact(conn, vectors[[0, 600]])
    assert info(conn).unpacked_rows == 0


def test_halfvec_is_stored_in_half_the_space(conn, rng, pgvector):
    vectors = clustered(rng, 4_000, 300).astype(np.float16)
    conn.execute("CREATE TABLE items (id bigint, v halfvec(300))")
    copy_rows(conn, "items", id=np.arange(3_900), v=vectors[:3_900])
    create_index(conn, key="v halfvec_l2_ops")
    assert index_bytes(conn) <= 1.3 * vectors.nbytes

    copy_rows(conn, "items", id=np.arange(3_900, 4_000), v=vectors[3_900:])
    for step in ("SELECT", "SELECT batchivf_optimize('items_idx', retrain => true)"):
        conn.execute(step)
        check(conn)
        assert search_ids(conn, vectors[[5, 3_950]].astype(np.float32), k=1) == [[5], [3_950]]


@pytest.mark.parametrize("how", ["", "CONCURRENTLY"])
@pytest.mark.parametrize(("rows", "declared"), [(0, ", dimensions = 8"), (1, ""), (600, "")])
def test_more_subvectors_than_dimensions_are_refused(conn, rng, rows, declared, how):
    create_table(conn, clustered(rng, rows, 8) if rows else None)
    build = f"CREATE INDEX {how} ON items USING batchivf (v array_l2_ops) WITH (subvectors = "
    conn.execute(f"{build} 8 {declared})")
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=r"is 9, .* only 8 dimensions"):
        conn.execute(f"{build} 9 {declared})")


def test_dump_and_restore(cluster, database, conn, rng):
    vectors = clustered(rng, 1_000, 8)
    create_table(conn, vectors)
    create_index(conn, lists=5, quantizer="sq8", recall=0.9)
    dump = Path(cluster.host) / "items.dump"
    cluster.run("pg_dump", "--format=custom", f"--file={dump}", database)
    before = info(conn), search_ids(conn, vectors[:5])

    conn.execute("DROP TABLE items; DROP EXTENSION batchivf")
    cluster.run("pg_restore", "--exit-on-error", f"--dbname={database}", dump)
    check(conn)
    assert (info(conn), search_ids(conn, vectors[:5])) == before


def test_pg_upgrade_keeps_the_index(make_cluster, own_clusters, server, rng):
    old, new = make_cluster(), Cluster(server)
    own_clusters.append(new)
    vectors = clustered(rng, 1_100, 8)
    with old.connect() as conn:
        create_table(conn, vectors[:1_000])
        create_index(conn)
        load(conn, vectors[1_000:], 1_000)
        before = info(conn), search_ids(conn, vectors[:5])
    old.stop()
    new.initialize()
    new.run(
        "pg_upgrade",
        *(f"--{side}-bindir={server.bindir}" for side in ("old", "new")),
        f"--old-datadir={old.data_dir}",
        f"--new-datadir={new.data_dir}",
        f"--old-port={new.port}",
        f"--new-port={new.port}",
        f"--socketdir={new.host}",
        "--no-sync",
    )
    with new.start().connect() as conn:
        check(conn)
        assert (info(conn), search_ids(conn, vectors[:5])) == before
