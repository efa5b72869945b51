/*
 * reader.c
 *	  The search's view: lists opened as they are probed, and fast access to
 *	  scattered vectors.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "storage/model_cache.h"
#include "storage/reader.h"

/* The table of open lists is allocated in groups, since one query opens few. */
#define LIST_GROUP 64

/* The pages of a list's blocks that reader_prefetch_list asks for. */
#define PREFETCH_LIST_PAGES 64

/* The processor is asked for this much of a field, and follows on from there. */
#define PREFETCH_FIELD_BYTES ((Size) 1024)

/* How many entries ahead of locating one its list's view is prefetched. */
#define VIEWS_AHEAD 12

typedef struct ReaderState
{
	Store store;
	Generation generations[MAX_GENERATIONS];
	GenerationView views[MAX_GENERATIONS];
	ListView ***groups[MAX_GENERATIONS];
	Generation *buckets[MAX_GENERATIONS];
	ListView ***bucket_groups[MAX_GENERATIONS];
	Generation unranked;
	ListView unranked_list;
	bool any_addressed; /* of the lists that are open */
	ListCursor cursor;
	VectorRef cursor_list;
	ListCursor spare; /* for reader_resolve, which may be called in the middle of a list */
	char *stored;	  /* room for a vector in its stored form */
	float *widened;	  /* and for the same as floats */
} ReaderState;

/* A pass over the vectors of some entries, or over their addresses. */
typedef struct Visit
{
	ReaderState *state;
	const VectorRef *refs;
	int count;
	bool widen; /* they are vectors, to be visited as floats */
	Size bytes; /* of each */
	Size address_bytes;
	char *addresses; /* room for each entry's; NULL unless one has an address */
	VectorVisitor visit;
	void *arg;
} Visit;

static void
open_generation(ReaderState *state, int number)
{
	Store *store = &state->store;
	const GenerationData *data = &store->meta.generations[number];
	GenerationView *view = &state->views[number];

	generation_open(store, number, &state->generations[number]);
	state->groups[number] = palloc0((data->lists / LIST_GROUP + 1) * sizeof(ListView **));
	view->model = model_cache_get(store, data);
	view->calibration =
		generation_is_trained(data) ? model_cache_get_calibration(store, data) : NULL;
	view->has_vectors = data->vector_bytes > 0;
	view->entries = data->entries;
	view->entries_for_a_row = data->entries_at_training / Max(data->rows_at_training, 1);
}

Reader *
reader_open(Relation index)
{
	Reader *reader = palloc(sizeof(Reader));
	ReaderState *state = palloc0(sizeof(ReaderState));
	Store *store = &state->store;

	do
	{
		CHECK_FOR_INTERRUPTS();
		store_open(store, index);
		store->optimistic = true;
		for (uint32 i = 0; i < store->meta.generation_count; i++)
			open_generation(state, (int) i);
	} while (store->stale);

	*reader = (Reader){.index = index,
					   .context = store->context,
					   .dims = (int) store->meta.dims,
					   .generation_count = (int) store->meta.generation_count,
					   .generations = state->views,
					   .fields = &store->fields,
					   .state = state};
	return reader;
}

bool
reader_is_stale(Reader *reader)
{
	return reader->stale |= reader->state->store.stale;
}

static inline ListView **
place_of_view(const Reader *reader, ListView ***groups, uint32 list)
{
	ListView ***group = &groups[list / LIST_GROUP];

	if (*group == NULL)
		*group = MemoryContextAllocZero(reader->context, LIST_GROUP * sizeof(ListView *));
	return &(*group)[list % LIST_GROUP];
}

/* A list is looked up in the directory once, so all walks and VectorRefs agree. */
static ListView *
open_once(Reader *reader, Generation *generation, ListView ***groups, uint32 list)
{
	ListView **view = place_of_view(reader, groups, list);

	if (*view == NULL)
	{
		*view = MemoryContextAlloc(reader->context, sizeof(ListView));
		reader->stale |= !listview_open(generation, (int) list, *view);
		reader->state->any_addressed |= list_is_addressed(&(*view)->entry);
	}
	return *view;
}

static ListView *
open_list(Reader *reader, int generation, int list)
{
	ReaderState *state = reader->state;

	return open_once(reader, &state->generations[generation], state->groups[generation], list);
}

typedef struct Opening
{
	const Generation *generation;
	const uint32 *lists;
	char *views;
} Opening;

static inline ListView *
opened_view(const Opening *opening, int at)
{
	return (ListView *) (opening->views + at * TYPEALIGN(CACHE_LINE, sizeof(ListView)));
}

