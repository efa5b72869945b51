/*
 * linking.h
 *	  Giving an index's generation a graph, and taking it away.
 *
 * The caller holds the maintenance lock, or is building the index.
 */
#ifndef BATCHIVF_LINKING_H
#define BATCHIVF_LINKING_H

#include "storage/generation.h"

/* The values of the index option "graph". */
typedef enum GraphMode
{
	GRAPH_AUTO,
	GRAPH_ON,
	GRAPH_OFF
} GraphMode;

typedef void (*RowSink)(void *arg, ItemPointer row, const char *attributes, const float *vector);

typedef struct Linking
{
	Store *store;
	GraphMode mode;
	double recall; /* the index's own */
	Size budget;
	int workers;

	/* For an index that stores no vectors: give each row's to the sink. */
	void (*scan)(const void *source, RowSink sink, void *arg);
	const void *source;
} Linking;

static inline bool
linking_has_graph(const Store *store)
{
	return generation_has_graph(&store->meta.generations[0]);
}

/* Should the index have links?  If it should but cannot, says why at the message level. */
extern bool linking_is_wanted(const Linking *linking, int message_level);

/* Link the lists' packed entries, and calibrate the walks. */
extern void linking_make(const Linking *linking);

/* Calibrate the walks again, after the lists' calibration or the sample of queries has changed. */
extern void linking_calibrate(const Linking *linking);

/* Remove the graph, so that entries may move.  The next sweep frees its pages. */
extern void linking_drop(Store *store);

#endif
