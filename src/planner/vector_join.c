/*
 * vector_join.c
 *	  Plans a join whose query vectors come from its other side as a kNN join.
 *
 * The table is scanned inside a nested loop, exactly as if it stood in a LATERAL
 * subquery.  The outer row's columns become executor parameters, and the join's
 * clauses become conditions of a stand-in for the table.  The rest of the planner
 * and the executor then see nothing new.
 */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/joininfo.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/restrictinfo.h"
#include "optimizer/tlist.h"

#include "compat.h"
#include "planner/conditions.h"
#include "planner/join_filter.h"
#include "planner/join_shapes.h"
#include "planner/path_walk.h"
#include "planner/scan_path.h"
#include "planner/upper_paths.h"
#include "planner/vector_join.h"

/* Comparing fewer rows than this with a query costs less than a search.  A judgement. */
#define FEWEST_ROWS 100

/* Without statistics, an equality is said to leave fewer rows than this of most tables. */
#define DOUBTFUL_ROWS 5000

/* A search that must return more than this share of the rows saves nothing.  A judgement. */
#define LARGEST_SHARE 0.125

/* In units of cpu_tuple_cost: starting a query, and each row in its shared scan.  Judgements. */
#define QUERY_TUPLES 10
#define PAIR_TUPLES 0.05

/* The most that a search for the nearest rows costs, in the same units. */
#define SEARCH_TUPLES 200

/*
 * What a threshold is taken to keep.  The planner's own guess, a third, is not
 * how they are used.
 */
#define THRESHOLD_SHARE 0.01

/* One join, with the table on its inner side. */
typedef struct VectorJoin
{
	PlannerInfo *root;
	RelOptInfo *joinrel;
	RelOptInfo *outer;
	RelOptInfo *table;
	JoinType jointype;
	JoinPathExtraData *extra;

	List *params;	  /* a PlannerParamItem for each outer value that the scan reads */
	List *conditions; /* the RestrictInfos that the scan takes over, with those parameters */
	List *equalities; /* the originals of those on which the join could hash */
	List *kept;		  /* the RestrictInfos that stay with the join */
	ScanPlan plan;	  /* in terms of the table, not of a partition */
} VectorJoin;

static Node *
param_for(VectorJoin *join, Node *value)
{
	PlannerParamItem *item = NULL;
	Param *param = makeNode(Param);
	ListCell *cell;

	foreach (cell, join->params)
		if (equal(lfirst_node(PlannerParamItem, cell)->item, value))
			item = lfirst(cell);
	if (item == NULL)
	{
		/* The list of all parameters must outlive a genetic search's memory. */
		MemoryContext caller = MemoryContextSwitchTo(join->root->planner_cxt);

		param = generate_new_exec_param(join->root, exprType(value), exprTypmod(value),
										exprCollation(value));
		MemoryContextSwitchTo(caller);
		item = makeNode(PlannerParamItem);
		item->item = copyObject(value);
		item->paramId = param->paramid;
		join->params = lappend(join->params, item);
	}
	*param = (Param){.xpr.type = T_Param,
					 .paramkind = PARAM_EXEC,
					 .paramid = item->paramId,
					 .paramtype = exprType(value),
					 .paramtypmod = exprTypmod(value),
					 .paramcollid = exprCollation(value),
					 .location = -1};
	return (Node *) param;
}

/* The expression as the scan evaluates it: below the join, where none of its row is padding. */
static Node *
below_join(Node *node, void *arg)
{
	VectorJoin *join = arg;
	Var *var;

	if (node == NULL)
		return NULL;
	if (!IsA(node, Var) && !IsA(node, PlaceHolderVar))
		return expression_tree_mutator(node, below_join, join);
	if (bms_is_subset(pull_varnos(join->root, node), join->outer->relids))
		return param_for(join, node);
	if (IsA(node, PlaceHolderVar))
		return below_join((Node *) ((PlaceHolderVar *) node)->phexpr, join);
	var = (Var *) copyObject(node);
	FORGET_OUTER_JOINS(var);
	return (Node *) var;
}

static RestrictInfo *
make_condition(PlannerInfo *root, Node *clause, Index security_level)
{
	bool is_gate = !contain_var_clause(clause) && !contain_volatile_functions(clause);

	root->hasPseudoConstantQuals |= is_gate;
	return MAKE_RESTRICTINFO(root, (Expr *) clause, is_gate, security_level);
}