static ItemSpot
locate_entry(void *arg, int at)
{
	const Opening *opening = arg;

	return spot_in_stream(opening->generation->store, &opening->generation->directory,
						  opening->lists[at] * sizeof(ListEntry), sizeof(ListEntry));
}

static void
copy_entry(void *arg, int at, const char *entry)
{
	memcpy(&opened_view(arg, at)->entry, entry, sizeof(ListEntry));
}

void
reader_open_lists(Reader *reader, int generation, uint32 *lists, int count)
{
	ReaderState *state = reader->state;
	Opening opening = {&state->generations[generation], lists};
	int closed = 0;

	for (int i = 0; i < count; i++)
	{
		lists[closed] = lists[i];
		closed += *place_of_view(reader, state->groups[generation], lists[i]) == NULL;
	}
	if (closed == 0)
		return;
	opening.views = (char *) TYPEALIGN(
		CACHE_LINE, MemoryContextAllocZero(reader->context,
										   (closed + 1) * TYPEALIGN(CACHE_LINE, sizeof(ListView))));
	gather_items(&state->store,
				 &(ScatteredItems){closed, sizeof(ListEntry), &opening, locate_entry, copy_entry});
	for (int i = 0; i < closed && !reader_is_stale(reader); i++)
	{
		ListView *view = opened_view(&opening, i);

		*place_of_view(reader, state->groups[generation], lists[i]) = view;
		if (generation_hide_run(&state->generations[generation], &view->entry))
			listview_open_entry(&state->generations[generation], view);
		state->any_addressed |= list_is_addressed(&view->entry);
		recent_prefetch_slot(&state->store.recent, view->packed.first);
	}
	reader_is_stale(reader);
}

Store *
reader_store(const Reader *reader)
{
	return &reader->state->store;
}

const ListView *
reader_list(Reader *reader, int generation, int list)
{
	return open_list(reader, generation, list);
}

Generation *
reader_buckets(Reader *reader, int generation)
{
	ReaderState *state = reader->state;
	Generation *buckets = state->buckets[generation];

	if (buckets != NULL)
		return buckets;
	buckets = MemoryContextAlloc(state->store.context, sizeof(Generation));
	reader->stale |= !generation_open_buckets(&state->generations[generation], buckets);
	state->bucket_groups[generation] = MemoryContextAllocZero(
		state->store.context, (buckets->data.lists / LIST_GROUP + 1) * sizeof(ListView **));
	return state->buckets[generation] = buckets;
}

ListView *
reader_open_bucket(Reader *reader, int generation, uint32 bucket)
{
	Generation *buckets = reader_buckets(reader, generation);

	return open_once(reader, buckets, reader->state->bucket_groups[generation], bucket);
}

void
reader_start_bucket(Reader *reader, int generation, ListView *bucket, uint32 from, uint32 to)
{
	ReaderState *state = reader->state;

	listview_start(&state->cursor, bucket, state->views[generation].model);
	listview_narrow(&state->cursor, from, to);
	state->cursor_list = VECTOR_BY_SERIAL + ((VectorRef) generation << (LIST_BITS + PLACE_BITS));
}

void
reader_start_list(Reader *reader, int generation, int list)
{
	ReaderState *state = reader->state;

	listview_start(&state->cursor, open_list(reader, generation, list),
				   state->views[generation].model);
	state->cursor_list = vector_ref(generation, list, 0);
}

void
reader_skip_to(Reader *reader, uint32 place)
{
	ListCursor *cursor = &reader->state->cursor;

	listview_narrow(cursor, Min(place, cursor->packed_end), cursor->packed_end);
}

void
reader_start_unranked(Reader *reader, int list)
{
	ReaderState *state = reader->state;

	reader->stale |= !generation_open(&state->store, UNRANKED_GENERATION, &state->unranked) ||
					 !listview_open(&state->unranked, list, &state->unranked_list);
	listview_start(&state->cursor, &state->unranked_list, NULL);
}

bool
reader_advance(Reader *reader, Chunk *chunk)
{
	bool more = !reader->stale && listview_advance(&reader->state->cursor, chunk);

	return !reader_is_stale(reader) && more;
}

const void *
reader_field(Reader *reader, int field)
{
	const void *array = listview_field(&reader->state->cursor, field);

	return reader_is_stale(reader) ? NULL : array;
}

