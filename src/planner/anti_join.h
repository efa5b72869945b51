/*
 * anti_join.h
 *	  Turns the joins that NOT EXISTS has become back into conditions on a row.
 */
#ifndef BATCHIVF_ANTI_JOIN_H
#define BATCHIVF_ANTI_JOIN_H

#include "nodes/pathnodes.h"

/*
 * If the query level's only joins are anti joins that drop rows of this table,
 * and each can be tested cheaply for one row, return those tests; else NIL.
 */
extern List *anti_join_tests(PlannerInfo *root, RelOptInfo *rel);

#endif
