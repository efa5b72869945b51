-- Ties, NULL queries, degenerate rows and tiny tables.
CREATE TABLE items (id int, v real[]) WITH (autovacuum_enabled = off);
INSERT INTO items SELECT i, ARRAY[i % 10, i / 10 % 10, i / 100 + 10] FROM generate_series(1, 1000) i;
INSERT INTO items SELECT i, '{50,50,50}' FROM generate_series(2001, 2100) i;
CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops) WITH (lists = 10);
SELECT trained, lists FROM batchivf_info('items_idx');

-- Identical rows tie by position, whatever the batch.
SELECT query_index, array_agg((item).id ORDER BY rank)
FROM batchivf_search(NULL::items, 'v', '{50,50,50}') GROUP BY 1;
SELECT query_index, array_agg((item).id ORDER BY rank)
FROM batchivf_search(NULL::items, 'v', '{{1,1,1},{50,50,50},{9,9,9},{50,50,50}}')
WHERE query_index % 2 = 0 GROUP BY 1 ORDER BY 1;

-- A NULL query keeps its place.
SELECT query_index, rank, distance, (item).id
FROM batchivf_search(NULL::items, 'v', '{{1,2,13},{NULL,NULL,NULL},{4,5,16}}', k => 1);

-- A built row and a later one are measured alike: 2 and 3, not their squares.
INSERT INTO items VALUES (3000, '{5,5,5}');
SELECT distance, (item).id FROM batchivf_search(NULL::items, 'v', '{5,5,8}', k => 30)
WHERE (item).id IN (55, 3000);

-- Copies of the query, multiples of it, and a zero row.
TRUNCATE items;
INSERT INTO items SELECT i, ARRAY[0.1 * (i % 7 - 3), 0.7 * (i % 7 - 3), -0.3 * (i % 7 - 3)]
FROM generate_series(1, 700) i;
REINDEX INDEX items_idx;
CREATE INDEX ON items USING batchivf (v array_cosine_ops);
SELECT round(distance::numeric, 4) AS distance, count(*)
FROM batchivf_search(NULL::items, 'v', '{0.1,0.7,-0.3}', k => 700, metric => 'l2')
GROUP BY 1 ORDER BY 1;
SELECT round(distance::numeric, 4) AS distance, count(*), bool_and(distance BETWEEN 0 AND 2) AS in_bounds
FROM batchivf_search(NULL::items, 'v', '{0.1,0.7,-0.3}', k => 700, metric => 'cosine')
GROUP BY 1 ORDER BY 1;
SELECT count(*) FROM batchivf_search(NULL::items, 'v', '{0,0,0}', metric => 'cosine');
DROP TABLE items;

-- Far more lists than rows: each table builds, and answers exactly.
CREATE TABLE items (id int, v real[]) WITH (autovacuum_enabled = off);
CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops) WITH (lists = 1000);
CREATE VIEW nearest AS
SELECT (SELECT trained FROM batchivf_info('items_idx')), array_agg((item).id ORDER BY rank) AS ids
FROM batchivf_search(NULL::items, 'v', array_fill(7.2::real, '{1536}'), k => 4);
TABLE nearest;
INSERT INTO items SELECT i, NULL FROM generate_series(1, 1000) i;
REINDEX INDEX items_idx;
TABLE nearest;
INSERT INTO items VALUES (1, array_fill(1::real, '{1536}'));
REINDEX INDEX items_idx;
TABLE nearest;
INSERT INTO items SELECT i, array_fill(i::real, '{1536}') FROM generate_series(2, 100) i;
REINDEX INDEX items_idx;
TABLE nearest;
TRUNCATE items;
INSERT INTO items SELECT i, array_fill(3::real, '{1536}') FROM generate_series(1, 1000) i;
REINDEX INDEX items_idx;
TABLE nearest;
DROP VIEW nearest;
DROP TABLE items;
