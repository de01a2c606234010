"""Loading `train.init_model_path` into a model whose data or head may differ from the saved one."""

from torch import nn

from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.checkpoint.weights import Weights, load_weights, read_weights, read_weights_file
from trainer_cli.config.schema import TrainConfig
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.models.ensemble import ModuleEnsemble
from trainer_cli.models.lora import has_adapters, is_adapter_weight
from trainer_cli.models.pretrained import is_body_weight
from trainer_cli.models.token_rows import match_token_rows
from trainer_cli.utils.capabilities import Capability, has_capability


def load_initial_weights(
    model: nn.Module,
    train: TrainConfig,
    saved_model: SavedModel | None,
    previous_spec: DataSpec | None,
    spec: DataSpec,
    weights: Weights | None = None,
    has_added_tokens: bool = False,
    has_new_head: bool = False,
) -> list[str]:
    """Load `train.init_model_path` into `model`, and return the names of the weights that were not loaded.

    `saved_model` and `previous_spec` are that model and its data spec, or None for a weights file. `weights`
    replace those at the path. With `has_added_tokens`, their vocabulary may be smaller than the model's. With
    `has_new_head`, a model from transformers keeps its newly initialized head.
    """
    if train.init_model_path is None:
        return []
    read_lazily = train.strategy == "fsdp" and not can_expand_categories(model)
    if weights is None:
        weights = (
            read_weights(saved_model, read_lazily)
            if saved_model
            else read_weights_file(train.init_model_path, read_lazily)
        )
    new_head_weights = {}
    if has_new_head:
        new_head_weights = {
            name: weight for name, weight in model.state_dict().items() if not is_body_weight(model, name)
        }
        weights = {name: weight for name, weight in weights.items() if is_body_weight(model, name)} | new_head_weights
    if has_added_tokens:
        weights = match_token_rows(weights, model)
    has_other_columns = previous_spec is not None and has_different_columns(previous_spec, spec)
    if previous_spec and has_other_columns and train.missing_parameters == "fail":
        raise InputError(
            f"train.init_model_path='{train.init_model_path}' was trained on different columns: expected "
            f"{format_truncated_list(previous_spec.get_used_columns())}; got "
            f"{format_truncated_list(spec.get_used_columns())}. To load only the matching weights, "
            "set train.missing_parameters=rand."
        )
    if isinstance(model, ModuleEnsemble) and not any(name.startswith("members.") for name in weights):
        for fold_model in model.members:  # Every fold model starts from the same single model.
            load_initial_weights(fold_model, train, saved_model, previous_spec, spec)
        return []
    if previous_spec and not has_other_columns and previous_spec.category_sizes != spec.category_sizes:
        for name, module in model.named_modules():
            if can_expand_categories(module):
                prefix = f"{name}." if name else ""
                weights |= module.expand_category_weights(weights, prefix, previous_spec.category_sizes)
    if has_adapters(model):  # The base weights are already loaded, and an adapter checkpoint does not contain them.
        parameters = model.named_parameters(remove_duplicate=False)
        weights = {name: parameter.detach() for name, parameter in parameters if not is_adapter_weight(name)} | weights
    stale_names = _find_stale_head_weights(model, previous_spec, spec) if previous_spec else []
    origin = saved_model.name if saved_model else train.init_model_path
    return [*load_weights(model, weights, origin, train.missing_parameters, stale_names), *new_head_weights]


def can_expand_categories(model: object) -> bool:
    """Return whether `model`, an instance or a class, can adapt saved weights to new categories."""
    return hasattr(model, "expand_category_weights")


def has_different_columns(previous_spec: DataSpec, spec: DataSpec) -> bool:
    """Return whether both specs describe tables, and their input columns differ."""
    are_tables = previous_spec.get_used_columns() and spec.get_used_columns() and not spec.is_single_image_input
    return bool(are_tables) and not spec.has_same_columns(previous_spec)


def _find_stale_head_weights(model: nn.Module, previous_spec: DataSpec, spec: DataSpec) -> list[str]:
    """Return the head's weight names if the labels changed. They must not be loaded, even if their shapes match."""
    if previous_spec.tags and spec.tags and previous_spec.tags != spec.tags:
        return _find_head_weights(model, len(spec.tags))
    previous_classes = [str(label) for label in previous_spec.classes or []]
    classes = [str(label) for label in spec.classes or []]
    if previous_classes and classes and previous_classes != classes:
        return _find_head_weights(model, len(classes))
    return []


def _find_head_weights(model: nn.Module, output_size: int) -> list[str]:
    """Return the weight names of a built-in model's head, or else of the last layer with `output_size` outputs."""
    if isinstance(model, ModuleEnsemble):
        return [
            f"members.{index}.{name}"
            for index, fold_model in enumerate(model.members)
            for name in _find_head_weights(fold_model, output_size)
        ]
    if has_capability(type(model), Capability.BUILT_IN) and hasattr(model, "head"):
        return [name for name, _ in model.named_parameters() if name.startswith(("head.", "shortcut."))]
    last_layer: list[str] = []
    last_matching_layer: list[str] = []
    for prefix, module in model.named_modules():
        parameters = dict(module.named_parameters(prefix, recurse=False))
        if parameters:
            last_layer = list(parameters)
        if any(parameter.ndim > 1 and len(parameter) == output_size for parameter in parameters.values()):
            last_matching_layer = list(parameters)
    return last_matching_layer or last_layer
