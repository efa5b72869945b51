/*
 * scan_stream.c
 *	  Turns searches for a fixed number of rows into a scan that returns as many
 *	  rows as one without the index.
 *
 * Rows come in three runs.  Those whose distance is NULL or NaN lead or trail, as
 * the statement sorts them, and come from a sort.  Between them are the ranked
 * rows, which come from one search: the first that is deep enough for the rows that
 * are wanted and their ties.  A search that comes back short has found every ranked
 * row.  The sort takes over from a search that would not fit in memory, or would
 * cost more than its share of a scan of the table.
 *
 * In SCAN_OPEN_ENDED nobody knows what is deep enough.  Each search's rows are
 * returned, and then a deeper one's that have not come before.
 */
#include "postgres.h"

#include <math.h>

#include "executor/executor.h"
#include "utils/memutils.h"

#include "executor/scan_batcher.h"
#include "executor/scan_sort.h"
#include "executor/scan_stream.h"
#include "parallel/group_search.h"

/* A deeper search is for this many doublings more. */
#define DEPTH_DOUBLINGS 2

/* Rows may be dropped above an open-ended scan, so it starts with this many times the LIMIT. */
#define OPEN_MARGIN 2

/* Under a LIMIT above ALWAYS_SEARCHED, a distance bound is first searched for so many rows. */
#define FIRST_RANGE_ROWS 64
#define RANGE_GROWTH 8

/* Products of single-precision vectors within these lengths neither overflow nor vanish. */
#define ORDINARY_LENGTH 1e10

typedef enum Phase
{
	PHASE_NEW,
	PHASE_LEADERS,
	PHASE_ANSWER,
	PHASE_REST,
	PHASE_UNSORTED, /* straight from a rows plan */
	PHASE_DONE
} Phase;

struct Stream
{
	const ScanPlan *plan;
	TableSearch *search;
	Batcher *batcher;
	Ranking *ranking;
	RowSort *leaders;
	RowSort *rest;
	ExprState *limit;
	ExprState *page;

	/* The steps of one page share all that follows. */
	int step;
	int last_step; /* 0 unless BatchIvfPages has said otherwise */
	bool is_new_step;
	MemoryContext context;
	bool started;
	int64 base; /* the rows or groups that step 0 wants; SEARCH_ALL_ROWS without a LIMIT */
	Vectors query;
	bool has_read_query;
	int range_depths; /* taken by the shallow searches of a range */
	Answer answer;
	bool is_complete; /* the answer has every ranked row, or group */
	bool is_exact;	  /* it comes from an exact scan, which must not be repeated */
	double spent;	  /* on its searches */
	int sorted_kinds; /* "rest" has taken over, for these */

	/* One scan. */
	Phase phase;
	int64 wanted; /* rows; groups are counted by the search */
	int64 returned;
	double last_distance;
	bool last_is_null;
	int doublings; /* of the answer's k */
	int64 position;
	TableRows *source; /* in PHASE_UNSORTED */
	RowSet *earlier;   /* in SCAN_OPEN_ENDED: the rows of the shallower answers */
};

static bool
admits_distance(void *ranking, double distance)
{
	return ranking_admits(ranking, distance, false);
}

Stream *
stream_begin(ScanPlan *plan, TableSearch *search)
{
	Stream *stream = palloc0(sizeof(Stream));

	stream->plan = plan;
	stream->search = search;
	stream->batcher = batcher_begin(plan, search);
	stream->ranking = ranking_begin(plan, search->rows->node);
	stream->leaders = row_sort_begin(search, stream->ranking);
	stream->rest = row_sort_begin(search, stream->ranking);
	stream->context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf scan", ALLOCSET_SMALL_SIZES);
	stream->limit = rows_compile(search->rows, plan->limit);
	stream->page = rows_compile(search->rows, plan->page);
	if (plan->groups != NIL)
		group_search_begin(search, (List *) formula_detach((Node *) plan->groups, plan->distance),
						   admits_distance, stream->ranking);
	return stream;
}