/* Under an outer join, a WHERE clause must see the padded rows, so it stays above the scan. */
static bool
stays_with_join(const VectorJoin *join, const RestrictInfo *info)
{
	return info->pseudoconstant ||
		   (IS_OUTER_JOIN(join->jointype) && RINFO_IS_PUSHED_DOWN(info, join->joinrel->relids));
}

static void
divide_clauses(VectorJoin *join)
{
	ListCell *cell;

	foreach (cell, join->extra->restrictlist)
	{
		RestrictInfo *info = lfirst(cell);
		Relids table = join->table->relids;

		if (stays_with_join(join, info))
		{
			join->kept = lappend(join->kept, info);
			continue;
		}
		join->conditions = lappend(
			join->conditions, make_condition(join->root, below_join((Node *) info->clause, join),
											 info->security_level));
		if ((OidIsValid(info->hashjoinoperator) || info->mergeopfamilies != NIL) &&
			(bms_equal(info->left_relids, table) || bms_equal(info->right_relids, table)))
			join->equalities = lappend(join->equalities, info);
	}
}

/* A copy of the table, or of one of its partitions, that has the join's clauses as its own. */
static RelOptInfo *
make_stand_in(VectorJoin *join, RelOptInfo *rel)
{
	PlannerInfo *root = join->root;
	RelOptInfo *copy = memcpy(palloc(sizeof(RelOptInfo)), rel, sizeof(RelOptInfo));
	ListCell *cell;

	copy->lateral_relids = copy->direct_lateral_relids = NULL;
	copy->baserestrictinfo = NIL;
	foreach (cell, rel->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);
		Node *clause = below_join((Node *) info->clause, join);

		if (!equal(clause, info->clause))
			info = make_condition(root, clause, info->security_level);
		copy->baserestrictinfo = lappend(copy->baserestrictinfo, info);
	}
	foreach (cell, join->conditions)
	{
		RestrictInfo *info = lfirst(cell);

		if (IS_OTHER_REL(rel))
			info = make_condition(root, path_translate(root, (Node *) info->clause, rel),
								  info->security_level);
		copy->baserestrictinfo = lappend(copy->baserestrictinfo, info);
		copy->baserestrict_min_security =
			Min(copy->baserestrict_min_security, info->security_level);
	}
	copy->rows = clamp_row_est(
		rel->tuples * clauselist_selectivity(root, copy->baserestrictinfo, 0, JOIN_INNER, NULL));

	/* A placeholder is known by its number, so what it computes may change. */
	copy->reltarget = copy_pathtarget(rel->reltarget);
	foreach (cell, copy->reltarget->exprs)
		if (!IsA(lfirst(cell), Var))
			lfirst(cell) = expression_tree_mutator(lfirst(cell), below_join, join);

	copy->indexlist = NIL;
	foreach (cell, rel->indexlist)
	{
		IndexOptInfo *index =
			memcpy(palloc(sizeof(IndexOptInfo)), lfirst(cell), sizeof(IndexOptInfo));

		index->rel = copy;
		index->indrestrictinfo = copy->baserestrictinfo;
		copy->indexlist = lappend(copy->indexlist, index);
	}
	return copy;
}

/* The relations that hold the table's rows, and that the planner has not ruled out. */
static List *
add_leaves(PlannerInfo *root, RelOptInfo *rel, List *leaves)
{
	ListCell *cell;

	if (rel == NULL || IS_DUMMY_REL(rel))
		return leaves;
	if (!root->simple_rte_array[rel->relid]->inh)
		return lappend(leaves, rel);
	foreach (cell, root->append_rel_list)
	{
		AppendRelInfo *member = lfirst(cell);

		if (member->parent_relid == rel->relid)
			leaves = add_leaves(root, root->simple_rel_array[member->child_relid], leaves);
	}
	return leaves;
}

