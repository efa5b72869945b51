/*
 * coding.h
 *	  Choosing how a model codes its rows: the space, and the quantizer in it.
 */
#ifndef BATCHIVF_CODING_H
#define BATCHIVF_CODING_H

#include "model/model.h"

/*
 * Give a quantizer to a model that has centroids in the whole space, and perhaps move it to a
 * reduced one.  The rows are transformed, and are overwritten.  The held-out rows are as given.
 */
extern void coding_choose(Model *model, const ModelSpec *spec, const float *held_out, float *rows,
						  int count);

/* The mean share of a residual that a model's code misses, over some transformed rows. */
extern double coding_misfit(const Model *model, const float *rows, int count);

#endif