void
stream_end(Stream *stream)
{
	row_sort_clear(stream->leaders);
	row_sort_clear(stream->rest);
}

static void
forget_query(Stream *stream)
{
	stream_end(stream);
	MemoryContextReset(stream->context);
	stream->started = false;
	stream->earlier = NULL;
}

void
stream_set_step(Stream *stream, int step, int last_step)
{
	if (step == 0)
		forget_query(stream);
	stream->step = step;
	stream->last_step = last_step;
	stream->is_new_step = step > 0;
	batcher_switch_step(stream->batcher, step);
	if (stream->plan->facts.batching != BATCHING_NEEDLESS)
		table_search_switch_step(stream->search, step);
}

void
stream_rescan(Stream *stream, const Bitmapset *changed)
{
	/* A step marks one parameter as changed. */
	if (!stream->is_new_step || bms_membership(changed) != BMS_SINGLETON)
		forget_query(stream);
	stream->is_new_step = false;
	stream->returned = 0;
	stream->phase = PHASE_NEW;
	batcher_rescan(stream->batcher, changed);
}

static bool
is_open_ended(const Stream *stream)
{
	return stream->plan->facts.mode == SCAN_OPEN_ENDED;
}

static bool
keeps_ties(const Stream *stream)
{
	return stream->plan->facts.mode == SCAN_WITH_TIES;
}

static int64
saturate(double count)
{
	return count < 1e18 ? (int64) count : SEARCH_ALL_ROWS;
}

/* How many rows the scan returns at this step, ties aside. */
static int64
rows_at_step(const Stream *stream, int step)
{
	if (is_open_ended(stream) || stream->plan->groups != NIL)
		return SEARCH_ALL_ROWS;
	return saturate(ldexp((double) stream->base, step));
}

static const Vectors *
current_query(Stream *stream)
{
	if (!stream->has_read_query)
		batcher_read_query(stream->batcher, &stream->query);
	stream->has_read_query = true;
	return &stream->query;
}

static void
fill_sort(Stream *stream, RowSort *sort, int kinds, bool from_index)
{
	SortRequest request = {.kinds = kinds,
						   .from_index = from_index,
						   .excluded = stream->earlier,
						   .wanted = rows_at_step(stream, stream->last_step),
						   .with_ties = keeps_ties(stream),
						   .all_tie = kinds == ROWS_NULL || current_query(stream)->count == 0,
						   .rereadable = stream->last_step > 0};

	row_sort_fill(sort, &request);
}

/* Under a NULL query all rows tie.  If the ties are wanted too, a sort could drop none. */
static bool
start_unsorted(Stream *stream)
{
	if (current_query(stream)->count > 0 || stream->last_step > 0 || is_open_ended(stream) ||
		!(keeps_ties(stream) || stream->plan->groups != NIL) || stream->plan->range_quals != NIL ||
		stream->search->rows->node->state->es_epq_active != NULL)
		return false;
	stream->source = table_search_query_rows(stream->search);
	if (stream->source->cache->matches != NULL)
		return false;
	rows_start_scan(stream->source);
	stream->phase = PHASE_UNSORTED;
	return true;
}

static void
hand_over_to_sort(Stream *stream, int kinds)
{
	if ((kinds & ROWS_NULL) && start_unsorted(stream))
		return;
	fill_sort(stream, stream->rest, kinds, false);
	stream->sorted_kinds = kinds;
	stream->phase = PHASE_REST;
}

/*
 * pgvector's sums can overflow to NaN for a row that the index takes to have a
 * distance.  Only the table shows such rows.  Missing one is a loss of recall,
 * unless it changes the number of rows, or the search is meant to miss nothing.
 */
