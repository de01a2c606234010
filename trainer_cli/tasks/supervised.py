"""The base class of the built-in tasks: the `loss` and `metrics` options, and sample weights."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.config.options import build_component
from trainer_cli.config.schema import Component, LossOption, MetricOption
from trainer_cli.data.batch import SAMPLE_WEIGHT_KEY, TARGET_KEYS, Batch
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.registry import to_snake_case
from trainer_cli.tasks.base import Task
from trainer_cli.tasks.losses import compute_per_sample_loss
from trainer_cli.tasks.metrics.base import Metric, TorchMetric, check_unique_names
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.model_call import extract_model_loss
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.tensors import reshape_for_row_broadcast

MAX_COLLECTED_OUTPUT_VALUES = 2**24  # A split with more output values is evaluated with streaming metrics.
_LAYOUT_OPERATIONS = (
    "View",
    "Squeeze",
    "Unsqueeze",
    "Reshape",
    "Permute",
    "Transpose",
    "Cat",
    "Stack",
    "Index",
    "ToCopy",
)


class SupervisedTask(Task):
    """A task whose loss compares the model's outputs with a target, through the configured `criterion`."""

    default_loss: str
    built_in_metric_names: tuple[str, ...]
    takes_logits = True

    def __init__(
        self, data_spec: DataSpec, loss: LossOption | None = None, metrics: list[MetricOption] | None = None
    ) -> None:
        self.spec = data_spec
        loss_config = loss or Component(type=self.default_loss)
        self.criterion = build_component("loss", loss_config, "task.loss", data_spec=data_spec)
        reduction = getattr(self.criterion, "reduction", "mean")
        if reduction not in ("mean", "batchmean"):
            raise InputError(
                f"loss.reduction={reduction!r} is not supported, because micro-batch losses are averaged. "
                "Use `reduction: mean`."
            )
        self._has_default_loss = loss is None
        self.requested_metric_names: list[str] = []
        self.extra_metric_configs: list[Component] = []
        for metric_config in metrics or []:
            if metric_config.type in self.built_in_metric_names and not metric_config.options:
                self.requested_metric_names.append(metric_config.type)
            else:
                self.extra_metric_configs.append(metric_config)

    def request_monitored_metrics(self, monitors: Iterable[str]) -> None:
        """Compute the built-in metrics that `monitors` name, such as `val/f1`, unless a user's metric has the name."""
        if not self.uses_built_in_methods("metrics"):
            return
        extra_names = [
            config.options.get("name", to_snake_case(config.type.rpartition(".")[2]))
            for config in self.extra_metric_configs
        ]
        for monitor in monitors:
            name = monitor.rpartition("/")[2]
            is_built_in = monitor.startswith("val/") and name in self.built_in_metric_names
            if is_built_in and name not in extra_names + self.requested_metric_names:
                self.requested_metric_names.append(name)

    @property
    def metrics_need_full_outputs(self) -> bool:  # type: ignore[override]
        return bool(self.extra_metric_configs)

    def build_extra_metrics(self, **default_options: Any) -> list[Metric]:
        """Build the configured metrics that are not built in. Each receives the `default_options` that it accepts."""
        metrics: list[Metric] = [
            TorchMetric.from_config(metric_config, default_options, self.built_in_metric_names)
            for metric_config in self.extra_metric_configs
        ]
        check_unique_names(metrics)
        return metrics

    def get_model_loss(self, outputs: Any, batch: Batch) -> Any:
        """Return the loss of a model that received the full batch, or None if it has none or `task.loss` is set."""
        return extract_model_loss(outputs) if "input" not in batch and self._has_default_loss else None

    def compute_mean_loss(self, outputs: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        """Return the criterion's mean over the batch, weighted by its sample weights if it has any."""
        if not isinstance(self.criterion, nn.BCELoss):
            return self._apply_criterion(outputs, targets, batch)
        with torch.autocast(outputs.device.type, enabled=False):  # On a GPU, BCELoss raises under autocast.
            return self._apply_criterion(outputs, targets, batch)

    def _apply_criterion(self, outputs: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        if SAMPLE_WEIGHT_KEY not in batch:
            return self.criterion(outputs, targets)
        sample_losses = compute_per_sample_loss(self.criterion, outputs, targets).mean(1)
        total_weight = torch.as_tensor(self.weight(batch)).clamp(min=1e-30)
        return (sample_losses * batch[SAMPLE_WEIGHT_KEY].flatten()).sum() / total_weight

    def weight(self, batch: Batch) -> float | Tensor:
        return batch[SAMPLE_WEIGHT_KEY].sum() if SAMPLE_WEIGHT_KEY in batch else super().weight(batch)

    def is_weight_row_count(self, batch: Batch) -> bool:
        return type(self).weight is SupervisedTask.weight and SAMPLE_WEIGHT_KEY not in batch

    def check_outputs(self, outputs: Any) -> None:
        if not isinstance(outputs, Tensor):
            raise InputError(
                f"The model returns a {type(outputs).__name__}, but {type(self).__name__} requires one tensor. "
                "Subclass the task and select the tensor in `forward`."
            )
        activation = _find_final_activation(outputs)
        takes_logits = self.target_kind in ("classes", "tags") and not isinstance(self.criterion, nn.BCELoss)
        if activation and takes_logits and self.uses_built_in_methods("for_metrics"):
            hint = ", or set task.loss: torch.nn.BCELoss" if activation == "sigmoid" else ""
            raise InputError(
                f"The model ends in a {activation}, but the metrics and predictions of {type(self).__name__} require "
                f"logits. Remove the {activation}, which a custom loss may apply itself{hint}."
            )

    def uses_built_in_methods(self, *method_names: str) -> bool:
        """Return whether user code overrides none of these methods."""
        for method_name in method_names:
            defining_class = next(base for base in type(self).__mro__ if method_name in vars(base))
            if defining_class not in (Task, SupervisedTask) and not has_capability(defining_class, Capability.BUILT_IN):
                return False
        return True

    @property
    def postprocessing(self) -> PostprocessingParameters:
        return self._context.postprocessing or PostprocessingParameters()

    def attach_baseline_metrics(self, evaluator: SplitEvaluator) -> SplitEvaluator:
        """Set the callbacks that compute the baseline's loss and extra metrics on `evaluator`, and return it."""
        # A user-defined loss is excluded, because it may have state or read other fields of the batch.
        criterion_class = type(self.criterion)
        is_torch_loss = criterion_class.__module__.startswith("torch.nn.") and criterion_class is not nn.BCELoss
        if is_torch_loss and self.uses_built_in_methods("loss", "compute_reported_loss"):
            evaluator.compute_loss = self._recompute_loss
            class_weights = self._get_class_weights()
            evaluator.log_loss_weights = None if class_weights is None else class_weights.clamp(min=1e-6).log()
        if self.extra_metric_configs and self.uses_built_in_methods("metrics"):
            evaluator.compute_extra_metrics = self._recompute_extra_metrics
        return evaluator

    def _get_class_weights(self) -> Tensor | None:
        """Return the loss's weight for the class of each logit, or None if it has no class weights."""
        return None

    def _rebuild_batch(self, rows: Predictions) -> tuple[Tensor, Batch]:
        device = self._context.group.device if self._context.group else None
        batch = {"input": rows.outputs, "target": rows.targets.to(device)}
        if (rows.weights != 1).any():
            batch[SAMPLE_WEIGHT_KEY] = rows.weights.float().to(device)
        return rows.outputs.to(device, torch.float32), batch

    def _recompute_loss(self, rows: Predictions) -> float:
        outputs, batch = self._rebuild_batch(rows)
        return self.compute_reported_loss(self.loss(outputs, batch), outputs, batch).item()  # type: ignore[arg-type]

    def _recompute_extra_metrics(self, rows: Predictions) -> dict[str, float]:
        metric_inputs = self.for_metrics(*self._rebuild_batch(rows))
        results: dict[str, Any] = {}
        with warnings.catch_warnings(action="ignore"):  # Some metrics warn about constant predictions.
            for metric in self.metrics():
                if isinstance(metric, TorchMetric):
                    metric.update(*metric_inputs)
                    results |= metric.compute(torch.as_tensor)
        return {name: value for name, value in results.items() if isinstance(value, float)}


def _find_final_activation(outputs: Tensor) -> str | None:
    """Return "softmax" or "sigmoid" if the autograd graph shows that `outputs` are its results."""
    node = outputs.grad_fn
    while node and node.name().startswith(_LAYOUT_OPERATIONS):
        node = node.next_functions[0][0]
    return {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}.get(node.name() if node else "")


def get_targets(batch: Batch) -> Tensor:
    """Return the batch's target tensor. Raise `InputError` if it is missing or is not a tensor."""
    targets = batch.get("target")
    if targets is None:
        targets = next((batch[key] for key in TARGET_KEYS if key in batch), None)
    if isinstance(targets, Tensor):
        return targets
    if isinstance(targets, list) and isinstance(targets[0], Tensor):
        shapes = dict.fromkeys(tuple(getattr(target, "shape", ())) for target in targets)
        raise InputError(
            f"The samples' targets differ in shape: {format_truncated_list(shapes)}. Set `data.collate: pad`."
        )
    requirement = "Each sample's `target` must be a number or an array"
    if not targets:
        raise InputError(f"{requirement}, but the samples have no target, only {format_truncated_list(batch)}.")
    raise InputError(f"{requirement}, not {next(iter(targets))!r}. Encode each class as its index.")


def get_targets_like(outputs: Tensor, batch: Batch) -> Tensor:
    """Return the targets in the shape of `outputs`. Broadcasting (n, 1) with (n,) would compare all pairs of rows."""
    targets = get_targets(batch)
    if "mix" in batch:
        mix_fraction = reshape_for_row_broadcast(batch["mix"]["share"], targets)
        targets = (1 - mix_fraction) * targets + mix_fraction * batch["mix"]["target"]
    is_flattened = outputs.ndim == 2 and targets.numel() == outputs.numel()
    if targets.squeeze().shape != outputs.squeeze().shape and not is_flattened:
        output_shape = tuple(outputs.shape[1:]) or (1,)
        target_shape = tuple(targets.shape[1:]) or (1,)
        raise InputError(
            f"The model's output has shape {output_shape} per sample, but the target has shape {target_shape}."
        )
    return targets.reshape(outputs.shape)


def flatten_rows(values: Tensor) -> Tensor:
    return values.reshape(values.shape[0], -1)


def to_full_precision(outputs: Tensor) -> Tensor:
    return outputs if outputs.dtype in (torch.float32, torch.float64) else outputs.float()


def build_probability_columns(labels: list[Any], probabilities: Tensor) -> dict[str, list[Any]]:
    return {f"probability_{label}": round_probabilities(probabilities[:, index]) for index, label in enumerate(labels)}


def round_probabilities(probabilities: Tensor) -> list[Any]:
    return probabilities.double().round(decimals=8).tolist()
