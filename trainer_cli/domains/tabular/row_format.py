"""The format of a table's rows in a request to `trainer serve`."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator, ValidationInfo, WithJsonSchema

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.images import BaseImageEncoder
from trainer_cli.data.item_formats import (
    IMAGE_SCHEMA,
    FieldError,
    ItemFormat,
    LimitError,
    build_image_format,
    decode_image,
)
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.tables.layout import MAX_COLUMNS, normalize_name
from trainer_cli.data.tables.record_columns import RecordRow
from trainer_cli.domains.tabular.encoders.categories import CategoryEncoder
from trainer_cli.domains.tabular.encoders.dates import DateEncoder
from trainer_cli.domains.tabular.encoders.numbers import NumberEncoder
from trainer_cli.domains.tabular.encoders.vectors import VectorEncoder
from trainer_cli.domains.tabular.record_columns import TableBuilder, validate_request_table
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, has_capability

_SCALAR_TYPES = ["string", "number", "boolean", "null"]
_MAX_EXAMPLE_COUNT = 10


def build_row_format(spec: DataSpec, kept_columns: Sequence[str], build_table: TableBuilder) -> ItemFormat:
    """Return the format whose items are objects with the model's columns and `kept_columns`. Other keys are unused."""
    names = list(dict.fromkeys([*spec.inputs, *spec.text_context_columns, *kept_columns]))
    names_by_key = {normalize_name(name): name for name in names}
    image_encoders = spec.get_input_encoders(BaseImageEncoder)  # type: ignore[type-abstract]
    image_encoders_by_key = {normalize_name(name): encoder for name, encoder in image_encoders.items()}

    def validate_row(row: Any, validation_info: ValidationInfo) -> dict[str, Any]:
        if spec.is_single_image_input and isinstance(row, str | bytes):
            row = dict.fromkeys(image_encoders, row)
        if not isinstance(row, dict):
            raise FieldError(f"A row must be an object of values by column name, not of type {type(row).__name__}.")
        values = {normalize_name(name): value for name, value in row.items()}
        if len(values) < len(row):
            names_by_column = {normalize_name(name): name for name in row}
            duplicate_name = next(name for name in row if names_by_column[normalize_name(name)] != name)
            raise FieldError(
                f"The key {duplicate_name!r:.80} is a duplicate, since letter case and spacing are ignored.",
                duplicate_name,
            )
        for key, name in names_by_key.items():
            if key not in values:
                raise FieldError(f"The column '{name}' is required. For a missing value, send null.", name)
            if key in image_encoders_by_key:
                try:
                    values[key] = decode_image(image_encoders_by_key[key], values[key], validation_info)
                except InputError as error:
                    raise (LimitError if isinstance(error, LimitError) else FieldError)(str(error), name) from None
            elif isinstance(values[key], dict):
                raise FieldError(f"The column '{name}' cannot be an object; got {values[key]!r:.40}.", name)
        return values

    def parse_rows(rows: list[dict[str, Any]]) -> list[RecordRow]:
        table = build_table(rows)
        if len(table.column_names) > MAX_COLUMNS:
            raise LimitError(f"The rows have {len(table.column_names):,} columns, and the limit is {MAX_COLUMNS:,}.")
        return validate_request_table(table, spec)

    properties = {name: _build_column_schema(spec.inputs.get(name)) for name in names}
    schema = {"type": "object", "properties": properties, "required": names}
    example = {name: properties[name].get("examples", [None])[0] for name in names}
    example |= {name: build_image_format(encoder).example for name, encoder in image_encoders.items()}
    has_custom_encoder = not all(has_capability(type(encoder), Capability.BUILT_IN) for encoder in spec.inputs.values())
    item_type: Any = Annotated[Any, PlainValidator(validate_row), WithJsonSchema(schema)]
    return ItemFormat(item_type, None if has_custom_encoder else example, parse_rows)


def _build_column_schema(encoder: Encoder | None) -> dict[str, Any]:
    if isinstance(encoder, BaseImageEncoder):
        return IMAGE_SCHEMA
    if isinstance(encoder, NumberEncoder):
        description = "A number, also as text such as '$1,234.50' or '12%'."
        return {
            "type": ["number", "string", "null"],
            "description": description,
            "examples": [encoder.features[0].fill],
        }
    if isinstance(encoder, DateEncoder):
        date = str(np.datetime64(int(encoder.features[0].fill), "D"))
        return {"type": ["string", "number", "null"], "description": "A date or a time.", "examples": [date]}
    if isinstance(encoder, CategoryEncoder):
        examples = encoder.categories[:_MAX_EXAMPLE_COUNT]
        return {"type": _SCALAR_TYPES, "description": "A category, which may be new.", "examples": examples}
    if isinstance(encoder, VectorEncoder):
        array_schema = {"items": {"type": ["number", "null"]}, "minItems": encoder.size, "maxItems": encoder.size}
        return {"type": ["array", "string", "null"], **array_schema}
    return {"type": _SCALAR_TYPES, "examples": ["text"]}
