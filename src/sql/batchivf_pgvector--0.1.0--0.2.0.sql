\echo Use "ALTER EXTENSION batchivf_pgvector UPDATE" to load this file. \quit

-- CREATE EXTENSION runs this too, after the script of 0.1.0.

-- The three extensions may be in three schemas.  From here to the script's end, a bare name is
-- pgvector's, and nothing in the other two schemas can stand in for it.
SELECT pg_catalog.set_config(
    'search_path', pg_catalog.format('%s, pg_temp', extnamespace::pg_catalog.regnamespace), true)
FROM pg_catalog.pg_extension WHERE extname OPERATOR(pg_catalog.=) 'vector';
