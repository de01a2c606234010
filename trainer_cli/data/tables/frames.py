"""In-memory data frames from pandas, Polars or Arrow. None of those libraries is imported."""

from typing import Any

import numpy as np

from trainer_cli.errors import InputError


def is_frame(value: Any) -> bool:
    """Return whether `value` is a pandas, Polars or Arrow table."""
    return hasattr(value, "columns") and (hasattr(value, "__arrow_c_stream__") or hasattr(value, "iloc"))


def append_columns(frame: Any, names: list[str], values: Any) -> Any:
    """Return a copy of `frame` with `values` as the columns `names`, matched to its rows by position.

    Raises InputError unless `values` has one row for each row of `frame` and one column for each name.
    """
    if is_frame(values) and set(getattr(values, "column_names", values.columns)) == set(names):
        values = np.stack([np.asarray(values[name], object) for name in names], 1)
    columns = np.asarray(values).reshape(len(values), -1).T
    if columns.shape != (len(names), len(frame)):
        raise InputError(
            f"The inputs have {len(frame):,} rows, so the targets must have the shape {len(frame), len(names)}, "
            f"not {columns.shape[::-1]}."
        )
    return _assign_columns(frame, {name: column.tolist() for name, column in zip(names, columns, strict=True)})


def normalize_column_types(frame: Any) -> Any:
    """Return `frame` with timezone-aware columns as strings, since DuckDB would otherwise convert them to UTC."""
    if hasattr(frame, "iloc"):
        frame = frame.infer_objects()
        dtypes = frame.dtypes.items()
    elif hasattr(frame, "with_columns"):
        dtypes = frame.schema.items()
    else:
        dtypes = [(field.name, field.type) for field in frame.schema]
    string_columns = {
        name: [str(value) for value in frame[name]]
        for name, dtype in dtypes
        if getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)
    }
    return _assign_columns(frame, string_columns) if string_columns else frame


def _assign_columns(frame: Any, columns: dict[str, list[Any]]) -> Any:
    if hasattr(frame, "assign"):
        return frame.assign(**columns)
    if hasattr(frame, "with_columns"):
        return frame.with_columns(type(frame)(columns))
    for name, values in columns.items():
        if name in frame.column_names:
            frame = frame.drop_columns([name])
        frame = frame.append_column(name, [values])
    return frame
