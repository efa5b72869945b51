"""Reading EXPLAIN."""


def explain(conn, query, params=None, analyze=True):
    """The nodes of the query's plan, parents first."""

    def flatten(node):
        yield node
        for child in node.get("Plans", []) + ([node["Plan"]] if "Plan" in node else []):
            yield from flatten(child)

    options = "ANALYZE, FORMAT JSON" if analyze else "FORMAT JSON"
    [[[plan]]] = conn.execute(f"EXPLAIN ({options}) {query}", params).fetchall()
    return list(flatten(plan["Plan"]))


def nodes(plan, provider):
    return [node for node in plan if node.get("Custom Plan Provider") == provider]


def scans(conn, query, params=None):
    return nodes(explain(conn, query, params), "BatchIvfScan")
