/*
 * maxsim_costs.c
 *	  Counting a maxsim search's work, and what the exact scan would cost instead.
 *
 * The constants are microseconds: rounded judgements from profiles of generated
 * rows of 32 to 384 dimensions, on an Ice Lake core.
 */
#include "postgres.h"

#include "access/heaptoast.h"

#include "maxsim/maxsim_state.h"
#include "model/costs.h"

#define VECTOR 3.0			  /* starting on a query's vector */
#define CENTROID_ELEMENT 2e-5 /* an element of it against one of a centroid */
#define PROBE 0.2
#define FLAT_ELEMENT 1e-4 /* of an entry that has no code */
#define KEPT_ENTRY 0.02	  /* keeping an entry, and adding to its row's gain */
#define ROW_TEST 0.3
#define ROW_FETCH 0.5
#define TOAST_LOOKUP 3.0
#define TOAST_BYTE 5e-4
#define PAIR 0.01		  /* one vector of a row against one of a query, for a true distance */
#define PAIR_ELEMENT 7e-5 /* and each element of that pair */
#define BOUND 1.2e-3	  /* the same in the exact scan's matrix product */
#define BOUND_ELEMENT 2.5e-5

/* A query may spend this share of its part in the exact scan; the batch, this of the shared part.
 */
#define OWN_SHARE 0.7
#define COMMON_SHARE 0.25

/* Below this there is too little to gain for an answer that depends on the batch. */
#define LEAST_COMPARING 400.0

static double
vectors_in_a_row(const Maxsim *maxsim)
{
	return maxsim->entries / Max(maxsim->rows, 1);
}

static double
cost_of_fetching(const Maxsim *maxsim)
{
	double bytes = vectors_in_a_row(maxsim) * maxsim->batch->reader->dims * sizeof(float);

	return ROW_FETCH + (bytes > TOAST_TUPLE_THRESHOLD ? TOAST_LOOKUP + bytes * TOAST_BYTE : 0);
}

static double
cost_of_testing(const Maxsim *maxsim)
{
	return maxsim->batch->filter->has_conditions ? ROW_TEST : 0;
}

double
maxsim_cost_of_stage(const Maxsim *maxsim, int stage, const MaxsimQuery *query)
{
	const Model *model = maxsim->batch->reader->generations[0].model;
	StageWork work = maxsim_stage_work(maxsim, stage, query->value);
	double entry =
		model->codec != NULL ? cost_of_scoring(model->codec) / 1000 : FLAT_ELEMENT * model->dims;

	return query->value->count *
		   (VECTOR + CENTROID_ELEMENT * model->lists * model->dims + PROBE * work.probes +
			entry * work.scanned + KEPT_ENTRY * work.kept);
}

double
maxsim_cost_of_examining(const Maxsim *maxsim, const MaxsimQuery *query)
{
	double pairs = vectors_in_a_row(maxsim) * query->value->count;

	return cost_of_testing(maxsim) +
		   query->passing *
			   (cost_of_fetching(maxsim) + pairs * (PAIR + PAIR_ELEMENT * query->value->dims));
}

double
maxsim_cost_of_comparing(const Maxsim *maxsim, const MaxsimQuery *query)
{
	double pairs = maxsim->entries * query->value->count *
				   (maxsim->batch->filter->per_query ? 1 : query->passing);

	return Max(pairs * (BOUND + BOUND_ELEMENT * query->value->dims), LEAST_COMPARING);
}

double
maxsim_cost_of_reading(const Maxsim *maxsim, double passing)
{
	return maxsim->rows *
		   (cost_of_testing(maxsim) +
			(maxsim->batch->filter->per_query ? 1 : passing) * cost_of_fetching(maxsim));
}

/*
 * Reading every row is paid for once, by the first query that gives way.  To put that off, queries
 * may overspend out of the batch's slack, which is the share of it that is left to spend.
 */
bool
maxsim_spend(Maxsim *maxsim, MaxsimQuery *query, double cost)
{
	double over = query->spent + cost - OWN_SHARE * maxsim_cost_of_comparing(maxsim, query);

	if (maxsim->may_give_way && over > 0 && cost > 0)
	{
		maxsim->slack -=
			Min(over, cost) / (COMMON_SHARE * maxsim_cost_of_reading(maxsim, query->passing));
		if (!(maxsim->slack >= 0))
		{
			query->verdict = VERDICT_EXACT;
			return false;
		}
	}
	query->spent += cost;
	return true;
}

/* A query that is done leaves what it has not spent to later ones, up to the cost of reading. */
void
maxsim_settle(Maxsim *maxsim, const MaxsimQuery *query)
{
	double left = OWN_SHARE * maxsim_cost_of_comparing(maxsim, query) - query->spent;

	if (query->verdict == VERDICT_EXACT)
		maxsim->slack = -INFINITY;
	else if (left > 0)
		maxsim->slack = Min(
			1 / COMMON_SHARE,
			maxsim->slack + left / (COMMON_SHARE * maxsim_cost_of_reading(maxsim, query->passing)));
}
