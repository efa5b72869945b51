/*
 * shard_path.c
 *	  Decides which foreign tables plain SQL searches on their shards, and plans that.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "catalog/partition.h"
#include "catalog/pg_operator.h"
#include "commands/defrem.h"
#include "foreign/fdwapi.h"
#include "foreign/foreign.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/tlist.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"
#include "utils/rel.h"
#include "utils/varlena.h"

#include "executor/node.h"
#include "planner/conditions.h"
#include "planner/knn_order.h"
#include "planner/path_walk.h"
#include "planner/scan_path.h"
#include "shard/shard_path.h"
#include "shard/shard_scan.h"

/* A foreign table can have no index, so the sign is one on its parent, or its server's word. */
static bool
is_marked(const RelOptInfo *rel, Oid table)
{
	List *ancestors = get_rel_relispartition(table) ? get_partition_ancestors(table) : NIL;
	List *extensions = NIL;
	ListCell *cell;

	foreach (cell, ancestors)
		if (index_choice_exists(lfirst_oid(cell)))
			return true;
	foreach (cell, GetForeignServer(rel->serverid)->options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, "extensions") == 0)
			SplitIdentifierString(pstrdup(defGetString(lfirst(cell))), ',', &extensions);
	foreach (cell, extensions)
		if (strcmp(lfirst(cell), "batchivf") == 0)
			return OidIsValid(index_choice_method());
	return false;
}

/*
 * Is this condition on the outer row like "id <> q.id"?  Sent, that would give
 * each query a call of its own.  It drops few rows, so it is tested here instead,
 * unless it may be there to keep another condition from failing.
 */
static bool
is_tested_here(PlannerInfo *root, const RelOptInfo *rel, const RestrictInfo *info)
{
	Bitmapset *columns = conditions_columns(info->clause, rel->relid);
	ListCell *cell;

	if (!is_opclause(info->clause) || get_oprrest(((OpExpr *) info->clause)->opno) != F_NEQSEL ||
		contain_leaked_vars((Node *) info->clause) ||
		conditions_may_prune(root, rel, (Node *) info->clause))
		return false;
	foreach (cell, rel->baserestrictinfo)
	{
		Expr *other = lfirst_node(RestrictInfo, cell)->clause;

		if (bms_overlap(conditions_columns(other, rel->relid), columns) &&
			contain_leaked_vars((Node *) other))
			return false;
	}
	return true;
}

/*
 * Fill in the plan's conditions.  Return the RestrictInfos to send, and set "here"
 * to the clauses that the node tests.  The bounds are among those, and are also
 * sent as arguments.
 */
static List *
divide_conditions(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan, List **here)
{
	List *shared = NIL;
	List *pairs = NIL;
	List *sent = NIL;
	ListCell *cell;

	conditions_sort(root, rel, plan, &shared, &pairs);
	*here = NIL;
	foreach (cell, rel->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);

		if (list_member_ptr(shared, info) ||
			(list_member_ptr(pairs, info) && !is_tested_here(root, rel, info)))
			sent = lappend(sent, info);
		else if (!info->pseudoconstant)
			*here = lappend(*here, info->clause);
	}
	return sent;
}

/* The table's ordinary scan, returning these columns and then the distance; or NULL. */
static Path *
ordinary_path(const RelOptInfo *rel, List *columns, Expr *distance)
{
	PathTarget *target = create_empty_pathtarget();
	ListCell *cell;

	foreach (cell, columns)
		if (lfirst_node(Var, cell)->varattno <= 0 &&
			lfirst_node(Var, cell)->varattno != TableOidAttributeNumber)
			return NULL;
	add_new_columns_to_pathtarget(target, columns);
	add_column_to_pathtarget(target, distance, 0);
	foreach (cell, rel->pathlist)
		if (IsA(lfirst(cell), ForeignPath) && ((Path *) lfirst(cell))->param_info == NULL)
		{
			Path *path = memcpy(palloc(sizeof(ForeignPath)), lfirst(cell), sizeof(ForeignPath));

			path->pathtarget = target;
			path->pathkeys = NIL;
			return path;
		}
	return NULL;
}

