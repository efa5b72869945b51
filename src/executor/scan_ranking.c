/*
 * scan_ranking.c
 *	  Maps conditions and sort keys that are formulas back onto the distance.
 *
 * A bound becomes the narrowest range outside which interval arithmetic proves
 * that the condition fails.  The search keeps to that range, and the condition itself
 * is then tested on each distance found, so it never becomes a filter on the table.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "utils/float.h"
#include "utils/lsyscache.h"

#include "executor/scan_ranking.h"

/* A condition "formula < limit", or with <=, > or >=. */
typedef struct Bound
{
	Formula *formula;
	bool below;
	bool inclusive;
	ExprState *limit;
	Oid limit_type;
	ExprState *condition; /* or NULL, if the formula is the distance itself */

	double value; /* of the limit */
	Span range;	  /* for that value and the formula's operands */
} Bound;

static ExprState *
compile_on_distance(const ScanPlan *plan, Expr *expression, PlanState *node)
{
	return ExecInitExpr((Expr *) formula_detach((Node *) expression, plan->distance), node);
}

static Bound *
make_bound(const ScanPlan *plan, OpExpr *condition, PlanState *node)
{
	Bound *bound = palloc0(sizeof(Bound));
	const char *comparison = get_opname(condition->opno);

	bound->formula = formula_parse(linitial(condition->args));
	formula_compile(bound->formula, node);
	bound->below = comparison[0] == '<';
	bound->inclusive = comparison[1] == '=';
	bound->limit = ExecInitExpr(lsecond(condition->args), node);
	bound->limit_type = exprType(lsecond(condition->args));
	bound->value = NAN;
	if (bound->formula->steps != NIL)
		bound->condition = compile_on_distance(plan, (Expr *) condition, node);
	return bound;
}

Ranking *
ranking_begin(const ScanPlan *plan, PlanState *node)
{
	Ranking *ranking = palloc0(sizeof(Ranking));
	ListCell *cell;

	ranking->facts = &plan->facts;
	ranking->context = CreateExprContext(node->state);
	foreach (cell, plan->range_quals)
		ranking->bounds = lappend(ranking->bounds, make_bound(plan, lfirst(cell), node));
	if (plan->order != NULL)
	{
		ranking->order = formula_parse(plan->order);
		formula_compile(ranking->order, node);
		ranking->key = compile_on_distance(plan, plan->order, node);
		ranking->comparator.ssup_cxt = CurrentMemoryContext;
		PrepareSortSupportFromOrderingOp(plan->facts.order_operator, &ranking->comparator);
	}
	return ranking;
}

static Datum
evaluate(Ranking *ranking, ExprState *expression, double distance, bool *isnull)
{
	ranking->context->domainValue_datum = Float8GetDatum(distance);
	ranking->context->domainValue_isNull = false;
	return ExecEvalExprSwitchContext(expression, ranking->context, isnull);
}

/* The range for a bound on the distance itself.  It is too wide if that is NaN or infinite. */
static Span
plain_range(bool below, bool inclusive, double limit)
{
	if (isnan(limit))
		limit = INFINITY;
	if (!below)
		return (Span){inclusive ? limit : nextafter(limit, INFINITY), INFINITY};
	return (Span){-INFINITY, inclusive || isinf(limit) ? limit : nextafter(limit, -INFINITY)};
}

static bool
fails_between(const Bound *bound, double a, double b)
{
	Span span = {Min(a, b), Max(a, b)};

	formula_apply(bound->formula, &span);
	return bound->below ? span.low > bound->value : span.high < bound->value;
}

/* Doubles other than NaN have the order of these integers.  The mapping is its own inverse. */
static int64
ordered_bits(int64 bits)
{
	return bits < 0 ? PG_INT64_MIN - bits : bits;
}

int64
ranking_place(double distance)
{
	int64 bits;

	memcpy(&bits, &distance, sizeof(double));
	return isnan(distance) ? PG_INT64_MAX : ordered_bits(bits);
}

static double
halfway(double a, double b)
{
	int64 bits = ordered_bits(ranking_place(a) / 2 + ranking_place(b) / 2);

	memcpy(&a, &bits, sizeof(double));
	return a;
}

