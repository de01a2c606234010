"""The image interface for the recipes of other domains, which must not import the vision domain."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from trainer_cli import registry
from trainer_cli.recipes.request import InitRequest


class ImageService(Protocol):
    """The recipe service named `images`."""

    @property
    def default_pretrained_model(self) -> str:
        """The image model that `--pretrained` selects."""

    def list_directories(self, parent: Path) -> list[Path]:
        """Return the subdirectories of `parent` that contain images, with the training split first."""

    def infer_size_and_channels(self, files: Sequence[Path]) -> tuple[int, int]:
        """Return the image size and the channel count for training on `files` from scratch."""

    def format_val_fraction(self, image_count: int) -> str:
        """Return the `val_fraction` line for `image_count` images."""

    def render_config(
        self, request: InitRequest, sources_yaml: str, task: str, image_count: int, size: int, model: str | None
    ) -> str:
        """Return the config of an image model whose `data` section begins with `sources_yaml`."""


def load_image_service() -> ImageService:
    """Return the service that a domain's manifest lists under `images`."""
    paths = {name: path for manifest in registry.MANIFESTS for name, path in manifest.commands.recipe_services.items()}
    return registry.load_attribute(paths["images"])()