static Plan *
create_scan_plan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				 List *children)
{
	ScanPlan plan = *scan_path_plan(&path->path);
	CustomScan *node = (CustomScan *) pass_through_plan(&shard_scan_methods, tlist, children, NIL);

	conditions_note_init_plans(root, &plan);
	node->scan.scanrelid = rel->relid;
	node->scan.plan.qual = lthird(path->custom_private);
	node->flags = path->flags;
	shard_scan_store(&plan, lsecond(path->custom_private), node);
	return &node->scan.plan;
}

static const CustomPathMethods scan_path_methods = {"BatchIvfShardScan", create_scan_plan};

/* Is it just "ORDER BY distance LIMIT k", perhaps with more keys after that? */
static bool
is_plain_order(PlannerInfo *root, RelOptInfo *rel, const ScanPlan *plan)
{
	const Query *query = root->parse;
	SortGroupClause *key = query->sortClause != NIL ? linitial(query->sortClause) : NULL;

	if (key == NULL || query->limitCount == NULL || query->groupClause || query->distinctClause ||
		query->hasAggs || query->hasWindowFuncs || root->rowMarks != NIL)
		return false;
	return key->sortop == Float8LessOperator && !key->nulls_first &&
		   equal(path_translate(root, get_sortgroupclause_expr(key, root->processed_tlist), rel),
				 plan->distance);
}

/*
 * A shard's answer is judged before the nodes above see it, so those may drop no
 * row before the LIMIT.  Nor may a condition turn off one branch of a UNION alone,
 * since its rows would have been counted.
 */
static bool
can_search(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte, ScanPlan *plan)
{
	int top = bms_next_member(root->all_baserels, -1);

	return shard_plan_applies(rel, rte) && knn_match_order(root, rel, plan) &&
		   is_plain_order(root, rel, plan) &&
		   (plan->facts.mode == SCAN_LIMIT || plan->facts.mode == SCAN_WITH_TIES) &&
		   (root->simple_rte_array[top]->rtekind == RTE_RELATION ||
			!root->hasPseudoConstantQuals) &&
		   shard_plan_column((Node *) plan->vector) != NULL && is_marked(rel, rte->relid);
}

void
shard_path_consider(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte)
{
	ScanPlan found = {0};
	ScanPlan *plan;
	Shard *shard;
	List *sent;
	List *here;
	Path *path;

	if (!can_search(root, rel, rte, &found))
		return;
	plan = memcpy(palloc(sizeof(ScanPlan)), &found, sizeof(ScanPlan));
	shard = palloc0(sizeof(Shard));
	sent = divide_conditions(root, rel, plan, &here);
	path = ordinary_path(
		rel,
		pull_var_clause((Node *) list_make3(rel->reltarget->exprs, plan->vector, here),
						PVC_RECURSE_PLACEHOLDERS),
		plan->distance);
	if (path == NULL || !shard_plan_describe(root, rel, sent, shard))
		return;
	if (conditions_outer_params(root) != NULL)
		plan->facts.batching = BATCHING_NO_JOIN;

	path =
		node_make_path(path, &scan_path_methods, list_make1(path), list_make3(plan, shard, here));
	((CustomPath *) path)->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	path->pathtarget = copy_pathtarget(rel->reltarget);
	if (!IS_OTHER_REL(rel))
		add_column_to_pathtarget(path->pathtarget, plan->distance, 0);
	scan_path_cost_limited(root, path, plan);
	rel->pathlist = list_make1(path);

	/* Or postgres_fdw would offer to send the whole statement, once for each query. */
	rel->fdwroutine->GetForeignUpperPaths = NULL;
}

static Plan *
create_shards_plan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				   List *children)
{
	return pass_through_plan(&shards_methods, tlist, children, NIL);
}

static const CustomPathMethods shards_path_methods = {"BatchIvfShards", create_shards_plan};

static bool
has_shard_scan(Path *path)
{
	List *children = path_children(path);
	ListCell *cell;

	foreach (cell, children)
		if (has_shard_scan(lfirst(cell)))
			return true;
	return IsA(path, CustomPath) && ((CustomPath *) path)->methods == &scan_path_methods;
}

void
shard_path_gather(RelOptInfo *ordered)
{
	ListCell *cell;

	foreach (cell, ordered->pathlist)
	{
		Path **place = (Path **) &lfirst(cell);

		if (IsA(*place, ProjectionPath))
			place = &((ProjectionPath *) *place)->subpath;
		if (!has_shard_scan(*place))
			continue;
		*place = node_make_path(*place, &shards_path_methods, list_make1(*place), NIL);
		(*place)->parent = ordered;
	}
}