/* Returns NULL unless every leaf can be scanned, and some leaf has an index for the distance. */
static Path *
make_inner_path(VectorJoin *join, const List *leaves)
{
	PlannerInfo *root = join->root;
	List *paths = NIL;
	bool has_index = false;
	Path *inner;
	ListCell *cell;

	foreach (cell, leaves)
	{
		RelOptInfo *leaf = make_stand_in(join, lfirst(cell));
		ScanPlan *plan = memcpy(palloc(sizeof(ScanPlan)), &join->plan, sizeof(ScanPlan));
		IndexChoice choice;

		if (!scan_path_applies(root, leaf, root->simple_rte_array[leaf->relid]))
			return NULL;
		plan->distance = (Expr *) path_translate(root, (Node *) plan->distance, leaf);
		plan->vector = (Expr *) path_translate(root, (Node *) plan->vector, leaf);
		plan->order = (Expr *) path_translate(root, (Node *) plan->order, leaf);
		plan->groups = (List *) path_translate(root, (Node *) plan->groups, leaf);
		plan->shared_quals = (List *) path_translate(root, (Node *) plan->shared_quals, leaf);
		plan->query_quals = (List *) path_translate(root, (Node *) plan->query_quals, leaf);
		plan->join_params = join->params;
		plan->facts.batching = BATCHING_NO_JOIN;
		choice = index_choose(leaf, plan->vector, plan->facts.metric, InvalidOid);
		has_index |= OidIsValid(choice.index);
		paths = lappend(paths, scan_path_make(root, leaf, plan, &choice));
	}
	inner = linitial(paths);
	if (linitial(leaves) != join->table)
		inner = (Path *) create_append_path(root, make_stand_in(join, join->table), paths, NIL, NIL,
											NULL, 0, false, -1);
	return has_index ? inner : NULL;
}

static bool
is_partition_key(const RelOptInfo *table, const RestrictInfo *equality)
{
	List *sides = ((OpExpr *) equality->clause)->args;

	return table->part_scheme != NULL && (list_member(table->partexprs[0], linitial(sides)) ||
										  list_member(table->partexprs[0], lsecond(sides)));
}

/* Can each outer row's matches be found without reading the whole table? */
static bool
has_way_to_matches(const VectorJoin *join)
{
	ListCell *cell;

	foreach (cell, join->table->pathlist)
		if (bms_overlap(PATH_REQ_OUTER((Path *) lfirst(cell)), join->outer->relids))
			return bms_is_empty(join->table->lateral_relids);
	foreach (cell, join->equalities)
		if (is_partition_key(join->table, lfirst(cell)))
			return true;
	return false;
}

/*
 * Does a search beat PostgreSQL's own join?  A nested loop it always can, since it
 * may fall back on the same scan.  It cannot hash, and so at worst reads the table
 * once for each value of an equality.  A hash join reads it once, and spends on each
 * pair about what the scan does on three rows.  It also runs a subquery on its outer
 * side once for a key, where the scan would for every row.
 */
static bool
search_pays(const VectorJoin *join, double *rows_each)
{
	double queries = join->outer->rows;
	double share =
		clauselist_selectivity(join->root, join->equalities, 0, JOIN_INNER, join->extra->sjinfo);

	*rows_each = join->table->rows * share;
	if (contain_subplans((Node *) get_actual_clauses(join->equalities)) &&
		!has_way_to_matches(join))
		return false;
	if (*rows_each < FEWEST_ROWS && (share < LARGEST_SHARE || *rows_each < queries))
		return false;
	return Min(queries, 1 / share) <= 2 + 3 * queries * share || has_way_to_matches(join);
}

/* A nested loop for each of the outer side's paths, with "rows" for each of its rows. */
static List *
make_joins(VectorJoin *join, Path *inner, double rows, Cost cost)
{
	PlannerInfo *root = join->root;
	List *joins = NIL;
	ListCell *cell;

	inner->rows = clamp_row_est(rows);
	inner->startup_cost = inner->total_cost = cost;
	foreach (cell, join->outer->pathlist)
	{
		Path *outer = lfirst(cell);
		JoinCostWorkspace workspace;
		NestPath *loop;

		if (outer->param_info != NULL)
			continue;
		initial_cost_nestloop(root, &workspace, join->jointype, outer, inner, join->extra);
		loop = create_nestloop_path(
			root, join->joinrel, join->jointype, &workspace, join->extra, outer, inner, join->kept,
			build_join_pathkeys(root, join->joinrel, join->jointype, outer->pathkeys), NULL);
		loop->jpath.path.rows = Min(join->joinrel->rows, outer->rows * inner->rows);
		join_consider_read_ahead(root, &loop->jpath);
		joins = lappend(joins, loop);
	}
	return joins;
}

