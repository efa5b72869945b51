/*
 * coarse_quantizer.h
 *	  The inverted file's centroids (Jegou, Douze and Schmid, 2011), and a
 *	  vector's distances to them.
 *
 * Centroids and vectors are rounded to 16-bit integers.  That doubles the speed
 * of a matrix product, and makes a vector's scores the same in any batch and on
 * any processor.
 */
#ifndef BATCHIVF_COARSE_QUANTIZER_H
#define BATCHIVF_COARSE_QUANTIZER_H

#include "model/int16_vector.h"
#include "model/reduction.h"
#include "work/crew.h"

/* With more lists than this there are two levels, and the lists are a multiple of KERNEL_ROWS. */
#define ONE_LEVEL_LISTS 4096

typedef struct CoarseQuantizer CoarseQuantizer;

/*
 * For two levels, "regions" has the centre of the region of each KERNEL_ROWS centroids.
 * With NULL there is one level, which above ONE_LEVEL_LISTS cannot be saved.
 */
extern CoarseQuantizer *coarse_create(const float *centroids, int lists, int dims,
									  const float *regions);
extern void coarse_save(const CoarseQuantizer *coarse, StringInfo blob);
extern CoarseQuantizer *coarse_load(BlobReader *reader, int lists, int dims);

/* Choose centroids by k-means (kmeans.c).  The rows are transformed, and in random order. */
extern CoarseQuantizer *coarse_train(const float *rows, int count, int dims, int lists, Crew *crew);

/* What became of one list's rows since its centroid was chosen. */
typedef struct ListState
{
	double rows;
	bool changed;
	bool drifted;
} ListState;

/* How new lists come from old ones. */
typedef struct Regrouping
{
	int lists;
	int split;
	int merged;
	bool new_codes; /* the quantizer was replaced */
	int32 *origins; /* for each new list: the old one that had its centroid, or -1 */
} Regrouping;

/* Choose the lists to merge into their neighbours, on the way to so many.  Returns how many. */
extern int coarse_choose_merges(const ListState *states, int old_lists, int lists, bool *merged);

/*
 * Drop the merged lists, split the most crowded until there are regrouping->lists, and move only
 * those centroids whose rows have changed (kmeans.c).  The rows are as for coarse_train.
 */
extern CoarseQuantizer *coarse_regroup(const CoarseQuantizer *old, const ListState *states,
									   const bool *merged, const float *rows, int count,
									   Regrouping *regrouping, Crew *crew);

extern int coarse_lists(const CoarseQuantizer *coarse);
extern int coarse_dims(const CoarseQuantizer *coarse);

/* Make a list's centroid exactly that of another quantizer's list. */
extern void coarse_copy_centroid(CoarseQuantizer *to, int list, const CoarseQuantizer *from,
								 int origin);

extern void coarse_centroid(const CoarseQuantizer *coarse, int list, float *out);

/* The same centroids in a reduced space, and back in the whole one. */
extern CoarseQuantizer *coarse_reduce(const CoarseQuantizer *whole, const Reduction *reduction);
extern CoarseQuantizer *coarse_lift(const CoarseQuantizer *reduced, const Reduction *reduction);

/*
 * Give each point's scores to "visit", in order: squared distances or negated products,
 * never above the true ones.  With two levels only the nearest regions are scored, with at
 * least "enough" lists.  Score i is that of lists[i], ascending, or of list i if "lists"
 * is NULL.  The visitor may overwrite them.
 */
typedef void (*ListScoreVisitor)(void *arg, int point, float *scores, const int32 *lists,
								 int count);
extern void coarse_score(const CoarseQuantizer *coarse, const Int16Vector *points, int count,
						 bool inner_product, int enough, ListScoreVisitor visit, void *arg);

/*
 * The same scores for some of the lists from KERNEL_ROWS * block on, which have bits in "lists".
 * Each point's target has room for KERNEL_ROWS.  Returns the bits of those that were scored,
 * which may be more.
 */
extern uint32 coarse_score_some(const CoarseQuantizer *coarse, int block, uint32 lists,
								bool inner_product, const Int16Vector *const *points,
								float *const *targets, int count);

/*
 * The "wanted" lists nearest to each transformed row go to lists[row][wanted], ascending.
 * Row i is rows[members[i]], if there are members.
 */
extern void coarse_nearest(const CoarseQuantizer *coarse, const float *rows, const int32 *members,
						   int count, int wanted, int32 *lists);

/* The list that each row belongs in. */
static inline void
coarse_assign(const CoarseQuantizer *coarse, const float *rows, int count, int32 *lists)
{
	coarse_nearest(coarse, rows, NULL, count, 1, lists);
}

#endif