/* Move one end of the domain towards the other, for as long as every distance passed over fails. */
static double
move_inwards(const Bound *bound, double end, double other_end, double unbounded)
{
	double failing = end;

	if (!fails_between(bound, end, end))
		return unbounded;
	for (int bit = 0; bit < 64; bit++)
	{
		double middle = halfway(failing, other_end);

		if (fails_between(bound, end, middle))
			failing = middle;
		else
			other_end = middle;
	}
	return failing;
}

/* Returns false if the limit is NULL. */
static bool
start_bound(Ranking *ranking, Bound *bound)
{
	Span domain = formula_domain(ranking->facts->metric);
	bool isnull;
	Datum datum = ExecEvalExprSwitchContext(bound->limit, ranking->context, &isnull);
	double value;

	if (isnull)
		return false;
	value = formula_value(datum, bound->limit_type);
	if (!formula_bind(bound->formula, ranking->context) && value == bound->value)
		return true;
	bound->value = value;
	if (bound->condition == NULL)
		bound->range = plain_range(bound->below, bound->inclusive, value);
	else
		bound->range = (Span){move_inwards(bound, domain.low, domain.high, -INFINITY),
							  move_inwards(bound, domain.high, domain.low, INFINITY)};
	return true;
}

/* As SQL compares: NaN is above infinity, and equal to itself. */
static bool
compares_true(const Bound *bound, double value)
{
	int order = float8_cmp_internal(value, bound->value);

	return order == 0 ? bound->inclusive : (order < 0) == bound->below;
}

/* So "1 - d > 0.9" is true of a zero vector under cosine. */
static bool
may_admit_nan(const Bound *bound, Span domain)
{
	return compares_true(bound, NAN) || formula_apply(bound->formula, &domain) == SLOPE_UNKNOWN;
}

bool
ranking_start(Ranking *ranking)
{
	const ScanFacts *facts = ranking->facts;
	Span domain = formula_domain(facts->metric);
	int unranked = ranking->bounds == NIL ? ROWS_NAN | ROWS_NULL : ROWS_NAN;
	ListCell *cell;

	ResetExprContext(ranking->context);
	ranking->range = (Span){-INFINITY, INFINITY};
	foreach (cell, ranking->bounds)
	{
		Bound *bound = lfirst(cell);

		if (!start_bound(ranking, bound))
			return false;
		ranking->range.low = Max(ranking->range.low, bound->range.low);
		ranking->range.high = Min(ranking->range.high, bound->range.high);
		if (!may_admit_nan(bound, domain))
			unranked = 0;
	}

	ranking->leading =
		unranked & ((facts->descending ? ROWS_NAN : 0) | (facts->nulls_first ? ROWS_NULL : 0));
	ranking->trailing = unranked & ~ranking->leading;
	ranking->usable = true;
	if (ranking->order != NULL)
	{
		formula_bind(ranking->order, ranking->context);
		ranking->usable = formula_apply(ranking->order, &domain) ==
						  (facts->descending ? SLOPE_FALLS : SLOPE_RISES);
	}
	return true;
}

bool
ranking_admits(Ranking *ranking, double distance, bool isnull)
{
	ListCell *cell;

	foreach (cell, ranking->bounds)
	{
		const Bound *bound = lfirst(cell);

		if (isnull)
			return false;
		ResetExprContext(ranking->context);
		if (bound->condition == NULL
				? !compares_true(bound, distance)
				: !DatumGetBool(evaluate(ranking, bound->condition, distance, &isnull)) || isnull)
			return false;
	}
	return true;
}

Datum
ranking_key(Ranking *ranking, double distance, bool *isnull)
{
	*isnull = false;
	if (ranking->key == NULL)
		return Float8GetDatum(distance);
	ResetExprContext(ranking->context);
	return evaluate(ranking, ranking->key, distance, isnull);
}

bool
ranking_ties(Ranking *ranking, double a, double b)
{
	bool nulls[2];
	Datum keys[2];

	if (float8_cmp_internal(a, b) == 0 || ranking->key == NULL)
		return float8_cmp_internal(a, b) == 0;
	keys[0] = ranking_key(ranking, a, &nulls[0]);
	keys[1] = evaluate(ranking, ranking->key, b, &nulls[1]);
	return ApplySortComparator(keys[0], nulls[0], keys[1], nulls[1], &ranking->comparator) == 0;
}
