"""`trainer compare`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from trainer_cli.builders.components import select_target_kind
from trainer_cli.builders.data.module import DataModule
from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.config.schema import GroupSplit, SplitMethod, TimeSplit
from trainer_cli.data.splits import Population
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.target_similarity import compute_duplicate_fraction
from trainer_cli.data.training_row_hashes import TrainingRowHashes
from trainer_cli.errors import InputError
from trainer_cli.inference.comparison import CONFIDENCE_LEVEL, MIN_GROUP_COUNT, MetricDifference, compare_models
from trainer_cli.inference.held_out import (
    count_overlapping_rows,
    ensure_postprocessing,
    find_trained_rows,
    warn_about_trained_groups,
)
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.reports.metric_format import replace_non_finite
from trainer_cli.utils.log import format_count, format_metric_value, log
from trainer_cli.utils.terminal_format import format_path, format_table

_DUPLICATE_METHODS = ("copies", "near_duplicates")
_TIME_BLOCK_COUNT = 20
_MAX_IDENTIFIABLE_DUPLICATE_FRACTION = 0.5  # Above it, excluding matches would exclude most new rows too.


@dataclass(frozen=True)
class ComparisonRequest:
    """The arguments of `trainer compare`, apart from the models."""

    input_path: Path
    group_column: str | None = None  # It replaces the groups that the models' split methods imply.
    has_independent_rows: bool = False  # Whether to ignore those groups.
    includes_trained_rows: bool = False


def print_comparison(flags: ModelFlags, locations: list[str], request: ComparisonRequest, as_json: bool) -> None:
    """Print the metrics of the two models at `locations` on the same rows, with an interval for each difference."""
    path = request.input_path
    if request.group_column and request.has_independent_rows:
        raise InputError(f"--group {request.group_column} cannot be combined with --independent-rows.")
    models = [flags.load_model(location) for location in locations]
    _check_same_targets(models)
    sources = [model.build_source_for_path(path) for model in models]
    if any(source.is_stream for source in sources):
        raise InputError(f"--input {path} contains shards, but `compare` needs rows in memory. Specify one file.")
    if any(source.selects_unseen_rows for source in sources):
        raise InputError(
            f"`compare` needs the same samples for both models, but each selects its own from --input {path}. "
            "Run `trainer eval --input` for each model instead."
        )
    populations = [
        source.population(select_target_kind(model.model_context.config, source))
        for model, source in zip(models, sources, strict=True)
    ]
    if populations[0].count != populations[1].count:
        raise InputError(
            f"{models[0].name} reads {populations[0].count:,} samples from {path}, but {models[1].name} reads "
            f"{populations[1].count:,}. Add an override that gives both sources the same options."
        )
    is_trained = _find_rows_trained_by_either(models, populations, request)
    sample_indices = np.flatnonzero(~is_trained | request.includes_trained_rows)
    group_keys, resampling_unit = _compute_group_keys(models, populations, sample_indices, request)
    group_count = len(np.unique(group_keys))
    if group_count < MIN_GROUP_COUNT:
        log.warning(f"Intervals need at least {MIN_GROUP_COUNT} {resampling_unit}; there are {group_count}.")
    loaders = []
    for model, source in zip(models, sources, strict=True):
        ensure_postprocessing(model)
        loaders.append(model.build_rows_loader(source.load(model.model_context.data.spec)))
    differences = compare_models(models, loaders, sample_indices, group_keys)
    if not differences:
        raise InputError(f"{models[0].name} and {models[1].name} have no metric in common. Check their tasks.")
    if as_json:
        summary = {
            "metrics": {name: asdict(difference) for name, difference in differences.items()},
            "checkpoints": [model.name for model in models],
            "samples": len(sample_indices),
            "trained_samples": int(is_trained.sum()),
            "groups": group_count,
            "confidence": CONFIDENCE_LEVEL,
        }
        print(json.dumps(replace_non_finite(json.loads(json.dumps(summary)))))
        return
    print(f"A  {format_path(models[0].name)}\nB  {format_path(models[1].name)}")
    print(f"on {path} ({format_count(len(sample_indices), 'sample')})\n")
    rows = [_format_row(name, difference) for name, difference in differences.items()]
    print(format_table([["metric", "A", "B", "B - A", f"{CONFIDENCE_LEVEL:.0%} interval", ""], *rows]))
    print(f"\nThe intervals are paired, and treat the {group_count:,} {resampling_unit} as independent.")


def _check_same_targets(models: list[LoadedModel]) -> None:
    first_targets, second_targets = (
        {
            normalize_name(name): type(encoder).__name__
            for name, encoder in model.model_context.data.spec.targets.items()
        }
        for model in models
    )
    if first_targets != second_targets:
        raise InputError(
            f"{models[0].name} has the targets {first_targets}, but {models[1].name} has {second_targets}. "
            "`compare` needs two models of the same target."
        )


def _find_rows_trained_by_either(
    models: list[LoadedModel], populations: list[Population], request: ComparisonRequest
) -> np.ndarray:
    """Return a mask of the rows that either model trained on. Raise `InputError` if all rows would be excluded."""
    path = request.input_path
    is_trained = np.zeros(populations[0].count, bool)
    for model, population in zip(models, populations, strict=True):
        data = model.model_context.data
        model_mask = find_trained_rows(data, population)
        hash_info = data.validation_split.row_hash_info
        if model_mask is None or (hash_info and not hash_info.is_complete):
            log.warning(
                f"{format_path(model.name)} has no complete record of its training rows that applies to "
                f"{path}, so verify manually that it has not trained on these rows."
            )
        if model_mask is None:
            continue
        warn_about_trained_groups(data, population, path)
        if _are_matches_coincidental(data, population, int(model_mask.sum())):
            log.warning(
                f"Most training rows of {format_path(model.name)} have equal features, so they cannot be "
                f"identified in {path}. Verify manually that it has not trained on these rows."
            )
        else:
            is_trained |= model_mask
    description = (
        f"{is_trained.sum():,} of the {len(is_trained):,} samples in {path} have the features of samples that either "
        "model was trained on"
    )
    if request.includes_trained_rows and is_trained.any():
        log.warning(f"{description}, and are included.")
    elif is_trained.all():
        raise InputError(f"{description}. Specify new data with --input, or add --include-trained.")
    elif is_trained.any():
        log.warning(f"{description}, and are excluded. To evaluate them too, add --include-trained.")
    return is_trained


def _are_matches_coincidental(data: DataModule, population: Population, match_count: int) -> bool:
    """Return whether the training rows repeat so often that new rows would match them `match_count` times too."""
    split = data.validation_split
    trained_keys = TrainingRowHashes.from_base64(split.training_row_hashes or "").get_trained_keys(
        bool(data.spec.fold_count)
    )
    if split.method in _DUPLICATE_METHODS or not 0 < match_count < len(
        trained_keys
    ):  # If all match, this is the training file.
        return False
    is_repetitive = compute_duplicate_fraction(trained_keys) > _MAX_IDENTIFIABLE_DUPLICATE_FRACTION
    return is_repetitive and not count_overlapping_rows(data, population)


def _compute_group_keys(
    models: list[LoadedModel], populations: list[Population], sample_indices: np.ndarray, request: ComparisonRequest
) -> tuple[np.ndarray, str]:
    """Return a key for each of `sample_indices` that is equal for related samples, and a plural noun for them."""
    methods: list[SplitMethod | None] = [model.model_context.data.validation_split.method for model in models]
    if request.group_column or request.has_independent_rows:
        methods = [GroupSplit(group=request.group_column) if request.group_column else None] * len(models)
    # The precedence is: a group split, a time split, `copies`, and then any other method.
    method, population = min(
        zip(methods, populations, strict=True),
        key=lambda pair: (
            not isinstance(pair[0], GroupSplit),
            not isinstance(pair[0], TimeSplit),
            pair[0] not in _DUPLICATE_METHODS,
        ),
    )
    try:
        if isinstance(method, GroupSplit):
            if population.groups is None:
                raise InputError(f"{request.input_path} is not a table, so it has no column '{method.group}'.")
            return population.groups(method.group)[sample_indices], f"groups of '{method.group}'"
        if isinstance(method, TimeSplit) and population.times:
            times = population.times(method.columns)[sample_indices]
            distinct_times, time_ranks = np.unique(times, return_inverse=True)
            if len(distinct_times) >= MIN_GROUP_COUNT:
                return time_ranks * _TIME_BLOCK_COUNT // len(distinct_times), "periods of time"
    except InputError as error:
        raise InputError(
            f"{error}\nThe intervals resample related rows together. Name their column with --group, or add "
            "--independent-rows."
        ) from None
    if method == "near_duplicates" and population.near_duplicate_keys:
        return population.near_duplicate_keys()[sample_indices], "distinct samples"
    if method in _DUPLICATE_METHODS and population.duplicate_keys:
        return population.duplicate_keys()[sample_indices], "distinct samples"
    return sample_indices, "samples"


def _format_row(name: str, metric: MetricDifference) -> list[object]:
    if metric.interval is None:
        return [name, *metric.values, metric.difference, "undefined", ""]
    lower_bound, upper_bound = metric.interval
    significance_label = (
        "B is higher" if lower_bound > 0 else "B is lower" if upper_bound < 0 else "no significant difference"
    )
    return [
        name,
        *metric.values,
        metric.difference,
        f"{format_metric_value(lower_bound)} to {format_metric_value(upper_bound)}",
        significance_label,
    ]
