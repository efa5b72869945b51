/*
 * compat.h
 *	  What differs between PostgreSQL 15 and 18.
 *
 * Every file that defines an SQL-callable function or _PG_init includes this.
 */
#ifndef BATCHIVF_COMPAT_H
#define BATCHIVF_COMPAT_H

#include "fmgr.h"

/* Symbols are hidden by default, and 15 does not mark these entry points for export. */
#if PG_VERSION_NUM < 160000
extern PGDLLEXPORT void _PG_init(void);

#undef PG_FUNCTION_INFO_V1
#define PG_FUNCTION_INFO_V1(name)                                                                  \
	extern PGDLLEXPORT Datum name(PG_FUNCTION_ARGS);                                               \
	extern PGDLLEXPORT const Pg_finfo_record *pg_finfo_##name(void);                               \
	const Pg_finfo_record *pg_finfo_##name(void)                                                   \
	{                                                                                              \
		static const Pg_finfo_record record = {1};                                                 \
		return &record;                                                                            \
	}                                                                                              \
	extern int no_such_variable
#endif

#endif
