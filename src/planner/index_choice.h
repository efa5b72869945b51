/*
 * index_choice.h
 *	  Which of a table's indexes serves a search, and which other vector
 *	  indexes it has.
 */
#ifndef BATCHIVF_INDEX_CHOICE_H
#define BATCHIVF_INDEX_CHOICE_H

#include "nodes/pathnodes.h"

#include "table/scan_plan.h"

typedef struct IndexChoice
{
	Oid index; /* or InvalidOid */
	bool trained;
	bool has_vectors;

	/* With no index: why, and a vector index on the same values that a user might expect. */
	NoIndexReason reason;
	Oid passed_over;
	bool other_method; /* that one is pgvector's */
} IndexChoice;

extern Oid index_choice_method(void);		/* the batchivf access method, or InvalidOid */
extern bool index_choice_exists(Oid table); /* has it a batchivf index? */
extern bool index_choice_is_possible(PlannerInfo *root, const RelOptInfo *rel); /* the same */
extern Metric index_choice_metric(Oid index);
extern Oid index_choice_type(Oid index); /* of its vectors */

/* "vector" is in terms of the relation.  If "only" is valid, no other index is chosen. */
extern IndexChoice index_choose(RelOptInfo *rel, Expr *vector, Metric metric, Oid only);

#endif
