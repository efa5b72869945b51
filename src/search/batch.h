/*
 * batch.h
 *	  The state of a search of an index, shared by the engine's parts.
 *
 * A query goes through probe sets.  probe.c picks a set's lists, scan.c scores
 * their rows and keeps the best as candidates, and rerank.c takes true
 * distances and fetches until the best k rows so far are known.  A round takes
 * every unfinished query one scan further, reading each list once.
 *
 * Why a batch equals its queries, and a mask changes nothing: a row's score
 * depends on the query alone.  Its key is its true distance, or its score if
 * that is higher.  A probe set yields exactly the k lowest keys among the rows
 * that pass; as no key is below its score, rows can be pruned by score in any
 * order without loss.  The next probe set follows from that result.
 */
#ifndef BATCHIVF_BATCH_H
#define BATCHIVF_BATCH_H

#include "graph/graph.h"
#include "model/codes.h"
#include "model/termination.h"
#include "search/answer.h"
#include "search/candidates.h"
#include "search/lower_bounds.h"
#include "search/selector.h"

#define NO_BUDGET PG_INT64_MAX

/* Beyond this the calibration has nothing to say, and every list is probed. */
#define HIGHEST_RECALL 0.9999

/* With a fixed number of probes, reranking should lose next to nothing. */
#define RECALL_OF_FIXED_PROBES 0.98

/* A range search is calibrated as if k were this, since the rows in range are unknown. */
#define K_OF_A_RANGE 100

/* Where a search reads entries from. */
typedef enum Route
{
	ROUTE_LISTS,		/* the probed lists */
	ROUTE_KEYS_BY_LIST, /* the buckets: its keys' entries in the probed lists */
	ROUTE_WHOLE_KEYS	/* the buckets: all its keys' entries, with every_list */
} Route;

/* The options, as they apply to one generation. */
typedef struct SearchParams
{
	Route route;
	bool every_list; /* probe all the lists at once, without the coarse quantizer */
	bool flat;		 /* score from the stored vectors, not from codes */
	bool rerank_all; /* rerank every row that is scanned */
	int first_probes;
	int max_probes;
	bool adaptive; /* add lists until the recall is met; otherwise only to fill k */
	bool by_risk;  /* judge that by the risk of stopping; otherwise by the pruning cosine */
	float risk_limit;
	float alarm;
	float pruning_cosine;
	float range_cosine;	 /* for a query that max_distance would leave short of k rows; or 0 */
	bool assume_visible; /* every row is expected to pass, until a query sees otherwise */
	float margin;
	float far_margin; /* for rows far from the query, whose distances crowd together */
	float headroom;	  /* standard errors from an estimate to its upper bound; 0 for none */
	bool prune;		  /* scores bound keys; otherwise they only order the candidates */
	int64 budget;	  /* how many of a probe set's best passing rows may be reranked */
	int64 keep;		  /* how many candidates a query should keep at first */
} SearchParams;

typedef struct Probe
{
	int32 list;
	float score;
} Probe;

#define SHELL_NOT_KNOWN PG_UINT8_MAX

/* A candidate that is being reranked, or has been. */
typedef struct ResultRow
{
	double key;
	double distance;
	void *payload;
	VectorRef vector;
	ItemPointerData row;
	uint8 flags;
	uint8 shell; /* of its list, once its probe set is over */
	float score; /* the candidate's; once ranked, a float just above the key */
	union
	{
		uint32 list;
		float priority; /* of its list, once it has a shell */
	};
} ResultRow;

