-- The access method.

CREATE FUNCTION batchivf_handler(internal) RETURNS index_am_handler
    AS 'MODULE_PATHNAME' LANGUAGE c;
CREATE ACCESS METHOD batchivf TYPE INDEX HANDLER batchivf_handler;
COMMENT ON ACCESS METHOD batchivf IS 'IVF index that searches a batch of vectors in one scan';
