-- pgvector's types as columns, as queries, and mixed with arrays.
\set VERBOSITY terse
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS batchivf_pgvector CASCADE;
RESET client_min_messages;

SELECT opcname, amvalidate(c.oid) FROM pg_opclass c JOIN pg_am a ON a.oid = opcmethod
WHERE amname = 'batchivf' AND opcname NOT LIKE 'array%' ORDER BY 1;

CREATE DOMAIN triple AS vector(3);
CREATE TABLE mixed (id int, a real[], v vector(3), h halfvec(3), d triple, m vector(3)[]);
INSERT INTO mixed SELECT i, e, e, e, e::vector, ARRAY[e::vector, l2_normalize(e::vector)]
FROM generate_series(1, 2000) i, LATERAL (SELECT ARRAY[sin(i), cos(i * 3), sin(i * 7)]::real[]) r(e);
SELECT format('CREATE INDEX %s_%s ON mixed USING batchivf (%1$s %3$s_%2$s_ops)', col, metric, type)
FROM (VALUES ('a', 'array'), ('v', 'vector'), ('h', 'halfvec'), ('d', 'vector')) c(col, type),
     unnest('{l2,cosine,ip}'::text[]) metric \gexec
CREATE INDEX m_maxsim ON mixed USING batchivf (m vector_maxsim_ops);
ANALYZE mixed;

