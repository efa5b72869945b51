/*
 * maintain.c
 *	  The order of maintenance: reclaim, retrain, unlink, repack, compact, recalibrate, link.
 *
 * Each step commits by itself, so an interrupted run loses only the step it
 * was in, and the next run finds its pages.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "executor/instrument.h"
#include "utils/memutils.h"
#include "utils/pg_rusage.h"
#include "utils/rel.h"

#include "calibration/calibration.h"
#include "index/health.h"
#include "index/maintain.h"
#include "index/options.h"
#include "index/train.h"
#include "storage/buckets.h"
#include "storage/locks.h"
#include "storage/model_cache.h"
#include "storage/pack.h"
#include "storage/sweep.h"

/* Repacking frees what it has replaced this many times, which bounds the file's growth. */
#define REPACK_STAGES 16
#define MIN_STAGE_PAGES 16

/* Vectors are moved together once the holes between them take this share of their own size. */
#define MOST_UNFILLED 0.4

/* At most so many buckets are sorted together. */
#define BUCKETS_AT_ONCE 64

typedef struct Job
{
	const Maintenance *request;
	Store store;
	Health health;
	PageCensus census;
	MemoryContext caller;
	bool own_progress;
	int64 wal_bytes; /* this backend's count at the last report */
	PGRUsage usage;
} Job;

/* Say what was done since the last report, and what that took. */
static void
report(Job *job, const char *action)
{
	ereport(job->request->message_level,
			(errmsg("index \"%s\": %s", RelationGetRelationName(job->store.index), action),
			 errdetail_internal("WAL: " INT64_FORMAT " bytes, %s.",
								(int64) pgWalUsage.wal_bytes - job->wal_bytes,
								pg_rusage_show(&job->usage))));
	job->wal_bytes = (int64) pgWalUsage.wal_bytes;
	pg_rusage_init(&job->usage);
}

/* Free the pages that the last step orphaned, and measure the index again. */
static void
take_stock(Job *job)
{
	progress_phase(job->store.index, PHASE_RECLAIM, 0);
	job->census = sweep_pages(&job->store, true);
	health_measure(&job->store, &job->health);
}

static void
begin_job(Job *job, const Maintenance *request)
{
	job->request = request;
	job->own_progress = progress_begin(request->table);
	job->wal_bytes = (int64) pgWalUsage.wal_bytes;
	pg_rusage_init(&job->usage);
	job->caller = MemoryContextSwitchTo(AllocSetContextCreate(
		CurrentMemoryContext, "batchivf maintenance", ALLOCSET_DEFAULT_SIZES));
	locks_acquire(request->index, MAINTENANCE_LOCK);
	store_open(&job->store, request->index);
	job->store.thorough = true;
	job->store.paced = true;
	job->store.strategy = request->strategy;
	take_stock(job);
}

/* End maintenance, and flush its WAL: a transaction that has no id does not when it commits. */
static void
end_job(Job *job)
{
	if (!job->request->in_vacuum && XactLastRecEnd != InvalidXLogRecPtr)
		XLogFlush(XactLastRecEnd);
	locks_release(job->store.index, MAINTENANCE_LOCK);
	progress_end(job->own_progress);
	MemoryContextDelete(MemoryContextSwitchTo(job->caller));
}

static Training
plan_training(Job *job)
{
	Relation table = job->request->table;
	double bytes = job->health.entries * job->store.meta.dims * sizeof(float);
	Training training = {
		.source = {.store = &job->store,
				   .table = job->store.meta.generations[0].vector_bytes == 0 ? table : NULL,
				   .in_vacuum = job->request->in_vacuum,
				   .budget = options_maintenance_memory(),
				   .entries = job->health.entries},
		.rows = health_count_rows(&job->store, &job->health, false)};

	/* Reading the table takes subtransactions, which parallel mode forbids. */
	if (!job->request->in_vacuum && training.source.table == NULL)
		training.workers = train_plan_workers(table, bytes);
	training.may_leave_vectors = job->request->in_vacuum;
	return training;
}

/* The caller ends the source's crew. */
static Training
begin_training(Job *job)
{
	Training training = plan_training(job);

	training.source.crew = crew_begin(training.workers);
	return training;
}

static void
resume_retraining(Job *job)
{
	Training training;

	if (job->health.retraining != RETRAIN_INTERRUPTED)
		return;
	training = begin_training(job);
	train_resume(&training);
	crew_end(training.source.crew);
	report(job, "completed an interrupted retraining");
	take_stock(job);
}

