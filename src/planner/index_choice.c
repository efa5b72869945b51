/*
 * index_choice.c
 *	  Chooses from the planner's list of indexes, which has only the valid ones
 *	  and knows which partial indexes the conditions imply.
 */
#include "postgres.h"

#include "access/genam.h"
#include "commands/defrem.h"
#include "optimizer/paths.h"

#include "index/describe.h"
#include "planner/index_choice.h"
#include "types/space.h"

Oid
index_choice_method(void)
{
	return get_index_am_oid("batchivf", true);
}

Metric
index_choice_metric(Oid index)
{
	Relation relation = index_open(index, AccessShareLock);
	Metric metric = space_for_index(relation)->metric;

	index_close(relation, NoLock);
	return metric;
}

Oid
index_choice_type(Oid index)
{
	Relation relation = index_open(index, AccessShareLock);
	Oid type = space_for_index(relation)->type;

	index_close(relation, NoLock);
	return type;
}

/* The planner has locked the index. */
static IndexSummary
summary_of(Oid index)
{
	Relation relation = index_open(index, NoLock);
	IndexSummary summary;

	describe_index(relation, &summary);
	index_close(relation, NoLock);
	return summary;
}

static bool
is_pgvector_method(Oid method)
{
	const char *name = get_am_name(method);

	return name != NULL && (strcmp(name, "hnsw") == 0 || strcmp(name, "ivfflat") == 0);
}

static void
pass_over(IndexChoice *choice, const IndexOptInfo *index, NoIndexReason reason)
{
	if (OidIsValid(choice->passed_over) && reason <= choice->reason)
		return;
	choice->reason = reason;
	choice->passed_over = index->indexoid;
	choice->other_method = reason == NO_INDEX_ON_COLUMN;
}

/* Of several, a trained index is better, and then one with fewer rows. */
IndexChoice
index_choose(RelOptInfo *rel, Expr *vector, Metric metric, Oid only)
{
	Oid method = index_choice_method();
	IndexChoice choice = {.reason = NO_INDEX_ON_COLUMN};
	double fewest = 0;
	ListCell *cell;

	foreach (cell, rel->indexlist)
	{
		IndexOptInfo *index = lfirst(cell);
		IndexSummary summary;

		if (index->hypothetical || !match_index_to_operand((Node *) vector, 0, index) ||
			(OidIsValid(only) && index->indexoid != only))
			continue;
		if (index->relam != method)
		{
			if (is_pgvector_method(index->relam))
				pass_over(&choice, index, NO_INDEX_ON_COLUMN);
		}
		else if (index_choice_metric(index->indexoid) != metric)
			pass_over(&choice, index, NO_INDEX_FOR_METRIC);
		else if (index->indpred != NIL && !index->predOK)
			pass_over(&choice, index, NO_INDEX_FOR_FILTER);
		else
		{
			summary = summary_of(index->indexoid);
			if (!OidIsValid(choice.index) || summary.trained > choice.trained ||
				(summary.trained == choice.trained && index->tuples < fewest))
			{
				choice.index = index->indexoid;
				choice.trained = summary.trained;
				choice.has_vectors = summary.has_vectors;
				fewest = index->tuples;
			}
		}
	}
	return choice;
}
