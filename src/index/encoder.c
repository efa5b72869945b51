/*
 * encoder.c
 *	  A ring of batches, each encoded by an idle worker or else by the leader.
 *
 * Workers see only the model and the vectors: no relation, and no user's code.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "storage/shm_mq.h"
#include "utils/memutils.h"

#include "index/encoder.h"

#define BATCH_BYTES ((Size) 512 * 1024)
#define MAX_BATCH_ROWS 512

/* A worker's queues hold this many batches, so neither side ever waits to send. */
#define WORKER_DEPTH 3

#define KEY_MODEL_SIZE 1
#define KEY_MODEL 2
#define KEY_QUEUES 3

typedef struct Worker
{
	shm_mq_handle *requests;
	shm_mq_handle *replies;
	int busy;
} Worker;

typedef struct Slot
{
	EncodedBatch batch;
	Worker *worker; /* NULL once it is encoded */
} Slot;

struct Encoder
{
	const Model *model;
	Size attribute_bytes;
	BatchSink sink;
	void *arg;
	MemoryContext context;
	int batch_rows;
	Slot *ring;
	int ring_size;
	uint64 oldest;
	uint64 filling;
	ParallelContext *parallel;
	Worker *workers;
	int worker_count;
};

extern PGDLLEXPORT void batchivf_encoder_main(dsm_segment *segment, shm_toc *toc);

static int
batch_rows(const Model *model)
{
	Size rows = BATCH_BYTES / (model->dims * sizeof(float));

	return (int) Max(Min(rows, MAX_BATCH_ROWS) / BLOCK_ROWS, 1) * BLOCK_ROWS;
}

/* A reply is the errors, the lists, then the codes. */
static Size
reply_bytes(const Model *model, int count)
{
	return count * (sizeof(float) + sizeof(int32) + model->code_bytes);
}

static Size
queue_bytes(const Model *model)
{
	int rows = batch_rows(model);
	Size message = Max(rows * sizeof(float) * model->dims, reply_bytes(model, rows));

	return BUFFERALIGN(WORKER_DEPTH * message + BLCKSZ);
}

void
batchivf_encoder_main(dsm_segment *segment, shm_toc *toc)
{
	const Model *model = model_load(shm_toc_lookup(toc, KEY_MODEL, false),
									*(Size *) shm_toc_lookup(toc, KEY_MODEL_SIZE, false));
	char *queues = shm_toc_lookup(toc, KEY_QUEUES, false);
	shm_mq *in = (shm_mq *) (queues + queue_bytes(model) * 2 * ParallelWorkerNumber);
	shm_mq *out = (shm_mq *) ((char *) in + queue_bytes(model));
	char *reply = palloc(reply_bytes(model, batch_rows(model)));
	Worker self;
	Size size;
	void *vectors;

	shm_mq_set_receiver(in, MyProc);
	shm_mq_set_sender(out, MyProc);
	self.requests = shm_mq_attach(in, segment, NULL);
	self.replies = shm_mq_attach(out, segment, NULL);

	while (shm_mq_receive(self.requests, &size, &vectors, false) == SHM_MQ_SUCCESS)
	{
		int count = (int) (size / (model->dims * sizeof(float)));
		int32 *lists = (int32 *) (reply + count * sizeof(float));

		model_encode(model, vectors, count, lists, (uint8 *) (lists + count), (float *) reply);
		if (shm_mq_send(self.replies, reply_bytes(model, count), reply, false, true) !=
			SHM_MQ_SUCCESS)
			break;
	}
}

/* Put the model and a pair of queues for each worker into shared memory; returns the queues. */
static char *
share(ParallelContext *parallel, const Model *model)
{
	Size model_size;
	char *bytes = model_save(model, &model_size);
	Size all_queues = queue_bytes(model) * 2 * parallel->nworkers;
	Size *shared_size;
	char *shared_model;
	char *queues;

	shm_toc_estimate_chunk(&parallel->estimator, sizeof(Size));
	shm_toc_estimate_chunk(&parallel->estimator, model_size);
	shm_toc_estimate_chunk(&parallel->estimator, all_queues);
	shm_toc_estimate_keys(&parallel->estimator, 3);
	InitializeParallelDSM(parallel);

	shared_size = shm_toc_allocate(parallel->toc, sizeof(Size));
	shared_model = shm_toc_allocate(parallel->toc, model_size);
	queues = shm_toc_allocate(parallel->toc, all_queues);
	*shared_size = model_size;
	memcpy(shared_model, bytes, model_size);
	pfree(bytes);
	shm_toc_insert(parallel->toc, KEY_MODEL_SIZE, shared_size);
	shm_toc_insert(parallel->toc, KEY_MODEL, shared_model);
	shm_toc_insert(parallel->toc, KEY_QUEUES, queues);
	return queues;
}

static void
launch_workers(Encoder *encoder, int wanted)
{
	Size size = queue_bytes(encoder->model);
	ParallelContext *parallel;
	char *queues;

	EnterParallelMode();
	parallel = encoder->parallel =
		CreateParallelContext("$libdir/batchivf", "batchivf_encoder_main", wanted);
	queues = share(parallel, encoder->model);
	for (int i = 0; i < parallel->nworkers; i++)
	{
		shm_mq_set_sender(shm_mq_create(queues + size * 2 * i, size), MyProc);
		shm_mq_set_receiver(shm_mq_create(queues + size * (2 * i + 1), size), MyProc);
	}

	LaunchParallelWorkers(parallel);
	encoder->worker_count = parallel->nworkers_launched;
	encoder->workers = palloc0(encoder->worker_count * sizeof(Worker));
	for (int i = 0; i < encoder->worker_count; i++)
	{
		BackgroundWorkerHandle *handle = parallel->worker[i].bgwhandle;
		char *pair = queues + size * 2 * i;

		encoder->workers[i].requests = shm_mq_attach((shm_mq *) pair, parallel->seg, handle);
		encoder->workers[i].replies =
			shm_mq_attach((shm_mq *) (pair + size), parallel->seg, handle);
	}
	ereport(DEBUG1, (errmsg_internal("encoding with %d parallel workers", encoder->worker_count)));
}

