/*
 * hashed_subplans.c
 *	  Keeps a hashed subquery's table in step with the parameters that it reads.
 */
#include "postgres.h"

#include "executor/executor.h"

#include "table/hashed_subplans.h"

typedef struct StaleTable
{
	SubPlanState *subplan;
	bool was_marked; /* on entry, for another user */
} StaleTable;

static bool
is_listed(const List *stale, const SubPlanState *subplan)
{
	ListCell *cell;

	foreach (cell, stale)
		if (((StaleTable *) lfirst(cell))->subplan == subplan)
			return true;
	return false;
}

void
subplans_note_change(List **stale, List *subplans, Bitmapset *params)
{
	ListCell *cell;

	foreach (cell, subplans)
	{
		SubPlanState *subplan = lfirst(cell);
		PlanState *plan = subplan->planstate;
		MemoryContext caller = MemoryContextSwitchTo(plan->state->es_query_cxt);

		UpdateChangedParamSet(plan, params);
		if (subplan->subplan->useHashTable && bms_overlap(plan->plan->extParam, params) &&
			!is_listed(*stale, subplan))
		{
			StaleTable *table = palloc(sizeof(StaleTable));

			*table = (StaleTable){subplan, false};
			*stale = lappend(*stale, table);
		}
		MemoryContextSwitchTo(caller);
	}
}

void
subplans_enter(List *stale)
{
	ListCell *cell;

	foreach (cell, stale)
	{
		StaleTable *table = lfirst(cell);
		PlanState *plan = table->subplan->planstate;
		MemoryContext caller = MemoryContextSwitchTo(plan->state->es_query_cxt);

		table->was_marked = plan->chgParam != NULL;
		if (!table->was_marked)
			UpdateChangedParamSet(plan, plan->plan->extParam);
		MemoryContextSwitchTo(caller);
	}
}

/* A mark that was not used is taken back, or another user would rebuild its table for each row. */
void
subplans_leave(List **stale)
{
	ListCell *cell;

	foreach (cell, *stale)
	{
		StaleTable *table = lfirst(cell);
		PlanState *plan = table->subplan->planstate;

		if (plan->chgParam == NULL)
		{
			*stale = foreach_delete_current(*stale, cell);
			pfree(table);
		}
		else if (!table->was_marked)
		{
			bms_free(plan->chgParam);
			plan->chgParam = NULL;
		}
	}
}

/* Stands in for a scan's compiled conditions. */
typedef struct WatchedQuals
{
	ExprState state;
	ExprState *quals;
	List *subplans; /* the hashed SubPlanStates that a row must match */
	bool *is_spent;
} WatchedQuals;

static Datum
test_and_watch(ExprState *state, ExprContext *context, bool *isnull)
{
	WatchedQuals *watched = (WatchedQuals *) state;
	Datum passes = ExecEvalExpr(watched->quals, context, isnull);
	ListCell *cell;

	foreach (cell, watched->subplans)
	{
		const SubPlanState *subplan = lfirst(cell);

		if (!subplan->havehashrows && !subplan->havenullrows && subplan->hashtable != NULL &&
			subplan->planstate->chgParam == NULL)
			*watched->is_spent = true;
	}
	return *watched->is_spent ? BoolGetDatum(true) : passes;
}

static bool
must_match(const List *quals, const SubPlan *subplan)
{
	ListCell *cell;

	foreach (cell, quals)
	{
		const BooleanTest *test = lfirst(cell);

		if (lfirst(cell) == subplan || (IsA(test, BooleanTest) && test->booltesttype == IS_TRUE &&
										(const SubPlan *) test->arg == subplan))
			return true;
	}
	return false;
}

void
subplans_watch_for_empty(PlanState *scan, bool *is_spent)
{
	WatchedQuals *watched;
	List *subplans = NIL;
	ListCell *cell;

	foreach (cell, scan->subPlan)
	{
		const SubPlan *subplan = lfirst_node(SubPlanState, cell)->subplan;

		if (subplan->useHashTable && must_match(scan->plan->qual, subplan))
			subplans = lappend(subplans, lfirst(cell));
	}
	if (subplans == NIL)
		return;

	watched = palloc(sizeof(WatchedQuals));
	*watched = (WatchedQuals){*scan->qual, scan->qual, subplans, is_spent};
	watched->state.evalfunc = test_and_watch;
	scan->qual = &watched->state;
}
