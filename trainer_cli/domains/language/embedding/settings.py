"""Reading the files with which sentence-transformers describes a model's pooling, layers and prompts."""

import json
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

from trainer_cli.errors import InputError
from trainer_cli.utils.extras import import_optional

MODULES_FILE = "modules.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
MODEL_FILE = "config_sentence_transformers.json"
# The flag of each pooling mode in a pooling config. Several modes are concatenated in this order.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_LAYER_OPTIONS = {
    "Dense": ("in_features", "out_features", "bias", "activation_function"),
    "LayerNorm": ("dimension",),
    "Dropout": ("dropout",),
    "Normalize": (),
}
_TRANSFORMER_OPTIONS = ("max_seq_length", "do_lower_case", "unpad_inputs", "modality_config")
# An option that is not implemented must be unset, or have one of these values.
_NEUTRAL_VALUES = ("sentence_embedding", "token_embeddings", "feature-extraction")


@dataclass(frozen=True)
class SentenceSettings:
    """A model's published settings. The defaults are those of a model that has no `modules.json`."""

    pooling_modes: list[str] = field(default_factory=list)
    pools_prompt: bool = True
    layers: list[dict[str, Any]] = field(default_factory=list)
    """The modules after the pooling. Each has its `type`, the `path` of its directory, and its `options`."""
    max_length: int | None = None
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None


def find_model_file(name: str, revision: str | None, file_name: str) -> Path | None:
    """Return a file of the model with this hub name or directory, or None if the model has no such file.

    Raise `InputError` if the hub is unreachable and the cache does not record whether the file exists.
    """
    if Path(name).is_dir():
        return Path(name, file_name) if Path(name, file_name).is_file() else None
    hub = import_optional("huggingface_hub", f"The model {name}")
    try:
        return Path(hub.hf_hub_download(name, file_name, revision=revision))
    except hub.errors.LocalEntryNotFoundError as error:
        # A mirror's 404 omits the hub's error header, so the library reports it like a failed connection.
        cause = error.__cause__
        is_missing = isinstance(cause, hub.errors.HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND
        if not is_missing and hub.try_to_load_from_cache(name, file_name, revision=revision) is None:
            raise InputError(
                f"Cannot determine whether '{name}' has {file_name}: the hub is unreachable, and the file is not "
                "cached. Run the command once with access to the hub, or set the model's name to a local directory."
            ) from None
        return None
    except (hub.errors.EntryNotFoundError, hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
        return None


def load_sentence_settings(name: str, revision: str | None) -> SentenceSettings:
    """Return the settings of the model `name`. Raise `InputError` for a module or an option that is not supported."""
    try:
        return _load_settings(name, revision)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read the sentence-transformers files of '{name}': {error!r:.200}") from None


def _load_settings(name: str, revision: str | None) -> SentenceSettings:
    def read_json(file_name: str, is_required: bool = False) -> Any:
        path = find_model_file(name, revision, file_name)
        if path is None and is_required:
            raise InputError(f"'{name}' has no {file_name}, which its {MODULES_FILE} requires.")
        return json.loads(path.read_text(encoding="utf-8")) if path else {}

    modules = read_json(MODULES_FILE)
    if not modules:
        return SentenceSettings()
    module_types = [module["type"].rpartition(".")[2] for module in modules]
    is_standard = all(module["type"].startswith("sentence_transformers.") for module in modules)
    has_supported_layers = (
        module_types[:2] == ["Transformer", "Pooling"] and set(module_types[2:]) <= _LAYER_OPTIONS.keys()
    )
    if not (is_standard and has_supported_layers) or modules[0]["path"]:
        raise InputError(
            f"'{name}' has the modules {', '.join(module['type'] for module in modules)}. The supported ones are a "
            f"Transformer in the root directory, a Pooling, and then any of {', '.join(_LAYER_OPTIONS)}."
        )
    transformer_options = read_json(TRANSFORMER_FILE)
    _check_options(transformer_options, _TRANSFORMER_OPTIONS, f"{name}/{TRANSFORMER_FILE}")
    if extra_modalities := (transformer_options.get("modality_config") or {}).keys() - {"text"}:
        raise InputError(f"'{name}' has the modality '{min(extra_modalities)}', but only text is supported.")
    layers = []
    for layer_type, module in zip(module_types[2:], modules[2:], strict=True):
        option_names = _LAYER_OPTIONS[layer_type]
        options = read_json(f"{module['path']}/config.json", is_required=bool(option_names))
        _check_options(options, option_names, f"{name}/{module['path']}/config.json")
        supported_options = {key: value for key, value in options.items() if key in option_names}
        layers.append({"type": layer_type, "path": module["path"], "options": supported_options})
    pooling_config = read_json(f"{modules[1]['path']}/config.json", is_required=True)
    model_options = read_json(MODEL_FILE)
    _check_options({"truncate_dim": model_options.get("truncate_dim")}, (), f"{name}/{MODEL_FILE}")
    return SentenceSettings(
        pooling_modes=_parse_pooling_modes(pooling_config, name),
        pools_prompt=pooling_config.get("include_prompt", True),
        layers=layers,
        max_length=transformer_options.get("max_seq_length"),
        lowercases=bool(transformer_options.get("do_lower_case")),
        prompts={key: text or "" for key, text in (model_options.get("prompts") or {}).items()},
        default_prompt_name=model_options.get("default_prompt_name"),
    )


def _check_options(options: dict[str, Any], supported_names: tuple[str, ...], location: str) -> None:
    for key, value in options.items():
        if key not in supported_names and value and value not in _NEUTRAL_VALUES:
            raise InputError(f"{location} has {key}={value!r:.80}, which is not supported. Choose another model.")


def _parse_pooling_modes(pooling: dict[str, Any], name: str) -> list[str]:
    modes = pooling.get("pooling_mode") or [mode for mode, flag in POOLING_FLAGS.items() if pooling.get(flag)] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if not set(modes) <= POOLING_FLAGS.keys():
        raise InputError(f"'{name}' has pooling_mode={modes}. The supported modes are {', '.join(POOLING_FLAGS)}.")
    return modes
