/*
 * subquery_read_ahead.c
 *	  Plans BatchIvfReadAhead for correlated subqueries that hold a search.
 *
 * The node must return each row just before the subquery is evaluated for it.
 * Where a join or an aggregate evaluates it on the rows of one input, the node
 * goes on that input.  Where a path evaluates it on its own rows, the node goes
 * above that path and takes over its target list, and its conditions from the
 * first such subquery on.  So everything is evaluated in the same order as before.
 *
 * A subquery's plan is finished by now, so its scans are told in their plan nodes.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/planmain.h"
#include "optimizer/tlist.h"

#include "executor/node.h"
#include "executor/read_ahead.h"
#include "executor/scan_node.h"
#include "planner/join_read_ahead.h"
#include "planner/path_walk.h"
#include "planner/upper_paths.h"

/* A subquery whose plan has scans that nothing batches yet. */
typedef struct Subquery
{
	int plan_id;
	List *scans;   /* CustomScans */
	List *certain; /* those that run whenever it does */
	int self;	   /* as in FeedPlan; -1 until a node feeds it */
} Subquery;

/* A place where one is evaluated. */
typedef struct Use
{
	Subquery *subquery;
	SubPlan *call;
	List *guard;   /* it is evaluated only for rows that pass these conditions */
	bool doubtful; /* and perhaps not for all of those */
	bool in_aggregate;
} Use;

typedef struct UseFinder
{
	List *subqueries;
	List *computed; /* expressions that a lower node has evaluated */
	Use place;		/* what holds where the walk is */
	List *uses;
} UseFinder;

/* The custom_private of the node's path. */
typedef struct Placement
{
	List *subqueries;
	List *uses; /* by the node above; NIL if this one takes over from its input */
	RowDemand demand;
} Placement;

static void
find_scans(PlannerInfo *root, Plan *plan, bool certain, Subquery *subquery)
{
	List *children;
	ListCell *cell;
	ScanPlan scan;

	check_stack_depth();
	if (plan == NULL)
		return;
	foreach (cell, plan->initPlan)
		find_scans(root, planner_subplan_get_plan(root, lfirst_node(SubPlan, cell)), false,
				   subquery);
	if (IsA(plan, CustomScan) && has_scan_plan(((CustomScan *) plan)->methods->CustomName))
	{
		scan_plan_load((CustomScan *) plan, &scan);
		if (scan.facts.batching == BATCHING_NO_JOIN)
			subquery->scans = lappend(subquery->scans, plan);
		if (certain)
			subquery->certain = lappend(subquery->certain, plan);
		return;
	}
	children = plan_children(plan);
	foreach (cell, children)
		find_scans(root, lfirst(cell), certain, subquery);
}

static List *
find_subqueries(PlannerInfo *root)
{
	List *subqueries = NIL;
	ListCell *plan;
	ListCell *level;

	forboth (plan, root->glob->subplans, level, root->glob->subroots)
	{
		PlannerInfo *subroot = lfirst(level);
		Subquery *subquery;

		if (subroot == NULL || subroot->parent_root != root)
			continue;
		subquery = palloc0(sizeof(Subquery));
		subquery->plan_id = foreach_current_index(plan) + 1;
		subquery->self = -1;
		find_scans(root, lfirst(plan), true, subquery);
		if (subquery->scans == NIL)
			continue;
		if (!ahead_runs_every_scan(subroot))
			subquery->certain = NIL;
		subqueries = lappend(subqueries, subquery);
	}
	return subqueries;
}

/* From here on the walk is in an expression that is evaluated only if the condition holds. */
static void
add_guard(UseFinder *finder, Expr *condition)
{
	Node *node = (Node *) condition;

	/* A later condition may be safe only for rows that an earlier one lets through. */
	finder->place.doubtful |= contain_subplans(node) || contain_volatile_functions(node) ||
							  scan_plan_add_params(NULL, node) != NULL;
	if (!finder->place.doubtful)
		finder->place.guard = lappend(list_copy(finder->place.guard), condition);
}

static Expr *
make_boolean_test(Expr *condition, BoolTestType type)
{
	BooleanTest *test = makeNode(BooleanTest);

	test->arg = condition;
	test->booltesttype = type;
	test->location = -1;
	return (Expr *) test;
}

static Expr *
make_is_null(Expr *value)
{
	NullTest *test = makeNode(NullTest);

	test->arg = value;
	test->nulltesttype = IS_NULL;
	test->location = -1;
	return (Expr *) test;
}

