"""Two models' metrics on the same rows, with a paired confidence interval for each difference."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.engine.evaluation import Evaluator
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions

CONFIDENCE_LEVEL = 0.95
MIN_GROUP_COUNT = 5  # With fewer independent groups of rows, there is no interval.
_REPLICATE_COUNT = 400
_MIN_REPLICATE_COUNT = 100
_MAX_RESAMPLED_ROWS = 20_000_000  # Over all replicates.
_BLOCK_COUNT = 20

Metrics = dict[str, float]


@dataclass(frozen=True)
class MetricDifference:
    """One metric of the models A and B. `difference` is B's minus A's, and `interval` is None if it is undefined."""

    values: tuple[float, float]
    difference: float
    interval: tuple[float, float] | None


def compare_models(
    models: list[LoadedModel], loaders: list[IndexedLoader], sample_indices: np.ndarray, group_keys: np.ndarray
) -> dict[str, MetricDifference]:
    """Return the metrics that both `models` have, on the samples `sample_indices` of their `loaders`' sources.

    Samples with equal `group_keys` are resampled together. Raises `InputError` if the metrics are not comparable.
    """
    group_indices = np.unique(group_keys, return_inverse=True)[1]
    loaders = [loader.create_sequential_loader() for loader in loaders]
    scorers = [
        _RowScorer.from_model(model, loader, sample_indices) for model, loader in zip(models, loaders, strict=True)
    ]
    first_scorer, second_scorer = scorers
    if first_scorer and second_scorer:
        return _compare_by_bootstrap(first_scorer, second_scorer, group_indices)
    first_spec, second_spec = (model.model_context.data.spec for model in models)
    first_task, second_task = (type(model.model_context.forward_pass.task).__name__ for model in models)
    if first_task != second_task or first_spec.vocab_size != second_spec.vocab_size:
        raise InputError(
            f"The metrics of {models[0].name} and {models[1].name} are not comparable: they need the same task "
            f"({first_task}, {second_task}) and vocabulary size ({first_spec.vocab_size}, {second_spec.vocab_size})."
        )

    subset_scorers = [
        _build_subset_scorer(model, loader, sample_indices) for model, loader in zip(models, loaders, strict=True)
    ]
    return _compare_by_blocks(
        lambda is_selected: [subset_scorer(is_selected) for subset_scorer in subset_scorers], group_indices
    )


def _build_subset_scorer(
    model: LoadedModel, loader: IndexedLoader, sample_indices: np.ndarray
) -> Callable[[np.ndarray], Metrics]:
    """Return a function from a mask over `sample_indices` to the metrics of those samples."""
    forward_pass = model.model_context.forward_pass
    forward_pass.context.build_pretrained_model = None  # A comparison shows no baseline.
    task_scorer = forward_pass.task.build_subset_scorer(model.iterate_outputs(_select_samples(loader, sample_indices)))
    if task_scorer:
        return lambda is_selected: task_scorer(torch.from_numpy(is_selected))
    return lambda is_selected: _evaluate_samples(model, loader, sample_indices[is_selected])


def _select_samples(loader: IndexedLoader, sample_indices: np.ndarray) -> IndexedLoader:
    return replace(loader, rows=loader.source.get_row_indices(torch.from_numpy(sample_indices)))


class _RowScorer:
    """A model's predictions, from which its metrics can be computed for any resample of the rows."""

    def __init__(self, model: LoadedModel, evaluator: SplitEvaluator, rows: Predictions) -> None:
        postprocessing = model.model_context.forward_pass.context.postprocessing or PostprocessingParameters()
        self.name = model.name
        self._evaluator = evaluator
        self._rows = rows
        self._postprocessed_outputs = evaluator.postprocess_outputs(rows.outputs, postprocessing)
        self.positive_class = evaluator.compute_details(rows, self._postprocessed_outputs, postprocessing).get(
            "positive"
        )

    @classmethod
    def from_model(cls, model: LoadedModel, loader: IndexedLoader, sample_indices: np.ndarray) -> "_RowScorer | None":
        """Run `model` on the samples. Returns None unless its task has one prediction for each sample."""
        task = model.model_context.forward_pass.task
        chunks: list[Predictions] = []
        evaluator = task.build_evaluator()
        for batch, outputs in model.iterate_outputs(_select_samples(loader, sample_indices)) if evaluator else ():
            if not chunks:
                task.record_output_shape(outputs)
                evaluator = task.build_evaluator()
            if evaluator is None:
                break
            chunks.append(task.collect_predictions(outputs, batch, 0))
        if evaluator is None or sum(map(len, chunks)) != len(sample_indices):
            return None
        rows = Predictions.concatenate(chunks)
        non_finite_count = int((~rows.outputs.isfinite()).sum())
        if non_finite_count:
            raise InputError(
                f"{non_finite_count:,} of the {rows.outputs.numel():,} outputs of {model.name} are NaN or infinite."
            )
        return cls(model, evaluator, rows)

    def compute_metrics(self, row_counts: torch.Tensor) -> Metrics:
        """Return the metrics of a resample in which each row occurs `row_counts` times."""
        rows = self._rows
        metrics = self._evaluator.compute_metrics(
            replace(rows, weights=rows.weights * row_counts), self._postprocessed_outputs
        )
        if self._evaluator.compute_extra_metrics:  # These ignore sample weights.
            metrics |= self._evaluator.compute_extra_metrics(rows[torch.repeat_interleave(row_counts)])
        return metrics


