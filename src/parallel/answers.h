/*
 * answers.h
 *	  Carries a worker's answers, with the winners' columns, and its counters to
 *	  the leader.
 */
#ifndef BATCHIVF_ANSWERS_H
#define BATCHIVF_ANSWERS_H

#include "executor/instrument.h"
#include "storage/shm_mq.h"

#include "table/table_search.h"

/* A worker's last message. */
typedef struct WorkerTotals
{
	TableCounters counters;
	BufferUsage buffers;
	WalUsage wal;
} WorkerTotals;

/*
 * Add the answers of "count" queries, from "first" on, to a list of messages in
 * the current memory context.  They wait there, since the leader reads nothing
 * until its own searches are done.
 */
extern List *parallel_answers_pack(List *messages, const Answer *answers, int first, int count);

extern void parallel_answers_send(shm_mq_handle *queue, const List *messages,
								  const WorkerTotals *totals);

/*
 * Fill in one worker's part of the batch's answers, which start out empty, in the
 * current memory context.  Returns false if the worker went before it was done.
 */
extern bool parallel_answers_receive(shm_mq_handle *queue, Answer *answers, WorkerTotals *totals);

#endif
