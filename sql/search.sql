-- batchivf_search: its arguments, its result and its errors.
CREATE TABLE items (id int, tag text, v real[]);
INSERT INTO items SELECT i, 'tag ' || i % 3, ARRAY[i % 40, i / 40] FROM generate_series(0, 1599) i;
INSERT INTO items VALUES (-1, 'no vector', NULL);
CREATE INDEX items_v ON items USING batchivf (v array_l2_ops) WITH (lists = 16);
ANALYZE items;

-- The index is read, and the answers are exact.
SET batchivf.probes = 16;
SET batchivf.refine = 2000;

-- Rows come by query, then by rank. A NULL query keeps its place.
SELECT * FROM batchivf_search(NULL::items, 'v', '{{0,0},{NULL,NULL},{39,39.25}}', 3);
SELECT count(*) FROM batchivf_search(NULL::items, 'v', '{0,0}');
SELECT count(*) FROM batchivf_search(NULL::items, 'v', '{0,0}', 9223372036854775807);
SELECT count(*) FROM batchivf_search(NULL::items, 'v', '{}');
SELECT count(*) FROM batchivf_search(NULL::items, 'v', NULL);

-- A filter chooses the k rows; a WHERE outside sees them afterwards.
SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{0,0}', 3,
                                      filter => 'tag = $1 AND id > $2', params => '{tag 2,2}');
SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{0,0}', 3) WHERE (item).tag = 'tag 1';
SELECT count(*) FROM batchivf_search(NULL::items, 'v', '{0,0}', filter => 'tag = $1',
                                     params => ARRAY['x'' OR true --']);
SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{0,0}', 1,
                                      filter => 'id > coalesce($1, 5) -- note', params => '{NULL}');

-- Both ends of a range are in it.
SELECT distance, (item).id
FROM batchivf_search(NULL::items, 'v', '{0,0}', NULL, min_distance => 1, max_distance => 2);
SELECT distance, (item).id FROM batchivf_search(NULL::items, 'v', '{0,0}', 2, min_distance => 3);

-- Other places for the call.
SELECT rank, (item).id, ordinality FROM batchivf_search(NULL::items, 'v', '{5,5.25}', 2) WITH ORDINALITY;
SELECT batchivf_search(NULL::items, 'v', '{5,5.25}', 2);
SELECT s FROM batchivf_search(NULL::items, 'v', '{5,5.25}', 1) s;
SELECT n, (item).id
FROM generate_series(1, 3) n, batchivf_search(NULL::items, 'v', ARRAY[n, 0.1], 1);
SELECT n, (item).id
FROM generate_series(1, 2) n,
     batchivf_search(NULL::items, 'v', '{0,0}', n, 'id >= $1', ARRAY[(n * 400)::text]);
SELECT (item).id, (SELECT (item).tag), t.*
FROM batchivf_search(NULL::items, 'v', '{7,0}', 1), LATERAL (SELECT (item).v OFFSET 0) t;
SELECT (item).tag FROM (SELECT * FROM batchivf_search(NULL::items, 'v', '{1,0}', 1) UNION ALL
                        SELECT * FROM batchivf_search(NULL::items, 'v', '{2,0}', 1)) s;
UPDATE items SET tag = 'first' FROM batchivf_search(NULL::items, 'v', '{0,0}', 1)
WHERE id = (item).id RETURNING id, tag;

-- An index for another metric is named; with two metrics none is guessed.
SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{1,1}', 1, metric => 'IP');
CREATE INDEX items_part ON items USING batchivf (v array_cosine_ops) WHERE tag = 'tag 1';
SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{1,0}', 1);
SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{1,0}', 1, metric => 'cosine');
SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{{0,0},{0,1}}', 1, 'tag = $1', '{tag 1}', 'cosine');
DROP INDEX items_part;

-- skip_unindexed leaves out a partition with no index, and one whose index is untrained.
CREATE TABLE parts (LIKE items) PARTITION BY RANGE (id);
CREATE TABLE parts_bare PARTITION OF parts FOR VALUES FROM (MINVALUE) TO (1);
CREATE TABLE parts_small PARTITION OF parts FOR VALUES FROM (1) TO (40);
CREATE TABLE parts_large PARTITION OF parts DEFAULT;
INSERT INTO parts TABLE items;
CREATE INDEX ON parts_small USING batchivf (v array_l2_ops);
CREATE INDEX ON parts_large USING batchivf (v array_l2_ops);
SELECT (item).id FROM batchivf_search(NULL::parts, 'v', '{0,0}', 3, skip_unindexed => false);
SELECT (item).id FROM batchivf_search(NULL::parts, 'v', '{0,0}', 3, skip_unindexed => true);
CREATE VIEW joined AS SELECT a.* FROM items a JOIN items b USING (id);
SELECT count(*) FROM batchivf_search(NULL::joined, 'v', '{0,0}', skip_unindexed => true);

-- Names are never pasted into SQL.
CREATE TABLE "Odd ""ná"" me" ("the; vector" real[]);
INSERT INTO "Odd ""ná"" me" VALUES ('{3,4}');
SELECT distance FROM batchivf_search(NULL::"Odd ""ná"" me", 'the; vector', '{0,0}', metric => 'l2');

-- A prepared statement notices a change of the table's columns.
ALTER TABLE "Odd ""ná"" me" ADD n int DEFAULT 7;
PREPARE odd AS
SELECT (item).n FROM batchivf_search(NULL::"Odd ""ná"" me", 'the; vector', '{0,0}', metric => 'l2');
EXECUTE odd;
ALTER TABLE "Odd ""ná"" me" ALTER n TYPE text;
EXECUTE odd;

