# A search must conflict with an insert that has written its row but not yet its index entry.

setup
{
    CREATE FUNCTION held(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS $$BEGIN PERFORM pg_advisory_xact_lock_shared(id); RETURN id; END$$;
    CREATE TABLE items (id int, v real[]);
    CREATE TABLE tally (found int);
    INSERT INTO items VALUES (1, ARRAY[5, 5]);
    CREATE INDEX ON items (held(id));
    CREATE INDEX ON items USING batchivf (v array_l2_ops);
}
teardown { DROP TABLE items, tally; DROP FUNCTION held; }

session writer
setup { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step count { SELECT count(*) FROM tally; }
step insert { INSERT INTO items VALUES (2, ARRAY[0, 0]); }
step writer_commits { COMMIT; }

session reader
setup { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step search
{
    INSERT INTO tally SELECT (item).id
    FROM batchivf_search(NULL::items, 'v', ARRAY[0, 0], k => 1, filter_strategy => 'recheck');
}
step reader_commits { COMMIT; }

session holder
step hold { SELECT FROM pg_advisory_lock(2); }
step release { SELECT FROM pg_advisory_unlock(2); }

permutation hold count insert search release writer_commits reader_commits
