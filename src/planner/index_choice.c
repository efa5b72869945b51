/*
 * index_choice.c
 *	  Chooses from the planner's list of indexes, which has only the valid ones
 *	  and knows which partial indexes the conditions imply.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_class.h"
#include "commands/defrem.h"
#include "optimizer/paths.h"
#include "utils/syscache.h"

#include "index/describe.h"
#include "planner/index_choice.h"
#include "planner/index_conditions.h"
#include "types/space.h"

Oid
index_choice_method(void)
{
	return get_index_am_oid("batchivf", true);
}

bool
index_choice_exists(Oid table)
{
	Relation relation = table_open(table, AccessShareLock);
	List *indexes = RelationGetIndexList(relation);
	Oid method = indexes != NIL ? index_choice_method() : InvalidOid;
	bool found = false;
	ListCell *cell;

	table_close(relation, NoLock);
	foreach (cell, indexes)
	{
		HeapTuple row = SearchSysCache1(RELOID, ObjectIdGetDatum(lfirst_oid(cell)));

		if (!HeapTupleIsValid(row))
			continue;
		found |= ((Form_pg_class) GETSTRUCT(row))->relam == method;
		ReleaseSysCache(row);
	}
	return found;
}

bool
index_choice_is_possible(PlannerInfo *root, const RelOptInfo *rel)
{
	return rel->indexlist != NIL && index_choice_exists(root->simple_rte_array[rel->relid]->relid);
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

/* How many of the index's key columns the conditions fix, and how many others it can test. */
static void
count_conditions(RelOptInfo *rel, IndexOptInfo *index, int *keys, int *others)
{
	List *conditions = index_conditions_match(NULL, rel, index->indexoid, NULL);
	Bitmapset *fixed = NULL;
	ListCell *cell;

	*others = 0;
	foreach (cell, conditions)
	{
		int column = ((IndexCondition *) lfirst(cell))->column;

		if (column != ANY_INCLUDED && column < index->nkeycolumns)
			fixed = bms_add_member(fixed, column);
		else
			(*others)++;
	}
	*keys = bms_num_members(fixed);
}

/*
 * Of several indexes, the better one has more of its keys fixed; then it is trained, tests more
 * conditions, has fewer rows, and has fewer columns.
 */
static bool
is_better(RelOptInfo *rel, IndexOptInfo *index, IndexOptInfo *other)
{
	int keys[2];
	int tests[2];

	count_conditions(rel, index, &keys[0], &tests[0]);
	count_conditions(rel, other, &keys[1], &tests[1]);
	if (keys[0] != keys[1])
		return keys[0] > keys[1];
	if (summary_of(index->indexoid).trained != summary_of(other->indexoid).trained)
		return summary_of(index->indexoid).trained;
	if (tests[0] != tests[1])
		return tests[0] > tests[1];
	return index->tuples != other->tuples ? index->tuples < other->tuples
										  : index->ncolumns < other->ncolumns;
}

IndexChoice
index_choose(RelOptInfo *rel, Expr *vector, Metric metric, Oid only)
{
	Oid method = index_choice_method();
	IndexChoice choice = {.reason = NO_INDEX_ON_COLUMN};
	IndexOptInfo *best = NULL;
	ListCell *cell;

	foreach (cell, rel->indexlist)
	{
		IndexOptInfo *index = lfirst(cell);

		if (index->hypothetical ||
			!match_index_to_operand((Node *) vector, index->nkeycolumns - 1, index) ||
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
		else if (best == NULL || is_better(rel, index, best))
			best = index;
	}
	if (best != NULL)
	{
		IndexSummary summary = summary_of(best->indexoid);

		choice.index = best->indexoid;
		choice.trained = summary.trained;
		choice.has_vectors = summary.has_vectors;
	}
	return choice;
}
