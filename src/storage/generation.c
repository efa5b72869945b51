/*
 * generation.c
 *	  The directory: a run of ListEntry, changed in place one entry at a time.
 */
#include "postgres.h"

#include "kernels/kernels.h"
#include "storage/generation.h"

GenerationData
generation_create(Store *store, const Model *model)
{
	const Meta *meta = &store->meta;
	Size bytes = model->lists * sizeof(ListEntry);
	RunWriter *writer = run_begin(store, PAGE_DIRECTORY, bytes, 0);
	GenerationData data = {
		.lists = model->lists, .code_bytes = model->code_bytes, .quantizer = model->quantizer};

	run_put_front(writer, NULL, bytes);
	data.directory = run_finish(writer);
	if (meta->options.store_vectors || model->quantizer == QUANTIZER_FLAT)
		data.vector_bytes = model->dims * meta->element_bytes;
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

	generation->store = store;
	generation->block_stride = BLOCK_ROWS * (data->code_bytes + sizeof(ItemPointerData));
	generation->vector_span =
		data->vector_bytes > 0 ? (int) stream_pages_for(data->vector_bytes) + 1 : 0;
	generation->record_bytes =
		sizeof(PendingRecord) + generation->vector_span * sizeof(BlockNumber) + data->code_bytes;
	return stream_open_run(store, &data->directory, PAGE_DIRECTORY, &generation->directory);
}

/*
 * While a generation is being built, its packed runs repeat the entries of the
 * generation before it, so they are hidden.  Whoever still sees it that way
 * after it was attached would miss entries that repacking moved into them.
 */
bool
generation_read_lists(Generation *generation, int first, int count, ListEntry *out)
{
	Store *store = generation->store;

	Assert(first >= 0 && first + count <= (int) generation->data.lists);
	if (!stream_read(store, &generation->directory, first * sizeof(ListEntry),
					 count * sizeof(ListEntry), out))
		return false;

	for (int i = 0; generation->data.building && i < count; i++)
	{
		if (out[i].repacked)
		{
			store_mismatch(store, generation->directory.first, "lists a run too early");
			return false;
		}
		out[i].packed = (RunRef){0};
		out[i].packed_count = 0;
		out[i].packed_dead = 0;
	}
	return true;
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
	float_to_half(vector, scratch, meta->dims);
	return scratch;
}

const float *
generation_widen(const Generation *generation, const void *stored, float *scratch)
{
	const Meta *meta = &generation->store->meta;

	if (meta->element_bytes == sizeof(float))
		return stored;
	kernels()->half_to_float(stored, scratch, meta->dims);
	return scratch;
}
