/*
 * tuning.h
 *	  Combines arguments, settings and the index's option into the options of one search.
 */
#ifndef BATCHIVF_TUNING_H
#define BATCHIVF_TUNING_H

#include "search/search.h"
#include "settings.h"

/* Fill in the recall, probes and refine of "options", and return the strategy. */
extern FilterStrategy tuning_resolve(const Tuning *arguments, double index_recall,
									 SearchOptions *options);

#endif
