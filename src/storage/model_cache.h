/*
 * model_cache.h
 *	  The backend's one copy of each model and calibration.
 *
 * What these return stays valid until the current memory context is reset or
 * deleted.  They return NULL if the store is stale.
 */
#ifndef BATCHIVF_MODEL_CACHE_H
#define BATCHIVF_MODEL_CACHE_H

#include "model/operating_point.h"
#include "storage/store.h"

extern const Model *model_cache_get(Store *store, const GenerationData *generation);

/* Only for a trained generation. */
extern const Calibration *model_cache_get_calibration(Store *store,
													  const GenerationData *generation);

#endif
