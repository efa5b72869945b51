/*
 * shared_copy.h
 *	  Bytes that never change, of which all backends map one copy.
 *
 * A copy is named by a stamp, and lasts while any backend has it.  A backend has it until the
 * memory context that was current is reset or deleted.
 */
#ifndef BATCHIVF_SHARED_COPY_H
#define BATCHIVF_SHARED_COPY_H

/* Returns NULL if there is none. */
extern const char *shared_copy_find(uint64 stamp, Size *size);

/*
 * Make one, in which the byte at "aligned" starts a cache line.  Returns NULL if there are too
 * many, if the system has too little shared memory, or in parallel mode.  No page may be locked.
 */
extern const char *shared_copy_make(uint64 stamp, const char *bytes, Size size, Size aligned);

#endif
