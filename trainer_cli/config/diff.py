"""Selecting the config keys that can affect a run's results, and diffing two configs on those keys."""

import json
from collections.abc import Collection
from typing import Any

from trainer_cli import registry
from trainer_cli.config.built_in_options import read_built_in_attribute
from trainer_cli.config.components import ComponentNode, list_components
from trainer_cli.config.merging import Tree, copy_tree, find_matching_keys, get_node
from trainer_cli.errors import InputError

RESULT_NEUTRAL_KEYS = {
    "train": (
        "save_dir",
        "start_pass",
        "num_passes",
        "num_steps",
        "max_steps",
        "refit",  # It adds a second phase, and leaves the first unchanged.
        "strategy",
        "activation_checkpointing",
        "on_nan",
        "allow",
    ),
    "data": ("workers",),
    "task": ("metrics", "generation_metrics"),
}
# For these `train` keys, `auto` compares equal to false. A graph replay computes the same values as the eager step,
# and a stored run's plan records whether it used deterministic kernels.
_AUTO_EQUALS_DISABLED_KEYS = ("cuda_graph", "deterministic")
_OBSERVER_COMPONENT_TYPES = ("hook", "op")


def get_result_affecting_settings(config_tree: Tree, observer_types: Collection[str] = ()) -> Tree:
    """Return a copy of `config_tree` without the keys that cannot affect results.

    `observer_types` lists additional hook and op types that set `observes_only`, and whose code may not be loaded.
    """
    tree = copy_tree(config_tree)
    for component in reversed(list_components(tree)):
        is_listed = component.component_type in _OBSERVER_COMPONENT_TYPES and component.type in observer_types
        if is_listed or _is_observer(component):
            del get_node(tree, component.key_path[:-1])[component.key_path[-1]]
    for section, keys in RESULT_NEUTRAL_KEYS.items():
        for key in keys:
            tree[section].pop(key, None)
    for key in _AUTO_EQUALS_DISABLED_KEYS:
        if tree["train"].get(key) == "auto":
            tree["train"][key] = False
    # The LoRA base and the imported files are compared by content.
    (tree["train"].get("lora") or {}).pop("base", None)
    del tree["imports"]
    del tree["sweep"]
    tree["hooks"] = {name: hook for name, hook in tree["hooks"].items() if hook}
    return tree


def list_observer_types(config_tree: Tree) -> list[str]:
    """Return the types of the user-defined hooks and ops in `config_tree` that set `observes_only`."""
    components = list_components(config_tree)
    return [component.type for component in components if not component.is_built_in and _is_observer(component)]


def diff_configs(old_config: Tree, new_config: Tree, old_observer_types: Collection[str] = ()) -> list[str]:
    """Return a line for each difference between two configs that can affect results."""
    old_settings = get_result_affecting_settings(old_config, old_observer_types)
    new_settings = get_result_affecting_settings(new_config)
    _remove_data_paths(old_settings)
    _remove_data_paths(new_settings)
    return diff_trees(old_settings, new_settings)


def diff_trees(old_node: Any, new_node: Any) -> list[str]:
    """Return a line `key: old -> new` for each leaf that differs."""
    old_values = flatten_tree(old_node)
    new_values = flatten_tree(new_node)
    return [
        f"{key}: {json.dumps(old_values.get(key))} -> {json.dumps(new_values.get(key))}"
        for key in old_values | new_values
        if old_values.get(key) != new_values.get(key)
    ]


def flatten_tree(node: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `node` by dotted path. A list without mappings is one leaf, and an empty one is omitted."""
    if isinstance(node, dict):
        children = node
    elif isinstance(node, list) and any(isinstance(item, dict) for item in node):
        children = dict(enumerate(node))
    else:
        return {prefix[:-1]: node} if node != [] else {}
    leaves: dict[str, Any] = {}
    for name, child in children.items():
        leaves |= flatten_tree(child, f"{prefix}{name}.")
    return leaves


def _remove_data_paths(tree: Tree) -> None:
    """Remove the `path_options` of built-in sources, whose data is compared by content and may therefore move."""
    for component in list_components(tree):
        if component.component_type == "source" and component.is_built_in:
            for pattern in read_built_in_attribute("source", component.type, "path_options", ()):
                for parent, key in find_matching_keys(component.node, pattern):
                    del parent[key]


def _is_observer(component: ComponentNode) -> bool:
    if component.component_type not in _OBSERVER_COMPONENT_TYPES:
        return False
    if component.is_built_in:
        return read_built_in_attribute(component.component_type, component.type, "observes_only", False)
    # A stored config can name any module, so only modules that are already loaded are inspected.
    if "." in component.type and not registry.is_module_loaded(component.type):
        return False
    try:
        return getattr(registry.resolve_component(component.component_type, component.type), "observes_only", False)
    except InputError:
        return False
