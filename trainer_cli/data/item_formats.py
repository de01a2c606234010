"""The JSON format of a source's raw items, from which `trainer serve` validates requests and builds its schema."""

import base64
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import (
    AfterValidator,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    WrapValidator,
)

from trainer_cli.data.images import BaseImageEncoder
from trainer_cli.data.schema import DataSpec, TensorSpec
from trainer_cli.data.tables.embedded_files import parse_embedded_file
from trainer_cli.errors import InputError

MAX_REQUEST_PIXELS = 100_000_000
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
IMAGE_SCHEMA = {
    "type": "string",
    "contentEncoding": "base64",
    "description": "An image file in base64, or as a data URL.",
}


class FieldError(InputError):
    """A value is invalid. `location` has the keys and indices that lead to it, from the value being validated."""

    def __init__(self, message: str, *location: str | int) -> None:
        super().__init__(message)
        self.location = location


class LimitError(FieldError):
    """A request exceeds a size limit."""


@dataclass(frozen=True)
class ItemFormat:
    """How JSON values become the items of `Source.from_items`. No valid item may name a file or a URL to read.

    Attributes:
        item_type: A type annotation for pydantic, which validates and converts one item.
        example: A valid JSON item, on which the server selects its speed-ups, or None.
        parse_items: Converts the validated items of one request. The meaning of each result must not depend on the
            other items that `from_items` receives with it, since those may come from other requests.
        is_generic: Whether `item_type` accepts values that the model may fail on, and strings of unknown meaning.
    """

    item_type: Any
    example: Any = None
    parse_items: Callable[[list[Any]], list[Any]] = list
    is_generic: bool = False

    def parse_example(self) -> list[Any]:
        """Return `example` as a list of one parsed item, or an empty list if there is none."""
        if self.example is None:
            return []
        return self.parse_items([TypeAdapter(self.item_type).validate_python(self.example, context={})])


def build_union_type(union: Any, expected: str) -> Any:
    """Return `union` with one error that states `expected`, instead of an error for each of its members."""

    def validate_value(value: object, validate_members: Callable[[object], Any]) -> Any:
        try:
            return validate_members(value)
        except ValidationError:
            raise InputError(f"Input should be {expected}.") from None

    return Annotated[union, WrapValidator(validate_value)]


def build_image_format(encoder: BaseImageEncoder) -> ItemFormat:
    """Return the format whose items are the bytes of image files."""
    file = io.BytesIO()
    height, width = encoder.size or (64, 64)
    Image.new("L", (width, height)).save(file, "PNG")
    item_type: Any = Annotated[bytes, PlainValidator(partial(decode_image, encoder)), WithJsonSchema(IMAGE_SCHEMA)]
    return ItemFormat(item_type, base64.b64encode(file.getvalue()).decode())


def decode_image(encoder: BaseImageEncoder, value: object, validation_info: ValidationInfo) -> bytes:
    """Return the content of an image file. The validation context, a dict, accumulates a request's pixel count."""
    content = value if isinstance(value, bytes) else None
    if isinstance(value, str):
        text = "".join(value.split())  # The `base64` command wraps its lines.
        content = parse_embedded_file(text if text.startswith("data:") else f"data:;base64,{text}")
    if not content:
        raise FieldError(
            f"An image must be a file's content in base64, or a data URL; got {value!r:.40}. Paths and URLs are not "
            "read."
        )
    request_totals: Any = validation_info.context
    request_totals["pixels"] = request_totals.get("pixels", 0) + encoder.count_pixels(content)
    if request_totals["pixels"] > MAX_REQUEST_PIXELS:
        raise LimitError(
            f"The request's images have at least {request_totals['pixels']:,} pixels, and the limit is "
            f"{MAX_REQUEST_PIXELS:,}."
        )
    return content


def build_generic_format(spec: DataSpec) -> ItemFormat:
    """Return the format whose items are nested lists of numbers, or mappings from input names to such lists."""
    schemas = {tensor.name: _build_array_schema(tensor) for tensor in spec.tensors}
    schema = next(iter(schemas.values()), {}) if len(schemas) < 2 else {"type": "object", "properties": schemas}
    item_type: Any = Annotated[Any, AfterValidator(partial(_convert_item, spec)), WithJsonSchema(schema)]
    return ItemFormat(item_type, is_generic=True)


def _build_array_schema(tensor: TensorSpec) -> dict[str, Any]:
    """Return a schema without sizes, since an op may change the shape between the raw item and the model."""
    schema: dict[str, Any] = {"type": "integer" if "int" in tensor.dtype else "number"}
    for _ in tensor.shape[1:]:
        schema = {"type": "array", "items": schema}
    shape = ", ".join(str(size or "any") for size in tensor.shape[1:])
    return schema | {"description": f"After preprocessing, `{tensor.name}` has the shape ({shape})."}


def _convert_item(spec: DataSpec, item: Any) -> Any:
    dtypes = {tensor.name: tensor.dtype for tensor in spec.tensors}
    converted_item = _convert_arrays(item, dtypes, "input")
    if not (
        spec.has_input and isinstance(converted_item, Mapping) and converted_item.keys() == dtypes.keys() - {"input"}
    ):
        return converted_item
    positional_names = [f"input_{index}" for index in range(len(dtypes))]
    is_tuple = list(dtypes) == positional_names
    return {"input": tuple(converted_item[name] for name in positional_names) if is_tuple else converted_item}


def _convert_arrays(value: Any, dtypes: Mapping[str, str], name: str) -> Any:
    """Return `value` with each rectangular list of numbers as an array. JSON does not distinguish 1 from 1.0."""
    if isinstance(value, dict):
        return {key: _convert_arrays(child, dtypes, key) for key, child in value.items()}
    try:
        array = np.array(value)
    except ValueError:  # It is ragged.
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        return [_convert_arrays(child, dtypes, name) for child in value] if isinstance(value, list) else value
    if not array.size or not (np.abs(array) <= _MAX_FLOAT32).all():
        raise FieldError(
            f"`{name}` must contain at least one number, and only numbers that are finite in float32; got "
            f"{value!r:.40}."
        )
    dtype = dtypes.get(name, "")
    if "float" in dtype:
        return array.astype(np.float64)
    if dtype and np.array_equal(array, array.round()) and np.abs(array).max() < 2**53:
        return array.astype(dtype)
    return array
