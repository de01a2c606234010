"""Validating in-memory rows against a table model's encoders, without starting DuckDB."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer_cli.data.item_formats import FieldError
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.record_columns import RecordColumns, RecordRow
from trainer_cli.data.tables.record_table import RecordTable
from trainer_cli.domains.tabular.encoders.dates import DateEncoder
from trainer_cli.domains.tabular.encoders.numbers import NumberEncoder
from trainer_cli.errors import InputError

TableBuilder = Callable[[Sequence[Mapping[str, Any]]], RecordTable]

_MAX_CELLS = 50_000  # Above this, DuckDB is faster.


def _parse_table(table: RecordTable, spec: DataSpec) -> list[RecordRow]:
    for name, encoder in spec.inputs.items():
        if type(encoder) is DateEncoder:
            table.parse_column(name, "date", encoder.date_order)
        elif type(encoder) is NumberEncoder:
            table.parse_column(name, "number", encoder.decimal_mark)
    return [RecordRow(table, row_index) for row_index in range(table.row_count)]


def _get_training_units(spec: DataSpec) -> dict[str, str | None]:
    return {name: encoder.unit for name, encoder in spec.inputs.items() if type(encoder) is NumberEncoder}


def validate_request_table(table: RecordTable, spec: DataSpec) -> list[RecordRow]:
    """Return the rows of one request's `table`, parsed. Raise `FieldError` for an invalid cell or unit."""
    rows = _parse_table(table, spec)
    for name, unit in _get_training_units(spec).items():
        if unit not in (None, table.parse_column(name, "number", None).unit):
            encoder: Any = spec.inputs[name]
            try:
                encoder.transform(RecordColumns(rows, {})[name])  # It checks the unit, and encodes nothing yet.
            except InputError as error:
                raise FieldError(str(error), 0, name) from None
    return rows


def build_record_columns(items: Any, spec: DataSpec, build_table: TableBuilder) -> Columns | None:
    """Return the columns of a list of mappings, or of rows from `validate_request_table`.

    Return None for a data frame, more than `_MAX_CELLS` values, or invalid `items`, which DuckDB reports in detail.
    """
    if not (isinstance(items, list | tuple) and items):
        return None
    if isinstance(items[0], RecordRow):
        return RecordColumns(items, _get_training_units(spec))
    if len(items) * len(spec.inputs) > _MAX_CELLS:
        return None
    try:
        return RecordColumns(_parse_table(build_table(items), spec), {})
    except InputError:
        return None
