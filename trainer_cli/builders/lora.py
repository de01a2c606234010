"""Building a LoRA model: loading its base, verifying that against the recorded digest, and adding adapters."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer_cli.builders import components
from trainer_cli.builders.base_changes import (
    BaseChanges,
    extract_base_weights,
    get_transformers_option,
    is_transformers_factory,
)
from trainer_cli.checkpoint.base_weights import BaseWeights, digest_weights
from trainer_cli.checkpoint.lookup import contains_config, open_saved_model
from trainer_cli.checkpoint.reader import Checkpoint, SavedModel
from trainer_cli.checkpoint.retained_base import find_retained_base
from trainer_cli.checkpoint.weights import Weights, load_matching_weights, load_weights, read_weights, read_weights_file
from trainer_cli.config.merging import format_key_path, iterate_leaves
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.schema import DataSpec
from trainer_cli.engine.modes import match_parameter_names
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.models import lora
from trainer_cli.models.backbone import Backbone
from trainer_cli.models.pretrained import GENERATION_CONFIG_KEY, Architecture, get_load_report
from trainer_cli.models.token_rows import add_row_adapters
from trainer_cli.utils.log import set_terminal_log_level
from trainer_cli.utils.randomness import derive_seed, fork_global_rngs
from trainer_cli.utils.urls import is_same_bucket, is_url, replace_local_paths_with_urls

_UNCHECKED_ARCHITECTURE_KEYS = ("transformers_version", "dtype")  # The digest of the weights covers the dtype.
_PRECISIONS_WITHOUT_AUTOCAST = ("fp32", "tf32")


def validate_lora_config(config: TrainerConfig, saved_base: BaseWeights | None) -> None:
    """Raise `InputError` if `train.lora`, or its absence, conflicts with the config or with the saved model."""
    if saved_base and not config.train.lora:
        raise InputError(
            "train.lora=null, but the saved model was trained with LoRA. To merge its adapters and train all the "
            "weights, start a new run from it with --init-model-path."
        )
    if config.train.lora and config.data.folds:
        raise InputError(f"data.folds={config.data.folds} cannot be combined with train.lora. Use data.val_fraction.")
    dtype = get_transformers_option(config, "dtype")
    if dtype not in (None, "fp32", "auto") and not config.train.lora:
        raise InputError(
            f"model.dtype={dtype} applies only to frozen weights and requires train.lora: trained weights would lose "
            "most updates to rounding. To compute in 16 bits, set train.precision."
        )


def resolve_base_dtype(
    config: TrainerConfig, saved_architecture: Architecture | None, device: torch.device
) -> TrainerConfig:
    """Return the config to construct the model from, in which `model.dtype: auto` is resolved where possible.

    `saved_architecture` is that of a saved LoRA model, whose base must be loaded in the same dtype on every device.
    The result keeps `auto` only where the dtype of the pretrained weights applies.
    """
    if get_transformers_option(config, "dtype") != "auto":
        return config
    if saved_architecture:
        return override_model_options(config, {"dtype": saved_architecture.get("dtype") or "fp32"})
    if config.train.lora and device.type == "cuda" and not config.train.init_model_path:
        return config
    return override_model_options(config, {"dtype": "fp32"})


def build_base_model(
    config: TrainerConfig, spec: DataSpec, base: BaseWeights | None, saved_model: SavedModel
) -> nn.Module:
    """Construct the pretrained base of `saved_model`, from the commit or directory that `base` records."""
    if base and is_transformers_factory(config):
        options = {"revision": base.revision} if base.revision else {}
        if base.directory and not Path(config.model.options["name"]).is_dir() and Path(base.directory).is_dir():
            options["name"] = base.directory
        config = override_model_options(config, options)
    try:
        with set_terminal_log_level():  # A head that is missing from the base is loaded later.
            return components.build_model(config, spec, None)
    except InputError as error:
        raise InputError(
            f"{saved_model.name} contains only adapters, and their base is missing. {error} If it has moved, set "
            "model.name."
        ) from None


def validate_base_architecture(
    saved_architecture: Architecture | None, architecture: Architecture | None, saved_model: SavedModel
) -> None:
    """Raise `InputError` if the base's config.json has changed, since the same weights then compute other outputs."""
    saved_values = dict(iterate_leaves(saved_architecture))
    for key_path, value in iterate_leaves(json.loads(json.dumps(architecture))):
        is_checked = key_path[0] != GENERATION_CONFIG_KEY and key_path[-1] not in _UNCHECKED_ARCHITECTURE_KEYS
        if is_checked and saved_values.get(key_path, value) != value:
            raise InputError(
                f"{saved_model.name} contains only adapters, and their base has changed: "
                f"{format_key_path(key_path)}={value} in its config.json was {saved_values[key_path]}. Restore that "
                "value."
            )


