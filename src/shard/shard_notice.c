/*
 * shard_notice.c
 *	  Borrows the notice receiver of postgres_fdw's connection.
 *
 * postgres_fdw exports no way to reach that connection, so it is read from the
 * scan's private state.  If that has another layout, nothing is passed on.
 */
#include "postgres.h"

#include <dlfcn.h>

#include "miscadmin.h"
#include "nodes/value.h"

#include "shard/shard_notice.h"

/* From libpq-fe.h: postgres_fdw has loaded the library, so this one need not link it. */
typedef void (*Receiver)(void *arg, const void *result);
typedef Receiver (*SetReceiver)(void *connection, Receiver receiver, void *arg);
typedef char *(*ReadField)(const void *result, int field);

/* How postgres_fdw's PgFdwScanState starts. */
typedef struct RemoteScan
{
	void *row_format[3];
	const char *statement;
	const List *columns;
	void *connection;
} RemoteScan;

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
	const List *given = ((const ForeignScan *) node->ss.ps.plan)->fdw_private;
	const RemoteScan *scan = node->fdw_state;
	ShardNotices *notices = palloc0(sizeof(ShardNotices));

	notices->server_name = server_name;
	notices->context = CurrentMemoryContext;
	notices->set_receiver = (SetReceiver) dlsym(RTLD_DEFAULT, "PQsetNoticeReceiver");
	notices->read_field = (ReadField) dlsym(RTLD_DEFAULT, "PQresultErrorField");
	if (notices->set_receiver != NULL && notices->read_field != NULL && scan != NULL &&
		scan->statement == strVal(linitial(given)) && scan->columns == lsecond(given))
		notices->connection = scan->connection;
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

	if (file == NULL || message == NULL || strcmp(file, "call_query.c") != 0)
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
