/*
 * maxsim.h
 *	  Searching an index whose rows have several vectors each.
 */
#ifndef BATCHIVF_MAXSIM_H
#define BATCHIVF_MAXSIM_H

#include "search/search.h"

/* The method that searches an index in this space; NULL unless that is maxsim. */
extern const SearchMethod *maxsim_method_for(const Space *space);

#endif
