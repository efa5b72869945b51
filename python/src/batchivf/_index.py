"""The parts of an index definition that the ORMs share."""

from collections.abc import Mapping
from typing import Any, TypedDict

from batchivf._call import BIT_METRICS, OPERATORS

# The options whose values are words.
CHOICES = {
    "quantizer": ("auto", "flat", "sq8", "pq4", "pq8", "rabitq"),
    "graph": ("auto", "on", "off"),
}


class IndexOptions(TypedDict, total=False):
    """What may stand in CREATE INDEX ... WITH (...)."""

    lists: int
    quantizer: str
    subvectors: int
    store_vectors: bool
    recall: float
    dimensions: int
    include_bytes: int
    graph: str | bool


def checked_metric(metric: str) -> str:
    if metric.lower() not in OPERATORS:
        raise ValueError(f"unknown metric {metric!r}: the metrics are {', '.join(OPERATORS)}")
    return metric.lower()


def operator_class(column_type: str, metric: str) -> str:
    """Name the operator class for a column type as SQL writes it, such as "VECTOR(3)"."""
    base = column_type.lower().partition("(")[0].partition("[")[0].strip()
    if base in ("vector", "halfvec"):
        prefix = base
    elif base in ("bit", "bit varying", "varbit"):
        prefix = "bit"
    elif base in ("real", "float4") and "[" in column_type:
        prefix = "array"
    else:
        raise TypeError(
            f"batchivf indexes real[], vector, halfvec and bit columns, not {column_type}"
        )
    if (prefix == "bit") != (metric in BIT_METRICS) or (prefix, metric) == ("array", "l1"):
        raise ValueError(f"a column of type {column_type} has no {metric} distance")
    return f"{prefix}_{metric}_ops"


def storage_parameters(options: Mapping[str, Any]) -> dict[str, str]:
    """Write the options as SQL.  The ORMs paste them into DDL, so only known words pass."""
    written = {}
    for name, value in options.items():
        if name not in IndexOptions.__annotations__:
            raise TypeError(f"unknown index option {name!r}")
        if name == "graph" and isinstance(value, bool):
            value = "on" if value else "off"
        if name in CHOICES:
            if str(value).lower() not in CHOICES[name]:
                raise ValueError(f"unknown {name} {value!r}: it may be {', '.join(CHOICES[name])}")
        elif not isinstance(value, int | float):
            raise TypeError(f"index option {name!r} cannot be {value!r}")
        written[name] = str(value).lower()
    return written
