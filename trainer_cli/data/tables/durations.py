"""Conversion of typed durations to the text that pandas writes, so that all file formats produce equal cells."""

import json
import re

import duckdb

_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DURATION_DTYPE = re.compile(r"(?:timedelta64|duration)\[([mun]?s)\]")
_MICROSECONDS_PER_DAY = 86400 * 10**6


def read_parquet_duration_types(connection: duckdb.DuckDBPyConnection, file_pattern: str) -> dict[str, str]:
    """Return the dtype of each timedelta column by name, from pandas' metadata. Parquet stores them as integers."""
    query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'pandas'"
    try:
        return {
            column["field_name"]: column["numpy_type"]
            for (metadata,) in connection.execute(query, [file_pattern]).fetchall()
            for column in json.loads(metadata)["columns"]
            if _DURATION_DTYPE.match(column["numpy_type"])
        }
    except (ValueError, KeyError, TypeError):  # The metadata does not have pandas' schema.
        return {}


def build_duration_text_sql(cell: str, column_type: str) -> str | None:
    """Return an expression such as '2 days 03:37:35' if `column_type` is INTERVAL or a timedelta dtype, else None."""
    if match := _DURATION_DTYPE.match(column_type):
        microseconds = f"({cell}::HUGEINT * 1000000 // {_UNITS_PER_SECOND[match[1]]})"
    elif column_type == "INTERVAL":
        # DuckDB splits a timedelta into months of 30 days, while `epoch` would count 12 of them as 365.25 days.
        days = f"(year({cell}) * 360 + month({cell}) * 30 + day({cell}))"
        minutes = f"(({days}::HUGEINT * 24 + hour({cell})) * 60 + minute({cell}))"
        microseconds = f"({minutes} * 60000000 + microsecond({cell}))"
    else:
        return None
    time_of_day = f"(({microseconds} % {_MICROSECONDS_PER_DAY} + {_MICROSECONDS_PER_DAY}) % {_MICROSECONDS_PER_DAY})"
    day_count = f"(({microseconds} - {time_of_day}) // {_MICROSECONDS_PER_DAY})"
    return f"({day_count} || ' days ' || (TIME '00:00:00' + to_microseconds({time_of_day}::BIGINT)))"
