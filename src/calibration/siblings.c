/*
 * siblings.c
 *	  Telling a row's siblings from its neighbours.  The constants here are judgements.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "calibration/calibration.h"
#include "kernels/kernels.h"
#include "kernels/select.h"

/* Siblings end where the squared distance grows by this factor from one row to the next. */
#define SIBLING_GAP 2

/* A group is smaller than a quarter of a list, or than this.  Larger ones get centroids. */
#define SMALL_GROUP 32

/* If one held-out row in so many has several siblings, their spread shows larger groups too. */
#define GROUPS_ARE_COMMON 20
#define SEVERAL_SIBLINGS 3

/* Large groups show in the distances from so many rows of a sample to twice as many. */
#define SCOUTS 256

#define ST_SORT sort_floats
#define ST_ELEMENT_TYPE float
#define ST_COMPARE(a, b) ((*(a) > *(b)) - (*(a) < *(b)))
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

int
count_siblings(const float *squares, int count, int most)
{
	for (int siblings = Min(most, count - 1); siblings > 0; siblings--)
		if (squares[siblings] > SIBLING_GAP * squares[siblings - 1])
			return siblings;
	return 0;
}

/* Set each row's own reach.  Returns the usual one, or 0 if few rows have several siblings. */
static float
find_reaches(NearRows *rows, int count, int most)
{
	float *reaches = palloc(sizeof(float) * count);
	float usual = 0;
	int groups = 0;

	for (int t = 0; t < count; t++)
	{
		float *squares = palloc(sizeof(float) * rows[t].count);
		int others = 0;
		int siblings;

		for (int i = 0; i < rows[t].count; i++)
			if (rows[t].squares[i] > 0)
				squares[others++] = rows[t].squares[i];
		sort_floats(squares, others);
		siblings = count_siblings(squares, others, most);
		rows[t].reach = siblings > 0 ? squares[siblings - 1] : 0;
		if (siblings >= SEVERAL_SIBLINGS)
			reaches[groups++] = rows[t].reach;
		pfree(squares);
	}
	if (groups * GROUPS_ARE_COMMON > count)
		usual = SIBLING_GAP * select_nth(reaches, groups, (groups + 1) / 2);
	pfree(reaches);
	return usual;
}

bool
siblings_find(NearRows *rows, int count, double list_size)
{
	float usual =
		find_reaches(rows, count, (int) Min(Max(list_size / 4, SMALL_GROUP), MOST_SIBLINGS));
	int grouped = 0;

	for (int t = 0; t < count; t++)
	{
		rows[t].reach = Max(rows[t].reach, usual);
		grouped += kernels()->count_at_most(rows[t].squares, rows[t].count, rows[t].reach) >=
				   SEVERAL_SIBLINGS;
	}
	return usual > 0 && 2 * grouped > count;
}

static float
square_between(const RowSample *sample, Size a, Size b)
{
	const float *one = sample->vectors + a * sample->dims;
	const float *other = sample->vectors + b * sample->dims;
	float square = sample->metric == METRIC_COSINE
					   ? (float) distance_between(METRIC_COSINE, one, other, sample->dims)
					   : kernels()->l2_sum(one, other, sample->dims);

	return isnan(square) ? INFINITY : square;
}

float
siblings_group_reach(const RowSample *sample)
{
	int scouts = Min(sample->count / 2, SCOUTS);
	int others = 2 * scouts;
	NearRows *near = palloc(sizeof(NearRows) * scouts);
	float *squares = palloc(sizeof(float) * scouts * others);
	float usual;

	for (int t = 0; t < scouts; t++)
	{
		float *own = squares + (Size) t * others;
		float limit;

		CHECK_FOR_INTERRUPTS();
		for (int i = 0; i < others; i++)
			own[i] = square_between(sample, t, i);
		limit = select_limit(own, others, Min(others, MOST_SIBLINGS), 0);
		near[t] = (NearRows){own};
		for (int i = 0; i < others; i++)
			if (own[i] <= limit)
				own[near[t].count++] = own[i];
	}
	usual = find_reaches(near, scouts, MOST_SIBLINGS);
	pfree(squares);
	pfree(near);
	return usual;
}

int
siblings_find_leaders(const RowSample *sample, float reach, int most, int32 *leaders, int32 *groups)
{
	int found = 0;

	for (int row = 0; row < sample->count && found < most; row++)
	{
		int group = 0;

		CHECK_FOR_INTERRUPTS();
		while (group < found && square_between(sample, leaders[group], row) > reach)
			group++;
		if (group == found)
			leaders[found++] = row;
		if (groups != NULL)
			groups[row] = group;
	}
	return found;
}
