/*
 * scan_codes.c
 *	  Scoring a list's rows from their codes: the innermost loop of a search.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/pg_bitutils.h"

#include "kernels/select.h"
#include "search/scanner.h"

/* Moving a row to another block costs about as much as scoring this many blocks: a judgement. */
#define MOVE_COST 5

/* So many blocks are scored before any hit is looked at, which spares branches and candidates. */
#define BLOCKS_AT_ONCE 12
#define ROWS_AT_ONCE (BLOCKS_AT_ONCE * BLOCK_ROWS)

/* One query's hits in those blocks. */
typedef struct Hits
{
	int32 slots[ROWS_AT_ONCE + SELECT_SLACK]; /* in the chunk */
	float scores[ROWS_AT_ONCE];
	float upper_bounds[ROWS_AT_ONCE];
	int32 kept[ROWS_AT_ONCE + SELECT_SLACK];
} Hits;

typedef struct CodedScan
{
	const Model *model;

	/* For each query that probes the list. */
	Lane *lanes;
	const void **tables;
	float *headroom; /* from a row's score to its upper bound, for a scale of 1 */

	/* For each block of the chunk, and for each row once they are packed together. */
	Scratch room;
	uint32 *wanted;
	int32 *origins;
	bool packed;

	/* For each of those blocks. */
	float (*scores)[KERNEL_LANES][BLOCK_ROWS];
	uint32 (*hits)[KERNEL_LANES];
	Hits *found;

	int16 *panel;
	uint8 *code;
} CodedScan;

static CodedScan *
coded_scan_for(Scanner *scanner)
{
	const Model *model = scanner->batch->view->model;
	CodedScan *scan = scanner->coded;

	if (scan == NULL)
	{
		scanner->coded = scan = palloc0(sizeof(CodedScan));
		scan->scores = palloc_cache_aligned(sizeof(*scan->scores) * BLOCKS_AT_ONCE);
		scan->hits = palloc0(sizeof(*scan->hits) * BLOCKS_AT_ONCE);
		scan->found = palloc(sizeof(Hits));
		scan->lanes = palloc(sizeof(Lane) * scanner->batch->query_count);
		scan->headroom = palloc(sizeof(float) * scanner->batch->query_count);
		scan->tables = palloc(sizeof(void *) * scanner->batch->query_count);
	}
	if (scan->model != model)
	{
		scan->model = model;
		scan->panel = palloc_cache_aligned(codes_panel_bytes(model));
		scan->code = palloc(model->code_bytes);
	}
	return scan;
}

static void
prepare_lanes(const Scanner *scanner, CodedScan *scan)
{
	const Batch *batch = scanner->batch;

	for (int m = 0; m < scanner->member_count; m++)
	{
		const QueryState *query = &batch->queries[scanner->members[m]];

		scan->tables[m] = query->table.data;
		scan->headroom[m] = (query->margin + batch->params.headroom) *
							codes_error(scan->model->transform, scan->model->codec, &query->table,
										scanner->list_scores[m]);
		if (query->rerank_all)
			scan->lanes[m] = (Lane){.base = -INFINITY, .limit = query->candidates.limit};
		else
			scan->lanes[m] = codes_lane(scan->model, &query->table, scanner->list_scores[m],
										query->margin, query->candidates.limit);
	}
}

static uint8 *
block_at(const Chunk *chunk, int block)
{
	return chunk->blocks + block * chunk->block_stride;
}

/* Move the wanted rows to the front of the chunk; returns how many blocks they fill. */
static int
pack_wanted_rows(CodedScan *scan, const Chunk *chunk, int blocks)
{
	int count = 0;

	for (int block = 0; block < blocks; block++)
	{
		for (uint32 bits = scan->wanted[block]; bits != 0; bits &= bits - 1, count++)
		{
			int slot = pg_rightmost_one_pos32(bits);

			model_unpack(scan->model, block_at(chunk, block), slot, scan->code);
			model_pack(scan->model, scan->code, block_at(chunk, count / BLOCK_ROWS),
					   count % BLOCK_ROWS);
			*chunk_row_id(chunk, count) = chunk_row_ids(chunk, block)[slot];
			scan->origins[count] = block * BLOCK_ROWS + slot;
		}
	}
	for (blocks = 0; count > 0; count -= BLOCK_ROWS)
		scan->wanted[blocks++] = PG_UINT32_MAX >> (BLOCK_ROWS - Min(count, BLOCK_ROWS));
	return blocks;
}

