/*
 * generation.c
 *	  The directory: a run of ListEntry, changed in place one entry at a time.
 */
#include "postgres.h"

#include "kernels/bits.h"
#include "storage/generation.h"

/* Until it is filled, a generation has a bucket for so many entries, up to a limit. */
#define ENTRIES_FOR_A_FIRST_BUCKET 10000
#define MOST_FIRST_BUCKETS 1024

RunRef
generation_write_buckets(Store *store, const ListEntry *lists, const EntryKey *fences, uint32 count)
{
	const uint64 parts[] = {count * sizeof(ListEntry), count * sizeof(uint64),
							count * sizeof(uint32)};
	RunWriter *writer = run_begin(store, PAGE_DIRECTORY, parts, lengthof(parts));

	run_put(writer, 0, lists, parts[0]);
	for (uint32 i = 0; i < count; i++)
	{
		run_put(writer, 1, &fences[i].hash, sizeof(uint64));
		run_put(writer, 2, &fences[i].list, sizeof(uint32));
	}
	return run_finish(writer);
}

/* Equal shares of the hashes, for the inserts that come while the generation is being built. */
static void
create_buckets(Store *store, GenerationData *data, double entries)
{
	uint32 count = (uint32) Min(1 + entries / ENTRIES_FOR_A_FIRST_BUCKET, MOST_FIRST_BUCKETS);
	EntryKey *fences = palloc(count * sizeof(EntryKey));

	for (uint32 i = 0; i < count; i++)
		fences[i] = (EntryKey){.hash = PG_UINT64_MAX / count * i};
	data->buckets = generation_write_buckets(store, NULL, fences, count);
	data->bucket_count = count;
	pfree(fences);
}

GenerationData
generation_create(Store *store, const Model *model, double entries)
{
	const Meta *meta = &store->meta;
	uint64 bytes = model->lists * sizeof(ListEntry);
	RunWriter *writer = run_begin(store, PAGE_DIRECTORY, &bytes, 1);
	GenerationData data = {
		.lists = model->lists, .code_bytes = model->code_bytes, .quantizer = model->quantizer};

	run_put(writer, 0, NULL, bytes);
	data.directory = run_finish(writer);
	data.reduced_dims = model->reduction != NULL ? model->coded_dims : 0;
	if (store_has_keys(store))
		create_buckets(store, &data, entries);
	if (meta->options.store_vectors || model->quantizer == QUANTIZER_FLAT)
		data.vector_bytes = meta_vector_bytes(meta, model->dims);
	return data;
}

void
generation_drop_all(Store *store, uint32 dims)
{
	PageEdit edit;
	Meta *meta = store_edit_meta(store, &edit);

	memset(meta->generations, 0, sizeof(meta->generations));
	meta->generation_count = 0;
	meta->dims = dims;
	store_finish_edit(store, &edit);
}

/* Fill in what follows from the data. */
static bool
open_directory(Store *store, Generation *generation, int first_field)
{
	const GenerationData *data = &generation->data;

	generation->store = store;
	generation->of_buckets = first_field == FIELD_LIST;
	generation->first_field = first_field;
	generation->block_stride = BLOCK_ROWS * (data->code_bytes + sizeof(ItemPointerData));
	generation->vector_span =
		data->vector_bytes > 0 ? (int) stream_pages_for(data->vector_bytes) + 1 : 0;
	generation->record_bytes = sizeof(PendingRecord) +
							   generation->vector_span * sizeof(BlockNumber) + data->code_bytes +
							   store->fields.bytes;
	generation->address_bytes =
		TYPEALIGN(8, sizeof(VectorAddress) + generation->vector_span * sizeof(BlockNumber));
	return stream_open_run(store, &data->directory, PAGE_DIRECTORY, &generation->directory);
}

bool
generation_open(Store *store, int number, Generation *generation)
{
	GenerationData *data = &generation->data;

	Assert(number >= UNRANKED_GENERATION && number < (int) store->meta.generation_count);
	if (number == UNRANKED_GENERATION)
		*data = (GenerationData){.directory = {UNRANKED_STAMP, UNRANKED_BLOCK, 1},
								 .lists = UNRANKED_LISTS};
	else
		*data = store->meta.generations[number];
	return open_directory(store, generation,
						  generation_has_serials(data) ? FIELD_SERIAL : FIELD_HASH);
}

bool
generation_open_buckets(const Generation *generation, Generation *buckets)
{
	const GenerationData *data = &generation->data;

	Assert(data->bucket_count > 0);
	buckets->data = (GenerationData){
		.directory = data->buckets, .lists = data->bucket_count, .code_bytes = data->code_bytes};
	return open_directory(generation->store, buckets, FIELD_LIST);
}

/*
 * While a generation is being built, its packed runs repeat the entries of the
 * generation before it, so they are hidden.  Whoever still sees it that way
 * after it was attached would miss entries that repacking moved into them.
 */
bool
generation_hide_run(Generation *generation, ListEntry *entry)
{
	if (!generation->data.building)
		return true;
	if (entry->repacked)
	{
		store_mismatch(generation->store, generation->directory.first, "lists a run too early");
		return false;
	}
	entry->packed = (RunRef){0};
	entry->packed_count = entry->packed_dead = 0;
	return true;
}

bool
generation_read_lists(Generation *generation, int first, int count, ListEntry *out)
{
	bool sound;

	Assert(first >= 0 && first + count <= (int) generation->data.lists);
	sound = stream_read(generation->store, &generation->directory, first * sizeof(ListEntry),
						count * sizeof(ListEntry), out);
	for (int i = 0; sound && i < count; i++)
		sound = generation_hide_run(generation, &out[i]);
	return sound;
}

ListEntry *
generation_edit_list(Generation *generation, int list, PageEdit *edit)
{
	Store *store = generation->store;
	PageOffset spot = stream_locate(store, &generation->directory, list * sizeof(ListEntry));
	char *payload = store_edit(store, &spot.page, spot.offset + sizeof(ListEntry), edit);

	return (ListEntry *) (payload + spot.offset);
}

const void *
generation_narrow(const Generation *generation, const float *vector, void *scratch)
{
	const Meta *meta = &generation->store->meta;

	if (meta->element_bytes == sizeof(float) || generation->data.vector_bytes == 0)
		return vector;
	if (meta->features & FEATURE_BITS)
		bits_pack(vector, (int) meta->dims, scratch);
	else
		float_to_half(vector, scratch, meta->dims);
	return scratch;
}

const float *
generation_widen(const Generation *generation, const void *stored, float *scratch)
{
	const Meta *meta = &generation->store->meta;

	if (meta->element_bytes == sizeof(float))
		return stored;
	if (meta->features & FEATURE_BITS)
		bits_unpack(stored, (int) meta->dims, scratch);
	else
		kernels()->half_to_float(stored, scratch, meta->dims);
	return scratch;
}
