"""Digests of user code, and of the files that its options name, by which a resume detects a change."""

import ast
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from trainer_cli import registry
from trainer_cli.config.components import ComponentNode, list_components_recursively
from trainer_cli.config.diff import get_result_affecting_settings
from trainer_cli.config.merging import format_key_path
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.sources.paths import iterate_path_options, may_be_output_option
from trainer_cli.utils import user_code
from trainer_cli.utils.digests import digest_bytes, digest_file, digest_files, digest_values

_COMPONENT_TYPES_WITH_OUTPUTS = ("source", "hook", "callback")  # They may write to the files that their options name.


def compute_code_digests(
    config: TrainerConfig, normalize_source: Callable[[bytes], bytes] = user_code.normalize_source
) -> dict[str, str]:
    """Return digests by key: `file.py` for an entry of `imports`, and `path` and `path: file.py` for a component.

    `path` is the component's config path. A file is identified by its name alone, so that a project can be moved.
    """
    file_digests: dict[str, list[str]] = defaultdict(list)
    for owner, paths in _find_code_files(config, user_code.find_reachable_user_files).items():
        for path in paths:
            digest = digest_bytes(normalize_source(path.read_bytes()))
            file_digests[owner].append(digest)
            if owner != path.name:
                file_digests[f"{owner}: {path.name}"].append(digest)
    return {key: digest_values(sorted(digests)) for key, digests in file_digests.items()} | _digest_option_files(config)


def _digest_option_files(config: TrainerConfig) -> dict[str, str]:
    digests = {}
    for component in _list_result_affecting_components(config):
        if component.is_built_in or component.component_type in _COMPONENT_TYPES_WITH_OUTPUTS:
            continue
        for option, path in iterate_path_options(component.options):
            if path.is_file() and not may_be_output_option(option):
                digests[f"{format_key_path(component.key_path)}.{option}: {path.name}"] = digest_files([path])
    return digests


def describe_code_changes(old_digests: dict[str, str], new_digests: dict[str, str]) -> list[str]:
    """Return a line for each changed file, or for the component if the file is not known."""
    changed_keys = sorted(
        key for key in old_digests.keys() & new_digests.keys() if old_digests[key] != new_digests[key]
    )
    most_specific_keys = [
        key for key in changed_keys if not any(other_key.startswith(f"{key}: ") for other_key in changed_keys)
    ]
    return [_describe_change(key) for key in most_specific_keys]


def _describe_change(key: str) -> str:
    owner, _, filename = key.partition(": ")
    if not filename:
        return f"{owner}: the code has changed"
    if filename.endswith(".py"):
        return f"{owner}: the code has changed in {filename}"
    return f"{owner}: the contents of {filename} have changed"


def migrate_code_digests(
    stored_digests: dict[str, str], format_version: int, config: TrainerConfig, launchers: Iterable[str] = ()
) -> dict[str, str]:
    """Convert `stored_digests` from `format_version`, so that they are comparable with `compute_code_digests`."""
    if format_version == 1:
        return _migrate_code_digests_v1(stored_digests, config, launchers)
    return _migrate_code_digests_v2(stored_digests, config) if format_version == 2 else stored_digests


def _migrate_code_digests_v2(stored_digests: dict[str, str], config: TrainerConfig) -> dict[str, str]:
    """Return `stored_digests` with the current digest for each key whose files still match their format-2 digest.

    Format 2 digested the output of `ast.unparse`, which depends on the version of Python.
    """
    format_2_digests = compute_code_digests(config, _unparse_source)
    current_digests = compute_code_digests(config)
    return stored_digests | {
        key: current_digests[key] for key, digest in stored_digests.items() if format_2_digests.get(key) == digest
    }


def _unparse_source(source: bytes) -> bytes:
    tree = user_code.parse_without_docstrings(source)
    return source if tree is None else ast.unparse(tree).encode()


def _migrate_code_digests_v1(
    stored_digests: dict[str, str], config: TrainerConfig, launchers: Iterable[str]
) -> dict[str, str]:
    """Return `stored_digests` with the current digest for each key whose files still match their format-1 digest.

    Format 1 digested files with their comments, and wrongly included the launcher script among a module's files.
    """
    script_names = (*launchers, sys.argv[0], shutil.which("trainer"))
    scripts = [Path(name) for name in script_names if name and Path(name).is_file()]
    current_digests = compute_code_digests(config)
    migrated_digests = dict(stored_digests)
    for find_files in (user_code.get_loaded_files, user_code.find_reachable_user_files):
        for owner, paths in _find_code_files(config, find_files).items():
            digests = [digest_file(path) for path in paths if path not in scripts]
            candidates = [digests, *([*digests, digest_file(script)] for script in scripts)]
            matches_stored = any(
                stored_digests.get(owner) == digest_values(sorted(candidate)) for candidate in candidates
            )
            if matches_stored and owner in current_digests:
                migrated_digests[owner] = current_digests[owner]
    return migrated_digests


def _list_result_affecting_components(config: TrainerConfig) -> Iterable[ComponentNode]:
    return list_components_recursively(get_result_affecting_settings(config.to_dict()))


def _find_code_files(config: TrainerConfig, find_files: Callable[[str], set[Path]]) -> dict[str, set[Path]]:
    """Return the files of each imported file name and each component's config path."""
    paths_by_owner: dict[str, set[Path]] = defaultdict(set)
    for entry in config.imports:
        for path in find_files(Path(entry).stem if entry.endswith(".py") else entry):
            paths_by_owner[path.name].add(path)
    for component in _list_result_affecting_components(config):
        if component.component_type == "metric":
            continue
        module_name = registry.resolve_component(component.component_type, component.type).__module__
        if module_name != "__main__":
            paths_by_owner[format_key_path(component.key_path)] = find_files(module_name)
    return paths_by_owner
