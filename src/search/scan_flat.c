/*
 * scan_flat.c
 *	  Scoring a list's rows from their stored vectors.
 *
 * The score is the true key, rounded down.  Lower bounds only decide for which
 * pairs it is computed, since their rounding varies with the batch.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/select.h"
#include "search/scanner.h"

typedef struct FlatScan
{
	LowerBounds *lower;
	int capacity;
	int count;
	Size row_bytes;
	char *vectors;
	Candidate *rows;
	int32 *positions;
} FlatScan;

static FlatScan *
flat_scan_create(const Batch *batch)
{
	FlatScan *scan = palloc0(sizeof(FlatScan));
	const float **queries = palloc(sizeof(float *) * batch->query_count);
	int dims = batch->reader->dims;

	for (int q = 0; q < batch->query_count; q++)
		queries[q] = batch->queries[q].value.values;
	scan->lower =
		lower_bounds_create(batch->request->space->metric, dims, queries, batch->query_count);
	scan->capacity = lower_bounds_tile_rows(dims);
	scan->row_bytes = scanned_bytes(batch->request->space->metric, dims);
	scan->vectors = palloc(scan->capacity * scan->row_bytes);
	scan->rows = palloc(sizeof(Candidate) * scan->capacity);
	scan->positions = palloc(sizeof(int32) * (scan->capacity + SELECT_SLACK));
	return scan;
}

/* Scores cannot tell this among ties, which would otherwise fill one window after another. */
static inline bool
loses_to_results(const QueryState *query, int64 k, double distance, uint64 row)
{
	const ResultRow *last = query->result_count == k ? &query->results[k - 1] : NULL;

	return last != NULL && last->key <= key_of(&query->row_keys, distance) &&
		   (distance > last->distance ||
			(distance == last->distance && row > row_number(&last->row)));
}

static void
visit_bounds(void *arg, int member, const float *bounds)
{
	const Scanner *scanner = arg;
	const FlatScan *scan = scanner->flat;
	QueryState *query = &scanner->batch->queries[member];
	Candidates *candidates = &query->candidates;
	const SearchRequest *request = scanner->batch->request;
	double nearest_wanted = /* under maxsim the bounds are on a sum of these distances */
		request->space->metric == METRIC_MAXSIM ? -INFINITY : request->options.min_distance;
	int count =
		kernels()->positions_at_most(bounds, scan->count, candidates->limit, scan->positions);

	for (int i = 0; i < count; i++)
	{
		int at = scan->positions[i];
		double distance;
		float score;

		if (bounds[at] > candidates->limit)
			continue;
		distance = lower_bounds_distance(scan->lower, request->space, at, 1, member, &query->value);
		score = float_below(key_of(&query->row_keys, distance));
		if (!(distance >= nearest_wanted) || score > candidates->limit ||
			(candidates->has_end && score == candidates->window_end.score &&
			 scan->rows[at].row > candidates->window_end.row) ||
			loses_to_results(query, request->options.k, distance, scan->rows[at].row))
			continue;
		candidates_add(candidates, score, score, scan->rows[at].vector, scan->rows[at].row);
		candidates_make_room(candidates);
	}
}

static float
key_limit(void *arg, int member)
{
	return ((const Scanner *) arg)->batch->queries[member].candidates.limit;
}

void
scan_flush_flat(Scanner *scanner)
{
	FlatScan *scan = scanner->flat;

	if (scan == NULL || scan->count == 0)
		return;
	CHECK_FOR_INTERRUPTS();
	if (!scanner->batch->reader->stale)
		scanner->batch->request->stats->rows_scored +=
			(int64) scan->count * lower_bounds_compute(scan->lower, scan->vectors, scan->count,
													   scanner->members, scanner->member_count,
													   key_limit, visit_bounds, scanner);
	scan->count = 0;
}

/* Copy out the vectors of the last rows of the tile, which are consecutive entries. */
static void
copy_run(const Scanner *scanner, int length)
{
	const FlatScan *scan = scanner->flat;
	Reader *reader = scanner->batch->reader;
	int first = scan->count - length;

	if (length > 0)
		reader_copy_vectors(reader, scan->rows[first].vector, length,
							scan->vectors + first * scan->row_bytes);
}

static void
add_chunk(Scanner *scanner, const Chunk *chunk)
{
	FlatScan *scan = scanner->flat;
	uint32 wanted = 0;
	int run = 0;

	for (int entry = 0; entry < chunk->count; entry++, wanted >>= 1)
	{
		ItemPointer row = chunk_row_id(chunk, entry);
		VectorRef vector = chunk_vector(chunk, entry);
		bool taken;

		if (entry % BLOCK_ROWS == 0)
			wanted = scanner_wanted_rows(scanner, chunk, entry / BLOCK_ROWS);
		taken = (wanted & 1) && scanner_may_pass(scanner, row, entry) &&
				(chunk->serials == NULL || reader_resolve(scanner->batch->reader, &vector));
		if (taken)
		{
			scan->rows[scan->count++] = (Candidate){vector, row_number(row)};
			run++;
		}

		/* A bucket's entries have their vectors in different places. */
		if (!taken || chunk->serials != NULL || scan->count == scan->capacity)
		{
			copy_run(scanner, run);
			run = 0;
		}
		if (scan->count == scan->capacity)
			scan_flush_flat(scanner);
	}
	copy_run(scanner, run);
}

void
scan_list_flat(Scanner *scanner)
{
	Chunk chunk;

	while (selector_next_chunk(scanner->batch->selector, &chunk))
	{
		if (scanner->flat == NULL)
			scanner->flat = flat_scan_create(scanner->batch);
		CHECK_FOR_INTERRUPTS();
		add_chunk(scanner, &chunk);
	}

	/* A tile that holds one list's rows fits in a small ball, which rules out more queries. */
	if (scanner->flat != NULL && scanner->flat->count >= FEWEST_PRUNED_ROWS)
		scan_flush_flat(scanner);
}
