"""Queries that NumPy writes, numbers as text, and the extensions in schemas of their own."""

import io
import json

import numpy as np
import psycopg
import pytest

from tools.vectors import clustered, copy_rows

SEARCH = """SELECT query_index, (item).id, distance
            FROM batchivf_search(NULL::items, 'v', %s, k => 3, metric => %s)"""


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


@pytest.fixture
def search(conn, rng):
    conn.execute("CREATE TABLE items (id int, v real[])")
    copy_rows(conn, "items", id=np.arange(100), v=clustered(rng, 100, 5))
    return lambda queries, metric="l2": conn.execute(SEARCH, [queries, metric]).fetchall()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1"])
def test_npy_equals_real_array(search, rng, dtype):
    low = 0 if dtype == "u1" else -100
    queries = rng.uniform(low, low + 220, (7, 5)).astype(dtype)
    expected = search(queries.astype("f4"))
    assert len(expected) == 21
    for version in [(1, 0), (2, 0), (3, 0)]:
        assert search(npy(queries, version)) == expected
    swapped = queries.astype(queries.dtype.newbyteorder())
    for array in (np.asfortranarray(queries), swapped, np.asfortranarray(swapped)):
        assert search(npy(array)) == expected
    triples = np.stack([queries, queries[::-1], queries // 2], axis=1)
    assert search(npy(np.asfortranarray(triples)), "maxsim") == search(npy(triples), "maxsim")
    assert search(npy(queries[0])) == expected[:3]
    assert search(npy(queries[:0])) == []
    assert search(npy(queries[None]), "maxsim") == search(queries.astype("f4"), "maxsim")


def test_npy_with_unaligned_elements(search):
    queries = np.arange(10, dtype="<f4").reshape(2, 5)
    header = b'{"shape": (2, 5), "descr": "<f4"}'
    assert len(header) % 2 == 1
    file = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + queries.tobytes()
    assert search(file) == search(queries)


GOOD = np.ones((2, 5), "f4")
BAD_FILES = {
    "elements must be": (npy(GOOD.astype(complex)), "22P03"),
    "does not match its shape": (npy(GOOD)[:-1], "22P03"),
    "cut short": (npy(GOOD)[:40], "22P03"),
    "does not start": (GOOD.tobytes(), "22P03"),
    "scalar": (npy(np.array(1.0)), "22P03"),
    "more than 3 axes": (npy(GOOD[None, None]), "22P03"),
    "at most a 2-D array": (npy(GOOD[None]), "22000"),
    "at least 1 dimension": (npy(np.ones((2_000_000_000, 0))), "22000"),
    "(?s)NaN.*query_index is 2": (npy(GOOD * [[1], [np.nan]]), "22000"),
    "(?s)out of range.*query_index is 2": (npy(GOOD * [[1], [1e39]]), "22003"),
}


def test_bad_npy(search):
    for message, (file, state) in BAD_FILES.items():
        with pytest.raises(psycopg.Error, match=message) as caught:
            search(file)
        assert caught.value.sqlstate == state


def test_text_with_a_byte_order_mark(search):
    for text in (json.dumps(GOOD.tolist()), "[0:0][1:5]={{1,2,3,4,5}}", "[1,2,3,4,5]", "[]"):
        assert search("\ufeff" + text) == search(text)


def test_other_forms_get_a_hint(search, rng):
    queries = rng.standard_normal((2, 5))
    lines = "\n".join(map(json.dumps, queries.tolist()))
    archive, csv = io.BytesIO(), io.StringIO()
    np.savez(archive, queries=queries)
    np.savetxt(csv, queries, delimiter=",")
    forms = {
        "CSV": [csv.getvalue(), "\ufeffa;b\r\n1;2", '"1","2"', "1\t2\n3\t4", "1,2"],
        "JSON lines": [lines, lines.replace("\n", "\r\n") + "\r\n"],
        "JSON objects": ['{"v": [1, 2]}\n{"v": [3, 4]}', '[{"embedding": [1, 2]}]'],
        "NumPy prints": [repr(queries), str(queries), str(GOOD), str(np.ones((9, 200))), "[1 2]"],
        ".npz": [archive.getvalue()],
        "type text": [lines.encode()],
    }
    for hint, examples in forms.items():
        for example in examples:
            with pytest.raises(psycopg.DataError) as caught:
                search(example)
            assert hint in caught.value.diag.message_hint, example
    with pytest.raises(psycopg.DataError) as caught:
        search("[[1,2],[3,x]]")
    assert caught.value.diag.message_hint is None


def test_placeholders_in_a_filter_get_a_hint(conn, search):
    def hint(condition):
        with pytest.raises(psycopg.ProgrammingError) as caught:
            conn.execute(SEARCH.replace("k => 3", "filter => %s"), [GOOD, condition, "l2"])
        return "$1" in (caught.value.diag.message_hint or "")

    for condition in ("id=%s", "id = %s", "id IN %s", "id = %(id)s", "id = ?", "id > :id AND true"):
        assert hint(condition), condition
    for condition in ("name LIKE '%s'", "id %size = 0", "tags ? 'a'", "tag::int = 1", '"=?" = 1'):
        assert not hint(condition), condition


def test_zero_queries_under_cosine_raise_one_notice(conn, search):
    notices = []
    conn.add_notice_handler(lambda n: notices.append(f"{n.message_primary} {n.message_detail}"))
    queries = "[[1,1,1,1,1], null, [0,0,0,0,0], [0,0,0,0,-0.0]]"
    assert len(search(queries)) == 9
    assert len(search(GOOD, "cosine")) == 6
    assert notices == []
    assert {row[0] for row in search(queries, "cosine")} == {1}
    [notice] = notices
    assert notice.startswith("2 query vectors are zero")
    assert notice.endswith("query_index is 3.")


def test_text_rounds_as_real_does(conn, rng):
    conn.execute("CREATE TABLE items AS SELECT 1 AS id, '{-1}'::real[] AS v")
    low = (rng.standard_normal(500) * 10.0 ** rng.integers(-30, 30, 500)).astype("f4")
    halfway = (low.astype("f8") + np.nextafter(low, np.float32("inf"))) / 2
    numbers = [f"{x:.{n}g}" for x in [*low, *halfway] for n in (3, 9, 15, 16, 17, 19, 40)]
    text = json.dumps([[number] for number in numbers]).replace('"', "")
    expected = conn.execute("SELECT unnest(%s::real[])::float8", [numbers]).fetchall()
    assert [row[2:] for row in conn.execute(SEARCH, [text, "ip"])] == expected


def index_used(conn, query):
    plan = "\n".join(row[0] for row in conn.execute(f"EXPLAIN {query}"))
    return "items_index" in plan


def test_vector_column_needs_no_batchivf_pgvector(server, conn):
    if not server.has_extension("vector"):
        pytest.skip("this server has no pgvector")
    conn.execute("""
        CREATE EXTENSION vector;
        CREATE TABLE items AS SELECT i AS id, ARRAY[i, i]::vector(2) AS v
            FROM generate_series(1, 2000) i;
        CREATE INDEX items_index ON items USING ivfflat (v vector_l2_ops);
        ANALYZE items""")
    for other in ("ARRAY[7, 7]", "'{7,7}'::real[]", "'{7,7}'::float8[]"):
        assert index_used(conn, f"SELECT id FROM items ORDER BY v <-> {other} LIMIT 1")
    assert conn.execute(SEARCH, ["[7,7]", "l2"]).fetchone() == (1, 7, 0)


def test_three_schemas_and_lookalikes(server, conn):
    if not server.has_extension("vector"):
        pytest.skip("this server has no pgvector")
    conn.execute("""
        DROP EXTENSION batchivf;
        CREATE SCHEMA "Their's"; CREATE SCHEMA "Core é"; CREATE SCHEMA "Bridge";
        CREATE TYPE "Bridge".vector AS (x int);
        CREATE FUNCTION zero(real[], real[]) RETURNS float8 RETURN 0;
        CREATE OPERATOR <-> (LEFTARG = real[], RIGHTARG = real[], FUNCTION = zero);
        CREATE EXTENSION vector SCHEMA "Their's";
        CREATE EXTENSION batchivf SCHEMA "Core é";
        CREATE EXTENSION batchivf_pgvector SCHEMA "Bridge";
        ALTER EXTENSION vector SET SCHEMA public;
        CREATE TABLE items AS SELECT i AS id, ARRAY[i, i]::real[] AS a, ARRAY[i, i]::vector(2) AS v
            FROM generate_series(1, 2000) i;
        CREATE INDEX items_index ON items USING batchivf (v "Bridge".vector_l2_ops);
        CREATE INDEX items_index_a ON items USING batchivf (a "Core é".array_l2_ops);
        ANALYZE items""")
    for column, schema in (("a", "Core é"), ("v", "Bridge")):
        found = conn.execute(f"""SELECT (item).id, distance
            FROM "Core é".batchivf_search(NULL::items, '{column}', '[7,7]', k => 1)""")
        assert found.fetchall() == [(7, 0)]
        distance = f'{column} OPERATOR("{schema}".<->) ARRAY[7, 7]'
        query = f"SELECT id FROM items ORDER BY {distance} LIMIT 1"
        assert index_used(conn, query)
        assert conn.execute(query).fetchall() == [(7,)]
    assert not index_used(conn, "SELECT id FROM items ORDER BY a <-> '{7,7}' LIMIT 1")


@pytest.mark.parametrize(("version", "length_bytes", "length"), [(1, 2, 310), (2, 4, 65_588)])
def test_npy_with_a_long_header(search, version, length_bytes, length):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 5)}".ljust(length)
    start = b"\x93NUMPY" + bytes([version, 0]) + length.to_bytes(length_bytes, "little")
    assert search(start + header + GOOD.tobytes()) == search(GOOD)
