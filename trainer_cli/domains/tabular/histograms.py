"""Fitting the histogram of each feature column, and counting other rows in its bins."""

from collections.abc import Mapping

import numpy as np

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.histograms import MIN_BIN_ROWS, MISSING_BIN, RARE_BIN, UNSEEN_BIN, Histogram, select_edges
from trainer_cli.data.tables.column import Column, Columns
from trainer_cli.domains.tabular.encoders.categories import CategoryEncoder
from trainer_cli.domains.tabular.encoders.dates import DateEncoder
from trainer_cli.domains.tabular.encoders.numbers import ScaledEncoder
from trainer_cli.domains.tabular.encoders.text import TextEncoder
from trainer_cli.domains.tabular.encoders.vectors import VectorEncoder
from trainer_cli.utils.arrays import factorize_values
from trainer_cli.utils.randomness import create_stable_rng

_MAX_CATEGORY_BINS = 50
_MAX_NUMERIC_ROWS = 200_000  # A larger table's numeric columns are counted in a random sample of about this size.


def fit_histograms(
    columns: Columns, encoders: Mapping[str, Encoder], rows: np.ndarray, group_keys: np.ndarray | None
) -> dict[str, Histogram]:
    """Return the histograms of the training `rows`, for the columns of numbers, dates, categories and text.

    `group_keys` are equal for those of `rows` that are related, or None if the rows are independent.
    """
    group_indices = None if group_keys is None else factorize_values(group_keys)[0]
    is_sampled = create_stable_rng("histograms").random_sample(len(rows)) < _MAX_NUMERIC_ROWS / len(rows)
    sampled_rows = rows[is_sampled]
    sampled_group_indices = None if group_indices is None else factorize_values(group_indices[is_sampled])[0]
    histograms = {}
    for name, encoder in encoders.items():
        if isinstance(encoder, CategoryEncoder):
            histograms[name] = _fit_category_histogram(columns[name], encoder, rows, group_indices)
        elif isinstance(encoder, ScaledEncoder | TextEncoder) and not isinstance(encoder, VectorEncoder):
            values = _read_numeric_values(columns[name], encoder)[sampled_rows]
            if isinstance(encoder, TextEncoder):
                histogram = Histogram(value_type="length", edges=select_edges(values))
            else:
                is_date = isinstance(encoder, DateEncoder)
                histogram = Histogram(value_type="date" if is_date else "number", edges=select_edges(values))
            histograms[name] = histogram.fit_counts(histogram.find_numeric_bins(values), sampled_group_indices)
    return histograms


def count_column_bins(column: Column, encoder: Encoder, histogram: Histogram) -> np.ndarray:
    """Return the number of rows of `column` in each bin of `histogram`."""
    if isinstance(encoder, CategoryEncoder):
        return histogram.count_bins(_build_bin_map(encoder, histogram)[_read_category_codes(column, encoder)])
    assert isinstance(encoder, ScaledEncoder | TextEncoder)
    return histogram.count_bins(histogram.find_numeric_bins(_read_numeric_values(column, encoder)))


def _read_numeric_values(column: Column, encoder: ScaledEncoder | TextEncoder) -> np.ndarray:
    if isinstance(encoder, TextEncoder):
        return np.array([len(text) or np.nan for text in column.read_strings()], np.float64)
    return next(encoder.parts(column))[1].astype(np.float64, copy=False)


def _read_category_codes(column: Column, encoder: CategoryEncoder) -> np.ndarray:
    """Return each row's code: 0 for a category that `encoder` does not have, and -1 for a blank cell."""
    code_map = encoder.build_code_map() | {"": -1}
    values, value_indices = column.read_categories()
    return np.array([code_map.get(value, 0) for value in values])[value_indices]


def _build_bin_map(encoder: CategoryEncoder, histogram: Histogram) -> np.ndarray:
    """Return the bin index for each result of `_read_category_codes`."""
    bin_indices = {category: index for index, category in enumerate(histogram.categories)}
    return np.array(
        [UNSEEN_BIN, *(bin_indices.get(category, RARE_BIN) for category in encoder.categories), MISSING_BIN]
    )


def _fit_category_histogram(
    column: Column, encoder: CategoryEncoder, rows: np.ndarray, group_indices: np.ndarray | None
) -> Histogram:
    codes = _read_category_codes(column, encoder)[rows]
    code_count = encoder.get_category_count()
    has_category = codes > 0
    row_counts = np.bincount(codes[has_category], minlength=code_count)
    group_counts = row_counts
    if group_indices is not None:
        pairs = np.unique(group_indices[has_category] * code_count + codes[has_category])
        group_counts = np.bincount(pairs % code_count, minlength=code_count)
    frequent_codes = [code for code in np.argsort(-row_counts, kind="stable") if group_counts[code] >= MIN_BIN_ROWS]
    categories = [encoder.categories[code - 1] for code in frequent_codes[:_MAX_CATEGORY_BINS]]
    histogram = Histogram(value_type="category", categories=categories)
    bin_map = _build_bin_map(encoder, histogram)
    # Good-Turing: the frequency of categories with only one row or group estimates that of unseen categories.
    bin_map[np.flatnonzero(group_counts == 1)] = UNSEEN_BIN
    return histogram.fit_counts(bin_map[codes], group_indices)
