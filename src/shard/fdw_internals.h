/*
 * fdw_internals.h
 *	  All that is assumed of the private parts of postgres_fdw, and of other
 *	  releases of batchivf.  test_shard_internals.py fails if either changes.
 */
#ifndef BATCHIVF_FDW_INTERNALS_H
#define BATCHIVF_FDW_INTERNALS_H

#include "nodes/execnodes.h"
#include "nodes/value.h"

/* A search's NOTICEs are known by the file that raises them, on shards of every release. */
#define SEARCH_NOTICE_FILE "call_query.c"

/* A ForeignScan's fdw_private, as in FdwScanPrivateIndex.  The table is for EXPLAIN. */
#define FDW_STATEMENT(scan) strVal(linitial((scan)->fdw_private))
#define FDW_COLUMNS(scan) lsecond((scan)->fdw_private)
#define FDW_FETCH_SIZE(scan) intVal(lthird((scan)->fdw_private))
#define FDW_MAKE_PRIVATE(statement, columns, table)                                                \
	list_make4(makeString(statement), columns, makeInteger(1), makeString(psprintf("%u", table)))

/* A started scan's PGconn, from its PgFdwScanState; NULL if that does not start as expected. */
static inline void *
fdw_connection(const ForeignScanState *node)
{
	const ForeignScan *scan = (const ForeignScan *) node->ss.ps.plan;
	const struct
	{
		void *row_format[3];
		const char *statement;
		const List *columns;
		void *connection;
	} *state = node->fdw_state;
	bool fits =
		state && state->statement == FDW_STATEMENT(scan) && state->columns == FDW_COLUMNS(scan);

	return fits ? state->connection : NULL;
}

#endif
