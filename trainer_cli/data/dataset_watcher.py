"""Detecting that reading samples changes a user's dataset, at a cost that does not depend on the dataset's size."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from trainer_cli.state.slots import is_same_value
from trainer_cli.utils.user_code import is_user_module

_MAX_DEPTH = 5
_MAX_INSPECTED_ITEMS = 32  # Of a larger container, only the length is compared.
_MAX_INSPECTED_BYTES = 4096  # Of a larger array, only the identity is compared.


class DatasetWatcher:
    """Watches the attributes of the instances of user classes in `dataset`, other than those in their `not_saved`.

    Attributes:
        objects: Those instances, such as the dataset itself, the dataset of a `Subset`, or a tokenizer.
    """

    def __init__(self, dataset: Any) -> None:
        self.objects = list(_iterate_user_objects(dataset, _MAX_DEPTH, set()))
        self.reset_baseline()

    def reset_baseline(self) -> None:
        self._baseline = self._summarize_attributes()

    def find_change(self) -> str | None:
        """Return an attribute that has changed since the baseline, as `Class.attribute`, or None."""
        summaries = self._summarize_attributes()
        for index, name in summaries | self._baseline:
            if not is_same_value(summaries.get((index, name)), self._baseline.get((index, name))):
                return f"{type(self.objects[index]).__name__}.{name}"
        return None

    def _summarize_attributes(self) -> dict[tuple[int, str], tuple[Any, ...]]:
        return {
            (index, name): (value, _summarize_contents(value))
            for index, obj in enumerate(self.objects)
            for name, value in _get_watched_attributes(obj).items()
        }


def _get_watched_attributes(obj: Any) -> dict[str, Any]:
    excluded_names = getattr(type(obj), "not_saved", ())
    return {name: value for name, value in vars(obj).items() if name not in excluded_names}


def _get_inspected_items(container: Any) -> tuple[Any, ...]:
    if len(container) > _MAX_INSPECTED_ITEMS:
        return ()
    return tuple(container.values() if isinstance(container, dict) else container)


def _iterate_user_objects(value: Any, max_depth: int, seen_ids: set[int]) -> Iterator[Any]:
    if max_depth == 0 or id(value) in seen_ids:
        return
    seen_ids.add(id(value))
    children: tuple[Any, ...] = ()
    if isinstance(value, dict | list | tuple):
        children = _get_inspected_items(value)
    elif type(value).__dictoffset__ and type(value).__module__ != "builtins" and not isinstance(value, type):
        if is_user_module(type(value).__module__):
            yield value
        children = tuple(_get_watched_attributes(value).values())
    for child in children:
        yield from _iterate_user_objects(child, max_depth - 1, seen_ids)


def _summarize_contents(value: Any) -> Any:
    if isinstance(value, dict | list | set | deque):
        return len(value), _get_inspected_items(value)
    if isinstance(value, Tensor) and not value.is_inference():
        return value._version
    if isinstance(value, np.ndarray) and value.nbytes <= _MAX_INSPECTED_BYTES:
        return value.tobytes().hex()
    return None
