"""The encoder for categorical columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trainer_cli.data.histograms import MISSING_BIN, Histogram
from trainer_cli.domains.tabular.aliases import build_aliases
from trainer_cli.domains.tabular.encoders.base import ColumnEncoder
from trainer_cli.errors import format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import log

if TYPE_CHECKING:
    from trainer_cli.data.tables.column import Column

MAX_CATEGORIES = 10_000  # Less frequent categories are encoded as unknown.
_UNKNOWN_CODE = 0


@declare_capabilities(Capability.BUILT_IN)
class CategoryEncoder(ColumnEncoder):
    """Encodes each cell as one code. `categories` are numbered from 1, and any other value gets the code 0."""

    categories: list[str]

    @classmethod
    def fit(cls, column: Column, training_rows: np.ndarray) -> Self:
        values, value_indices = column.read_categories()
        value_counts = np.bincount(value_indices[training_rows], minlength=len(values)).tolist()
        counts: Counter[str] = Counter()
        for value, value_count in zip(values, value_counts, strict=True):
            if value_count:
                counts[value] += value_count
        frequent_values = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES]
        return cls(categories=sorted(frequent_values))

    def get_category_count(self) -> int:
        return len(self.categories) + 1

    def get_typical_features(self, histogram: Histogram | None) -> list[float]:
        """Return the code of the most frequent category, which may be blank, or 0 if none is frequent."""
        if histogram is None or not histogram.categories:
            return [_UNKNOWN_CODE]
        category = "" if histogram.counts[MISSING_BIN] > histogram.counts[0] else histogram.categories[0]
        return [self.build_code_map().get(category, _UNKNOWN_CODE)]

    def extend_categories(self, other_encoder: Self) -> Self:
        code_map = self.build_code_map()
        new_categories = [category for category in other_encoder.categories if category not in code_map]
        return self.model_copy(update={"categories": self.categories + new_categories})

    def build_code_map(self) -> dict[str, int]:
        """Return the code of each category, and of its `build_aliases`. It is cached."""
        return _build_code_map(tuple(self.categories))

    def transform(self, column: Column) -> Iterator[np.ndarray]:
        code_map = self.build_code_map()
        values, value_indices = column.read_categories()
        codes = np.array([code_map.get(value, _UNKNOWN_CODE) for value in values], np.float32)[value_indices]
        if column.fitted_encoder != self and column.is_first_chunk:
            unknown_rows = np.flatnonzero(codes == _UNKNOWN_CODE)
            if unknown_rows.size:
                log.info(
                    f"Column '{column.name}': {len(unknown_rows):,} of {len(codes):,} rows have a category that was "
                    f"not seen in training, such as {values[value_indices[unknown_rows[0]]]!r}. "
                    "They are encoded as unknown."
                )
        yield codes

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        return {"categories": {name: self.categories}}

    def format_summary(self) -> str:
        return format_truncated_list((category or "(blank)" for category in self.categories), 4)[:50]


@lru_cache(maxsize=256)
def _build_code_map(categories: tuple[str, ...]) -> dict[str, int]:
    codes = {category: code for code, category in enumerate(categories, 1)}
    return {alias: codes[category] for alias, category in build_aliases(categories).items()} | codes
