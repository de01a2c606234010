"""Error responses, in OpenAI's format, and the server's log, which never contains request data."""

import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from trainer_cli.data.item_formats import FieldError, LimitError
from trainer_cli.errors import InputError
from trainer_cli.serving.metrics import ServerMetrics
from trainer_cli.utils.log import log

server_log = log.getChild("serving")  # The filters of `log` do not apply to it.

_MAX_MESSAGE_LENGTH = 1000
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"], "description": "The invalid field, such as inputs[0].price."},
            },
        }
    },
}


class HttpError(Exception):
    """A request fails with `status`. `location` has the keys and indices of the invalid field in its body."""

    def __init__(self, status: int, message: str, location: Sequence[str | int] = ()) -> None:
        self.status = status
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in location).removeprefix(".")
        self.parameter = path[:_MAX_MESSAGE_LENGTH] or None
        super().__init__((f"{path}: {message}" if path else message)[:_MAX_MESSAGE_LENGTH])

    def to_dict(self) -> dict[str, Any]:
        error_type = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.parameter, "code": None}}


def convert_error(error: Exception) -> HttpError:
    """Return the response for `error`. An unexpected one is logged without its message, which may quote a request."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, ValidationError):
        details = error.errors(include_url=False, include_input=False)[0]
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            return _convert_input_error(cause, details["loc"])
        return HttpError(400, f"{details['msg']}.", details["loc"])
    if isinstance(error, InputError):
        return _convert_input_error(error, ())
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    server_log.error(f"A request failed with {type(error).__name__}, at:\n{frames}")
    return HttpError(500, f"The request failed with {type(error).__name__}. The server's log has the traceback.")


def _convert_input_error(error: InputError, location: Sequence[str | int]) -> HttpError:
    inner_location = error.location if isinstance(error, FieldError) else ()
    return HttpError(413 if isinstance(error, LimitError) else 400, str(error), (*location, *inner_location))


@contextmanager
def suppress_input_warnings(metrics: ServerMetrics) -> Iterator[None]:
    """Count the package's log messages instead of writing them, since encoders quote the values they warn about."""

    def count_record(record: logging.LogRecord) -> bool:
        metrics.input_warnings.inc()
        return False

    log.addFilter(count_record)
    try:
        yield
    finally:
        log.removeFilter(count_record)
