"""`trainer export`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer_cli.checkpoint import encryption
from trainer_cli.checkpoint.remote.mirror import resolve_model_path
from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.inference.export.formats import export_model, get_description_path, select_exporter
from trainer_cli.utils.terminal_format import format_path


def export_saved_model(flags: ModelFlags, output_path: Path, format: str, options: Mapping[str, Any]) -> None:
    """Export the model that `flags` select. The key decrypts an encrypted model, and encrypts an output bundle."""
    accepts_key = "key" in select_exporter(format, options).option_names
    location = flags.resolve_location()
    is_encrypted = encryption.is_encrypted_file(resolve_model_path(location))
    model = replace(flags, key=flags.key if is_encrypted else None).load_model(location)
    output_key = None if is_encrypted and not accepts_key else flags.key
    result = export_model(model, output_path, format, output_key, **options)
    written_paths = (
        output_path if result.description is None else f"{output_path} and {get_description_path(output_path)}"
    )
    print(f"Wrote {written_paths}, from {format_path(model.name)}.")
    if result.distance:
        print(f"Distance from the live model: {result.distance}.")
