/*
 * record_sort.h
 *	  Sorting records of one length by their bytes, within a memory budget.
 */
#ifndef BATCHIVF_RECORD_SORT_H
#define BATCHIVF_RECORD_SORT_H

typedef struct RecordSort RecordSort;

extern RecordSort *record_sort_begin(Size record_bytes, Size budget);

/* Room for the next record, which is aligned to 4 bytes.  Fill it, then add it. */
extern char *record_sort_room(RecordSort *sort);
extern void record_sort_add(RecordSort *sort);

/* In that same room, or NULL at the end.  Nothing can be added after the first call. */
extern const char *record_sort_next(RecordSort *sort);
extern void record_sort_end(RecordSort *sort);

#endif
