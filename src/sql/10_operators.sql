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
