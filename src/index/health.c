/*
 * health.c
 *	  The thresholds of maintenance, which docs/operations.md lists.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "index/health.h"
#include "index/options.h"
#include "index/rowkeys.h"
#include "training/model_training.h"

/* Limits on the dead or unpacked share of a list, and of the index.  All here are judgements. */
#define REPACK_SHARE 0.05
#define ADVISE_REPACK_SHARE 0.1

#define RECALIBRATE_SHARE 0.3

/* Limits on the entries added or dead, and on the dead alone, as shares of a graph's nodes. */
#define RELINK_SHARE 0.5
#define RELINK_DEAD_SHARE 0.2

/* Limits on change since training, as factors. */
#define GROWTH_LIMIT 2.0
#define SHRINKAGE_LIMIT 0.25
#define DRIFT_LIMIT 1.25
#define SKEW_LIMIT 1.5

/* Splitting and merging lists writes little, so it is done sooner; but not after such drift. */
#define REGROUPING_GROWTH 1.5
#define REGROUPING_SHRINKAGE 0.5
#define REGROUPING_SKEW 1.2
#define MOST_REGROUPED_DRIFT 4.0

/* With the same lists, more entries than these would not give a better model. */
#define AMPLE_ENTRIES 20000.0
#define AMPLE_ENTRIES_PER_LIST 50.0

double
health_skew(const uint64 *counts, int lists)
{
	double sum = 0;
	double squares = 0;

	for (int i = 0; i < lists; i++)
	{
		sum += (double) counts[i];
		squares += (double) counts[i] * (double) counts[i];
	}
	return sum > 0 ? lists * squares / (sum * sum) : 1;
}

bool
health_worth_repacking(const ListEntry *entry)
{
	return (double) entry->packed_dead + entry->pending.count > REPACK_SHARE * entry->packed_count;
}

bool
health_worth_relinking(const Meta *meta, const Health *health)
{
	return health->unlinked > RELINK_SHARE ||
		   health->dead_nodes > RELINK_DEAD_SHARE * meta->generations[0].graph.nodes;
}

static uint64
live_entries(const ListEntry *entry)
{
	return (uint64) entry->packed_count - entry->packed_dead + entry->pending.count -
		   entry->pending_dead;
}

/* The whole directory; NULL if the store is stale. */
static ListEntry *
read_directory(Store *store, int number, int *lists)
{
	Generation generation;
	ListEntry *entries;

	if (!generation_open(store, number, &generation))
		return NULL;
	*lists = (int) generation.data.lists;
	entries = palloc(*lists * sizeof(ListEntry));
	generation_read_lists(&generation, 0, *lists, entries);
	stream_close(&generation.directory);
	return store->stale ? NULL : entries;
}

/* The sum of its live entries' drifts. */
static double
total_drift(const ListEntry *entry)
{
	return (double) (entry->packed_count - entry->packed_dead) * entry->packed_drift +
		   (double) (entry->pending.count - entry->pending_dead) * entry->pending_drift;
}

ListState *
health_list_states(Store *store)
{
	int lists = 0;
	ListEntry *entries = read_directory(store, 0, &lists);
	ListState *states = palloc(lists * sizeof(ListState));

	for (int i = 0; i < lists; i++)
	{
		states[i].rows = (double) live_entries(&entries[i]);
		states[i].changed = entries[i].repacked > 0 || entries[i].packed_dead > 0;
		states[i].drifted = total_drift(&entries[i]) > DRIFT_LIMIT * states[i].rows;
	}
	pfree(entries);
	return states;
}

static void
measure_generation(Store *store, int number, Health *health)
{
	int lists;
	ListEntry *entries = read_directory(store, number, &lists);
	uint64 *counts;
	double drift = 0;

	if (entries == NULL)
		return;
	counts = palloc(lists * sizeof(uint64));
	for (int i = 0; i < lists; i++)
	{
		const ListEntry *entry = &entries[i];
		double unpacked = entry->pending.count - entry->pending_dead;

		counts[i] = live_entries(entry);
		health->entries += (double) counts[i];
		health->unpacked += unpacked;
		health->worn |= list_inserts_packed(entry) > FIRST_INSERTED_SERIAL / 2;
		health->dead += (double) entry->packed_dead + entry->pending_dead;
		if (generation_has_graph(&store->meta.generations[number]))
			health->dead_nodes += entry->packed_dead;
		drift += total_drift(entry);
	}
	if (number == 0)
	{
		health->skew = health_skew(counts, lists);
		health->drift = drift / Max(health->entries, 1);
	}
	pfree(counts);
	pfree(entries);
}

static bool
may_regroup(const Meta *meta, const Health *health)
{
	return meta->version > 1 && meta->generation_count == 1 && !health->worn &&
		   Min(meta->generations[0].entries_at_training, health->entries) >= AMPLE_ENTRIES &&
		   health->drift <= MOST_REGROUPED_DRIFT;
}

/* The entries that the lists were last chosen for. */
static double
entries_planned_for(const GenerationData *data)
{
	return data->regroupings > 0 ? data->entries_at_regrouping : data->entries_at_training;
}

