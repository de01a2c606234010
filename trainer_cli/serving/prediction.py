"""`POST /predict`, which returns the columns of `trainer predict`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BeforeValidator, Field, create_model

from trainer_cli.data.item_formats import FieldError, ItemFormat
from trainer_cli.errors import InputError
from trainer_cli.inference.prediction.request_options import list_available_options, list_request_options
from trainer_cli.manifest import CommandOption
from trainer_cli.serving.batching import DynamicBatcher
from trainer_cli.serving.routes import RequestBody, Route, ServingContext

PREDICT_PATH = "/predict"
Row = dict[str, Any]
# Returns the rows of one request, without `id`, given its items and the options that it specifies.
RowFunction = Callable[[list[Any], dict[str, Any]], Awaitable[list[Row]]]

_SAMPLE_BATCH_SIZE = 8
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
# The exceptions that torch and custom code raise for an invalid input shape, dtype, key or index.
_GENERIC_INPUT_ERRORS = (RuntimeError, ValueError, LookupError, TypeError, AttributeError, AssertionError)


def build_default_route(context: ServingContext) -> Route:
    """Return the route that batches requests for the model's predictor. Raise `InputError` if it takes no items."""
    predictor = context.model.predictor
    item_format = predictor.get_item_format()
    option_names = list_available_options(predictor)
    sample_items = item_format.parse_example()
    context.exit_stack.enter_context(predictor.open_session(sample_items * _SAMPLE_BATCH_SIZE))

    def predict_rows(items: list[Any], options: dict[str, Any]) -> list[Row]:
        try:
            columns = predictor.predict_for_response(items, options)
        except _GENERIC_INPUT_ERRORS as error:
            if not item_format.is_generic or isinstance(error, InputError | torch.OutOfMemoryError):
                raise
            raise InputError(f"The model cannot read this item: {type(error).__name__}: {error}") from None
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        if len(rows) != len(items):  # They could not be assigned to their requests.
            raise InputError(f"The model returned {len(rows)} rows for {len(items)} items.")
        return rows

    example_row = predict_rows(sample_items, {})[0] if sample_items else {"prediction": None}
    batcher = DynamicBatcher(context, predict_rows, "inputs")
    return build_predict_route(context, item_format, option_names, example_row, batcher.compute_results)


def build_predict_route(
    context: ServingContext,
    item_format: ItemFormat,
    option_names: Sequence[str],
    example_row: Row,
    compute_rows: RowFunction,
) -> Route:
    """Return the route for items of `item_format`. Its body also takes the `option_names` of `trainer predict`."""
    item_type = item_format.item_type
    if item_format.is_generic and not context.settings.allow_strings:
        item_type = Annotated[item_type, BeforeValidator(_reject_strings)]
    inputs_type: Any = Annotated[context.build_rows_type(item_type), AfterValidator(item_format.parse_items)]
    examples = None if item_format.example is None else [[item_format.example]]
    option_fields: dict[str, Any] = {
        option.name: _build_option_field(option) for option in list_request_options(option_names)
    }
    body_type = create_model(
        "PredictRequest", __base__=RequestBody, inputs=(inputs_type, Field(examples=examples)), **option_fields
    )

    async def handle_request(body: Any) -> dict[str, list[Row]]:
        values = {name: getattr(body, name) for name in option_fields}
        options = {name: value for name, value in values.items() if value is not None and value is not False}
        rows = await compute_rows(body.inputs, options)
        return {"predictions": [{"id": index} | row for index, row in enumerate(rows)]}

    summary = "Predict on each of `inputs`, as `trainer predict` does."
    return Route(PREDICT_PATH, summary, handle_request, body_type, _build_response_schema(example_row))


def _build_option_field(option: CommandOption) -> tuple[Any, Any]:
    field = Field(None, description=option.help, ge=option.minimum, le=option.maximum)
    return option.value_type | None, field


def _reject_strings(value: Any) -> Any:
    """Raise `FieldError` if `value` contains anything but numbers, since custom code might open a string as a path."""
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            if type(child) not in (int, float):
                _reject_strings(child)
    elif not isinstance(value, int | float):
        raise FieldError(
            f"This model takes numbers, but the item contains a value of type {type(value).__name__}. "
            "To pass other values to custom code, start the server with --allow-strings."
        )
    return value


def _build_response_schema(example_row: Mapping[str, Any]) -> dict[str, Any]:
    properties = {"id": {"type": "integer", "description": "The index in `inputs`."}} | {
        name: {"type": [_JSON_TYPES[type(value)], "null"]} if type(value) in _JSON_TYPES else {}
        for name, value in example_row.items()
    }
    row_schema = {"type": "object", "required": list(properties), "properties": properties}
    predictions_schema = {"type": "array", "items": row_schema}
    return {"type": "object", "required": ["predictions"], "properties": {"predictions": predictions_schema}}