/*
 * Choose a chunk's rows to score, and pack them if a mask leaves few; returns the blocks
 * to scan.
 */
static int
choose_rows(const Scanner *scanner, CodedScan *scan, const Chunk *chunk)
{
	int blocks = chunk_blocks(chunk);
	int64 rows = 0;
	int64 busy_blocks = 0;

	scan->wanted = scratch_reserve(&scan->room, CurrentMemoryContext,
								   sizeof(int32) * blocks * (1 + BLOCK_ROWS));
	scan->origins = (int32 *) scan->wanted + blocks;
	for (int block = 0; block < blocks; block++)
	{
		scan->wanted[block] = scanner_wanted_rows(scanner, chunk, block);
		rows += pg_popcount32(scan->wanted[block]);
		busy_blocks += scan->wanted[block] != 0;
	}
	scanner->batch->request->stats->rows_scored += rows * scanner->member_count;
	scan->packed = (busy_blocks - 1 - rows / BLOCK_ROWS) * scanner->member_count > rows * MOVE_COST;
	return scan->packed ? pack_wanted_rows(scan, chunk, blocks) : blocks;
}

/* Gather a lane's hits in some blocks, with their scores and upper bounds; returns how many. */
static inline int
gather_hits(const CodedScan *scan, const Chunk *chunk, int first, int end, int lane, float headroom)
{
	Hits *found = scan->found;
	uint32 bits[BLOCKS_AT_ONCE];
	uint32 any = 0;
	int count;

	for (int block = first; block < end; block++)
		any |= bits[block - first] = scan->hits[block - first][lane] & scan->wanted[block];
	if (any == 0)
		return 0;
	count = kernels()->positions_of_bits(bits, end - first, found->slots);
	for (int i = 0; i < count; i++)
	{
		uint32 place = (uint32) found->slots[i] / BLOCK_ROWS;
		uint32 slot = (uint32) found->slots[i] % BLOCK_ROWS;
		float score = scan->scores[place][lane][slot];

		found->slots[i] += first * BLOCK_ROWS;
		found->scores[i] = score;
		found->upper_bounds[i] =
			score +
			headroom * ((const RowTerms *) block_at(chunk, first + (int) place))->scale[slot];
	}
	return count;
}

static int
drop_failing_hits(const Scanner *scanner, Hits *found, const Chunk *chunk, int count)
{
	int left = 0;

	for (int i = 0; i < count; i++)
	{
		int slot = found->slots[left] = found->slots[i];

		found->scores[left] = found->scores[i];
		found->upper_bounds[left] = found->upper_bounds[i];
		left += scanner_may_pass(scanner, chunk_row_id(chunk, (uint32) slot), slot);
	}
	return left;
}

/* Make candidates of a member's hits.  A selection can be dear to test, so that comes last. */
static void
collect_hits(const Scanner *scanner, const CodedScan *scan, const Chunk *chunk, int member,
			 int count)
{
	Candidates *candidates = &scanner->batch->queries[scanner->members[member]].candidates;
	Hits *found = scan->found;
	bool selects = scanner->batch->selector->selection != NULL;
	bool thinned;

	if (!selects && (scanner->refused != NULL || chunk->has_dead))
		count = drop_failing_hits(scanner, found, chunk, count);
	thinned = !selects && candidates_preview(candidates, found->scores, found->upper_bounds, count);
	if (thinned)
		count = kernels()->positions_at_most(found->scores, count, candidates->limit, found->kept);
	for (int i = 0; i < count; i++)
	{
		int at = thinned ? found->kept[i] : i;
		int slot = found->slots[at];
		int entry = scan->packed ? scan->origins[slot] : slot;
		ItemPointer row = chunk_row_id(chunk, (uint32) slot);

		if (found->scores[at] <= candidates->limit && scanner_may_pass(scanner, row, entry))
		{
			candidates_add(candidates, found->scores[at], found->upper_bounds[at],
						   chunk_vector(chunk, entry), row_number(row));
			candidates_make_room(candidates);
		}
	}
	scan->lanes[member].limit = candidates->limit;
}

