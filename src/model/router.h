/*
 * router.h
 *	  The centroids, and a vector's distances to them.
 *
 * Centroids and vectors are rounded to 16-bit integers.  That doubles the
 * speed of a matrix product, and makes a vector's scores the same in any batch
 * and on any processor.
 */
#ifndef BATCHIVF_ROUTER_H
#define BATCHIVF_ROUTER_H

#include "model/blob.h"

/* Beyond this many lists, a router has two levels, and a multiple of KERNEL_ROWS lists. */
#define ONE_LEVEL_LISTS 4096

typedef struct Router Router;

/* A vector in the model's frame, rounded: element i is about whole[i] * unit. */
typedef struct Point
{
	int16 *whole; /* point_bytes long */
	float unit;
	float square; /* its squared length */
} Point;

static inline Size
point_bytes(int dims)
{
	return TYPEALIGN(2, dims) * sizeof(int16);
}

extern Point point_from(const float *vector, int dims, int16 *whole);

/*
 * A two-level router also takes, for each KERNEL_ROWS centroids, the centre of
 * the region that they cover.  Without those it has one level, and above
 * ONE_LEVEL_LISTS cannot be saved.
 */
extern Router *router_create(const float *centroids, int lists, int dims, const float *regions);
extern void router_save(const Router *router, StringInfo blob);
extern Router *router_load(BlobReader *reader, int lists, int dims);

extern void router_centroid(const Router *router, int list, float *out);

/*
 * Give each point's scores to "visit", in order: squared distances or negated
 * products, never above the true ones.  A two-level router scores only the
 * nearest regions, with at least "enough" lists.  Score i is that of lists[i],
 * ascending, or of list i if "lists" is NULL.  The visitor may overwrite them.
 */
typedef void (*RouteVisitor)(void *arg, int point, float *scores, const int32 *lists, int count);
extern void router_route(const Router *router, const Point *points, int count, bool by_product,
						 int enough, RouteVisitor visit, void *arg);

/*
 * The "wanted" lists nearest to each row, which is in the model's frame; they
 * go to lists[row][wanted], ascending.  Row i is rows[members[i]], if there are members.
 */
extern void router_nearest(const Router *router, const float *rows, const int32 *members, int count,
						   int wanted, int32 *lists);

/* The list that each row belongs in. */
static inline void
router_assign(const Router *router, const float *rows, int count, int32 *lists)
{
	router_nearest(router, rows, NULL, count, 1, lists);
}

#endif
