"""Checks of a file's entire feature columns against the training data. They do not apply to a served request."""

from collections.abc import Mapping, Sequence

import numpy as np

from trainer_cli.config.yaml_io import dump_yaml
from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.tables.column import Column, Columns
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.value_formats import build_is_missing_sql
from trainer_cli.domains.tabular.encoders.categories import CategoryEncoder
from trainer_cli.domains.tabular.encoders.dates import DateEncoder
from trainer_cli.domains.tabular.encoders.numbers import Feature, NumberEncoder
from trainer_cli.domains.tabular.encoders.text import TextEncoder
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import log

MIN_ROWS = 100
_MIN_EXPECTED_VALUES = 10  # With fewer at the training frequency, a sparse column may be empty by chance.
_MAX_MISSING_INCREASE = 0.3
_MAX_DISTRIBUTION_DISTANCE = 0.5  # The Kolmogorov-Smirnov statistic.
_QUANTILE_TOLERANCE = 1e-5  # The standardized quantiles are stored as float32.
_SAMPLE_ROWS = 10_000
_MIN_PRESENT_RATIO = 0.2  # A column is mostly empty below this fraction of its training frequency of values.
_MAX_CONVERTED_DISTANCE = 0.2
_UNIT_FACTORS = (2.2046, 2.54, 3.2808, 7, 10, 12, 24, 52, 60, 100, 365, 1000, 3600, 10**6)


class ColumnChecker:
    """Compares the chunks of one file with `encoders`.

    The columns in `allow_empty` may have any missing fraction, and those in `allow_shift` any distribution.
    """

    def __init__(self, encoders: Mapping[str, Encoder], allow_empty: Sequence[str], allow_shift: Sequence[str]) -> None:
        self._encoders = dict(encoders)  # A column is removed once it is reported.
        self._allow_empty = set(map(normalize_name, allow_empty))
        self._allow_shift = set(map(normalize_name, allow_shift))

    def check_columns(self, columns: Columns) -> None:
        """Raise InputError for a feature that is mostly empty, rescaled or recoded, and warn about other shifts."""
        if len(columns.rows) < MIN_ROWS:
            return
        for name, encoder in list(self._encoders.items()):
            if columns[name].fitted_encoder is not None:
                continue
            difference = self._check_missing_fraction(columns, name, encoder)
            if not difference and normalize_name(name) not in self._allow_shift:
                if isinstance(encoder, NumberEncoder):
                    difference = _describe_shift(columns[name], encoder.features[0])
                elif isinstance(encoder, CategoryEncoder):
                    _check_categories_are_not_recoded(columns[name], encoder)
            if difference:
                log.warning(f"{columns[name].location} {difference}.")
                del self._encoders[name]

    def _check_missing_fraction(self, columns: Columns, name: str, encoder: Encoder) -> str | None:
        if normalize_name(name) in self._allow_empty:
            return None
        column = columns[name]
        training_fraction: float | None = None
        if isinstance(encoder, NumberEncoder | DateEncoder):
            is_present = column.get_presence_mask("number" if isinstance(encoder, NumberEncoder) else "date")
            training_fraction = next((feature.mean for feature in encoder.features if feature.part == "missing"), 0)
        elif isinstance(encoder, CategoryEncoder):
            is_present = column.get_presence_mask("category")
            training_fraction = None if "" in encoder.categories else 0
        elif isinstance(encoder, TextEncoder):
            is_present = column.read_strings() != ""
        else:
            return None
        if training_fraction is None:  # The encoder does not store the fraction of missing values in training.
            return None if is_present.any() else f"is empty in {len(is_present):,} rows"
        expected_count = (1 - training_fraction) * len(is_present)
        is_sparse = training_fraction > 1 - _MAX_MISSING_INCREASE
        min_present_fraction = 0 if is_sparse else _MIN_PRESENT_RATIO * (1 - training_fraction)
        if is_present.mean() <= min_present_fraction and expected_count >= _MIN_EXPECTED_VALUES:
            _check_file_has_values(columns, name, int(is_present.sum()), min_present_fraction)
        missing_fraction = 1 - is_present.mean()
        if missing_fraction - training_fraction <= _MAX_MISSING_INCREASE:
            return None
        return f"is missing in {missing_fraction:.0%} of the rows, compared with {training_fraction:.0%} in training"