/* Lists' numbers index arrays, so they are not taken on trust. */
static void
read_homes(Reader *reader, Chunk *chunk)
{
	ReaderState *state = reader->state;
	uint32 generation = (uint32) (state->cursor_list >> (LIST_BITS + PLACE_BITS)) % MAX_GENERATIONS;
	uint32 highest = 0;

	chunk->first_vector = 0;
	chunk->lists = reader_field(reader, FIELD_LIST);
	chunk->serials = reader_field(reader, FIELD_SERIAL);
	for (int i = 0; !reader->stale && i < chunk->count; i++)
		highest = Max(highest, chunk->lists[i]);
	if (highest >= state->generations[generation].data.lists)
		store_damaged(reader->index, "A bucket names list %u, which does not exist.", highest);
}

bool
reader_read_blocks(Reader *reader, Chunk *chunk)
{
	ReaderState *state = reader->state;

	listview_read_blocks(&state->cursor, chunk);
	if (state->cursor.view->generation->of_buckets)
		read_homes(reader, chunk);
	chunk->first_vector += state->cursor_list;
	return !reader_is_stale(reader);
}

bool
reader_next_chunk(Reader *reader, Chunk *chunk)
{
	return reader_advance(reader, chunk) && reader_read_blocks(reader, chunk);
}

void
reader_prefetch_field(Reader *reader, int generation, int list, int field)
{
	Store *store = &reader->state->store;
	const ListView *view = open_list(reader, generation, list);
	uint32 count = view->entry.packed_count;
	PageOffset spot;

	if (reader->stale || count == 0)
		return;
	spot =
		stream_locate(store, &view->packed, generation_field_start(view->generation, count, field));
	store_read_ahead(store, spot.page.block);
	recent_prefetch(&store->recent, spot.page.block, sizeof(PageHead) + spot.offset,
					Min(Min(count * field_bytes(&store->fields, field), PREFETCH_FIELD_BYTES),
						PAYLOAD_BYTES - spot.offset));
}

void
reader_prefetch_list(Reader *reader, int generation, int list)
{
	Store *store = &reader->state->store;
	const ListView *view = open_list(reader, generation, list);
	uint64 bytes = PREFETCH_LIST_PAGES * PAYLOAD_BYTES;

	if (reader->stale)
		return;
	if (view->generation->data.code_bytes > 0)
		bytes = Min(bytes, view->vectors_start);
	bytes += view->packed.start;
	for (uint32 i = 0; i < Min(stream_pages_for(bytes), view->packed.pages); i++)
	{
		store_read_ahead(store, stream_block(&view->packed, i));
		if (i < PREFETCH_QUEUE_PARTS)
			recent_approach(&store->recent, stream_block(&view->packed, i),
							Min(sizeof(PageHead) + bytes - i * PAYLOAD_BYTES, BLCKSZ));
	}
	if (view->entry.pending.count > 0)
		store_read_ahead(store, view->entry.pending.head);
}

bool
reader_wants_notice(const Reader *reader)
{
	return store_wants_notice(&reader->state->store);
}

void
reader_queue_prefetch(Reader *reader, int generation, int list, PrefetchQueue *queue)
{
	const ListView *view = open_list(reader, generation, list);
	uint64 bytes = generation_blocks_bytes(view->generation, view->entry.packed_count);

	bytes = reader->stale ? 0 : view->packed.start + bytes;
	*queue = (PrefetchQueue){.part_bytes = BLCKSZ};
	for (uint32 i = 0; i < Min(PREFETCH_QUEUE_PARTS, view->packed.pages) && bytes > 0; i++)
	{
		Size piece = Min(bytes, PAYLOAD_BYTES);

		queue->parts[i] =
			recent_address(&reader->state->store.recent, stream_block(&view->packed, i));
		if (queue->parts[i] == NULL)
			return;
		queue->left += sizeof(PageHead) + piece;
		bytes -= piece;
	}
}

bool
reader_resolve(Reader *reader, VectorRef *ref)
{
	VectorRef list = (*ref & ~VECTOR_BY_SERIAL) >> PLACE_BITS;
	ListView *view = open_list(reader, (int) (list >> LIST_BITS), (int) (list % (1U << LIST_BITS)));
	uint64 place;
	bool found;

	Assert(*ref & VECTOR_BY_SERIAL);
	found =
		!reader->stale && listview_find_serial(view, (uint32) *ref, &reader->state->spare, &place);
	if (reader_is_stale(reader) || !found)
		return false;
	*ref = (list << PLACE_BITS) + place;
	return true;
}

static inline const ListView *
view_of(const ReaderState *state, VectorRef ref)
{
	uint32 generation = (uint32) (ref >> (PLACE_BITS + LIST_BITS));
	uint32 list = vector_ref_list(ref);

	return state->groups[generation][list / LIST_GROUP][list % LIST_GROUP];
}

