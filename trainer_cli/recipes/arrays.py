"""The recipe for an `.npz` file of inputs and targets."""

from pathlib import Path

import numpy as np

from trainer_cli.config.yaml_io import format_inline_value
from trainer_cli.data.encoders.multi_label import is_in_unit_interval, is_multi_hot
from trainer_cli.data.encoders.targets import is_continuous
from trainer_cli.data.schema import TargetKind
from trainer_cli.data.sources.arrays import ArraySource, list_subsets
from trainer_cli.recipes.base import Match, Recipe, compute_epoch_count, render_template
from trainer_cli.recipes.request import TASK_NAMES, InitRequest
from trainer_cli.utils.log import format_count

_TEMPLATE = Path(__file__).with_name("arrays.yaml")
_BATCH_SIZE = 64
_PRECISION_LINE = "\n  precision: auto  # mixed precision where the hardware supports it"


class ArraysRecipe(Recipe):
    """Writes a CNN for samples with two or three axes, and otherwise an MLP."""

    description = "an .npz file of arrays"
    option_names = ("task",)

    def match_data(self, request: InitRequest) -> Match:
        return Match.FORMAT if request.is_array_archive else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        subsets = list_subsets(request.local_path)
        source = ArraySource(request.local_path, subset="train" if "train" in subsets else None)
        inputs = source.get_array("input")
        target_type = request.target_type or _infer_target_type(source.get_array("target"))
        print(f"{format_count(len(inputs), 'sample')} of shape {inputs.shape[1:]}, with {target_type} to predict")
        has_images = inputs.ndim in (3, 4)
        values = {
            "path": format_inline_value(str(request.local_path)),
            "subset": "\n    subset: train" if source.subset else "",
            "evaluation": _format_evaluation_lines(subsets if source.subset else []),
            "model": "cnn" if has_images else "mlp",
            "precision": _PRECISION_LINE if has_images else "",
            "scale_target": format_inline_value(target_type == "numbers"),
            "channels_last": format_inline_value(inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]),
            "task": TASK_NAMES[target_type],
            "batch_size": _BATCH_SIZE,
            "epoch_count": compute_epoch_count(len(inputs), _BATCH_SIZE, step_count=2500, minimum=8, maximum=60),
        }
        return render_template(_TEMPLATE, request, values)


def _format_evaluation_lines(subsets: list[str]) -> str:
    """Return the lines that select validation and test data, which are the file's own `subsets` if it has them."""
    options = 'type: arrays, path: "${data.train.path}", channels_last: "${data.train.channels_last}"'
    lines = [f"{subset}: {{{options}, subset: {subset}}}" for subset in ("val", "test") if subset in subsets]
    if "val" not in subsets:
        lines.insert(0, "val_fraction: 0.1  # held out to select the best checkpoint")
    return "\n  ".join(lines)


def _infer_target_type(targets: np.ndarray) -> TargetKind:
    if is_multi_hot(targets):
        return "tags"
    has_several_columns = targets.ndim == 2 and targets.shape[1] > 1
    if has_several_columns and is_in_unit_interval(targets) and np.allclose(targets.sum(1), 1, atol=0.01):
        return "classes"  # Each row is a probability distribution over the classes.
    return "numbers" if has_several_columns or is_continuous(targets) else "classes"
