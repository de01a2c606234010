"""The `multi_label` task."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import LossOption, MetricOption
from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.multi_label import MultiLabelEncoder
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import Losses
from trainer_cli.tasks.classification import CLASSIFICATION_METRIC_NAMES
from trainer_cli.tasks.metrics.base import Metric
from trainer_cli.tasks.metrics.confusion import qualify_metric_names
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
from trainer_cli.tasks.metrics.multi_label import MultiLabelEvaluator
from trainer_cli.tasks.metrics.postprocessing import Threshold
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.supervised import (
    SupervisedTask,
    build_probability_columns,
    flatten_rows,
    get_targets_like,
    to_full_precision,
)
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class MultiLabel(SupervisedTask):
    """The model returns a logit for each label, and a sample has any number of them. Metrics: `f1_micro`, `f1_macro`.

    `accuracy` is the fraction of samples whose labels are all correct.
    """

    target_kind = "tags"
    default_loss = "binary_cross_entropy"
    built_in_metric_names = CLASSIFICATION_METRIC_NAMES

    not_saved = ("_output_size",)
    _output_size: int | None = None

    def __init__(
        self,
        data_spec: DataSpec,
        loss: LossOption | None = None,
        metrics: list[MetricOption] | None = None,
        threshold: Threshold | None = None,
        calibrate: bool = True,
    ) -> None:
        super().__init__(data_spec, loss, metrics)
        if isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss):
            raise InputError(
                f"the loss {type(self.criterion).__name__} requires exactly one class per sample. "
                "For multi-label targets, set task.loss=binary_cross_entropy."
            )
        self.threshold = threshold
        self.calibrate = calibrate
        self.encoder = data_spec.get_target_encoder(MultiLabelEncoder) or MultiLabelEncoder(tags=[])

    def record_output_shape(self, outputs: Any) -> None:
        if isinstance(outputs, Tensor):
            self._output_size = flatten_rows(outputs).shape[1]

    def loss(self, outputs: Tensor, batch: Batch) -> Losses:
        model_loss = self.get_model_loss(outputs, batch)
        if model_loss is not None:
            return model_loss
        outputs = to_full_precision(outputs)
        return self.compute_mean_loss(outputs, get_targets_like(outputs, batch).to(outputs.dtype), batch)

    def build_evaluator(self) -> SplitEvaluator:
        return self.attach_baseline_metrics(self._create_evaluator(self._output_size or len(self.encoder.tags) or 2))

    def _get_class_weights(self) -> Tensor | None:
        positive_weights = getattr(self.criterion, "pos_weight", None)
        return None if positive_weights is None else positive_weights.flatten()

    def _create_evaluator(self, label_count: int) -> MultiLabelEvaluator:
        positive_weights = getattr(self.criterion, "pos_weight", None)
        if positive_weights is None and self._context.is_resampled:
            positive_weights = torch.full((label_count,), 2.0)
        log_prior_shift = None
        if positive_weights is not None:
            log_prior_shift = positive_weights.cpu().double().clamp(min=1e-6).log().flatten().expand(label_count)
        frequencies = self.encoder.frequencies
        metric_names = ["f1_micro", "f1_macro", "accuracy", *self.requested_metric_names]
        return MultiLabelEvaluator(
            self.encoder.tags or list(range(label_count)),
            qualify_metric_names(metric_names, has_positive=False),
            training_frequencies=torch.tensor(frequencies, dtype=torch.float64) if frequencies else None,
            log_prior_shift=log_prior_shift,
            threshold=self.threshold,
            calibrate=self.calibrate,
        )

    def collect_predictions(self, outputs: Tensor, batch: Batch, first_id: int) -> Predictions:
        targets = flatten_rows(get_targets_like(outputs, batch)).float()
        if targets.min() < 0 or targets.max() > 1:
            raise InputError(
                "A multi-label target must have 1 for each label of the sample and 0 for the others, "
                f"but the targets range from {targets.min():g} to {targets.max():g}."
            )
        return Predictions.from_batch(self.compute_logits(outputs), targets, batch, first_id)

    def metrics(self) -> list[Metric]:
        label_count = self._output_size or max(len(self.encoder.tags), 2)
        return self.build_extra_metrics(task="multilabel", num_labels=label_count)

    def for_metrics(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = self.compute_logits(outputs)
        probabilities = self._create_evaluator(logits.shape[1]).compute_probabilities(logits, self.postprocessing)
        return probabilities.float(), (flatten_rows(get_targets_like(outputs, batch)) > 0.5).long()

    def decode(self, outputs: Tensor, probabilities: bool = False) -> dict[str, list[Any]]:
        logits = self.compute_logits(outputs)
        evaluator = self._create_evaluator(logits.shape[1])
        is_predicted, label_probabilities = evaluator.postprocess_outputs(logits, self.postprocessing)
        assert label_probabilities is not None
        columns = {"prediction": evaluator.decode_values(is_predicted)}
        if probabilities:
            columns |= build_probability_columns(evaluator.labels, label_probabilities)
        return columns

    def compute_logits(self, outputs: Tensor) -> Tensor:
        """Return logits of the shape (samples, labels), whose sigmoid is each label's probability."""
        values = flatten_rows(to_full_precision(outputs))
        return values.logit(1e-7) if isinstance(self.criterion, nn.BCELoss) else values
