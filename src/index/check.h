/*
 * check.h
 *	  Verifying a leaf index against itself and its table.
 */
#ifndef BATCHIVF_CHECK_H
#define BATCHIVF_CHECK_H

#include "utils/relcache.h"

/* Raises an error on damage.  Needs only AccessShareLock, and works on a standby. */
extern void check_index(Relation table, Relation index);

#endif
