"""Image files as rows. Each is decoded once, after any fixed resizing, into a memory-mapped cache entry."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, Sample
from trainer_cli.data.collate import stack_samples
from trainer_cli.data.decode_cache import DecodedArrays, DecodeJob, convert_to_unit_floats
from trainer_cli.data.decoded_rows import DecodedRows, ThreadedRows
from trainer_cli.data.pipeline import NamedOp, Pipeline
from trainer_cli.data.rows import ArrayRows, Rows
from trainer_cli.domains.vision.encoders.images import ImageEncoder, ImageItem
from trainer_cli.domains.vision.ops.geometry import CenterCrop, Resize
from trainer_cli.errors import InputError
from trainer_cli.state.settings import get_scalar_settings
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import log

_CACHEABLE_OP_TYPES = (Resize, CenterCrop)


def create_image_arrays(items: Sequence[ImageItem], encoder: ImageEncoder, cache_key: str | None) -> DecodedArrays:
    """Return the pixels of `items`, which are cached under `cache_key` if that is set."""

    def create_decode_job(row: int) -> DecodeJob:
        return partial(encoder.transform, str(items[row]))

    are_files = all(isinstance(item, Path) for item in items)
    return DecodedArrays(
        len(items), lambda row: encoder.transform(items[row]), cache_key, create_decode_job if are_files else None
    )


class ImageRows(ThreadedRows):
    """Images that are decoded at each read. `labels` has an array for each other field, including `id`."""

    def __init__(
        self, items: Sequence[ImageItem], labels: dict[str, np.ndarray], encoder: ImageEncoder, cache_key: str | None
    ) -> None:
        self.items = items
        self.labels = labels
        self.encoder = encoder
        self.cache_key = cache_key
        self.reads_per_sample = encoder.size is None

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def decoded_fields(self) -> Mapping[str, DecodedArrays]:
        return {} if self.reads_per_sample else {"input": create_image_arrays(self.items, self.encoder, None)}

    def read_metadata(self, rows: Tensor) -> Batch:
        return stack_samples([self._get_labels(row) for row in rows.tolist()])

    def read_sample(self, row: int) -> Sample:
        pixels = convert_to_unit_floats(self.encoder.transform(self.items[row]))
        return self._get_labels(row) | {"input": torch.from_numpy(pixels)}

    def cache_decoded(self, pipeline: Pipeline, ops_may_change: bool) -> tuple[Rows, Pipeline]:
        if not self.cache_key:
            return self, pipeline
        sample_ops = pipeline.split_ops(self)[0] if self.reads_per_sample else []
        if sample_ops and (ops_may_change or not all(map(_is_cacheable, sample_ops))):
            log.info("Decoding the images in every epoch, because the source has no `size`. Set `size` to cache them.")
            return self, pipeline
        op_options = [(named_op.name, get_scalar_settings(vars(named_op.op))) for named_op in sample_ops]
        cache_key = digest_values(self.cache_key, op_options)
        pixels = DecodedArrays(len(self), self._create_shape_checked_decoder(sample_ops), cache_key)
        if not pixels.is_cached:
            return self, pipeline
        return _CachedImageRows(self.labels, pixels), Pipeline(pipeline.ops[len(sample_ops) :])

    def _get_labels(self, row: int) -> Sample:
        return {key: values[row : row + 1].tolist()[0] for key, values in self.labels.items()}

    def _create_shape_checked_decoder(self, sample_ops: list[NamedOp]) -> Callable[[int], np.ndarray]:
        expected_shape = self._decode_with_ops(sample_ops, 0).shape

        def decode_row(row: int) -> np.ndarray:
            pixels = self._decode_with_ops(sample_ops, row)
            if pixels.shape != expected_shape:
                raise InputError(
                    f"{self.items[row]!s} and {self.items[0]!s} differ in size: {pixels.shape[1:]} and "
                    f"{expected_shape[1:]}. Set the source's `size`."
                )
            return pixels

        return decode_row

    def _decode_with_ops(self, sample_ops: list[NamedOp], row: int) -> np.ndarray:
        if not sample_ops:
            return self.encoder.transform(self.items[row])
        sample = self.read_sample(row)
        for named_op in sample_ops:
            sample = named_op.apply_to_sample(sample, row, seed=0)
        return sample["input"].contiguous().numpy()


class _CachedImageRows(DecodedRows):
    def __init__(self, labels: dict[str, np.ndarray], pixels: DecodedArrays) -> None:
        self._labels = ArrayRows(labels)
        self._pixels = pixels

    def __len__(self) -> int:
        return len(self._pixels)

    @property
    def decoded_fields(self) -> Mapping[str, DecodedArrays]:
        return {"input": self._pixels}

    def read_metadata(self, rows: Tensor) -> Batch:
        return self._labels.read_batch(rows)


def _is_cacheable(named_op: NamedOp) -> bool:
    return type(named_op.op) in _CACHEABLE_OP_TYPES and not named_op.op.keys
