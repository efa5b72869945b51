/*
 * symbol.h
 *	  Tells a C function by its link symbol, which no schema, search_path or
 *	  renaming changes and only a superuser can choose.
 */
#ifndef BATCHIVF_SYMBOL_H
#define BATCHIVF_SYMBOL_H

#include "access/htup_details.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "utils/builtins.h"
#include "utils/syscache.h"

static inline bool
function_has_symbol(Oid function, const char *symbol)
{
	HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	char found[NAMEDATALEN] = "";
	bool isnull;

	if (!HeapTupleIsValid(tuple))
		return false;
	if (((Form_pg_proc) GETSTRUCT(tuple))->prolang == ClanguageId)
	{
		Datum source = SysCacheGetAttr(PROCOID, tuple, Anum_pg_proc_prosrc, &isnull);

		text_to_cstring_buffer((text *) DatumGetPointer(source), found, sizeof(found));
	}
	ReleaseSysCache(tuple);
	return strcmp(found, symbol) == 0;
}

#endif
