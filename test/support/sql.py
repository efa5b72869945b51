"""Small conveniences for running statements."""


def scalar(conn, query, params=None):
    return conn.execute(query, params).fetchone()[0]


def column(conn, query, params=None):
    return [row[0] for row in conn.execute(query, params)]


def debug_messages(conn, statement):
    messages = []

    def note(diagnostic):
        messages.append(diagnostic.message_primary)

    conn.execute("SET client_min_messages = debug1")
    conn.add_notice_handler(note)
    try:
        conn.execute(statement)
    finally:
        conn.remove_notice_handler(note)
    conn.execute("RESET client_min_messages")
    return "\n".join(messages)
