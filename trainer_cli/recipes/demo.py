"""The config and data of `trainer init --demo`."""

from importlib import resources
from pathlib import Path

from trainer_cli.config.yaml_io import format_inline_value
from trainer_cli.errors import InputError

_TEMPLATE = Path(__file__).with_name("demo.yaml")


def build_demo_config(directory: Path) -> str:
    """Copy the packaged digits into `directory`, and return their config. No other file is overwritten."""
    paths = {split: directory / f"digits_{split}.npz" for split in ("train", "test")}
    for path in paths.values():
        content = resources.files("trainer_cli").joinpath("demo", path.name).read_bytes()
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} already exists with different content. Choose an --output in another directory.")
        directory.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    print(f"Wrote the UCI handwritten digits to {paths['train']} and {paths['test']}.")
    values = {split: format_inline_value(str(path)) for split, path in paths.items()}
    return _TEMPLATE.read_text(encoding="utf-8").format_map(values)
