"""Rows whose large fields are decoded from files, such as images and masks."""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.collate import stack_samples
from trainer_cli.data.decode_cache import DecodedArrays, prefetch_decoded_rows
from trainer_cli.data.images import scale_to_unit_range
from trainer_cli.data.rows import Rows


class DecodedRows(Rows):
    """A batch consists of `read_metadata` and the `decoded_fields`, converted by `widen_dtype`.

    A loader for a GPU reads the two separately, so that it can transfer the fields in their compact dtypes.
    """

    @property
    @abstractmethod
    def decoded_fields(self) -> Mapping[str, DecodedArrays]:
        """The decoded arrays by batch key. It is empty if the samples may differ in shape."""

    @abstractmethod
    def read_metadata(self, rows: Tensor) -> Batch:
        """Return the fields of a batch that are not in `decoded_fields`, such as ids and labels."""

    def read_batch(self, rows: Tensor) -> Batch:
        fields = {key: widen_dtype(arrays.read_rows(rows)) for key, arrays in self.decoded_fields.items()}
        return self.read_metadata(rows) | fields

    def cache_on_device(self, device: torch.device) -> None:
        for arrays in self.decoded_fields.values():
            arrays.cache_on_device(device)


class ThreadedRows(DecodedRows):
    """Rows that are decoded at each read. Override `read_sample`, which is called from several threads."""

    def read_batch(self, rows: Tensor) -> Batch:
        (batch,) = self.read_batches([rows])
        return batch

    def read_batches(self, batches: Iterable[Tensor]) -> Generator[Batch, None, None]:
        with closing(prefetch_decoded_rows(self.read_sample, batches)) as sample_lists:
            yield from map(stack_samples, sample_lists)


def widen_dtype(values: Tensor) -> Tensor:
    """Convert a decoded field for the model: uint8 pixels to floats in [0, 1], and int16 class indices to int64."""
    return values.long() if values.dtype == torch.int16 else scale_to_unit_range(values)
