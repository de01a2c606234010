"""Validating a merged tree into a `TrainerConfig`, with all violations reported in one error."""

import copy
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trainer_cli import registry
from trainer_cli.config import schema
from trainer_cli.config.built_in_options import get_built_in_option_names
from trainer_cli.config.components import (
    ComponentNode,
    expand_component_types,
    list_components,
    list_components_recursively,
)
from trainer_cli.config.merging import (
    KeyPath,
    Tree,
    format_key_path,
    get_key_origin,
    get_node,
    merge_trees,
    resolve_interpolations,
)
from trainer_cli.config.options import REQUIRED, check_options, find_unknown_options, get_signature
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.config.values import ConfigViolation, validate_value
from trainer_cli.config.yaml_io import infer_scalar_types
from trainer_cli.errors import InputError, format_indented_list, format_suggestion
from trainer_cli.storage.bucket import check_url_has_no_credentials
from trainer_cli.storage.paths import to_path
from trainer_cli.utils import user_code
from trainer_cli.utils.urls import find_urls, is_url

_SECTION_SCHEMAS: dict[KeyPath, type[BaseModel]] = {
    (): TrainerConfig,
    ("train",): schema.TrainConfig,
    ("data",): schema.DataConfig,
    ("sweep",): schema.SweepConfig,
}


def validate_config(merged_tree: Tree) -> TrainerConfig:
    """Import the user's code, validate every key and option, fill in defaults and make paths absolute.

    Raises one `InputError` that lists all violations.
    """
    tree = _normalize_tree(merged_tree)
    components = list_components(tree)
    _check_urls(tree, components)
    _, violations = validate_value(TrainerConfig.model_validate, tree)
    violations = [_add_suggestion(violation) if violation.is_unknown_key else violation for violation in violations]
    if not tree.get("imports") and all(component.is_built_in for component in components):
        # These errors can be reported without importing torch.
        unknown_options = [violation for component in components for violation in _find_misspelled_options(component)]
        _raise_violations(tree, violations + unknown_options)
    violations += _import_user_code(tree)
    violations += _find_unknown_speedups(tree)
    violations += _validate_components(tree, components)
    _raise_violations(tree, violations)
    config, _ = validate_value(TrainerConfig.model_validate, tree)
    return replace_train_settings(config, save_dir=config.train.save_dir and to_absolute_path(config.train.save_dir))


def replace_train_settings(config: TrainerConfig, **changes: Any) -> TrainerConfig:
    """Return a copy of `config` with `changes` in its `train` section. They are not validated."""
    return config.model_copy(update={"train": config.train.model_copy(update=changes)})


def replace_data_settings(config: TrainerConfig, **changes: Any) -> TrainerConfig:
    """Return a copy of `config` with `changes` in its `data` section. They are not validated."""
    return config.model_copy(update={"data": config.data.model_copy(update=changes)})


def to_absolute_path(path: Path | str) -> Path:
    """Return a URL unchanged, and a local path as an absolute one, without following the `best` and `last` links."""
    if is_url(path):
        return to_path(path)
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def _normalize_tree(merged_tree: Tree) -> Tree:
    """Return a copy with the default hooks added, interpolations resolved and every component's `type` set."""
    sections = {
        key: value for key, value in merged_tree.items() if value is not None or key not in ("train", "data", "hooks")
    }
    tree = copy.deepcopy(merge_trees({"hooks": {name: {} for name in schema.DEFAULT_HOOKS}}, sections))
    defaults = {"train": _get_defaults(schema.TrainConfig), "data": _get_defaults(schema.DataConfig)}
    tree = resolve_interpolations(tree, defaults)
    if tree.get("optimizers") and tree.pop("optimizer", None):
        raise InputError(
            "`optimizer` cannot be combined with `optimizers`, where each has its own keys, as in optimizers.NAME.lr. "
            "Remove `optimizer`."
        )
    expand_component_types(tree)
    return tree


def _get_defaults(section_schema: type[BaseModel]) -> Tree:
    return {name: field.default for name, field in section_schema.model_fields.items()}


def _check_urls(tree: Tree, components: list[ComponentNode]) -> None:
    sources = [component for component in components if component.component_type == "source" and component.is_built_in]
    for url in find_urls([tree.get("train"), *(source.options for source in sources)]):
        check_url_has_no_credentials(url)


def _raise_violations(tree: Tree, violations: list[ConfigViolation]) -> None:
    """Raise `InputError` with the last violation of each key, if there are any."""
    messages = {}
    for violation in violations:
        fields = [get_key_origin(tree, violation.key_path), format_key_path(violation.key_path), violation.message]
        messages[violation.key_path] = ": ".join(filter(None, fields))
    if len(messages) == 1:
        raise InputError(*messages.values())
    if messages:
        raise InputError(format_indented_list(f"The config has {len(messages)} errors:", messages.values()))


