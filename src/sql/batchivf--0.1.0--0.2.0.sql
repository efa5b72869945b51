\echo Use "ALTER EXTENSION batchivf UPDATE" to load this file. \quit

-- CREATE EXTENSION runs this too, after the script of 0.1.0.

-- Key columns take this class without naming it.  It is empty: they use their types' own equality.
CREATE OPERATOR CLASS key_ops DEFAULT FOR TYPE anyelement USING batchivf AS STORAGE anyelement;

CREATE FUNCTION batchivf_stats(index regclass) RETURNS SETOF jsonb
    AS 'MODULE_PATHNAME' LANGUAGE c STRICT PARALLEL RESTRICTED ROWS 1;
COMMENT ON FUNCTION batchivf_stats IS 'what an operator may want to know of each leaf of a batchivf index';