/* Where a pass finds what it reads for one entry. */
static ItemSpot
locate(void *arg, int at)
{
	const Visit *pass = arg;
	const ReaderState *state = pass->state;
	VectorRef ref = pass->refs[at];
	const ListView *view = view_of(state, ref);
	const Stream *stream;
	uint64 position;

	__builtin_prefetch(view_of(state, pass->refs[Min(at + VIEWS_AHEAD, pass->count - 1)]));
	if (!state->any_addressed && !(ref & PLACE_PENDING))
		return spot_in_stream(&state->store, &view->packed,
							  view->vectors_start + (uint32) ref * pass->bytes, pass->bytes);
	if (pass->addresses != NULL && listview_is_addressed(view, ref))
		return spot_of_address(
			&state->store, (const VectorAddress *) (pass->addresses + at * pass->address_bytes));
	stream = listview_find_vector(view, ref, &position);
	return spot_in_stream(&state->store, stream, position, pass->bytes);
}

static void
reserve_scratch(ReaderState *state)
{
	Size bytes = state->store.meta.dims * sizeof(float);

	if (state->stored != NULL)
		return;
	state->stored = MemoryContextAlloc(state->store.context, bytes);
	state->widened = MemoryContextAlloc(state->store.context, bytes);
}

void
reader_copy_vectors(Reader *reader, VectorRef first, int count, void *vectors)
{
	ReaderState *state = reader->state;
	Store *store = &state->store;
	Size dims = store->meta.dims;
	Size bytes = meta_vector_bytes(&store->meta, dims);
	float *out = vectors;
	char *stored =
		(char *) vectors + (store->meta.element_bytes == sizeof(uint16) ? count * bytes : 0);

	if (reader->stale || count == 0)
		return;
	reader->stale |= !listview_read_vectors(view_of(state, first),
											first % (UINT64CONST(1) << PLACE_BITS), count, stored);
	if (reader->stale || stored == (char *) out)
		return;

	/* Halves were read into the second half of "out", and are widened from its start. */
	reserve_scratch(state);
	for (int i = 0; i < count; i++)
	{
		memcpy(state->stored, stored + i * bytes, bytes);
		kernels()->half_to_float((const uint16 *) state->stored, out + i * dims, dims);
	}
}

static void
visit_item(void *arg, int at, const char *item)
{
	const Visit *pass = arg;
	ReaderState *state = pass->state;

	pass->visit(pass->arg, at,
				pass->widen ? generation_widen(&state->generations[0], item, state->widened)
							: (const float *) item);
}

static void
visit_items(Visit *pass)
{
	if (pass->count > 0)
		gather_items(&pass->state->store,
					 &(ScatteredItems){pass->count, pass->bytes, pass, locate, visit_item});
}

/* Copies addresses into a pass over vectors. */
typedef struct AddressCopy
{
	const Visit *vectors;
	int32 *positions; /* of each address's entry, there */
} AddressCopy;

static void
copy_address(void *arg, int at, const float *address)
{
	const AddressCopy *copy = arg;
	Size bytes = copy->vectors->address_bytes;

	memcpy(copy->vectors->addresses + copy->positions[at] * bytes, address, bytes);
}

static void
read_addresses(ReaderState *state, Visit *vectors)
{
	VectorRef *refs = palloc_huge(vectors->count * (sizeof(VectorRef) + sizeof(int32)));
	AddressCopy copy = {vectors, (int32 *) (refs + vectors->count)};
	Visit pass = {.state = state, .refs = refs, .visit = copy_address, .arg = &copy};

	for (int i = 0; i < vectors->count; i++)
	{
		const ListView *view = view_of(state, vectors->refs[i]);

		if (!listview_is_addressed(view, vectors->refs[i]))
			continue;
		pass.bytes = view->generation->address_bytes;
		refs[pass.count] = vectors->refs[i];
		copy.positions[pass.count++] = i;
	}
	vectors->address_bytes = pass.bytes;
	if (pass.count > 0)
		vectors->addresses = palloc_huge(vectors->count * pass.bytes);
	visit_items(&pass);
	pfree(refs);
}

void
reader_visit_vectors(Reader *reader, const VectorRef *refs, int count, VectorVisitor visit,
					 void *arg)
{
	ReaderState *state = reader->state;
	Store *store = &state->store;
	Visit pass = {.state = state, .refs = refs, .count = count, .visit = visit, .arg = arg};

	if (reader->stale || count == 0)
		return;
	pass.bytes = view_of(state, refs[0])->generation->data.vector_bytes;
	reserve_scratch(state);
	if (state->any_addressed)
		read_addresses(state, &pass);
	pass.widen = true;
	visit_items(&pass);
	if (pass.addresses != NULL)
		pfree(pass.addresses);
	reader->stale |= store->stale;
}