static void
note_use(UseFinder *finder, SubPlan *call)
{
	ListCell *cell;

	foreach (cell, finder->uses)
		if (((Use *) lfirst(cell))->call->plan_id == call->plan_id)
			return;
	foreach (cell, finder->subqueries)
		if (((Subquery *) lfirst(cell))->plan_id == call->plan_id && call->parParam != NIL)
		{
			Use *use = memcpy(palloc(sizeof(Use)), &finder->place, sizeof(Use));

			use->subquery = lfirst(cell);
			use->call = call;
			finder->uses = lappend(finder->uses, use);
		}
}

/* An outer join marks a placeholder, which is then no longer equal to the one below. */
static bool
is_computed(const UseFinder *finder, Node *node)
{
	ListCell *cell;

	foreach (cell, finder->computed)
		if (IsA(node, PlaceHolderVar) && IsA(lfirst(cell), PlaceHolderVar)
				? ((PlaceHolderVar *) node)->phid == lfirst_node(PlaceHolderVar, cell)->phid
				: equal(node, lfirst(cell)))
			return true;
	return false;
}

static bool find_uses(Node *node, void *arg);

static void
find_uses_in_case(const CaseExpr *choice, UseFinder *finder)
{
	ListCell *cell;

	find_uses((Node *) choice->arg, finder);
	finder->place.doubtful |= choice->arg != NULL;
	foreach (cell, choice->args)
	{
		CaseWhen *branch = lfirst(cell);
		Use before = finder->place;

		find_uses((Node *) branch->expr, finder);
		add_guard(finder, branch->expr);
		find_uses((Node *) branch->result, finder);
		finder->place = before;
		add_guard(finder, make_boolean_test(branch->expr, IS_NOT_TRUE));
	}
	find_uses((Node *) choice->defresult, finder);
}

static bool
find_uses(Node *node, void *arg)
{
	UseFinder *finder = arg;
	Use before = finder->place;
	ListCell *cell;

	if (node == NULL || is_computed(finder, node))
		return false;
	if (IsA(node, RestrictInfo))
		find_uses((Node *) ((RestrictInfo *) node)->clause, finder);
	else if (IsA(node, CaseExpr))
		find_uses_in_case((CaseExpr *) node, finder);
	else if (IsA(node, CoalesceExpr))
		foreach (cell, ((CoalesceExpr *) node)->args)
		{
			find_uses(lfirst(cell), finder);
			add_guard(finder, make_is_null(lfirst(cell)));
		}
	else if (is_andclause(node) || is_orclause(node))
		foreach (cell, ((BoolExpr *) node)->args)
		{
			find_uses(lfirst(cell), finder);
			add_guard(finder, make_boolean_test(lfirst(cell),
												is_orclause(node) ? IS_NOT_TRUE : IS_NOT_FALSE));
		}
	else if (IsA(node, Aggref))
	{
		finder->place = (Use){.in_aggregate = true};
		find_uses((Node *) ((Aggref *) node)->aggfilter, finder);
		if (((Aggref *) node)->aggfilter != NULL)
			add_guard(finder, ((Aggref *) node)->aggfilter);
		find_uses((Node *) ((Aggref *) node)->args, finder);
	}
	else
	{
		if (IsA(node, SubPlan))
			note_use(finder, (SubPlan *) node);
		finder->place.doubtful |= IsA(node, SubPlan) || IsA(node, AlternativeSubPlan) ||
								  IsA(node, RowCompareExpr) || IsA(node, SubscriptingRef);
		expression_tree_walker(node, find_uses, finder);
	}
	finder->place = before;
	return false;
}

/* The Uses in a node's conditions, which are tested in order, and then in its target. */
static List *
uses_in(List *subqueries, List *computed, List *conditions, List *target)
{
	UseFinder finder = {.subqueries = subqueries, .computed = computed};
	ListCell *cell;

	foreach (cell, conditions)
	{
		find_uses(lfirst(cell), &finder);
		add_guard(&finder, lfirst(cell));
	}
	find_uses((Node *) target, &finder);
	return finder.uses;
}

static List *
select_uses(List *uses, bool in_aggregate)
{
	List *selected = NIL;
	ListCell *cell;

	foreach (cell, uses)
		if (((Use *) lfirst(cell))->in_aggregate == in_aggregate)
			selected = lappend(selected, lfirst(cell));
	return selected;
}

