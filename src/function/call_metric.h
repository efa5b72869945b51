/*
 * call_metric.h
 *	  The metric of a call that names none.
 */
#ifndef BATCHIVF_CALL_METRIC_H
#define BATCHIVF_CALL_METRIC_H

#include "nodes/parsenodes.h"

#include "function/call.h"

/* That of the indexes on the rewritten query's last column; an error unless there is just one. */
extern Metric call_find_metric(const Call *call, Query *query);

#endif