/* Does the plan's distance lie between the table's row and something of the outer row's? */
static bool
reads_both_sides(const VectorJoin *join)
{
	return bms_equal(pull_varnos(join->root, (Node *) join->plan.vector), join->table->relids) &&
		   bms_overlap(scan_plan_add_params(NULL, (Node *) join->plan.query),
					   scan_plan_add_join_params(NULL, join->params));
}

static bool
can_search_inner_side(const VectorJoin *join, List **leaves)
{
	ListCell *cell;

	if (join->table->reloptkind != RELOPT_BASEREL ||
		!bms_is_subset(join->table->lateral_relids, join->outer->relids) ||
		contain_volatile_functions((Node *) join->extra->restrictlist))
		return false;
	*leaves = add_leaves(join->root, join->table, NIL);
	foreach (cell, *leaves)
		if (index_choice_is_possible(join->root, lfirst(cell)))
			return true;
	return false;
}

/*
 * A filter that is said to leave few rows may leave one, the query vector's.  Then each of
 * the many rows on the other side would start a search for it.
 */
static bool
may_be_wrong_side(const VectorJoin *join, double rows_each)
{
	return join->table->baserestrictinfo != NIL && rows_each < DOUBTFUL_ROWS &&
		   join->outer->rows > rows_each;
}

/* The joins that give each outer row's nearest rows, if the query level needs no others. */
static List *
join_nearest(VectorJoin join)
{
	Expr *key = NULL;
	const Const *limit;
	double wanted = 10;
	double rows_each;
	List *leaves;
	Path *inner;
	ListCell *cell;

	if (can_search_inner_side(&join, &leaves))
		key = join_match_limit(join.root, join.outer->relids, &join.plan);
	if (key == NULL || !join_match_key((Expr *) below_join((Node *) key, &join), &join.plan) ||
		!reads_both_sides(&join))
		return NIL;

	join.plan.groups = (List *) below_join((Node *) join.plan.groups, &join);
	if (join.plan.groups != NIL && !equal(join.plan.groups, list_make1(join.plan.distance)) &&
		(!bms_equal(pull_varnos(join.root, (Node *) join.plan.groups), join.table->relids) ||
		 scan_plan_add_params(NULL, (Node *) join.plan.groups) != NULL))
		return NIL;
	divide_clauses(&join);
	foreach (cell, join.kept)
		if (!lfirst_node(RestrictInfo, cell)->pseudoconstant)
			return NIL;
	limit = (const Const *) join.plan.limit;
	if (IsA(limit, Const) && !limit->constisnull)
		wanted = (double) DatumGetInt64(limit->constvalue);
	if (!search_pays(&join, &rows_each) || wanted > Max(rows_each * LARGEST_SHARE, FEWEST_ROWS) ||
		may_be_wrong_side(&join, rows_each))
		return NIL;
	if (!join_keeps_rows_later(join.root, join.joinrel) &&
		!join_filter_absorb_later(join.root, join.joinrel, linitial(leaves), &join.plan))
		return NIL;
	inner = make_inner_path(&join, leaves);
	if (inner == NULL)
		return NIL;
	return make_joins(&join, inner, Min(wanted, rows_each),
					  Min(QUERY_TUPLES + rows_each * PAIR_TUPLES, SEARCH_TUPLES) * cpu_tuple_cost);
}

static bool
is_nearest_join(Path *path)
{
	PathFinds finds = {0};

	if (!IsA(path, NestPath) || !IS_SIMPLE_REL(((JoinPath *) path)->innerjoinpath->parent))
		return false;
	path_walk(((JoinPath *) path)->innerjoinpath, &finds);
	return finds.joined_scans != NIL &&
		   ((ScanPlan *) linitial(finds.joined_scans))->facts.mode != SCAN_THRESHOLD;
}

/*
 * Joins for the nearest rows replace all others, so that no estimate decides whether the
 * answer is approximate.  This runs after each way of making the join has added its paths.
 */
