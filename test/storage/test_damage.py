"""Damage gives an error with a REINDEX hint, and batchivf_check finds it."""

import struct
from contextlib import contextmanager

import psycopg
import pytest
from support.indexes import check, create_index
from support.searches import EVERYTHING, search_ids
from support.sql import scalar
from support.tables import create_table, load
from support.truth import assert_exact

from tools.vectors import clustered

PAGE = 8192
KINDS = {"meta": 1, "free": 2, "directory": 3, "blob": 4, "packed": 5, "records": 6, "vectors": 7}


def zero_page(page):
    page[:] = bytes(PAGE)


def flip_last_bit(page):
    page[struct.unpack_from("H", page, 12)[0] - 1] ^= 1


def change_stamp(page):
    page[32] ^= 1


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


@contextmanager
def damaged_copy(cluster, database, path, damage):
    """A copy of the database, whose index file is changed before any of it is in memory."""
    cluster.execute(f"CREATE DATABASE damaged TEMPLATE {database} STRATEGY file_copy")
    try:
        [(oid,)] = cluster.execute("SELECT oid FROM pg_database WHERE datname = 'damaged'")
        file = cluster.data_dir / "base" / str(oid) / path.rpartition("/")[2]
        data = bytearray(file.read_bytes())
        damage(data)
        file.write_bytes(data)
        with cluster.connect("damaged") as conn:
            conn.execute("SET ignore_checksum_failure = on")
            yield conn
    finally:
        cluster.execute("DROP DATABASE damaged WITH (FORCE)")


def in_last_page_of(kind, change):
    def damage(data):
        starts = range(0, len(data), PAGE)
        start = max(at for at in starts if struct.unpack_from("I", data, at + 28)[0] == KINDS[kind])
        with memoryview(data) as view:
            change(view[start : start + PAGE])

    return damage


@contextmanager
def reported(match="is damaged"):
    with pytest.raises(psycopg.errors.IndexCorrupted, match=match) as caught:
        yield
    assert "REINDEX" in caught.value.diag.message_hint


@pytest.fixture
def vectors(rng):
    return clustered(rng, 1_300, 16)


@pytest.fixture
def path(conn, vectors):
    """The file of an index that has every kind of page but free ones."""
    create_table(conn, vectors[:1_000])
    create_index(conn, lists=2)
    load(conn, vectors[1_000:], 1_000)
    path = scalar(conn, "SELECT pg_relation_filepath('items_idx')")
    conn.close()
    return path


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "free"])
def test_a_damaged_page(cluster, database, path, vectors, kind):
    for change in (zero_page, flip_last_bit, change_stamp):
        with damaged_copy(cluster, database, path, in_last_page_of(kind, change)) as conn:
            for _ in range(2):
                with reported():
                    search_ids(conn, vectors[:1], k=2_000, **EVERYTHING)
            with reported():
                check(conn)
            if kind != "blob":  # Retraining replaces the calibration without reading it.
                with reported():
                    conn.execute("SELECT batchivf_optimize('items_idx', retrain => true)")
            conn.execute("REINDEX INDEX items_idx")
            assert_exact(conn, vectors[:1])


def test_vacuum_freezes_a_table_whose_index_is_damaged(cluster, database, path):
    age = "SELECT age(relfrozenxid) FROM pg_class WHERE relname = 'items'"
    with damaged_copy(cluster, database, path, in_last_page_of("meta", flip_last_bit)) as conn:
        notices = []
        conn.add_notice_handler(lambda n: notices.append((n.message_primary, n.message_hint)))
        before = scalar(conn, age)
        conn.execute("VACUUM FREEZE items")
        assert scalar(conn, age) < before
        [(message, hint)] = [notice for notice in notices if "maintenance" in notice[0]]
        assert "is damaged" in message and "REINDEX" in hint

        # The ids of dead rows must not be freed while the index still names them.
        conn.execute("DELETE FROM items WHERE id < 500")
        with reported():
            conn.execute("VACUUM items")


def test_a_model_or_calibration_that_was_written_wrong(cluster, database, path, vectors):
    """The page's checksum is right, so only the blob's own can tell."""

    def change_and_seal(page):
        end = struct.unpack_from("H", page, 12)[0]
        page[end - 8] ^= 1
        struct.pack_into("I", page, 24, crc32c(page[28:end]))

    copy = damaged_copy(cluster, database, path, in_last_page_of("blob", change_and_seal))
    with copy as conn, reported("(?s)is damaged(?!.*wrong checksum)"):
        search_ids(conn, vectors[:1])


