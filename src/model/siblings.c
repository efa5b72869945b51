/*
 * siblings.c
 *	  Telling a row's siblings from its neighbours.  The constants here are judgements.
 */
#include "postgres.h"

#include "kernels/select.h"
#include "model/calibration.h"

/* Siblings end where the squared distance grows by this factor from one row to the next. */
#define SIBLING_GAP 2

/* A group is smaller than a quarter of a list, or than this.  Larger ones get centroids. */
#define SMALL_GROUP 32

/* If one held-out row in so many has several siblings, their spread shows larger groups too. */
#define GROUPS_ARE_COMMON 20
#define SEVERAL_SIBLINGS 3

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

void
siblings_find(NearRows *rows, int count, double list_size)
{
	int most = (int) Min(Max(list_size / 4, SMALL_GROUP), MOST_SIBLINGS);
	float *reaches = palloc(sizeof(float) * count);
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
	{
		float usual = SIBLING_GAP * select_nth(reaches, groups, (groups + 1) / 2);

		for (int t = 0; t < count; t++)
			rows[t].reach = Max(rows[t].reach, usual);
	}
	pfree(reaches);
}
