/*
 * answers.c
 *	  Packs neighbours into messages, and unpacks them in place.
 *
 * A message is a run of PackedNeighbors, each followed by its payload if it
 * has one.  An empty message comes before the totals.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "miscadmin.h"

#include "parallel/answers.h"

#define MESSAGE_BYTES ((Size) 64 * 1024)

typedef struct PackedNeighbor
{
	Neighbor neighbor; /* its payload says only whether there is one */
	int64 answer_count;
	int query;
} PackedNeighbor;

typedef struct Message
{
	Size length;
	char data[MESSAGE_BYTES];
} Message;

static char *
append_room(List **messages, Size bytes)
{
	Message *last = *messages != NIL ? llast(*messages) : NULL;

	if (last == NULL || last->length + bytes > MESSAGE_BYTES)
	{
		last = palloc(sizeof(Message));
		last->length = 0;
		*messages = lappend(*messages, last);
	}
	last->length += bytes;
	return last->data + last->length - bytes;
}

/* A row that is too large for a message is left for the leader to fetch. */
static void
pack_neighbor(List **messages, PackedNeighbor packed)
{
	MinimalTuple row = packed.neighbor.payload;
	char *room;

	if (row != NULL && sizeof(PackedNeighbor) + MAXALIGN(row->t_len) > MESSAGE_BYTES)
		row = packed.neighbor.payload = NULL;
	room = append_room(messages, sizeof(PackedNeighbor) + (row != NULL ? MAXALIGN(row->t_len) : 0));
	memcpy(room, &packed, sizeof(PackedNeighbor));
	if (row != NULL)
		memcpy(room + sizeof(PackedNeighbor), row, row->t_len);
}

List *
parallel_answers_pack(List *messages, const Answer *answers, int first, int count)
{
	for (int i = 0; i < count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		for (int64 n = 0; n < answers[i].count; n++)
			pack_neighbor(&messages,
						  (PackedNeighbor){answers[i].neighbors[n], answers[i].count, first + i});
	}
	return messages;
}

/* A send fails only if the leader has given up, and then nobody misses the rest. */
void
parallel_answers_send(shm_mq_handle *queue, const List *messages, const WorkerTotals *totals)
{
	ListCell *cell;

	foreach (cell, messages)
	{
		const Message *message = lfirst(cell);

		if (shm_mq_send(queue, message->length, message->data, false, false) != SHM_MQ_SUCCESS)
			return;
	}
	if (shm_mq_send(queue, 0, "", false, false) == SHM_MQ_SUCCESS)
		shm_mq_send(queue, sizeof(WorkerTotals), totals, false, true);
}

/* The payloads stay in the message. */
static void
unpack(char *message, Size length, Answer *answers)
{
	for (char *next = message; next < message + length;)
	{
		const PackedNeighbor *packed = (PackedNeighbor *) next;
		Answer *answer = &answers[packed->query];
		Neighbor neighbor = packed->neighbor;

		next += sizeof(PackedNeighbor);
		if (neighbor.payload != NULL)
		{
			neighbor.payload = next;
			next += MAXALIGN(((MinimalTuple) next)->t_len);
		}
		if (answer->count == 0)
			answer->neighbors =
				palloc_extended(packed->answer_count * sizeof(Neighbor), MCXT_ALLOC_HUGE);
		answer->neighbors[answer->count++] = neighbor;
	}
}

bool
parallel_answers_receive(shm_mq_handle *queue, Answer *answers, WorkerTotals *totals)
{
	Size length;
	void *data;

	do
	{
		if (shm_mq_receive(queue, &length, &data, false) != SHM_MQ_SUCCESS)
			return false;
		if (length > 0)
			unpack(memcpy(palloc(length), data, length), length, answers);
	} while (length > 0);

	if (shm_mq_receive(queue, &length, &data, false) != SHM_MQ_SUCCESS)
		return false;
	memcpy(totals, data, sizeof(WorkerTotals));
	return true;
}
