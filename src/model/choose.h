/*
 * choose.h
 *	  Training the quantizer that was asked for, or the one that will search fastest.
 */
#ifndef BATCHIVF_CHOOSE_H
#define BATCHIVF_CHOOSE_H

#include "model/quantizer.h"

/*
 * The model has its frame and router.  The rows are in that frame, and are
 * overwritten.  The held-out rows are as given, and at least MIN_TRAINING_ROWS / 4.
 */
extern Quantizer *choose_quantizer(const Model *model, const ModelSpec *spec, const float *held_out,
								   float *rows, int count);

#endif