/* Score a block for the members from "first" on that fit in the kernel's lanes. */
static inline void
score_block(const CodedScan *scan, const uint8 *block, const void *opened, int first, int lanes,
			int place)
{
	codes_score(scan->model, block, opened, scan->tables + first, scan->lanes + first, lanes,
				scan->scores[place][0], scan->hits[place]);
}

static inline void
collect_lanes(const Scanner *scanner, const CodedScan *scan, const Chunk *chunk, int first,
			  int first_block, int end_block)
{
	for (int l = 0; l < Min(KERNEL_LANES, scanner->member_count - first); l++)
	{
		int count = gather_hits(scan, chunk, first_block, end_block, l, scan->headroom[first + l]);

		if (count > 0)
			collect_hits(scanner, scan, chunk, first + l, count);
	}
}

static inline PrefetchQueue
tables_from(const Scanner *scanner, const CodedScan *scan, int first)
{
	PrefetchQueue tables = {.part_bytes = scan->model->codec->table_bytes};

	for (int l = 0; l < Min(KERNEL_LANES, scanner->member_count - first); l++)
	{
		tables.parts[l] = scan->tables[first + l];
		tables.left += tables.part_bytes;
	}
	return tables;
}

/* Under lookup_sums: a few queries' tables stay in the first-level cache while the blocks pass.
 */
static void
score_by_tables(Scanner *scanner, const CodedScan *scan, const Chunk *chunk, int blocks)
{
	int groups = (scanner->member_count + KERNEL_LANES - 1) / KERNEL_LANES;
	Size pace = prefetch_step_bytes(&scanner->next_list, groups * blocks);
	PrefetchQueue again = scanner->next_list;

	for (int first = 0; first < scanner->member_count; first += KERNEL_LANES)
	{
		PrefetchQueue tables = tables_from(scanner, scan, first + KERNEL_LANES);
		Size tables_pace = prefetch_step_bytes(&tables, blocks);
		int lanes = Min(KERNEL_LANES, scanner->member_count - first);

		for (int block = 0; block < blocks; block++)
		{
			const uint8 *codes = block_at(chunk, block);
			int place = block % BLOCKS_AT_ONCE;

			prefetch_step(&scanner->next_list, pace);
			prefetch_step(&tables, tables_pace);
			if (scan->wanted[block] != 0)
				score_block(scan, codes, codes_open_block(scan->model, codes, NULL), first, lanes,
							place);
			if (place == BLOCKS_AT_ONCE - 1 || block == blocks - 1)
				collect_lanes(scanner, scan, chunk, first, block - place, block + 1);
		}
	}

	/* With so little work between them, the processor has dropped some of the prefetches. */
	if (groups == 1)
		prefetch_step(&again, again.left);
}

/* Under panel_sums: a decoded block stays in the first-level cache while the queries pass. */
static void
score_by_panels(const Scanner *scanner, const CodedScan *scan, const Chunk *chunk, int blocks)
{
	for (int block = 0; block < blocks; block++)
	{
		const void *opened;

		if (scan->wanted[block] == 0)
			continue;
		opened = codes_open_block(scan->model, block_at(chunk, block), scan->panel);
		for (int first = 0; first < scanner->member_count; first += KERNEL_LANES)
		{
			score_block(scan, block_at(chunk, block), opened, first,
						Min(KERNEL_LANES, scanner->member_count - first), 0);
			collect_lanes(scanner, scan, chunk, first, block, block + 1);
		}
	}
}

void
scan_list_codes(Scanner *scanner)
{
	CodedScan *scan = coded_scan_for(scanner);
	Chunk chunk;

	for (bool first = true; selector_next_chunk(scanner->batch->selector, &chunk); first = false)
	{
		int blocks = choose_rows(scanner, scan, &chunk);

		CHECK_FOR_INTERRUPTS();
		if (first)
			prepare_lanes(scanner, scan);
		if (codes_panel_bytes(scan->model) == 0)
			score_by_tables(scanner, scan, &chunk, blocks);
		else
			score_by_panels(scanner, scan, &chunk, blocks);
	}
}
