"""The samples of tar shards as a source."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data import limits
from trainer_cli.data.batch import Batch, Sample, cast_model_input
from trainer_cli.data.collate import stack_samples
from trainer_cli.data.decode_cache import DecodedArrays, DecodeJob, convert_to_unit_floats
from trainer_cli.data.decoded_rows import ThreadedRows
from trainer_cli.data.encoders.base import Encoder, IdentityEncoder
from trainer_cli.data.encoders.targets import ClassLabels, fit_target_encoder
from trainer_cli.data.images import IMAGE_SUFFIXES, select_evenly_spaced
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source
from trainer_cli.data.splits import Population
from trainer_cli.data.streams.shard_order import ShardSlice
from trainer_cli.domains.vision.encoders.images import ImageEncoder
from trainer_cli.domains.vision.tar.shard import MemberRanges, TarShard, read_byte_range
from trainer_cli.errors import InputError, format_truncated_list

_DEFAULT_TARGET_FIELDS = ("cls", "class", "label", "cls.txt", "json.label")


@dataclass(frozen=True)
class TarFields:
    """The fields that are used. A field is a suffix such as `cls`, or a path into a JSON member: `json.label`."""

    image: ImageEncoder
    input: str | None = None
    target: str | None = None
    keep: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _TarSample:
    shard: TarShard
    row: int

    @property
    def key(self) -> str:
        return self.shard.keys[self.row]

    @property
    def member_ranges(self) -> MemberRanges:
        return self.shard.member_ranges[self.row]

    def read_field(self, name: str, decode_member: Callable[[bytes], Any] | None = None) -> Any:
        """Return the field `name`, decoded by `decode_member` or according to its suffix. Errors name the sample."""
        try:
            suffix = self._find_suffix(name)
            content = self.shard.read_member(self.row, suffix)
            value = decode_member(content) if decode_member else _decode_member(content, suffix)
            for json_key in filter(None, name.removeprefix(suffix).split(".")):
                if not isinstance(value, dict) or json_key not in value:
                    raise InputError(f"its `{suffix}` member has no key `{json_key}`.")
                value = value[json_key]
            return value
        except (ValueError, EOFError) as error:
            raise InputError(f"In the shard {self.shard.file.location}, sample {self.key}: {error}") from None

    def find_input_field(self, configured_field: str | None) -> str:
        """Return `configured_field` or the only image or array suffix, which may vary between samples."""
        if configured_field:
            return configured_field
        suffixes = self._list_input_suffixes()
        if len(suffixes) != 1:
            raise InputError(
                f"The samples of {self.shard.file.location} have the suffixes "
                f"{format_truncated_list(self.member_ranges)}. Set the source's `input` to one of them."
                f"{self.format_key_hint()}"
            )
        return suffixes[0]

    def _find_suffix(self, name: str) -> str:
        if name in self.member_ranges:
            return name
        for suffix in self.member_ranges:
            if name.startswith(f"{suffix}."):
                return suffix
        raise InputError(
            f"it has no `{name}`, only {format_truncated_list(self.member_ranges)}.{self.format_key_hint()}"
        )

    def format_key_hint(self) -> str:
        """Return an error hint if a dot in a file name may have truncated the sample key, or an empty string."""
        suffix = next((suffix for suffix in self.member_ranges if "." in suffix), None)
        if suffix is None:
            return ""
        stem, _, extension = f"{self.key}.{suffix}".rpartition(".")
        directory, separator, name = stem.rpartition("/")
        return (
            f" A sample's key ends at the first dot of a file name, so {stem}.{extension} belongs to the sample "
            f"'{self.key}'. If that is not intended, rename the files, as in "
            f"{directory}{separator}{name.replace('.', '_')}.{extension}."
        )

    def list_unused_suffixes(self, fields: TarFields, target_field: str | None) -> list[str]:
        """Return the suffixes of the members that are neither the input, the target, nor a kept field."""
        input_suffixes = [fields.input] if fields.input else self._list_input_suffixes()
        names = [f"{name}." for name in (*input_suffixes, target_field, *fields.keep) if name]
        used_suffixes = {
            max((suffix for suffix in self.member_ranges if name.startswith(f"{suffix}.")), key=len, default=None)
            for name in names
        }
        return [suffix for suffix in self.member_ranges if suffix not in used_suffixes]

    def _list_input_suffixes(self) -> list[str]:
        image_suffixes = [suffix for suffix in self.member_ranges if _is_image_suffix(suffix)]
        return image_suffixes or [suffix for suffix in self.member_ranges if suffix.endswith("npy")]


class TarSamples(Source):
    """Slices of tar shards, as a source with random access."""

    def __init__(self, slices: list[ShardSlice], fields: TarFields) -> None:
        self._samples = [_TarSample(cast(TarShard, shard), row) for shard, rows in slices for row in rows.tolist()]
        self._shards = [cast(TarShard, shard) for shard, _ in slices]
        self._fields = fields

    def fingerprint(self) -> str:
        raise NotImplementedError("TarSamples has no fingerprint. The `shards` source provides one for all shards.")

    def population(self, target_kind: TargetKind) -> Population:
        get_labels = partial(self._read_targets, "classes") if target_kind == "classes" else None
        return Population(len(self._samples), get_labels)

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        inputs = {"input": self._fit_input_encoder()}
        if target_kind == "raw" and self._target_field is None:
            return DataSpec(inputs=inputs)
        target_encoder = fit_target_encoder(self._read_targets(target_kind), target_kind, training_rows)
        return DataSpec(inputs=inputs, targets={"target": target_encoder})

    def load(self, spec: DataSpec) -> Rows:
        labels = spec.get_target_encoder(ClassLabels)
        targets = None
        if labels:
            has_string_classes = isinstance(labels.classes[0], str)
            values = self._read_targets("classes", parse_numbers=not has_string_classes)
            targets = labels.transform(values.astype(str) if has_string_classes else values, "The shard")
        elif spec.targets:
            targets = self._read_targets("numbers").astype(np.float32)
        return _TarRows(self._samples, targets, self._fields, spec)

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        yield _TarRows(self._samples, None, self._fields, spec)

    def list_unused_members(self) -> list[str]:
        """Return the names of the members that are never read, with `*` for a sample's key."""
        samples_by_suffixes = {tuple(sample.member_ranges): sample for sample in self._samples}
        patterns = {
            f"*.{suffix}"
            for sample in samples_by_suffixes.values()
            for suffix in sample.list_unused_suffixes(self._fields, self._target_field)
        }
        return sorted(patterns.union(*(shard.unsuffixed_names for shard in self._shards)))

    @cached_property
    def _target_field(self) -> str | None:
        if self._fields.target:
            return self._fields.target
        suffixes = self._samples[0].member_ranges
        for name in _DEFAULT_TARGET_FIELDS:
            if name in suffixes or (name.startswith("json") and "json" in suffixes):
                return name
        return None

    def _fit_input_encoder(self) -> Encoder:
        samples = select_evenly_spaced(self._samples)
        names = [sample.find_input_field(self._fields.input) for sample in samples]
        if not _is_image_suffix(names[0]):
            return IdentityEncoder()
        encoder = self._fields.image

        def validate_image(content: bytes) -> bytes:
            """Validate the image header and return `content`. Called per sample, so that an error names the sample."""
            encoder.fit_levels([content])
            return content

        contents = [sample.read_field(name, validate_image) for sample, name in zip(samples, names, strict=True)]
        return encoder.fit_levels(contents)

    def _read_targets(self, target_kind: TargetKind, parse_numbers: bool = True) -> np.ndarray:
        if self._target_field is None:
            sample = self._samples[0]
            raise InputError(
                f"The samples have the suffixes {format_truncated_list(sample.member_ranges)}. Set the source's "
                f"`target` to one of them.{sample.format_key_hint()} If the archive's directories are the classes, "
                "extract it, and use the `image_folder` source."
            )
        values = [sample.read_field(self._target_field) for sample in self._samples]
        try:
            targets = np.array(values)
        except ValueError:
            raise InputError(
                f"The values of target={self._target_field} differ in shape between samples, which have "
                f"{format_truncated_list(sorted({len(value) if isinstance(value, list) else 1 for value in values}))} "
                "elements."
            ) from None
        if targets.dtype.kind == "U" and parse_numbers:
            return _parse_numeric_targets(targets, target_kind)
        return targets


