"""Restrictions on stored configs and models that the user has not marked as trusted."""

import copy
from collections.abc import Iterator, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from trainer_cli import registry
from trainer_cli.config.built_in_options import read_built_in_attribute
from trainer_cli.config.components import ComponentNode, expand_component_types, list_components_recursively
from trainer_cli.config.merging import Tree, find_interpolations, format_key_path, get_node
from trainer_cli.errors import InputError, UntrustedConfigError, format_indented_list
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.urls import find_urls, is_same_bucket, is_url

# Metrics in torchmetrics' other modules download models.
_ALLOWLISTED_METRIC_MODULES = ("torchmetrics.classification", "torchmetrics.regression")
_CODE_FLAG_OPTIONS = ("trust_remote_code", "use_kernels")
# Any other implementation may be a kernel from the hub, also FlashAttention if its package is not installed.
_BUILT_IN_IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


def check_untrusted_config(stored_config: Tree, location: str, for_training: bool) -> None:
    """Raise `InputError` if the config stored at `location` could run code, read the environment or upload data.

    Hooks run only during training, so their uploads are rejected only with `for_training`.
    """
    if reasons := list(iterate_trust_reasons(stored_config, location, for_training)):
        details = format_indented_list(f"The config in {location} is untrusted, and it has:", reasons)
        raise UntrustedConfigError(
            f"{details}\nPass your own config with --config, or add --trust-code if you trust its origin."
        )


def find_foreign_urls(stored_config: Tree, location: str) -> frozenset[str]:
    """Return the data URLs of a stored config that are outside the bucket of its `location`."""
    return frozenset(url for url in find_urls(stored_config.get("data")) if not is_same_bucket(url, location))


def list_code_options(options: Mapping[str, Any]) -> list[str]:
    """Return the keys of `model.options` with which transformers may download or import code."""
    return [
        name
        for name, value in options.items()
        if (name in _CODE_FLAG_OPTIONS and str(value).lower() != "false")
        or (name.endswith("_implementation") and value not in _BUILT_IN_IMPLEMENTATIONS)
    ]


def check_no_stored_code(code_names: list[str], location: str) -> None:
    """Raise `InputError` if the model at `location` refers to any functions or classes, listed in `code_names`."""
    if code_names:
        details = format_indented_list(f"{location} is untrusted, and its model uses:", code_names)
        raise InputError(f"{details}\nAdd --trust-code if you trust its origin.")


def iterate_trust_reasons(stored_config: Tree, location: str, for_training: bool) -> Iterator[str]:
    """Yield each setting for which `check_untrusted_config` rejects `stored_config`."""
    tree = copy.deepcopy(stored_config)
    expand_component_types(tree)
    yield from (f"{key}: {tree[key]}" for key in ("imports", "base") if tree.get(key))
    yield from (f"{format_key_path(key_path)}: an interpolation" for key_path in find_interpolations(tree))
    lora_base = get_node(tree, ("train", "lora", "base"))
    if is_url(lora_base) and not is_same_bucket(lora_base, location):
        yield f"train.lora.base: {lora_base}"
    for component in list_components_recursively(tree, may_import=_is_allowlisted):
        config_path = format_key_path(component.key_path)
        if not _is_allowlisted(component):
            yield f"{config_path}.type: {component.type}"
        if str(component.node.get("trust_remote_code", False)).lower() != "false":
            yield f"{config_path}.trust_remote_code"
        if component.component_type == "model" and isinstance(options := component.node.get("options"), dict):
            yield from (f"{config_path}.options.{name}" for name in list_code_options(options))
        if for_training and component.component_type == "hook" and component.is_built_in:
            if tracking_uri := component.node.get("tracking_uri"):
                yield f"{config_path}.tracking_uri: {tracking_uri}"
            if read_built_in_attribute("hook", component.type, "uploads_run_data", False):
                yield f"{config_path}: a hook that sends the run's values to a server"


def _is_allowlisted(component: ComponentNode) -> bool:
    component_type = component.component_type
    if component_type == "metric":
        return _is_allowlisted_metric(component.type)
    if component.is_built_in:
        return True
    module_name, _, class_name = component.type.rpartition(".")
    if not module_name:
        is_user_registered = component.type in registry.list_names(component_type)
        return not is_user_registered and registry.find_torch_class(component_type, component.type) is not None
    if module_name in ("torch.optim.lr_scheduler", "torch.utils.data"):
        return registry.find_torch_class(component_type, class_name) is not None
    return module_name in ("torch.nn", "torch.optim") and _has_class(import_module(module_name), class_name)


def _is_allowlisted_metric(name: str) -> bool:
    if name.islower() and "." not in name:  # It is one of a task's built-in metrics.
        return True
    module_name, _, class_name = name.rpartition(".")
    if module_name not in ("", "torchmetrics", *_ALLOWLISTED_METRIC_MODULES):
        return False
    modules = (import_optional(metric_module, f"The metric {name}") for metric_module in _ALLOWLISTED_METRIC_MODULES)
    return any(_has_class(module, class_name) for module in modules)


def _has_class(module: ModuleType, name: str) -> bool:
    return isinstance(vars(module).get(name), type)
