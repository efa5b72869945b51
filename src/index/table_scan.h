/*
 * table_scan.h
 *	  A build's one scan of its table, by the crew, into a spool.
 */
#ifndef BATCHIVF_TABLE_SCAN_H
#define BATCHIVF_TABLE_SCAN_H

#include "nodes/execnodes.h"

#include "training/source.h"

/* Of one part of the spool, or of all. */
typedef struct ScanCounts
{
	double scanned; /* live rows of the table */
	double rows;	/* that the index takes */
	uint64 ranked;	/* entries */
	uint64 unranked[UNRANKED_LISTS];
	bool broken_hot_chain;
} ScanCounts;

/* The bytes of a table and its TOAST table. */
extern double table_scan_bytes(Relation table);

/* Returns the number of parts, and fills in the vectors' length if the metapage lacks it. */
extern int table_scan_run(Crew *crew, Relation table, Relation index, IndexInfo *info, Meta *meta,
						  ScanCounts *counts);

/* Where the scan has put the rows of one of the UNRANKED_LISTS. */
extern SpoolPart table_scan_unranked(Crew *crew, int list, int part, Size attribute_bytes);

#endif