/* The expressions that a plan node gets ready-made. */
static List *
inputs_of(Plan *plan)
{
	List *tlist = plan->lefttree != NULL ? plan->lefttree->targetlist : NIL;

	if (plan->righttree != NULL)
		tlist = list_concat_copy(tlist, plan->righttree->targetlist);
	if (IsA(plan, CustomScan))
		tlist = ((CustomScan *) plan)->custom_scan_tlist;
	if (IsA(plan, ForeignScan))
		tlist = ((ForeignScan *) plan)->fdw_scan_tlist;
	return get_tlist_exprs(tlist, true);
}

typedef struct Takeover
{
	List *subqueries;
	List *inputs;  /* of the node that is taken over from */
	List *columns; /* what it is left to return */
} Takeover;

static bool
has_own_use(const Takeover *takeover, Node *node)
{
	return select_uses(uses_in(takeover->subqueries, takeover->inputs, NIL, list_make1(node)),
					   false) != NIL;
}

static bool
find_columns(Node *node, void *arg)
{
	Takeover *takeover = arg;

	if (node == NULL || IsA(node, Const))
		return false;
	if (IsA(node, Var) || IsA(node, Aggref) || IsA(node, GroupingFunc) ||
		list_member(takeover->inputs, node) ||
		(IsA(node, PlaceHolderVar) && !has_own_use(takeover, node)))
	{
		takeover->columns = add_to_flat_tlist(takeover->columns, list_make1(node));
		return false;
	}
	return expression_tree_walker(node, find_columns, takeover);
}

/* Remove and return the conditions from the first that has one of the subqueries. */
static List *
take_conditions(const Takeover *takeover, List **conditions)
{
	int kept = 0;
	List *taken;

	while (kept < list_length(*conditions) && !has_own_use(takeover, list_nth(*conditions, kept)))
		kept++;
	taken = list_copy_tail(*conditions, kept);
	*conditions = list_truncate(list_copy(*conditions), kept);
	return taken;
}

static bool
is_gate(Plan *plan)
{
	return IsA(plan, Result) && ((Result *) plan)->resconstantqual != NULL &&
		   plan->lefttree != NULL && is_projection_capable_plan(plan->lefttree);
}

/* Leave the plan only the columns that "tlist" needs, and return the conditions taken from it. */
static List *
take_over(Plan *plan, List *tlist, List *subqueries)
{
	Takeover takeover = {.subqueries = subqueries};
	Plan *worker = plan;
	List *conditions;

	while (is_gate(worker))
		worker = worker->lefttree;
	takeover.inputs = inputs_of(worker);
	conditions = take_conditions(&takeover, &worker->qual);
	if ((IsA(worker, NestLoop) || IsA(worker, HashJoin) || IsA(worker, MergeJoin)) &&
		((Join *) worker)->jointype == JOIN_INNER)
	{
		conditions = take_conditions(&takeover, &((Join *) worker)->joinqual);
		((Join *) worker)->inner_unique &= conditions == NIL;
	}

	find_columns((Node *) list_make2(tlist, conditions), &takeover);
	for (; plan != worker; plan = plan->lefttree)
		plan->targetlist = copyObject(takeover.columns);
	worker->targetlist = takeover.columns;
	return conditions;
}

static void
tell_scans(PlannerInfo *root, Subquery *subquery, Batching verdict, bool runs_for_every_row)
{
	bool is_first = subquery->self < 0;
	ListCell *cell;

	if (is_first && verdict == BATCHING_ON)
		subquery->self = assign_special_exec_param(root);
	foreach (cell, subquery->scans)
	{
		ScanPlan scan;

		scan_plan_load(lfirst(cell), &scan);
		if (is_first)
		{
			scan.facts.batching = verdict == BATCHING_ON ? ahead_judge_scan(&scan) : verdict;
			scan.facts.read_ahead_param = subquery->self;
			scan.facts.runs_for_every_row = list_member_ptr(subquery->certain, lfirst(cell));
		}
		if (verdict == BATCHING_ON)
			scan.facts.runs_for_every_row &= runs_for_every_row;
		scan_plan_update(&scan.facts, lfirst(cell));
	}
}

static FeedPlan *
plan_feed(PlannerInfo *root, const Use *use, List *input, bool reaches_every_row)
{
	FeedPlan *feed = palloc0(sizeof(FeedPlan));
	ListCell *cell;

	tell_scans(root, use->subquery, BATCHING_ON, reaches_every_row && !use->doubtful);
	feed->is_subquery = true;
	feed->self = use->subquery->self;
	feed->params = use->call->parParam;
	feed->guard = use->guard;
	foreach (cell, use->call->args)
		feed->columns = lappend_int(feed->columns, ahead_find_column(input, lfirst(cell)));
	return feed;
}

