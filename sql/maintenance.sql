-- The functions that look after an index, and the commands that rebuild one.
\set SHOW_CONTEXT never
CREATE FUNCTION spread(i int) RETURNS real[] IMMUTABLE
    RETURN ARRAY[sin(i * 1.0), sin(i * 2.3), sin(i * 4.1)];
CREATE FUNCTION state(regclass)
    RETURNS TABLE (index regclass, trained bool, rows bigint, at_training bigint, unpacked bigint,
                   advice text)
    LANGUAGE sql AS $$
        SELECT batchivf_check($1);
        SELECT index, trained, rows, rows_at_training, unpacked_rows, advice
        FROM batchivf_info($1) ORDER BY index::text
    $$;
-- Temporary, so that no other backend's snapshot holds VACUUM back.
CREATE TEMP TABLE items (id int PRIMARY KEY, v real[]);
CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops) WITH (lists = 4);
SELECT * FROM batchivf_info('items_idx');

-- Too few rows to train on; NULLs do not count towards that.
INSERT INTO items SELECT i, CASE WHEN i < 500 THEN spread(i) END FROM generate_series(1, 510) i;
SELECT * FROM state('items_idx');
VACUUM items;
SELECT * FROM state('items_idx');

-- Enough.  ANALYZE by hand leaves the index alone; optimizing is not rolled back.
INSERT INTO items SELECT i, spread(i) FROM generate_series(511, 1000) i;
ANALYZE items;
SELECT * FROM state('items_idx');
BEGIN;
SELECT batchivf_optimize('items_idx');
ROLLBACK;
SELECT * FROM state('items_idx');

-- New rows wait in chains until they are repacked.
INSERT INTO items SELECT i, spread(i) FROM generate_series(1001, 1200) i;
DELETE FROM items WHERE id BETWEEN 451 AND 505;
SELECT * FROM state('items_idx');
VACUUM items;
SELECT * FROM state('items_idx');
SELECT reltuples FROM pg_class WHERE oid = 'items_idx'::regclass;
SELECT batchivf_prewarm('items_idx') = pg_relation_size('items_idx') / 8192 AS every_page;

-- Commands that rebuild the index.
UPDATE items SET v = spread(-id) WHERE id <= 10;
VACUUM FULL items;
SELECT * FROM state('items_idx');
DELETE FROM items WHERE id > 1100;
CLUSTER items USING items_pkey;
SELECT * FROM state('items_idx');
CLUSTER items USING items_idx;
BEGIN;
TRUNCATE items;
SELECT * FROM state('items_idx');
ROLLBACK;
SELECT * FROM state('items_idx');

-- A partial index on an expression, retrained from the table.
CREATE TEMP TABLE scratch AS SELECT i FROM generate_series(1, 1200) i;
CREATE INDEX scratch_idx ON scratch USING batchivf (spread(i) array_ip_ops)
    WITH (store_vectors = off) WHERE i % 2 = 0;
INSERT INTO scratch SELECT generate_series(1201, 3000);
VACUUM scratch;
SELECT * FROM state('scratch_idx');

-- With few rows left an index goes back to being exact, and with none it forgets its model.
DELETE FROM items WHERE id > 100;
VACUUM items;
SELECT * FROM state('items_idx');
DELETE FROM scratch;
VACUUM scratch;
SELECT * FROM state('scratch_idx');

