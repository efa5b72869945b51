# Each transaction searches, and then changes what the other one would have found.
# Under SERIALIZABLE one of them must fail.

setup
{
    CREATE TABLE items (id int PRIMARY KEY, ok bool, v real[]) WITH (fillfactor = 50);
    INSERT INTO items SELECT i, i % 100 <> 0, ARRAY[i, i] FROM generate_series(1, 1000) i;
    CREATE INDEX ON items USING batchivf (v array_l2_ops);
    ANALYZE items;
}

teardown { DROP TABLE items; }

session a
setup { SET batchivf.filter_strategy = recheck; SET batchivf.refine = 1000; BEGIN ISOLATION LEVEL SERIALIZABLE; }
step a_search { SELECT (item).id FROM batchivf_search(NULL::items, 'v', ARRAY[99.9, 99.9], 1, 'ok'); }
step a_insert { INSERT INTO items VALUES (-1, true, ARRAY[899.9, 899.9]); }
step a_update { UPDATE items SET ok = true WHERE id = 900; }
step a_commit { COMMIT; }

session b
setup { SET batchivf.filter_strategy = recheck; SET batchivf.refine = 1000; BEGIN ISOLATION LEVEL SERIALIZABLE; }
step b_search { SELECT id FROM items WHERE ok ORDER BY v <-> ARRAY[899.9, 899.9] LIMIT 1; }
step b_insert { INSERT INTO items VALUES (-2, true, ARRAY[99.9, 99.9]); }
step b_update { UPDATE items SET ok = true WHERE id = 100; }
step b_commit { COMMIT; }

permutation a_search b_search a_insert b_insert a_commit b_commit
permutation a_search b_search a_update b_update a_commit b_commit
permutation a_insert b_insert a_search b_search a_commit b_commit
