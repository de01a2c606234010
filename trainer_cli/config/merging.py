"""Merging config files, overrides and interpolations into one tree, and navigating that tree."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainer_cli import registry
from trainer_cli.config import yaml_io
from trainer_cli.config.yaml_io import LocatedKey, UnquotedScalar
from trainer_cli.errors import InputError

Tree = dict[str, Any]
KeyPath = tuple[str | int, ...]
Overrides = Iterable[str] | Mapping[str, Any]

MAX_FILES = 200
MAX_RESOLVED_REFERENCES = 10_000  # A value that refers twice to another doubles at each level.
KEYED_BY_NAME = (("hooks",), ("data", "callbacks"))  # In these sections, an entry's key is its default `type`.
# These keys belong to the config's schema and not to the component, so they are kept when `type` changes.
_OPTIMIZER_KEYS = {"lr", "schedule", "clip_norm", "groups", "match"}
_TYPE_INDEPENDENT_KEYS = {"optimizer": _OPTIMIZER_KEYS, "optimizers": _OPTIMIZER_KEYS, "hooks": {"priority"}}
# The keys of these mappings are mutually exclusive, so the mappings are replaced and not merged.
_REPLACED_MAPPINGS = (("data", "split"), ("task", "threshold"))
_REFERENCE_PATTERN = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
_INTERPOLATION_PATTERN = re.compile(r"(?<!\\)(\\\\)*\$\{")


def merge_trees(base: Any, override_node: Any, key_path: KeyPath = ()) -> Any:
    """Return `override_node` merged over `base`, both located at `key_path`.

    Mappings are merged recursively, and any other value is replaced. A new `type` drops the previous type's options.
    """
    if not isinstance(override_node, dict) or key_path in _REPLACED_MAPPINGS:
        return override_node
    if isinstance(base, str):
        base = {"type": base}
    if not isinstance(base, dict):
        return override_node
    previous_type = base.get("type", key_path[-1] if key_path[:-1] in KEYED_BY_NAME else None)
    if key_path and previous_type is not None and override_node.get("type", previous_type) != previous_type:
        base = _drop_type_options(base, str(previous_type), section=str(key_path[0]))
    if not key_path and override_node.get("optimizers"):  # `optimizers` replaces a base file's single `optimizer`.
        base = {key: value for key, value in base.items() if key != "optimizer"}
    # Equal keys differ in their origin, and error messages must name the last one.
    updated_keys = {key: key for key in override_node}
    merged_tree = {updated_keys.get(key, key): value for key, value in base.items()}
    for key, value in override_node.items():
        merged_tree[key] = merge_trees(base.get(key), value, (*key_path, key))
    return merged_tree


def copy_tree(node: Any) -> Any:
    """Return a copy of the mappings and lists of `node`, which shares its leaves. It is faster than `deepcopy`."""
    if isinstance(node, dict):
        return {key: copy_tree(child) for key, child in node.items()}
    return [copy_tree(child) for child in node] if isinstance(node, list) else node


def _drop_type_options(node: Tree, previous_type: str, section: str) -> Tree:
    """Return the entries of `node` that remain valid after its `type` changes from `previous_type`."""
    retained_keys = _TYPE_INDEPENDENT_KEYS.get(section, set())
    if previous_type.rpartition(".")[2].lower() in registry.HIGH_LEARNING_RATE_OPTIMIZERS:
        retained_keys = retained_keys - {"lr"}
    retained_options = {key: value for key, value in node.items() if key in retained_keys}
    groups = retained_options.get("groups")
    if isinstance(groups, list):
        # A group with an option named after the optimizer, such as `muon: false`, only applies to that optimizer.
        retained_options["groups"] = [
            group for group in groups if not (isinstance(group, dict) and previous_type in group)
        ]
    return retained_options


def iterate_layers(tree: Tree, path: Path, including_paths: tuple[Path, ...] = ()) -> Iterator[Tree]:
    """Yield the `base` files of the config at `path` recursively, and then its own contents `tree`.

    Files in `imports` are resolved relative to the file that lists them. Raises `InputError` for a cycle.
    """
    path_chain = (*including_paths, path.resolve())
    if path_chain[-1] in including_paths:
        raise InputError(f"`base` forms a cycle: {' -> '.join(file.name for file in path_chain)}.")
    for base_name in _get_path_list(tree, "base", path):
        base_path = path.parent / Path(base_name).expanduser()
        yield from iterate_layers(yaml_io.read_file(base_path), base_path, path_chain)
    layer = {key: value for key, value in tree.items() if key != "base"}
    if "imports" in layer:
        layer["imports"] = [
            str((path.parent / entry).resolve()) if entry.endswith(".py") else entry
            for entry in _get_path_list(tree, "imports", path)
        ]
    yield layer


def merge_layers(layers: Iterable[Tree]) -> Tree:
    """Merge `layers` in order. Raises `InputError` if there are more than `MAX_FILES`."""
    tree: Tree = {}
    for index, layer in enumerate(layers):
        if index == MAX_FILES:
            raise InputError(
                f"A config may consist of {MAX_FILES} files at most, including every `base`, "
                f"but this one has at least {index + 1}."
            )
        tree = merge_trees(tree, layer)
    return tree


def _get_path_list(tree: Tree, key: str, config_path: Path) -> list[str]:
    value = tree.get(key) or []
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise InputError(f"{config_path}: `{key}` should be a list of paths, not {value!r}.")
    return [str(entry) for entry in entries]


def apply_overrides(tree: Tree, overrides: Overrides) -> Tree:
    """Return `tree` with `overrides` applied. They are `key.path=value` strings, or a mapping from paths to values."""
    assignments = overrides.items() if isinstance(overrides, Mapping) else map(_parse_assignment, overrides)
    # Types are applied first, so that `model.depth=3 model.type=x` keeps the depth.
    for path, value in sorted(assignments, key=lambda assignment: not assignment[0].endswith(".type")):
        if path.count(".") >= yaml_io.MAX_DEPTH:
            raise InputError(
                f"override {path[:40]}...: the key has depth {path.count('.') + 1}, "
                f"more than the limit of {yaml_io.MAX_DEPTH} levels."
            )
        tree = _apply_override(tree, [LocatedKey(key, "override") for key in path.split(".")], value, ())
    return tree


def _parse_assignment(text: str) -> tuple[str, Any]:
    path, equals_sign, value = text.partition("=")
    if not equals_sign or not re.fullmatch(r"[^.\s]+(\.[^.\s]+)*", path):
        if equals_sign:
            hint = "For a key with dots or spaces, write a mapping: a.b={'c d.': 1}"
        elif text.endswith((".yaml", ".yml")):
            hint = "For a config file, write --config before it."
        else:
            hint = "A path needs its flag, such as --init-model-path."
        raise InputError(f"'{text}' is not an override. Expected KEY=VALUE, as in optimizer.lr=0.01. {hint}")
    return re.sub(r"\[(\d+)\]", r".\1", path), yaml_io.parse_override(value, f"override {path}")


def _apply_override(node: Any, remaining_keys: list[LocatedKey], value: Any, key_path: KeyPath) -> Any:
    if not remaining_keys:
        return merge_trees(node, value, key_path)
    key, *child_keys = remaining_keys
    if isinstance(node, list):
        if not re.fullmatch("[0-9]{1,9}", key) or int(key) >= len(node):
            raise InputError(
                f"override: {format_key_path(key_path)} is a list of {len(node)} items and has no item '{key}'."
            )
        index = int(key)
        items = list(node)
        items[index] = _apply_override(node[index], child_keys, value, (*key_path, index))
        return items
    if not child_keys:
        return merge_trees(node, {key: value}, key_path)
    node = merge_trees(node, {}, key_path)
    return node | {key: _apply_override(node.get(key), child_keys, value, (*key_path, key))}


def iterate_leaves(node: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and value of each scalar in `node`."""
    if not isinstance(node, dict | list):
        yield key_path, node
        return
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in children:
        yield from iterate_leaves(child, (*key_path, key))


