"""Logged images and texts in the run directory, stored as media/NAME/step-000000100.png or .txt."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from trainer_cli.checkpoint import atomic_files
from trainer_cli.checkpoint.names import format_step_checkpoint_name
from trainer_cli.checkpoint.run_directory import MEDIA_DIRECTORY

if TYPE_CHECKING:
    from PIL.Image import Image


def quote_media_name(name: str) -> str:
    """Percent-encode `name` as a single path component, so that `../x` cannot leave the media directory."""
    return quote(name, safe=" ").replace(".", "%2E") or "%00"


def write_media(run_directory: Path, name: str, content: str | Image, step: int) -> None:
    """Atomically write a text as a .txt file, or an image as a .png file."""
    path = run_directory / MEDIA_DIRECTORY / quote_media_name(name) / format_step_checkpoint_name(step)
    if isinstance(content, str):
        atomic_files.write_text(path.with_suffix(".txt"), content)
    else:
        with atomic_files.replace_atomically(path.with_suffix(".png")) as temporary_path:
            content.save(temporary_path)


def list_media_files(run_directory: Path) -> Iterator[tuple[str, Path, int]]:
    """Yield `(name, path, step)` for each media file, sorted by name and then by step."""
    for path in sorted((run_directory / MEDIA_DIRECTORY).glob("*/step-*")):
        digits = path.stem.removeprefix("step-")
        if digits.isdigit() and path.suffix in (".png", ".txt"):
            yield unquote(path.parent.name), path, int(digits)


def read_stored_media(run_directory: Path) -> Iterator[tuple[str, str | Image, int]]:
    """Yield `(name, content, step)` for each media file, in the order of `list_media_files`."""
    import PIL.Image

    for name, path, step in list_media_files(run_directory):
        if path.suffix == ".txt":
            yield name, path.read_text(encoding="utf-8"), step
        else:
            with PIL.Image.open(path, formats=["PNG"]) as image:
                yield name, image.copy(), step
