"""Per-row explanations: the Shapley value of each column, relative to a row of typical training values."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.data.rows import ArrayRows
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.prediction.writers import Columns
from trainer_cli.inference.session import get_inference_batch_size
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
from trainer_cli.tasks.metrics.postprocessing import PostprocessedOutputs
from trainer_cli.tasks.supervised import flatten_rows
from trainer_cli.utils.randomness import generate_permutation, mix_bits

_MAX_EXACT_COLUMNS = 7
_SAMPLED_COALITION_BUDGET = 160  # For each row. A wide table exceeds it, with one pair of permutations.
_COALITIONS_PER_CHUNK = 2**18
_MAX_FORWARD_ROWS = 512
_SIGNIFICANT_DIGITS = 9
_TABLE_INPUT_KEY = "inputs"  # The key of the feature vector, if `input` also has text or image tensors.


@dataclass(frozen=True)
class Coalitions:
    """Subsets of columns. A column's Shapley value is a weighted sum of differences between pairs of their values."""

    masks: np.ndarray  # Boolean, with the shape (coalitions, columns). The first coalition is empty.
    indices_with: np.ndarray  # With the shape (columns, pairs), the coalitions that include the column.
    indices_without: np.ndarray  # The same coalitions without it.
    weights: np.ndarray  # For each pair.

    @classmethod
    def enumerate_subsets(cls, column_count: int) -> Self:
        """Return every subset, for exact Shapley values."""
        indices = np.arange(2**column_count)
        bits = 1 << np.arange(column_count)
        masks = indices[:, None] & bits > 0
        indices_without = np.stack([indices[~mask] for mask in masks.T])
        sizes = masks[indices_without[0]].sum(1)
        weights = np.array([1 / (column_count * math.comb(column_count - 1, size)) for size in sizes])
        return cls(masks, indices_without | bits[:, None], indices_without, weights)

    @classmethod
    def sample_permutations(cls, column_count: int, pair_count: int) -> Self:
        """Return the prefixes of seeded permutations and of their reverses. Pairwise interactions are then exact."""
        forward_ranks = np.stack(
            [generate_permutation(column_count, "contributions", index).numpy() for index in range(pair_count)]
        )
        ranks = np.concatenate([forward_ranks, column_count - 1 - forward_ranks])
        masks = ranks[:, None] < np.arange(column_count + 1)[:, None]
        indices_without = ranks.T + (column_count + 1) * np.arange(len(ranks))
        weights = np.full(len(ranks), 1 / len(ranks))
        return cls(masks.reshape(-1, column_count), indices_without + 1, indices_without, weights)

    def compute_shapley_values(self, values: np.ndarray) -> np.ndarray:
        """Map the coalitions' `values`, of the shape (rows, coalitions, outputs), to (rows, columns, outputs)."""
        return np.einsum("rcpo,p->rco", values[:, self.indices_with] - values[:, self.indices_without], self.weights)


