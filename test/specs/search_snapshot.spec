# A search sees one snapshot for the whole statement, and its own transaction's writes.

setup
{
    CREATE TABLE items (id int, v real[]);
    INSERT INTO items SELECT i, ARRAY[i, i] FROM generate_series(1, 1000) i;
    CREATE INDEX ON items USING batchivf (v array_l2_ops);
    CREATE TABLE picks (id int, best int);
    INSERT INTO picks VALUES (5, NULL);
    CREATE VIEW nearest AS
    SELECT s AS strategy, array_agg((item).id ORDER BY rank) AS ids
    FROM unnest(ARRAY['exact', 'mask', 'recheck']) s,
         batchivf_search(NULL::items, 'v', ARRAY[0, 0], 3, 'id <> 2', filter_strategy => s)
    GROUP BY s ORDER BY s;
}

teardown { DROP TABLE items, picks CASCADE; }

session reader
setup { SET batchivf.probes = 1000; SET batchivf.refine = 1000; }
step read_committed { BEGIN ISOLATION LEVEL READ COMMITTED; }
step repeatable_read { BEGIN ISOLATION LEVEL REPEATABLE READ; }
step search { TABLE nearest; }
step own_write { UPDATE items SET v = ARRAY[0.5, 0.5] WHERE id = 900; }
step open_cursor
{
    SET LOCAL batchivf.batch_memory = '64kB';
    DECLARE found CURSOR FOR
    SELECT query_index, (item).id
    FROM batchivf_search(NULL::items, 'v', array_fill(0, ARRAY[300, 2]), 1);
    FETCH 1 FROM found;
}
step last_micro_batch { MOVE 298 IN found; FETCH ALL FROM found; }
step search_with_pause
{
    SELECT query_index, (item).id
    FROM batchivf_search(NULL::items, 'v', ARRAY[0, 0], 3,
                         '(SELECT pg_advisory_xact_lock(1)::text = '''')');
}
step update_from_join
{
    UPDATE picks SET best = (item).id
    FROM batchivf_search(NULL::items, 'v', ARRAY[0, 0], 1) RETURNING id, best;
}
step update_from_lateral
{
    UPDATE picks SET best = n.id
    FROM picks p, LATERAL (SELECT id FROM items ORDER BY v <-> ARRAY[p.id, p.id] LIMIT 1) n
    RETURNING picks.id, picks.best;
}
step reader_commit { COMMIT; }

session writer
step writer_begin { BEGIN; SELECT pg_advisory_xact_lock(1); }
step write { DELETE FROM items WHERE id = 1; INSERT INTO items VALUES (0, ARRAY[0, 0]); }
step touch_pick { UPDATE picks SET id = 6; }
step writer_commit { COMMIT; }
step vacuum { VACUUM items; }

permutation read_committed writer_begin write search writer_commit search own_write search reader_commit
permutation repeatable_read search write vacuum search own_write search reader_commit search
permutation read_committed open_cursor write own_write vacuum last_micro_batch reader_commit
permutation writer_begin write search_with_pause writer_commit
permutation writer_begin touch_pick update_from_join writer_commit
permutation writer_begin touch_pick update_from_lateral writer_commit
