"""Compares generated statements with what PostgreSQL answers without the index.

From the bottom up: `schemas` makes tables; `grammar` holds the clauses and `draw` expands them;
`searches` and `queries` are the shapes built of those; `statements` adds settings and a way to send
the query.  `session` runs a statement, and `answers` and `timing` judge it.
"""
