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