static bool
has_something_to_forget(const Job *job)
{
	const Meta *meta = &job->store.meta;

	return job->health.entries == 0 &&
		   (meta->generation_count > 0 ||
			(job->health.zeros == 0 && meta->dims != meta->options.dimensions));
}

/* With no entries left, drop the model and any learned length: new rows may be unlike the old. */
static void
forget_if_empty(Job *job)
{
	Store *store = &job->store;

	if (!has_something_to_forget(job))
		return;

	locks_acquire(store->index, INSERT_LOCK_EXCLUSIVE);
	store_refresh(store);
	health_measure(store, &job->health);
	if (has_something_to_forget(job))
		generation_drop_all(store, job->health.zeros > 0 ? store->meta.dims
														 : store->meta.options.dimensions);
	locks_release(store->index, INSERT_LOCK_EXCLUSIVE);
	take_stock(job);
}

static void
retrain(Job *job)
{
	bool wanted = job->health.retraining != RETRAIN_NOT || job->request->retrain;
	Training training;
	const Regrouping *regrouping = &training.regrouping;
	bool trained;

	if (!wanted || job->store.meta.generation_count == 0)
		return;
	training = begin_training(job);
	training.may_regroup = job->health.may_regroup && !job->request->retrain;
	trained = train_generation(&training);
	crew_end(training.source.crew);
	if (regrouping->lists > 0)
		report(job, psprintf("split %d lists and merged %d, which makes %d%s", regrouping->split,
							 regrouping->merged, regrouping->lists,
							 regrouping->new_codes ? ", and changed the quantizer" : ""));
	else if (trained)
		report(job, psprintf("trained on %.0f entries", training.source.entries));
	take_stock(job);
}

/* Drop a graph that is unwanted or out of date.  Until then, no packed entry may move. */
static void
unlink_lists(Job *job)
{
	const Meta *meta = &job->store.meta;
	GraphMode mode = options_graph(job->store.index);

	if (!linking_has_graph(&job->store))
		return;
	if (mode == GRAPH_OFF || (mode == GRAPH_ON) != (meta->generations[0].graph.forced != 0) ||
		(job->request->in_vacuum ? health_worth_relinking(meta, &job->health)
								 : job->health.unlinked > 0))
	{
		linking_drop(&job->store);
		report(job, "dropped its links");
		take_stock(job);
	}
}

static void
link_lists(Job *job)
{
	Training training = plan_training(job);
	Linking linking = train_plan_linking(&training);

	if (linking_has_graph(&job->store))
	{
		if (run_pages(&job->store.meta.generations[0].graph.calibration) > 0)
			return;
		linking_calibrate(&linking);
		report(job, "calibrated its links");
	}
	else
	{
		if (!linking_is_wanted(&linking,
							   job->request->in_vacuum ? job->request->message_level : NOTICE))
			return;
		linking_make(&linking);
		report(job, psprintf("linked %u entries", job->store.meta.generations[0].graph.nodes));
	}
	take_stock(job);
}

static bool
wants_repacking(const Job *job, const ListEntry *entry)
{
	if (!job->request->in_vacuum)
		return entry->pending.count > 0 || entry->packed_dead > 0 || list_is_addressed(entry);
	return health_worth_repacking(entry);
}

static void
end_repack_stage(Job *job, int number, double changed)
{
	if (number != UNRANKED_GENERATION)
	{
		PageEdit edit;

		store_edit_meta(&job->store, &edit)->generations[number].changed += changed;
		store_finish_edit(&job->store, &edit);
	}
	sweep_pages(&job->store, true);
}

static uint64
stage_pages(const Job *job)
{
	return Max(job->census.total / REPACK_STAGES, MIN_STAGE_PAGES);
}

/*
 * Rewrite the lists that have changed.  VACUUM leaves their vectors where they are, unless it is
 * "compacting": then it rewrites, with their vectors, the lists that have left them.  Returns the
 * number of lists.
 */
