/*
 * scan_threshold.h
 *	  The rows of one plain-SQL query in SCAN_THRESHOLD.
 */
#ifndef BATCHIVF_SCAN_THRESHOLD_H
#define BATCHIVF_SCAN_THRESHOLD_H

#include "table/table_search.h"

typedef struct Threshold Threshold;

extern Threshold *threshold_begin(ScanPlan *plan, TableSearch *search);
extern void threshold_rescan(Threshold *scan, const Bitmapset *changed);

/* False at the end.  A neighbour with an invalid row id stands for the search's current row. */
extern bool threshold_next(Threshold *scan, Neighbor *next);

#endif