def adapt_new_base(
    model: nn.Module,
    config: TrainerConfig,
    initial_model: SavedModel | None,
    missing_names: list[str],
    changes: BaseChanges,
) -> BaseWeights:
    """Add adapters to `model`, which has its initial weights, and return the description of its base.

    `missing_names` lists the parameters that `train.init_model_path` did not supply. They are trained in full.
    """
    path = config.train.init_model_path and _resolve_stable_path(config.train.init_model_path, initial_model)
    new_names = sorted(missing_names if path else _list_randomly_initialized_parameters(model))
    digest = digest_weights(_get_base_parameters(model, new_names))
    _add_adapters(model, config, new_names, changes)
    model_name = config.model.options.get("name")
    is_directory = isinstance(model_name, str) and Path(model_name).is_dir()
    return BaseWeights(
        digest=digest,
        revision=get_load_report(model).hub_revision,
        path=path,
        directory=str(Path(str(model_name)).resolve()) if is_directory else None,
        is_published=not path,
        new_parameters=new_names,
    )


def adapt_saved_base(
    model: nn.Module, config: TrainerConfig, base: BaseWeights, saved_model: SavedModel, changes: BaseChanges
) -> BaseWeights:
    """Load the base of `saved_model` into a newly constructed `model`, verify it, and add adapters.

    The caller loads the adapters' weights. Raises `InputError` if the base is missing or has changed.
    """
    assert config.train.lora
    base = load_saved_base(model, config, base, saved_model)
    has_same_targets = saved_model.read_config_dict()["train"]["lora"]["targets"] == config.train.lora.targets
    read_saved_names = partial(read_weights, saved_model, True) if has_same_targets else None
    _add_adapters(model, config, base.new_parameters, changes, read_saved_names)
    return base


def load_saved_base(model: nn.Module, config: TrainerConfig, base: BaseWeights, saved_model: SavedModel) -> BaseWeights:
    """Load and verify the base of `saved_model`, and return `base` with its current location."""
    assert config.train.lora
    path = config.train.lora.base or base.path
    if base.is_included:
        load_matching_weights(model, extract_base_weights(read_weights(saved_model), model))
        path = config.train.init_model_path and _resolve_stable_path(config.train.init_model_path, saved_model)
    elif path and not config.train.lora.base and (retained_base := find_retained_base(saved_model, base)):
        path = retained_base.name
        _load_base_weights(model, read_weights(retained_base, True), path)
    elif path:
        _load_base_from_path(model, config, path, saved_model)
    digest = digest_weights(_get_base_parameters(model, base.new_parameters), reference_digest=base.digest)
    if digest != base.digest and not base.is_included:  # In a bundle, `also_train` may have changed the base.
        origin = path or config.model.options.get("name") or f"model.type={config.model.type}"
        raise InputError(
            f"{saved_model.name} contains only adapters, and their base has changed: the weights of {origin} differ "
            "from those that they were trained on. Restore the original weights and model options."
        )
    return base.model_copy(update={"path": path or None, "is_included": False, "digest": digest})