static int
repack_generation(Job *job, int number, bool compacting)
{
	Generation generation;
	const Model *model = NULL;
	uint64 orphans = 0;
	double changed = 0;
	int repacked = 0;
	bool addressed;

	generation_open(&job->store, number, &generation);
	addressed = job->request->in_vacuum && !compacting &&
				generation_may_leave_vectors(&generation, job->health.entries);
	progress_phase(job->store.index, compacting ? PHASE_COMPACT : PHASE_REPACK,
				   generation.data.lists);
	for (int list = 0; list < (int) generation.data.lists; list++)
	{
		ListEntry entry;

		generation_read_lists(&generation, list, 1, &entry);
		if (generation_has_graph(&generation.data))
			entry.packed_dead = 0; /* they must stay */
		if (compacting ? !list_is_addressed(&entry) : !wants_repacking(job, &entry))
			continue;
		progress_done(list);
		if (model == NULL && generation.data.code_bytes > 0)
			model = model_cache_get(&job->store, &generation.data);
		orphans += pack_rewrite_list(&generation, model, list, addressed);
		changed += Max(entry.pending.count - entry.pending_dead, entry.packed_dead);
		repacked++;
		if (orphans >= stage_pages(job))
		{
			end_repack_stage(job, number, changed);
			orphans = 0;
			changed = 0;
		}
	}
	if (orphans > 0)
		end_repack_stage(job, number, changed);
	return repacked;
}

/* The buckets from one on that should be replaced together; 0 if it should stay. */
static uint32
buckets_to_replace(const Job *job, const ListEntry *buckets, uint32 left)
{
	uint32 count = 0;

	while (count < Min(left, BUCKETS_AT_ONCE) && (wants_repacking(job, &buckets[count]) ||
												  buckets[count].packed_count < BUCKET_ENTRIES / 4))
		count++;

	/* A small bucket is rewritten only to merge it with another. */
	return count > 1 || wants_repacking(job, buckets) ? count : 0;
}

/* One stage of the first generation's buckets, of which the last *left have not been looked at. */
static int
repack_some_buckets(Job *job, uint32 *left)
{
	Store *store = &job->store;
	Generation generation;
	Generation buckets;
	BucketRewrite *rewrite = NULL;
	ListEntry *entries = palloc_huge(store->meta.generations[0].bucket_count * sizeof(ListEntry));
	GenerationData *data = &generation.data;
	uint64 orphans = 0;
	int repacked = 0;

	generation_open(store, 0, &generation);
	generation_open_buckets(&generation, &buckets);
	generation_read_lists(&buckets, 0, (int) data->bucket_count, entries);
	while (*left > 0 && orphans < stage_pages(job))
	{
		uint32 first = data->bucket_count - *left;
		uint32 count = buckets_to_replace(job, &entries[first], *left);

		*left -= Max(count, 1);
		if (count == 0)
			continue;
		if (rewrite == NULL)
			rewrite = rewrite_begin(&generation, model_cache_get(store, data),
									options_maintenance_memory() / 2);
		orphans += rewrite_replace(rewrite, (BucketRange){first, first + count - 1});
		repacked += (int) count;
	}
	pfree(entries);

	if (rewrite != NULL)
	{
		RunRef directory = rewrite_finish(rewrite, &data->bucket_count);
		PageEdit edit;
		Meta *meta = store_edit_meta(store, &edit);

		meta->generations[0].buckets = directory;
		meta->generations[0].bucket_count = data->bucket_count;
		store_finish_edit(store, &edit);
		locks_release(store->index, INSERT_LOCK_EXCLUSIVE);
		sweep_pages(store, true);
	}
	return repacked;
}

/* A generation that is still being built keeps its pending lists. */
static void
repack(Job *job)
{
	int repacked = repack_generation(job, UNRANKED_GENERATION, false);
	uint32 buckets_left = job->store.meta.generations[0].bucket_count;

	if (job->store.meta.generation_count > 0)
		repacked += repack_generation(job, 0, false);
	while (buckets_left > 0)
		repacked += repack_some_buckets(job, &buckets_left);
	if (repacked == 0)
		return;
	report(job, psprintf("repacked %d lists", repacked));
	take_stock(job);
}

static void
compact(Job *job)
{
	double vector_pages =
		job->health.entries * job->store.meta.generations[0].vector_bytes / PAYLOAD_BYTES;

	if (job->census.unfilled <= MOST_UNFILLED * vector_pages)
		return;
	report(job, psprintf("compacted the vectors of %d lists", repack_generation(job, 0, true)));
	take_stock(job);
}

static bool
has_outdated_calibration(Job *job)
{
	const GenerationData *data = &job->store.meta.generations[0];
	const Calibration *calibration;

	if (job->store.meta.generation_count > 1 || !generation_is_trained(data) ||
		job->health.entries == 0)
		return false;
	calibration = model_cache_get_calibration(&job->store, data);
	return calibration != NULL && calibration_is_outdated(calibration);
}

