-- Index options, and the length of an index's vectors.
\set SHOW_CONTEXT never
-- Temporary, so that no other backend's snapshot keeps a deleted row alive.
CREATE TEMP TABLE items (id int, v real[]);
CREATE TEMP VIEW state AS
    SELECT trained, quantizer, dimensions, lists, rows FROM batchivf_info('items_idx'::text::regclass);

-- Bad options, and what the access method does not offer.
CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (lists = 0);
CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (lists = 1048577);
CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (quantizer = 'pq5');
CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (subvectors = 0);
CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (dimensions = 16001);
CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (recall = 0);
CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (recall = 1.5);
CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (store_vectors = 'maybe');
CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (probes = 3);
CREATE INDEX ON items USING batchivf (v);
CREATE INDEX ON items USING batchivf (v array_l2_ops, v array_ip_ops);
CREATE INDEX ON items USING batchivf (v array_l2_ops, id);
CREATE UNIQUE INDEX ON items USING batchivf (v array_l2_ops);
SELECT opcname, amvalidate(c.oid) FROM pg_opclass c JOIN pg_am a ON a.oid = opcmethod
WHERE amname = 'batchivf' AND opcname LIKE 'array%' ORDER BY 1;

-- A declared length holds from the start, and for good.
CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops) WITH (dimensions = 2);
INSERT INTO items VALUES (1, '{1,2,3}');
\echo :LAST_ERROR_SQLSTATE
INSERT INTO items VALUES (1, '{1,2}');
DELETE FROM items;
VACUUM items;
TABLE state;
DROP INDEX items_idx;

-- A learned length comes from the first row that is not NULL, even one without a distance.
CREATE INDEX items_idx ON items USING batchivf (v array_cosine_ops);
INSERT INTO items VALUES (1, NULL);
TABLE state;
INSERT INTO items VALUES (2, '{0,0,0}');
INSERT INTO items VALUES (3, '{1,2}');
VACUUM items;
TABLE state;

-- It is forgotten with the last row that has it: by VACUUM,
DELETE FROM items WHERE id = 2;
VACUUM items;
TABLE state;
-- and by the next insert, after a rollback or a delete,
BEGIN;
INSERT INTO items VALUES (4, '{1,2,3,4}');
ROLLBACK;
INSERT INTO items VALUES (5, '{1,2,3,4,5}');
DELETE FROM items WHERE id = 5;
INSERT INTO items VALUES (6, '{1,2}');
SELECT dimensions FROM state;
-- but not while a rollback could bring the row back.
BEGIN;
DELETE FROM items;
INSERT INTO items VALUES (7, '{1}');
ROLLBACK;
SELECT batchivf_check('items_idx');

-- A build refuses mixed lengths and bad values too.
DROP INDEX items_idx;
INSERT INTO items VALUES (8, '{1,2,3}');
\set SHOW_CONTEXT errors
CREATE INDEX ON items USING batchivf (v array_l2_ops);
UPDATE items SET v = '{1,NaN}' WHERE id = 8;
CREATE INDEX ON items USING batchivf (v array_l2_ops);

-- The lengths of deleted rows do not count, whether they come first or last.
DELETE FROM items WHERE id = 8;
BEGIN;
UPDATE items SET v = '{1,2,3,4}';
INSERT INTO items VALUES (9, '{1}');
DELETE FROM items WHERE id = 9;
CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops);
SELECT batchivf_check('items_idx'), dimensions FROM state;
ROLLBACK;
TRUNCATE items;

-- Options other than recall wait for REINDEX, even if the index is retrained before.
INSERT INTO items SELECT i, ARRAY[i % 31, i % 17, i % 13, i % 7, i % 5] FROM generate_series(1, 2000) i;
CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops)
    WITH (lists = 5, quantizer = 'PQ8', subvectors = 2);
BEGIN;
ALTER INDEX items_idx SET (lists = 9, quantizer = sq8, recall = 0.8);
SELECT relation::regclass, mode FROM pg_locks
WHERE relation IN ('items'::regclass, 'items_idx'::regclass) AND pid = pg_backend_pid();
COMMIT;
SELECT batchivf_optimize('items_idx', retrain => true);
TABLE state;
REINDEX INDEX items_idx;
TABLE state;

-- While rows are few, "lists" is an upper bound.
ALTER INDEX items_idx SET (lists = 60000);
REINDEX INDEX items_idx;
SELECT lists BETWEEN 10 AND 2000 AS bounded FROM state;

DROP VIEW state;
DROP TABLE items;
