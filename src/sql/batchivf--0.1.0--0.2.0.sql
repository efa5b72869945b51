\echo Use "ALTER EXTENSION batchivf UPDATE" to load this file. \quit

-- CREATE EXTENSION runs this too, after the script of 0.1.0.

-- Key columns take this class without naming it.  It is empty: they use their types' own equality.
CREATE OPERATOR CLASS key_ops DEFAULT FOR TYPE anyelement USING batchivf AS STORAGE anyelement;

CREATE FUNCTION batchivf_stats(index regclass) RETURNS SETOF jsonb
    AS 'MODULE_PATHNAME' LANGUAGE c STRICT PARALLEL RESTRICTED ROWS 1;
COMMENT ON FUNCTION batchivf_stats IS 'what an operator may want to know of each leaf of a batchivf index';

-- The library reports in the last three progress parameters of the command that it works for.
CREATE VIEW batchivf_progress AS
    SELECT p.pid, p.datid, p.relid, (p.param18 / 256)::oid AS index_relid,
           pg_catalog.pg_indexam_progress_phasename(am.oid, p.param18 % 256) AS phase,
           p.param19 AS total, p.param20 AS done
    FROM pg_catalog.unnest(ARRAY['VACUUM', 'ANALYZE', 'CREATE INDEX', 'CLUSTER']) AS command,
         pg_catalog.pg_stat_get_progress_info(command) AS p, pg_catalog.pg_am AS am
    WHERE am.amname = 'batchivf' AND p.param18 > 0;
GRANT SELECT ON batchivf_progress TO PUBLIC;
COMMENT ON VIEW batchivf_progress IS 'each backend that is building or maintaining a batchivf index';

CREATE FUNCTION batchivf_calibration_queries(index regclass)
    RETURNS TABLE (leaf regclass, queries real[])
    AS 'MODULE_PATHNAME' LANGUAGE c STRICT PARALLEL RESTRICTED ROWS 1;
COMMENT ON FUNCTION batchivf_calibration_queries IS 'the queries that an index keeps from batchivf_calibrate';
