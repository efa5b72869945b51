/*
 * nearest_groups.c
 *	  Rows gather in an array.  Each time it has doubled, it is sorted by key, and
 *	  cut to the best row of each of the k best groups.
 *
 * A group that is cut may come back, but only with a row within the limit, which
 * beats those that it had.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"

#include "table/nearest_groups.h"

#define FIRST_CAPACITY 32

typedef struct GroupedRow
{
	Neighbor neighbor;
	bool is_first; /* of its group; the others tie with that one */
	NullableDatum keys[FLEXIBLE_ARRAY_MEMBER];
} GroupedRow;

GroupKeys *
group_keys_create(const List *expressions, const List *operators)
{
	GroupKeys *keys = palloc(sizeof(GroupKeys));

	keys->count = list_length(expressions);
	keys->order = palloc0(keys->count * sizeof(SortSupportData));
	keys->lengths = palloc(keys->count * sizeof(int16));
	keys->by_value = palloc(keys->count * sizeof(bool));
	for (int i = 0; i < keys->count; i++)
	{
		get_typlenbyval(exprType(list_nth(expressions, i)), &keys->lengths[i], &keys->by_value[i]);
		keys->order[i].ssup_cxt = CurrentMemoryContext;
		keys->order[i].ssup_collation = exprCollation(list_nth(expressions, i));
		PrepareSortSupportFromOrderingOp(list_nth_oid(operators, i), &keys->order[i]);
	}
	return keys;
}

static int
compare_keys(const GroupKeys *keys, const GroupedRow *a, const GroupedRow *b)
{
	int order = 0;

	for (int i = 0; i < keys->count && order == 0; i++)
		order = ApplySortComparator(a->keys[i].value, a->keys[i].isnull, b->keys[i].value,
									b->keys[i].isnull, &keys->order[i]);
	return order;
}

static int
compare_by_distance(const void *left, const void *right, void *unused)
{
	Neighbor *a = &(*(GroupedRow *const *) left)->neighbor;
	Neighbor *b = &(*(GroupedRow *const *) right)->neighbor;

	if (a->distance != b->distance)
		return a->distance < b->distance ? -1 : 1;
	return a->table != b->table ? a->table - b->table : ItemPointerCompare(&a->row, &b->row);
}

static int
compare_by_key(const void *a, const void *b, void *keys)
{
	int order = compare_keys(keys, *(GroupedRow *const *) a, *(GroupedRow *const *) b);

	return order != 0 ? order : compare_by_distance(a, b, NULL);
}

static void
sort_rows(NearestGroups *nearest, qsort_arg_comparator compare)
{
	if (nearest->count > 1)
		qsort_interruptible(nearest->rows, nearest->count, sizeof(GroupedRow *), compare,
							(void *) nearest->keys);
}

static void
drop_payload(const NearestGroups *nearest, void *payload)
{
	if (nearest->owns_payloads)
		pfree(payload);
}

static void
drop_row(const NearestGroups *nearest, GroupedRow *row)
{
	for (int i = 0; i < nearest->keys->count; i++)
		if (!nearest->keys->by_value[i] && !row->keys[i].isnull)
			pfree(DatumGetPointer(row->keys[i].value));
	drop_payload(nearest, row->neighbor.payload);
	pfree(row);
}

/* Leaves the rows sorted by key, and returns the number of groups. */
static int64
keep_best_rows(NearestGroups *nearest)
{
	int64 groups = 0;
	int64 kept = 0;

	sort_rows(nearest, compare_by_key);
	for (int64 i = 0; i < nearest->count; i++)
	{
		GroupedRow *row = nearest->rows[i];
		const GroupedRow *last = kept > 0 ? nearest->rows[kept - 1] : NULL;

		row->is_first = last == NULL || compare_keys(nearest->keys, last, row) != 0;
		groups += row->is_first;
		if (row->is_first ||
			(nearest->with_ties && row->neighbor.distance == last->neighbor.distance))
			nearest->rows[kept++] = row;
		else
			drop_row(nearest, row);
	}
	nearest->count = kept;
	return groups;
}

/* Leaves the rows sorted by distance. */
static void
keep_best_groups(NearestGroups *nearest)
{
	int64 groups = 0;
	int64 kept = 0;

	sort_rows(nearest, compare_by_distance);
	for (int64 i = 0; i < nearest->count; i++)
	{
		GroupedRow *row = nearest->rows[i];

		if (groups < nearest->k || (nearest->with_ties && row->neighbor.distance == nearest->limit))
			kept++;
		else
			drop_row(nearest, row);
		if (groups < nearest->k && row->is_first && ++groups == nearest->k)
			nearest->limit = row->neighbor.distance;
	}
	nearest->count = kept;
}

static void
make_room(NearestGroups *nearest)
{
	Size bytes;

	if (keep_best_rows(nearest) >= nearest->k)
	{
		keep_best_groups(nearest);
		sort_rows(nearest, compare_by_key);
	}
	nearest->sorted = nearest->count;
	nearest->capacity = Max(2 * nearest->count, FIRST_CAPACITY);
	bytes = nearest->capacity * sizeof(GroupedRow *);
	nearest->rows = nearest->rows != NULL ? repalloc_huge(nearest->rows, bytes) : palloc(bytes);
}

/* With few groups there is no limit, and this is what turns most rows away. */
static bool
is_beaten(const NearestGroups *nearest, const GroupedRow *row)
{
	for (int64 low = 0, high = nearest->sorted; low < high;)
	{
		int64 middle = low + (high - low) / 2;
		int order = compare_keys(nearest->keys, row, nearest->rows[middle]);

		if (order == 0)
			return row->neighbor.distance > nearest->rows[middle]->neighbor.distance;
		if (order < 0)
			high = middle;
		else
			low = middle + 1;
	}
	return false;
}

void
nearest_groups_add(NearestGroups *nearest, Neighbor neighbor, const Datum *keys, const bool *isnull)
{
	const GroupKeys *types = nearest->keys;
	GroupedRow *row = palloc(offsetof(GroupedRow, keys) + types->count * sizeof(NullableDatum));

	row->neighbor = neighbor;
	for (int i = 0; i < types->count; i++)
		row->keys[i] = (NullableDatum){keys[i], isnull[i]};
	if (neighbor.distance > nearest->limit || is_beaten(nearest, row))
	{
		drop_payload(nearest, neighbor.payload);
		pfree(row);
		return;
	}
	for (int i = 0; i < types->count; i++)
		if (!isnull[i])
			row->keys[i].value = datumCopy(keys[i], types->by_value[i], types->lengths[i]);
	if (nearest->count == nearest->capacity)
		make_room(nearest);
	nearest->rows[nearest->count++] = row;
}

/* Groups past the k-th count as ties too, so "count - tied" is k unless there are fewer. */
Answer
nearest_groups_finish(NearestGroups *nearest)
{
	int64 groups = keep_best_rows(nearest);
	Answer answer = {0};

	keep_best_groups(nearest);
	answer.neighbors = palloc_extended(nearest->count * sizeof(Neighbor), MCXT_ALLOC_HUGE);
	for (; answer.count < nearest->count; answer.count++)
		answer.neighbors[answer.count] = nearest->rows[answer.count]->neighbor;
	answer.tied = answer.count - Min(groups, nearest->k);
	return answer;
}