class ContributionExplainer:
    """Attributes a table model's predictions to its columns. A row's result does not depend on the other rows.

    The constructor raises `InputError` unless the model reads table columns and has a built-in task.
    """

    def __init__(self, model: LoadedModel) -> None:
        context = model.model_context
        spec = context.data.spec
        self._model = model
        self._task: Any = context.forward_pass.task
        self.column_names = spec.get_used_columns()
        if not self.column_names or spec.is_single_image_input or spec.text_context_columns:
            raise InputError(
                f"--explain needs a model whose inputs are the columns of a table, but {model.name} has the inputs "
                f"{[tensor.name for tensor in spec.tensors]}."
            )
        evaluator = self._task.build_evaluator()
        if evaluator is None:
            raise InputError(
                "--explain needs a built-in classification, multi-label or regression task; "
                f"got {type(self._task).__name__}."
            )
        column_count = len(self.column_names)
        if column_count <= _MAX_EXACT_COLUMNS:
            self.coalitions = Coalitions.enumerate_subsets(column_count)
        else:
            pair_count = max(1, _SAMPLED_COALITION_BUDGET // (2 * column_count))
            self.coalitions = Coalitions.sample_permutations(column_count, pair_count)
        column_widths = [len(feature_range) for feature_range in spec.get_column_ranges().values()]
        self._feature_columns = np.repeat(np.arange(len(column_widths)), column_widths)
        self._extra_columns = {key: self.column_names.index(name) for key, (name, _) in spec.get_extra_inputs().items()}
        self._typical_features = self._build_typical_features() if column_widths else None
        has_backbone = any(tensor_name != "ngrams" for _, tensor_name in spec.get_extra_inputs().values())
        self._forward_row_count = get_inference_batch_size(context) if has_backbone else _MAX_FORWARD_ROWS

    def _build_typical_features(self) -> Tensor:
        data = self._model.model_context.data
        spec = data.spec
        values = [
            value
            for name in spec.get_column_ranges()
            for value in spec.inputs[name].get_typical_features(spec.histograms.get(name))
        ]
        rows = ArrayRows({"input": np.array([values], np.float32)})
        if self._extra_columns:  # The pipeline's ops apply only to the image columns, so they are skipped.
            return rows.read_batch(torch.arange(1))["input"].to(data.group.device, data.float_dtype)
        return data.build_rows_loader(rows).get_first_batch(1)["input"]

    def explain_batch(self, batch: Batch, outputs: Any, top_count: int) -> Columns:
        """Return `baseline`, the `top_count` columns with the largest contributions, and the sum of the others.

        The explained value is a regression's prediction, or the probability of the predicted class.
        """
        if isinstance(top_count, bool) or not isinstance(top_count, int) or top_count < 1:
            raise InputError(f"explain={top_count!r} must be a positive integer: the number of columns to list.")
        self._task.record_output_shape(outputs)
        evaluator = self._task.build_evaluator()
        predictions, probabilities = self._postprocess_outputs(evaluator, outputs)
        columns: Columns = {}
        if probabilities is None:
            output_indices = torch.arange(predictions.shape[1]).expand(len(predictions), -1)
        elif predictions.ndim == 1:
            output_indices = predictions[:, None].cpu()
        else:
            output_indices = probabilities.argmax(1, keepdim=True).cpu()
            columns["explained_label"] = [evaluator.labels[index] for index in output_indices[:, 0].tolist()]
        chunk_size = max(1, _COALITIONS_PER_CHUNK // len(self.coalitions.masks))
        inputs = batch["input"] if self._extra_columns else {_TABLE_INPUT_KEY: batch["input"]}
        baselines = []
        contributions = []
        for start in range(0, count_rows(batch), chunk_size):
            chunk = {key: tensor[start : start + chunk_size] for key, tensor in inputs.items()}
            values = self._evaluate_coalitions(evaluator, chunk, output_indices[start : start + chunk_size].numpy())
            baselines.append(values[:, 0])
            contributions.append(self.coalitions.compute_shapley_values(values))
        all_baselines = np.concatenate(baselines)
        all_contributions = np.concatenate(contributions)
        suffixes = [f"_{name}" for name in evaluator.target_names] if output_indices.shape[1] > 1 else [""]
        for index, suffix in enumerate(suffixes):
            output_columns = self._rank_columns(all_baselines[:, index], all_contributions[:, :, index], top_count)
            columns |= {f"{name}{suffix}": values for name, values in output_columns.items()}
        return columns

    def _postprocess_outputs(self, evaluator: SplitEvaluator, outputs: Tensor) -> PostprocessedOutputs:
        logits = getattr(self._task, "compute_logits", flatten_rows)(outputs.detach())
        return evaluator.postprocess_outputs(logits, self._task.postprocessing)

    def _evaluate_coalitions(
        self, evaluator: SplitEvaluator, inputs: dict[str, Tensor], output_indices: np.ndarray
    ) -> np.ndarray:
        """Return the values, of the shape (rows, coalitions, outputs). The model runs once for each distinct input."""
        masks = self.coalitions.masks
        keys = self._hash_column_values(inputs, len(output_indices)) @ masks.T
        _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
        chunks = []
        for start in range(0, len(first_indices), self._forward_row_count):
            row_indices, mask_indices = np.divmod(first_indices[start : start + self._forward_row_count], len(masks))
            outputs = self._model.compute_outputs(
                {"input": self._mask_inputs(inputs, row_indices, masks[mask_indices])}
            )
            predictions, probabilities = self._postprocess_outputs(evaluator, outputs)
            chunks.append(predictions if probabilities is None else probabilities)
        distinct_values = torch.cat(chunks).cpu().numpy()
        if not np.isfinite(distinct_values).all():
            raise InputError("--explain cannot be used: the model's outputs are not finite for typical column values.")
        return distinct_values[key_indices.reshape(*keys.shape, 1), output_indices[:, None]]

    def _hash_column_values(self, inputs: dict[str, Tensor], row_count: int) -> np.ndarray:
        """Return a uint64 for each row and column, which is 0 for a typical value and equal for equal values."""
        hashes = np.zeros((row_count, len(self.column_names)), np.uint64)
        if self._typical_features is not None:
            features = torch.cat([self._typical_features, inputs[_TABLE_INPUT_KEY]]).double().cpu().numpy()
            salts = mix_bits(np.arange(1, features.shape[1] + 1, dtype=np.uint64))
            feature_hashes = mix_bits(mix_bits(features.view(np.uint64)) + salts)
            np.add.at(hashes.T, self._feature_columns, (feature_hashes[1:] - feature_hashes[0]).T)
        for column_index in self._extra_columns.values():  # Every text or image counts as distinct.
            hashes[:, column_index] = mix_bits(
                np.arange(1, row_count + 1, dtype=np.uint64) + np.uint64(column_index << 32)
            )
        return hashes

    def _mask_inputs(self, inputs: dict[str, Tensor], row_indices: np.ndarray, masks: np.ndarray) -> Any:
        """Return the model's input for `row_indices`, with a typical value in each column that `masks` excludes."""
        spec = self._model.model_context.data.spec
        masked_inputs = {}
        for key, tensor in inputs.items():
            rows = tensor[torch.from_numpy(row_indices)]
            if key == _TABLE_INPUT_KEY:
                is_kept = torch.from_numpy(masks[:, self._feature_columns]).to(tensor.device)
                masked_inputs[key] = torch.where(is_kept, rows, self._typical_features)  # type: ignore[arg-type]
            else:  # A masked text or image is filled with its padding value.
                rows[torch.from_numpy(~masks[:, self._extra_columns[key]])] = (
                    spec.get_field_spec(key).padding_value or 0
                )
                masked_inputs[key] = rows
        return masked_inputs if self._extra_columns else masked_inputs[_TABLE_INPUT_KEY]

    def _rank_columns(self, baselines: np.ndarray, contributions: np.ndarray, top_count: int) -> Columns:
        order = np.argsort(-np.abs(contributions), axis=1, kind="stable")
        sorted_contributions = np.take_along_axis(contributions, order, 1)
        columns = {"baseline": _round_values(baselines)}
        for rank in range(min(top_count, len(self.column_names))):
            columns[f"column_{rank + 1}"] = [self.column_names[index] for index in order[:, rank].tolist()]
            columns[f"contribution_{rank + 1}"] = _round_values(sorted_contributions[:, rank])
        return columns | {"other_contributions": _round_values(sorted_contributions[:, top_count:].sum(1))}


def _round_values(values: np.ndarray) -> list[Any]:
    return [float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for value in values.tolist()]
