/*
 * answer.h
 *	  What every kind of search does with its request and its answers.
 */
#ifndef BATCHIVF_ANSWER_H
#define BATCHIVF_ANSWER_H

#include "kernels/keep_heap.h"
#include "search/search.h"

/* The nearest rows so far, among rows that are known to pass the filter. */
typedef struct Nearest
{
	Answer answer;
	int64 capacity;
	double limit;		/* no row further than this can enter */
	bool owns_payloads; /* it frees those of the rows that it drops */
} Nearest;

static inline bool
distance_in_range(const SearchOptions *options, double distance)
{
	return distance >= options->min_distance && distance <= options->max_distance;
}

/* Add a row.  This may lower the limit, which starts as max_distance. */
extern void nearest_add(Nearest *nearest, int64 k, Neighbor neighbor);

/* Sort the answer and cut it to k rows. */
extern void nearest_trim(Nearest *nearest, int64 k);

extern void answer_sort(Answer *answer);

static inline bool
request_gave_up(const SearchRequest *request, int query)
{
	return request->given_up != NULL && request->given_up[query];
}

static inline Size
request_memory(const SearchRequest *request)
{
	return request->memory > 0 ? request->memory : (Size) 32 * 1024 * 1024;
}

/* Have malloc keep a large batch's memory for the next; 200 queries is a judgement. */
static inline void
request_keep_heap(const SearchRequest *request)
{
	if (request->query_count >= 200)
		keep_heap(request_memory(request));
}

/* Raise an error unless every query has this length.  With no index, it is a row's length. */
extern void request_check_dims(const SearchRequest *request, int dims, Relation index);

#endif
