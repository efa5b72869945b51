/*
 * prepared.h
 *	  The backend's one copy of each model and calibration.
 *
 * What these return stays valid until the current memory context is reset or
 * deleted.  They return NULL if the store is stale.
 */
#ifndef BATCHIVF_PREPARED_H
#define BATCHIVF_PREPARED_H

#include "model/calibration.h"
#include "storage/store.h"

extern const Model *prepared_model(Store *store, const GenerationData *generation);

/* Only for a trained generation. */
extern const Calibration *prepared_calibration(Store *store, const GenerationData *generation);

#endif
