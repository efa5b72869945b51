/*
 * faults.c
 *	  The errors for a vector that cannot be used.
 */
#include "postgres.h"

#include "kernels/distance.h"
#include "types/faults.h"

void
fault_report(Fault fault, int query_index)
{
	static const struct
	{
		int code;
		const char *text;
	} faults[] = {
		[FAULT_EMPTY] = {ERRCODE_DATA_EXCEPTION, "must have at least 1 dimension"},
		[FAULT_TOO_LONG] = {ERRCODE_PROGRAM_LIMIT_EXCEEDED,
							"cannot have more than " CppAsString2(MAX_DIMENSIONS) " dimensions"},
		[FAULT_RAGGED] = {ERRCODE_DATA_EXCEPTION,
						  "has a different number of dimensions than the one before it"},
		[FAULT_NULL] = {ERRCODE_NULL_VALUE_NOT_ALLOWED, "must not contain NULL"},
		[FAULT_NAN] = {ERRCODE_DATA_EXCEPTION, "must not contain NaN"},
		[FAULT_INFINITY] = {ERRCODE_DATA_EXCEPTION, "must not contain infinity"},
		[FAULT_REAL_RANGE] = {ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE,
							  "has an element that is out of range for type real"},
		[FAULT_HALF_RANGE] = {ERRCODE_NUMERIC_VALUE_OUT_OF_RANGE,
							  "has an element that is out of range for type halfvec"},
	};

	ereport(ERROR, errcode(faults[fault].code),
			errmsg("%s %s", query_index > 0 ? "query vector" : "vector", faults[fault].text),
			query_index > 0 ? errdetail("Its query_index is %d.", query_index) : 0);
}
