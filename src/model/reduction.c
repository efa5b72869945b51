/*
 * reduction.c
 *	  Into the reduced space and back, and its stored form.
 */
#include "postgres.h"

#include <math.h>

#include "kernels/kernels.h"
#include "model/int16_vector.h"
#include "model/products.h"
#include "model/reduction.h"

/* In integer steps.  It is part of the format. */
#define AXIS_LENGTH 32000

/* So many vectors meet a block of axes while that is in cache. */
#define VECTORS_AT_ONCE 16

typedef struct StoredReduction
{
	int32 kept;
	int32 zeros[15];
} StoredReduction;

StaticAssertDecl(sizeof(StoredReduction) == CACHE_LINE, "StoredReduction is stored");

static Size
panels_bytes(const Reduction *reduction)
{
	return reduction->kept * int16_vector_bytes(reduction->dims);
}

static int16 *
panel_of(const Reduction *reduction, int axis)
{
	return reduction->panels + (Size) axis * TYPEALIGN(2, reduction->dims);
}

static inline Size
place_in_panel(int row, int d)
{
	return ((Size) (d / 2) * KERNEL_ROWS + row) * 2 + d % 2;
}

Reduction *
reduction_create(const float *axes, int kept, int dims)
{
	Reduction *reduction = palloc(sizeof(Reduction));
	float *rotation = axes_random(kept);
	float *rotated = palloc(sizeof(float) * KERNEL_ROWS * dims);

	Assert(kept % KERNEL_ROWS == 0 && kept <= dims);
	*reduction = (Reduction){dims, kept};
	reduction->panels =
		memset(palloc_cache_aligned(panels_bytes(reduction)), 0, panels_bytes(reduction));
	for (int first = 0; first < kept; first += KERNEL_ROWS)
	{
		int16 *panel = panel_of(reduction, first);

		memset(rotated, 0, sizeof(float) * KERNEL_ROWS * dims);
		add_combinations_of(rotation + (Size) first * kept, KERNEL_ROWS, axes, kept, dims, rotated);
		for (int row = 0; row < KERNEL_ROWS; row++)
			for (int d = 0; d < dims; d++)
				panel[place_in_panel(row, d)] =
					(int16) rintf(rotated[row * dims + d] * AXIS_LENGTH);
	}
	pfree(rotation);
	pfree(rotated);
	return reduction;
}

/* Each point's coordinates along the block of axes from "axis" on. */
static void
project(const Reduction *reduction, int axis, const Int16Vector *points, int count, float *out)
{
	for (int first = 0; first < count; first += KERNEL_LANES)
	{
		int lanes = Min(KERNEL_LANES, count - first);
		const void *elements[KERNEL_LANES];
		int32 sums[KERNEL_LANES][KERNEL_ROWS];

		for (int l = 0; l < lanes; l++)
			elements[l] = points[first + l].elements;
		kernels()->panel_sums(panel_of(reduction, axis), (reduction->dims + 1) / 2, elements, lanes,
							  sums[0]);
		for (int l = 0; l < lanes; l++)
		{
			float *restrict to = out + (Size) (first + l) * reduction->kept + axis;
			float unit = points[first + l].unit / AXIS_LENGTH;

			for (int row = 0; row < KERNEL_ROWS; row++)
				to[row] = (float) sums[l][row] * unit;
		}
	}
}

void
reduction_apply(const Reduction *reduction, float *vectors, int count, float *tails)
{
	Size kept = reduction->kept;
	Size each = int16_vector_bytes(reduction->dims);
	char *rounded = palloc(Min(count, VECTORS_AT_ONCE) * each);

	for (Size first = 0; first < (Size) count; first += VECTORS_AT_ONCE)
	{
		int part = (int) Min(VECTORS_AT_ONCE, count - first);
		float *out = vectors + first * kept;
		Int16Vector points[VECTORS_AT_ONCE];

		CHECK_FOR_INTERRUPTS();
		for (int i = 0; i < part; i++)
			points[i] = int16_vector_from(vectors + (first + i) * reduction->dims, reduction->dims,
										  (int16 *) (rounded + i * each));
		for (int axis = 0; axis < reduction->kept; axis += KERNEL_ROWS)
			project(reduction, axis, points, part, out);
		for (int i = 0; i < part; i++, out += kept)
			tails[first + i] =
				fmaxf(points[i].square - kernels()->dot_sum(out, out, reduction->kept), 0);
	}
	pfree(rounded);
}

void
reduction_lift(const Reduction *reduction, const float *coordinates, int count, float *out)
{
	int dims = reduction->dims;
	float *axes = palloc(sizeof(float) * KERNEL_ROWS * (dims + count));
	float *weights = axes + (Size) KERNEL_ROWS * dims;

	memset(out, 0, sizeof(float) * count * dims);
	for (int first = 0; first < reduction->kept; first += KERNEL_ROWS)
	{
		const int16 *panel = panel_of(reduction, first);

		for (int row = 0; row < KERNEL_ROWS; row++)
			for (int d = 0; d < dims; d++)
				axes[row * dims + d] = (float) panel[place_in_panel(row, d)] * (1.0f / AXIS_LENGTH);
		for (Size i = 0; i < (Size) count; i++)
			memcpy(weights + i * KERNEL_ROWS, coordinates + i * reduction->kept + first,
				   sizeof(float) * KERNEL_ROWS);
		add_combinations_of(weights, count, axes, KERNEL_ROWS, dims, out);
	}
	pfree(axes);
}

void
reduction_save(const Reduction *reduction, StringInfo blob)
{
	blob_put(blob, &(StoredReduction){reduction->kept}, sizeof(StoredReduction));
	blob_put(blob, reduction->panels, panels_bytes(reduction));
}

Reduction *
reduction_load(BlobReader *reader, int dims)
{
	Reduction *reduction = palloc(sizeof(Reduction));
	StoredReduction stored;

	blob_get(reader, &stored, sizeof(stored));
	reader->damaged |= stored.kept <= 0 || stored.kept > dims || stored.kept % KERNEL_ROWS != 0;
	*reduction = (Reduction){dims, reader->damaged ? dims : stored.kept};
	reduction->panels = blob_get_view(reader, panels_bytes(reduction));
	return reduction;
}
