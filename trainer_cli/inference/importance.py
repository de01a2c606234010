"""Permutation importance: how much the loss increases when one column's values are shuffled."""

from dataclasses import replace
from typing import Any

import torch

from trainer_cli.data.batch import Batch, count_rows, map_tensors, select_rows
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.utils.randomness import generate_permutation

_MIN_ROW_COUNT = 500
_MAX_ROW_COUNT = 5000
_ROW_COUNT_WITH_BACKBONE = 300
_TOTAL_ROW_BUDGET = 400_000  # Over all columns and repeats.
_MAX_REPEAT_COUNT = 5
_BATCH_SIZE = 1024


def compute_column_importance(model: LoadedModel, loader: IndexedLoader | StreamLoader) -> dict[str, float]:
    """Return each column's increase in loss as a fraction of the baseline's loss, in descending order.

    For regression, that is the decrease in R². Raise `InputError` if the data has no columns, or the task is custom.
    """
    forward_pass = model.model_context.forward_pass
    spec = model.model_context.data.spec
    extra_inputs = {} if spec.is_single_image_input else spec.get_extra_inputs()
    column_ranges = _get_column_ranges(spec) | {column: range(0) for column, _ in extra_inputs.values()}
    if not column_ranges or spec.text_context_columns:
        input_shapes = {tensor.name: tensor.shape for tensor in spec.tensors}
        raise InputError(f"Column importance needs a table or a feature vector per sample; got inputs {input_shapes}.")
    has_backbone = any(input_type != "ngrams" for _, input_type in extra_inputs.values())
    row_limit = max(_MIN_ROW_COUNT, min(_MAX_ROW_COUNT, _TOTAL_ROW_BUDGET // len(column_ranges)))
    batch, row_count = _sample_batch(loader, _ROW_COUNT_WITH_BACKBONE if has_backbone else row_limit)
    forward_pass.task.record_output_shape(model.compute_outputs(select_rows(batch, slice(2))))
    evaluator = forward_pass.task.build_evaluator()
    if evaluator is None:
        raise InputError(
            "Column importance needs a built-in classification, multi-label or regression task; "
            f"got {type(forward_pass.task).__name__}."
        )
    predictions = _compute_predictions(model, batch)
    postprocessing = forward_pass.context.postprocessing or evaluator.fit_postprocessing(predictions)

    def compute_loss(predictions: Predictions) -> float:
        outputs = evaluator.postprocess_outputs(predictions.outputs, postprocessing)
        return predictions.compute_weighted_mean(evaluator.compute_row_losses(predictions, outputs)).item()

    original_loss = compute_loss(predictions)
    baseline_row_losses = evaluator.compute_row_losses(predictions, evaluator.predict_baseline(predictions)[1])
    baseline_loss = predictions.compute_weighted_mean(baseline_row_losses).item()
    max_repeat_count = 1 if has_backbone else _MAX_REPEAT_COUNT
    repeat_count = max(1, min(max_repeat_count, _TOTAL_ROW_BUDGET // (row_count * len(column_ranges))))
    importance = {}
    for column, feature_range in column_ranges.items():
        extra_keys = [key for key, (source_column, _) in extra_inputs.items() if source_column == column]
        total_increase = 0.0
        for repeat_index in range(repeat_count):
            permutation = generate_permutation(row_count, "shuffle", repeat_index)
            inputs = _shuffle_column(batch["input"], permutation, feature_range, extra_keys)
            total_increase += compute_loss(_compute_predictions(model, batch | {"input": inputs})) - original_loss
        importance[column] = total_increase / repeat_count / (baseline_loss or 1.0)
    return dict(sorted(importance.items(), key=lambda item: -item[1]))


def _get_column_ranges(spec: DataSpec) -> dict[str, range]:
    """Return each column's indices in the input vector. The columns of an array are named by their index."""
    column_ranges = spec.get_column_ranges()
    if column_ranges or len(spec.tensors) != 1 or len(spec.tensors[0].shape) != 2:
        return column_ranges
    return {str(index): range(index, index + 1) for index in range(spec.tensors[0].shape[1] or 0)}


def _sample_batch(loader: IndexedLoader | StreamLoader, row_limit: int) -> tuple[Batch, int]:
    if isinstance(loader, StreamLoader):
        loader = loader.create_prefix_loader(_MAX_ROW_COUNT)
    row_count = min(loader.sample_count, row_limit)
    indices = generate_permutation(loader.sample_count, "importance")[:row_count].sort().values
    sample_loader = replace(loader, rows=loader.get_row_indices()[indices]).create_sequential_loader(row_count)
    return next(sample_loader.iterate_batches()), row_count


def _shuffle_column(inputs: Any, permutation: torch.Tensor, feature_range: range, extra_keys: list[str]) -> Any:
    inputs = map_tensors(torch.clone, inputs)
    if not feature_range:
        return inputs | {key: inputs[key][permutation] for key in extra_keys}
    features = inputs if isinstance(inputs, torch.Tensor) else inputs["inputs"]
    feature_slice = slice(feature_range.start, feature_range.stop)
    features[:, feature_slice] = features[permutation, feature_slice]
    return inputs


def _compute_predictions(model: LoadedModel, batch: Batch) -> Predictions:
    task = model.model_context.forward_pass.task
    predictions = []
    for start in range(0, count_rows(batch), _BATCH_SIZE):
        chunk = map_tensors(torch.clone, select_rows(batch, slice(start, start + _BATCH_SIZE)))
        predictions.append(task.collect_predictions(model.compute_outputs(chunk), chunk, 0))
    return Predictions.concatenate(predictions)
