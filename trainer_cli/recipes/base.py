"""The interface of a recipe, and helpers for writing one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar

from trainer_cli.config.yaml_io import format_inline_value
from trainer_cli.recipes.request import InitRequest


class Match(IntEnum):
    """How specific the evidence for a recipe is. The most specific match is selected."""

    NONE = 0
    FORMAT = 1
    """The file format, such as a table."""
    LAYOUT = 2
    """The arrangement within that format, such as the columns of a conversation or a directory of images."""
    CONTENT = 3
    """The values within that layout, such as images that are masks."""
    EXPLICIT = 4
    """An argument that only this recipe accepts."""


class Recipe(ABC):
    """Recognizes one data layout, and writes a config for it. A domain lists its recipes in its manifest."""

    description: ClassVar[str]
    """A noun phrase for the data, which errors use to list the candidates."""
    option_names: ClassVar[tuple[str, ...]] = ()
    """The arguments that the recipe uses: `target`, `task`, `pretrained`, `model`, and the domains' options."""
    option_hints: ClassVar[Mapping[str, str]] = {}
    """For an argument that it does not use, a hint that states the alternative."""
    accepts_source_options: ClassVar[bool] = False
    """Whether it uses `OPTION=VALUE` arguments."""

    @abstractmethod
    def match_data(self, request: InitRequest) -> Match:
        """Return how specifically the data fits this recipe. It is called for any data, and must print nothing.

        It may raise `InputError` for data that belongs to this recipe but is ambiguous.
        """

    @abstractmethod
    def build_config(self, request: InitRequest) -> str:
        """Print a summary of the data, and return the config as commented YAML. Raise `InputError` for invalid data."""


def render_template(template_path: Path, request: InitRequest, values: Mapping[str, Any]) -> str:
    """Return the YAML template with `{save_dir}` and the fields in `values` filled in."""
    save_dir = format_inline_value(request.run_directory)
    return template_path.read_text(encoding="utf-8").format(save_dir=save_dir, **values)


def compute_epoch_count(sample_count: int, batch_size: int, step_count: int, minimum: int, maximum: int) -> int:
    """Return the number of epochs that takes about `step_count` steps, limited to `minimum` and `maximum`."""
    return min(max(round(step_count * batch_size / sample_count), minimum), maximum)


def format_val_fraction(fraction: float | str) -> str:
    """Return the commented `val_fraction` line."""
    return f"val_fraction: {fraction}  # held out to select the best checkpoint"
