"""Access to a user's dataset from hooks, which records their changes so that a checkpoint can save them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from trainer_cli.state.snapshot import ChangeDetector
from trainer_cli.state.tree import SCALAR_TYPES
from trainer_cli.utils.randomness import find_generators

_MISSING = object()


class DatasetEdits:
    """Tracks the attributes of `dataset` that hooks have had access to. Others, such as caches, are never saved.

    Attributes:
        changed_attributes: The values to save by name, as of the last `collect_changes`.
        generators: The dataset's random generators, including those that a hook has added.
        access_count: The number of accesses that may have changed the dataset.
    """

    not_saved = ("dataset", "generators", "access_count", "_baselines")

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.changed_attributes: dict[str, Any] = {}
        self.generators = find_generators(dataset)
        self.access_count = 0
        self._baselines: dict[str, tuple[Any, ChangeDetector | None]] = {}

    def read_attribute(self, name: str) -> Any:
        """Return the dataset's attribute `name`, and track whatever the caller can change through it."""
        value = getattr(self.dataset, name)
        if inspect.ismethod(value):
            return self._wrap_method(value)
        if type(value) not in SCALAR_TYPES:
            self._track_attributes(name)
        return value

    def write_attribute(self, name: str, value: Any) -> None:
        self._track_attributes(name)
        setattr(self.dataset, name, value)
        self._update_generators()

    def collect_changes(self) -> None:
        """Update `changed_attributes` with each tracked attribute that was reassigned or modified in place."""
        for name, value in _get_attributes(self.dataset).items():
            if name in self.changed_attributes or (name in self._baselines and self._has_changed(name, value)):
                self.changed_attributes[name] = value

    def apply_changes(self) -> None:
        """Write the restored `changed_attributes` to the dataset."""
        if self.changed_attributes:
            _get_attributes(self.dataset).update(self.changed_attributes)
            self._update_generators()

    def _update_generators(self) -> None:
        self.generators[:] = find_generators(self.dataset)

    def _wrap_method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call_method(*arguments: Any, **keywords: Any) -> Any:
            self._track_attributes()
            result = method(*arguments, **keywords)
            for name in _get_attributes(self.dataset):
                self._baselines.setdefault(name, (_MISSING, None))
            self._update_generators()
            return result

        return call_method

    def _track_attributes(self, name: str | None = None) -> None:
        """Record the baseline of the attribute `name`, or of all attributes for a method or a property."""
        self.access_count += 1
        attributes = _get_attributes(self.dataset)
        is_property = name and isinstance(getattr(type(self.dataset), name, None), property)
        for tracked_name in attributes if name is None or is_property else [name]:
            if tracked_name not in self._baselines:
                value = attributes.get(tracked_name, _MISSING)
                self._baselines[tracked_name] = (value, ChangeDetector({"value": [value]}))

    def _has_changed(self, name: str, value: Any) -> bool:
        if name in getattr(self.dataset, "not_saved", ()):
            return False
        initial_value, detector = self._baselines[name]
        return value is not initial_value or bool(detector and detector.find_first_change())


def _get_attributes(dataset: Any) -> dict[str, Any]:
    return getattr(dataset, "__dict__", {})


class DatasetView:
    """The `indices` of `rows`, with the attributes and methods of the user's dataset that `edits` tracks.

    As on a `Subset`, `indices` and `dataset` are those indices and all rows, unless the user's dataset has such names.
    """

    def __init__(self, rows: Any, indices: Sequence[int], edits: DatasetEdits) -> None:
        vars(self).update(_rows=rows, _indices=indices, _edits=edits)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        return self._rows[self._indices[index]]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_edits" not in vars(self):  # `copy` and `pickle` probe an empty instance.
            raise AttributeError(name)
        if name in ("indices", "dataset") and not hasattr(self._edits.dataset, name):
            return self._indices if name == "indices" else DatasetView(self._rows, range(len(self._rows)), self._edits)
        return self._edits.read_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._edits.write_attribute(name, value)