def _add_suggestion(violation: ConfigViolation) -> ConfigViolation:
    section_path = violation.key_path[:-1]
    key = str(violation.key_path[-1])
    if intended_path := _find_intended_path(key, is_top_level=not section_path):
        hint = f"Did you mean '{intended_path}'?"
    else:
        valid_keys = list(_SECTION_SCHEMAS.get(section_path, schema.Range).model_fields)
        hint = format_suggestion(key, valid_keys if section_path else [*valid_keys, "base"])
    return ConfigViolation(violation.key_path, f"unknown key. {hint}")


def _find_intended_path(key: str, is_top_level: bool) -> str | None:
    """Return the dotted path at which a misplaced `key` is valid, if there is one."""
    for section_path, section_schema in _SECTION_SCHEMAS.items():
        if key in section_schema.model_fields:
            return format_key_path((*section_path, key))
    if key in schema.OptimizerConfig.model_fields and key != "type":
        return f"optimizer.{key}"
    if key in ("loss", "metrics", "threshold"):
        return f"task.{key}"
    source_names = registry.BUILT_IN_COMPONENTS["source"]
    if is_top_level and any(key in get_built_in_option_names("source", name) for name in source_names):
        return f"data.train.{key}"
    return "train.num_passes" if "epoch" in key else None


def _find_misspelled_options(component: ComponentNode) -> list[ConfigViolation]:
    valid_names = get_built_in_option_names(component.component_type, component.type) + component.schema_keys
    return find_unknown_options(component.options, valid_names, component.key_path)


def _import_user_code(tree: Tree) -> list[ConfigViolation]:
    """Import each entry of `imports`, and make its file paths absolute in place."""
    violations = []
    entries = tree["imports"] if isinstance(tree.get("imports"), list) else []
    for index, entry in enumerate(map(str, entries)):
        entries[index] = str(Path(entry).resolve()) if entry.endswith(".py") else entry
        try:
            user_code.import_entry(entries[index])
        except InputError as error:
            violations.append(ConfigViolation(("imports", index), str(error)))
    return violations


def _find_unknown_speedups(tree: Tree) -> list[ConfigViolation]:
    speedup_flags = get_node(tree, ("train", "speedups"))
    if not isinstance(speedup_flags, dict):
        return []
    valid_names = registry.list_names("speedup")
    return [
        ConfigViolation(("train", "speedups", name), f"unknown speed-up. {format_suggestion(name, valid_names)}")
        for name in speedup_flags
        if name not in valid_names and name not in registry.REMOVED_SPEEDUPS
    ]


def _validate_components(tree: Tree, top_level_components: list[ComponentNode]) -> list[ConfigViolation]:
    # A user-defined component receives its options as written, including those that are components themselves.
    user_option_paths = {
        (*component.key_path, name)
        for component in top_level_components
        if not component.is_built_in
        for name in component.options
    }
    violations = []
    # Inner components come first, because an outer one copies its options. A task validates its own metrics.
    for component in reversed(list_components_recursively(tree)):
        if component.component_type != "metric":
            is_user_option = any(component.key_path[: len(path)] == path for path in user_option_paths)
            violations += _validate_component(component, store_defaults=component.is_built_in and not is_user_option)
    return violations


def _validate_component(component: ComponentNode, store_defaults: bool) -> list[ConfigViolation]:
    """Validate a component's options and, if they are valid, replace them in the tree with their serialized form."""
    try:
        factory = registry.resolve_component(component.component_type, component.type)
        signature = get_signature(component.component_type, factory)
    except InputError as error:
        return [ConfigViolation((*component.key_path, "type"), str(error))]
    raw_options = component.options
    arguments, violations = check_options(signature, raw_options, component.key_path)
    if not signature.accepts_any_option:  # Repeat the suggestions, because the closest name may be a schema key.
        valid_names = [*signature.options, *component.schema_keys]
        violations += find_unknown_options(raw_options, valid_names, component.key_path)
    groups = component.node.get("groups")
    if component.component_type == "optimizer" and not violations and isinstance(groups, list):
        for index, group in enumerate(group for group in groups if isinstance(group, dict)):
            group_options = raw_options | {key: value for key, value in group.items() if key != "match"}
            violations += check_options(signature, group_options, (*component.key_path, "groups", index))[1]
    if violations:
        return violations
    component.node.update({name: _serialize_option(value, raw_options[name]) for name, value in arguments.items()})
    if store_defaults:  # Stored defaults preserve a run's behavior if a later release changes them.
        for name, option in signature.options.items():
            if component.node.get(name) is None and name not in raw_options and option.default is not REQUIRED:
                component.node[name] = _serialize_option(option.default, None)
    return []


def _serialize_option(value: Any, raw_value: Any) -> Any:
    """Return the validated `value` as JSON-compatible data, or `raw_value` where it has no such form."""
    if isinstance(value, Path):
        return str(to_absolute_path(value))
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, list | tuple):
        return [_serialize_option(item, get_node(raw_value, (index,))) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {str(key): _serialize_option(item, get_node(raw_value, (str(key),))) for key, item in value.items()}
    return value if value is None or type(value) in (bool, int, float, str) else infer_scalar_types(raw_value)
