"""Encoding one in-memory row with Python floats, since each NumPy call costs more than encoding a full cell."""

import datetime
import math

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.tables.column import normalize_category
from trainer_cli.data.tables.record_table import RecordTable
from trainer_cli.domains.tabular.encoders.categories import CategoryEncoder
from trainer_cli.domains.tabular.encoders.dates import DateEncoder
from trainer_cli.domains.tabular.encoders.numbers import NumberEncoder

_UNIX_EPOCH = datetime.date(1970, 1, 1)


def encode_single_cell(table: RecordTable, name: str, encoder: Encoder) -> list[float] | None:
    """Return the values of `encoder.transform` for the only row of `table`.

    Return None if `transform` must run: for another encoder, or for a cell that it may warn about or reject.
    """
    if type(encoder) is CategoryEncoder:
        code = encoder.build_code_map().get(normalize_category(table.read_strings(name)[0]))
        return None if code is None else [code]
    if type(encoder) is NumberEncoder:
        raw_features = _compute_number_features(table, name, encoder)
    elif type(encoder) is DateEncoder:
        raw_features = _compute_date_features(table, name, encoder)
    else:
        return None
    if raw_features is None:
        return None
    return [(raw_features.get(feature.part, feature.fill) - feature.mean) / feature.std for feature in encoder.features]


def _is_in_bounds(value: float, bounds: tuple[float, float] | None) -> bool:
    return not bounds or bounds[0] <= value <= bounds[1]


def _compute_number_features(table: RecordTable, name: str, encoder: NumberEncoder) -> dict[str, float] | None:
    (value,), _, unit = table.parse_column(name, "number", encoder.decimal_mark)
    if math.isnan(value):
        return {"missing": 1}
    if encoder.unit not in (None, unit) or not _is_in_bounds(value, encoder.bounds) or encoder.is_outlier(value):
        return None
    return {"value": value, "missing": 0}


def _compute_date_features(table: RecordTable, name: str, encoder: DateEncoder) -> dict[str, float] | None:
    (days,), date_order, _ = table.parse_column(name, "date", encoder.date_order)
    if math.isnan(days):
        return {"missing": 1}
    has_other_order = date_order and encoder.date_order not in (None, date_order)
    if encoder.is_utc or has_other_order or not (encoder.bounds and _is_in_bounds(days, encoder.bounds)):
        return None
    date = _UNIX_EPOCH + datetime.timedelta(math.floor(days))
    calendar_features = {"month": date.month - 1, "day": date.day - 1, "weekday": date.weekday()}
    return {"value": days, "missing": 0, **calendar_features, "hour": (days - math.floor(days)) * 24}
