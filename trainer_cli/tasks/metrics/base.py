"""The `Metric` interface. A metric accumulates sums, so its result does not depend on batches or ranks."""

import copy
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer_cli import registry
from trainer_cli.config.options import check_options, get_signature
from trainer_cli.config.schema import Component, Direction
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.user_code import is_user_module

AllReduceSum = Callable[[Tensor | None], Tensor]  # Sums over all ranks. A rank without samples may pass None.
_DIRECTIONS: dict[bool | None, Direction | None] = {True: "max", False: "min", None: None}


class Metric(ABC):
    """Receives every batch of one evaluation, and then computes its values."""

    directions: Mapping[str, Direction | None] = {}  # For each value that can be monitored, `min` or `max`.

    @abstractmethod
    def update(self, predictions: Any, targets: Any) -> None:
        """Accumulate one batch, as returned by the task's `for_metrics`."""

    @abstractmethod
    def compute(self, all_reduce_sum: AllReduceSum) -> dict[str, Any]:
        """Return the metric values by name, and any details. `all_reduce_sum` sums a tensor over all ranks."""


class TorchMetric(Metric):
    """Adapts a torchmetrics object, or any object with the same `update` and `compute` methods."""

    def __init__(self, name: str, metric: Any) -> None:
        self.name = name
        self.metric = metric
        self.is_binary = type(metric).__name__.startswith("Binary")
        self.positive_index = 1
        self.directions = {name: _DIRECTIONS[getattr(metric, "higher_is_better", None)]}
        self._class_counts: Tensor | None = None  # Set if classes without samples must be excluded from the mean.

    @classmethod
    def from_config(
        cls, config: Component, default_options: dict[str, Any], built_in_names: tuple[str, ...]
    ) -> "TorchMetric":
        """Build the metric that `config` names, with those `default_options` that its constructor accepts.

        Raise `InputError` for invalid options, or for an unknown name. That error also suggests `built_in_names`.
        """
        metric_class = _resolve_metric_class(config.type, built_in_names)
        options = config.options
        name = options.pop("name", registry.to_snake_case(metric_class.__name__))
        signature = get_signature("metric", metric_class)
        defaults = {key: value for key, value in default_options.items() if key in signature.options}
        if "task" in default_options and "average" in signature.options:
            # Micro-averaged, most other metrics would equal the accuracy.
            defaults["average"] = "micro" if metric_class.__name__ == "Accuracy" else "macro"
        arguments, validation_errors = check_options(signature, defaults | options, ())
        if validation_errors:
            raise InputError(
                f"the metric {config.type}: {validation_errors[0].key_path[0]}: {validation_errors[0].message}"
            )
        try:
            adapter = cls(name, metric_class(**arguments))
        except (TypeError, ValueError) as error:
            raise InputError(f"the metric {config.type}: {error}") from None
        if type(adapter.metric).__name__.endswith(("AUROC", "AveragePrecision")):
            adapter._exclude_absent_classes()
        return adapter

    def _exclude_absent_classes(self) -> None:
        """Enable class counting, to exclude classes without samples: torchmetrics reports their value as 0."""
        if self.is_binary:
            self._class_counts = torch.zeros(2)
        elif self.metric.average == "macro":
            self.metric.average = None
            self._class_counts = torch.zeros(getattr(self.metric, "num_classes", 0) or self.metric.num_labels)

    def update(self, predictions: Any, targets: Any = None, *extra_arguments: Any) -> None:
        if isinstance(predictions, Tensor):
            if hasattr(self.metric, "to"):
                self.metric.to(predictions.device)
            if self.is_binary and predictions.ndim > targets.ndim:
                predictions = predictions[:, self.positive_index]
                targets = (targets == self.positive_index).long()
            if self._class_counts is not None:
                if targets.ndim == 1:
                    self._class_counts += targets[targets >= 0].bincount(minlength=len(self._class_counts)).cpu()
                else:
                    self._class_counts += targets.sum(0).cpu()
        target_arguments = [] if targets is None else [targets]
        self.metric.update(predictions, *target_arguments, *extra_arguments)

    def compute(self, all_reduce_sum: AllReduceSum) -> dict[str, Any]:
        result = self.metric.compute()  # torchmetrics synchronizes across ranks itself.
        if self._class_counts is not None:
            is_present = all_reduce_sum(self._class_counts) > 0
            if is_present.sum() <= 1:
                result = math.nan
            elif not self.is_binary:
                result = result.cpu()[is_present].mean()
        if isinstance(result, dict):
            return {f"{self.name}_{key}": torch.as_tensor(value).tolist() for key, value in result.items()}
        if isinstance(result, tuple):
            return {self.name: [value.tolist() for value in result]}
        return {self.name: torch.as_tensor(result).tolist()}