Encoder *
encoder_begin(const Model *model, Size attribute_bytes, int workers, BatchSink sink, void *arg)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf encoder", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Encoder *encoder = palloc(sizeof(Encoder));
	Size rows = batch_rows(model);

	*encoder = (Encoder){.model = model,
						 .attribute_bytes = attribute_bytes,
						 .sink = sink,
						 .arg = arg,
						 .context = context,
						 .batch_rows = (int) rows};
	if (workers > 0)
		launch_workers(encoder, workers);

	encoder->ring_size = encoder->worker_count * (WORKER_DEPTH + 1) + 1;
	encoder->ring = palloc0(encoder->ring_size * sizeof(Slot));
	for (int i = 0; i < encoder->ring_size; i++)
		encoder->ring[i].batch =
			(EncodedBatch){.rows = palloc(rows * sizeof(ItemPointerData)),
						   .attributes = palloc(rows * attribute_bytes),
						   .vectors = palloc(rows * model->dims * sizeof(float)),
						   .lists = palloc0(rows * sizeof(int32)),
						   .errors = palloc0(rows * sizeof(float)),
						   .codes = palloc(rows * model->code_bytes)};
	MemoryContextSwitchTo(caller);
	return encoder;
}

static void
detach_workers(const Encoder *encoder)
{
	for (int i = 0; i < encoder->worker_count; i++)
	{
		shm_mq_detach(encoder->workers[i].requests);
		shm_mq_detach(encoder->workers[i].replies);
	}
	WaitForParallelWorkersToFinish(encoder->parallel);
}

/* Check a queue operation.  If a worker has left, waiting for the workers reports its error. */
static bool
went_through(const Encoder *encoder, shm_mq_result result)
{
	if (result == SHM_MQ_DETACHED)
	{
		detach_workers(encoder);
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("lost connection to parallel worker")));
	}
	return result == SHM_MQ_SUCCESS;
}

static bool
receive(const Encoder *encoder, Slot *slot, bool wait)
{
	EncodedBatch *batch = &slot->batch;
	Size error_bytes = batch->count * sizeof(float);
	Size list_bytes = batch->count * sizeof(int32);
	Size size;
	void *reply;

	if (!went_through(encoder, shm_mq_receive(slot->worker->replies, &size, &reply, !wait)))
		return false;
	memcpy(batch->errors, reply, error_bytes);
	memcpy(batch->lists, (char *) reply + error_bytes, list_bytes);
	memcpy(batch->codes, (char *) reply + error_bytes + list_bytes,
		   size - error_bytes - list_bytes);
	slot->worker->busy--;
	slot->worker = NULL;
	return true;
}

/* Pass on the finished batches at the head of the ring, waiting until at most "keep" are left. */
static void
deliver(Encoder *encoder, uint64 keep)
{
	for (; encoder->oldest < encoder->filling; encoder->oldest++)
	{
		Slot *slot = &encoder->ring[encoder->oldest % encoder->ring_size];

		if (slot->worker != NULL &&
			!receive(encoder, slot, encoder->filling - encoder->oldest > keep))
			return;
		encoder->sink(encoder->arg, &slot->batch);
		slot->batch.count = 0;
	}
}

static Worker *
idlest_worker(const Encoder *encoder)
{
	Worker *best = NULL;

	for (int i = 0; i < encoder->worker_count; i++)
	{
		if (encoder->workers[i].busy < (best != NULL ? best->busy : WORKER_DEPTH))
			best = &encoder->workers[i];
	}
	return best;
}

static void
submit(Encoder *encoder, Slot *slot)
{
	const Model *model = encoder->model;
	EncodedBatch *batch = &slot->batch;

	slot->worker = idlest_worker(encoder);
	if (slot->worker != NULL)
	{
		slot->worker->busy++;
		went_through(encoder,
					 shm_mq_send(slot->worker->requests, batch->count * sizeof(float) * model->dims,
								 batch->vectors, false, true));
	}
	else if (model->trained)
		model_encode(model, batch->vectors, batch->count, batch->lists, batch->codes,
					 batch->errors);
	encoder->filling++;
	deliver(encoder, encoder->ring_size - 1);
}

void
encoder_add(Encoder *encoder, ItemPointer row, const char *attributes, const float *vector)
{
	Slot *slot = &encoder->ring[encoder->filling % encoder->ring_size];
	EncodedBatch *batch = &slot->batch;
	Size dims = encoder->model->dims;

	batch->rows[batch->count] = *row;
	memcpy(batch->attributes + batch->count * encoder->attribute_bytes, attributes,
		   encoder->attribute_bytes);
	memcpy(batch->vectors + batch->count * dims, vector, dims * sizeof(float));
	if (++batch->count == encoder->batch_rows)
		submit(encoder, slot);
}

void
encoder_finish(Encoder *encoder)
{
	Slot *slot = &encoder->ring[encoder->filling % encoder->ring_size];

	if (slot->batch.count > 0)
		submit(encoder, slot);
	deliver(encoder, 0);
	if (encoder->parallel != NULL)
	{
		detach_workers(encoder);
		DestroyParallelContext(encoder->parallel);
		ExitParallelMode();
	}
	MemoryContextDelete(encoder->context);
}