static bool
keep_only_nearest(const VectorJoin *join)
{
	VectorJoin swapped = *join;
	JoinPathExtraData swapped_extra = *join->extra;
	bool can_swap = join->jointype == JOIN_INNER;
	bool swap_first = can_swap && join->outer->rows > join->table->rows;
	List *joins = NIL;
	ListCell *cell;

	swapped.outer = join->table;
	swapped.table = join->outer;
	swapped.extra = &swapped_extra;
	swapped_extra.inner_unique = false;
	foreach (cell, join->joinrel->pathlist)
		if (is_nearest_join(lfirst(cell)))
			joins = lappend(joins, lfirst(cell));

	/* If both sides have an index, the larger is the one to search. */
	if (joins == NIL && swap_first)
		joins = join_nearest(swapped);
	if (joins == NIL && (can_swap || join->jointype == JOIN_LEFT))
		joins = join_nearest(*join);
	if (joins == NIL)
		return false;
	join->joinrel->pathlist = join->joinrel->partial_pathlist = NIL;
	foreach (cell, joins)
		add_path(join->joinrel, lfirst(cell));
	return true;
}

/* The same as conditions_may_fail, for a threshold: its distance and formula are taken not to. */
static bool
operands_may_fail(Node *node, void *root)
{
	if (IsA(node, OpExpr) && (exprType(node) == BOOLOID || exprType(node) == FLOAT8OID))
		return expression_tree_walker((Node *) ((OpExpr *) node)->args, operands_may_fail, root);
	return conditions_may_fail(root, node);
}

/*
 * A cheap threshold would be joined as early as it can be.  So one that may fail for some outer
 * rows waits until every table that could exclude those has been joined.
 */
static bool
waits_for_guard(const VectorJoin *join)
{
	PlannerInfo *root = join->root;
	Relids later = bms_difference(root->all_baserels, join->joinrel->relids);
	bool may_fail = false;
	ListCell *cell;

	foreach (cell, join->extra->restrictlist)
	{
		Node *clause = (Node *) lfirst_node(RestrictInfo, cell)->clause;

		may_fail |= join_mentions_distance(list_make1(lfirst(cell)))
						? operands_may_fail(clause, root)
						: conditions_may_fail(root, clause);
	}
	for (int i = -1; may_fail && (i = bms_next_member(later, i)) >= 0;)
		if (have_relevant_joinclause(root, join->outer, root->simple_rel_array[i]))
			return true;
	return false;
}

/* The answer is exact either way, so these joins compete with the others. */
static void
offer_threshold(VectorJoin join)
{
	bool any_row = join.jointype == JOIN_SEMI || join.jointype == JOIN_ANTI;
	bool found = false;
	double rows_each;
	List *leaves;
	Path *inner;
	ListCell *cell;

	if ((join.jointype != JOIN_INNER && join.jointype != JOIN_LEFT && !any_row) ||
		!can_search_inner_side(&join, &leaves) ||
		contain_volatile_functions((Node *) join.table->baserestrictinfo) ||
		!join_mentions_distance(
			list_concat_copy(join.extra->restrictlist, join.table->baserestrictinfo)) ||
		waits_for_guard(&join))
		return;
	divide_clauses(&join);
	foreach (cell, make_stand_in(&join, join.table)->baserestrictinfo)
		found = found || (join_match_threshold(join.root, lfirst(cell), any_row, &join.plan) &&
						  reads_both_sides(&join));
	inner = found && search_pays(&join, &rows_each) ? make_inner_path(&join, leaves) : NULL;
	if (inner == NULL)
		return;
	foreach (cell, make_joins(&join, inner, any_row ? 1 : rows_each * THRESHOLD_SHARE,
							  (QUERY_TUPLES + rows_each * PAIR_TUPLES) * cpu_tuple_cost))
	{
		Path *path = lfirst(cell);
		Cost reading = join.table->cheapest_total_path->total_cost * THRESHOLD_COST_SHARE;

		path->startup_cost += reading;
		path->total_cost += reading;
		add_path(join.joinrel, path);
	}
}

void
vector_join_consider(PlannerInfo *root, RelOptInfo *joinrel, RelOptInfo *outer, RelOptInfo *inner,
					 JoinType jointype, JoinPathExtraData *extra)
{
	VectorJoin join = {root, joinrel, outer, inner, jointype, extra};

	if (joinrel->reloptkind != RELOPT_JOINREL || !bms_is_empty(joinrel->lateral_relids))
		return;
	if (!keep_only_nearest(&join))
		offer_threshold(join);
}