def _load_base_from_path(model: nn.Module, config: TrainerConfig, path: str, saved_model: SavedModel) -> None:
    assert config.train.lora
    user_paths = (saved_model.name, config.train.init_model_path, config.train.lora.base)
    if is_url(path) and not any(is_same_bucket(path, user_path) for user_path in user_paths):
        raise InputError(
            f"{saved_model.name} records its base at {path}. To allow reading it, set train.lora.base={path}."
        )
    try:
        weights = read_weights(open_saved_model(path), True) if contains_config(path) else read_weights_file(path, True)
    except InputError as error:
        raise InputError(
            f"{saved_model.name} contains only adapters, and their base is missing: {error} "
            "If it has moved, set train.lora.base."
        ) from None
    _load_base_weights(model, weights, path)


def _load_base_weights(model: nn.Module, weights: Weights, path: str) -> None:
    with set_terminal_log_level():
        load_weights(model, extract_base_weights(weights, model), path, missing_policy="rand")


def _resolve_stable_path(path: str, saved_model: SavedModel | None) -> str:
    """Return an absolute path or URL for `path`. For a checkpoint, a link such as `best` is resolved."""
    if isinstance(saved_model, Checkpoint):
        return replace_local_paths_with_urls(str(saved_model.path.resolve()))
    return path if "://" in path else str(Path(path).resolve())


def _get_base_parameters(model: nn.Module, new_names: list[str]) -> dict[str, nn.Parameter]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in parameters if name not in new_names}


def _add_adapters(
    model: nn.Module,
    config: TrainerConfig,
    new_names: list[str],
    changes: BaseChanges,
    read_saved_names: Callable[[], Iterable[str]] | None = None,
) -> None:
    assert config.train.lora
    parameters = dict(model.named_parameters(remove_duplicate=False))
    trained_names = set(new_names) & parameters.keys()
    for pattern in config.train.lora.also_train:
        trained_names |= match_parameter_names(list(parameters), pattern, "train.lora.also_train")
    # Trained parameters are kept in fp32, and only autocast reconciles them with 16-bit activations.
    half_precision_names = sorted(name for name in trained_names if parameters[name].element_size() == 2)
    del parameters  # It would keep the unquantized weights in memory.
    changes.apply_to_base(model, trained_names)
    has_dtype_conflict = half_precision_names and config.train.precision in _PRECISIONS_WITHOUT_AUTOCAST
    if get_transformers_option(config, "dtype") == "auto":
        if has_dtype_conflict or not _has_native_dtype_support(model, config):
            model.float()  # This is exact, so the base keeps the values that the run started from.
    elif has_dtype_conflict:
        raise InputError(
            f"train.precision={config.train.precision} cannot mix 16-bit frozen weights with the fp32 trained weights "
            f"{format_truncated_list(half_precision_names, 3)}. Set train.precision to the value of model.dtype."
        )
    with fork_global_rngs(derive_seed(config.train.seed, "lora")):
        lora.add_adapters(model, config.train.lora, trained_names, read_saved_names)
    if changes.token_ids:
        add_row_adapters(model, changes.token_ids)


def _has_native_dtype_support(model: nn.Module, config: TrainerConfig) -> bool:
    """Return whether the run's device is a GPU that computes in the model's dtype without emulation."""
    parameter = next(model.parameters())
    is_sharding_pending = config.train.strategy == "fsdp" and config.train.device != "cpu" and torch.cuda.is_available()
    if not (parameter.is_cuda or is_sharding_pending):
        return False
    return parameter.dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)


def _list_randomly_initialized_parameters(model: nn.Module) -> list[str]:
    """Return the names of the parameters of `model` that are missing from its pretrained weights."""
    backbone_prefixes = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, Backbone))
    if backbone_prefixes:
        return [name for name, _ in model.named_parameters() if not name.startswith(backbone_prefixes)]
    return get_load_report(model).new_parameter_names


def override_model_options(config: TrainerConfig, options: Mapping[str, Any]) -> TrainerConfig:
    """Return a copy of `config` with `options` set in its model. They are not validated."""
    return config.model_copy(update={"model": config.model.model_copy(update=options)})
