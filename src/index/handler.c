/*
 * handler.c
 *	  Describes the access method to PostgreSQL.
 *
 * It offers no index scans: every search goes through a custom scan, which can
 * share a batch and apply the filter first.
 */
#include "postgres.h"

#include "access/amapi.h"
#include "access/htup_details.h"
#include "catalog/pg_amop.h"
#include "catalog/pg_opclass.h"
#include "catalog/pg_type.h"
#include "commands/vacuum.h"
#include "optimizer/cost.h"
#include "utils/catcache.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "compat.h"
#include "index/am.h"
#include "index/options.h"
#include "work/progress.h"

#define DISTANCE_PROC 1

PG_FUNCTION_INFO_V1(batchivf_handler);

static void
estimate_cost(PlannerInfo *root, IndexPath *path, double loops, Cost *startup, Cost *total,
			  Selectivity *selectivity, double *correlation, double *pages)
{
	*startup = *total = disable_cost;
	*selectivity = 1;
	*correlation = 0;
	*pages = path->indexinfo->pages;
}

static IndexScanDesc
begin_scan(Relation index, int keys, int orderings)
{
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("batchivf indexes do not support index scans")));
}

static bool
report_property(Oid index, int column, IndexAMProperty property, const char *name, bool *result,
				bool *isnull)
{
	if (property != AMPROP_DISTANCE_ORDERABLE || column == 0)
		return false;
	*result = get_index_column_opclass(index, column) != InvalidOid &&
			  get_opclass_input_type(get_index_column_opclass(index, column)) != ANYELEMENTOID;
	return true;
}

/* A class needs a distance function, and ordering operators only.  The one for keys is empty. */
static bool
validate_class(Oid class_id)
{
	Oid family = get_opclass_family(class_id);
	Oid type = get_opclass_input_type(class_id);
	CatCList *operators = SearchSysCacheList1(AMOPSTRATEGY, ObjectIdGetDatum(family));
	bool valid = operators->n_members > 0 &&
				 OidIsValid(get_opfamily_proc(family, type, type, DISTANCE_PROC));

	for (int i = 0; i < operators->n_members; i++)
		valid &=
			((Form_pg_amop) GETSTRUCT(&operators->members[i]->tuple))->amoppurpose == AMOP_ORDER;
	valid |= type == ANYELEMENTOID && operators->n_members == 0;
	ReleaseCatCacheList(operators);

	if (!valid)
		ereport(INFO, (errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
					   errmsg("a batchivf operator class needs a distance function and ordering "
							  "operators only")));
	return valid;
}

Datum
batchivf_handler(PG_FUNCTION_ARGS)
{
	IndexAmRoutine *routine = makeNode(IndexAmRoutine);

	routine->amsupport = DISTANCE_PROC;
	routine->amcanorderbyop = true;
	routine->amcanmulticol = true;
	routine->amcaninclude = true;
	routine->amusemaintenanceworkmem = true;
	routine->amparallelvacuumoptions = VACUUM_OPTION_PARALLEL_BULKDEL;

	routine->ambuild = build_index;
	routine->ambuildempty = build_init_fork;
	routine->ambuildphasename = progress_phase_name;
	routine->aminsert = insert_row;
	routine->ambulkdelete = vacuum_bulk_delete;
	routine->amvacuumcleanup = cleanup_index;
	routine->amcostestimate = estimate_cost;
	routine->amoptions = options_parse;
	routine->amproperty = report_property;
	routine->amvalidate = validate_class;
	routine->ambeginscan = begin_scan;
	PG_RETURN_POINTER(routine);
}
