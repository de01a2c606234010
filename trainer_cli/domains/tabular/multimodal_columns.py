"""Columns of text and of image files. Each is passed to the model as a separate tensor."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, cast

import numpy as np
from pydantic import Field
from torch import Tensor

from trainer_cli import registry
from trainer_cli.config.schema import Count, Location, Section
from trainer_cli.data.decode_cache import DecodedArrays
from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.images import IMAGE_SUFFIXES, BaseImageEncoder, FitMode, scale_to_unit_range
from trainer_cli.data.pretrained import load_image_settings
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.sources.paths import list_files_recursively
from trainer_cli.data.split_names import parse_split_name
from trainer_cli.data.tables.column import Column, Columns
from trainer_cli.data.tables.embedded_files import parse_embedded_file
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.tabular.encoders.text import TextEncoder
from trainer_cli.errors import InputError
from trainer_cli.utils.digests import digest_bytes, digest_files, digest_values
from trainer_cli.utils.log import log

TensorReader = Callable[[Tensor], Tensor]  # Maps row indices to a batch of values.
RowSelection = np.ndarray | slice  # Row indices, a row mask or a slice.
_DEFAULT_IMAGE_SIZE = 64  # Without a pretrained encoder.


class TextColumn(Section):
    """The options of a column of free text."""

    kind: Literal["text"]
    encoder: str = "ngrams"  # Or the name of a pretrained model.
    ngrams: bool = False  # Whether to use n-grams in addition to a pretrained model.
    max_length: Count = 256

    def fit_encoder(self, column: Column, rows: np.ndarray) -> Encoder:
        """Return the encoder fitted on the training `rows`. Raise InputError if its vocabulary would be empty."""
        pretrained = None if self.encoder == "ngrams" else self.encoder
        has_ngrams = self.ngrams or not pretrained
        encoder = TextEncoder.fit(column.read_strings()[rows], has_ngrams, pretrained, self.max_length)
        if not encoder.get_tensor_encoders():
            raise InputError(
                f"{column.location} has no n-gram that occurs in more than one row. "
                "Set it to `ignore` under the source's `columns`."
            )
        return encoder


class ImageColumn(Section):
    """The options of a column of image file names or embedded image files."""

    kind: Literal["image"]
    root: Location = Path()
    encoder: str | None = None  # The name of a pretrained model.
    size: Count | None = None
    fit: FitMode = "crop"
    channels: Literal[1, 3] = 3

    def fit_encoder(self, column: Column, rows: np.ndarray) -> Encoder:
        """Return the `image_column` encoder, fitted on the images of the training `rows`."""
        size = self.size or (load_image_settings(self.encoder).size if self.encoder else _DEFAULT_IMAGE_SIZE)
        encoder_class = registry.resolve_component("encoder", "image_column")
        encoder = encoder_class(size=(size, size), fit=self.fit, channels=self.channels, pretrained=self.encoder)
        return encoder.fit_levels(self.resolve_images(column, rows))

    def resolve_images(self, column: Column, rows: RowSelection) -> list[Path | bytes]:
        """Return the image file of each of `rows`. Raise InputError unless each cell matches exactly one file.

        A cell may omit the file's suffix, or its directory below `root`. For an embedded file, return its bytes.
        """
        table_path = Path(column.table_name)
        root = self._resolve_root(table_path)
        image_index: dict[str, list[Path]] | None = None
        images: list[Path | bytes] = []
        for row, text in zip(np.asarray(column.rows)[rows].tolist(), column.read_strings()[rows], strict=True):
            content = parse_embedded_file(text)
            if content is not None:
                images.append(content)
                continue
            cell_path = Path(text.strip().replace("\\", "/"))
            if not cell_path.name:
                raise InputError(f"{column.format_cell_location(row)}: the cell is empty. It must name an image file.")
            # A bare file name is looked up only in `root`. A path may also be relative to the table.
            base_directories = [root, table_path.parent] if len(cell_path.parts) > 1 else [root]
            matches = [base / cell_path for base in base_directories if (base / cell_path).is_file()][:1]
            if not matches:
                image_index = image_index or index_images_by_name(root)
                candidates = image_index.get(cell_path.name.casefold(), [])
                matches = [path for path in candidates if _matches_directory(path, cell_path.parent)]
            if len(matches) != 1:
                raise InputError(
                    f"{column.format_cell_location(row)}: {root} has {len(matches) or 'no'} images named '{text}'. "
                    "Correct the cell or the column's `root`."
                )
            images += matches
        return images

    def _resolve_root(self, table_path: Path) -> Path:
        """Return the sibling of `root` for the table's split, so `test.csv` and `test/a.csv` read `test/`."""
        split = parse_split_name(table_path.stem)
        if parse_split_name(self.root.name) != "train" or split == "train" or not self.root.is_dir():
            return self.root
        siblings = [path for path in sorted(self.root.parent.iterdir()) if path.is_dir() and path != self.root]
        matches = [path for path in siblings if path.name == table_path.stem]
        if not matches and split is None and parse_split_name(table_path.absolute().parent.name) is not None:
            matches = [path for path in siblings if path.resolve() == table_path.resolve().parent]
        if not matches and split is not None:
            matches = [path for path in siblings if parse_split_name(path.name) == split]
        return matches[0] if len(matches) == 1 and index_images_by_name(matches[0]) else self.root


