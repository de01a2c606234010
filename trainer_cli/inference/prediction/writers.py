"""Writing columns to a CSV, JSON Lines, .xlsx or .npy file. The file is published only when it is complete."""

import csv
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from trainer_cli.checkpoint import atomic_files
from trainer_cli.checkpoint.run_directory import check_output_not_in_run
from trainer_cli.data.encoders.multi_label import MultiLabelEncoder
from trainer_cli.data.encoders.targets import NumberTarget
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.inference.prediction.workbook_writer import write_workbook

Columns = dict[str, list[Any]]
_SUFFIXES = (".csv", ".jsonl", ".npy", ".xlsx")
_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def validate_output_path(output_path: Path) -> None:
    """Raise `InputError` if `output_path` has an unsupported suffix, or belongs to a run."""
    if output_path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--output must end in one of {', '.join(_SUFFIXES)}; got '{output_path.name}'.")
    check_output_not_in_run(output_path)


def write_columns(chunks: Iterable[Columns], output_path: Path | None, spec: DataSpec | None = None) -> int:
    """Write `chunks` in the format of the path's suffix, or as CSV to standard output. Return the number of rows."""
    spec = spec or DataSpec()
    if output_path is None:
        return _write_csv(chunks, sys.stdout, spec)
    suffix = output_path.suffix.lower()
    with atomic_files.replace_atomically(output_path) as temporary_path:
        if suffix == ".xlsx":
            return write_workbook((_flatten_columns(chunk, spec) for chunk in chunks), temporary_path)
        if suffix == ".npy":
            with temporary_path.open("wb") as binary_file:
                return _write_npy(chunks, binary_file, spec)
        with temporary_path.open("w", encoding="utf-8", newline="") as text_file:
            return _write_csv(chunks, text_file, spec) if suffix == ".csv" else _write_json_lines(chunks, text_file)


def _flatten_columns(columns: Columns, spec: DataSpec) -> Columns:
    """Join each row's labels with the training table's separator, and split multi-target columns by target."""
    if isinstance(columns.get("prediction", [None])[0], np.ndarray):
        raise InputError(
            f"The predictions are arrays of shape {columns['prediction'][0].shape}, "
            "so --output must be a .npy or .jsonl file."
        )
    label_encoder = spec.get_target_encoder(MultiLabelEncoder)
    if label_encoder and isinstance(columns.get("prediction", [None])[0], list):
        separator = label_encoder.separator or ";"
        return columns | {"prediction": [separator.join(map(str, labels)) for labels in columns["prediction"]]}
    target_encoder = spec.get_target_encoder(NumberTarget)
    if not (target_encoder and target_encoder.names):
        return columns
    flat_columns: Columns = {}
    for column_name, rows in columns.items():
        if column_name in ("prediction", "lower", "upper") and isinstance(rows[0], list):
            if set(map(len, rows)) != {len(target_encoder.names)}:
                raise InputError(
                    f"A row of the column `{column_name}` does not have one value for each of the targets "
                    f"{target_encoder.names}, so --output must be a .npy or .jsonl file."
                )
            for index, target_name in enumerate(target_encoder.names):
                flat_columns[f"{column_name}_{target_name}"] = [row[index] for row in rows]
        else:
            flat_columns[column_name] = rows
    return flat_columns


def _escape_formulas(values: list[Any]) -> list[Any]:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    if set(map(type, values)) == {float}:
        return values
    strings = {value for value in values if isinstance(value, str)}
    formulas = {
        string for string in strings if _FORMULA_PATTERN.match(string) and not _NUMBER_PATTERN.fullmatch(string)
    }
    if not formulas:
        return values
    return [f"'{value}" if isinstance(value, str) and value in formulas else value for value in values]


def _write_csv(chunks: Iterable[Columns], file: TextIO, spec: DataSpec) -> int:
    writer = csv.writer(file, lineterminator="\n" if file is sys.stdout else "\r\n")
    row_count = 0
    for chunk in chunks:
        columns = _flatten_columns(chunk, spec)
        if not row_count:
            writer.writerow(_escape_formulas(list(columns)))
        writer.writerows(zip(*map(_escape_formulas, columns.values()), strict=True))
        row_count += len(next(iter(columns.values())))
    return row_count


def _write_json_lines(chunks: Iterable[Columns], file: TextIO) -> int:
    encode_json = json.JSONEncoder(ensure_ascii=False, default=np.ndarray.tolist).encode
    row_count = 0
    for columns in chunks:
        rows = zip(*columns.values(), strict=True)
        file.writelines(f"{encode_json(dict(zip(columns, row, strict=True)))}\n" for row in rows)
        row_count += len(next(iter(columns.values())))
    return row_count


def _write_npy(chunks: Iterable[Columns], file: BinaryIO, spec: DataSpec) -> int:
    """Write the predictions or, if there are probabilities, one column for each class."""
    row_count = 0
    header: dict[str, Any] = {}
    for columns in chunks:
        array = _build_array(columns, spec)
        if not row_count:
            first_array = array
            header = np.lib.format.header_data_from_array_1_0(array) | {"fortran_order": False}
            np.lib.format.write_array_header_1_0(file, header)  # numpy pads it, so the final row count will fit.
        if array.shape[1:] != first_array.shape[1:]:
            raise _build_npy_error(f"have different shapes, {sorted([first_array.shape[1:], array.shape[1:]])}")
        if not np.can_cast(array.dtype, first_array.dtype):
            raise _build_npy_error(f"have different types, {first_array.dtype} and {array.dtype}")
        file.write(array.astype(first_array.dtype, copy=False).tobytes())
        row_count += len(array)
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header | {"shape": (row_count, *header["shape"][1:])})
    return row_count


def _build_array(columns: Columns, spec: DataSpec) -> np.ndarray:
    """Return one chunk's array. Labels get a dtype that fits every class, so that all chunks have the same."""
    probabilities = [values for name, values in columns.items() if name.startswith("probability_")]
    if probabilities:
        return np.array(probabilities, np.float32).T
    if "prediction" not in columns:
        raise _build_npy_error(f"have the columns {list(columns)} and no `prediction`")
    rows = columns["prediction"]
    if spec.tags and all(isinstance(row, list) and all(label in spec.tags for label in row) for row in rows):
        rows = [[int(label in labels) for label in spec.tags] for labels in rows]
    try:
        array = np.array(rows)
    except ValueError:
        raise _build_npy_error("have different shapes") from None
    if array.dtype.hasobject:
        raise _build_npy_error("contain values other than numbers and strings")
    label_dtype = np.array(spec.classes).dtype if spec.classes else array.dtype
    if label_dtype.kind == "U" and array.ndim == 1 and set(rows) <= set(spec.classes or ()):
        return array.astype(label_dtype)  # The classes may include both numbers and strings.
    may_be_mixed = array.dtype.kind == "U" and not isinstance(rows[0], np.ndarray)
    if may_be_mixed and not all(isinstance(value, str) for value in np.array(rows, object).flat):
        raise _build_npy_error("contain both numbers and strings")
    if (array.dtype.kind == "U") != (label_dtype.kind == "U"):
        return array
    return array.astype(np.promote_types(array.dtype, label_dtype), copy=False)


def _build_npy_error(problem: str) -> InputError:
    return InputError(f"The predictions {problem}, so --output must be a .jsonl file.")
