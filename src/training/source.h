/*
 * source.h
 *	  The entries that training and calibration pass over, wherever they are.
 *
 * They come in numbered parts, which are the crew's tasks.
 */
#ifndef BATCHIVF_SOURCE_H
#define BATCHIVF_SOURCE_H

#include "storage/store.h"
#include "training/spool.h"

/* The vectors in a part take about this much as floats, unless that makes too many parts. */
#define PART_BYTES (4.0 * 1024 * 1024)
#define MOST_PARTS 8192

typedef struct Source
{
	int spool_parts; /* if 0, the entries are those of the store's first generation */
	Store *store;
	Crew *crew;
	Relation table; /* has their vectors if that generation does not; else NULL */
	bool in_vacuum; /* whose snapshot keeps no row from being pruned */
	Size budget;
	double entries; /* an estimate */
} Source;

/* What a worker needs to open the same source.  One that reads the table has only one part. */
typedef struct SourceName
{
	Oid index;
	int spool_parts;
	Size budget;
	double entries;
} SourceName;

extern SourceName source_name(const Source *source);
extern Source *source_open(Crew *crew, const SourceName *name);
extern void source_close(Source *source);

extern int source_parts(const Source *source);
extern SpoolPart source_spool(const Source *source, int part);

/* May be repeated.  Reading the table runs the index's expression, and needs an active snapshot. */
extern void source_scan(const Source *source, int part, EntrySink sink, void *arg);

#endif
