/*
 * call_parse.h
 *	  Makes the query that a call of batchivf_search stands for:
 *	  SELECT fields, vector FROM rel WHERE filter.
 */
#ifndef BATCHIVF_CALL_PARSE_H
#define BATCHIVF_CALL_PARSE_H

#include "nodes/params.h"
#include "nodes/parsenodes.h"

#include "function/call.h"

/*
 * "fields" is an integer list of the relation's attribute numbers.  The query
 * is analysed but not rewritten; *params gets the filter's values, and is never NULL.
 */
extern Query *call_parse(const Call *call, List *fields, ParamListInfo *params);

#endif
