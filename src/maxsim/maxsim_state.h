/*
 * maxsim_state.h
 *	  The state of a maxsim search, shared by its parts.
 *
 * A query goes through stages, each wider than the last.  In each, a scan ranks
 * rows by their gains, and reranking goes down that order until the query is
 * decided, or a wider stage looks cheaper.  That path depends on the query
 * alone.  The batch only decides when a query gives way to the exact scan.
 */
#ifndef BATCHIVF_MAXSIM_STATE_H
#define BATCHIVF_MAXSIM_STATE_H

#include "nodes/pg_list.h"

#include "search/batch.h"

/* Each stage probes this many times the lists of the one before. */
#define STAGE_GROWTH 3

/* The rows that a query's vectors met, as row numbers, by descending gain and then by number. */
typedef struct CandidateRows
{
	uint64 *rows; /* those that tie are put in order by candidate_row */
	float *gains; /* see maxsim_candidates.c; a row that was not met has 0 */
	int count;
	int in_order;
} CandidateRows;

/* A regression of rows' true distances on their gains.  Starts zeroed. */
typedef struct DistanceFit
{
	double count;
	double mean_gain;
	double mean_distance;
	double gain_squares; /* these three are sums of products of deviations */
	double distance_squares;
	double products;
} DistanceFit;

typedef struct SampledRow
{
	double gain;
	double distance;
} SampledRow;

/* A query's progress in one stage. */
typedef struct Stage
{
	CandidateRows candidates;
	int examined; /* from the start of the order */
	int passed;	  /* of those, how many pass the filter */
	int64 ranked; /* and are visible, and not too near */
	int sampled;  /* from all over the order, only for the fit */
	DistanceFit fit;
	List *samples; /* of SampledRow: those that were visible */
} Stage;

typedef enum Verdict
{
	VERDICT_OPEN,
	VERDICT_WIDEN,
	VERDICT_DONE,
	VERDICT_EXACT
} Verdict;

typedef struct MaxsimQuery
{
	int number; /* in the request */
	const Vectors *value;
	Verdict verdict;
	Stage stage;
	Nearest nearest;
	struct reranked_hash *reranked; /* NULL at first */
	double passing;					/* the share of rows that pass, as far as it has seen */
	double spent;
} MaxsimQuery;

typedef struct Maxsim
{
	Batch *batch;
	const SearchOptions *options;
	double strictness; /* 1 at a recall of 0.95 */
	double entries;	   /* that the request's keys have; like the next, an estimate */
	double rows;

	int stage;
	bool is_widest;
	bool may_give_way;
	double slack; /* see maxsim_spend */
} Maxsim;

static inline double
maxsim_rows_expected(const SearchOptions *options)
{
	return options->k == SEARCH_ALL_ROWS ? 10 : (double) options->k;
}

/* maxsim_candidates.c */

/* What one of a query's vectors does in a stage, in all generations together. */
typedef struct StageWork
{
	double probes;
	double scanned; /* entries */
	double kept;
	bool is_widest;
} StageWork;

extern StageWork maxsim_stage_work(const Maxsim *maxsim, int stage, const Vectors *query);

/* Start these queries' stage.  The filter plays no part, so a mask cannot change the result. */
extern void maxsim_generate_candidates(const Maxsim *maxsim, MaxsimQuery *const *queries,
									   int count);

/* The row at a rank; and, for a number, one that is drawn from those that tie with it. */
extern uint64 candidate_row(CandidateRows *candidates, int rank);
extern uint64 candidate_drawn(const CandidateRows *candidates, int rank, int number);

/* maxsim_rerank.c: rerank these queries' candidates, until none has an open verdict. */
extern void maxsim_rerank(Maxsim *maxsim, MaxsimQuery *const *queries, int count);

/* maxsim_termination.c */

/* Add a reranked row to the fit. */
extern void maxsim_observe(Stage *stage, double gain, double distance, bool sampled);

/*
 * How many candidates must be examined so that, among the rest and the rows not met, at
 * most "allowed" are expected within a distance.  If no number will do, the result exceeds
 * their count.
 */
extern int maxsim_depth_needed(const Maxsim *maxsim, const Stage *stage, double distance,
							   double allowed);

/* maxsim_costs.c, in microseconds */

extern double maxsim_cost_of_stage(const Maxsim *maxsim, int stage, const MaxsimQuery *query);
extern double maxsim_cost_of_examining(const Maxsim *maxsim, const MaxsimQuery *query);

/* The exact scan: what a query adds to it, and reading the rows, which all its queries share. */
extern double maxsim_cost_of_comparing(const Maxsim *maxsim, const MaxsimQuery *query);
extern double maxsim_cost_of_reading(const Maxsim *maxsim, double passing);

/* Count work that a query is about to do.  If that is too much, it gives way, and this is false. */
extern bool maxsim_spend(Maxsim *maxsim, MaxsimQuery *query, double cost);
extern void maxsim_settle(Maxsim *maxsim, const MaxsimQuery *query);

#endif
