/*
 * scan_keys.c
 *	  Scoring all the rows of a request's keys from their codes.
 *
 * A block of a bucket has rows of many lists, so the kernel gives only the part
 * of an estimate that the code decides, and each row adds its own list's score.
 * Centroids are scored as the first row needs them, so a small key pays for few.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/select.h"
#include "search/scanner.h"

/* The keys' entries are read once for each slice of queries, whose list scores take this much. */
#define SLICE_BYTES ((Size) 2 * 1024 * 1024)
#define LARGEST_SLICE 128

/* For one query and one list: its score, and an estimate's standard error for a scale of 1. */
typedef struct ListTerms
{
	float score;
	float error;
} ListTerms;

typedef struct KeyScan
{
	const Model *model;
	int list_blocks;
	int capacity;
	int16 *panel;

	/* The slice. */
	int count;
	QueryState *queries[LARGEST_SLICE];
	const void *tables[LARGEST_SLICE];
	Lane lanes[LARGEST_SLICE];
	ListTerms *terms; /* [query][list] */
	uint32 *known;	  /* a bit for each list */
	float *scores;	  /* [query][KERNEL_ROWS] */

	/* The chunk. */
	Scratch room;
	uint32 *wanted;
	uint32 *lists; /* one of a wanted row stands in for that of any other */
} KeyScan;

static KeyScan *
key_scan_for(Scanner *scanner)
{
	const Model *model = scanner->batch->view->model;
	KeyScan *scan = scanner->keys;
	Size each;

	if (scan != NULL && scan->model == model)
		return scan;
	scanner->keys = scan = palloc(sizeof(KeyScan));
	scan->model = model;
	scan->list_blocks = (model->lists + KERNEL_ROWS - 1) / KERNEL_ROWS;
	each = model->lists * sizeof(ListTerms);
	scan->capacity =
		(int) Min(Max(SLICE_BYTES / each / KERNEL_LANES, 1) * KERNEL_LANES, LARGEST_SLICE);
	scan->panel = palloc_cache_aligned(codes_panel_bytes(model));
	scan->terms = palloc(Min(scan->capacity, scanner->batch->query_count) * each);
	scan->known = palloc(scan->list_blocks * sizeof(uint32));
	scan->scores =
		palloc(Min(scan->capacity, scanner->batch->query_count) * sizeof(float) * KERNEL_ROWS);
	scan->room = (Scratch){0};
	return scan;
}

static void
start_slice(const Scanner *scanner, KeyScan *scan, int first)
{
	scan->count = Min(scan->capacity, scanner->member_count - first);
	memset(scan->known, 0, scan->list_blocks * sizeof(uint32));
	for (int m = 0; m < scan->count; m++)
	{
		QueryState *query = scan->queries[m] =
			&scanner->batch->queries[scanner->members[first + m]];

		scan->tables[m] = query->table.data;
		scan->lanes[m] = codes_lane(scan->model, &query->table, 0, 0, INFINITY);
	}
}

/* Score those of a block's lists that have bits in "needed". */
static void
score_centroids(KeyScan *scan, uint32 list_block, uint32 needed)
{
	const Model *model = scan->model;
	const Int16Vector *points[LARGEST_SLICE];
	float *targets[LARGEST_SLICE];
	Size first = (Size) list_block * KERNEL_ROWS;

	if (needed == 0)
		return;
	for (Size m = 0; m < (Size) scan->count; m++)
	{
		points[m] = &scan->queries[m]->point;
		targets[m] = scan->scores + m * KERNEL_ROWS;
	}
	needed = coarse_score_some(model->coarse, (int) list_block, needed,
							   pretransform_is_ip(model->transform), points, targets, scan->count);
	needed &= PG_UINT32_MAX >> (KERNEL_ROWS - Min(model->lists - first, KERNEL_ROWS));
	for (Size m = 0; m < (Size) scan->count; m++)
	{
		ListTerms *restrict terms = scan->terms + m * model->lists + first;
		const QueryTable *table = &scan->queries[m]->table;

		for (uint32 bits = needed; bits != 0; bits &= bits - 1)
		{
			int i = pg_rightmost_one_pos32(bits);
			float score = scan->scores[m * KERNEL_ROWS + i];

			terms[i] =
				(ListTerms){score, codes_error(model->transform, model->codec, table, score)};
		}
	}
	scan->known[list_block] |= needed;
}

/* Choose a chunk's rows, and score their centroids.  Packed rows come in the order of those. */
static void
prepare_chunk(const Scanner *scanner, KeyScan *scan, const Chunk *chunk)
{
	int blocks = chunk_blocks(chunk);
	uint32 list_block = 0;
	uint32 needed = 0;

	scan->wanted = scratch_reserve(&scan->room, CurrentMemoryContext,
								   sizeof(uint32) * blocks * (1 + BLOCK_ROWS));
	scan->lists = scan->wanted + blocks;
	for (Size block = 0; block < (Size) blocks; block++)
	{
		uint32 wanted = scan->wanted[block] = scanner_wanted_rows(scanner, chunk, (int) block);
		const uint32 *lists = chunk->lists + block * BLOCK_ROWS;

		scanner->batch->request->stats->rows_scored += (int64) pg_popcount32(wanted) * scan->count;
		for (int slot = 0; wanted != 0 && slot < BLOCK_ROWS; slot++)
		{
			uint32 list = lists[(wanted >> slot & 1) ? slot : pg_rightmost_one_pos32(wanted)];

			scan->lists[block * BLOCK_ROWS + slot] = list;
			if (list / KERNEL_ROWS != list_block)
			{
				score_centroids(scan, list_block, needed & ~scan->known[list_block]);
				list_block = list / KERNEL_ROWS;
				needed = 0;
			}
			needed |= 1U << list % KERNEL_ROWS;
		}
	}
	score_centroids(scan, list_block, needed & ~scan->known[list_block]);
}

