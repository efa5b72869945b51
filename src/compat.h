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

#if PG_VERSION_NUM < 160000
#define RELATION_FILE(relation) ((relation)->rd_node)
#define RelationFile RelFileNode
#define FILE_NUMBER(file) ((file).relNode)
#define OWNS_RELATION(relation_id, user) pg_class_ownercheck(relation_id, user)
#define TUPLESORT_NEXT_DATUM(sort, value, isnull)                                                  \
	tuplesort_getdatum(sort, true, value, isnull, NULL)
#define EXTEND_WITH_ZEROS(file, first, count)                                                      \
	do                                                                                             \
	{                                                                                              \
		static PGAlignedBlock zeros;                                                               \
		for (int page = 0; page < (count); page++)                                                 \
			smgrextend(file, MAIN_FORKNUM, (first) + page, zeros.data, false);                     \
	} while (0)
#else
#define RELATION_FILE(relation) ((relation)->rd_locator)
#define RelationFile RelFileLocator
#define FILE_NUMBER(file) ((file).relNumber)
#define OWNS_RELATION(relation_id, user) object_ownercheck(RelationRelationId, relation_id, user)
#define TUPLESORT_NEXT_DATUM(sort, value, isnull)                                                  \
	tuplesort_getdatum(sort, true, false, value, isnull, NULL)
#define EXTEND_WITH_ZEROS(file, first, count)                                                      \
	smgrzeroextend(file, MAIN_FORKNUM, first, count, false)
#endif

/* From 17 on, maintenance evaluates an index's expressions under a fixed search_path. */
#if PG_VERSION_NUM < 170000
#define RESTRICT_SEARCH_PATH() ((void) 0)
#else
#define RESTRICT_SEARCH_PATH() RestrictSearchPath()
#endif

#if PG_VERSION_NUM < 170000
#define LOCK_HELD_BY_ME(tag, mode) LockHeldByMe(tag, mode)
#else
#define LOCK_HELD_BY_ME(tag, mode) LockHeldByMe(tag, mode, false)
#endif

/* Under old_snapshot_threshold, VACUUM may have removed entries that the snapshot needs. */
#if PG_VERSION_NUM < 170000
#define REFUSE_OLD_SNAPSHOT(snapshot, table)                                                       \
	(old_snapshot_threshold >= 0 && IsMVCCSnapshot(snapshot) &&                                    \
			 !XLogRecPtrIsInvalid((snapshot)->lsn)                                                 \
		 ? TestForOldSnapshot_impl(snapshot, table)                                                \
		 : (void) 0)
#else
#define REFUSE_OLD_SNAPSHOT(snapshot, table) ((void) 0)
#endif

#if PG_VERSION_NUM < 180000
#define VACUUM_DELAY_POINT() vacuum_delay_point()
#define UPDATE_INDEX_STATISTICS(index, pages, rows)                                                \
	vac_update_relstats(index, pages, rows, 0, false, InvalidTransactionId, InvalidMultiXactId,    \
						NULL, NULL, false)
#else
#define VACUUM_DELAY_POINT() vacuum_delay_point(false)
#define UPDATE_INDEX_STATISTICS(index, pages, rows)                                                \
	vac_update_relstats(index, pages, rows, 0, 0, false, InvalidTransactionId, InvalidMultiXactId, \
						NULL, NULL, false)
#endif

#if PG_VERSION_NUM < 160000
#define MAY_EXECUTE(function, user) (pg_proc_aclcheck(function, user, ACL_EXECUTE) == ACLCHECK_OK)
#define ADJUST_TO_MEMBER(root, node, rel)                                                          \
	adjust_appendrel_attrs_multilevel(root, node, (rel)->relids, (rel)->top_parent_relids)
#define EXPLAINS_GENERIC_PLAN(es) false
#define COPY_PERMISSIONS(to, from) ((void) 0)
#else
#include "varatt.h"
#define MAY_EXECUTE(function, user)                                                                \
	(object_aclcheck(ProcedureRelationId, function, user, ACL_EXECUTE) == ACLCHECK_OK)
