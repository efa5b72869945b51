-- EXPLAIN, the settings and batchivf_recall.
CREATE TABLE items (id int, tag int, v real[]);
INSERT INTO items SELECT i, i % 3, ARRAY[sin(i), cos(i * 1.7), sin(i * 0.31), cos(i * 5.3)]
FROM generate_series(1, 4000) i;
CREATE INDEX items_v ON items USING batchivf (v array_l2_ops) WITH (lists = 20, quantizer = sq8);
CREATE TABLE queries AS SELECT id, tag, v[2:] || v[1] AS v FROM items WHERE id <= 100;
ANALYZE items, queries;

EXPLAIN (COSTS OFF)
SELECT rank FROM batchivf_search(NULL::items, 'v', '{0,0,0,0}', 5, 'tag = $1', '{1}');
EXPLAIN (COSTS OFF)
SELECT rank FROM batchivf_search(NULL::queries, 'v', '{0,0,0,0}', metric => 'cosine');
EXPLAIN (COSTS OFF)
SELECT rank FROM generate_series(1, 2) k, batchivf_search(NULL::items, 'v', '{0,0,0,0}', k);
EXPLAIN (COSTS OFF)
SELECT n.id FROM queries q, LATERAL (
    SELECT id FROM items WHERE tag = q.tag AND id <> q.id AND v <-> q.v < 1
    ORDER BY v <-> q.v LIMIT 5) n;

-- The function ignores enable_scan.
SET batchivf.enable_scan = off;
EXPLAIN (COSTS OFF) SELECT id FROM items ORDER BY v <-> '{0,0,0,0}' LIMIT 1;
EXPLAIN (COSTS OFF) SELECT rank FROM batchivf_search(NULL::items, 'v', '{0,0,0,0}');
RESET batchivf.enable_scan;

-- What EXPLAIN ANALYZE says of the scan, for the batch of all the queries.
CREATE FUNCTION scan_with(arguments text) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    plan jsonb;
BEGIN
    EXECUTE format('EXPLAIN (ANALYZE, FORMAT JSON) SELECT rank
                    FROM batchivf_search(NULL::items, ''v'', %L::real[], k => 10 %s)',
                   ARRAY(SELECT v FROM queries), arguments) INTO plan;
    RETURN plan #> '{0,Plan,Plans,0}';
END$$;
CREATE VIEW in_force AS
SELECT arguments, s -> 'Recall' AS recall, s -> 'Probes' AS probes, s -> 'Min Probes' AS min,
       s -> 'Max Probes' AS max, s -> 'Refine' AS refine, s ->> 'Filter Strategy' AS strategy
FROM unnest(ARRAY['', ', recall => 0.8', ', probes => 7', ', exact => true', ', exact => false',
                  ', min_probes => 6, refine => 2', ', max_probes => 2',
                  ', filter_strategy => ''Recheck''']) arguments,
     scan_with(arguments) s;

-- Arguments beat settings, which beat the index's option.
ALTER INDEX items_v SET (recall = 0.9);
TABLE in_force;
SET batchivf.recall = 1;
SELECT arguments, recall, probes, max FROM in_force;
SET batchivf.probes = 3;
SET batchivf.min_probes = 3;
SET batchivf.max_probes = 5;
SET batchivf.refine = 4;
SET batchivf.filter_strategy = mask;
TABLE in_force;
EXPLAIN (COSTS OFF) SELECT id FROM items ORDER BY v <-> '{0,0,0,0}' LIMIT 1;
RESET ALL;
SET batchivf.recall = 2;
SET batchivf.refine = 0.5;
SET batchivf.filter_strategy = fast;

-- The counters.
SELECT s -> 'Queries' AS queries, s -> 'Batches' AS batches, s -> 'Lists Probed' AS probed,
       (s -> 'Lists Read')::int <= 20 AS each_list_once, s -> 'Rows Reranked' AS reranked
FROM scan_with(', probes => 4, refine => 3') s;
SELECT (scan_with(', min_probes => 15') -> 'Lists Probed')::int >= 1500 AS at_least_15_each,
       scan_with(', max_probes => 1') -> 'Lists Probed' AS one_each;
SET batchivf.batch_memory = '128kB';
SELECT s -> 'Queries' AS queries, (s -> 'Batches')::int > 3 AS split FROM scan_with('') s;
RESET batchivf.batch_memory;

-- batchivf_recall, beside the same figure worked out in SQL.
CREATE VIEW batch AS SELECT ARRAY(SELECT v FROM queries) AS queries;
SELECT mean_recall < 0.9 AS low, p05_recall < mean_recall AS spread, search_ms > 0 AS timed,
       round(mean_recall::numeric, 3) = (
           SELECT count(*) / 1000.0 FROM (
               SELECT query_index, (item).id FROM batchivf_search(NULL::items, 'v', queries, probes => 1)
               INTERSECT
               SELECT query_index, (item).id FROM batchivf_search(NULL::items, 'v', queries, exact => true)
           ) both_found) AS agrees
FROM batch, batchivf_recall('items_v', queries, probes => 1);
SELECT mean_recall, p05_recall FROM batchivf_recall('items_v', probes => 20, refine => 400);
SELECT mean_recall < 1 AS a_row_is_not_its_own_neighbour FROM batchivf_recall('items_v', k => 1, probes => 1, refine => 1);
SELECT mean_recall FROM batchivf_recall('items_v', filter => 'id < $1', params => '{0}');
CREATE INDEX items_half ON items USING batchivf ((v[1:2]) array_cosine_ops) WHERE tag > 0;
SELECT mean_recall FROM batchivf_recall('items_half', recall => 1);
SELECT mean_recall FROM batchivf_recall('items_half', '{1,2,3}');
SELECT mean_recall FROM batchivf_recall('items');
SELECT mean_recall FROM batchivf_recall(NULL);

DROP VIEW in_force, batch;
DROP FUNCTION scan_with;
DROP TABLE items, queries;
