/*
 * faults.h
 *	  The errors for a vector that cannot be used.
 */
#ifndef BATCHIVF_FAULTS_H
#define BATCHIVF_FAULTS_H

#include "types/vectors.h"

/* Raise the error for a fault other than FAULT_SYNTAX, naming a query_index above 0. */
extern void fault_report(Fault fault, int query_index);

#endif