-- A partitioned index stands for its leaves.
CREATE TABLE parts (id int, v real[]) PARTITION BY RANGE (id);
CREATE TABLE part_a PARTITION OF parts FOR VALUES FROM (0) TO (100) WITH (autovacuum_enabled = off);
CREATE TABLE part_b PARTITION OF parts DEFAULT PARTITION BY LIST (id);
CREATE TABLE part_b1 PARTITION OF part_b DEFAULT WITH (autovacuum_enabled = off);
CREATE INDEX parts_idx ON parts USING batchivf (v array_cosine_ops);
INSERT INTO parts SELECT i, spread(i) FROM generate_series(1, 999) i;
SELECT batchivf_calibrate('parts_idx', '[[1, 2, 3], null, [0, 0, 0], [3, 2, 1]]');
SELECT batchivf_optimize('parts_idx');
SELECT * FROM state('parts_idx');
ALTER TABLE part_b1 SET UNLOGGED;
INSERT INTO parts VALUES (0, NULL), (1000, spread(1000));
REINDEX INDEX CONCURRENTLY parts_idx;
SELECT * FROM state('parts_idx');
SELECT batchivf_prewarm('parts_idx') =
       batchivf_prewarm('part_a_v_idx') + batchivf_prewarm('part_b1_v_idx') AS sum_of_leaves;

-- Bad arguments.
SELECT batchivf_info('items');
SELECT batchivf_check('items_pkey');
SELECT batchivf_prewarm(0);
SELECT batchivf_calibrate('items_idx', '[[1, 2, 3], [1, 2]]');
SELECT batchivf_calibrate('items_idx', NULL);
SELECT batchivf_calibrate('parts_idx', '{{0,0,0}}');

-- An index whose concurrent build failed is not reported on, nor worked on.
CREATE TABLE mixed AS SELECT v::real[] FROM (VALUES ('{1}'), ('{1,2}')) AS given (v);
CREATE INDEX CONCURRENTLY mixed_idx ON mixed USING batchivf (v array_l2_ops);
SELECT count(*) FROM batchivf_info('mixed_idx');
SELECT batchivf_optimize('mixed_idx');

-- Who may call what.
CREATE ROLE regress_batchivf_caller;
SET ROLE regress_batchivf_caller;
SELECT rows FROM batchivf_info('items_idx');
SELECT batchivf_prewarm('items_idx');
RESET ROLE;
GRANT pg_monitor TO regress_batchivf_caller;
SET ROLE regress_batchivf_caller;
SELECT rows FROM batchivf_info('items_idx');
SELECT batchivf_prewarm('items_idx');
RESET ROLE;
REVOKE pg_monitor FROM regress_batchivf_caller;
GRANT SELECT, INSERT, UPDATE, DELETE ON items TO regress_batchivf_caller;
SET ROLE regress_batchivf_caller;
SELECT rows, batchivf_prewarm(index) > 0 AS warmed FROM batchivf_info('items_idx');
SELECT batchivf_optimize('items_idx');
SELECT batchivf_calibrate('items_idx', '{1,2,3}');
SELECT batchivf_check('items_idx');
\echo :LAST_ERROR_SQLSTATE
RESET ROLE;

-- An index's expression runs as the table's owner, whoever calls.
CREATE FUNCTION loud(v real[]) RETURNS real[] IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    RAISE NOTICE 'running as the owner: %', current_user = 'regress_batchivf_caller';
    RETURN v;
END $$;
ALTER TABLE items OWNER TO regress_batchivf_caller;
CREATE INDEX loud_idx ON items USING batchivf (loud(v) array_l2_ops) WHERE id = 1;
SELECT batchivf_check('loud_idx');

-- It cannot start maintenance from within maintenance.
CREATE FUNCTION meddling(i int) RETURNS real[] IMMUTABLE LANGUAGE plpgsql AS $$
BEGIN
    PERFORM public.batchivf_optimize(oid) FROM pg_class WHERE relname = 'meddled_idx';
    RETURN public.spread(i);
END $$;
INSERT INTO scratch SELECT generate_series(1, 500);
CREATE INDEX meddling_idx ON scratch USING batchivf (meddling(i) array_l2_ops)
    WITH (store_vectors = off);
ALTER INDEX meddling_idx RENAME TO meddled_idx;
SELECT batchivf_optimize('meddled_idx', retrain => true);

DROP TABLE items, scratch, parts, mixed;
DROP FUNCTION meddling, spread, state, loud;
DROP ROLE regress_batchivf_caller;
