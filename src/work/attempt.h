/*
 * attempt.h
 *	  Work that may fail without ending the transaction.
 */
#ifndef BATCHIVF_ATTEMPT_H
#define BATCHIVF_ATTEMPT_H

/*
 * Call work(arg) in a subtransaction, in the caller's memory context.  Returns
 * NULL, or the error that it raised, once its locks, pins and temporary files
 * are released.  A cancel is such an error too: the caller must pass it on.
 *
 * The caller holds no page lock, and is not in parallel mode.
 */
extern ErrorData *attempt(void (*work)(void *), void *arg);

#endif
