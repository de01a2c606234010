"""Resolving the files, directories and globs that a config's options refer to."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from trainer_cli.errors import InputError, format_suggestion, format_truncated_list
from trainer_cli.utils.digests import digest_files
from trainer_cli.utils.log import format_count, log

_SCRATCH_OPTION_PATTERN = re.compile(r"(^|[_.])(cache|tmp|(temp|scratch)(?=_?(dir|folder|$)))(dir|file)?([_.]|$)")
_OUTPUT_OPTION_PATTERN = re.compile(r"(^|[_.])(out|output|logs?|save|temp|scratch)(dir|file)?([_.]|$)")
_MARKER_FILE_PATTERN = re.compile(r"_(SUCCESS|temporary|(common_|spark_)?metadata|committed.*|started.*)")
_DOCUMENTATION_PATTERN = re.compile(r"(?i)(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|txt|rst|cff))?")
_TABLE_PATTERN = re.compile(r"(?i)\.([ct]sv|parquet|pq|jsonl?|ndjson|xls[xmb]?|ods)(\.gz)?$")
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__"}
_NON_PATH_OPTIONS = ("split", "subset", "mode", "name", "type")


def is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden file, or one that an operating system or an editor creates."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILE_NAMES


def is_marker_file(name: str) -> bool:
    """Return whether `name` is a marker or log that Spark or Hadoop writes next to a table's files."""
    return bool(_MARKER_FILE_PATTERN.fullmatch(name))


def list_files_recursively(directory: Path) -> list[Path]:
    """Return the sorted files under `directory`, following symlinks and excluding system files."""
    paths = []
    for parent, subdirectory_names, file_names in os.walk(directory, followlinks=True):
        real_parent = Path(parent).resolve()
        # A symlink to an ancestor directory would cause an infinite loop.
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if not is_system_file(name) and not real_parent.is_relative_to((real_parent / name).resolve())
        ]
        paths += [Path(parent, name) for name in file_names if not is_system_file(name)]
    return sorted(paths, key=lambda path: path.parts)


