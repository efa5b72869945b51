/*
 * codes.h
 *	  Estimating a query's distance to coded rows.
 *
 * A row is c + r: its centroid and its residual.  Its code decodes to a vector
 * u, and the row keeps scale = |r|^2 / <r, u>.  Then scale * <x, u> estimates
 * <x, r>, and is exact for the part of x along r, which is most of it when the
 * query is near.  With bias = |r|^2 + 2 * scale * <c, u>,
 *
 *		|q - c - r|^2  ~  |q - c|^2 + bias - 2 * scale * <q, u>
 *
 * so one table for each query serves every list.  For inner products the bias
 * is 0 and the estimate is -<q, c> - scale * <q, u>.  A row's score is this
 * estimate less a margin of some standard errors.  The estimator is RaBitQ's
 * (Gao and Long, 2024), applied here to every quantizer.
 *
 * In a reduced space c and u have no tail, and the same holds: a query's product
 * with the row's tail is taken to follow that with the rest, its head.  A tail too
 * long for that is taken to lie along the query's, which errs on the low side.
 */
#ifndef BATCHIVF_CODES_H
#define BATCHIVF_CODES_H

#include "kernels/kernels.h"
#include "model/model.h"

/* The standard error of an estimate is this, times the row's scale.  base is the list's score. */
static inline float
codes_error(const PreTransform *transform, const Quantizer *codec, const QueryTable *table,
			float base)
{
	float error = codec->error;
	float noise = table->noise * table->noise;

	if (pretransform_is_ip(transform))
		return sqrtf(error * error + noise);
	return 2 * sqrtf(fabsf(base) * error * error + noise);
}

static inline Lane
codes_lane(const Model *model, const QueryTable *table, float base, float margin, float limit)
{
	float weight = pretransform_is_ip(model->transform) ? -1 : -2;

	return (Lane){.step = weight * table->step,
				  .offset = weight * table->offset -
							margin * codes_error(model->transform, model->codec, table, base),
				  .base = base,
				  .limit = limit};
}

/* The room that codes_open_block needs for a panel; 0 if it needs none. */
static inline Size
codes_panel_bytes(const Model *model)
{
	return model->codec->ops->expand ? sizeof(int16) * 2 * KERNEL_ROWS * model->codec->pairs : 0;
}

/* Make a block ready for codes_score, which takes the result. */
static inline const void *
codes_open_block(const Model *model, const uint8 *block, int16 *panel)
{
	if (model->codec->ops->expand == NULL)
		return block + sizeof(RowTerms);
	model->codec->ops->expand(model->codec, block + sizeof(RowTerms), panel);
	return panel;
}

/* Score a block for up to KERNEL_LANES queries; the results are those of score_sums. */
static inline uint32
codes_score(const Model *model, const uint8 *block, const void *opened, const void *const *tables,
			const Lane *lane, int lanes, float *scores, uint32 *hits)
{
	const Kernels *kernel = kernels();
	int32 sums[KERNEL_LANES * KERNEL_ROWS] pg_attribute_aligned(32);

	if (model->codec->ops->expand)
		kernel->panel_sums(opened, model->codec->pairs, tables, lanes, sums);
	else
		kernel->lookup_sums(opened, model->codec->pairs, tables, lanes, sums);
	return kernel->score_sums(sums, (const RowTerms *) block, lane, lanes, scores, hits);
}

/* What stands for |r| in a row's scale, and for |r|^2 in its bias. */
typedef struct Residual
{
	float length;
	float square;
} Residual;

/* From the length of a residual's head, and the squared length of its tail. */
extern Residual codes_residual(float head, float tail);

/* Code the reduced rows that have bits in "slots" around any centre.  They are overwritten. */
extern void codes_encode_block(const Model *model, float *centre, float *rows, const float *tails,
							   uint32 slots, uint8 *block);

/* Replace a reduced row by its residual's direction; returns the residual's length. */
extern double codes_direction(const Model *model, float *row, int list, float *centroid);

#endif
