/*
 * call_metric.c
 *	  Follows a column through views, partitions and inheritance to the batchivf
 *	  indexes on it.  This reads the catalog and not the plan, so that the answer
 *	  does not depend on what a filter prunes.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteManip.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "function/call_metric.h"
#include "planner/index_choice.h"

/* Sets of metrics have a bit for each. */
typedef uint32 Metrics;

typedef struct Mapping
{
	List *outputs; /* replace each column by this list's entry; or, if it is NIL, */
	Oid from;	   /* by the column of "to" that is named as this table's */
	Oid to;
} Mapping;

static Metrics metrics_in_query(Query *query, Node *value);

static Node *
map_columns(Node *node, void *arg)
{
	const Mapping *mapping = arg;
	Var *var;

	if (node == NULL || !IsA(node, Var) || ((Var *) node)->varattno <= 0)
		return expression_tree_mutator(node, map_columns, arg);
	if (mapping->outputs != NIL)
		return (Node *) get_tle_by_resno(mapping->outputs, ((Var *) node)->varattno)->expr;

	var = (Var *) copyObject(node);
	var->varno = 1;
	if (mapping->from != mapping->to)
		var->varattno = get_attnum(mapping->to, get_attname(mapping->from, var->varattno, false));
	return (Node *) var;
}

static Node *
strip_relabel(Node *node)
{
	while (IsA(node, RelabelType))
		node = (Node *) ((RelabelType *) node)->arg;
	return node;
}

static bool
is_vector_of(Relation index, Node *value)
{
	AttrNumber column = index->rd_index->indkey.values[space_column(index)];

	if (column != 0)
		return IsA(value, Var) && ((Var *) value)->varattno == column;
	return equal(value, strip_relabel(llast(RelationGetIndexExpressions(index))));
}

/* "value" is over the columns of "parent". */
static Metrics
metrics_on_table(Oid table, Oid parent, Node *value)
{
	Relation relation = table_open(table, NoLock);
	List *indexes = RelationGetIndexList(relation);
	Oid method = index_choice_method();
	Metrics found = 0;
	ListCell *cell;

	value = strip_relabel(map_columns(value, &(Mapping){.from = parent, .to = table}));
	foreach (cell, indexes)
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		if (index->rd_rel->relam == method && index->rd_index->indisvalid &&
			is_vector_of(index, value))
			found |= 1U << space_for_index(index)->metric;
		index_close(index, NoLock);
	}
	table_close(relation, NoLock);
	return found;
}

/* A partitioned index speaks for all the partitions, which then need not be locked. */
static Metrics
metrics_on_family(const RangeTblEntry *rte, Node *value)
{
	Metrics found;
	List *family;
	ListCell *cell;

	if (!IsA(value, Var))
		value = eval_const_expressions(NULL, value);
	found = metrics_on_table(rte->relid, rte->relid, value);
	if (!rte->inh || !has_subclass(rte->relid) ||
		(found != 0 && rte->relkind == RELKIND_PARTITIONED_TABLE))
		return found;

	family = find_all_inheritors(rte->relid, AccessShareLock, NULL);
	for_each_from (cell, family, 1)
		found |= metrics_on_table(lfirst_oid(cell), rte->relid, value);
	return found;
}

/* "value" is over the subquery's output columns. */
static Metrics
metrics_in_subquery(Query *subquery, Node *value)
{
	Metrics found = 0;
	ListCell *cell;

	check_stack_depth();
	if (subquery->setOperations == NULL)
		return metrics_in_query(subquery,
								map_columns(value, &(Mapping){.outputs = subquery->targetList}));
	foreach (cell, subquery->rtable)
		if (lfirst_node(RangeTblEntry, cell)->rtekind == RTE_SUBQUERY)
			found |= metrics_in_subquery(lfirst_node(RangeTblEntry, cell)->subquery, value);
	return found;
}

static Metrics
metrics_in_query(Query *query, Node *value)
{
	List *columns;
	RangeTblEntry *source;
	ListCell *cell;

	if (!IsA(value, Var) && (query->hasAggs || query->hasWindowFuncs || checkExprHasSubLink(value)))
		return 0;
	columns = pull_vars_of_level(value, 0);
	if (columns == NIL || contain_vars_of_level(value, 1))
		return 0;
	foreach (cell, columns)
		if (lfirst_node(Var, cell)->varno != linitial_node(Var, columns)->varno)
			return 0;

	source = rt_fetch(linitial_node(Var, columns)->varno, query->rtable);
	if (source->rtekind == RTE_SUBQUERY)
		return metrics_in_subquery(source->subquery, value);
	return source->rtekind == RTE_RELATION ? metrics_on_family(source, value) : 0;
}

Metric
call_find_metric(const Call *call, Query *query)
{
	Metrics found =
		metrics_in_query(query, (Node *) llast_node(TargetEntry, query->targetList)->expr);

	for (Metric metric = METRIC_L2; metric <= LAST_METRIC; metric++)
		if (found == 1U << metric)
			return metric;
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("metric must be given"),
			found == 0
				? errdetail("Column \"%s\" of \"%s\" has no batchivf index.", call->column,
							get_rel_name(call->relation))
				: errdetail("Column \"%s\" of \"%s\" has batchivf indexes for several metrics.",
							call->column, get_rel_name(call->relation)),
			errhint("Add metric => 'l2', 'cosine', 'ip', 'maxsim', 'l1', 'hamming' or 'jaccard'."));
}
