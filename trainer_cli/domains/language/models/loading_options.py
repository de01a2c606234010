"""`model.options`: keywords for transformers' `from_pretrained`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.models.pretrained import is_code_loading_key

IMPLEMENTATION_OPTIONS = ("attn_implementation", "experts_implementation")  # `from_config` takes these too.
_LOADING_OPTIONS = (
    *IMPLEMENTATION_OPTIONS,
    "trust_remote_code",
    "code_revision",
    "use_kernels",
    "variant",
    "use_safetensors",
)
_HINTS_BY_OPTION = {
    **dict.fromkeys(("dtype", "torch_dtype"), "Set model.dtype."),
    **dict.fromkeys(("quantization_config", "load_in_4bit", "load_in_8bit"), "Set model.quantization."),
    **dict.fromkeys(("device_map", "max_memory", "tp_plan"), "Set train.device, or --nproc with train.strategy."),
    "revision": "Set model.revision.",
    "token": "A config is saved with its run, so set HF_TOKEN in the environment.",
    "cache_dir": "Set HF_HOME in the environment.",
    "local_files_only": "Set HF_HUB_OFFLINE=1 in the environment.",
    "subfolder": "Download the model, and set model.name to that subdirectory.",
    "use_cache": "Training never uses the cache, and generation always does.",
}


class LoadingOptions(NamedTuple):
    keywords: dict[str, Any]  # These determine how the model is loaded.
    config_values: dict[str, Any]  # These replace values of its config.json.


def parse_loading_options(options: Mapping[str, Any], config: Any, trusts_remote_code: bool) -> LoadingOptions:
    """Split `options` into keywords and config values. `config` is None if only remote code can load it.

    Raises `InputError` for a name that is neither a supported keyword nor a key of `config`.
    """
    config_values = {name: value for name, value in options.items() if name not in _LOADING_OPTIONS}
    for name in config_values:
        if name in _HINTS_BY_OPTION:
            raise InputError(f"options.{name} is not supported. {_HINTS_BY_OPTION[name]}")
    if config_values and config is not None:
        _check_config_keys(config_values, config, "options", _LOADING_OPTIONS)
        config_values = _merge_nested_mappings(config_values, config.to_dict())
    elif not trusts_remote_code:
        config_values = {}  # Loading the model reports why it has no config.
    return LoadingOptions({name: options[name] for name in _LOADING_OPTIONS if name in options}, config_values)


def _merge_nested_mappings(values: Mapping[str, Any], original_mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with each mapping, such as `rope_parameters`, extended by its keys in `original_mapping`."""
    return {
        name: original_mapping[name] | _merge_nested_mappings(value, original_mapping[name])
        if isinstance(value, Mapping) and isinstance(original_mapping.get(name), dict)
        else value
        for name, value in values.items()
    }


def _check_config_keys(values: Mapping[str, Any], config: Any, path: str, other_names: tuple[str, ...] = ()) -> None:
    valid_names = [name for name in config.to_dict() if not is_code_loading_key(name) and name != "model_type"]
    for name, value in values.items():
        if name not in valid_names:
            hint = format_suggestion(name, [*valid_names, *other_names])
            raise InputError(f"{path}.{name} is not a key of the model's config. {hint}")
        if name in config.sub_configs and isinstance(value, Mapping):
            _check_config_keys(value, getattr(config, name), f"{path}.{name}")