static bool
must_look_for_overflow(Stream *stream, bool count_depends)
{
	const TableSearch *search = stream->search;
	const Vectors *query = current_query(stream);
	double squares = 0;

	if (!space_pair_may_be_nan(search->space))
		return false;
	for (int64 i = 0; i < (int64) query->count * query->dims; i++)
		squares += (double) query->values[i] * query->values[i];
	return count_depends || search->options.recall >= 1 ||
		   search->options.probes >= Max(search->summary.lists, 1) ||
		   sqrt(squares) > ORDINARY_LENGTH || sqrt(squares) < 1 / ORDINARY_LENGTH;
}

/* Sort the rows of these kinds, for a query that has a distance.  False if there are none. */
static bool
sort_unranked(Stream *stream, RowSort *sort, int kinds, bool count_depends)
{
	TableSearch *search = stream->search;
	bool overflows = (kinds & ROWS_NAN) && must_look_for_overflow(stream, count_depends);

	if (!overflows && search->space->metric != METRIC_COSINE)
		kinds &= ~ROWS_NAN;
	if (kinds == 0 || (!overflows && search->rows->cache->all_have_distance))
		return false;
	fill_sort(stream, sort, kinds, !overflows && search->index != NULL);
	return !row_sort_is_empty(sort);
}

static void
start_trailers(Stream *stream)
{
	Ranking *ranking = stream->ranking;

	stream->phase = PHASE_DONE;
	if (ranking->trailing == 0 || stream->answer.has_every_row)
		return;
	if (!space_has_distance(stream->search->space, current_query(stream)))
		hand_over_to_sort(stream, ranking->trailing);
	else if (stream->search->options.max_probes == 0 &&
			 sort_unranked(stream, stream->rest, ranking->trailing,
						   ranking->range.high == INFINITY))
		stream->phase = PHASE_REST;
}

static int64
most_searched(const Stream *stream)
{
	Size each = stream->plan->groups != NIL ? GROUP_BYTES : sizeof(Neighbor) << DEPTH_DOUBLINGS;

	return (int64) Max(budget_bytes(BUDGET_QUERIES) / each, ALWAYS_SEARCHED);
}

/* One row beyond those wanted shows whether any ties with the last. */
static int64
k_after(const Stream *stream, int doublings)
{
	double first = (double) stream->base;

	if (is_open_ended(stream))
		first *= OPEN_MARGIN;
	else if (keeps_ties(stream) && stream->plan->groups == NIL)
		first++;
	return saturate(ldexp(first, doublings));
}

/*
 * A search for groups turns to its own exact scan, and a small one in a join shares that scan
 * with other queries, so those go on unless the index has been dear.
 */
static bool
deeper_search_pays(Stream *stream, int64 k)
{
	const Vectors *query = current_query(stream);

	if (stream->plan->groups != NIL)
		return true;
	if (stream->plan->facts.batching == BATCHING_ON && k <= ALWAYS_SEARCHED)
		return !table_search_has_overspent(stream->search, query, stream->spent);
	return table_search_depth_pays(stream->search, query, k, 1, stream->spent);
}

/* Returns false if the sort should take over. */
static bool
search_at(Stream *stream, int depth, int64 k)
{
	Span range = stream->ranking->range;
	MicroBatch batch = {.k = k, .min_distance = range.low, .max_distance = range.high};
	int64 found;

	if (depth >= MAX_DEPTHS || k > most_searched(stream) || stream->is_exact ||
		(depth + stream->step > 0 && !deeper_search_pays(stream, k)))
		return false;
	if (stream->last_step > 0 || keeps_ties(stream))
		batch.exact_k = Max(Min(k_after(stream, stream->last_step), most_searched(stream)), k + 1);

	stream->answer = (Answer){0};
	if (range.low <= range.high)
		stream->answer = batcher_answer(stream->batcher, depth, &batch);
	stream->spent += stream->answer.cost;
	found = stream->answer.count - stream->answer.tied;
	stream->is_exact = found > k;
	stream->is_complete = found < (stream->is_exact ? batch.exact_k : k);
	return true;
}

