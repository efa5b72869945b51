/*
 * bits.h
 *	  Vectors of bits, packed as PostgreSQL packs them: the first is the highest
 *	  bit of the first byte, and zeros fill the last.
 */
#ifndef BATCHIVF_BITS_H
#define BATCHIVF_BITS_H

#include "kernels/distance.h"
#include "kernels/kernels.h"

static inline int
bits_bytes(int dims)
{
	return (dims + 7) / 8;
}

static inline int
bits_words(int dims)
{
	return (dims + 63) / 64;
}

/* The bytes of a vector as a scan holds it: packed under a metric of bits, and else as floats. */
static inline size_t
scanned_bytes(Metric metric, int dims)
{
	return metric_is_of_bits(metric) ? (size_t) bits_bytes(dims) : dims * sizeof(float);
}

/* The same in floats, by which cost models measure a vector. */
static inline int
scanned_floats(Metric metric, int dims)
{
	return metric_is_of_bits(metric) ? (dims + 31) / 32 : dims;
}

/* To and from floats that are 0 or 1. */
extern void bits_pack(const float *values, int dims, uint8_t *bits);
extern void bits_unpack(const uint8_t *bits, int dims, float *values);

/* The operator's value for two packed vectors. */
extern double bits_distance(Metric metric, const uint8_t *a, const uint8_t *b, int dims);

/* Rows, ready to be compared with many queries.  The caller gives it the two arrays. */
typedef struct BitTile
{
	Metric metric;
	int dims;
	int count;
	uint64_t *panels; /* [block][word][KERNEL_ROWS] */
	int32_t *weights; /* under Jaccard, how many bits each row has set; in whole blocks */
} BitTile;

extern void bits_fill_tile(BitTile *tile, const uint8_t *rows, int count);

/*
 * bounds[lane * stride + row] = a float just below the distance, even after that is rounded
 * down.  A query is packed, and padded with zeros to whole words.  The stride covers whole blocks.
 */
extern void bits_bound_tile(const BitTile *tile, const void *const *queries, int lanes,
							size_t stride, float *bounds);

#endif
