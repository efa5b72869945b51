-- Every spelling of the "queries" argument, right and wrong.
CREATE TABLE spelt (id int, v real[], m real[]);
INSERT INTO spelt VALUES (1, '{1,2}', '{{1,0},{0,1}}'), (2, '{30,40}', '{{2,0},{2,-1}}');

-- Gives query_index:id@distance for each query's nearest row, or else the error.
CREATE FUNCTION pg_temp.nearest(queries text, col text = 'v', metric text = 'l2') RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    result text;
    detail text;
BEGIN
    EXECUTE format($q$
        SELECT string_agg(format('%%s:%%s@%%s', query_index, (item).id, distance + 0), ' ')
        FROM batchivf_search(NULL::spelt, %L, %s, k => 1, metric => %L)
        $q$, col, queries, metric) INTO result;
    RETURN coalesce(result, 'no rows');
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    RETURN concat_ws(' | ', SQLSTATE, SQLERRM, nullif(detail, ''));
END $$;
CREATE DOMAIN pg_temp.batch AS float8[];
CREATE DOMAIN pg_temp.element AS int;
\pset format unaligned
\pset tuples_only on
\pset fieldsep '  =>  '

-- Types
SELECT type, pg_temp.nearest($$'{{1,2},{NULL,NULL},{33,44}}'::$$ || type)
FROM unnest('{real[],float8[],numeric[],int2[],int4[],int8[],text,varchar,text[],
              pg_temp.batch,pg_temp.element[]}'::text[]) type;
SELECT q, pg_temp.nearest(q) FROM unnest(ARRAY[
    $$'[[1,2],null,[33,44]]'::json$$, $$'[[1,2],null,[33,44]]'::jsonb$$,
    $$ARRAY['[1,2]', NULL, '[33,44]']$$, $$ARRAY[33, 44]$$, $$'[0:0][-2:-1]={{33,44}}'::real[]$$,
    $$'{{1,2}}'::char(20)$$, $$NULL$$, $$NULL::real[]$$, $$'{}'::real[]$$, $$'{NULL,NULL}'::real[]$$,
    $$'{{1,2},{3,NULL}}'::real[]$$, $$'{{1,2},{3,NaN}}'::real[]$$,
    $$'{{1,2},{3,Infinity}}'::float8[]$$, $$'{{1,2},{3,1e39}}'::float8[]$$,
    $$'{{1,2},{3,1e39}}'::numeric[]$$, $$'{{1,1e-300}}'::float8[]$$, $$'{{{1,2}}}'::real[]$$,
    $$array_fill(1, '{1,16001}')$$, $$'[' || repeat('1,', 16000) || '1]'$$,
    $$repeat('[', 100000)$$, $$1.5$$, $$ARRAY[true]$$, $$'\x0102'::bytea$$]) q;

-- Text as people type it
SELECT to_json(q), pg_temp.nearest(quote_literal(q)) FROM unnest(ARRAY[
    '[[1,2],[33,44]]', E' [ [ 1 , 2 ] ,\r\n\t[ 33 , 44 ] ]\n', '{[1,2],[33,44]}',
    '{"[1,2]",NULL,"[33,44]"}', '{{"1","2"}}', '[[+1.,.2e1],[3.3E+1,4400e-2]]',
    '[0:1][5:6]={{1,2},{33,44}}', '[33,44]', '{33,44}', '[[null,Null],null,[1,2]]',
    '[[1,1e-60]]', '[]', ' { } ', 'null', '[null]']) q;

-- Bad text
SELECT to_json(q), pg_temp.nearest(quote_literal(q)) FROM unnest(ARRAY[
    '', '1,2', '(1,2)', '[[1,2],[3,4]', '[[1,2],[3,4}]', '[[1,2],]', '[[1,2],[3,,4]]',
    '[[1 2]]', '[[1,2]] x', '[[1,2],3]', '[[1,2],[[3,4]]]', '[[1,two]]', '{"[1,2]}',
    '[[1,2],[1e]]', '[[1,2],[ééééééééééééééé]]', '[[1,2],[]]', '[[1,2],[3,null]]',
    '[[1,2],[3,NaN]]', '[[1,2],[3,-inf]]', '[[1,2],[3,1e39]]', '[[[1,2]]]']) q;

-- MaxSim
SELECT q, pg_temp.nearest(q, 'm', 'MaxSim') FROM unnest(ARRAY[
    $$'{{{1,0},{0,3}},{{1,0},{0,0}},{{0,0},{1,0}}}'::real[]$$,
    $$'{{{NULL,NULL},{NULL,NULL}},{{0,0},{0,0}}}'::real[]$$, $$'{{1,0},{0,3}}'::int[]$$,
    $$'[[[1,0],[0,3]],null,[[1,0]]]'$$, $$'[[1,0],[0,0],[0,3]]'$$, $$'[1,0]'$$,
    $$'{{{1,0},{NULL,NULL}}}'::real[]$$, $$'[[[1,0]],[[1,0],null]]'$$,
    $$'[[[1,0]],[[1,0],[1]]]'$$, $$'[[[1,0]],[]]'$$, $$'[[[[1,0]]]]'$$]) q;

SELECT pg_temp.nearest($$'[1,2]'$$, 'v', 'manhattan');
SELECT pg_temp.nearest($$'[1,2]'$$, 'id');
DROP TABLE spelt;