class _TarRows(ThreadedRows):
    def __init__(
        self, samples: Sequence[_TarSample], targets: np.ndarray | None, fields: TarFields, spec: DataSpec
    ) -> None:
        self._samples = samples
        self._targets = targets
        self._fields = fields
        self._encoder = fields.image.copy_levels_from(spec.inputs.get("input"))
        self.reads_per_sample = fields.image.size is None

    def __len__(self) -> int:
        return len(self._samples)

    @cached_property
    def decoded_fields(self) -> Mapping[str, DecodedArrays]:
        if self.reads_per_sample:
            return {}
        # The callbacks must not reference `self`: a cycle would keep the local copies of the shards on disk.
        samples = self._samples
        encoder = self._encoder
        names = [sample.find_input_field(self._fields.input) for sample in samples]
        has_all_members = all(name in sample.member_ranges for sample, name in zip(samples, names, strict=True))
        if not (has_all_members and all(map(_is_image_suffix, set(names)))):
            return {}

        def decode_row(row: int) -> np.ndarray:
            return samples[row].read_field(names[row], encoder.transform)

        def create_decode_job(row: int) -> DecodeJob:
            shard = samples[row].shard
            offset, size = samples[row].member_ranges[names[row]]
            return partial(_decode_byte_range, encoder, str(shard.path), shard.inode, offset, size)

        return {"input": DecodedArrays(len(samples), decode_row, None, create_decode_job)}

    def read_metadata(self, rows: Tensor) -> Batch:
        return stack_samples([self._read_sample_metadata(row) for row in rows.tolist()])

    def read_sample(self, row: int) -> Sample:
        sample = self._samples[row]
        name = sample.find_input_field(self._fields.input)
        if _is_image_suffix(name):
            values = torch.from_numpy(convert_to_unit_floats(sample.read_field(name, self._encoder.transform)))
        else:
            values = cast_model_input(torch.as_tensor(sample.read_field(name)), self.float_dtype)
        return self._read_sample_metadata(row) | {"input": values}

    def _read_sample_metadata(self, row: int) -> Sample:
        sample = self._samples[row]
        metadata: Sample = {"id": sample.key}
        if self._targets is not None:
            metadata["target"] = self._targets[row]
        if self._fields.keep:
            metadata["columns"] = {name: sample.read_field(name) for name in self._fields.keep}
        return metadata


def _is_image_suffix(suffix: str) -> bool:
    return f".{suffix.rpartition('.')[2]}" in IMAGE_SUFFIXES


def _decode_member(content: bytes, suffix: str) -> Any:
    if suffix.endswith("npy"):
        return limits.parse_npy(content, f"its `{suffix}` member")
    return limits.parse_json(content, f"its `{suffix}` member") if suffix.endswith("json") else content.decode().strip()


def _decode_byte_range(encoder: ImageEncoder, path: str, inode: int, offset: int, size: int) -> np.ndarray:
    return encoder.transform(read_byte_range(path, inode, offset, size))


def _parse_numeric_targets(strings: np.ndarray, target_kind: TargetKind) -> np.ndarray:
    """Return `strings` as numbers if all of them are numeric, and otherwise unchanged."""
    if target_kind == "classes":
        with suppress(ValueError, OverflowError):
            integers = strings.astype(np.int64)
            if (integers.astype(str) == strings).all():  # A label such as 01 stays a string, distinct from the class 1.
                return integers
        return strings
    for dtype in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            return strings.astype(dtype)
    return strings