/* One query vector.  Fields that reranking reads share cache lines, then those of scanning. */
typedef struct QueryState
{
	ResultRow *results; /* between scans, the best rows: fetched, and in order */
	Vectors value;
	KeyMap row_keys;
	int number; /* its query's position in the request */
	bool prune;
	bool rerank_all;
	float margin;
	QueryTable table;
	Candidates candidates;

	/* probe.c */
	Int16Vector point;
	KeyMap list_keys;
	Probe *probe_set;
	int probe_count;
	int probed;
	uint8 *seen;	/* a bit for each list that has been probed */
	Probe *reserve; /* the unprobed lists that are nearest, or have the lowest bounds */
	int reserve_count;
	ListProfile *profile; /* NULL if it goes by bounds */
	int goal;			  /* how many lists it has decided to probe */
	float alarm;		  /* the risk that makes it go on; minus infinity once it has */
	float *bounds;
	float beyond; /* no other unprobed list has a lower bound */
	float pruning_cosine;

	/* rerank.c */
	int result_count;
	int result_capacity;
	int admitted; /* candidates that have become results */
	int refused;  /* winners that were dead, or failed the filter */
	int64 budget;
	float cutoff;		 /* the score at which a budget ran out */
	bool assume_visible; /* until it has fetched its first winners */
	bool filter_first;	 /* ask the filter before reranking */
} QueryState;

typedef struct Batch
{
	const SearchRequest *request;
	RowFilter *filter;
	MemoryContext caller; /* for payloads */
	Reader *reader;
	Selector *selector;
	QueryState *queries;
	int query_count;

	/* The queries still at work, ascending. */
	int32 *active;
	int active_count;

	/* The generation being searched. */
	int generation;
	const GenerationView *view;
	SearchParams params;

	/* If its graph is walked.  A candidate that links led to has a row number of 0. */
	const Graph *graph;
	bool later_only; /* scan only the entries that are not its nodes */

	struct Scanner *scanner;
	struct Reranker *reranker;
} Batch;

struct SearchMethod
{
	/* Fill in an answer for each query of the request; false if the search was abandoned. */
	bool (*search)(Batch *batch, Answer *answers);
	double (*bytes_per_query)(const GenerationView *view, const SearchOptions *options,
							  const Vectors *query);
};

/* params.c */
extern SearchParams search_params_for(const GenerationView *view, const SearchOptions *options,
									  bool has_conditions);

/* key_route.c: the same, given the request's selection. */
extern SearchParams key_route_params(const Batch *batch, int generation,
									 const SearchOptions *options, bool has_conditions);

/* probe.c */

/* Start on a generation: make every query active, and give it its first probe set. */
extern void probe_start(Batch *batch, int generation, SearchParams params);

/* Give these queries their next probe set, which is empty if they are done. */
extern void probe_next(Batch *batch, const int32 *queries, int count);

/* Cut a first probe set down to its nearest lists; and then make the others the probe set. */
extern void probe_keep_nearest(const Batch *batch, QueryState *query, int count);
extern void probe_take_rest(QueryState *query);

/* Stop assuming that rows are visible: from now on, probe as a filtered search would. */
extern void probe_as_filtered(const Batch *batch, QueryState *query);

/* scan.c */

/* Scan the active queries' probe sets for candidates, leaving out rows that are known to fail. */
extern void scan_probe_sets(Batch *batch, const RowSet *mask, const RowSet *refused);

/* rerank.c */

/* Start a query on the generation, or on a new probe set in it. */
extern void rerank_prepare(Batch *batch, QueryState *query);
extern void rerank_start_probe_set(Batch *batch, QueryState *query);

/* Turn the active queries' candidates into their best k results. */
extern void rerank_candidates(Batch *batch);

/* How many queries it takes through that together. */
extern int rerank_group_size(const Batch *batch);

/* If rows beyond the candidates' window could matter, move the window on and return true. */
extern bool rerank_needs_rescan(Batch *batch, QueryState *query);

/* row_filter.c */

/* The filter's callbacks, in the right memory context, noting what they refuse. */
extern bool row_filter_accept(const Batch *batch, int number, ItemPointer row, void **payload);
extern bool row_filter_next_round(const Batch *batch, int unfinished);

/* Call "visit" for each task whose row is visible, with its value.  Keys are row numbers. */
typedef void (*ValueVisitor)(void *arg, const Task *task, const Vectors *value);
extern void row_filter_fetch_each(const Batch *batch, TaskList *list, ValueVisitor visit,
								  void *arg);

/* Call this before each task, to prefetch the table rows of the tasks a little way ahead. */
extern void row_filter_prefetch(const Batch *batch, TaskList *list, int at);

#endif
