"""Detection of groups, time order and duplicates among a table's rows, which a random split would leak."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainer_cli.config.schema import GroupSplit, SplitChoice, TimeSplit
from trainer_cli.data.splits import MAX_UNDATED_FRACTION
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.column_names import (
    is_entity_name,
    is_id_name,
    is_serial_number_name,
    split_name_into_words,
)
from trainer_cli.data.tables.value_formats import DATE_SERIAL_RANGE
from trainer_cli.data.target_similarity import TargetValues, compute_duplicate_fraction, has_many_duplicates
from trainer_cli.domains.tabular.encoders.sentinel_values import compute_plausible_day_range, is_out_of_bounds

_CALENDAR_FIELDS = (("year", "yr"), ("month", "mon"), ("day",), ("hour", "hr"), ("minute",))
_TIME_WORDS = {"timestamp", "datetime", "date", "time", "period", "step", "ts", "unixtime"}
_EVENT_NAME = re.compile(r"(ed|\bat|\bon|\bepoch|\bunix|\butc|\bms|\bmillis)$")  # As in `created` and `sent_at`.
_DATE_NAME = re.compile(r"^date\b|\b(date|datetime|timestamp|day|\w*datum|fecha|at|on|created|updated)$")
_BIRTH_DATE_NAME = re.compile(r"\b(\w*birth\w*|born|dob)\b")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIMESTAMP_RANGES = ((1900_01_01, 2100_01_01), (3e8, 4e9), (3e11, 4e12))  # YYYYMMDD, Unix seconds and milliseconds.
_EMAIL_ADDRESS = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
_MIN_GROUPS = 10
_MIN_DISTINCT_VALUES = 30  # For a group column whose name does not identify it.
_MAX_DISTINCT_FRACTION = 0.95  # Nearly unique values are not group keys.
_MIN_DISTINCT_TIMES = 10
_MIN_SERIES_LENGTH = 20
_SAMPLE_ROWS = 50_000
_SCREENING_ROWS = 5000
_MIN_PANEL_DENSITY = 0.5  # The fraction of all pairs of an entity and an occasion that have a row.
_CONSTANT_TARGET_SIMILARITY = 0.95  # From this similarity on, a group's rows count as having one target.


@dataclass
class SplitDetector:
    """Chooses how to split a table, and computes the keys that the splitters use. Each key array follows `rows`."""

    columns: Columns
    column_types: dict[str, str]
    rows: np.ndarray  # The indices of the rows that have a target.
    target_values: TargetValues
    has_classes: bool

    def choose_split(self) -> SplitChoice:
        """Return the split method for `data.split: auto`, with the reason for it."""
        time_columns = self._find_time_columns()
        group_column = self._find_group_column() or self._find_panel_entity_column(time_columns or [])
        # Long series, such as each shop's daily sales, are used for forecasting, so they are split by time.
        if group_column and not (time_columns and self._has_long_series(group_column)):
            return SplitChoice(GroupSplit(group=group_column), f"rows with the same {group_column} are related")
        if time_columns:
            method = TimeSplit(time=time_columns if len(time_columns) > 1 else time_columns[0])
            return SplitChoice(method, "the rows are ordered in time, so the latest are held out")
        if self._has_systematic_duplicates():
            fraction = compute_duplicate_fraction(self.duplicate_keys)
            return SplitChoice("copies", f"{fraction:.0%} of the rows are duplicates")
        return SplitChoice("stratified" if self.has_classes else "random")

    def compute_group_keys(self, name: str) -> np.ndarray:
        """Return an integer for each distinct value of the column. A row with a missing value has a unique key."""
        categories, category_indices = self.columns[name].read_categories()
        distinct_categories, distinct_indices = np.unique(categories, return_inverse=True)
        keys = distinct_indices[category_indices[self.rows]]
        if distinct_categories[0] == "":
            return np.where(keys == 0, -1 - np.arange(len(keys)), keys)
        return keys

    def compute_time_keys(self, names: list[str]) -> np.ndarray:
        """Return a key that sorts the rows by the columns `names`, and is NaN if any of them is missing."""
        keys = np.zeros(len(self.rows))
        for name in names:
            values = self._read_time_values(name)[self.rows]
            distinct_values, ranks = np.unique(values, return_inverse=True)
            keys = np.where(np.isnan(values), np.nan, keys * len(distinct_values) + ranks)
        return keys

    @cached_property
    def duplicate_keys(self) -> np.ndarray:
        """A hash of each row's features."""
        return self._hash_rows(self._feature_names)

    @cached_property
    def _feature_names(self) -> list[str]:
        return [name for name, column_type in self.column_types.items() if column_type not in ("id", "ignore")]

    def _hash_rows(self, names: list[str]) -> np.ndarray:
        return self.columns.profile.table.hash_rows(names)[self.rows]

    def _compute_group_similarity(self, keys: np.ndarray) -> float:
        return self.target_values.compute_neighbor_similarity(keys, only_equal=True)

    def _has_long_series(self, group_column: str) -> bool:
        keys = self.compute_group_keys(group_column)
        mean_length = len(keys) / len(np.unique(keys))
        return mean_length >= _MIN_SERIES_LENGTH and self._compute_group_similarity(keys) < _CONSTANT_TARGET_SIMILARITY

    def _find_group_column(self) -> str | None:
        """Return the column that identifies each row's entity, if many entities have several rows."""
        similarities = {}
        for name, column_type in self.column_types.items():
            is_identifier = is_id_name(name) or is_entity_name(name) or self._has_email_addresses(name)
            has_serial_name = is_serial_number_name(name)
            if not self._is_group_candidate(name, is_identifier or has_serial_name):
                continue
            keys = self.compute_group_keys(name)
            _, group_sizes = np.unique(keys, return_counts=True)
            repeated_count = (group_sizes > 1).sum()
            if repeated_count < _MIN_GROUPS or group_sizes.max() > len(keys) / 5:
                continue
            if compute_duplicate_fraction(keys) < 0.05:
                continue
            similarity = self._compute_group_similarity(keys)
            # Without an id-like name, the column must determine the target, in many more groups than there are classes.
            class_count = len(np.unique(self.target_values.values)) if self.has_classes else 0
            has_enough_groups = has_serial_name or repeated_count >= 5 * class_count + 30
            determines_target = similarity >= _CONSTANT_TARGET_SIMILARITY and has_enough_groups
            if is_identifier or (determines_target and column_type != "text"):
                similarities[name] = similarity
        return max(similarities, key=similarities.__getitem__, default=None)

    def _find_panel_entity_column(self, time_columns: list[str]) -> str | None:
        """Return a column of entities that each have one target, and one row for each value of another column.

        That structure of repeated measurements identifies an entity whatever its name, and however it is numbered.
        """
        if len(self._feature_names) < 3:  # Nothing is measured, so the two columns are factors of the target.
            return None
        names = [name for name in self._feature_names if self.column_types[name] in ("category", "number", "date")]
        sample = np.random.default_rng(0).choice(len(self.rows), min(len(self.rows), _SCREENING_ROWS), replace=False)
        class_count = len(np.unique(self.target_values.values)) if self.has_classes else 0
        min_group_count = max(_MIN_GROUPS, 2 * class_count)
        for name in names:
            if self.column_types[name] == "date" or name in time_columns:
                continue
            if self.columns.profile.count_distinct_in_sample(name) < _MIN_GROUPS:
                continue
            if not self._may_be_entity_column(name, sample):
                continue
            keys = np.unique(self.compute_group_keys(name), return_inverse=True)[1]
            if not min_group_count <= keys.max() + 1 <= len(keys) / 2 or self._compute_group_similarity(keys) < 1:
                continue
            if any(self._is_panel_index(keys, other_name) for other_name in names if other_name != name):
                return name
        return None

    def _may_be_entity_column(self, name: str, sample: np.ndarray) -> bool:
        """Return whether the `sample` of `rows` has codes, not measurements, and one target for each code."""
        column = self.columns[name]
        codes = column.numbers() if self.column_types[name] == "number" else column.read_categories()[1]
        codes = codes[self.rows[sample]]
        if (codes % 1).any():
            return False
        return self.target_values[sample].compute_neighbor_similarity(codes, only_equal=True) == 1

    def _is_panel_index(self, entity_keys: np.ndarray, occasion_name: str) -> bool:
        """Return whether the entities and the column's values form a dense grid with at most one row in each cell."""
        entity_count = entity_keys.max() + 1
        max_occasion_count = len(entity_keys) / entity_count / _MIN_PANEL_DENSITY
        if self.columns.profile.count_distinct_in_sample(occasion_name) > max_occasion_count:
            return False
        occasions, occasion_keys = np.unique(self.compute_group_keys(occasion_name), return_inverse=True)
        cell_keys = occasion_keys * entity_count + entity_keys
        return len(occasions) <= max_occasion_count and compute_duplicate_fraction(cell_keys) <= 0.02

    def _has_email_addresses(self, name: str) -> bool:
        if self.column_types[name] not in ("id", "category", "text"):
            return False
        if self.columns.profile.compute_distinct_fraction(name) > _MAX_DISTINCT_FRACTION:
            return False
        categories, _ = self.columns[name].read_categories()
        sample = categories[:_MIN_DISTINCT_VALUES]
        return sum(bool(_EMAIL_ADDRESS.fullmatch(category)) for category in sample) > len(sample) / 2

    def _is_group_candidate(self, name: str, has_id_name: bool) -> bool:
        profile = self.columns.profile
        if self.column_types[name] not in ("id", "category", "number", "text"):
            return False
        if not has_id_name and profile.count_distinct_in_sample(name) < _MIN_DISTINCT_VALUES:
            return False
        if not has_id_name and self.column_types[name] == "number" and not self._is_nominal_number(name):
            return False
        return profile.compute_distinct_fraction(name) <= _MAX_DISTINCT_FRACTION

    def _is_nominal_number(self, name: str) -> bool:
        """Return whether the values are repeated integers whose order is unrelated to the target."""
        values = self.columns[name].numbers()[self.rows[:_SAMPLE_ROWS]]
        distinct_values, first_indices = np.unique(values, return_index=True)
        if len(distinct_values) > len(values) / 2 or (distinct_values % 1).any():
            return False
        return self.target_values[first_indices].compute_neighbor_similarity(distinct_values) < 0.4

    def _find_time_columns(self) -> list[str] | None:
        """Return the first candidate columns by which the rows, or their targets, are ordered in time."""
        for names, is_definitely_time in self._iterate_time_candidates():
            times = self.compute_time_keys(names)
            if self._is_ordered_in_time(times, is_definitely_time) and self._has_all_classes_in_earliest_rows(times):
                return names
        return None

    def _is_ordered_in_time(self, times: np.ndarray, is_definitely_time: bool) -> bool:
        is_dated = ~np.isnan(times)
        distinct_times, first_indices, counts = np.unique(times[is_dated], return_index=True, return_counts=True)
        if len(distinct_times) < _MIN_DISTINCT_TIMES or counts.max() > len(times) / 3:
            return False
        if 1 - is_dated.mean() > MAX_UNDATED_FRACTION:
            return False
        step_signs = np.sign(np.diff(times[is_dated]))
        sortedness = abs(step_signs.sum()) / np.abs(step_signs).sum()  # 1 for a sorted file, near 0 for a shuffled one.
        if not is_definitely_time:  # A number named "time" may be a duration.
            return sortedness == 1
        if sortedness >= (0.8 if counts.mean() >= 3 else 0.95):  # In panel data, the times restart for each entity.
            return True
        first_rows = np.flatnonzero(is_dated)[first_indices]
        return (
            len(first_rows) >= 100 and self.target_values[first_rows].compute_neighbor_similarity(distinct_times) >= 0.3
        )

    def _iterate_time_candidates(self) -> Iterator[tuple[list[str], bool]]:
        """Yield lists of columns that may define a time, each with whether it definitely does."""
        normalized_names = {name: " ".join(split_name_into_words(name)) for name in self.column_types}
        candidates = [name for name in self.column_types if not _BIRTH_DATE_NAME.search(normalized_names[name])]
        for name in candidates:
            if self.column_types[name] == "date" and not self._is_time_of_day(name):
                yield [name], True
        numeric_columns = {normalized_names[name]: name for name in candidates if self.column_types[name] == "number"}
        for name in candidates:
            if (
                self.column_types[name] == "category"
                and normalized_names[name] == "month"
                and self._has_month_names(name)
            ):
                numeric_columns["month"] = name
        calendar_columns: list[str] = []
        for synonyms in _CALENDAR_FIELDS:
            matches = [numeric_columns[synonym] for synonym in synonyms if synonym in numeric_columns]
            if not matches:
                break
            calendar_columns.append(matches[0])
        if calendar_columns:
            yield calendar_columns, len(calendar_columns) > 1 or self._is_panel_year(calendar_columns[0])
        for normalized_name, name in numeric_columns.items():
            if _DATE_NAME.search(normalized_name) and self._has_timestamps(name, (DATE_SERIAL_RANGE,)):
                yield [name], True
            elif normalized_name.rpartition(" ")[2] in _TIME_WORDS:
                yield [name], self._has_timestamps(name)
            elif _EVENT_NAME.search(normalized_name) and self._has_timestamps(name):
                yield [name], True

    def _read_time_values(self, name: str) -> np.ndarray:
        column = self.columns[name]
        if self.columns.profile.is_numeric(name):
            return column.numbers()
        if self._has_month_names(name):
            months, month_indices = column.read_categories()
            return np.array([_MONTHS.index(month[:3]) if month else np.nan for month in months])[month_indices]
        days = column.read_dates()
        return np.where(is_out_of_bounds(days, compute_plausible_day_range(days)), np.nan, days)

    def _has_month_names(self, name: str) -> bool:
        if self.columns.profile.count_distinct_in_sample(name) > 40:
            return False
        categories, _ = self.columns[name].read_categories()
        return all(category[:3] in _MONTHS and category.isalpha() for category in categories if category)

    def _has_timestamps(self, name: str, ranges: Iterable[tuple[float, float]] = _TIMESTAMP_RANGES) -> bool:
        values = self.columns[name].numbers()
        return any(
            lower_bound <= np.nanmin(values) and np.nanmax(values) <= upper_bound for lower_bound, upper_bound in ranges
        )

    def _is_time_of_day(self, name: str) -> bool:
        return bool(np.nanmax(np.abs(self.columns[name].read_dates())) <= 1)

    def _is_panel_year(self, name: str) -> bool:
        """Return whether the year changes in one direction in most rows, as in one series for each country."""
        steps = np.diff(self.compute_time_keys([name]))
        return bool(abs(np.nanmean(np.sign(steps))) >= 0.8)

    def _has_all_classes_in_earliest_rows(self, times: np.ndarray) -> bool:
        """Return whether the latest 20% of `times` has several classes, most of which also occur in earlier rows."""
        if not self.has_classes:
            return True
        is_late = times > np.nanquantile(times, 0.8)
        late_classes = self.target_values.values[is_late]
        is_unseen = ~np.isin(late_classes, self.target_values.values[~is_late])
        return bool(is_unseen.sum() <= 0.2 * len(is_unseen) and len(np.unique(late_classes)) > 1)

    def _has_systematic_duplicates(self) -> bool:
        """Return whether the duplicate fraction far exceeds that expected from independent low-cardinality columns."""
        if not self._feature_names or not has_many_duplicates(self.duplicate_keys):
            return False
        if self._compute_group_similarity(self.duplicate_keys) < 0.9:
            return False
        duplicate_fraction = compute_duplicate_fraction(self.duplicate_keys)
        if len(self._feature_names) == 1:
            return self.column_types[self._feature_names[0]] == "text" or duplicate_fraction < 0.9
        # Shuffling the column with the highest cardinality leaves only the duplicates that arise by chance.
        shuffled_name = max(self._feature_names, key=self.columns.profile.count_distinct_in_sample)
        other_hashes = self._hash_rows([name for name in self._feature_names if name != shuffled_name])
        shuffled_hashes = np.random.RandomState(0).permutation(self._hash_rows([shuffled_name]))
        return compute_duplicate_fraction(other_hashes + shuffled_hashes) < duplicate_fraction / 4
