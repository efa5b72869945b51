-- Looking after an index.  Each function checks its caller's rights itself.

CREATE FUNCTION batchivf_info(index regclass)
    RETURNS TABLE (
        index regclass, trained bool, metric text, quantizer text, dimensions int, lists int,
        rows bigint, rows_at_training bigint, unpacked_rows bigint, list_skew float8,
        format_version int, needs_optimize bool, advice text)
    AS 'MODULE_PATHNAME' LANGUAGE c STRICT PARALLEL RESTRICTED ROWS 1;
COMMENT ON FUNCTION batchivf_info IS 'the state of each leaf of a batchivf index';

CREATE FUNCTION batchivf_optimize(index regclass, retrain bool DEFAULT false) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c STRICT;
COMMENT ON FUNCTION batchivf_optimize IS 'train, repack or retrain a batchivf index as needed';

CREATE FUNCTION batchivf_calibrate(index regclass, queries anycompatible) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c;
COMMENT ON FUNCTION batchivf_calibrate IS 'calibrate a batchivf index on real queries';

CREATE FUNCTION batchivf_check(index regclass) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE c STRICT;
COMMENT ON FUNCTION batchivf_check IS 'raise an error if a batchivf index is damaged';

CREATE FUNCTION batchivf_prewarm(index regclass) RETURNS bigint
    AS 'MODULE_PATHNAME' LANGUAGE c STRICT PARALLEL RESTRICTED;
COMMENT ON FUNCTION batchivf_prewarm IS 'load the pages and the model of a batchivf index';
