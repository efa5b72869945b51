/*
 * fault.h
 *	  What can be wrong with a vector.  The parsers return these, since they
 *	  know nothing of the server; values.c words them.
 */
#ifndef BATCHIVF_FAULT_H
#define BATCHIVF_FAULT_H

typedef enum Fault
{
	FAULT_NONE,
	FAULT_SYNTAX,
	FAULT_EMPTY,
	FAULT_TOO_LONG,
	FAULT_RAGGED,
	FAULT_NULL,
	FAULT_NAN,
	FAULT_INFINITY,
	FAULT_REAL_RANGE,
	FAULT_HALF_RANGE
} Fault;

#endif
