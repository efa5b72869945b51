/*
 * shard_run.h
 *	  Hands micro-batches to shards, and reads what they return.
 */
#ifndef BATCHIVF_SHARD_RUN_H
#define BATCHIVF_SHARD_RUN_H

#include "executor/scan_node.h"

typedef struct ShardRun ShardRun;

/* "plan" is the started shard_plan_append of these shards. */
extern ShardRun *shard_run_begin(List *shards, Metric metric, PlanState *plan);

/* How many of these queries, at least one, can go in one request. */
extern int shard_run_batch_size(const Vectors *queries, int count);

/*
 * Call before the plan is started, or started again, for the micro-batch.  "only"
 * numbers the shards to ask, from 0, or is NULL for all; it must outlast the rows.
 * For a statement that takes no queries, the batch has none, and rows are of query 0.
 */
extern void shard_run_set_batch(ShardRun *run, const MicroBatch *batch, const Bitmapset *only);

/*
 * If this row of the plan is from a shard, describe it in the channel as a local
 * scan would, and return the shard's number; else -1.
 */
extern int shard_run_read_row(const ShardRun *run, TupleTableSlot *row, BatchChannel *channel);

#endif
