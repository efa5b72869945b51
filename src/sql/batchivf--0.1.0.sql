\echo Use "CREATE EXTENSION batchivf" to load this file. \quit

-- The distance functions and operators on real[].
--
-- A cost is in units of a simple operator, for a few hundred dimensions, and under maxsim
-- for a few dozen vectors a side.

CREATE FUNCTION batchivf_l2_support(internal) RETURNS internal
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION batchivf_cosine_support(internal) RETURNS internal
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION batchivf_ip_support(internal) RETURNS internal
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION batchivf_l2_distance(real[], real[]) RETURNS float8
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 20
    SUPPORT batchivf_l2_support;
CREATE OPERATOR <-> (
    LEFTARG = real[], RIGHTARG = real[], FUNCTION = batchivf_l2_distance, COMMUTATOR = <->);
COMMENT ON OPERATOR <-> (real[], real[]) IS 'Euclidean distance';

CREATE FUNCTION batchivf_cosine_distance(real[], real[]) RETURNS float8
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 20
    SUPPORT batchivf_cosine_support;
CREATE OPERATOR <=> (
    LEFTARG = real[], RIGHTARG = real[], FUNCTION = batchivf_cosine_distance, COMMUTATOR = <=>);
COMMENT ON OPERATOR <=> (real[], real[]) IS 'cosine distance';

CREATE FUNCTION batchivf_ip_distance(real[], real[]) RETURNS float8
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 20
    SUPPORT batchivf_ip_support;
CREATE OPERATOR <#> (
    LEFTARG = real[], RIGHTARG = real[], FUNCTION = batchivf_ip_distance, COMMUTATOR = <#>);
COMMENT ON OPERATOR <#> (real[], real[]) IS 'negated inner product';

CREATE FUNCTION batchivf_maxsim_distance(real[], real[]) RETURNS float8
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE OPERATOR <@#> (
    LEFTARG = real[], RIGHTARG = real[], FUNCTION = batchivf_maxsim_distance);
COMMENT ON OPERATOR <@#> (real[], real[]) IS 'negated MaxSim of two multivectors';

-- Other arrays on the right.  The planner inlines these, so a constant is converted once and
-- an index needs only the operator above.  Each type has its own operator, because one that
-- could be cast to several of the others would be ambiguous.
DO $do$
DECLARE
    metric text;
    symbol text;
    other text;
BEGIN
    FOREACH other IN ARRAY '{float8[], numeric[], int2[], int4[], int8[]}'::text[] LOOP
        EXECUTE pg_catalog.format($$
            CREATE FUNCTION batchivf_real_array(%s) RETURNS real[]
                AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 20
            $$, other);
        FOR metric, symbol IN
            VALUES ('l2', '<->'), ('cosine', '<=>'), ('ip', '<#>'), ('maxsim', '<@#>')
        LOOP
            EXECUTE pg_catalog.format($$
                CREATE FUNCTION batchivf_%1$s_distance(real[], %3$s) RETURNS float8
                    IMMUTABLE STRICT PARALLEL SAFE COST 40
                    RETURN $1 %2$s batchivf_real_array($2);
                CREATE OPERATOR %2$s (
                    LEFTARG = real[], RIGHTARG = %3$s, FUNCTION = batchivf_%1$s_distance)
                $$, metric, symbol, other);
        END LOOP;
    END LOOP;
END
$do$;

-- The access method.

CREATE FUNCTION batchivf_handler(internal) RETURNS index_am_handler
    AS 'MODULE_PATHNAME' LANGUAGE c;
CREATE ACCESS METHOD batchivf TYPE INDEX HANDLER batchivf_handler;
COMMENT ON ACCESS METHOD batchivf IS 'IVF index that searches a batch of vectors in one scan';

-- The operator classes on real[].  None is the default: the metric is always named.

CREATE OPERATOR CLASS array_l2_ops FOR TYPE real[] USING batchivf AS
    OPERATOR 1 <-> (real[], real[]) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 batchivf_l2_distance(real[], real[]);

CREATE OPERATOR CLASS array_cosine_ops FOR TYPE real[] USING batchivf AS
    OPERATOR 1 <=> (real[], real[]) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 batchivf_cosine_distance(real[], real[]);

CREATE OPERATOR CLASS array_ip_ops FOR TYPE real[] USING batchivf AS
    OPERATOR 1 <#> (real[], real[]) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 batchivf_ip_distance(real[], real[]);

CREATE OPERATOR CLASS array_maxsim_ops FOR TYPE real[] USING batchivf AS
    OPERATOR 1 <@#> (real[], real[]) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 batchivf_maxsim_distance(real[], real[]);

-- The batch search, and the measure of its recall.
--
-- Both run a filter of the caller's, which may be anything, so neither is parallel safe.

CREATE FUNCTION batchivf_search_support(internal) RETURNS internal
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION batchivf_search(
    rel anyelement,
    col name,
    queries anycompatible,
    k bigint DEFAULT 10,
    filter text DEFAULT NULL,
    params text[] DEFAULT NULL,
    metric text DEFAULT NULL,
    recall float8 DEFAULT NULL,
    probes int DEFAULT NULL,
    min_probes int DEFAULT NULL,
    max_probes int DEFAULT NULL,
    refine float8 DEFAULT NULL,
    min_distance float8 DEFAULT NULL,
    max_distance float8 DEFAULT NULL,
    exact bool DEFAULT NULL,
    skip_unindexed bool DEFAULT NULL,
    filter_strategy text DEFAULT NULL,
    options jsonb DEFAULT NULL)
RETURNS TABLE (query_index int, rank int, distance float8, item anyelement)
    AS 'MODULE_PATHNAME' LANGUAGE c STABLE COST 1000 SUPPORT batchivf_search_support;
COMMENT ON FUNCTION batchivf_search IS 'the nearest rows of each of a batch of vectors';

CREATE FUNCTION batchivf_recall(
    index regclass,
    queries anycompatible DEFAULT NULL,
    k bigint DEFAULT 10,
    filter text DEFAULT NULL,
    params text[] DEFAULT NULL,
    recall float8 DEFAULT NULL,
    probes int DEFAULT NULL,
    min_probes int DEFAULT NULL,
    max_probes int DEFAULT NULL,
    refine float8 DEFAULT NULL,
    min_distance float8 DEFAULT NULL,
    max_distance float8 DEFAULT NULL,
    filter_strategy text DEFAULT NULL,
    options jsonb DEFAULT NULL,
    OUT mean_recall float8,
    OUT p05_recall float8,
    OUT search_ms float8,
    OUT exact_ms float8)
    AS 'MODULE_PATHNAME' LANGUAGE c VOLATILE;
COMMENT ON FUNCTION batchivf_recall IS 'the recall and time of searches, against exact search';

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
