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
