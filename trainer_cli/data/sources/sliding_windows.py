"""The split of samples that are overlapping windows of a series, which a random split would leak."""

from collections.abc import Callable

import numpy as np

from trainer_cli.config.schema import SplitChoice, TimeSplit
from trainer_cli.data.splits import Population
from trainer_cli.errors import InputError

_ROW_ORDER = "index"  # As `data.split.time`, it means that the samples are stored in time order.
_MAX_STRIDE = 512
_PAIR_COUNT = 20
_MIN_OVERLAPPING_PAIRS = 16

InputReader = Callable[[int], np.ndarray | None]


def compute_index_times(sample_count: int, names: list[str]) -> np.ndarray:
    """Return the sample indices as times. Raise InputError unless `names`, from `data.split.time`, selects them."""
    if names != [_ROW_ORDER]:
        raise InputError(
            f"data.split.time={names} requires a table. For samples in time order, set it to {_ROW_ORDER}."
        )
    return np.arange(sample_count, dtype=np.float64)


def choose_window_split(population: Population, read_input: InputReader, has_classes: bool) -> SplitChoice | None:
    """Return a split by time if consecutive inputs overlap. Raise InputError if it would separate the classes."""
    if not _has_overlapping_windows(population.count, read_input):
        return None
    class_indices = population.get_class_indices() if has_classes else None
    if class_indices is not None:
        leading_classes, trailing_classes = map(set, np.split(class_indices, [population.count * 4 // 5]))
        if len(trailing_classes) < 2 or not trailing_classes <= leading_classes:
            raise InputError(
                "The samples of data.train are overlapping windows, so a random split would validate on training "
                "values, and its last fifth has other classes than the rest. Set data.val to other recordings, or "
                "set `data.split: stratified` to accept the overlap."
            )
    return SplitChoice(TimeSplit(time=_ROW_ORDER), "the samples are overlapping windows, so the last are held out")


def _has_overlapping_windows(sample_count: int, read_input: InputReader) -> bool:
    """Return whether most inputs continue their predecessors. Reading stops as soon as too many do not."""
    if sample_count < _PAIR_COUNT:
        return False
    stride_counts: dict[tuple[int, int], int] = {}
    for pair_index, row in enumerate(np.linspace(0, sample_count - 2, _PAIR_COUNT).astype(int).tolist()):
        window = read_input(row)
        if window is None or window.ndim not in (1, 2):
            return False
        for key in _find_strides(window, read_input(row + 1)):
            stride_counts[key] = stride_counts.get(key, 0) + 1
        if pair_index + 1 - max(stride_counts.values(), default=0) > _PAIR_COUNT - _MIN_OVERLAPPING_PAIRS:
            return False
    return True


def _find_strides(window: np.ndarray, next_window: np.ndarray | None) -> list[tuple[int, int]]:
    """Return each `(axis, stride)` by which `next_window` is a shifted `window`, with an overlap of at least half."""
    if next_window is None or window.shape != next_window.shape or np.array_equal(window, next_window):
        return []
    return [
        (axis, stride)
        for axis, length in enumerate(window.shape)
        for stride in range(1, min(length // 2, _MAX_STRIDE) + 1)
        if np.array_equal(window.swapaxes(0, axis)[stride:], next_window.swapaxes(0, axis)[:-stride])
    ]