CREATE FUNCTION pg_temp.index_for(distance text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    plan jsonb;
BEGIN
    EXECUTE format('EXPLAIN (FORMAT json) SELECT id FROM mixed ORDER BY %s LIMIT 1', distance)
    INTO plan;
    RETURN coalesce(jsonb_path_query_first(plan, '$.**."Index Name"') #>> '{}', 'full scan');
END $$;

-- Each column finds its own index, whatever is on the other side and on whichever side it is.
-- This lists the exceptions: pgvector itself casts a vector column to halfvec.  float8[] on the
-- left of real[] has no operator.
SET client_min_messages = warning;
SELECT col, type, string_agg(DISTINCT found, ', ') AS found, count(*)
FROM unnest('{a,v,h,d}'::text[]) col,
     unnest('{real[],float8[],numeric[],int2[],int4[],int8[],real[]::vector,real[]::halfvec}'::text[]) type,
     (VALUES ('l2', '<->'), ('cosine', '<=>'), ('ip', '<#>')) m(metric, symbol),
     unnest(ARRAY[$$%1$s %2$s '{1,2,3}'::%3$s$$, $$'{1,2,3}'::%3$s %2$s %1$s$$,
                  $$%1$s %2$s (SELECT '{1,2,3}'::%3$s)$$]) WITH ORDINALITY f(form, n),
     LATERAL (SELECT CASE WHEN (col, type, n) <> ('a', 'float8[]', 2)
                          THEN pg_temp.index_for(format(form, col, symbol, type)) END) i(found)
WHERE found <> col || '_' || metric
GROUP BY 1, 2 ORDER BY 1, 2;
RESET client_min_messages;
SELECT distance, pg_temp.index_for(distance) FROM unnest(ARRAY[
    $$v <-> '[1,2,3]'$$, $$h <-> '[1,2,3]'$$, $$d <-> '[1,2,3]'$$, $$a <-> '{1,2,3}'$$,
    $$m <@#> '{"[1,2,3]"}'$$, $$m <@#> '{{1,2,3}}'::real[]$$, $$m <@#> ARRAY[[1, 2, 3]]$$]) distance;

-- Those full scans can be explained.
SET batchivf.explain_misses = on;
\set VERBOSITY default
\set SHOW_CONTEXT never
SELECT distance, pg_temp.index_for(distance) FROM unnest(ARRAY[
    $$v <-> '[1,2,3]'::halfvec$$, $$'[1,2,3]'::halfvec <-> d$$, $$v <-> '{1:1}/3'::sparsevec$$,
    $$v::halfvec <-> '[1,2,3]'$$]) distance;
\set VERBOSITY terse
CREATE TABLE parted (id int, v vector(3)) PARTITION BY LIST (id);
CREATE TABLE parted_1 PARTITION OF parted FOR VALUES IN (1);
CREATE TABLE parted_2 PARTITION OF parted DEFAULT;
CREATE INDEX ON parted USING batchivf (v vector_l2_ops);
SELECT id FROM parted ORDER BY v <-> '[1,2,3]'::halfvec LIMIT 1;
DROP TABLE parted;
RESET batchivf.explain_misses;

-- A mix has the value of the column's own operator.
SELECT count(*) FILTER (WHERE v <-> q <> v <-> q::vector OR q <-> v <> v <-> q::vector) AS vector,
       count(*) FILTER (WHERE h <=> q <> h <=> q::halfvec OR q <=> h <> h <=> q::halfvec) AS halfvec,
       count(*) FILTER (WHERE a <#> q::vector <> a <#> q OR q::vector <#> a <> a <#> q) AS array
FROM mixed, (SELECT '{0.1,0.2,0.3}'::real[]) c(q);
SELECT '[0,3]'::vector <-> ARRAY[4, 0] AS vector_left, ARRAY[4, 0] <-> '[0,3]'::halfvec AS halfvec_right;

-- Operators among pgvector's own types resolve as they do without batchivf.
CREATE VIEW own AS
SELECT v <-> v AS vv, v <-> h AS vh, h <-> v AS hv, v <-> '[1,2,3]' AS vu, h <=> '[1,2,3]' AS hu,
       v <#> v::sparsevec AS vs
FROM mixed;
SELECT refobjid::regoperator::text FROM pg_depend JOIN pg_rewrite r ON r.oid = objid
WHERE ev_class = 'own'::regclass AND refclassid = 'pg_operator'::regclass ORDER BY 1;
DROP VIEW own;

-- The function's distances are those of pgvector's operators, bit for bit.
SELECT format($$SELECT '%1$s %2$s' AS search, count(*),
    count(*) FILTER (WHERE distance <> (item).%1$s %3$s '[0.1,0.2,0.3]') AS wrong
FROM batchivf_search(NULL::mixed, '%1$s', '[0.1,0.2,0.3]', k => 200, metric => '%2$s')$$,
    col, metric, symbol)
FROM unnest('{v,h}'::text[]) col,
     (VALUES ('l2', '<->'), ('cosine', '<=>'), ('ip', '<#>')) m(metric, symbol) \gexec
SELECT count(*), count(*) FILTER (WHERE distance <> (
    SELECT sum(least) FROM unnest(q) one,
         LATERAL (SELECT min(token <#> one) AS least FROM unnest((item).m) token) l)) AS wrong
FROM (SELECT '{"[0.1,0.2,0.3]","[-0.7,0,0.1]"}'::vector[]) c(q),
     batchivf_search(NULL::mixed, 'm', q, k => 200);

-- As queries, on any column
CREATE FUNCTION pg_temp.nearest(col name, queries anyelement) RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(query_index || ':' || (item).id, ' ')
    FROM batchivf_search(NULL::mixed, col, queries, k => 1, metric => 'l2') $$;
SELECT col, pg_temp.nearest(col, ARRAY[x.v, NULL, y.v]) AS vectors,
       pg_temp.nearest(col, ARRAY[x.h, NULL, y.h]) AS halfvecs, pg_temp.nearest(col, x.v) AS vector,
       pg_temp.nearest(col, x.h) AS halfvec, pg_temp.nearest(col, ARRAY[x.d, y.d]) AS domains,
       pg_temp.nearest(col, ARRAY[x.v, NULL, y.v]::text) AS text,
       pg_temp.nearest(col, '{}'::vector[]) AS empty
FROM unnest('{a,v,h}'::name[]) col, mixed x, mixed y WHERE x.id = 5 AND y.id = 9 ORDER BY 1;

-- Bad input
\set VERBOSITY default
\set SHOW_CONTEXT never
SELECT pg_temp.nearest('h', '[[1,2,3],[1,2,70000]]'::text);
SELECT pg_temp.nearest('v', '{{"[1,2,3]"}}'::vector[]);
SELECT pg_temp.nearest('v', '[1,2,3]'::vector::sparsevec);
SELECT pg_temp.nearest('m', '[1,2,3]'::text);
SELECT '{"[1,2]","[1,2,3]"}'::vector[] <@#> '{"[1,2]"}';
SELECT '{"[1,2]",NULL}'::vector[] <@#> '{"[1,2]"}';
SELECT '{}'::vector[] <@#> '{"[1,2]"}';

DROP TABLE mixed;
DROP DOMAIN triple;
SET client_min_messages = warning;
DROP EXTENSION batchivf_pgvector, vector;
