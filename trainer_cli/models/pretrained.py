"""Loading models from transformers, and storing their architectures."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.extras import import_optional

Architecture = dict[str, Any]  # A transformers config as a dict.
GENERATION_CONFIG_KEY = "generation_config"  # The key under which an architecture has the generation settings.

# A stored architecture is untrusted input, and these keys can make transformers download code.
_CODE_LOADING_KEYS = re.compile(
    r"^_|^(auto_map|custom_pipelines|quantization_config|(use_)?kernels?(_config)?)$|implementation"
    r"|^(pretrained|pretrained_cfg_overlay|checkpoint_path|cache_dir|use_pretrained_backbone)$"
)
_RANDOM_INITIALIZERS = frozenset({"normal_", "uniform_", "kaiming_uniform_"})
_MIN_SKIPPED_INITIALIZATION_SIZE = 2**18


@dataclass(frozen=True)
class LoadReport:
    """The result of loading a pretrained model."""

    new_parameter_names: list[str] = field(default_factory=list)  # These are missing from the pretrained weights.
    hub_revision: str | None = None  # The commit, if the model came from the hub.


_load_reports: WeakKeyDictionary[nn.Module, LoadReport] = WeakKeyDictionary()


def set_load_report(model: nn.Module, report: LoadReport) -> None:
    _load_reports[model] = report


def get_load_report(model: nn.Module) -> LoadReport:
    """Return the report of a pretrained model, or an empty one for any other model."""
    return _load_reports.get(model, LoadReport())


def import_transformers() -> ModuleType:
    """Import transformers, and disable its progress bars and its log messages below the error level."""
    transformers = import_optional("transformers", "A pretrained model")
    if transformers.logging.get_verbosity() != transformers.logging.ERROR:  # Setting a level visits every logger.
        transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def disable_hub_kernels() -> AbstractContextManager[Any]:
    """Return a context manager that stops transformers from downloading GPU kernel code from the hub."""
    return mock.patch.dict(os.environ, {"USE_HUB_KERNELS": "NO"})


def load_headless_model(name: str, saved_architecture: Architecture | None) -> Any:
    """Return the transformers model `name` without a task head, in fp32.

    With `saved_architecture`, the hub is not accessed, and the caller must load the weights from a checkpoint.
    """
    auto_class = import_transformers().AutoModel
    options = {"trust_remote_code": False, "dtype": torch.float32}
    with disable_hub_kernels():
        try:
            if saved_architecture:
                return auto_class.from_config(deserialize_architecture(saved_architecture), **options)
            model, loading_info = auto_class.from_pretrained(name, output_loading_info=True, **options)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"cannot load '{name}': {str(error).strip().splitlines()[0]}") from None
    check_body_is_loaded(model, loading_info["missing_keys"], name)
    copy_memory_mapped_tensors(model)
    return model


def is_body_weight(model: Any, name: str) -> bool:
    """Return whether the weight `name` is outside the task head of the transformers model `model`."""
    return model.base_model is model or name.startswith(f"{model.base_model_prefix}.")


def check_body_is_loaded(model: Any, unloaded_names: Iterable[str], model_name: str) -> None:
    """Raise `InputError` if any of `unloaded_names` is a weight of `model` outside its task head and its pooler."""
    body_names = [
        name for name in unloaded_names if is_body_weight(model, name) and not re.search(r"pooler|^lm_head\.", name)
    ]
    if body_names:
        raise InputError(
            f"'{model_name}' has no weights for {format_truncated_list(sorted(body_names), 3)} with the shapes that "
            "its config.json specifies, so they would remain randomly initialized. "
            "Choose a model whose weights are complete."
        )


def copy_memory_mapped_tensors(model: nn.Module) -> None:
    """Copy the tensors that are still mapped from a weights file, which may change and may misalign them."""
    for tensor in (*model.parameters(), *model.buffers()):
        storage = tensor.untyped_storage()
        if tensor.is_cpu and not (storage.resizable() or storage.filename):  # Named files are FSDP's scratch files.
            tensor.data = tensor.data.clone()


class _ZeroInitialization(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _RANDOM_INITIALIZERS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter) and tensor.numel() >= _MIN_SKIPPED_INITIALIZATION_SIZE:
                tensor.detach().zero_()
                return tensor
        return function(*args, **kwargs)


@contextmanager
def skip_random_initialization() -> Iterator[None]:
    """Fill large parameters with zeros instead of random values, for a model whose weights will all be loaded."""
    with _ZeroInitialization():
        yield


def set_pad_token_id(model: Any, pad_token_id: int | None) -> None:
    """Store `pad_token_id` in the config of `model`, unless it is None.

    A decoder needs it to classify a text at its last non-padding token.
    """
    if pad_token_id is not None:
        model.config.pad_token_id = pad_token_id
        model.config.get_text_config().pad_token_id = pad_token_id


def serialize_architecture(model: Any) -> Architecture:
    """Return the config of a transformers model without the keys that could load code, and any generation config."""
    architecture = _remove_code_loading_keys(model.config.to_dict())
    if generation_config := getattr(model, "generation_config", None):
        settings = json.loads(generation_config.to_json_string())
        architecture[GENERATION_CONFIG_KEY] = {key: value for key, value in settings.items() if key[0] != "_"}
    return architecture


def deserialize_architecture(architecture: Architecture) -> Any:
    """Return the transformers config for a stored architecture, without the keys that could load code."""
    config = {key: value for key, value in architecture.items() if key != GENERATION_CONFIG_KEY}
    return import_transformers().AutoConfig.for_model(**_remove_code_loading_keys(config))


def restore_generation_config(model: Any, architecture: Architecture) -> None:
    """Set the generation config that `architecture` has, if any, on a model that was built from it."""
    if settings := architecture.get(GENERATION_CONFIG_KEY):
        model.generation_config = import_transformers().GenerationConfig(**settings)


def is_code_loading_key(key: str) -> bool:
    """Return whether the key of a transformers config can make transformers download code."""
    return bool(_CODE_LOADING_KEYS.search(key))


def _remove_code_loading_keys(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    if not re.fullmatch(r"[\w.-]*", str(config.get("architecture", ""))):  # timm would interpret it as a URL.
        raise InputError(f"architecture='{config['architecture']}' in the model's config is not an architecture name.")
    return {
        str(key): _remove_code_loading_keys(value) for key, value in config.items() if not is_code_loading_key(str(key))
    }
