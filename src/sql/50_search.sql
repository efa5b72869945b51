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
