\echo Use "CREATE EXTENSION batchivf_pgvector CASCADE" to load this file. \quit

-- The three extensions may be in three schemas.  From here to the script's end, a bare name is
-- pgvector's, and nothing in the other two schemas can stand in for it.
SELECT pg_catalog.set_config(
    'search_path', pg_catalog.format('%s, pg_temp', extnamespace::pg_catalog.regnamespace), true)
FROM pg_catalog.pg_extension WHERE extname OPERATOR(pg_catalog.=) 'vector';

-- MaxSim on vector[], and the operators between pgvector's types and arrays.

CREATE FUNCTION @extschema@.batchivf_maxsim_distance(vector[], vector[]) RETURNS float8
    AS 'MODULE_PATHNAME', 'batchivf_vector_maxsim_distance'
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE OPERATOR @extschema@.<@#> (
    LEFTARG = vector[], RIGHTARG = vector[], FUNCTION = @extschema@.batchivf_maxsim_distance);
COMMENT ON OPERATOR @extschema@.<@#> (vector[], vector[]) IS 'negated MaxSim of two multivectors';

-- Every array of numbers casts to float8[] implicitly.
CREATE FUNCTION @extschema@.batchivf_vector_array(float8[]) RETURNS vector[]
    AS 'MODULE_PATHNAME' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 200;
CREATE FUNCTION @extschema@.batchivf_maxsim_distance(vector[], float8[]) RETURNS float8
    IMMUTABLE STRICT PARALLEL SAFE COST 2200
    RETURN $1 OPERATOR(@extschema@.<@#>) @extschema@.batchivf_vector_array($2);
CREATE OPERATOR @extschema@.<@#> (
    LEFTARG = vector[], RIGHTARG = float8[], FUNCTION = @extschema@.batchivf_maxsim_distance);

-- The support functions rewrite each of these as the operator of the column's type; the bodies
-- serve where there is no column.
--
-- vector casts implicitly to real[] and to halfvec, so it needs an exact match for each array
-- type.  halfvec must have only float8[]: with real[], halfvec <-> vector would be ambiguous.
DO $do$
DECLARE
    core text := (SELECT extnamespace::regnamespace::text FROM pg_catalog.pg_extension
                  WHERE extname OPERATOR(pg_catalog.=) 'batchivf');
    metric text;
    symbol text;
    own text;
    other text;
BEGIN
    FOR metric, symbol, own, other IN
        SELECT *
        FROM (VALUES ('l2', '<->'), ('cosine', '<=>'), ('ip', '<#>')) metrics,
             (VALUES ('vector', 'real[]'), ('vector', 'float8[]'), ('vector', 'numeric[]'),
                     ('vector', 'int2[]'), ('vector', 'int4[]'), ('vector', 'int8[]'),
                     ('halfvec', 'float8[]')) pairs
    LOOP
        EXECUTE pg_catalog.format($$
            CREATE FUNCTION @extschema@.batchivf_%1$s_distance(%3$s, %4$s) RETURNS float8
                IMMUTABLE STRICT PARALLEL SAFE COST 40 SUPPORT %5$s.batchivf_%1$s_support
                RETURN $1 %2$s $2::float8[]::%3$s;
            CREATE FUNCTION @extschema@.batchivf_%1$s_distance(%4$s, %3$s) RETURNS float8
                IMMUTABLE STRICT PARALLEL SAFE COST 40 SUPPORT %5$s.batchivf_%1$s_support
                RETURN $1::float8[]::%3$s %2$s $2;
            CREATE OPERATOR @extschema@.%2$s (
                LEFTARG = %3$s, RIGHTARG = %4$s, FUNCTION = @extschema@.batchivf_%1$s_distance);
            CREATE OPERATOR @extschema@.%2$s (
                LEFTARG = %4$s, RIGHTARG = %3$s, FUNCTION = @extschema@.batchivf_%1$s_distance)
            $$, metric, symbol, own, other, core);
    END LOOP;
END
$do$;

-- The operator classes on pgvector's types, over pgvector's own operators.

CREATE OPERATOR CLASS @extschema@.vector_l2_ops FOR TYPE vector USING batchivf AS
    OPERATOR 1 <-> (vector, vector) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 l2_distance(vector, vector);

CREATE OPERATOR CLASS @extschema@.vector_cosine_ops FOR TYPE vector USING batchivf AS
    OPERATOR 1 <=> (vector, vector) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 cosine_distance(vector, vector);

CREATE OPERATOR CLASS @extschema@.vector_ip_ops FOR TYPE vector USING batchivf AS
    OPERATOR 1 <#> (vector, vector) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 vector_negative_inner_product(vector, vector);

CREATE OPERATOR CLASS @extschema@.halfvec_l2_ops FOR TYPE halfvec USING batchivf AS
    OPERATOR 1 <-> (halfvec, halfvec) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 l2_distance(halfvec, halfvec);

CREATE OPERATOR CLASS @extschema@.halfvec_cosine_ops FOR TYPE halfvec USING batchivf AS
    OPERATOR 1 <=> (halfvec, halfvec) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 cosine_distance(halfvec, halfvec);

CREATE OPERATOR CLASS @extschema@.halfvec_ip_ops FOR TYPE halfvec USING batchivf AS
    OPERATOR 1 <#> (halfvec, halfvec) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 halfvec_negative_inner_product(halfvec, halfvec);

CREATE OPERATOR CLASS @extschema@.vector_maxsim_ops FOR TYPE vector[] USING batchivf AS
    OPERATOR 1 @extschema@.<@#> (vector[], vector[]) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 @extschema@.batchivf_maxsim_distance(vector[], vector[]);
