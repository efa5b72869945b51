/*
 * shard_notice.c
 *	  Borrows the notice receiver of postgres_fdw's connection.
 */
#include "postgres.h"

#include <dlfcn.h>

#include "miscadmin.h"

#include "shard/fdw_internals.h"
#include "shard/shard_notice.h"

/* From libpq-fe.h: postgres_fdw has loaded the library, so this one need not link it. */
typedef void (*Receiver)(void *arg, const void *result);
typedef Receiver (*SetReceiver)(void *connection, Receiver receiver, void *arg);
typedef char *(*ReadField)(const void *result, int field);

struct ShardNotices
{
	void *connection; /* NULL if it cannot be reached */
	const char *server_name;
	SetReceiver set_receiver;
	ReadField read_field;
	Receiver displaced; /* NULL unless listening */
	MemoryContext context;
	List *heard; /* every micro-batch repeats them */
};

ShardNotices *
shard_notices_begin(const ForeignScanState *node, const char *server_name)
{
	ShardNotices *notices = palloc0(sizeof(ShardNotices));

	notices->server_name = server_name;
	notices->context = CurrentMemoryContext;
	notices->set_receiver = (SetReceiver) dlsym(RTLD_DEFAULT, "PQsetNoticeReceiver");
	notices->read_field = (ReadField) dlsym(RTLD_DEFAULT, "PQresultErrorField");
	if (notices->set_receiver != NULL && notices->read_field != NULL)
		notices->connection = fdw_connection(node);
	return notices;
}

static bool
is_new(ShardNotices *notices, const char *message)
{
	MemoryContext caller;

	if (list_member(notices->heard, makeString((char *) message)))
		return false;
	caller = MemoryContextSwitchTo(notices->context);
	notices->heard = lappend(notices->heard, makeString(pstrdup(message)));
	MemoryContextSwitchTo(caller);
	return true;
}

/* Only the search's own are passed on: any other could tell of rows that are hidden here. */
static void
receive(void *arg, const void *result)
{
	ShardNotices *notices = arg;
	const char *file = notices->read_field(result, PG_DIAG_SOURCE_FILE);
	const char *message = notices->read_field(result, PG_DIAG_MESSAGE_PRIMARY);
	const char *detail = notices->read_field(result, PG_DIAG_MESSAGE_DETAIL);

	if (file == NULL || message == NULL || strcmp(file, SEARCH_NOTICE_FILE) != 0)
		notices->displaced(NULL, result);
	else if (is_new(notices, message))
	{
		/* A cancellation must not jump out of libpq. */
		HOLD_INTERRUPTS();
		ereport(NOTICE, errmsg("on server \"%s\": %s", notices->server_name, message),
				detail != NULL ? errdetail_internal("%s", detail) : 0);
		RESUME_INTERRUPTS();
	}
}

void
shard_notices_listen(ShardNotices *notices)
{
	if (notices->connection != NULL)
		notices->displaced = notices->set_receiver(notices->connection, receive, notices);
}

/* postgres_fdw keeps libpq's default receiver, which takes no argument. */
void
shard_notices_stop(ShardNotices *notices)
{
	if (notices->displaced != NULL)
		notices->set_receiver(notices->connection, notices->displaced, NULL);
	notices->displaced = NULL;
}
