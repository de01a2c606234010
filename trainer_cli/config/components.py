"""Locating the components in a config tree."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainer_cli import registry
from trainer_cli.config.merging import KEYED_BY_NAME, KeyPath, Tree, get_node
from trainer_cli.config.options import get_signature
from trainer_cli.config.schema import (
    Component,
    ComponentMarker,
    HookConfig,
    NamedOptimizerConfig,
    OpConfig,
    OptimizerConfig,
)
from trainer_cli.errors import InputError

COMPONENT_SCHEMAS: dict[str, type[Component]] = {"optimizer": OptimizerConfig, "op": OpConfig, "hook": HookConfig}
_DEFAULT_TYPES = {"model": "mlp", "task": "classification", "optimizer": "adamw", "schedule": "constant"}


class ComponentNode(NamedTuple):
    """A component's mapping in a config tree. Changes to `node` modify the tree."""

    component_type: str
    key_path: KeyPath
    node: Tree

    @property
    def type(self) -> str:
        """The registered name or dotted path of the component."""
        return str(self.node["type"])

    @property
    def is_built_in(self) -> bool:
        return registry.is_built_in(self.component_type, self.type)

    @property
    def schema_keys(self) -> list[str]:
        """The keys that belong to the config's schema and not to the constructor."""
        if self.component_type == "optimizer" and self.key_path[0] == "optimizers":
            return list(NamedOptimizerConfig.model_fields)
        return list(COMPONENT_SCHEMAS.get(self.component_type, Component).model_fields)

    @property
    def options(self) -> Tree:
        """The constructor's arguments. They include an optimizer's `lr` if it is set."""
        schema_keys = self.schema_keys
        return {
            key: value
            for key, value in self.node.items()
            if key not in schema_keys or (key == "lr" and value is not None)
        }


def _list_child_paths(tree: Tree, *key_path: str) -> list[KeyPath]:
    node = get_node(tree, key_path)
    if isinstance(node, dict):
        return [(*key_path, key) for key in node]
    if isinstance(node, list):
        return [(*key_path, index) for index in range(len(node))]
    return []


def _iterate_component_paths(tree: Tree) -> Iterator[tuple[str, KeyPath]]:
    """Yield the component type and key path of each position at which the schema expects a component."""
    yield "model", ("model",)
    yield "task", ("task",)
    for key_path in _list_child_paths(tree, "optimizers") or [("optimizer",)]:
        yield "optimizer", key_path
        yield "schedule", (*key_path, "schedule")
    yield "source", ("data", "train")
    validation_node = get_node(tree, ("data", "val"))
    if isinstance(validation_node, dict) and "type" not in validation_node:
        yield from (("source", key_path) for key_path in _list_child_paths(tree, "data", "val"))
    else:
        yield "source", ("data", "val")
    yield "source", ("data", "test")
    yield "sampler", ("data", "sampler")
    yield "collate", ("data", "collate")
    yield from (("op", key_path) for key_path in _list_child_paths(tree, "data", "ops"))
    yield from (("callback", key_path) for key_path in _list_child_paths(tree, "data", "callbacks"))
    yield from (("hook", key_path) for key_path in _list_child_paths(tree, "hooks"))


def _is_component_mapping(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("type"), str)


def list_components(tree: Tree) -> list[ComponentNode]:
    """Return the components at the positions that the schema defines. It imports no component."""
    candidates = (
        ComponentNode(component_type, key_path, get_node(tree, key_path))
        for component_type, key_path in _iterate_component_paths(tree)
    )
    return [candidate for candidate in candidates if _is_component_mapping(candidate.node)]


def list_components_recursively(
    tree: Tree, may_import: Callable[[ComponentNode], bool] = lambda _: True
) -> list[ComponentNode]:
    """Return all components, including those in other components' options, such as a task's loss.

    Nested components are found through type hints, so each component that `may_import` accepts is imported. Bare
    names of nested components are expanded in `tree`.
    """
    components = list_components(tree)
    for component in components:  # The list grows during the iteration.
        if component.component_type != "metric" and may_import(component):
            components += _iterate_nested_components(component)
    return components


def _iterate_nested_components(component: ComponentNode) -> Iterator[ComponentNode]:
    try:
        factory = registry.resolve_component(component.component_type, component.type)
        options = get_signature(component.component_type, factory).options
    except InputError:  # The validation of `component` reports this error.
        return
    for name, option in options.items():
        value = component.node.get(name)
        if option.marker is None or value is None:
            continue
        # Each slot is a container, a key in it, and its path relative to `component`.
        slots: list[tuple[Any, str | int, KeyPath]] = [(component.node, name, (name,))]
        if isinstance(value, list):
            slots = [(value, index, (name, index)) for index in range(len(value))]
        for parent, key, relative_path in slots:
            if isinstance(parent[key], str):
                parent[key] = _expand_bare_name(parent[key], option.marker)
            if isinstance(parent[key], dict) and option.component_type == "loss" and hasattr(factory, "default_loss"):
                parent[key] = {"type": factory.default_loss, **parent[key]}
            if _is_component_mapping(parent[key]):
                yield ComponentNode(option.marker.component_type, (*component.key_path, *relative_path), parent[key])


def _expand_bare_name(name: str, marker: ComponentMarker) -> Tree:
    is_registered = name in registry.list_names(marker.component_type)
    if marker.type_of_paths and not is_registered and ("/" in name or os.path.exists(name)):  # noqa: PTH110
        return {"type": marker.type_of_paths, "path": name}
    return {"type": name}


def expand_component_types(tree: Tree) -> None:
    """Set each component's `type` in place, where a bare name, the component's key or a default implies it."""
    for component_type, key_path in _iterate_component_paths(tree):
        parent = get_node(tree, key_path[:-1])
        node = get_node(tree, key_path)
        key = key_path[-1]
        default_type = str(key) if key_path[:-1] in KEYED_BY_NAME else _DEFAULT_TYPES.get(component_type)
        if isinstance(node, str):
            parent[key] = {"type": node}
        elif isinstance(node, dict) and "type" not in node and default_type:
            parent[key] = {"type": default_type, **node}
        elif component_type in _DEFAULT_TYPES and isinstance(parent, dict) and node is None:
            parent[key] = {"type": default_type}