def _check_file_has_values(columns: Columns, name: str, present_count: int, min_present_fraction: float) -> None:
    """Raise InputError unless over `min_present_fraction` of the file has a value. `columns` is one chunk of it."""
    table = columns.profile.table
    if len(columns.rows) < table.row_count:
        is_missing = build_is_missing_sql(f"{table.get_sql_name(name)}::VARCHAR")
        present_count = table.query_row(f"SELECT count(*) FILTER (NOT ({is_missing})) FROM cells")[0]
    if present_count <= min_present_fraction * table.row_count:
        empty_count_text = f"{table.row_count - present_count:,} of the" if present_count else "all"
        raise InputError(
            f"{columns[name].location} is empty in {empty_count_text} {table.row_count:,} rows, unlike in training. "
            f"Correct the file. To treat those cells as missing, {_format_option_hint('allow_empty', name)}."
        )


def _format_option_hint(option: str, name: str) -> str:
    names = dump_yaml([name], inline=True)
    return f"set the source's `{option}: {names}`, as in 'data.train.{option}={names}'"


def _check_categories_are_not_recoded(column: Column, encoder: CategoryEncoder) -> None:
    """Raise InputError if the column has as many categories as in training, but none of the same."""
    values, value_indices = column.read_categories()
    categories = sorted({values[index] for index in np.unique(value_indices)} - {""})
    training_categories = list(filter(None, encoder.categories))
    if 1 < len(categories) == len(training_categories) and encoder.build_code_map().keys().isdisjoint(categories):
        raise InputError(
            f"{column.location} has the categories {format_truncated_list(categories)}, but had "
            f"{format_truncated_list(training_categories)} in training. Use the spelling of the training data. "
            f"If they are new categories, {_format_option_hint('allow_shift', column.name)}."
        )


def _describe_shift(column: Column, feature: Feature) -> str | None:
    """Describe a large shift from the training distribution. Raise InputError if a unit conversion explains it."""
    values = column.numbers()
    values = values[~np.isnan(values)]
    if len(values) < MIN_ROWS / 2:
        return None
    values = values[:: max(1, len(values) // _SAMPLE_ROWS)]
    if _compute_ks_statistic(values, feature) <= _MAX_DISTRIBUTION_DISTANCE:
        return None
    description = (
        f"is distributed differently than in training: its median is {np.median(values):.4g}, and was "
        f"{feature.fill:.4g}"
    )
    conversions = {f"multiplied by {factor:,}": factor for factor in _UNIT_FACTORS}
    conversions |= {f"divided by {factor:,}": 1 / factor for factor in _UNIT_FACTORS}
    distance, conversion = min(
        (_compute_ks_statistic(values * factor, feature), conversion) for conversion, factor in conversions.items()
    )
    if distance <= _MAX_CONVERTED_DISTANCE:
        raise InputError(
            f"{column.location} {description}. It matches the training data when {conversion}, so it appears to have "
            f"another unit. Convert it. If the values are correct, {_format_option_hint('allow_shift', column.name)}."
        )
    return f"{description}. Check its unit"


def _compute_ks_statistic(values: np.ndarray, feature: Feature) -> float:
    """Return the Kolmogorov-Smirnov statistic between `values` and the training values."""
    sample = np.sort(feature.standardize_values(values))
    quantiles = np.array(feature.quantiles)
    margins = _QUANTILE_TOLERANCE * (1 + np.abs(quantiles))
    thresholds = np.concatenate([quantiles - margins, quantiles + margins])
    training_fractions = np.searchsorted(quantiles, thresholds) / len(quantiles)
    return float(np.abs(np.searchsorted(sample, thresholds) / len(sample) - training_fractions).max())
