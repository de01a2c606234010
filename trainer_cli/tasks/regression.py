"""The `regression` task."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import LossOption, MetricOption
from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import MAX_SEPARATE_TARGETS, NumberTarget
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.registry import resolve_component
from trainer_cli.tasks.base import Losses
from trainer_cli.tasks.losses import build_huber_loss
from trainer_cli.tasks.metrics.base import Metric
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.metrics.regression import RegressionEvaluator, StreamingRegressionMetric
from trainer_cli.tasks.supervised import SupervisedTask, flatten_rows, get_targets_like, to_full_precision
from trainer_cli.tasks.target_transform import TargetTransform, infer_link
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Regression(SupervisedTask):
    """The model returns numbers. Metrics, in the target's original units: `mae`, `rmse`, `r2`, and `metrics`.

    With `target_transform: log` the model learns the target's logarithm, which suits skewed targets such as prices.
    """

    target_kind = "numbers"
    default_loss = "mse"
    built_in_metric_names = ("mae", "rmse", "r2", "mse")
    fixed_options = ("target_transform",)

    not_saved = ("_output_size",)
    _output_size: int | None = None

    def __init__(
        self,
        data_spec: DataSpec,
        loss: LossOption | None = None,
        metrics: list[MetricOption] | None = None,
        target_transform: Literal["log"] | None = None,
    ) -> None:
        super().__init__(data_spec, loss, metrics)
        self.target = data_spec.get_target_encoder(NumberTarget) or NumberTarget()
        # The built-in losses receive scaled targets. Any other loss receives targets in their original units.
        is_built_in_huber = loss is not None and resolve_component("loss", loss.type) is build_huber_loss
        self.scales_loss = type(self.criterion) in (nn.MSELoss, nn.L1Loss) or is_built_in_huber
        self._link = "identity" if self.scales_loss else infer_link(self.criterion, self.target.size)
        self.transform = self._build_log_transform() if target_transform else self._build_default_transform()

    def _build_default_transform(self) -> TargetTransform:
        target = self.target
        if self._link == "log":  # With this offset, an output of 0 predicts the training mean.
            if target.is_scaled and target.training_mean and min(target.training_mean) > 0:
                return TargetTransform([math.log(mean) for mean in target.training_mean], link="log")
            return TargetTransform(link="log")
        if self._link == "logit":
            return TargetTransform(link="logit")
        if isinstance(self.criterion, nn.BCELoss):
            return TargetTransform()
        return TargetTransform(target.mean, target.std)

    def _build_log_transform(self) -> TargetTransform:
        if self._link != "identity":
            raise InputError(
                f"target_transform=log cannot be combined with the loss {type(self.criterion).__name__}, which "
                f"applies a {self._link} link itself. Remove `target_transform`."
            )
        log_scale = self.target.log_scale
        if log_scale is None:
            raise InputError(
                "target_transform=log requires a table or arrays whose targets are all 0 or more, but "
                f"'{next(iter(self.spec.targets), 'target')}' has negative values or comes from another type of source."
            )
        return TargetTransform(log_scale.mean, log_scale.std, "log", log_scale.shift, has_log_errors=True)

    def get_target_transform(self) -> TargetTransform:
        return self.transform

    def record_output_shape(self, outputs: Any) -> None:
        if isinstance(outputs, Tensor):
            self._output_size = math.prod(outputs.shape[1:])

    def loss(self, outputs: Tensor, batch: Batch) -> Losses:
        model_loss = self.get_model_loss(outputs, batch)
        if model_loss is not None:
            return model_loss
        targets = get_targets_like(outputs, batch)
        outputs = to_full_precision(outputs)
        transform = self.transform
        if not transform.is_identity:
            if self.scales_loss:
                targets = transform.convert_to_outputs(flatten_rows(targets)).view_as(outputs)
            elif self._link == "identity":
                outputs = transform.convert_to_targets(flatten_rows(outputs)).view_as(outputs)
            else:
                outputs = transform.unscale_outputs(flatten_rows(outputs)).view_as(outputs)
        return self.compute_mean_loss(outputs, targets.to(outputs.dtype), batch)

    def compute_reported_loss(self, loss: Tensor, outputs: Tensor, batch: Batch) -> Tensor:
        # Several targets have no common unit, and the one with the largest scale would dominate.
        has_single_scale = not isinstance(self.transform.std, list)
        if self.scales_loss and has_single_scale and not self.transform.is_identity:
            return self.compute_mean_loss(*self.for_metrics(outputs, batch), batch)
        return loss

    def build_evaluator(self) -> SplitEvaluator | None:
        output_size = self._output_size or self.target.size
        if output_size > MAX_SEPARATE_TARGETS or not self.uses_built_in_methods("for_metrics", "decode"):
            return None
        return self.attach_baseline_metrics(self._create_evaluator(output_size))

    def _create_evaluator(self, output_size: int) -> RegressionEvaluator:
        if self.target.names:
            target_names = self.target.names
        elif output_size > 1:
            target_names = [str(index) for index in range(output_size)]
        else:
            target_names = [next(iter(self.spec.targets), "target")]
        training_mean = None
        if self.target.training_mean:
            training_mean = torch.tensor(self.target.training_mean, dtype=torch.float64).expand(output_size)
        is_non_negative = self.target.log_scale is not None
        metric_names = self._get_metric_names()
        return RegressionEvaluator(self.transform, metric_names, target_names, training_mean, is_non_negative)

    def _get_metric_names(self) -> list[str]:
        return ["mae", "rmse", "r2", *self.requested_metric_names]

    def collect_predictions(self, outputs: Tensor, batch: Batch, first_id: int) -> Predictions:
        targets = flatten_rows(get_targets_like(outputs, batch)).double()
        return Predictions.from_batch(flatten_rows(to_full_precision(outputs)), targets, batch, first_id)

    def metrics(self) -> list[Metric]:
        if self.build_evaluator():
            return self.build_extra_metrics()
        streaming_metric = StreamingRegressionMetric(self._get_metric_names(), self.target.training_mean or [0.0])
        return [streaming_metric, *self.build_extra_metrics()]

    def for_metrics(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        targets = flatten_rows(get_targets_like(outputs, batch)).double().squeeze(1)
        return self._to_target_units(outputs), targets

    def decode(self, outputs: Tensor, probabilities: bool = False) -> dict[str, list[Any]]:
        return {"prediction": self._to_target_units(outputs).tolist()}

    def predict_interval(self, outputs: Tensor, level: float) -> dict[str, list[Any]]:
        """Return the columns `lower` and `upper` of intervals that cover the fraction `level` of targets."""
        outputs = flatten_rows(outputs.detach())
        lower_bounds, upper_bounds = self._create_evaluator(outputs.shape[1]).compute_interval(
            outputs, self.postprocessing, level
        )
        return {"lower": lower_bounds.squeeze(1).tolist(), "upper": upper_bounds.squeeze(1).tolist()}

    def _to_target_units(self, outputs: Tensor) -> Tensor:
        return self.transform.convert_to_targets(flatten_rows(outputs.detach()).double()).squeeze(1)
