/*
 * text.h
 *	  Queries written as text: array literals, pgvector's literals and JSON.
 *	  Knows nothing of the server.
 */
#ifndef BATCHIVF_TEXT_H
#define BATCHIVF_TEXT_H

#include <stdbool.h>
#include <stddef.h>

#include "kernels/distance.h"
#include "types/vectors.h"

typedef struct TextReader
{
	const char *next; /* after a fault, where it is */
	Fault fault;
	const char *expected; /* under FAULT_SYNTAX, what should have come next */
	int depth;			  /* how many lists enclose the first number */
	int query_depth;	  /* how many of those belong to a query */
	char closer;		  /* the bracket that ends the batch; 0 for a lone query */
	bool bit_strings;	  /* a vector is written as its bits, with no brackets */
	bool done;
} TextReader;

typedef struct TextQuery
{
	int count; /* of vectors; 0 for a NULL query */
	int dims;
} TextQuery;

/* A query is one vector, or several if "multivector" is set. */
extern void text_open(TextReader *reader, const char *text, bool multivector);

/* The same for a column of bits, whose length is 0 if it is not known. */
extern void text_open_bits(TextReader *reader, const char *text, int dims);

/* An upper bound on how many numbers are left to read. */
extern size_t text_max_numbers(const TextReader *reader);

/* Read a query's finite elements into "values".  False at the end, or on a fault. */
extern bool text_next(TextReader *reader, float *values, TextQuery *query);

/* As strtof in the C locale, but several times as fast on plain decimals. */
extern float text_to_float(const char *text, const char **end);

#endif