static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				 List *children)
{
	Placement *placement = linitial(path->custom_private);
	Plan *input = linitial(children);
	const RowDemand *demand = &placement->demand;
	List *uses = placement->uses;
	List *conditions = NIL;
	List *feeds = NIL;
	bool reaches_every_row;
	Plan *plan;
	ListCell *cell;

	if (uses == NIL)
	{
		conditions = take_over(input, tlist, placement->subqueries);
		uses = uses_in(placement->subqueries, get_tlist_exprs(input->targetlist, true), conditions,
					   tlist);
	}
	reaches_every_row = demand->every_row && (demand->count == NULL || conditions == NIL);
	foreach (cell, uses)
		feeds = lappend(feeds, plan_feed(root, lfirst(cell), input->targetlist, reaches_every_row));
	plan = read_ahead_make_plan(tlist, children, feeds, demand);
	plan->qual = conditions;
	return plan;
}

static const CustomPathMethods path_methods = {"BatchIvfReadAhead", create_plan_node};

static Placement *
placement_of(const Path *path)
{
	const CustomPath *custom = (const CustomPath *) path;

	return IsA(path, CustomPath) && custom->methods == &path_methods
			   ? linitial(custom->custom_private)
			   : NULL;
}

/* EXPLAIN can show a window function only in the node that computes it. */
static void
add_node(PlannerInfo *root, Path **place, const Placement *placement, List *uses)
{
	Path *input = *place;
	bool takes_over = placement->uses == NIL;
	Batching verdict;
	ListCell *cell;

	if (uses == NIL || input->param_info != NULL || ahead_serves_join(input) ||
		contain_window_function((Node *) input->pathtarget->exprs))
		return;
	verdict = ahead_judge_outer_side(root, input, !takes_over || IsA(input, AggPath));
	if (verdict == BATCHING_ON)
		*place = node_make_path(
			input, &path_methods, list_make1(input),
			list_make1(memcpy(palloc(sizeof(Placement)), placement, sizeof(Placement))));
	else
		foreach (cell, uses)
			tell_scans(root, ((Use *) lfirst(cell))->subquery, verdict, false);
}

static void
add_to_input(PlannerInfo *root, Path **place, List *uses, bool every_row)
{
	Placement *existing = placement_of(*place);

	if (existing == NULL || existing->uses == NIL)
		add_node(root, place, &(Placement){.uses = uses, .demand.every_row = every_row}, uses);
}

/*
 * Feed a join's subqueries that read only this input, and return the others.
 * Whether they run depends on the other input, whose columns a guard cannot read.
 */
static List *
add_to_join_input(PlannerInfo *root, Path **place, List *uses)
{
	List *own = NIL;
	ListCell *cell;

	foreach (cell, uses)
	{
		Use *use = lfirst(cell);
		List *vars = pull_var_clause((Node *) use->call->args, PVC_INCLUDE_PLACEHOLDERS);
		List *input = make_tlist_from_pathtarget((*place)->pathtarget);
		bool is_own = true;

		for (int i = 0; i < list_length(vars); i++)
			is_own &= ahead_find_column(input, list_nth(vars, i)) >= 0;
		*use = (Use){.subquery = use->subquery, .call = use->call, .doubtful = true};
		if (is_own)
			own = lappend(own, use);
	}
	add_to_input(root, place, own, false);
	return list_difference_ptr(uses, own);
}

static bool
is_join(const Path *path)
{
	return IsA(path, NestPath) || IsA(path, HashPath) || IsA(path, MergePath);
}

/* Returns the Uses in the join's conditions that neither input can feed. */
static List *
add_to_join(PlannerInfo *root, JoinPath *join, List *subqueries, List *computed)
{
	ParamPathInfo *inner = join->innerjoinpath->param_info;
	List *conditions = list_make2(join->joinrestrictinfo, inner != NULL ? inner->ppi_clauses : NIL);
	List *uses = uses_in(subqueries, computed, NIL, conditions);
	MergePath *merge = (MergePath *) join;

	/* A node on the inner side cannot go back to a marked row. */
	if (IsA(join, MergePath) && !merge->skip_mark_restore && merge->innersortkeys == NIL)
		merge->materialize_inner |= !ExecSupportsMarkRestore(join->innerjoinpath);
	uses = add_to_join_input(root, &join->outerjoinpath, uses);
	if (IsA(join, HashPath) || (IsA(join, MergePath) && merge->innersortkeys != NIL))
		uses = add_to_join_input(root, &join->innerjoinpath, uses);
	return uses;
}

