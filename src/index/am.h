/*
 * am.h
 *	  The callbacks of the access method that have files of their own.
 */
#ifndef BATCHIVF_AM_H
#define BATCHIVF_AM_H

#include "access/genam.h"
#include "nodes/execnodes.h"

/* build.c */
extern IndexBuildResult *build_index(Relation table, Relation index, IndexInfo *info);
extern void build_init_fork(Relation index);

/* insert.c */
extern bool insert_row(Relation index, Datum *values, bool *isnull, ItemPointer row, Relation table,
					   IndexUniqueCheck unique, bool unchanged, IndexInfo *info);

/* vacuum.c */
extern IndexBulkDeleteResult *vacuum_bulk_delete(IndexVacuumInfo *info,
												 IndexBulkDeleteResult *stats,
												 IndexBulkDeleteCallback is_dead, void *arg);

/* cleanup.c */
extern IndexBulkDeleteResult *cleanup_index(IndexVacuumInfo *info, IndexBulkDeleteResult *stats);

#endif