static bool
has_outgrown(const Meta *meta, const Health *health)
{
	const GenerationData *data = &meta->generations[0];
	ModelSpec spec = options_model_spec(meta, health->entries);
	double before = entries_planned_for(data);

	if (health->entries < (health->may_regroup ? REGROUPING_GROWTH : GROWTH_LIMIT) * before)
		return false;
	return model_planned_lists(&spec) > (int) data->lists ||
		   before < Max(AMPLE_ENTRIES, AMPLE_ENTRIES_PER_LIST * data->lists);
}

static Retraining
choose_retraining(const Meta *meta, const Health *health)
{
	const GenerationData *data = &meta->generations[0];
	bool enough = health->entries >= MIN_TRAINING_ROWS;

	if (meta->generation_count > 1)
		return RETRAIN_INTERRUPTED;
	if (health->worn)
		return RETRAIN_WORN;
	if (!generation_is_trained(data))
		return enough ? RETRAIN_UNTRAINED : RETRAIN_NOT;

	/* Only an index that stores its vectors can go back to being untrained. */
	if (health->entries <= (health->may_regroup ? REGROUPING_SHRINKAGE : SHRINKAGE_LIMIT) *
							   entries_planned_for(data) &&
		(enough || data->vector_bytes > 0))
		return RETRAIN_SHRUNK;
	if (!enough)
		return RETRAIN_NOT;
	if (has_outgrown(meta, health))
		return RETRAIN_GROWN;
	if (health->drift > DRIFT_LIMIT)
		return RETRAIN_DRIFTED;
	return health->skew >
				   (health->may_regroup ? REGROUPING_SKEW : SKEW_LIMIT) * data->skew_at_training
			   ? RETRAIN_SKEWED
			   : RETRAIN_NOT;
}

bool
health_measure(Store *store, Health *health)
{
	const Meta *meta = &store->meta;
	int lists;
	ListEntry *unranked = read_directory(store, UNRANKED_GENERATION, &lists);

	if (unranked == NULL)
		return false;
	*health = (Health){.nulls = (double) live_entries(&unranked[UNRANKED_NULLS]),
					   .zeros = (double) live_entries(&unranked[UNRANKED_ZEROS]),
					   .skew = 1};
	pfree(unranked);

	for (uint32 i = 0; i < meta->generation_count; i++)
		measure_generation(store, (int) i, health);
	if (generation_has_graph(&meta->generations[0]))
		health->unlinked =
			(health->entries + 2 * health->dead_nodes) / meta->generations[0].graph.nodes - 1;
	health->may_regroup = may_regroup(meta, health);
	health->retraining = choose_retraining(meta, health);
	health->miscalibrated = generation_is_trained(&meta->generations[0]) &&
							meta->generations[0].changed > RECALIBRATE_SHARE * health->entries;
	return !store->stale;
}

static void
add_if_unpacked(void *keys, const Entry *entry)
{
	if (entry->place & PLACE_PENDING)
		rowkeys_add_entry(keys, entry);
}

double
health_count_rows(Store *store, const Health *health, bool only_unpacked)
{
	double unranked = only_unpacked ? 0 : health->nulls + health->zeros;
	double entries = only_unpacked ? health->unpacked : health->entries;
	RowKeys *keys;

	if (store->meta.metric != METRIC_MAXSIM || entries == 0)
		return entries + unranked;

	keys = rowkeys_begin(options_maintenance_memory());
	for (uint32 i = 0; i < store->meta.generation_count; i++)
	{
		Generation generation;

		if (generation_open(store, (int) i, &generation))
			listview_visit_all(&generation, 0, only_unpacked ? add_if_unpacked : rowkeys_add_entry,
							   keys);
	}
	return (double) rowkeys_count_rows(keys) + unranked;
}

const char *
health_advice(const Meta *meta, const Health *health)
{
	static const char *const reasons[] = {
		[RETRAIN_INTERRUPTED] = "retraining is under way, or was interrupted",
		[RETRAIN_UNTRAINED] = "there are enough rows to train on",
		[RETRAIN_GROWN] = "the table has grown since training",
		[RETRAIN_SHRUNK] = "the table has shrunk since training",
		[RETRAIN_DRIFTED] = "the rows have drifted from those trained on",
		[RETRAIN_SKEWED] = "the lists have become uneven",
		[RETRAIN_WORN] = "a list has had a billion inserts since training"};
	const char *reason = reasons[health->retraining];
	double total = health->entries + health->dead;

	if (reason == NULL && health->miscalibrated)
		reason = "many rows have changed since calibration";
	if (reason == NULL && health_worth_relinking(meta, health))
		reason = "many rows have changed since the links were made";
	if (reason == NULL && generation_is_trained(&meta->generations[0]) &&
		health->unpacked + health->dead - health->dead_nodes > ADVISE_REPACK_SHARE * total)
		reason = "many rows are unpacked or dead";
	return reason != NULL ? psprintf("%s: run VACUUM or batchivf_optimize", reason) : NULL;
}
