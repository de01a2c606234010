"""Encoding of a table's columns into samples."""

from collections.abc import Mapping
from typing import cast

import numpy as np
from torch import Tensor

from trainer_cli.data.batch import OTHER_COLUMNS_KEY, Batch, cast_model_input
from trainer_cli.data.rows import ArrayRows, Rows
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.record_table import RecordTable
from trainer_cli.domains.tabular.encoders.base import ColumnEncoder
from trainer_cli.domains.tabular.multimodal_columns import (
    MultimodalColumn,
    RowSelection,
    TensorReader,
    build_tensor_readers,
)
from trainer_cli.domains.tabular.single_record import encode_single_cell
from trainer_cli.errors import InputError, format_truncated_list

_TRANSPOSE_BLOCK_ROWS = 4096  # Transposing in blocks that fit in the CPU cache is several times faster.


class _TableRows(ArrayRows):
    """Array rows with string columns and text or image tensors, which are read for each batch."""

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        string_columns: dict[str, np.ndarray],
        tensor_readers: dict[str, TensorReader],
    ) -> None:
        super().__init__(arrays)
        self.string_columns = string_columns
        self.tensor_readers = tensor_readers
        if string_columns or tensor_readers:
            self.row_bytes = 0

    def read_batch(self, rows: Tensor) -> Batch:
        batch = super().read_batch(rows)
        if self.tensor_readers:
            inputs = {"inputs": batch["input"]} if batch["input"].shape[1] else {}
            for name, read_tensor in self.tensor_readers.items():
                inputs[name] = cast_model_input(read_tensor(rows), self.float_dtype)
            batch["input"] = inputs["image_0"] if list(inputs) == ["image_0"] else inputs
        if self.string_columns:
            batch["columns"] = {name: strings[rows.numpy()].tolist() for name, strings in self.string_columns.items()}
        return batch


def encode_rows(
    columns: Columns,
    spec: DataSpec,
    keep: list[str],
    multimodal_columns: dict[str, MultimodalColumn],
    target_arrays: Mapping[str, np.ndarray] = {},
    selected_rows: RowSelection = slice(None),
) -> Rows:
    """Return the `selected_rows` of `columns` as samples, encoded according to `spec`.

    Each sample also has the strings of the columns in `keep`, and its entries of `target_arrays`. Decoded images are
    cached only if there are targets. Raises InputError if a column in `spec.inputs` is missing.
    """
    table = columns.profile.table
    available_names = set(map(normalize_name, table.column_names))
    missing_names = [f"'{name}'" for name in spec.inputs if normalize_name(name) not in available_names]
    if missing_names:
        raise InputError(
            f"{table.name} is missing columns that the model requires: {format_truncated_list(missing_names, 20)}"
        )
    arrays = {
        "id": np.arange(columns.rows.start, columns.rows.stop),
        "input": _encode_input_matrix(columns, spec),
        **target_arrays,
    }
    string_columns = {name: columns[name].read_strings()[selected_rows] for name in keep}
    if spec.text_context_columns:
        prefixed_values = [
            [f"{name}: {text.strip()}" for text in columns[name].read_strings()[selected_rows]]
            for name in spec.text_context_columns
        ]
        contexts = ["; ".join(row) for row in zip(*prefixed_values, strict=True)]
        string_columns[OTHER_COLUMNS_KEY] = np.array(contexts, object)
    tensor_readers = build_tensor_readers(columns, spec, multimodal_columns, selected_rows, bool(target_arrays))
    return _TableRows({key: array[selected_rows] for key, array in arrays.items()}, string_columns, tensor_readers)


def _encode_input_matrix(columns: Columns, spec: DataSpec) -> np.ndarray:
    """Return a table's `input`: for each row, the standardized numbers and then the category codes."""
    column_ranges = spec.get_column_ranges()
    table: object = columns.profile.table
    if isinstance(table, RecordTable) and table.row_count == len(columns.rows) == 1:
        return np.array(
            [[value for name in column_ranges for value in _encode_cell(table, columns, spec, name)]], np.float32
        )
    column_major = np.empty((sum(map(len, column_ranges.values())), len(columns.rows)), np.float32)
    for name, feature_indices in column_ranges.items():
        encoder = cast(ColumnEncoder, spec.inputs[name])
        for feature_index, values in zip(feature_indices, encoder.transform(columns[name]), strict=True):
            column_major[feature_index] = values
    row_major = np.empty(column_major.shape[::-1], np.float32)
    for start in range(0, len(row_major), _TRANSPOSE_BLOCK_ROWS):
        block = slice(start, start + _TRANSPOSE_BLOCK_ROWS)
        row_major[block] = column_major[:, block].T
    return row_major


def _encode_cell(table: RecordTable, columns: Columns, spec: DataSpec, name: str) -> list[float]:
    encoder = cast(ColumnEncoder, spec.inputs[name])
    return encode_single_cell(table, name, encoder) or [values[0] for values in encoder.transform(columns[name])]
