"""The `arrays` source, which reads .npz, .npy and idx files."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

import numpy as np
import xxhash

from trainer_cli.config.schema import GroupSplit, SplitChoice
from trainer_cli.data import limits
from trainer_cli.data.batch import SAMPLE_WEIGHT_KEY, validate_sample_weights
from trainer_cli.data.encoders.base import IdentityEncoder
from trainer_cli.data.encoders.multi_label import is_in_unit_interval, is_multi_hot
from trainer_cli.data.encoders.targets import ClassLabels, fit_target_encoder
from trainer_cli.data.rows import MAX_RESIDENT_BYTES, ArrayRows, Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.array_names import GROUP_NAMES, find_subsets, name_positional_arrays, remove_group_subset
from trainer_cli.data.sources.base import Source
from trainer_cli.data.sources.paths import find_files
from trainer_cli.data.sources.sliding_windows import choose_window_split, compute_index_times
from trainer_cli.data.splits import Population
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_files, digest_values
from trainer_cli.utils.log import log

_MAX_DUPLICATE_SEARCH_ROWS = 1_000_000
_MIN_DISTINCTIVE_ROW_SIZE = 64
_MIN_GROUP_COUNT = 5
_SCALE_SAMPLE_ROWS = 256
_MIN_SCALE_LEVELS = 32
_HEADER_ERRORS = (SyntaxError, TokenError, TypeError, OverflowError)  # NumPy parses a header as Python source.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, RuntimeError)  # The last is for an encrypted or unsupported member.
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@declare_capabilities(Capability.BUILT_IN)
class ArraySource(Source):
    """An .npz at `path` that contains `input` and `target`, or an .npy or idx file for each. .npy is memory-mapped.

    Names such as `X` and `y` are read too. `subset` selects among `x_train`, `x_test` and so on. `allow_shift`
    accepts values from 0 to 1 after training on 0 to 255, or the reverse.
    """

    path_options = ("path", "input", "target")
    file_options = ("input", "target", "subset")

    def __init__(
        self,
        path: Path | None = None,
        input: Path | None = None,
        target: Path | None = None,
        channels_last: bool = False,
        scale_target: bool = False,
        subset: Literal["train", "val", "test"] | None = None,
        allow_shift: bool = False,
    ) -> None:
        if bool(path) == bool(input):
            raise InputError(
                f"set either `path`, or `input` and `target`; got path={path}, input={input}, target={target}."
            )
        self.files = {key: file for key, file in {"input": path or input, "target": target}.items() if file}
        self.channels_last = channels_last
        self.scale_target = scale_target
        self.subset = subset
        self.allow_shift = allow_shift

    def fingerprint(self) -> str:
        digest = digest_files([file for path in self.files.values() for file in find_files(path)])
        return digest_values(digest, self.subset) if self.subset else digest

    def population(self, target_kind: TargetKind) -> Population:
        has_labels = target_kind not in ("numbers", "tags", "tokens") and "target" in self._arrays
        return Population(
            len(self.get_array("input")),
            labels=self._get_labels if has_labels else None,
            groups=self._compute_group_keys,
            times=partial(compute_index_times, len(self.get_array("input"))),
            duplicate_keys=lambda: self._row_hashes,
            row_hashes=lambda: self._row_hashes,
        )

    def _compute_group_keys(self, name: str) -> np.ndarray:
        values = self._arrays.get(name.lower())
        if values is None or values.size != len(values):
            raise InputError(f"data.split.group='{name}' requires a table, or an array with a value for each input.")
        return np.unique(values.ravel(), return_inverse=True)[1]

    def _get_labels(self) -> np.ndarray:
        targets = self.get_array("target")
        has_class_columns = targets.ndim == 2 and targets.shape[1] > 1
        is_one_hot = has_class_columns and is_in_unit_interval(targets) and not is_multi_hot(targets)
        return targets.argmax(1) if is_one_hot else targets

    @cached_property
    def _row_hashes(self) -> np.ndarray:
        return np.array([xxhash.xxh3_64_intdigest(sample.tobytes()) for sample in self.get_array("input")], np.uint64)

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        for name, values in self._arrays.items():
            is_group_array = name in GROUP_NAMES and values.size == len(values)
            if is_group_array and _MIN_GROUP_COUNT <= len(np.unique(values)) < len(values):
                return SplitChoice(GroupSplit(group=name), f"samples with the same value in `{name}` are related")
        read_input = self.get_array("input").__getitem__
        if window_split := choose_window_split(self.population(target_kind), read_input, target_kind == "classes"):
            return window_split
        if self._should_search_for_duplicates():
            return super().choose_split(target_kind)
        has_classes = target_kind == "classes" and self.population(target_kind).get_class_indices() is not None
        return SplitChoice("stratified" if has_classes else "random")

    def _should_search_for_duplicates(self) -> bool:
        inputs = self.get_array("input")
        if inputs.nbytes > MAX_RESIDENT_BYTES or len(inputs) > _MAX_DUPLICATE_SEARCH_ROWS:
            return False
        if inputs[0].size >= _MIN_DISTINCTIVE_ROW_SIZE:
            return True
        # Short rows of integers repeat by coincidence.
        return inputs.dtype.kind == "f" and inputs[0].size > 1 and bool((inputs[:100] % 1).any())

    def has_multi_label_targets(self, has_binary_loss: bool) -> bool:
        targets = self.get_array("target")
        return is_multi_hot(targets) or (has_binary_loss and targets.ndim == 2 and targets.shape[1] > 1)

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        spec = DataSpec(inputs={"input": IdentityEncoder(full_scale=_detect_full_scale(self.get_array("input")))})
        if target_kind == "raw" and "target" not in self._arrays:
            return spec
        encoder = fit_target_encoder(self.get_array("target"), target_kind, training_rows, self.scale_target)
        return spec.replace(targets={"target": encoder})

    def load(self, spec: DataSpec) -> Rows:
        self._check_scale(spec)
        if not spec.targets:
            return ArrayRows(self._arrays)
        targets = self.get_array("target")
        if class_labels := spec.get_target_encoder(ClassLabels):
            targets = class_labels.transform(targets, str(self.files["input"]))
        return ArrayRows(self._arrays | {"target": targets})

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        self._check_scale(spec)
        yield ArrayRows({key: array for key, array in self._arrays.items() if key != "target"})

    def _check_scale(self, spec: DataSpec) -> None:
        training_scale = getattr(spec.inputs.get("input"), "full_scale", None)
        if self.allow_shift or not training_scale:
            return
        scale = _detect_full_scale(self.get_array("input"))
        if scale not in (None, training_scale):
            raise InputError(
                f"{self.files['input']} has values from 0 to {scale}, but the training values were from 0 to "
                f"{training_scale}. Rescale them, or set the source's `allow_shift: true`."
            )

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> Rows:
        return ArrayRows({"input": self._move_channels_first(np.asarray(items))})

    def get_array(self, name: str) -> np.ndarray:
        """Return the array `name`. Raises `InputError` if no file contains it."""
        if name not in self._arrays:
            raise InputError(f"{self.files['input']} has no `{name}` array, and the option `{name}` is not set.")
        return self._arrays[name]

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for key, path in self.files.items():
            contents = _read_array_file(path)
            if not isinstance(contents, dict):
                contents = {key: contents}
            if len(self.files) == 1 and (self.subset or key not in contents):
                contents = self._select_subset(contents, path)
            if key not in contents:
                raise InputError(f"{path} has no array named `{key}`. It contains: {format_truncated_list(contents)}.")
            if key == "input":
                arrays = contents
                continue
            arrays[key] = contents.pop(key)
            if contents and path != self.files["input"]:
                log.info(f"Only `{key}` is read from {path}. Not used: {format_truncated_list(contents)}.")
        input_path = self.files["input"]
        if arrays["input"].ndim == 0 or len(arrays["input"]) == 0:
            raise InputError(f"{input_path} contains no samples: `input` has the shape {arrays['input'].shape}.")
        sample_count = len(arrays["input"])
        if "target" in arrays and arrays["target"].shape[:1] != (sample_count,):
            target_count = len(np.atleast_1d(arrays["target"]))
            raise InputError(f"{input_path}: there are {sample_count:,} inputs and {target_count:,} targets.")
        arrays["input"] = self._move_channels_first(arrays["input"])
        if SAMPLE_WEIGHT_KEY in arrays:
            location = f"{input_path}, `{SAMPLE_WEIGHT_KEY}`"
            arrays[SAMPLE_WEIGHT_KEY] = validate_sample_weights(arrays[SAMPLE_WEIGHT_KEY].ravel(), location)
        return _select_per_sample_arrays(arrays, input_path)

    def _select_subset(self, arrays: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
        """Return `arrays` with one subset's named `input` and `target`, and without those of the other subsets."""
        subsets = find_subsets(arrays)
        subset: str | None = self.subset
        if subset is None and len(subsets) == 1:
            subset = next(iter(subsets))
        elif subset is None and self.split_name == "input" and "test" in subsets:
            subset = "test"
            log.info(f"Reading {' and '.join(subsets[subset].values())} from {path}.")
        elif subset is None and not subsets:
            return name_positional_arrays(arrays)
        if subset is None or subset not in subsets:
            raise InputError(
                f"{path} has the arrays {format_truncated_list(arrays)}. "
                f"Set the source's `subset` to {' or '.join(filter(None, subsets)) or 'null'}; got {subset or 'null'}."
            )
        paired_names = {name for roles in subsets.values() for name in roles.values()}
        other_arrays = {
            remove_group_subset(name, subset): array for name, array in arrays.items() if name not in paired_names
        }
        return other_arrays | {role: arrays[name] for role, name in subsets[subset].items()}

    def _move_channels_first(self, inputs: np.ndarray) -> np.ndarray:
        return np.moveaxis(inputs, -1, 1) if self.channels_last else inputs


