"""The encoder for date and time columns."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trainer_cli.domains.tabular.encoders.numbers import ScaledEncoder, warn_if_empty
from trainer_cli.domains.tabular.encoders.sentinel_values import compute_plausible_day_range, is_out_of_bounds
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import format_count, log

if TYPE_CHECKING:
    from trainer_cli.data.tables.column import Column

# DuckDB maps two-digit years up to 68 to the 21st century. Years from 40 on are rejected as ambiguous.
_FIRST_AMBIGUOUS_DAY = np.datetime64("2040-01-01").astype(int)
_OFFSET_SAMPLE_ROWS = 500


@declare_capabilities(Capability.BUILT_IN)
class DateEncoder(ScaledEncoder):
    """Encodes a date as the days since 1970, a missing flag, and the month, day, weekday and hour."""

    date_order: str | None = None  # The order of day and month in training, which resolves an ambiguous file.
    bounds: tuple[float, float] | None = None  # A date outside them, such as 9999-12-31, is treated as missing.
    is_utc: bool = False  # If training had only UTC, other offsets are converted. Otherwise offsets are ignored.

    def parts(self, column: Column) -> Iterator[tuple[str, np.ndarray]]:
        values = column.read_dates(self.date_order)
        if self.is_utc:
            values = (values * 86400 - np.nan_to_num(column.read_utc_offsets()) * 3600).round(3) / 86400
        values = np.where(is_out_of_bounds(values, self.bounds), np.nan, values)
        is_missing = np.isnan(values)
        yield "value", values
        yield "missing", is_missing
        days = np.floor(np.where(is_missing, 0, values)).astype(np.int64)
        # Calendar arithmetic for each row is slow, so it is computed once for each day in the range.
        day_range = np.arange(days.min(), days.max() + 1)
        months = day_range.astype("datetime64[D]").astype("datetime64[M]")
        lookup_tables = {
            "month": months.astype(np.int64) % 12,
            "day": day_range - months.astype("datetime64[D]").astype(np.int64),
            "weekday": (day_range + 3) % 7,
        }
        day_indices = np.where(is_missing, -1, days - day_range[0])
        for feature_name, lookup_table in lookup_tables.items():
            yield feature_name, np.append(lookup_table, np.nan)[day_indices]
        yield "hour", (values - np.floor(values)) * 24

    @classmethod
    def fit(cls, column: Column, training_rows: np.ndarray) -> Self:
        _check_century_is_unambiguous(column)
        offsets = column.read_utc_offsets(max_rows=_OFFSET_SAMPLE_ROWS)
        is_utc = bool((offsets == 0).any() and not (np.abs(offsets) > 0).any())
        bounds = compute_plausible_day_range(column.read_dates()[training_rows])
        encoder = cls(date_order=column.get_value_format("date"), bounds=bounds, is_utc=is_utc)
        return encoder.fit_scaling(column, training_rows)

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        features = super().get_export_metadata(name)["numbers"]
        return {"numbers": [feature | {"bounds": self.bounds, "is_utc": self.is_utc} for feature in features]}

    def transform(self, column: Column) -> Iterator[np.ndarray]:
        values = column.read_dates(self.date_order)
        if not warn_if_empty(column, values):
            date_order = column.get_value_format("date", self.date_order)
            if date_order and self.date_order not in (None, date_order) and column.is_first_chunk:
                log.warning(
                    f"{column.location} is parsed as {date_order}, as its values require, "
                    f"but the training data was {self.date_order}."
                )
        is_sentinel = is_out_of_bounds(values, self.bounds)
        if is_sentinel.any():
            log.warning(
                f"{column.location}: {format_count(int(is_sentinel.sum()), 'date')} such as "
                f"{column.read_strings()[is_sentinel.argmax()]} treated as missing (far outside the plausible range)."
            )
        return super().transform(column)


def _check_century_is_unambiguous(column: Column) -> None:
    days = np.nan_to_num(column.read_dates())
    row = int(days.argmax())
    if days[row] < _FIRST_AMBIGUOUS_DAY:
        return
    text = column.read_strings()[row]
    if not re.search(r"\d{4}", text):
        raise InputError(
            f"{column.format_cell_location(row)}: the century of '{text}' is ambiguous. "
            "Write the years with four digits."
        )
