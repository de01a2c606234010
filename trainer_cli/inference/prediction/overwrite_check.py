"""Protecting the input and the training data from being overwritten by predictions."""

from pathlib import Path

from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.sources.paths import find_files
from trainer_cli.errors import InputError
from trainer_cli.storage.paths import to_path
from trainer_cli.utils.urls import is_url


def check_output_is_not_data(output_path: Path, input_path: Path | None, config: TrainerConfig) -> None:
    """Raise `InputError` if `output_path` is a file of `input_path` or of one of the config's sources."""
    if not output_path.exists():
        return
    if input_path and _contains_file(input_path, output_path):
        raise InputError(f"--output {output_path} is the input, or part of it. Choose another --output.")
    for split, source_config in config.data.get_sources().items():
        paths = [
            to_path(value) for value in source_config.options.values() if isinstance(value, str) and len(value) > 1
        ]
        if any(_contains_file(path, output_path) for path in paths):
            raise InputError(
                f"--output {output_path} is the model's data.{split}, or part of it. Choose another --output."
            )


def _contains_file(path: Path, file: Path) -> bool:
    if is_url(path) or is_url(file):
        return file.is_relative_to(path) or file.match(str(path))
    try:
        return any(map(file.samefile, find_files(path)))
    except (InputError, OSError):  # Most source options are not paths.
        return False
