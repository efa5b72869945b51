/*
 * shard_notice.h
 *	  Passes on the NOTICEs of a shard's search, which postgres_fdw would only log.
 */
#ifndef BATCHIVF_SHARD_NOTICE_H
#define BATCHIVF_SHARD_NOTICE_H

#include "nodes/execnodes.h"

typedef struct ShardNotices ShardNotices;

/* "node" is a started scan of postgres_fdw.  The server's name is not copied. */
extern ShardNotices *shard_notices_begin(const ForeignScanState *node, const char *server_name);

/* The connection outlives the statement, so each listen needs a stop, on errors too. */
extern void shard_notices_listen(ShardNotices *notices);
extern void shard_notices_stop(ShardNotices *notices);

#endif
