/*
 * shard_run.h
 *	  Hands a call's micro-batches to its shards, and reads what they return.
 */
#ifndef BATCHIVF_SHARD_RUN_H
#define BATCHIVF_SHARD_RUN_H

#include "executor/scan_node.h"

typedef struct ShardRun ShardRun;

/* "plan" is the started plan of a query that has shards. */
extern ShardRun *shard_run_begin(List *shards, Metric metric, PlanState *plan);

/* How many of these queries, at least one, can go in one request. */
extern int shard_run_batch_size(const Vectors *queries, int count);

/* Call before the plan is started, or started again, for the micro-batch. */
extern void shard_run_set_batch(ShardRun *run, const MicroBatch *batch, bool new_values);

/* If this row of the plan is from a shard, describe it in the channel as a local scan would. */
extern void shard_run_read_row(const ShardRun *run, TupleTableSlot *row, BatchChannel *channel);

#endif