def find_files(path: Path) -> list[Path]:
    """Return the sorted files at the file, directory or glob `path`. Raises `InputError` if there are none."""
    if path.is_file():
        return [path]
    matches = list_files_recursively(path) if path.is_dir() else _expand_glob(path)
    for match in matches:
        if match.is_symlink() and not match.exists() and not is_system_file(match.name):
            raise InputError(f"{match} is a symlink to {match.readlink()}, which does not exist. Repair or remove it.")
    if files := [match for match in matches if match.is_file() and not is_system_file(match.name)]:
        return files
    if path.is_dir():
        raise InputError(f"{path} contains no files.")
    if path.exists():
        raise InputError(f"{path} is a stream, not a regular file. Save it to a file first.")
    sibling_names = [sibling.name for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = format_suggestion(path.name, sibling_names)
    raise InputError(f"{path} does not exist. {hint}" if hint.startswith("Did") else f"{path} does not exist.")


def _expand_glob(pattern: Path) -> list[Path]:
    return sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207


def get_root_directory(path: Path) -> Path:
    """Return `path` if it is a directory, and otherwise its nearest existing parent."""
    return next(directory for directory in (path, *path.parents) if directory.is_dir())


def get_format_suffix(path: Path | str) -> str:
    """Return the lowercase suffix without `.gz`, such as `.csv` for `Sales.CSV.gz`."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


def build_delta_table_error(path: Path) -> InputError:
    """Return the error for a Delta table at `path`, whose Parquet files cannot be read without its log."""
    return InputError(f"{path} is a Delta table, whose files also contain deleted rows. Export it to Parquet first.")


def find_table_files(path: Path) -> list[Path]:
    """Return `find_files(path)` without marker files. Raises `InputError` for a Delta table, or if none remain."""
    files = find_files(path)
    root = get_root_directory(path)
    if (root / "_delta_log").is_dir() and path == root:
        raise build_delta_table_error(path)
    table_files = [file for file in files if file == path or not any(map(is_marker_file, file.relative_to(root).parts))]
    if not table_files:
        raise InputError(f"{path} contains no table, only marker files.")
    return exclude_documentation(table_files)


def is_documentation_file(file: Path) -> bool:
    """Return whether `file` has the name of a README, a license or a similar file."""
    return bool(_DOCUMENTATION_PATTERN.fullmatch(file.name))


def exclude_documentation(files: list[Path]) -> list[Path]:
    """Return `files` without a README or a license, if all others are tables. Those are logged once."""
    documentation = tuple(filter(is_documentation_file, files))
    data_files = [file for file in files if file not in documentation]
    if not (documentation and data_files and all(_TABLE_PATTERN.search(file.name) for file in data_files)):
        return files
    _log_skipped_documentation(tuple(file.absolute() for file in documentation))
    return data_files


@cache
def _log_skipped_documentation(files: tuple[Path, ...]) -> None:
    log.warning(f"Skipped {format_count(len(files), 'file')} of documentation: {format_truncated_list(files, 3)}.")


def list_partition_directories(path: Path, files: list[Path]) -> list[str]:
    """Return the Hive partition directories, such as `year=2024`, of each of the `files` at `path`."""
    start_depth = max(0, len(get_root_directory(path).parts) - path.is_dir())
    return [name for file in files for name in file.parent.parts[start_depth:] if re.fullmatch(r"[^=]+=.*", name)]


def digest_named_files(options: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each file or directory that a component's `options` name, keyed by dotted option path."""
    return {key: digest_files(list_option_files(path)) for key, path in iterate_path_options(options)}


def iterate_path_options(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Yield the dotted key and value of each nested option that is an existing path and not named as a cache."""
    for key, value in options.items():
        if _SCRATCH_OPTION_PATTERN.search(key):
            continue
        if isinstance(value, Mapping | list):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from iterate_path_options({str(name): child for name, child in items}, f"{prefix}{key}.")
        elif _is_existing_path(value):
            # A value such as "train" or "/" can be a directory's name by coincidence.
            may_be_false_match = key in _NON_PATH_OPTIONS or not re.search(r"\w", str(value))
            if Path(value).is_file() or not may_be_false_match:
                yield f"{prefix}{key}", Path(value)


def may_be_output_option(key: str) -> bool:
    """Return whether the dotted `key` has a word such as `log`, which may name either an input or an output."""
    return bool(_OUTPUT_OPTION_PATTERN.search(key))


class OutputOptionMonitor:
    """Detects which path `options` are outputs, by comparing the size and modification time of their files."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._initial_statuses = self._stat_files()

    def find_written_options(self) -> set[str]:
        """Return the dotted keys of the options whose files have changed since this monitor was constructed."""
        return {key for key, statuses in self._stat_files().items() if statuses != self._initial_statuses.get(key)}

    def _stat_files(self) -> dict[str, list[tuple[Path, int, int]]]:
        statuses: dict[str, list[tuple[Path, int, int]]] = {}
        for key, path in iterate_path_options(self._options):
            if may_be_output_option(key):
                statuses[key] = []
                for file in list_option_files(path):
                    with suppress(FileNotFoundError):
                        status = file.stat()
                        statuses[key].append((file, status.st_size, status.st_mtime_ns))
        return statuses


def list_option_files(value: Any) -> list[Path]:
    """Return the files at an option's `value`, excluding run directories. A value that is not a path has none."""
    if not _is_existing_path(value):
        return []
    files = list_files_recursively(Path(value)) if Path(value).is_dir() else [Path(value)]
    run_directories = {file.parent for file in files if file.name == "run.json" and file.with_name(".lock").exists()}
    if run_directories:
        files = [file for file in files if run_directories.isdisjoint(file.parents)]
    return [file for file in files if file.is_file()]


def _is_existing_path(value: object) -> bool:
    # `Path.exists` raises an error for a string that is too long to be a path.
    return isinstance(value, str | Path) and os.path.exists(value)  # noqa: PTH110
