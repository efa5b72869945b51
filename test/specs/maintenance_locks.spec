# What maintenance waits for, and what waits for it.

setup
{
    CREATE TABLE items (id int, v real[]) WITH (autovacuum_enabled = off);
    CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops);
    INSERT INTO items SELECT i, ARRAY[sin(i), cos(i * 3)] FROM generate_series(1, 600) i;
}
teardown { DROP TABLE items; }

session writer
step begin_write { BEGIN; INSERT INTO items VALUES (0, ARRAY[5, 5]); DELETE FROM items WHERE id = 1; }
step write_again { INSERT INTO items VALUES (-1, ARRAY[6, 6]); }
step lock_as_vacuum { BEGIN; LOCK items IN SHARE UPDATE EXCLUSIVE MODE; }
step take_snapshot { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM items; }
step commit { COMMIT; }

session owner
step optimize { SELECT batchivf_optimize('items_idx', retrain => true); }
step set_recall { ALTER INDEX items_idx SET (recall = 0.99); }
step verify { SELECT batchivf_check('items_idx'), trained, rows FROM batchivf_info('items_idx'); }
step delete_all { DELETE FROM items; }
step insert_longer { INSERT INTO items VALUES (1, ARRAY[1, 2, 3]); }

# An open writing transaction holds up nothing, and its rows survive the retraining.
permutation begin_write optimize set_recall write_again verify commit verify

# Optimizing takes VACUUM's lock; checking does not.
permutation lock_as_vacuum verify optimize commit

# A learned length stays while any snapshot can see a row that has it.
permutation take_snapshot delete_all insert_longer commit insert_longer verify