def test_a_damaged_free_list(cluster, database, path, vectors):
    cluster.execute("SELECT batchivf_optimize('items_idx')", database)
    with damaged_copy(cluster, database, path, in_last_page_of("free", flip_last_bit)) as conn:
        assert_exact(conn, vectors[:1])
        with reported("wrong checksum"):
            check(conn)
        with reported("wrong checksum"):
            load(conn, vectors, 5_000)


@pytest.mark.parametrize("pages", [0, 1, 10])
def test_a_file_cut_short(cluster, database, path, vectors, pages):
    def cut(data):
        del data[pages * PAGE :]

    with damaged_copy(cluster, database, path, cut) as conn:
        with reported():
            search_ids(conn, vectors[:1], k=10, **EVERYTHING)
        with reported():
            check(conn)


def test_an_unknown_format_version(cluster, database, path, vectors):
    with damaged_copy(cluster, database, path, lambda d: struct.pack_into("I", d, 68, 3)) as conn:
        for statement in (
            "SELECT * FROM batchivf_info('items_idx')",
            "INSERT INTO items VALUES (-1, NULL)",
            "VACUUM items",
        ):
            with reported("has format version 3"):
                conn.execute(statement)
        with reported("has format version 3"):
            search_ids(conn, vectors[:1])


@pytest.mark.parametrize(
    ("options", "at_build", "at_check", "problem"),
    [
        ({}, "v[1:2]", "v[2:3]", "has another value in the index"),
        ({}, "NULL", "v", "has another value in the index"),
        ({"store_vectors": "off"}, "v[1:2]", "v", "is missing from the index"),
        ({"store_vectors": "off"}, "v", "v[1:2]", "is in the index more than once"),
    ],
)
def test_check_compares_the_index_with_the_table(conn, rng, options, at_build, at_check, problem):
    """A function that breaks its promise to be immutable changes one row behind the index."""

    def define(value):
        conn.execute(f"""CREATE OR REPLACE FUNCTION value(id bigint, v real[]) RETURNS real[]
                         IMMUTABLE LANGUAGE plpgsql
                         AS 'BEGIN RETURN CASE id WHEN 4 THEN {value} ELSE v END; END'""")

    create_table(conn, clustered(rng, 900, 4).reshape(300, 3, 4))
    define(at_build)
    create_index(conn, key="value(id, v) array_maxsim_ops", **options)
    check(conn)
    define(at_check)
    with reported(rf"Row \(0,5\) of the table {problem}"):
        check(conn)


def seal(page):
    """Give a changed page the right CRC-32C, as if the library had written it wrongly."""
    crc = 0xFFFFFFFF
    for byte in page[28 : struct.unpack_from("H", page, 12)[0]]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    struct.pack_into("I", page, 24, crc ^ 0xFFFFFFFF)


# The one bucket has a block of 32 row ids, then 8 lists, 8 serials and 8 hashes.
BUCKET_FIELDS = 64 + 64 + 32 * 6


@pytest.mark.parametrize(
    ("kind", "offset", "wrong", "message"),
    [
        ("packed", BUCKET_FIELDS + 8 * 4, b"\x09", "is not the same among the keys"),
        ("packed", BUCKET_FIELDS + 8 * 8, b"\xff" * 8, "has an entry out of order"),
        ("meta", 64 + 72 + 2 * 256, b"\x81", "has features that this library does not know"),
    ],
)
def test_wrong_buckets_and_unknown_features(cluster, database, conn, kind, offset, wrong, message):
    def miswrite(page):
        page[offset : offset + len(wrong)] = wrong
        seal(page)

    conn.execute(
        "CREATE TABLE items AS SELECT id, ARRAY[id]::real[] v FROM generate_series(1, 8) id"
    )
    create_index(conn, key="id, v array_l2_ops")
    path = scalar(conn, "SELECT pg_relation_filepath('items_idx')")
    conn.close()
    with (
        damaged_copy(cluster, database, path, in_last_page_of(kind, miswrite)) as damaged,
        reported(message),
    ):
        check(damaged)