/* So that the cost follows the rows in range, and not a LIMIT that only stands for "all". */
static void
try_shallow_range(Stream *stream)
{
	if (stream->ranking->range.high == INFINITY || stream->base <= ALWAYS_SEARCHED)
		return;
	for (int64 k = FIRST_RANGE_ROWS; k <= stream->base / RANGE_GROWTH; k *= RANGE_GROWTH)
		if (!search_at(stream, stream->range_depths++, k) || stream->is_complete)
			return;
}

/* Each depth must stand for one k, since the batcher keeps the answers by depth. */
static bool
search_doubled(Stream *stream)
{
	int depth = (stream->doublings - stream->step) / DEPTH_DOUBLINGS;

	return search_at(stream, stream->range_depths + depth, k_after(stream, stream->doublings));
}

/* Does the answer hold all that is still wanted of it? */
static bool
is_deep_enough(Stream *stream)
{
	const Answer *answer = &stream->answer;
	int64 missing = stream->wanted - stream->returned;
	int64 last = -1;

	if (stream->is_complete || is_open_ended(stream))
		return true;
	if (stream->plan->groups != NIL)
		return answer->count - answer->tied >= k_after(stream, stream->step);
	while (missing > 0 && ++last < answer->count)
		missing -= ranking_admits(stream->ranking, answer->neighbors[last].distance, false);
	return missing == 0 &&
		   (!keeps_ties(stream) || !ranking_ties(stream->ranking, answer->neighbors[last].distance,
												 answer->neighbors[answer->count - 1].distance));
}

/* Start on the ranked rows, with a search of so many doublings or more. */
static void
start_ranked(Stream *stream, int doublings)
{
	bool kept = stream->is_complete || (stream->is_exact && !is_open_ended(stream));

	stream->phase = PHASE_ANSWER;
	stream->position = 0;
	stream->doublings = doublings;
	if (kept && is_deep_enough(stream))
		return;
	for (; stream->sorted_kinds == 0 && search_doubled(stream);
		 stream->doublings += DEPTH_DOUBLINGS)
		if (is_deep_enough(stream))
			return;
	hand_over_to_sort(stream, ROWS_ANY & ~stream->ranking->leading);
}

/* A row that leads may not be its group's best.  Then every group's best ranked row is needed. */
static void
move_past_leaders(Stream *stream)
{
	if (stream->returned >= stream->wanted)
		stream->phase = PHASE_DONE;
	else if (stream->returned == 0 || !stream->plan->facts.leaders_may_lose)
		start_ranked(stream, stream->step);
	else if (stream->is_complete ||
			 (stream->sorted_kinds == 0 &&
			  search_at(stream, MAX_DEPTHS - 1, most_searched(stream)) && stream->is_complete))
		start_ranked(stream, 0);
	else
		hand_over_to_sort(stream, ROWS_ANY & ~stream->ranking->leading);
}

/* By inner product a zero query ties with every row, so no search can find all the ties. */
static bool
wants_every_row(Stream *stream)
{
	const Vectors *query;

	if (!keeps_ties(stream) || stream->search->space->metric != METRIC_IP)
		return false;
	query = current_query(stream);
	return query->count > 0 && vector_is_zero(query->values, query->dims);
}

/* Returns false if no row can be wanted.  An open-ended page must not depend on its OFFSET. */
static bool
start_query(Stream *stream)
{
	ExprContext *context = stream->search->rows->context;
	bool by_page = stream->page != NULL && (stream->last_step > 0 || is_open_ended(stream));
	bool isnull;
	Datum count;

	ResetExprContext(context);
	count = ExecEvalExprSwitchContext(by_page ? stream->page : stream->limit, context, &isnull);
	stream->base = isnull ? SEARCH_ALL_ROWS : DatumGetInt64(count);
	if (stream->base <= 0 || !ranking_start(stream->ranking))
		return false;

	batcher_start_query(stream->batcher);
	stream->started = true;
	stream->has_read_query = stream->is_complete = stream->is_exact = false;
	stream->range_depths = stream->sorted_kinds = 0;
	stream->spent = 0;
	if (!stream->ranking->usable || stream->base == SEARCH_ALL_ROWS || wants_every_row(stream) ||
		(stream->ranking->leading != 0 &&
		 (stream->search->index == NULL ||
		  !space_has_distance(stream->search->space, current_query(stream)))))
		stream->sorted_kinds = ROWS_ANY;
	else
		try_shallow_range(stream);
	return true;
}