def _detect_full_scale(inputs: np.ndarray) -> int | None:
    """Return 1 or 255 if a sample of large `inputs` has many values from 0 to about that, and otherwise None."""
    if inputs.dtype.kind not in "fiu" or inputs[0].size < _MIN_DISTINCTIVE_ROW_SIZE:
        return None
    rows = inputs[:: -(-len(inputs) // _SCALE_SAMPLE_ROWS)]
    levels = np.unique([row.flat[:: max(1, row.size // 1000) | 1] for row in rows])
    if len(levels) < _MIN_SCALE_LEVELS or levels[0] < 0:
        return None
    return next((scale for scale in (1, 255) if scale / 2 < levels[-1] <= scale), None)


def list_subsets(path: Path) -> list[str]:
    """Return the named subsets of the .npz file at `path` that have targets, unless it has an array `input`."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.lower().removesuffix(".npy") for name in archive.namelist()]
    except (OSError, ValueError, *_ARCHIVE_ERRORS):  # Reading the arrays reports the cause.
        return []
    return [
        subset for subset, roles in find_subsets(names).items() if subset and "target" in roles and "input" not in names
    ]


def _select_per_sample_arrays(arrays: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """Return the arrays with one row for each input, and log the others.

    Raise `InputError` if the ids or the sample weights have a different row count.
    """
    sample_count = len(arrays["input"])
    unused_shapes = {name: array.shape for name, array in arrays.items() if array.shape[:1] != (sample_count,)}
    for name in ("id", SAMPLE_WEIGHT_KEY):
        if name in unused_shapes:
            raise InputError(
                f"{path}: `{name}` has the shape {unused_shapes[name]}, but there are {sample_count:,} inputs. "
                "Store one value for each input, or remove the array."
            )
    if unused_shapes:
        descriptions = format_truncated_list(f"`{name}` of shape {shape}" for name, shape in unused_shapes.items())
        log.info(f"Not used in {path}, since `input` has {sample_count:,} rows: {descriptions}.")
    return {name: array for name, array in arrays.items() if name not in unused_shapes}


def _read_array_file(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    if find_files(path) != [path]:
        raise InputError(f"{path} is not one file. The `arrays` source reads an .npz, .npy or idx file.")
    try:
        if path.suffix.lower() not in (".npy", ".npz"):
            return _read_idx_file(path)
        if zipfile.is_zipfile(path) and path.suffix.lower() == ".npz":
            limits.check_npz_file(path)
        contents = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(contents, np.ndarray):
            return contents
        with contents:
            arrays = {name.lower(): contents[name] for name in contents.files}
            if len(arrays) < len(contents.files):
                raise ValueError(f"some of the names {format_truncated_list(contents.files)} differ only in case")
            return arrays
    except InputError:
        raise
    except (ValueError, OSError, EOFError, *_HEADER_ERRORS, *_ARCHIVE_ERRORS) as error:
        cause = "it is corrupt or contains pickled objects" if "pickle" in str(error) else error
        raise InputError(f"Cannot read {path} as arrays: {cause}.") from None


def _read_idx_file(path: Path) -> np.ndarray:
    limits.check_gzip_file(path)
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "rb") as file:
        header = file.read(4)
        if len(header) < 4 or header[:2] != b"\0\0" or header[2] not in _IDX_DTYPES:
            raise ValueError(f"it is not an .npz, .npy or idx file: its header is {header!r}")
        shape = np.frombuffer(file.read(4 * header[3]), ">u4")
        return np.frombuffer(file.read(), _IDX_DTYPES[header[2]]).reshape(shape)
