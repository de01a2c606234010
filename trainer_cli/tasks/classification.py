"""The `classification` task."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import Component, LossOption, MetricOption
from trainer_cli.data.batch import SAMPLE_WEIGHT_KEY, Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET, ClassLabels, build_target_sum_error
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import Losses
from trainer_cli.tasks.class_statistics import find_binary_classes, get_class_labels, get_training_counts
from trainer_cli.tasks.class_targets import blend_targets, to_class_targets
from trainer_cli.tasks.metrics.base import Metric
from trainer_cli.tasks.metrics.classification import ClassificationEvaluator
from trainer_cli.tasks.metrics.confusion import (
    PER_CLASS_METRIC_NAMES,
    StreamingClassificationMetric,
    qualify_metric_names,
)
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
from trainer_cli.tasks.metrics.postprocessing import Threshold
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.model_call import extract_model_loss
from trainer_cli.tasks.supervised import (
    MAX_COLLECTED_OUTPUT_VALUES,
    SupervisedTask,
    build_probability_columns,
    flatten_rows,
    get_targets,
    round_probabilities,
    to_full_precision,
)
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_COUNT_METRIC_NAMES = (
    "accuracy",
    *(f"{name}{suffix}" for name in PER_CLASS_METRIC_NAMES for suffix in ("", "_macro", "_micro")),
)
CLASSIFICATION_METRIC_NAMES = (
    *_COUNT_METRIC_NAMES,
    "auc",
    "auc_macro",
    "average_precision",
    "average_precision_macro",
    "log_loss",
    "brier",
)
_BINARY_LOSS_SUFFIXES = ("binary_cross_entropy", "BCEWithLogitsLoss", "BCELoss")
_PLACEHOLDER_CLASS_COUNT = 1000  # Used until the count is known. It is large enough to validate any metric's options.


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Classification(SupervisedTask):
    """The model returns a logit for each class, or one logit for two classes. Metrics: `accuracy`, and `metrics`.

    With two classes, `auc` and `average_precision` are computed for the class `positive`.
    With a class for each position, `class_axis: -1` means that the class axis comes last, as from an LSTM.
    """

    target_kind = "classes"
    default_loss = "cross_entropy"
    built_in_metric_names = CLASSIFICATION_METRIC_NAMES

    not_saved = ("_output_size", "_is_aligned_with_targets", "_has_positions")
    _output_size: int | None = None  # The model may have outputs for more classes than the data has.
    _is_aligned_with_targets = True
    _has_positions = False

    def __init__(
        self,
        data_spec: DataSpec,
        loss: LossOption | None = None,
        metrics: list[MetricOption] | None = None,
        class_axis: Literal[1, -1] | None = None,
        positive: str | None = None,
        threshold: Threshold | None = None,
        calibrate: bool = True,
    ) -> None:
        super().__init__(data_spec, loss, metrics)
        self.class_axis = class_axis
        self.positive = positive
        self.threshold = threshold
        self.calibrate = calibrate
        self.is_binary_loss = isinstance(self.criterion, nn.BCEWithLogitsLoss | nn.BCELoss)
        self._ignore_index = getattr(self.criterion, "ignore_index", IGNORED_TARGET)
        encoder = data_spec.get_target_encoder(ClassLabels)
        may_ignore_targets = encoder is None or encoder.has_ignored or self._ignore_index != IGNORED_TARGET
        # The data may mark ignored targets with values other than the criterion's `ignore_index`.
        self._other_ignored_values: set[int] = set()
        if may_ignore_targets:
            encoder_ignored_value = (encoder.ignored_value if encoder else None) or IGNORED_TARGET
            self._other_ignored_values = {IGNORED_TARGET, encoder_ignored_value} - {self._ignore_index}
        has_class_weights = getattr(self.criterion, "weight", None) is not None
        self._counts_every_sample = not (has_class_weights or may_ignore_targets)

    @classmethod
    def select_target_kind(cls, config: Component, source: Source, is_model_sized_by_data: bool) -> TargetKind:
        """Return the target encoding for `source`, which is multi-label if no other encoding is valid."""
        if cls is not Classification:
            return cls.target_kind
        loss_option = config.options.get("loss")
        loss_config = loss_option if isinstance(loss_option, dict) else {}
        has_binary_loss = loss_config.get("type", "").endswith(_BINARY_LOSS_SUFFIXES)
        # For a user-defined model, a row of zeros and ones may also be one class for each position.
        is_unambiguous = has_binary_loss or (not loss_config and is_model_sized_by_data) or source.is_table
        return "tags" if is_unambiguous and source.has_multi_label_targets(has_binary_loss) else cls.target_kind

    @classmethod
    def resolve_config(cls, config: Component, data_spec: DataSpec, inferred_type: str | None) -> Component:
        """Return the config of the task inferred from the data and the model, which replaces this default."""
        if cls is not Classification:
            return config
        is_customized = any(config.options.get(name) for name in ("loss", "metrics", "class_axis"))
        if inferred_type and not is_customized:
            return Component(type=inferred_type)
        if data_spec.tags:
            options = {name: value for name, value in config.options.items() if name not in ("class_axis", "positive")}
            return Component(type="multi_label", **options)
        return config

    def check_outputs(self, outputs: Any) -> None:
        super().check_outputs(outputs)
        output_size = self._arrange_logits(outputs).shape[1]
        class_count = len(self.spec.classes or [])
        if output_size < class_count:
            raise InputError(f"data.train has {class_count} classes, but the model has outputs for only {output_size}.")
        if self.is_binary_loss and output_size > 2:
            raise InputError(
                f"task.loss is a binary loss ({type(self.criterion).__name__}), "
                f"but the model has outputs for {output_size} classes. "
                "Use cross_entropy, or a custom task."
            )
        has_binary_option = self.threshold is not None or self.positive
        if has_binary_option and not find_binary_classes(self.spec, output_size, self.positive):
            raise InputError(
                f"task.threshold={self.threshold} and task.positive={self.positive!r} require two classes or "
                f"multi-label targets, but the model has outputs for {output_size} classes."
            )
        row_level_names = [name for name in self.requested_metric_names if name not in _COUNT_METRIC_NAMES]
        if self.threshold is not None:
            row_level_names.append("threshold")
        if row_level_names and (outputs.ndim > 2 or not self.uses_built_in_methods("for_metrics", "decode")):
            raise InputError(
                f"task: `{row_level_names[0]}` requires one class per sample, and the built-in `decode` and "
                f"`for_metrics`. The task is {type(self).__name__}, and the outputs have shape {tuple(outputs.shape)}."
            )

    def record_output_shape(self, outputs: Any) -> None:
        if not isinstance(outputs, Tensor):
            return
        self._output_size = self._arrange_logits(outputs).shape[1]
        self._has_positions = outputs.ndim > 2
        # A model that computes its own loss may shift its positions relative to the targets.
        self._is_aligned_with_targets = (
            not self._has_positions or self.class_axis is not None or extract_model_loss(outputs) is None
        )

    def loss(self, outputs: Tensor, batch: Batch) -> Losses:
        model_loss = self.get_model_loss(outputs, batch)
        if model_loss is not None:
            return model_loss
        logits = self._arrange_logits(outputs)
        targets = self._get_class_targets(batch)
        if "mix" in batch:
            targets = blend_targets(targets, batch["mix"], logits.shape[1])
        if logits.shape[2:] == (1,) and targets.ndim == 1:  # Every sequence in this batch has a single position.
            logits = logits[:, :, 0]
        if not self.is_binary_loss:
            return self.compute_mean_loss(logits, targets, batch)
        positive_targets = targets[:, 1] if targets.is_floating_point() else targets
        return self.compute_mean_loss(logits[:, 1] - logits[:, 0], positive_targets.to(logits.dtype), batch)

    def weight(self, batch: Batch) -> float | Tensor:
        raw_targets = get_targets(batch)
        sample_weights = batch.get(SAMPLE_WEIGHT_KEY)
        if self._counts_every_sample and raw_targets.ndim == 1 and sample_weights is None:
            return raw_targets.shape[0]
        targets = self._get_class_targets(batch)
        if self.is_binary_loss or targets.is_floating_point() or "mix" in batch:
            return super().weight(batch)
        is_counted = targets != self._ignore_index
        class_weights = getattr(self.criterion, "weight", None)
        target_weights = is_counted if class_weights is None else class_weights[targets * is_counted] * is_counted
        if sample_weights is None:
            return target_weights.sum()
        return flatten_rows(target_weights).float().mean(1) @ sample_weights.flatten().float()

    def is_weight_row_count(self, batch: Batch) -> bool:
        is_unweighted = self._counts_every_sample and get_targets(batch).ndim == 1 and SAMPLE_WEIGHT_KEY not in batch
        return type(self).weight is Classification.weight and is_unweighted

    def build_evaluator(self) -> SplitEvaluator | None:
        class_count = self._get_class_count()
        fits_in_memory = class_count * (self._context.sample_count or 0) <= MAX_COLLECTED_OUTPUT_VALUES
        has_only_count_metrics = set(self.requested_metric_names) <= set(_COUNT_METRIC_NAMES)
        is_required = class_count == 2 or self.threshold is not None or not has_only_count_metrics
        has_one_class_per_row = self._is_aligned_with_targets and not self._has_positions
        is_supported = has_one_class_per_row and self.uses_built_in_methods("for_metrics", "decode")
        if not (is_supported and (fits_in_memory or is_required)):
            return None
        return self.attach_baseline_metrics(self._create_evaluator(class_count))

    def collect_predictions(self, outputs: Tensor, batch: Batch, first_id: int) -> Predictions:
        rows = Predictions.from_batch(self.compute_logits(outputs), self._get_hard_targets(batch), batch, first_id)
        return rows if self._counts_every_sample else rows[rows.targets != self._ignore_index]

    def metrics(self) -> list[Metric]:
        if not self._is_aligned_with_targets:
            return self.build_extra_metrics()
        class_count = self._get_class_count()
        torchmetrics_task = "binary" if class_count == 2 else "multiclass"
        extra_metrics = self.build_extra_metrics(task=torchmetrics_task, num_classes=class_count)
        binary_classes = find_binary_classes(self.spec, class_count, self.positive)
        if binary_classes and class_count == 2:
            for metric in extra_metrics:
                metric.positive_index = binary_classes.positive  # type: ignore[attr-defined]
        if self.build_evaluator():
            return extra_metrics
        training_counts = get_training_counts(self.spec, class_count)
        count_metric = StreamingClassificationMetric(
            get_class_labels(self.spec, class_count),
            self.get_count_metric_names(bool(binary_classes)),
            positive_index=binary_classes.positive if binary_classes else None,
            majority_index=None if training_counts is None else int(training_counts.argmax()),
            ignore_index=self._ignore_index,
        )
        return [count_metric, *extra_metrics]

    def get_count_metric_names(self, has_positive: bool) -> list[str]:
        """Return the names of the metrics to compute from confusion counts when there is no evaluator."""
        return qualify_metric_names(["accuracy", *self.requested_metric_names], has_positive)

    def for_metrics(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        targets = self._get_hard_targets(batch).flatten()
        logits = self.compute_logits(outputs).movedim(1, -1).flatten(0, -2)
        if self._context.postprocessing:
            evaluator = self._create_evaluator(logits.shape[1])
            logits = evaluator.calibrate_logits(logits, self.postprocessing).to(logits.dtype)
        probabilities = logits.softmax(1)
        # Boolean indexing synchronizes with the device. The built-in metric skips ignored targets without it.
        has_only_built_in_metrics = not self.extra_metric_configs and self.uses_built_in_methods(
            "metrics", "for_metrics"
        )
        if self._counts_every_sample or has_only_built_in_metrics:
            return probabilities, targets
        is_counted = targets != self._ignore_index
        return probabilities[is_counted], targets[is_counted]

    def decode(self, outputs: Tensor, probabilities: bool = False) -> dict[str, list[Any]]:
        logits = self.compute_logits(outputs)
        evaluator = self._create_evaluator(logits.shape[1])
        class_indices, class_probabilities = evaluator.postprocess_outputs(logits, self.postprocessing)
        assert class_probabilities is not None
        columns = {
            "prediction": evaluator.decode_values(class_indices) if class_indices.ndim == 1 else class_indices.tolist(),
            "confidence": round_probabilities(class_probabilities.gather(1, class_indices[:, None])[:, 0]),
        }
        if probabilities:
            columns |= build_probability_columns(evaluator.labels, class_probabilities)
        return columns

    def compute_logits(self, outputs: Tensor) -> Tensor:
        """Return logits whose softmax over axis 1 is the class probabilities."""
        values = self._arrange_logits(outputs)
        if isinstance(self.criterion, nn.BCELoss):  # The model returns a probability, not a logit.
            return torch.stack([1 - values[:, 1], values[:, 1]], 1).clamp(min=1e-30).log()
        return values

    def _arrange_logits(self, outputs: Tensor) -> Tensor:
        """Return `outputs` in full precision, with at least two classes on axis 1, as torch's losses expect."""
        if outputs.ndim == 1:
            outputs = outputs[:, None]
        elif self.class_axis == -1:
            outputs = outputs.movedim(-1, 1)
        outputs = to_full_precision(outputs)
        # One logit means two classes. Cross-entropy over a single class would always be zero.
        return outputs if outputs.shape[1] > 1 else torch.cat([torch.zeros_like(outputs), outputs], 1)

    def _get_class_targets(self, batch: Batch) -> Tensor:
        """Return class indices, with the criterion's `ignore_index` for ignored targets, or class probabilities."""
        targets = to_class_targets(get_targets(batch))
        if targets.dtype == torch.int64:
            for ignored_value in self._other_ignored_values:
                targets = targets.where(targets != ignored_value, self._ignore_index)
        return targets

    def _get_hard_targets(self, batch: Batch) -> Tensor:
        targets = self._get_class_targets(batch)
        if not targets.is_floating_point():
            return targets
        sums = targets.sum(1)
        if (is_invalid := (sums - 1).abs() > 0.02).any():
            raise build_target_sum_error(sums[is_invalid][0].item())
        return targets.argmax(1)

    def _get_class_weights(self) -> Tensor | None:
        if not self.is_binary_loss:
            return getattr(self.criterion, "weight", None)
        positive_weight = getattr(self.criterion, "pos_weight", None)
        return None if positive_weight is None else nn.functional.pad(positive_weight.flatten(), (1, 0), value=1)

    def _get_class_count(self) -> int:
        return self._output_size or max(len(self.spec.classes or []) or _PLACEHOLDER_CLASS_COUNT, 2)

    def _create_evaluator(self, class_count: int) -> ClassificationEvaluator:
        binary_classes = find_binary_classes(self.spec, class_count, self.positive)
        training_counts = get_training_counts(self.spec, class_count)
        metric_names = ["accuracy"]
        if binary_classes:
            metric_names += ["auc", "average_precision"]
        if self.threshold is not None:
            metric_names += PER_CLASS_METRIC_NAMES
        return ClassificationEvaluator(
            get_class_labels(self.spec, class_count),
            qualify_metric_names([*metric_names, *self.requested_metric_names], bool(binary_classes)),
            binary_classes=binary_classes,
            training_counts=training_counts,
            log_prior_shift=self._compute_log_prior_shift(class_count, training_counts),
            threshold=self.threshold,
            calibrate=self.calibrate,
        )

    def _compute_log_prior_shift(self, class_count: int, training_counts: Tensor | None) -> Tensor | None:
        """Return each class's log prior shift from class weights or resampling, up to a constant."""
        is_resampled = self._context.is_resampled
        if self.is_binary_loss:
            is_shifted = getattr(self.criterion, "pos_weight", None) is not None or is_resampled
            return torch.tensor([0.0, 1.0], dtype=torch.float64) if is_shifted else None
        class_weights = getattr(self.criterion, "weight", None)
        if isinstance(class_weights, Tensor) and class_weights.shape == (class_count,):
            return class_weights.cpu().double().clamp(min=1e-6).log()
        if is_resampled and class_count == 2:
            return torch.tensor([0.0, 1.0], dtype=torch.float64)
        if is_resampled and training_counts is not None:
            return -training_counts.clamp(min=0.5).log()
        return None