static void
start_scan(Stream *stream)
{
	stream->phase = PHASE_DONE;
	if (!stream->started && !start_query(stream))
		return;
	stream->wanted = rows_at_step(stream, stream->step);
	if (stream->sorted_kinds == ROWS_ANY)
		hand_over_to_sort(stream, ROWS_ANY);
	else if (sort_unranked(stream, stream->leaders, stream->ranking->leading, false))
		stream->phase = PHASE_LEADERS;
	else
		start_ranked(stream, stream->step);
}

static void
move_past_answer(Stream *stream)
{
	if (stream->returned >= stream->wanted || !(stream->is_complete || is_open_ended(stream)))
	{
		stream->phase = PHASE_DONE;
		return;
	}
	if (stream->earlier == NULL && !stream->is_complete)
		stream->earlier = rowset_create(MaxAllocSize);
	for (int64 i = 0; stream->earlier != NULL && i < stream->answer.count; i++)
		if (!rowset_add(stream->earlier, &stream->answer.neighbors[i].row))
			ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
					errmsg("a batchivf scan has returned more rows than it can keep track of"));
	if (stream->is_complete)
		start_trailers(stream);
	else
		start_ranked(stream, stream->doublings + DEPTH_DOUBLINGS);
}

static bool
next_in_answer(Stream *stream, Neighbor *next, bool *isnull)
{
	*isnull = false;
	while (stream->position < stream->answer.count)
	{
		table_search_prefetch_later(&stream->answer, stream->position);
		*next = stream->answer.neighbors[stream->position++];
		if (ranking_admits(stream->ranking, next->distance, false) &&
			(stream->earlier == NULL || !rowset_contains(stream->earlier, &next->row)))
			return true;
	}
	return false;
}

static bool
next_row(Stream *stream, Neighbor *next, bool *isnull)
{
	for (;;)
	{
		MemoryContext caller;

		if (stream->phase == PHASE_DONE)
			return false;
		if (stream->phase == PHASE_REST)
			return row_sort_next(stream->rest, next, isnull);
		if (stream->phase == PHASE_UNSORTED)
		{
			*next = (Neighbor){0};
			*isnull = true;
			return rows_fetch_next(stream->search->rows, stream->source);
		}
		if (stream->phase == PHASE_ANSWER && next_in_answer(stream, next, isnull))
			return true;
		if (stream->phase == PHASE_LEADERS && row_sort_next(stream->leaders, next, isnull))
			return true;

		caller = MemoryContextSwitchTo(stream->context);
		if (stream->phase == PHASE_NEW)
			start_scan(stream);
		else if (stream->phase == PHASE_LEADERS)
			move_past_leaders(stream);
		else
			move_past_answer(stream);
		MemoryContextSwitchTo(caller);
	}
}

/* Under an order that is not the distance's, a NULL distance may tie with any other. */
static bool
ties_with_last(Stream *stream, const Neighbor *next, bool isnull)
{
	if (isnull || stream->last_is_null)
		return isnull == stream->last_is_null || !stream->ranking->usable;
	return ranking_ties(stream->ranking, next->distance, stream->last_distance);
}

bool
stream_next(Stream *stream, Neighbor *next, bool *distance_is_null)
{
	bool past_limit = stream->phase != PHASE_NEW && stream->returned >= stream->wanted;

	if ((past_limit && !keeps_ties(stream)) || !next_row(stream, next, distance_is_null) ||
		(past_limit && !ties_with_last(stream, next, *distance_is_null)))
	{
		stream->phase = PHASE_DONE;
		return false;
	}
	stream->returned++;
	stream->last_distance = next->distance;
	stream->last_is_null = *distance_is_null;
	return true;
}
