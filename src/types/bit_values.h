/*
 * bit_values.h
 *	  Reads vectors out of bit strings, and checks queries for a column of those.
 */
#ifndef BATCHIVF_BIT_VALUES_H
#define BATCHIVF_BIT_VALUES_H

#include "types/space.h"

/* A bit or varbit value, left packed.  Errors name a query_index above 0. */
extern void bit_values_read(Datum value, int query_index, Vectors *out);

/* A bytea, of which each byte is 8 bits, as floats. */
extern void bit_values_read_bytes(const Space *space, Datum value, int query_index, Vectors *out);

/* Turn a packed value into floats. */
extern void bit_values_unpack(Vectors *value);

/*
 * Make a query of numbers one of bits.  Each is 0 or 1; or, if there are just as many as the
 * column has bytes, each is a byte, as from numpy.packbits.
 */
extern void bit_values_from_numbers(const Space *space, int query_index, Vectors *query);

#endif