/* The conditions that will be the qual of the path's plan. */
static List *
conditions_of(Path *path)
{
	if (IsA(path, AggPath))
		return ((AggPath *) path)->qual;
	if (IsA(path, GroupPath))
		return ((GroupPath *) path)->qual;
	if (IS_SIMPLE_REL(path->parent) && !IsA(path, CustomPath) && path_children(path) == NIL)
		return path->parent->baserestrictinfo;
	return NIL;
}

static bool
can_be_taken_over(Path *path)
{
	return is_projection_capable_path(path) && !IsA(path, AppendPath) &&
		   !IsA(path, GroupingSetsPath) && !IsA(path, MinMaxAggPath) &&
		   !(IsA(path, AggPath) && ((AggPath *) path)->aggsplit != AGGSPLIT_SIMPLE);
}

static bool
is_steady(Node *limit)
{
	return !contain_subplans(limit) && !contain_volatile_functions(limit);
}

/* What the path asks of its input with this number, given what is asked of the path. */
static RowDemand
demand_on_input(PlannerInfo *root, Path *path, int input, const RowDemand *own)
{
	bool every_row = own->every_row && own->count == NULL;
	LimitPath *limit = (LimitPath *) path;

	if (IsA(path, LimitPath) && limit->limitCount != NULL)
	{
		if (limit->limitOption == LIMIT_OPTION_WITH_TIES || !is_steady(limit->limitCount) ||
			!is_steady(limit->limitOffset))
			return (RowDemand){0};
		return (RowDemand){ahead_reads_every_row(root->parent_root), limit->limitCount,
						   limit->limitOffset};
	}
	if (IsA(path, AppendPath) && own->count != NULL)
		return (RowDemand){false, own->count, own->offset};
	if (IsA(path, SortPath) || (IsA(path, HashPath) && input == 1) ||
		(IsA(path, AggPath) && ((AggPath *) path)->aggstrategy != AGG_SORTED))
		return (RowDemand){.every_row = true};
	return (RowDemand){.every_row = every_row && input == 0 && !IsA(path, MergePath)};
}

/* The inputs of a MergeAppend take turns, and would undo each other's batches. */
static List *
open_inputs(Path *path)
{
	bool is_closed = IsA(path, MergeAppendPath) || IsA(path, GatherPath) ||
					 IsA(path, GatherMergePath) || scan_path_plan(path) != NULL;

	return is_closed ? NIL : path_child_places(path);
}

/* Paths share their inputs, so a node may be met again, under a smaller demand. */
static void
add_nodes(PlannerInfo *root, Path **place, List *subqueries, RowDemand demand)
{
	Path *path = *place;
	List *inputs = open_inputs(path);
	List *computed = NIL;
	List *uses = NIL;
	ListCell *cell;

	check_stack_depth();
	if (placement_of(path) != NULL)
	{
		placement_of(path)->demand.every_row &= demand.every_row;
		return;
	}
	foreach (cell, inputs)
	{
		int input = IsA(path, AppendPath) ? 0 : foreach_current_index(cell);

		add_nodes(root, lfirst(cell), subqueries, demand_on_input(root, path, input, &demand));
		computed = list_concat(computed, (*(Path **) lfirst(cell))->pathtarget->exprs);
	}

	if (is_join(path))
		uses = add_to_join(root, (JoinPath *) path, subqueries, computed);
	uses = list_concat(uses, uses_in(subqueries, computed, NIL,
									 list_make2(conditions_of(path), path->pathtarget->exprs)));
	if (IsA(path, ProjectSetPath) || IsA(path, AggPath))
		add_to_input(root, linitial(inputs), select_uses(uses, IsA(path, AggPath)),
					 demand_on_input(root, path, 0, &demand).every_row);
	if (can_be_taken_over(path))
		add_node(root, place, &(Placement){.subqueries = subqueries, .demand = demand},
				 select_uses(uses, false));
}

void
subquery_add_read_ahead(PlannerInfo *root, RelOptInfo *final)
{
	List *subqueries = find_subqueries(root);
	ListCell *cell;

	foreach (cell, subqueries != NIL ? final->pathlist : NIL)
		add_nodes(root, (Path **) &lfirst(cell), subqueries,
				  (RowDemand){.every_row = ahead_reads_every_row(root)});
}
