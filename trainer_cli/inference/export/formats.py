"""Exporting a model for deployment. The output is published only when it is complete and verified."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from trainer_cli import registry
from trainer_cli.checkpoint import atomic_files
from trainer_cli.checkpoint.run_directory import check_output_not_in_run
from trainer_cli.errors import InputError
from trainer_cli.inference.export.result import ExportResult
from trainer_cli.inference.held_out import ensure_postprocessing
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.manifest import CORE_EXPORTERS, Exporter, format_flag

_Writer = Callable[[Path], ExportResult | None]


def export_model(model: LoadedModel, path: Path, format: str, key: bytes | None, **options: Any) -> ExportResult:
    """Write `model` to `path` with the exporter of `format`.

    `key` encrypts a bundle. `options` are the domains' export options, of which None and False mean unset.
    Raise `InputError` if the format is unknown, or does not accept the key or an option.
    """
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    exporter = select_exporter(format, options)
    if key is not None:
        if "key" not in exporter.option_names:
            raise InputError(f"Only a bundle can be encrypted with --key-file; got --format {format}.")
        options["key"] = key
    arguments = {name: value for name, value in options.items() if name != exporter.selected_by}
    write_output = partial(registry.load_attribute(exporter.function), model, **arguments)
    if exporter.writes_directory:
        return _export_directory(write_output, path)
    return _export_file(write_output, model, path)


def get_description_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def select_exporter(format: str, options: Mapping[str, Any]) -> Exporter:
    """Return the exporter for `format` and `options`. Raise `InputError` if there is none."""
    exporters = [*CORE_EXPORTERS]
    for manifest in registry.MANIFESTS:
        exporters += manifest.commands.exporters
    candidates = [exporter for exporter in exporters if exporter.format == format]
    if not candidates:
        formats = ", ".join(dict.fromkeys(exporter.format for exporter in exporters))
        raise InputError(f"--format must be one of {formats}; got {repr(format) if format else 'none'}.")
    exporters_by_flag = {exporter.selected_by: exporter for exporter in candidates}
    selected_exporter = next(
        (exporters_by_flag[name] for name in options if name in exporters_by_flag), exporters_by_flag[None]
    )
    for name in options:
        if not _accepts_option(selected_exporter, name):
            formats = ", ".join(exporter.format for exporter in exporters if _accepts_option(exporter, name))
            raise InputError(f"{format_flag(name)} applies to --format {formats or '(none)'}; got '{format}'.")
    return selected_exporter


def _accepts_option(exporter: Exporter, name: str) -> bool:
    return name == exporter.selected_by or name in exporter.option_names


def _export_file(write_output: _Writer, model: LoadedModel, path: Path) -> ExportResult:
    if path.is_dir():
        raise InputError(f"--output {path} is a directory. Specify a file name.")
    description_path = get_description_path(path)
    check_output_not_in_run(path)
    ensure_postprocessing(model)
    # A large ONNX model has a second file, which it refers to by name, so files are staged under their final names.
    with atomic_files.create_staging_directory(path) as staging_directory:
        result = write_output(staging_directory / path.name) or ExportResult()
        if result.description is not None:
            check_output_not_in_run(description_path)
            description_text = json.dumps(result.description, indent=1)
            (staging_directory / description_path.name).write_text(description_text, encoding="utf-8")
        for file in list(staging_directory.iterdir()):
            atomic_files.publish_staged_path(file, path.with_name(file.name))
    return result


def _export_directory(write_output: _Writer, path: Path) -> ExportResult:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):  # It may be the base model of a LoRA run.
        raise InputError(f"--output {path} already exists. Remove it, or choose another --output.")
    with atomic_files.create_staging_directory(path) as staging_directory:
        directory = staging_directory / "export"
        directory.mkdir()
        result = write_output(directory) or ExportResult()
        for file in filter(Path.is_file, directory.rglob("*")):
            file.chmod(directory.stat().st_mode & 0o666)  # safetensors ignores the umask, and makes its files private.
        atomic_files.publish_staged_path(directory, path)
    return result
