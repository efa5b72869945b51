-- The distance operators on real[]: their values, their errors, and what may stand on either side.
\set VERBOSITY terse

SELECT a <-> b AS l2, round((a <=> b)::numeric, 6) AS cosine, a <#> b AS ip
FROM (VALUES ('{0,3}'::real[], '{4,0}'::real[]), ('{1,2}', '{2,4}'), ('{1,1}', '{-1,-1}'),
             ('{0,0}', '{3,4}'), ('{1,2}', NULL), ('[5:6]={0,3}', '[-1:0]={4,0}')) v(a, b);

-- Elements whose squares are beyond real
SELECT a <-> b BETWEEN 5.9e38 AND 6.1e38 AS l2, a <=> b AS cosine,
       a <#> b BETWEEN 8.9e76 AND 9.1e76 AS ip, '{1e-30}'::real[] <=> '{1e-30}' AS tiny
FROM (VALUES ('{3e38}'::real[], '{-3e38}'::real[])) v(a, b);

-- Against arithmetic in SQL
WITH pairs AS (
    SELECT array_agg(x) AS a, array_agg(y) AS b, sqrt(sum((x::float8 - y) ^ 2)) AS l2,
           sum(x::float8 * y) AS dot, sqrt(sum(x::float8 * x) * sum(y::float8 * y)) AS norms
    FROM unnest('{1,3,7,9,100,769,16000}'::int[]) dims, generate_series(1, dims) i,
         LATERAL (SELECT sin(i * dims)::real AS x, cos(i + dims)::real AS y) e
    GROUP BY dims)
SELECT cardinality(a) AS dims, abs((a <-> b) / l2 - 1) < 1e-5 AS l2,
       abs((a <=> b) - (1 - dot / norms)) < 1e-5 AS cosine,
       abs((a <#> b) + dot) < 1e-5 * norms AS ip
FROM pairs ORDER BY 1;

-- MaxSim: -(2 + 3), the same with padding, and one vector alone
SELECT r <@#> '{{2,1},{0,3}}' AS plain, r <@#> '{{2,1},{0,0},{0,3}}' AS padded,
       r <@#> '{2,1}' AS one, r <@#> ARRAY[[2, 1], [0, 3]] AS integers
FROM (VALUES ('{{1,0},{0,1}}'::real[])) v(r);

-- Bad input
CREATE FUNCTION pg_temp.outcome(expression text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result text;
BEGIN
    EXECUTE 'SELECT ' || expression INTO result;
    RETURN result;
EXCEPTION WHEN OTHERS THEN
    RETURN SQLSTATE || ' ' || SQLERRM;
END $$;
\pset format unaligned
\pset fieldsep '  =>  '
SELECT other, pg_temp.outcome($$'{1,2}'::real[] $$ || other) FROM unnest(ARRAY[
    $$<-> '{1,2,3}'$$, $$<=> '{1}'$$, $$<-> '{}'$$, $$<-> '{}'::int[]$$, $$<-> '{{1,2}}'$$,
    $$<-> '{1,NULL}'$$, $$<-> '{NULL,NULL}'::float8[]$$, $$<#> '{1,NaN}'$$,
    $$<#> '{1,NaN}'::numeric[]$$, $$<-> '{1,-Infinity}'$$, $$<-> '{1,Infinity}'::numeric[]$$,
    $$<-> '{1,1e39}'::float8[]$$, $$<-> '{1,1e39}'::numeric[]$$, $$<-> '{1,1e-300}'::float8[]$$,
    $$<-> '{1,1e-300}'::numeric[]$$, $$<-> array_fill(1::real, '{16001}')$$,
    $$<@#> '{{{1,2}}}'$$, $$<@#> '{{1,2,3}}'$$, $$<@#> '{{1,2},{NULL,NULL}}'$$]) other;

-- Each right side gives the same rows through the index.
CREATE DOMAIN embedding AS real[];
CREATE TABLE sides (id int, plain real[], domain embedding);
INSERT INTO sides SELECT i, ARRAY[i, i], ARRAY[i, i] FROM generate_series(1, 2000) i;
CREATE INDEX sides_plain ON sides USING batchivf (plain array_l2_ops);
CREATE INDEX sides_domain ON sides USING batchivf (domain array_l2_ops);
ANALYZE sides;
CREATE FUNCTION pg_temp.answer(query text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    plan jsonb;
    id int;
BEGIN
    EXECUTE 'EXPLAIN (FORMAT json) ' || query INTO plan;
    EXECUTE query INTO id;
    RETURN format('row %s by %s', id, jsonb_path_query_first(plan, '$.**."Index Name"'));
END $$;
SELECT distance, pg_temp.answer(format('SELECT id FROM sides ORDER BY %s LIMIT 1', distance))
FROM unnest(ARRAY[
    $$plain <-> '{7,7}'$$, $$plain <-> '{7,7}'::float8[]$$, $$plain <-> ARRAY[7.1, 7.2]$$,
    $$plain <-> '{7,7}'::int2[]$$, $$plain <-> ARRAY[7, 7]$$, $$plain <-> '{7,7}'::int8[]$$,
    $$plain <-> '{7,7}'::embedding$$, $$plain <-> (SELECT '{7,7}'::float8[])$$,
    $$'{7,7}' <-> plain$$, $$ARRAY[7, 7] <-> plain$$, $$domain <-> '{7,7}'$$,
    $$domain <-> ARRAY[7, 7]$$, $$domain <-> '{7,7}'::embedding$$]) distance;

SET plan_cache_mode = force_generic_plan;
PREPARE untyped AS SELECT id FROM sides ORDER BY plain <-> $1 LIMIT 1;
PREPARE doubles(float8[]) AS SELECT id FROM sides ORDER BY plain <-> $1 LIMIT 1;
SELECT name, parameter_types, pg_temp.answer(format($$EXECUTE %I('{7,7}')$$, name))
FROM pg_prepared_statements ORDER BY name;

-- The metric is always named.
CREATE INDEX ON sides USING batchivf (plain);
SELECT opcname, amvalidate(oid) FROM pg_opclass WHERE opcname LIKE 'array\_%\_ops' ORDER BY 1;

DROP TABLE sides;
DROP DOMAIN embedding;
