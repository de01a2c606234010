"""Comparing the regions of each mask value, to detect instance ids when all masks have similar object counts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainer_cli.data.images import select_evenly_spaced
from trainer_cli.domains.vision.encoders.images import apply_exif_orientation, open_image
from trainer_cli.domains.vision.segmentation.mask_files import read_mask_values

_MIN_MASK_COUNT = 8
_MAX_MASK_COUNT = 32
_MAX_SIDE = 256
_MIN_BOX_FILL = 0.5  # The fraction of its bounding box that a single object covers.
_MIN_CONTRAST = 0.5  # Between an object and the background, in standard deviations of the image.
_MAX_EXPLAINED_VARIANCE = 0.25
# Column indices into the feature rows that `_measure_regions` returns.
_CONTRAST, _BOX_FILL, _FIRST_PIXEL, _CENTER_ROW = range(4)


def are_values_interchangeable(image_files: Sequence[Path], mask_files: Sequence[Path]) -> bool:
    """Return whether each value is one visible object, whose color, size, shape and position do not depend on it."""
    pairs = select_evenly_spaced(list(zip(image_files, mask_files, strict=True)))
    regions_by_mask = [_measure_regions(*pair) for pair in pairs[:: max(1, len(pairs) // _MAX_MASK_COUNT)]]
    regions_by_mask = [regions for regions in regions_by_mask if len(regions) > 1]
    if len(regions_by_mask) < _MIN_MASK_COUNT:
        return False
    values = np.concatenate([list(regions) for regions in regions_by_mask])
    features = np.concatenate([list(regions.values()) for regions in regions_by_mask])
    if np.median(features[:, _BOX_FILL]) < _MIN_BOX_FILL or np.median(features[:, _CONTRAST]) < _MIN_CONTRAST:
        return False
    ignored_columns = [_FIRST_PIXEL]
    first_pixels_by_mask = ([row[_FIRST_PIXEL] for row in regions.values()] for regions in regions_by_mask)
    if all(first_pixels == sorted(first_pixels) for first_pixels in first_pixels_by_mask):
        ignored_columns.append(_CENTER_ROW)  # Connected-component labelling numbers objects from the top.
    explained_variances = _compute_explained_variances(np.delete(features, ignored_columns, 1), values)
    return bool(explained_variances.max() < _MAX_EXPLAINED_VARIANCE)


def _measure_regions(image_file: Path, mask_file: Path) -> dict[int, list[float]]:
    """Return the region features of each nonzero mask value, in ascending order of value."""
    mask = read_mask_values(mask_file)
    stride = -(-max(mask.shape) // _MAX_SIDE)
    mask = mask[::stride, ::stride]
    if mask.all():
        return {}
    with open_image(image_file) as stored_image:
        image = apply_exif_orientation(stored_image)
        image = image.convert("F" if image.mode.startswith(("I", "F")) else "RGB").resize(mask.shape[::-1])
    pixels = np.broadcast_to(np.atleast_3d(np.asarray(image, np.float64)), (*mask.shape, 3))
    colors = (pixels - pixels[mask == 0].mean(0)) / (pixels.std((0, 1)).max() or 1)
    regions = {}
    for value in np.unique(mask[mask != 0]).tolist():
        rows, columns = np.nonzero(mask == value)
        color = colors[rows, columns].mean(0)
        height = np.ptp(rows) + 1
        width = np.ptp(columns) + 1
        regions[value] = [
            np.abs(color).max(),
            len(rows) / (height * width),
            rows[0] * mask.shape[1] + columns[0],
            rows.mean() / mask.shape[0],
            columns.mean() / mask.shape[1],
            np.log(len(rows) / mask.size),
            np.log(height / width),
            *color,
            colors[rows, columns].std(0).mean(),
        ]
    return regions


def _compute_explained_variances(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the adjusted R² of each column of `features`, as predicted by its mean for each of `values`."""
    groups = [features[values == value] for value in np.unique(values)]
    residual_variances = sum(len(group) * group.var(0) for group in groups) / max(1, len(values) - len(groups))
    variances = features.var(0, ddof=1)
    return np.where(variances > 1e-9, 1 - residual_variances / variances.clip(1e-9), 0)
