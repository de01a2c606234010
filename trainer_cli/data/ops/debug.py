"""Ops that print samples without changing them."""

import os
import sys
from collections.abc import Callable
from typing import Any

from trainer_cli.config.schema import NonNegativeInt
from trainer_cli.data.batch import Batch, Sample, count_rows, extract_sample, flatten_fields, get_field
from trainer_cli.data.ops.base import BatchOp
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities


class DebugOp(BatchOp):
    """The base class of debug ops. Override `call_debug`.

    It is called for `num_samples` samples in total (0 means all), and only for `sample_ids` if those are specified.
    """

    observes_only = True

    def __init__(
        self, name: str | None = None, sample_ids: list[str] | None = None, num_samples: NonNegativeInt = 1
    ) -> None:
        self.name = name
        self.sample_ids = None if sample_ids is None else [str(sample_id) for sample_id in sample_ids]
        self.num_samples = num_samples
        self._printed_count = 0

    @property
    def is_done(self) -> bool:
        """Whether this process will print no more samples."""
        is_silent_rank = os.environ.get("RANK", "0") != "0" and self.sample_ids is None and self.num_samples > 0
        return is_silent_rank or 0 < self.num_samples <= self._printed_count

    def reset(self, name: str | None = None) -> None:
        """Reset the count of printed samples. If `name` is specified, rename the op."""
        self._printed_count = 0
        self.name = name or self.name

    def should_debug_sample(self, sample: Sample) -> bool:
        """Return whether to pass `sample` to `call_debug`."""
        return not self.is_done and (self.sample_ids is None or str(sample["id"]) in self.sample_ids)

    def call_debug(self, sample: Sample) -> None:
        """Inspect one sample. It must not modify the sample."""
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Batch:
        for row in range(count_rows(batch)):
            if self.is_done:
                break
            sample = extract_sample(batch, row)
            if self.should_debug_sample(sample):
                self._printed_count += 1
                self.call_debug(sample)
        return batch

    def print_sample(self, sample: Sample, lines: list[str]) -> None:
        """Print `lines` to stderr, under a heading that identifies the op and `sample`."""
        heading = f"[{self.name or type(self).__name__}] sample {sample['id']}"
        print("\n  ".join([heading, *lines]), file=sys.stderr, flush=True)


def _format_fields(sample: Sample, format_value: Callable[[Any], str | None]) -> list[str]:
    descriptions = {key: format_value(value) for key, value in flatten_fields(sample).items()}
    return [f"{key}: {description}" for key, description in descriptions.items() if description]


def _format_type(value: Any) -> str:
    return f"{type(value).__name__} {getattr(value, 'dtype', '')}".strip()


@declare_capabilities(Capability.BUILT_IN)
class PrintKeys(DebugOp):
    """Print a sample's keys."""

    def call_debug(self, sample: Sample) -> None:
        self.print_sample(sample, list(flatten_fields(sample)))


@declare_capabilities(Capability.BUILT_IN)
class PrintShapes(DebugOp):
    """Print the shape of each tensor and the length of each list, and of each string with `include_strings`."""

    def __init__(
        self,
        name: str | None = None,
        sample_ids: list[str] | None = None,
        num_samples: NonNegativeInt = 1,
        include_strings: bool = False,
    ) -> None:
        super().__init__(name, sample_ids, num_samples)
        self.include_strings = include_strings

    def call_debug(self, sample: Sample) -> None:
        self.print_sample(sample, _format_fields(sample, self._format_shape))

    def _format_shape(self, value: Any) -> str | None:
        if hasattr(value, "shape"):
            return str(tuple(value.shape))
        has_length = isinstance(value, list | tuple) or (isinstance(value, str) and self.include_strings)
        return f"length {len(value)}" if has_length else None


@declare_capabilities(Capability.BUILT_IN)
class PrintTypes(DebugOp):
    """Print each value's type."""

    def call_debug(self, sample: Sample) -> None:
        self.print_sample(sample, _format_fields(sample, _format_type))


@declare_capabilities(Capability.BUILT_IN)
class PrintContent(DebugOp):
    """Print the values under `keys`, or all of them."""

    def __init__(
        self,
        name: str | None = None,
        sample_ids: list[str] | None = None,
        num_samples: NonNegativeInt = 1,
        keys: list[str] | None = None,
    ) -> None:
        super().__init__(name, sample_ids, num_samples)
        self.keys = keys

    def call_debug(self, sample: Sample) -> None:
        lines = []
        for key in self.keys or flatten_fields(sample):
            try:
                lines.append(f"{key}: {get_field(sample, key)}")
            except InputError as error:
                lines.append(f"Warning: {error}")
        self.print_sample(sample, lines)