CREATE FUNCTION error_of(arguments text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    detail text;
BEGIN
    EXECUTE format('SELECT rank FROM batchivf_search(%s)', arguments);
    RETURN 'no error';
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    RETURN concat_ws(' / ', SQLSTATE || ' ' || SQLERRM, nullif(detail, ''));
END$$;
\pset format unaligned
\pset tuples_only on
\pset fieldsep '  ->  '
SELECT arguments, error_of(arguments) FROM (VALUES
    ($$NULL::int, 'v', '{0,0}'$$),
    ($$NULL::items, NULL, '{0,0}'$$),
    ($$NULL::items, 'w', '{0,0}'$$),
    ($$NULL::items, 'ctid', '{0,0}'$$),
    ($$NULL::items, 'tag', '{0,0}'$$),
    ($$NULL::parts_bare, 'v', '{0,0}'$$),
    ($$NULL::items, 'v', '[[0,0],[0,0,0]]'$$),
    ($$NULL::items, 'v', '{0}', filter => 'id < -5', filter_strategy => 'exact'$$),
    ($$NULL::joined, 'v', '[null,[0]]'$$),
    ($$NULL::items, 'v', '{{0,0},{0,NULL}}'$$),
    ($$NULL::items, 'v', '{{0,0},{0,NaN}}'$$),
    ($$NULL::items, 'v', NULL, 0$$)) t (arguments);
SELECT arguments, error_of($$NULL::items, 'v', '{0,0}', $$ || arguments) FROM (VALUES
    ($$k => -1$$),
    ($$k => NULL$$),
    ($$metric => 'manhattan'$$),
    ($$recall => 0$$),
    ($$recall => 1.1$$),
    ($$recall => 'NaN'$$),
    ($$probes => 0$$),
    ($$min_probes => 0$$),
    ($$max_probes => -1$$),
    ($$refine => 0.5$$),
    ($$refine => 'NaN'$$),
    ($$max_distance => 'NaN'$$),
    ($$min_distance => 2, max_distance => 1$$),
    ($$min_probes => 3, max_probes => 2$$),
    ($$probes => 3, max_probes => 2$$),
    ($$probes => 1, min_probes => 2$$),
    ($$recall => 0.9, probes => 2$$),
    ($$exact => true, probes => 2$$),
    ($$exact => true, recall => 0.9$$),
    ($$exact => false, recall => 1$$),
    ($$recall => 1, max_probes => 2$$),
    ($$exact => true, recall => 1, options => '{}', refine => 'Infinity'$$),
    ($$filter_strategy => 'fast'$$),
    ($$options => '{"speed": 1}'$$),
    ($$options => '[]'$$),
    ($$filter => ''$$),
    ($$filter => 'true, true'$$),
    ($$filter => 'true AS x'$$),
    ($$filter => 'items.*'$$),
    ($$filter => 'true FROM items'$$),
    ($$filter => 'true ORDER BY 1'$$),
    ($$filter => 'true UNION SELECT true'$$),
    ($$filter => 'true) OR (true'$$),
    ($$filter => 'true; DROP TABLE items'$$),
    ($$filter => 'id'$$),
    ($$filter => 'count(*) > 0'$$),
    ($$filter => 'id IN (SELECT id FROM parts FOR UPDATE)'$$),
    ($$filter => 'id = $2', params => '{1}'$$),
    ($$filter => 'id = $1', params => '{1,2}'$$),
    ($$filter => 'id = $1', params => '{one}'$$),
    ($$filter => 'id = $1', params => '{{1}}'$$)) t (arguments);
\pset format aligned
\pset tuples_only off
SELECT rank FROM batchivf_search(NULL::items, 'v', '{0,0}', filter => 'id > 0 AND tug = 1');

-- Privileges: on the vector, on what the filter reads, and on the fields that the query names.
CREATE ROLE regress_batchivf_reader;
PREPARE nearest AS SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{0,0}', 1);
EXECUTE nearest;
GRANT SELECT (id) ON items TO regress_batchivf_reader;
SET ROLE regress_batchivf_reader;
EXECUTE nearest;
RESET ROLE;
GRANT SELECT (v) ON items TO regress_batchivf_reader;
CREATE VIEW owners_rights AS TABLE items;
CREATE VIEW callers_rights WITH (security_invoker) AS TABLE items;
GRANT SELECT ON owners_rights, callers_rights TO regress_batchivf_reader;
SET ROLE regress_batchivf_reader;
EXECUTE nearest;
SELECT (item).tag FROM batchivf_search(NULL::items, 'v', '{0,0}', 1);
SELECT item FROM batchivf_search(NULL::items, 'v', '{0,0}', 1);
SELECT rank FROM batchivf_search(NULL::items, 'v', '{0,0}', 1, 'tag <> ''''');
SELECT item FROM batchivf_search(NULL::owners_rights, 'v', '{0,0}', 1);
SELECT item FROM batchivf_search(NULL::callers_rights, 'v', '{0,0}', 1);
RESET ROLE;
ALTER TABLE items ENABLE ROW LEVEL SECURITY;
CREATE POLICY far ON items USING (id > 1000);
SET ROLE regress_batchivf_reader;
EXECUTE nearest;
RESET ROLE;
BEGIN;
REVOKE EXECUTE ON FUNCTION batchivf_search FROM PUBLIC;
SET ROLE regress_batchivf_reader;
EXECUTE nearest;
ROLLBACK;

DROP VIEW joined, owners_rights, callers_rights;
DROP TABLE items, parts, "Odd ""ná"" me";
DROP FUNCTION error_of;
DROP ROLE regress_batchivf_reader;
