/*
 * blocks.c
 *	  Coding each home's nodes around their mean, and writing the graph's run.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "linking/linker.h"
#include "model/codes.h"
#include "work/progress.h"

#define BLOCKS_IN_A_TASK 64

/* Each round starts workers, which then fault in the pages that they read.  A judgement. */
#define LARGEST_ROUND ((Size) 32 * 1024 * 1024)

/* A row of a greater squared length, after the pre-transform, is left to its list. */
#define FURTHEST_ROW 1e8f

/* Round the rows' mean to the block's anchor, and leave that in "anchor". */
static void
place_anchor(const float *rows, Size dims, BlockLinks *block, float *anchor)
{
	float share = 1.0f / (float) Max(pg_popcount32(block->used), 1);
	float lowest;
	float highest;
	float factor;

	memset(anchor, 0, sizeof(float) * dims);
	for (uint32 bits = block->used; bits != 0; bits &= bits - 1)
	{
		const float *restrict row = rows + pg_rightmost_one_pos32(bits) * dims;

		for (Size d = 0; d < dims; d++)
			anchor[d] += row[d] * share;
	}
	kernels()->extremes(anchor, (int) dims, &lowest, &highest);
	block->unit = fmaxf(fmaxf(highest, -lowest), 1e-20f) / PG_INT8_MAX;
	factor = 1 / block->unit;
	for (Size d = 0; d < dims; d++)
	{
		block->anchor[d] = (int8) (anchor[d] * factor + copysignf(0.5f, anchor[d]));
		anchor[d] = (float) block->anchor[d] * block->unit;
	}
	block->square = kernels()->dot_sum(anchor, anchor, (int) dims);
}

/* "rows" has room for a block's and one more. */
static void
make_block(const Linker *linker, Reader *reader, uint32 home, float *rows, uint8 *out)
{
	const Model *model = reader->generations[0].model;
	Size dims = model->dims;
	BlockLinks *block = graph_block_links(model, memset(out, 0, graph_block_bytes(model)));
	float *anchor = rows + BLOCK_ROWS * dims;
	uint32 nodes[BLOCK_ROWS];
	float tails[BLOCK_ROWS];
	int members;
	int count = linker_home_nodes(linker, home, nodes, &members);

	linker_read_vectors(linker, reader, nodes, count, rows);
	block->members = (1U << members) - 1;
	for (int slot = 0; slot < count; slot++)
	{
		float *row = rows + slot * dims;

		block->links[slot] = linker_link(linker, nodes[slot]);
		if (pretransform_row(model->transform, row, row) &&
			kernels()->dot_sum(row, row, (int) dims) <= FURTHEST_ROW)
			block->used |= 1U << slot;
	}
	model_reduce(model, rows, count, tails);
	place_anchor(rows, model->coded_dims, block, anchor);
	codes_encode_block(model, anchor, rows, tails, block->used, out);
}

static void
make_some_blocks(void *state, int task)
{
	const Linker *linker = state;
	Reader *reader = linker_begin_task(linker);
	Size block_bytes = graph_block_bytes(reader->generations[0].model);
	float *rows = palloc_cache_aligned(sizeof(float) * reader->dims * (BLOCK_ROWS + 1));
	uint32 first = (uint32) task * BLOCKS_IN_A_TASK;

	for (uint32 i = first; i < Min(first + BLOCKS_IN_A_TASK, linker->blocks - linker->first_block);
		 i++)
		make_block(linker, reader, linker->first_block + i, rows,
				   linker->written + i * block_bytes);
}

static void
write_last_round(void *state)
{
	const Linker *linker = state;
	const BlockLayout *layout = &linker->layout;

	for (uint32 i = 0; i < linker->unwritten_count; i++)
	{
		run_pad(linker->writer, 0, graph_block_position(layout, linker->first_unwritten + i));
		run_put(linker->writer, 0, linker->unwritten + i * layout->bytes, layout->bytes);
	}
}

LINKER_JOB(batchivf_blocks_job, make_some_blocks, .lead = write_last_round);

RunRef
linker_write_run(Linker *linker, Store *store, const Model *model, Size room)
{
	Size block_bytes = graph_block_bytes(model);
	uint64 bytes = graph_homes_end(linker->lists, linker->nodes) + 2 * PAYLOAD_BYTES +
				   (uint64) (linker->blocks * graph_block_room(model));
	Size tasks = Max(Min(room / 2, LARGEST_ROUND) / block_bytes / BLOCKS_IN_A_TASK, 1);
	uint32 round = Min(tasks * BLOCKS_IN_A_TASK, linker->blocks);
	uint8 *halves = crew_alloc(linker->crew, 2 * block_bytes * round);

	linker->writer = run_begin(store, PAGE_LINKS, &bytes, 1);
	linker->layout = graph_block_layout(model, linker->nodes, run_stream(linker->writer)->start);
	run_put(linker->writer, 0, linker->starts, graph_homes_start(linker->lists));
	run_put(linker->writer, 0, linker->homes, sizeof(uint32) * (Size) linker->nodes);

	for (linker->first_block = 0; linker->first_block < linker->blocks;
		 linker->first_block += round)
	{
		uint32 count = Min(round, linker->blocks - linker->first_block);

		linker->written = halves + linker->first_block / round % 2 * block_bytes * round;
		crew_run(linker->crew, &batchivf_blocks_job, linker, linker,
				 (int) ((count + BLOCKS_IN_A_TASK - 1) / BLOCKS_IN_A_TASK));
		linker->unwritten = linker->written;
		linker->first_unwritten = linker->first_block;
		linker->unwritten_count = count;
		progress_done(
			(int64) ((double) linker->nodes * (linker->first_block + count) / linker->blocks));
	}
	write_last_round(linker);
	run_pad(linker->writer, 0, bytes);
	crew_free(linker->crew, halves);
	linker->written = NULL;
	return run_finish(linker->writer);
}
