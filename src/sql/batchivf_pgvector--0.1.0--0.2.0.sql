\echo Use "ALTER EXTENSION batchivf_pgvector UPDATE" to load this file. \quit

-- CREATE EXTENSION runs this too, after the script of 0.1.0.

-- The three extensions may be in three schemas.  From here to the script's end, a bare name is
-- pgvector's, and nothing in the other two schemas can stand in for it.
SELECT pg_catalog.set_config(
    'search_path', pg_catalog.format('%s, pg_temp', extnamespace::pg_catalog.regnamespace), true)
FROM pg_catalog.pg_extension WHERE extname OPERATOR(pg_catalog.=) 'vector';

-- More operator classes over pgvector's own operators.

CREATE OPERATOR CLASS @extschema@.vector_l1_ops FOR TYPE vector USING batchivf AS
    OPERATOR 1 <+> (vector, vector) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 l1_distance(vector, vector);

CREATE OPERATOR CLASS @extschema@.halfvec_l1_ops FOR TYPE halfvec USING batchivf AS
    OPERATOR 1 <+> (halfvec, halfvec) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 l1_distance(halfvec, halfvec);

CREATE OPERATOR CLASS @extschema@.bit_hamming_ops FOR TYPE bit USING batchivf AS
    OPERATOR 1 <~> (bit, bit) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 hamming_distance(bit, bit);

CREATE OPERATOR CLASS @extschema@.bit_jaccard_ops FOR TYPE bit USING batchivf AS
    OPERATOR 1 <%> (bit, bit) FOR ORDER BY pg_catalog.float_ops,
    FUNCTION 1 jaccard_distance(bit, bit);
