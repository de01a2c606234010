"""The samples of a batch that spans several chunks of a stream."""

import itertools
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from trainer_cli.data.batch import PADDING_ID, Batch, Sample
from trainer_cli.data.decode_cache import DecodedArrays
from trainer_cli.data.decoded_rows import DecodedRows
from trainer_cli.data.rows import Rows
from trainer_cli.errors import InputError


class ConcatenatedRows(DecodedRows):
    """Selected rows of several sources of one type. It has decoded fields only if all of the sources do."""

    def __init__(self, selections: list[tuple[Rows, Tensor]]) -> None:
        self._sources = [source for source, _ in selections]
        self._samples = [(source, row) for source, rows in selections for row in rows.tolist()]
        self.reads_per_sample = self._sources[0].reads_per_sample

    def __len__(self) -> int:
        return len(self._samples)

    @cached_property
    def decoded_fields(self) -> Mapping[str, DecodedArrays]:
        source_fields = [source.decoded_fields if isinstance(source, DecodedRows) else {} for source in self._sources]
        return {key: self._concatenate_field(key) for key in source_fields[0]} if all(source_fields) else {}

    def read_sample(self, row: int) -> Sample:
        source, source_row = self._samples[row]
        return source.read_sample(source_row)

    def read_batch(self, rows: Tensor) -> Batch:
        return self._read_by_source(rows, lambda source, source_rows: source.read_batch(source_rows))

    def read_metadata(self, rows: Tensor) -> Batch:
        return self._read_by_source(rows, lambda source, source_rows: source.read_metadata(source_rows))

    def _read_by_source(self, rows: Tensor, read_rows: Callable[[Any, Tensor], Batch]) -> Batch:
        runs = itertools.groupby((self._samples[row] for row in rows.tolist()), lambda sample: sample[0])
        return _concatenate_values([read_rows(source, torch.tensor([row for _, row in run])) for source, run in runs])

    def _concatenate_field(self, key: str) -> DecodedArrays:
        # The callbacks must not reference `self`: a cycle would keep the chunks' files open.
        samples: list[tuple[Any, int]] = [
            (cast(DecodedRows, source).decoded_fields[key], row) for source, row in self._samples
        ]
        has_jobs = all(arrays.create_job for arrays, _ in samples)
        return DecodedArrays(
            len(samples),
            lambda row: samples[row][0].decode_row(samples[row][1]),
            None,
            (lambda row: samples[row][0].create_job(samples[row][1])) if has_jobs else None,
        )


def _concatenate_values(values: list[Any]) -> Any:
    """Concatenate batches, or the same field of several batches, along the first axis."""
    if isinstance(values[0], Mapping):
        return {key: _concatenate_values([batch[key] for batch in values]) for key in values[0]}
    if not isinstance(values[0], Tensor):
        return list(itertools.chain(*values))
    if values[0].ndim == 2 and not values[0].is_floating_point():  # Each chunk pads token ids to its own length.
        width = max(tensor.shape[1] for tensor in values)
        values = [functional.pad(tensor, (0, width - tensor.shape[1]), value=PADDING_ID) for tensor in values]
    shapes = list(dict.fromkeys(tuple(tensor.shape[1:]) for tensor in values))
    if len(shapes) > 1:
        raise InputError(f"Samples differ in shape: {shapes[0]} and {shapes[1]}. A stream requires equal shapes.")
    return torch.cat(values)
