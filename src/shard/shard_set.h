/*
 * shard_set.h
 *	  Answers a plain-SQL query from all the shards of a table at once.
 */
#ifndef BATCHIVF_SHARD_SET_H
#define BATCHIVF_SHARD_SET_H

#include "executor/execPartition.h"

#include "executor/page_node.h"
#include "shard/shard_plan.h"
#include "table/table_search.h"

typedef enum ShardAbility
{
	SHARD_UNCHECKED,
	SHARD_CAN_SEARCH,
	SHARD_CANNOT_SEARCH
} ShardAbility;

/* One foreign table.  The shard's fields and then the distance are the node's scan tuple. */
typedef struct ShardMember
{
	ScanState *node;
	const SteppedScan *steps; /* the same node */
	ScanPlan plan;
	Shard shard;
	int vector_field;			  /* from 0 */
	PartitionPruneState *pruning; /* of the Append above, if that prunes for each query */
	int subplan;				  /* the node's place in that Append */

	/* The rest is the set's. */
	int number;
	ShardAbility ability;
	TupleTableSlot *payload;
	ExprState *distance;
	int64 queries;
	int64 calls[SHARD_STATEMENTS];
} ShardMember;

typedef struct ShardSet ShardSet;

/* "members" are all scans of one query level, and have been started. */
extern ShardSet *shard_set_begin(List *members);
extern void shard_set_rescan(ShardSet *set, const Bitmapset *changed);
extern void shard_set_end(ShardSet *set);

/* What the shards are asked for under the settings of the moment. */
extern ShardRequest shard_set_request(const ScanPlan *plan);

/*
 * Rows of all the members, among which are those that the current query needs
 * of this one; valid until the next rescan.  NULL if it must run its ordinary plan.
 */
extern const Answer *shard_set_answer(ShardSet *set, const ShardMember *member);

/* Put one of the member's rows in its scan slot, and test the node's conditions on it. */
extern bool shard_set_load(ShardMember *member, const Answer *answer, const Neighbor *row);

#endif