#define ADJUST_TO_MEMBER(root, node, rel)                                                          \
	adjust_appendrel_attrs_multilevel(root, node, rel, (rel)->top_parent)
#define EXPLAINS_GENERIC_PLAN(es) ((es)->generic)
#define COPY_PERMISSIONS(to, from) ((to)->rteperminfos = copyObject((from)->rteperminfos))
#endif

#if PG_VERSION_NUM < 160000
#define FORGET_OUTER_JOINS(var) ((void) 0)
#define MAKE_RESTRICTINFO(root, clause, pseudoconstant, level)                                     \
	make_restrictinfo(root, clause, true, false, pseudoconstant, level, NULL, NULL, NULL)
#else
#define FORGET_OUTER_JOINS(var) ((var)->varnullingrels = NULL)
#define MAKE_RESTRICTINFO(root, clause, pseudoconstant, level)                                     \
	make_restrictinfo(root, clause, true, false, false, pseudoconstant, level, NULL, NULL, NULL)
#endif

#if PG_VERSION_NUM < 180000
#define PATHKEY_ASCENDS(key) ((key)->pk_strategy == BTLessStrategyNumber)
#define FORM_MINIMAL_TUPLE(desc, values, isnull) heap_form_minimal_tuple(desc, values, isnull)
#else
#include "commands/explain_format.h"
#include "commands/explain_state.h"
#define PATHKEY_ASCENDS(key) ((key)->pk_cmptype == COMPARE_LT)
#define FORM_MINIMAL_TUPLE(desc, values, isnull) heap_form_minimal_tuple(desc, values, isnull, 0)
#endif

/* An executor's range table, put in a statement for a parallel worker and taken from it there. */
#if PG_VERSION_NUM < 160000
#define COPY_RANGE_TABLE(statement, estate, pruning)                                               \
	((statement)->rtable = (estate)->es_range_table)
#define INIT_RANGE_TABLE(estate, statement) ExecInitRangeTable(estate, (statement)->rtable)
#elif PG_VERSION_NUM < 180000
#define COPY_RANGE_TABLE(statement, estate, pruning)                                               \
	((statement)->rtable = (estate)->es_range_table)
#define INIT_RANGE_TABLE(estate, statement) ExecInitRangeTable(estate, (statement)->rtable, NIL)
#else
#define COPY_RANGE_TABLE(statement, estate, pruning)                                               \
	((statement)->rtable = (estate)->es_range_table,                                               \
	 (statement)->unprunableRelids = (estate)->es_unpruned_relids,                                 \
	 (statement)->partPruneInfos = (pruning) ? (estate)->es_part_prune_infos : NIL)
#define INIT_RANGE_TABLE(estate, statement)                                                        \
	(ExecInitRangeTable(estate, (statement)->rtable, NIL, (statement)->unprunableRelids),          \
	 (estate)->es_part_prune_infos = (statement)->partPruneInfos, ExecDoInitialPruning(estate))
#endif

/* For plan nodes that are made without the planner. */
#if PG_VERSION_NUM < 160000
#define SET_FOREIGN_RELIDS(scan, relids) ((scan)->fs_relids = (relids))
#define SET_FOREIGN_USER(scan, user) ((void) 0)
#else
#define SET_FOREIGN_RELIDS(scan, relids) ((scan)->fs_relids = (scan)->fs_base_relids = (relids))
#define SET_FOREIGN_USER(scan, user) ((scan)->checkAsUser = (user))
#endif

#if PG_VERSION_NUM < 180000
#define SET_NO_PRUNING(append) ((append)->part_prune_info = NULL)
#define FIND_MATCHING_SUBPLANS(pruning) ExecFindMatchingSubPlans(pruning, false)
#else
#define SET_NO_PRUNING(append) ((append)->part_prune_index = -1)
#define FIND_MATCHING_SUBPLANS(pruning) ExecFindMatchingSubPlans(pruning, false, NULL)
#endif

#endif