def _compare_by_bootstrap(
    first_scorer: _RowScorer, second_scorer: _RowScorer, group_indices: np.ndarray
) -> dict[str, MetricDifference]:
    """Estimate each difference's standard error by resampling the groups, identically for both models."""
    if (
        None not in (first_scorer.positive_class, second_scorer.positive_class)
        and first_scorer.positive_class != second_scorer.positive_class
    ):
        raise InputError(
            f"The positive class is {first_scorer.positive_class!r} in {first_scorer.name}, but "
            f"{second_scorer.positive_class!r} in {second_scorer.name}. Add the override "
            f"task.positive={first_scorer.positive_class}."
        )

    def compute_metrics(group_counts: np.ndarray) -> list[Metrics]:
        row_counts = torch.from_numpy(group_counts[group_indices])
        return [first_scorer.compute_metrics(row_counts), second_scorer.compute_metrics(row_counts)]

    group_count = int(group_indices.max()) + 1
    replicate_count = max(_MIN_REPLICATE_COUNT, min(_REPLICATE_COUNT, _MAX_RESAMPLED_ROWS // len(group_indices)))
    generator = np.random.default_rng(0)
    replicates = [
        compute_metrics(np.bincount(generator.integers(group_count, size=group_count), minlength=group_count))
        for _ in range(replicate_count if group_count >= MIN_GROUP_COUNT else 0)
    ]
    variance_factor = group_count / max(1, group_count - 1)
    return _compute_differences(
        compute_metrics(np.ones(group_count, np.int64)), replicates, variance_factor, group_count
    )


def _evaluate_samples(model: LoadedModel, loader: IndexedLoader, sample_indices: np.ndarray) -> Metrics:
    forward_pass = model.model_context.forward_pass
    config = model.model_context.config
    micro_batch_size = config.train.micro_batch_size
    evaluator = Evaluator(
        forward_pass,
        list(config.get_optimizer_configs()),
        micro_batch_size if isinstance(micro_batch_size, int) else None,
    )
    return evaluator.evaluate(
        _select_samples(loader, sample_indices), postprocessing=forward_pass.context.postprocessing
    ).metrics


def _compare_by_blocks(
    evaluate_samples: Callable[[np.ndarray], list[Metrics]], group_indices: np.ndarray
) -> dict[str, MetricDifference]:
    """Estimate each difference's standard error from its variance over disjoint blocks of complete groups."""
    group_count = int(group_indices.max()) + 1
    block_count = min(_BLOCK_COUNT, group_count)
    block_indices = np.random.default_rng(0).permutation(group_count)[group_indices] % block_count
    block_metrics = [
        evaluate_samples(block_indices == block_index)
        for block_index in range(block_count if group_count >= MIN_GROUP_COUNT else 0)
    ]
    return _compute_differences(evaluate_samples(block_indices >= 0), block_metrics, 1 / block_count, block_count)


def _compute_differences(
    metrics: list[Metrics], replicates: list[list[Metrics]], variance_factor: float, unit_count: int
) -> dict[str, MetricDifference]:
    """Return t intervals. A difference's variance is `variance_factor` times its variance over `replicates`."""
    first_metrics, second_metrics = metrics
    results = {}
    for name in filter(second_metrics.__contains__, first_metrics):
        difference = second_metrics[name] - first_metrics[name]
        replicate_differences: Any = [replicate[1][name] - replicate[0][name] for replicate in replicates]
        finite_differences = list(filter(math.isfinite, replicate_differences))
        interval = None
        if math.isfinite(difference) and len(finite_differences) > len(replicates) / 2:
            standard_error = math.sqrt(variance_factor * np.var(finite_differences, ddof=1))
            margin = compute_t_quantile((1 + CONFIDENCE_LEVEL) / 2, unit_count - 1) * standard_error
            interval = (difference - margin, difference + margin)
        results[name] = MetricDifference((first_metrics[name], second_metrics[name]), difference, interval)
    return results


def compute_t_quantile(probability: float, degrees_of_freedom: int) -> float:
    """Approximate Student's t quantile by Cornish-Fisher expansion, within 0.5% for `degrees_of_freedom` >= 4."""
    z_score = statistics.NormalDist().inv_cdf(probability)
    terms = (
        (z_score**3 + z_score) / 4,
        (5 * z_score**5 + 16 * z_score**3 + 3 * z_score) / 96,
        (3 * z_score**7 + 19 * z_score**5 + 17 * z_score**3 - 15 * z_score) / 384,
    )
    return z_score + sum(term / degrees_of_freedom**power for power, term in enumerate(terms, 1))
