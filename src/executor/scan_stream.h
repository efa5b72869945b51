/*
 * scan_stream.h
 *	  The rows of one plain-SQL query, one at a time and for as long as the
 *	  nodes above may ask.
 */
#ifndef BATCHIVF_SCAN_STREAM_H
#define BATCHIVF_SCAN_STREAM_H

#include "table/table_search.h"

typedef struct Stream Stream;

extern Stream *stream_begin(ScanPlan *plan, TableSearch *search);
extern void stream_rescan(Stream *stream, const Bitmapset *changed);
extern void stream_end(Stream *stream);

/* For BatchIvfPages: the next scan is for its page's size times 2 to this power. */
extern void stream_set_step(Stream *stream, int step, int last_step);

/* False at the end.  The distance may be NaN, or NULL. */
extern bool stream_next(Stream *stream, Neighbor *next, bool *distance_is_null);

#endif
