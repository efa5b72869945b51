/*
 * answer.c
 *	  What every kind of search does with its request and its answers.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/rel.h"

#include "search/answer.h"
#include "storage/row_number.h"

static inline int
compare_neighbors(const Neighbor *a, const Neighbor *b)
{
	if (a->distance != b->distance)
		return a->distance < b->distance ? -1 : 1;
	if (a->table != b->table)
		return a->table - b->table;
	return (row_number(&a->row) > row_number(&b->row)) -
		   (row_number(&a->row) < row_number(&b->row));
}

#define ST_SORT sort_neighbors
#define ST_ELEMENT_TYPE Neighbor
#define ST_COMPARE(a, b) compare_neighbors(a, b)
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

void
answer_sort(Answer *answer)
{
	if (answer->count > 1)
		sort_neighbors(answer->neighbors, answer->count);
}

void
nearest_trim(Nearest *nearest, int64 k)
{
	answer_sort(&nearest->answer);
	if (nearest->answer.count >= k)
	{
		for (int64 i = k; nearest->owns_payloads && i < nearest->answer.count; i++)
			pfree(nearest->answer.neighbors[i].payload);
		nearest->answer.count = k;
		nearest->limit = nearest->answer.neighbors[k - 1].distance;
	}
}

void
nearest_add(Nearest *nearest, int64 k, Neighbor neighbor)
{
	Answer *answer = &nearest->answer;

	if (answer->count == nearest->capacity)
	{
		nearest->capacity = Max(16, nearest->capacity * 2);
		answer->neighbors = answer->neighbors ? repalloc_huge(answer->neighbors,
															  sizeof(Neighbor) * nearest->capacity)
											  : palloc(sizeof(Neighbor) * nearest->capacity);
	}
	answer->neighbors[answer->count++] = neighbor;
	if (answer->count == k || answer->count - k > k / 2)
		nearest_trim(nearest, k);
}

void
request_check_dims(const SearchRequest *request, int dims, Relation index)
{
	for (int q = 0; q < request->query_count; q++)
	{
		const Vectors *query = &request->queries[q];

		if (query->count == 0 || query->dims == dims)
			continue;
		ereport(
			ERROR,
			(errcode(ERRCODE_DATA_EXCEPTION),
			 index ? errmsg("query vector has %d dimensions, but index \"%s\" has %d", query->dims,
							RelationGetRelationName(index), dims)
				   : errmsg("query vector has %d dimensions, but a row has %d", query->dims, dims),
			 request->first_query_index > 0
				 ? errdetail("Its query_index is %lld.", (long long) request->first_query_index + q)
				 : 0));
	}
}