def find_interpolations(tree: Tree) -> list[KeyPath]:
    """Return the key paths of the strings that contain an unescaped `${`."""
    return [
        key_path
        for key_path, value in iterate_leaves(tree)
        if isinstance(value, str) and _INTERPOLATION_PATTERN.search(value)
    ]


def resolve_interpolations(tree: Tree, defaults: Tree) -> Tree:
    """Return `tree` with each `${...}` resolved. An interpolation may refer to a key that is only in `defaults`."""
    if not any(isinstance(value, str) and "${" in value for _, value in iterate_leaves(tree)):
        return tree
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        string_tree = _map_scalars(str, merge_trees(defaults, tree))
        _check_reference_count(string_tree)
        string_config = OmegaConf.create(string_tree)
        return _substitute_resolved_values(tree, OmegaConf.to_container(string_config, resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: cannot resolve ${{...}}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError("Cannot resolve ${...}: the nested interpolations exceed the recursion limit.") from None


def _check_reference_count(tree: Tree) -> None:
    """Follow each `${key}` as OmegaConf would, and raise `InputError` after `MAX_RESOLVED_REFERENCES`."""
    reference_count = 0

    def follow_references(node_path: KeyPath, ancestor_paths: tuple[KeyPath, ...]) -> None:
        nonlocal reference_count
        for key_path, value in iterate_leaves(get_node(tree, node_path), node_path):
            if key_path in ancestor_paths:  # OmegaConf reports the cycle.
                continue
            for relative_prefix, name in _REFERENCE_PATTERN.findall(value or ""):
                reference_count += 1
                if reference_count > MAX_RESOLVED_REFERENCES:
                    raise InputError(
                        f"{format_key_path((*ancestor_paths, key_path)[0])}: resolving ${{...}} takes more than the "
                        f"limit of {MAX_RESOLVED_REFERENCES:,} references."
                    )
                keys = [int(key) if key.isdecimal() else key for key in re.findall(r"[\w-]{1,300}", name)]
                parent_path = key_path[: -len(relative_prefix)] if relative_prefix else ()
                follow_references((*parent_path, *keys), (*ancestor_paths, key_path))

    follow_references((), ())


def _substitute_resolved_values(node: Any, resolved_node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _substitute_resolved_values(child, resolved_node[key]) for key, child in node.items()}
    if isinstance(node, list):
        return [_substitute_resolved_values(*pair) for pair in zip(node, resolved_node, strict=True)]
    return _map_scalars(UnquotedScalar, resolved_node) if isinstance(node, str) and "${" in node else node


def _map_scalars(transform: Callable[[Any], Any], node: Any) -> Any:
    if isinstance(node, dict):
        return {str(key): _map_scalars(transform, child) for key, child in node.items()}
    if isinstance(node, list):
        return [_map_scalars(transform, child) for child in node]
    return node if node in (None, "") else transform(node)


def format_key_path(key_path: KeyPath) -> str:
    """Return `key_path` in dotted form, such as `data.ops.0.size`."""
    return ".".join(map(str, key_path))


def get_node(tree: Any, key_path: KeyPath) -> Any:
    """Return the value at `key_path`, or None if there is none."""
    node = tree
    for key in key_path:
        try:
            node = None if isinstance(node, str) else node[key]
        except (KeyError, IndexError, TypeError):
            return None
    return node


def find_matching_keys(tree: Tree, pattern: str) -> list[tuple[Tree, str]]:
    """Return `(parent, key)` for each entry of `tree` at the dotted `pattern`, in which `*` matches any key.

    Before the last component of `pattern`, it also matches any item of a list.
    """
    key_pattern, _, child_pattern = pattern.partition(".")
    keys = [key for key in tree if key_pattern in ("*", key)]
    if not child_pattern:
        return [(tree, key) for key in keys]
    nodes = (dict(enumerate(tree[key])) if isinstance(tree[key], list) else tree[key] for key in keys)
    children: list[Any] = [node for node in nodes if isinstance(node, dict)]
    return [match for child in children for match in find_matching_keys(child, child_pattern)]


def get_key_origin(tree: Tree, key_path: KeyPath) -> str:
    """Return the file and line of the innermost key on `key_path` that has an origin, or an empty string."""
    for depth in reversed(range(len(key_path))):
        parent = get_node(tree, key_path[:depth])
        if isinstance(parent, dict):
            for key in parent:
                if key == key_path[depth] and isinstance(key, LocatedKey):
                    return key.origin
    return ""
