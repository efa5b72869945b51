/*
 * query_groups.c
 *	  Compares parameters by their bytes.  Equal values that are spelled
 *	  differently only end up in different groups.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"

#include "compat.h"
#include "table/query_groups.h"

typedef struct GroupingParam
{
	const ParamExecData *param;
	int16 length;
	bool by_value;
} GroupingParam;

struct GroupingParams
{
	int count;
	bool has_signals;
	GroupingParam params[FLEXIBLE_ARRAY_MEMBER];
};

/* A slot of the hash table: where a group's image lies among all of them, and its last query. */
typedef struct Slot
{
	int start;
	int length; /* 0 for an empty slot */
	int last;
} Slot;

GroupingParams *
grouping_params(EState *estate, const Bitmapset *params)
{
	GroupingParams *result =
		palloc0(offsetof(GroupingParams, params) + bms_num_members(params) * sizeof(GroupingParam));

	for (int id = -1; (id = bms_next_member(params, id)) >= 0;)
	{
		Oid type = list_nth_oid(estate->es_plannedstmt->paramExecTypes, id);
		GroupingParam *param = &result->params[result->count];

		/* A parameter without a type only signals a change. */
		result->has_signals |= !OidIsValid(type);
		if (!OidIsValid(type))
			continue;
		param->param = &estate->es_param_exec_vals[id];
		get_typlenbyval(type, &param->length, &param->by_value);
		result->count++;
	}
	return result->count > 0 ? result : NULL;
}

bool
grouping_is_certain(const GroupingParams *params)
{
	for (int i = 0; i < params->count; i++)
		if (params->params[i].param->execPlan != NULL)
			return false;
	return !params->has_signals;
}

/* A value may be a pointer to memory, which says nothing of what is there. */
static void
append_varlena(StringInfo image, Datum value)
{
	struct varlena *plain = PG_DETOAST_DATUM_PACKED(value);

	appendBinaryStringInfo(image, (char *) plain, (int) VARSIZE_ANY(plain));
	if (PointerGetDatum(plain) != value)
		pfree(plain);
}

/* An InitPlan that has yet to run is the same for all the queries of a batch. */
void
grouping_image(const GroupingParams *params, StringInfo image)
{
	for (const GroupingParam *p = params->params; p < params->params + params->count; p++)
	{
		bool has_value = p->param->execPlan == NULL && !p->param->isnull;

		appendStringInfoChar(image, (char) has_value);
		if (has_value && p->by_value)
			appendBinaryStringInfo(image, (const char *) &p->param->value, sizeof(Datum));
		else if (has_value && p->length == -1)
			append_varlena(image, p->param->value);
		else if (has_value)
			appendBinaryStringInfo(image, DatumGetPointer(p->param->value),
								   (int) datumGetSize(p->param->value, false, p->length));
	}
}

int *
query_groups_link(const GroupingParams *params, int count, QuerySelector select, void *arg)
{
	int *next = palloc(count * sizeof(int));
	uint32 mask = pg_nextpower2_32(2 * count) - 1;
	Slot *groups;
	StringInfoData images;

	if (params == NULL || select == NULL || count == 1)
	{
		for (int query = 0; query < count; query++)
			next[query] = query + 1;
		return next;
	}
	groups = palloc0((mask + 1) * sizeof(Slot));
	initStringInfo(&images);
	for (int query = 0; query < count; query++)
	{
		Slot found = {images.len, 0, query};
		uint32 slot;

		CHECK_FOR_INTERRUPTS();
		select(arg, query);
		grouping_image(params, &images);
		found.length = images.len - found.start;
		slot = hash_bytes((unsigned char *) images.data + found.start, found.length) & mask;
		while (groups[slot].length != 0 && (groups[slot].length != found.length ||
											memcmp(images.data + groups[slot].start,
												   images.data + found.start, found.length) != 0))
			slot = (slot + 1) & mask;

		next[query] = count;
		if (groups[slot].length == 0)
			groups[slot] = found;
		else
		{
			next[groups[slot].last] = query;
			groups[slot].last = query;
			images.len = found.start;
		}
	}
	pfree(images.data);
	pfree(groups);
	return next;
}