def build_metrics(get_task_metrics: Callable[[], Iterable[Any] | Mapping[str, Any]]) -> list[Metric]:
    """Convert the result of a task's `metrics` method to `Metric` objects. Raise `InputError` if one is invalid.

    A task may return the same objects each time, so those are copied, and torchmetrics objects are also reset.
    """
    named_metrics = _name_metrics(get_task_metrics())
    stored_metrics = []
    if any(isinstance(metric, Metric) and is_custom_metric(metric) for _, metric in named_metrics):
        stored_metrics = [metric for _, metric in _name_metrics(get_task_metrics())]
    metrics = []
    for name, metric in named_metrics:
        if not (hasattr(metric, "update") and hasattr(metric, "compute")):
            raise InputError(f"task: the metric '{name}' is a {type(metric).__name__}, with no `update` and `compute`.")
        if isinstance(metric, Metric):
            is_stored = any(metric is stored_metric for stored_metric in stored_metrics)
            metrics.append(copy.deepcopy(metric) if is_stored else metric)
            continue
        metric_copy = copy.deepcopy(metric)
        if hasattr(metric_copy, "reset"):
            metric_copy.reset()
        metrics.append(TorchMetric(name, metric_copy))
    check_unique_names(metrics)
    return metrics


def _name_metrics(task_metrics: Iterable[Any] | Mapping[str, Any]) -> list[tuple[str, Any]]:
    if hasattr(task_metrics, "items"):
        return list(task_metrics.items())
    return [(registry.to_snake_case(type(metric).__name__), metric) for metric in task_metrics]


def check_unique_names(metrics: Iterable[Metric]) -> None:
    """Raise `InputError` if two `TorchMetric` objects would be logged under one name."""
    for name, count in Counter(metric.name for metric in metrics if isinstance(metric, TorchMetric)).items():
        if count > 1:
            raise InputError(
                f"task: {count} metrics have the name '{name}'. Give each its own `name` in task.metrics, "
                "or return a mapping by name from the task's `metrics`."
            )


def is_custom_metric(metric: Metric) -> bool:
    """Return whether the code that accumulates `metric` is the user's, and does not subclass torchmetrics."""
    if isinstance(metric, TorchMetric):
        return not hasattr(metric.metric, "sync")
    return is_user_module(type(metric).__module__)


def _resolve_metric_class(name: str, built_in_names: tuple[str, ...]) -> registry.Factory:
    if "." in name and not name.startswith("torchmetrics."):
        return registry.resolve_dotted_path(name)
    torchmetrics = import_optional("torchmetrics", f"The metric '{name}'")
    if "." in name:
        return registry.resolve_dotted_path(name)
    modules = [torchmetrics.classification, torchmetrics.regression]
    # An untrusted config may use lower-case names, so those exclude the metrics that download models.
    if not name.islower():
        modules.insert(0, torchmetrics)
    classes = {key: value for module in modules for key, value in vars(module).items() if isinstance(value, type)}
    classes_by_snake_case = {registry.to_snake_case(key): value for key, value in classes.items()}
    metric_class = classes.get(name) or classes_by_snake_case.get(name)
    if metric_class is None:
        raise InputError(f"unknown metric '{name}'. {format_suggestion(name, [*built_in_names, *classes])}")
    return metric_class