static void
recalibrate(Job *job)
{
	Training training;

	if (!generation_is_trained(&job->store.meta.generations[0]))
		return;
	training = begin_training(job);
	train_calibrate(&training);
	crew_end(training.source.crew);
	report(job, "calibrated");
	take_stock(job);
}

static void
correct_estimate(Job *job)
{
	const Meta *meta = &job->store.meta;
	float4 dead = (float4) (job->health.dead_nodes / Max(meta->generations[0].graph.nodes, 1));
	GenerationData *data;
	PageEdit edit;

	if (meta->generation_count != 1 || (meta->generations[0].entries == job->health.entries &&
										meta->generations[0].graph.dead == dead))
		return;
	data = &store_edit_meta(&job->store, &edit)->generations[0];
	data->entries = job->health.entries;
	data->graph.dead = dead;
	store_finish_edit(&job->store, &edit);
}

void
maintain_index(Maintenance *maintenance)
{
	Job job;

	begin_job(&job, maintenance);
	forget_if_empty(&job);
	resume_retraining(&job);
	retrain(&job);
	unlink_lists(&job);
	repack(&job);
	compact(&job);
	if (job.health.miscalibrated || has_outdated_calibration(&job))
		recalibrate(&job);
	correct_estimate(&job);
	link_lists(&job);

	maintenance->entries = job.health.entries + job.health.nulls + job.health.zeros;
	maintenance->pages = job.census.total;
	maintenance->free_pages = job.census.free + job.census.orphaned;
	end_job(&job);
}

/* The vectors of a query that has a distance; *dims is the length they must have, or 0. */
static int
usable_vectors(Relation index, const Space *space, const QueryBatch *batch, int number, int *dims)
{
	const Vectors *query = &batch->queries[number];

	if (query->count > 0 && *dims == 0)
		*dims = query->dims;
	if (query->count > 0 && query->dims != *dims)
		ereport(ERROR, (errcode(ERRCODE_DATA_EXCEPTION),
						errmsg("query vector has %d dimensions, but index \"%s\" has %d",
							   query->dims, RelationGetRelationName(index), *dims),
						errdetail("Its query_index is %d.", number + 1)));
	return space_has_distance(space, query) ? query->count : 0;
}

/* Write up to MAX_CALIBRATION_QUERIES vectors, spread evenly over the batch. */
static RunRef
write_sample(Store *store, const QueryBatch *batch, int *dims)
{
	const Space *space = space_for_index(store->index);
	int64 total = 0;
	int64 seen = 0;
	int64 kept = 0;
	int64 wanted;
	float *sample;

	for (int i = 0; i < batch->count; i++)
		total += usable_vectors(store->index, space, batch, i, dims);
	if (total == 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("none of the queries has a distance to any row")));

	wanted = Min(total, MAX_CALIBRATION_QUERIES);
	sample = palloc(wanted * *dims * sizeof(float));
	for (int i = 0; i < batch->count; i++)
	{
		int count = usable_vectors(store->index, space, batch, i, dims);

		for (Size j = 0; j < (Size) count; j++)
		{
			if (seen++ * wanted >= kept * total && kept < wanted)
				memcpy(sample + kept++ * *dims, batch->queries[i].values + j * *dims,
					   *dims * sizeof(float));
		}
	}
	return blob_write(store, sample, kept * *dims * sizeof(float));
}

void
maintain_calibrate(Relation table, Relation index, const QueryBatch *queries)
{
	Maintenance request = {.index = index, .table = table, .message_level = DEBUG1};
	Job job;
	RunRef sample = {0};
	int dims = 0;
	PageEdit edit;
	Meta *meta;

	begin_job(&job, &request);
	resume_retraining(&job);
	if (queries->count > 0)
	{
		dims = (int) job.store.meta.dims;
		sample = write_sample(&job.store, queries, &dims);
	}

	/* Until it is calibrated, the generation counts as wholly changed. */
	meta = store_edit_meta(&job.store, &edit);
	meta->sample = sample;
	meta->sample_dims = dims;
	meta->generations[0].changed = job.health.entries;
	store_finish_edit(&job.store, &edit);

	recalibrate(&job);
	if (linking_has_graph(&job.store))
		link_lists(&job);
	end_job(&job);
}
