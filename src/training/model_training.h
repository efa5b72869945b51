/*
 * model_training.h
 *	  From a sample of rows to a model.  All of it allocates in the current
 *	  memory context, and can be cancelled.
 */
#ifndef BATCHIVF_MODEL_TRAINING_H
#define BATCHIVF_MODEL_TRAINING_H

#include "model/model.h"

/* The number of lists that training would aim for. */
extern int model_planned_lists(const ModelSpec *spec);

/* How many rows to sample, so that they and the training fit in the budget. */
extern int model_sample_size(const ModelSpec *spec, Size budget);

/* How many rows at the start of a sample of this size are left out of training, for calibration. */
extern int model_held_out(const ModelSpec *spec, int sample_size);

/*
 * Train on a uniform sample in random order, of rows that have a distance.
 * The held-out rows stay as they are; the rest of the sample is overwritten.
 * The same sample gives the same model.
 */
extern Model *model_train(const ModelSpec *spec, float *sample, int sample_size);

/*
 * A model like an old one, with the same sample as for model_train: crowded lists are split,
 * emptied ones merged, and the quantizer stays unless another is clearly better.  The caller
 * provides room for the origins.  Returns NULL, with the sample as it was, if little would stay.
 */
extern Model *model_regroup(const Model *old, const ModelSpec *spec, float *sample, int sample_size,
							const ListState *states, Regrouping *regrouping);

#endif
