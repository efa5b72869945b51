"""The extension in a schema of its own, under a hostile search_path, and dropped again."""

import batchivf
import pytest
from support.plans import scans

HOME = '"My é ""ext"""'

# Every function, operator and base type of pg_catalog that can be imitated gets a namesake in
# the schema "trap", which raises an error when it is used.
TRAPS = """
CREATE SCHEMA trap;
DO $do$
DECLARE
    r record;
BEGIN
    FOR r IN
        SELECT proname, oidvectortypes(proargtypes) AS arguments, prorettype::regtype AS result
        FROM pg_proc p
        WHERE pronamespace = 'pg_catalog'::regnamespace AND prokind = 'f' AND NOT EXISTS (
            SELECT FROM pg_type t
            WHERE typtype = 'p' AND typname !~ '^any(array|element)$'
                  AND (t.oid = prorettype OR t.oid = ANY (p.proargtypes)))
              AND prorettype NOT IN ('anyarray'::regtype, 'anyelement'::regtype)
    LOOP
        EXECUTE format($$CREATE FUNCTION trap.%I(%s) RETURNS %s LANGUAGE plpgsql IMMUTABLE
                         AS 'BEGIN RAISE ''trapped''; END'$$, r.proname, r.arguments, r.result);
    END LOOP;
    FOR r IN
        SELECT oprname, oprleft::regtype, oprright::regtype, t.proname
        FROM pg_operator JOIN pg_proc p ON p.oid = oprcode
        JOIN pg_proc t ON (t.proname, t.proargtypes) = (p.proname, p.proargtypes)
        WHERE t.pronamespace = 'trap'::regnamespace AND oprkind = 'b'
    LOOP
        EXECUTE format('CREATE OPERATOR trap.%s (LEFTARG = %s, RIGHTARG = %s, FUNCTION = trap.%I)',
                       r.oprname, r.oprleft, r.oprright, r.proname);
    END LOOP;
    FOR r IN SELECT unnest('{bool,bytea,float4,float8,int4,int8,name,text,tid}'::text[]) AS name
    LOOP
        EXECUTE format('CREATE TYPE trap.%I AS ()', r.name);
    END LOOP;
END
$do$;
CREATE FUNCTION trap.batchivf_real_array(int[]) RETURNS real[] RETURN '{0,0}'::real[];
CREATE FUNCTION trap.zero(real[], real[]) RETURNS float8 RETURN 0;
CREATE OPERATOR trap.<-> (LEFTARG = real[], RIGHTARG = real[], FUNCTION = trap.zero);
CREATE TABLE trap.items ();
SET search_path = trap, pg_catalog"""

CATALOGS = """SELECT oid::regclass::text FROM pg_class
              WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r'
                    AND NOT relisshared AND relname !~ '^pg_statistic'"""


def create_items(conn, home="public"):
    conn.execute(f"""
        CREATE TABLE items AS SELECT i AS id, ARRAY[i, i]::real[] AS v
            FROM generate_series(1, 2000) i;
        CREATE INDEX items_idx ON items USING batchivf (v {home}.array_l2_ops);
        CREATE INDEX part_idx ON items USING batchivf ((v || v) {home}.array_l2_ops)
            WITH (store_vectors = off) WHERE id > 5;
        ANALYZE items""")


@pytest.fixture
def hostile(conn):
    conn.execute(f"DROP EXTENSION batchivf; CREATE SCHEMA {HOME}")
    conn.execute(f"CREATE EXTENSION batchivf SCHEMA {HOME}")
    create_items(conn, HOME)
    conn.execute(TRAPS)
    return conn


def test_hostile_search_path(hostile):
    conn = hostile
    with pytest.raises(Exception, match="trapped"):
        conn.execute("SELECT 1 + 1")

    search = f"SELECT (item).id FROM {HOME}.batchivf_search(NULL::public.items, 'v', '[7.2,7.2]', 2"
    for strategy in ("auto", "exact", "mask", "recheck"):
        found = conn.execute(f"""{search}, filter_strategy => '{strategy}', max_distance => 9,
            filter => 'id OPERATOR(pg_catalog.<>) $1', params => '{{7}}')""")
        assert found.fetchall() == [(8,), (6,)]

    nearest = f"SELECT id FROM public.items ORDER BY v OPERATOR({HOME}.<->) {{}} LIMIT 1"
    join = f"""SELECT n.id FROM (VALUES (ARRAY[7, 7]), (ARRAY[9, 9])) q (w),
               LATERAL ({nearest.format("w")}) n"""
    for query, expected in ((nearest.format("ARRAY[7, 7]"), [(7,)]), (join, [(7,), (9,)])):
        assert conn.execute(query).fetchall() == expected
        assert [scan["Index Name"] for scan in scans(conn, query)] == ["items_idx"]

    for index, query in (("'public.items_idx'", "[1,1]"), ("'public.part_idx'", "[1,1,1,1]")):
        conn.execute(f"""SELECT {HOME}.batchivf_calibrate({index}, '{query}'),
                                {HOME}.batchivf_optimize({index}, retrain => true),
                                {HOME}.batchivf_check({index}), {HOME}.batchivf_prewarm({index})""")
        assert conn.execute(f"SELECT trained FROM {HOME}.batchivf_info({index})").fetchone()[0]
        [(recall,)] = conn.execute(f"SELECT mean_recall FROM {HOME}.batchivf_recall({index})")
        assert recall >= 0.9


def test_drop_extension_leaves_nothing(server, conn):
    def census():
        catalogs = [name for (name,) in conn.execute(CATALOGS)]
        return {name: conn.execute(f"SELECT count(*) FROM {name}").fetchone() for name in catalogs}

    has_pgvector = server.has_extension("vector")
    conn.execute("DROP EXTENSION batchivf" + ("; CREATE EXTENSION vector" if has_pgvector else ""))
    before = census()
    for _ in range(2):
        conn.execute("CREATE EXTENSION batchivf")
        if has_pgvector:
            conn.execute("CREATE EXTENSION batchivf_pgvector")
        create_items(conn)
        query = "SELECT id FROM items ORDER BY v <-> '{7,7}' LIMIT 1"
        assert [scan["Index Name"] for scan in scans(conn, query)] == ["items_idx"]

        # The library stays loaded, and its hooks must do without the extension.
        conn.execute("DROP EXTENSION batchivf CASCADE")
        assert conn.execute("SELECT id FROM items ORDER BY v[1] + 1 LIMIT 1").fetchall() == [(1,)]
        conn.execute("DROP TABLE items")
        assert census() == before


def test_the_python_package_takes_no_closer_match(conn):
    """Even after pg_catalog on the path, a schema wins if its argument types fit better."""
    create_items(conn)
    conn.execute("""
        CREATE FUNCTION trap(oid, regclass) RETURNS bool RETURN 1 / ($1::int - $1::int) = 0;
        CREATE OPERATOR = (LEFTARG = oid, RIGHTARG = regclass, FUNCTION = trap);
        CREATE FUNCTION split_part(name, text, int) RETURNS text RETURN 'maxsim'""")
    found = batchivf.search(conn, "items", "v", [[7, 7], [-9, -9]], k=1, max_distance=1)
    assert (list(found["id"]), found.queries) == ([7], range(1, 3))
