"""The `masks` source: images with one mask each, for segmentation."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.decode_cache import DecodedArrays
from trainer_cli.data.decoded_rows import DecodedRows
from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.item_formats import ItemFormat, build_image_format
from trainer_cli.data.ops.base import Size, get_height_and_width
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source
from trainer_cli.data.sources.paths import find_files
from trainer_cli.data.splits import Population
from trainer_cli.domains.vision.encoders.images import ImageEncoder, ImageItem
from trainer_cli.domains.vision.image_folder import (
    build_file_population,
    exclude_directories,
    find_images,
    get_relative_ids,
    log_skipped_files,
)
from trainer_cli.domains.vision.image_rows import create_image_arrays
from trainer_cli.domains.vision.layouts import find_image_and_mask_directories, strip_wrapper_directories
from trainer_cli.domains.vision.segmentation.alignment import MaskOrientation, read_image_size, resolve_mask_orientation
from trainer_cli.domains.vision.segmentation.mask_labels import MaskLabels, MaskValues
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_files, digest_values

_MASK_AFFIX = re.compile(r"(?i)[\W_](masks?|gt|seg(mentation)?|labels?|anno(tation)?)$|^(mask|gt|seg|label)[\W_]")
_IMAGE_AFFIX = re.compile(r"(?i)[\W_](image|img|sat)$|^(image|img)[\W_]")


class _MaskRows(DecodedRows):
    """Without masks, a batch has `own_size` instead of `target`: the original height and width of each image."""

    def __init__(self, ids: list[Any], items: Sequence[ImageItem], fields: dict[str, DecodedArrays]) -> None:
        self._ids = ids
        self._items = items
        self._fields = fields

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def decoded_fields(self) -> Mapping[str, DecodedArrays]:
        return self._fields

    def read_metadata(self, rows: Tensor) -> Batch:
        metadata = {"id": [self._ids[row] for row in rows.tolist()]}
        if "target" not in self._fields:
            metadata["own_size"] = [read_image_size(self._items[row]) for row in rows.tolist()]
        return metadata


@declare_capabilities(Capability.BUILT_IN)
class MaskSource(Source):
    """Directories of `images` and `masks` with matching names, or a `path` that has both. All are resized to `size`.

    The mask value `ignore` marks pixels to exclude. By default it is 255 if the other values are class indices.
    `values` states what mask values are: `classes`, `instances` to merge into one class, or gray levels to be `rounded`
    to black and white. `mask_orientation` states whether a mask without an EXIF orientation matches the `stored` or
    the `upright` pixels of an image with one.
    """

    path_options = ("path", "images", "masks")
    file_options = ("images", "masks")

    def __init__(
        self,
        images: Path | None = None,
        masks: Path | None = None,
        path: Path | None = None,
        size: Size = 256,
        channels: Literal[1, 3] = 3,
        ignore: int | Literal["auto"] | None = "auto",
        values: MaskValues | None = None,
        mask_orientation: MaskOrientation | None = None,
    ) -> None:
        image_path = images or path
        if image_path is None or (images and path):
            raise InputError(f"specify either `images` and `masks`, or `path`. Got images={images} and path={path}.")
        self._image_path = image_path
        self._mask_path = masks
        self.ignore = ignore
        self.values = values
        self.mask_orientation = mask_orientation
        self.size = get_height_and_width(size)
        self.encoder = ImageEncoder(size=self.size, fit="stretch", channels=channels)

    @cached_property
    def _directories(self) -> tuple[Path, Path | None]:
        """The image path and the mask path. The mask path is None for unlabelled images."""
        if self._mask_path is None and self._image_path.is_dir():
            return find_image_and_mask_directories(self._image_path) or (self._image_path, None)
        return self._image_path, self._mask_path

    @cached_property
    def files(self) -> list[Path]:
        return find_images(self._directories[0])

    @cached_property
    def ids(self) -> list[str]:
        return get_relative_ids(self._directories[0], self.files)

    @cached_property
    def mask_files(self) -> list[Path]:
        image_directory, mask_directory = self._directories
        if mask_directory is None:
            raise InputError(
                f"{image_directory} must contain the directories `images` and `masks`. "
                "Otherwise, set the source's `images` and `masks`."
            )
        candidates = find_images(mask_directory)
        matches = match_masks(self.ids, mask_directory, candidates)
        unmatched_ids = [image_id for image_id, match in zip(self.ids, matches, strict=True) if match is None]
        if unmatched_ids:
            raise InputError(
                f"{mask_directory} has no mask for {format_truncated_list(unmatched_ids, 3)}. "
                f"A mask must have the name of its image; the directory has names such as {candidates[0].name}."
            )
        mask_files = [match for match in matches if match]
        unused_files = sorted(set(candidates) - set(mask_files))
        used_stems = {file.with_suffix("") for file in mask_files}
        for file in unused_files:
            stem, _, number = file.stem.rpartition("_")
            if number.isdecimal() and file.parent / stem in used_stems:
                raise InputError(
                    f"{file} is a second mask of the image whose mask is {stem}, and its objects would be trained on "
                    "as background. Combine each image's masks into one file."
                )
        log_skipped_files(unused_files, mask_directory, "with no image of the same name")
        if self._mask_path is None:
            other_files = exclude_directories(find_files(self._image_path), [image_directory, mask_directory])
            log_skipped_files(other_files, self._image_path, "outside the images and the masks")
        return mask_files

    @cached_property
    def _digest(self) -> str:
        return digest_values(self.ids, digest_files(self.files), digest_files(self.mask_files))

    def get_field_specs(self, spec: DataSpec) -> dict[str, FieldSpec]:
        return {"input": FieldSpec(role="image"), "target": FieldSpec(role="mask")}

    def fingerprint(self) -> str:
        return self._digest

    def population(self, target_kind: TargetKind) -> Population:
        return build_file_population(self.files)

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        if target_kind not in ("classes", "raw"):
            raise InputError(
                f"The source masks provides a class for each pixel, but the task has target_kind={target_kind}. "
                "Set task.type=segmentation."
            )
        encoder = self.encoder.fit_levels([self.files[row] for row in training_rows])
        labels = MaskLabels.from_files(self.mask_files, training_rows, self.ignore, self.values, self.files)
        return DataSpec(inputs={"input": encoder}, targets={"target": labels})

    def load(self, spec: DataSpec) -> Rows:
        labels = spec.get_target_encoder(MaskLabels)
        if labels is None:
            raise InputError(f"Cannot read {self._image_path} with type=masks: the model was not trained on masks.")
        label_settings = (labels.classes, labels.ignored_value, labels.is_blurred, labels.by_colour)
        mask_cache_key = digest_values(self._digest, self.size, self.values, self.mask_orientation, *label_settings)
        masks = DecodedArrays(len(self.files), partial(self._decode_mask, labels), mask_cache_key)
        encoder = self._get_fitted_encoder(spec)
        pixels = create_image_arrays(self.files, encoder, digest_values(self._digest, encoder))
        return _MaskRows(self.ids, self.files, {"input": pixels, "target": masks})

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        yield self._create_unlabelled_rows(self.ids, self.files, spec)

    def get_item_format(self, spec: DataSpec) -> ItemFormat:
        return build_image_format(self.encoder)

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> Rows:
        return self._create_unlabelled_rows(list(range(len(items))), items, spec)

    def _create_unlabelled_rows(self, ids: list[Any], items: Sequence[ImageItem], spec: DataSpec) -> Rows:
        return _MaskRows(ids, items, {"input": create_image_arrays(items, self._get_fitted_encoder(spec), None)})

    def _get_fitted_encoder(self, spec: DataSpec) -> ImageEncoder:
        return self.encoder.copy_levels_from(spec.inputs.get("input"))

    def _decode_mask(self, labels: MaskLabels, row: int) -> np.ndarray:
        mask_file = self.mask_files[row]
        orientation = resolve_mask_orientation(self.files[row], mask_file, self.mask_orientation)
        return labels.read_class_indices(mask_file, self.size, orientation, has_instances=self.values == "instances")


def match_masks(image_ids: list[str], mask_directory: Path, mask_files: list[Path]) -> list[Path | None]:
    """Return each image's mask, or None. Names match regardless of case, suffix and an affix such as `_mask`.

    Raises `InputError` if several masks match one image.
    """
    mask_ids = get_relative_ids(mask_directory, mask_files)
    matches = _match_names(image_ids, mask_ids, mask_files)
    if any(matches):
        return matches
    return _match_names(strip_wrapper_directories(image_ids), strip_wrapper_directories(mask_ids), mask_files)


def _match_names(image_ids: list[str], mask_ids: list[str], mask_files: list[Path]) -> list[Path | None]:
    masks_by_name = defaultdict[str, list[Path]](list)
    masks_by_stripped_name = defaultdict[str, list[Path]](list)
    for mask_id, mask_file in zip(mask_ids, mask_files, strict=True):
        masks_by_name[_normalize_name(mask_id, None)].append(mask_file)
        masks_by_stripped_name[_normalize_name(mask_id, _MASK_AFFIX)].append(mask_file)
    matches: list[Path | None] = []
    for image_id in image_ids:
        name = _normalize_name(image_id, None)
        candidates = (
            masks_by_stripped_name[name]
            or masks_by_name[name]
            or masks_by_stripped_name[_normalize_name(image_id, _IMAGE_AFFIX)]
        )
        if len(candidates) > 1:
            raise InputError(f"{candidates[0]} and {candidates[1]} are masks of the same image. Merge them into one.")
        matches.append(candidates[0] if candidates else None)
    return matches


def has_mask_affix(file: Path) -> bool:
    """Return whether the name of `file` has a prefix or suffix such as `_mask`."""
    return bool(_MASK_AFFIX.search(file.stem))


def _normalize_name(name: str, affix: re.Pattern[str] | None) -> str:
    path = Path(name.casefold())
    stripped_stem = affix.sub("", path.stem) if affix else ""
    return str(path.with_name(stripped_stem or path.stem))