static inline void
add_candidate(const Scanner *scanner, const Chunk *chunk, int entry, QueryState *query, float score,
			  float upper_bound)
{
	ItemPointer row = chunk_row_id(chunk, entry);

	if (scanner_may_pass(scanner, row, entry))
		candidates_add(&query->candidates, score, upper_bound, chunk_vector(chunk, entry),
					   row_number(row));
}

/* Make candidates of a block's rows with the lowest possible score, so that all are reranked. */
static void
add_unscored(const Scanner *scanner, const Chunk *chunk, int block, uint32 wanted,
			 QueryState *query)
{
	for (; wanted != 0; wanted &= wanted - 1)
		add_candidate(scanner, chunk, block * BLOCK_ROWS + pg_rightmost_one_pos32(wanted), query,
					  -INFINITY, -INFINITY);
	candidates_make_room(&query->candidates);
}

static inline void
collect_hits(const Scanner *scanner, const KeyScan *scan, const Chunk *chunk, int block,
			 uint32 wanted, int member, const float *estimates)
{
	QueryState *query = scan->queries[member];
	const ListTerms *terms = scan->terms + (Size) member * scan->model->lists;
	const uint32 *lists = scan->lists + (Size) block * BLOCK_ROWS;
	const float *scales = ((const RowTerms *) (chunk->blocks + block * chunk->block_stride))->scale;
	float margin = query->margin;
	float headroom = margin + scanner->batch->params.headroom;
	ListTerms own[BLOCK_ROWS];
	float scores[BLOCK_ROWS];
	int32 hits[BLOCK_ROWS + SELECT_SLACK];
	int count;

	/* In two loops, so that the second is done in vectors. */
	for (int slot = 0; slot < BLOCK_ROWS; slot++)
		own[slot] = terms[lists[slot]];
	for (int slot = 0; slot < BLOCK_ROWS; slot++)
		scores[slot] = estimates[slot] + own[slot].score - margin * own[slot].error * scales[slot];

	count = kernels()->positions_at_most(scores, BLOCK_ROWS, query->candidates.limit, hits);
	for (int i = 0; i < count; i++)
	{
		int slot = hits[i];

		if (wanted >> slot & 1)
			add_candidate(scanner, chunk, block * BLOCK_ROWS + slot, query, scores[slot],
						  scores[slot] + headroom * own[slot].error * scales[slot]);
	}
	candidates_make_room(&query->candidates);
}

/* Score a block for the slice's queries from first to end - 1. */
static void
score_block(const Scanner *scanner, const KeyScan *scan, const Chunk *chunk, int block,
			uint32 wanted, int first, int end)
{
	const uint8 *codes = chunk->blocks + block * chunk->block_stride;
	const void *opened = codes_open_block(scan->model, codes, scan->panel);

	for (; first < end; first += KERNEL_LANES)
	{
		int lanes = Min(KERNEL_LANES, end - first);
		float estimates[KERNEL_LANES][BLOCK_ROWS] pg_attribute_aligned(32);
		uint32 hits[KERNEL_LANES];

		codes_score(scan->model, codes, opened, scan->tables + first, scan->lanes + first, lanes,
					estimates[0], hits);
		for (int l = 0; l < lanes; l++)
		{
			if (scan->queries[first + l]->rerank_all)
				add_unscored(scanner, chunk, block, wanted, scan->queries[first + l]);
			else
				collect_hits(scanner, scan, chunk, block, wanted, first + l, estimates[l]);
		}
	}
}

/* As in scan_codes.c, either a few queries' tables or a decoded block stay in the cache. */
static void
score_chunk(const Scanner *scanner, KeyScan *scan, const Chunk *chunk)
{
	int together = codes_panel_bytes(scan->model) == 0 ? KERNEL_LANES : scan->count;

	prepare_chunk(scanner, scan, chunk);
	for (int first = 0; first < scan->count; first += together)
	{
		CHECK_FOR_INTERRUPTS();
		for (int block = 0; block < chunk_blocks(chunk); block++)
		{
			if (scan->wanted[block] != 0)
				score_block(scanner, scan, chunk, block, scan->wanted[block], first,
							Min(first + together, scan->count));
		}
	}
}

static void
add_all_unscored(const Scanner *scanner)
{
	Batch *batch = scanner->batch;
	Chunk chunk;

	selector_start_keys(batch->selector, batch->generation, ALL_LISTS);
	while (selector_next_chunk(batch->selector, &chunk))
	{
		for (int block = 0; block < chunk_blocks(&chunk); block++)
		{
			uint32 wanted = scanner_wanted_rows(scanner, &chunk, block);

			CHECK_FOR_INTERRUPTS();
			batch->request->stats->rows_scored +=
				(int64) pg_popcount32(wanted) * scanner->member_count;
			for (int m = 0; wanted != 0 && m < scanner->member_count; m++)
				add_unscored(scanner, &chunk, block, wanted, &batch->queries[scanner->members[m]]);
		}
	}
}

void
scan_whole_keys(Scanner *scanner)
{
	Batch *batch = scanner->batch;
	KeyScan *scan;
	Chunk chunk;

	if (batch->params.rerank_all)
	{
		add_all_unscored(scanner);
		return;
	}
	scan = key_scan_for(scanner);
	for (int first = 0; first < scanner->member_count; first += scan->count)
	{
		start_slice(scanner, scan, first);
		selector_start_keys(batch->selector, batch->generation, ALL_LISTS);
		while (selector_next_chunk(batch->selector, &chunk))
			score_chunk(scanner, scan, &chunk);
	}
}
