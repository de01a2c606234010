"""The interface through which the core and the domains declare routes."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from trainer_cli.data.item_formats import LimitError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.serving.metrics import ServerMetrics
from trainer_cli.serving.settings import ServerSettings

EventStream = AsyncGenerator[Any, None]


class RequestBody(BaseModel):
    """The base class of request bodies. An unknown key is an error, and no value is coerced to another type."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Route:
    """One operation of the API.

    Attributes:
        path: Its URL path. A later route replaces an earlier one with the same path.
        summary: One sentence for the OpenAPI schema.
        handle: Receives the validated body, and returns a JSON value or an `EventStream` of server-sent events. It
            must not block the event loop. It is cancelled if the client disconnects. An `InputError` becomes a 400,
            with the location of a `FieldError` as the parameter, and a `LimitError` becomes a 413.
        body_type: The type of a POST request's body. Without it, the method is GET and `handle` receives None.
        response_schema: The JSON schema of the response.
    """

    path: str
    summary: str
    handle: Callable[[Any], Awaitable[Any]]
    body_type: type[RequestBody] | None = None
    response_schema: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class ServingContext:
    """The argument of a manifest's `routes` functions.

    Attributes:
        model_name: The name that responses report.
        exit_stack: It is closed once the server has drained its requests.
    """

    model: LoadedModel
    model_name: str
    settings: ServerSettings
    metrics: ServerMetrics
    exit_stack: ExitStack

    def build_rows_type(self, item_type: Any) -> Any:
        """Return the annotation of a list with 1 to `--max-rows` items. A longer one raises `LimitError`."""
        max_rows = self.settings.max_rows

        def check_row_count(items: Any) -> Any:
            if isinstance(items, list) and len(items) > max_rows:
                raise LimitError(f"The request has {len(items):,} rows, and the limit is --max-rows={max_rows}.")
            return items

        return Annotated[list[item_type], Field(min_length=1, max_length=max_rows), BeforeValidator(check_row_count)]
