"""The training length, model size and optimizer settings of the tabular model, as values for its template."""

from typing import Any

from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.tabular.encoders.text import TextEncoder
from trainer_cli.recipes.base import format_val_fraction

_FOLD_COUNT = 5
_SMALL_TABLE_ROW_COUNT = 2000  # The model overfits such a table within a few epochs, and does not recover.
_LARGE_TABLE_ROW_COUNT = 30_000
_MAX_MULTIMODAL_ROWS_FOR_FOLDS = 12_000
_STEPS_PER_EPOCH = 25  # A small table is repeated within an epoch, since each epoch ends in a validation and a save.
_FULL_EMBEDDING_COLUMN_COUNT = 24  # With more columns, each gets a smaller embedding.
_WIDE_TABLE_FEATURE_COUNT = 300  # With more numeric features, the model is smaller.


def compute_hyperparameters(spec: DataSpec, row_count: int, group_count: int) -> dict[str, Any]:
    """Return the template's values, and the line that configures validation under `validation`.

    `group_count` is the number of independent groups of rows, or 0 if the split does not allow folds.
    """
    is_multimodal = bool(spec.get_extra_inputs())
    is_small = row_count <= _SMALL_TABLE_ROW_COUNT and not is_multimodal
    is_large = row_count > _LARGE_TABLE_ROW_COUNT
    is_expensive = is_large or is_multimodal
    is_wide = len(spec.features) > _WIDE_TABLE_FEATURE_COUNT and not is_expensive
    val_fraction, validation_line = _choose_validation(row_count, group_count, is_multimodal)
    training_row_count = row_count * (1 - val_fraction)
    has_short_schedule = is_small and not is_wide
    if is_wide:
        net_count, rows_per_net = 1, min(128, max(32, row_count // 32))
    elif has_short_schedule:
        net_count, rows_per_net = 2, min(96, max(32, row_count // 14))
    else:
        net_count, rows_per_net = 1 if is_expensive else 3, 512 if is_large else 128
    batch_size = net_count * min(rows_per_net, max(8, row_count))
    repeat_count = max(1, round(_STEPS_PER_EPOCH / (3 if is_wide else 1) * batch_size / training_row_count))
    steps_per_epoch = -(-repeat_count * training_row_count // batch_size)
    if is_multimodal:
        step_count = max(600 if spec.tags else 300, (6 if is_large else 14) * training_row_count / batch_size)
    elif is_large:
        step_count = max(2200, 5 * steps_per_epoch)
    elif is_wide:
        step_count = min(1500, max(600, 10 * steps_per_epoch))
    else:
        step_count = 800 if has_short_schedule else 1500
    patience_step_count = 125 if has_short_schedule else step_count / (3 if is_expensive else 5)
    has_many_classes = len(spec.classes or []) > 2
    # These models become overconfident while they still improve, which calibration corrects.
    monitors_log_loss = bool(spec.classes or spec.tags) if is_multimodal else has_short_schedule and has_many_classes
    return {
        "validation": validation_line,
        "batch_size": batch_size,
        "repeat": repeat_count,
        "epoch_count": max(2, round(step_count / steps_per_epoch)),
        "patience": max(3, round(patience_step_count / steps_per_epoch)),
        "monitor": ", monitor: val/log_loss" if monitors_log_loss else "",
        "warmup_steps": 15 if has_short_schedule else 45,
        "max_degradation": ", max_degradation: 0.05" if is_small else "",
        "nets": net_count,
        "hidden": [256] if is_multimodal else [128, 128, 128],
        "lr": _choose_learning_rate(spec, is_multimodal),
        **_choose_embedding_sizes(spec, is_wide),
        **_format_optional_lines(spec),
    }


def _choose_validation(row_count: int, group_count: int, is_multimodal: bool) -> tuple[float, str]:
    max_row_count = _MAX_MULTIMODAL_ROWS_FOR_FOLDS if is_multimodal else _LARGE_TABLE_ROW_COUNT
    fraction = 1 / _FOLD_COUNT
    if group_count >= 2 * _FOLD_COUNT and row_count <= max_row_count:
        return fraction, f"folds: {_FOLD_COUNT}  # each row is validated by a model that did not train on it"
    if row_count >= 10_000 and group_count:
        fraction = round(max(0.02, min(0.1, 10_000 / row_count)), 2)
    return fraction, format_val_fraction(f"{fraction:g}")


def _choose_learning_rate(spec: DataSpec, is_multimodal: bool) -> float:
    if is_multimodal and spec.tags:
        return 0.07
    return 0.035 if spec.classes or spec.tags else 0.05


def _choose_embedding_sizes(spec: DataSpec, is_wide: bool) -> dict[str, int]:
    if is_wide:  # Large embeddings of so many features would dominate the step time, and mostly fit noise.
        return {"embedding_size": 2 if spec.category_sizes else 1, "ramps": 4, "waves": 0}
    column_count = max(1, len(spec.features) + len(spec.category_sizes))
    return {
        "embedding_size": max(3, round(6 * min(1, _FULL_EMBEDDING_COLUMN_COUNT / column_count))),
        "ramps": 16,
        "waves": max(8, round(16 * min(1, _FULL_EMBEDDING_COLUMN_COUNT / max(1, len(spec.features))))),
    }


def _format_optional_lines(spec: DataSpec) -> dict[str, str]:
    """Return the YAML fragments that depend on whether the table has text or image columns."""
    extra_inputs = spec.get_extra_inputs()
    pretrained_names = {name for name, encoder in spec.inputs.items() if getattr(encoder, "pretrained", None)}
    fragments = dict.fromkeys(("model_options", "groups", "ema"), "")
    if not extra_inputs:  # With text columns, an EMA update of the n-gram weights would double the step time.
        fragments["ema"] = "\n  ema: {decay: 0.99}  # a moving average of the weights validates better than the latest"
    if spec.get_input_encoders(TextEncoder):
        fragments["model_options"] += "\n  text_dropout: 0.6"
    if pretrained_names:
        fragments["model_options"] += (
            "\n  fine_tune: false  # true also trains the pretrained weights: often better, and far slower"
        )
    groups = [
        f"\n    - {{match: rich.{key}.*, lr: {0.0001 if name in pretrained_names else 0.003}}}"
        for key, (name, input_type) in extra_inputs.items()
        if input_type != "ngrams"
    ]
    if groups:
        fragments["groups"] = f"\n  groups:{''.join(groups)}"
    return fragments