MultimodalColumn = Annotated[TextColumn | ImageColumn, Field(discriminator="kind")]


def _matches_directory(path: Path, cell_directory: Path) -> bool:
    """Return whether the last component of `cell_directory` is empty or names the parent of `path`.

    The other components are ignored, since a cell may contain a path from another machine.
    """
    return cell_directory.name.casefold() in ("", path.parent.name.casefold())


def index_images_by_name(root: Path) -> dict[str, list[Path]]:
    """Return the image files below `root` by case-folded file name, both with and without the suffix."""
    index: dict[str, list[Path]] = {}
    if not root.is_dir():
        return index
    for path in list_files_recursively(root):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            index.setdefault(path.name.casefold(), []).append(path)
            index.setdefault(path.stem.casefold(), []).append(path)
    return index


def build_tensor_readers(
    columns: Columns,
    spec: DataSpec,
    column_options: dict[str, MultimodalColumn],
    selected_rows: RowSelection,
    cache_images: bool,
) -> dict[str, TensorReader]:
    """Return a reader of the `selected_rows` for each tensor in `spec.get_extra_inputs()`."""
    readers: dict[str, TensorReader] = {}
    options_by_name = {normalize_name(name): options for name, options in column_options.items()}
    for tensor_name, (column_name, tensor_type) in spec.get_extra_inputs().items():
        encoder = spec.inputs[column_name]
        column = columns[column_name]
        if isinstance(encoder, TextEncoder):
            encode_texts = encoder.get_tensor_encoders()[tensor_type]
            readers[tensor_name] = encode_texts(column.read_strings()[selected_rows].tolist()).select_rows
            continue
        options = options_by_name.get(normalize_name(column_name))
        if not isinstance(options, ImageColumn):
            options = ImageColumn(kind="image")
        images = options.resolve_images(column, selected_rows)
        if images and isinstance(images[0], Path) and column.is_first_chunk and Path(column.table_name).exists():
            log.info(f"{column.location}: reading images such as {images[0]}.")
        readers[tensor_name] = _build_image_reader(images, cast(BaseImageEncoder, encoder), cache_images)
    return readers


def digest_images(images: list[Path | bytes]) -> str:
    """Return one digest of the contents of image files and embedded images."""
    file_digest = digest_files([image for image in images if isinstance(image, Path)])
    if all(isinstance(image, Path) for image in images):
        return file_digest
    return digest_values(file_digest, [digest_bytes(image) if isinstance(image, bytes) else None for image in images])


def _build_image_reader(images: list[Path | bytes], encoder: BaseImageEncoder, cache_images: bool) -> TensorReader:
    cache_key = digest_values(digest_images(images), encoder) if cache_images else None
    arrays = DecodedArrays(len(images), lambda row: encoder.transform(images[row]), cache_key)
    return lambda rows: scale_to_unit_range(arrays.read_rows(rows))
