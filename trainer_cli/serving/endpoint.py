"""The life cycle of one request: authentication, limits, validation, cancellation and the response."""

import asyncio
import codecs
import hmac
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trainer_cli.serving.errors import HttpError, convert_error
from trainer_cli.serving.routes import EventStream, RequestBody, Route, ServingContext
from trainer_cli.serving.settings import API_KEY_VARIABLE

BODY_TIMEOUT_SECONDS = 60
_MAX_INLINE_BODY_BYTES = 8192  # A larger body is validated in a thread, so that it does not block other requests.
_CLIENT_CLOSED_STATUS = 499  # nginx's convention. It appears only in the metrics.
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_EVENT_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class RequestCounter:
    """The number of POST requests in flight, over all routes."""

    def __init__(self, max_count: int) -> None:
        self.count = 0
        self._max_count = max_count

    def __enter__(self) -> None:
        if self.count >= self._max_count:
            raise HttpError(429, f"The server has --max-queue={self._max_count} requests in flight. Retry later.")
        self.count += 1

    def __exit__(self, *exception_info: object) -> None:
        self.count -= 1


class Endpoint:
    """The ASGI application of one route. With `is_public`, it needs no token."""

    def __init__(self, route: Route, context: ServingContext, counter: RequestCounter, is_public: bool) -> None:
        self._route = route
        self._settings = context.settings
        self._metrics = context.metrics
        self._duration = context.metrics.request_duration.labels(route.path)
        self._counter = counter
        self._api_key = None if is_public else context.settings.api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        try:
            status = await self._send_response(Request(scope, receive), send)
        except ClientDisconnect:
            status = _CLIENT_CLOSED_STATUS
        except Exception as error:
            http_error = convert_error(error)
            status = http_error.status
            await build_error_response(http_error)(scope, receive, send)
        self._metrics.requests.labels(self._route.path, status).inc()
        self._duration.observe(time.perf_counter() - start_time)

    async def _send_response(self, request: Request, send: Send) -> int:
        self._check_api_key(request)
        body_type = self._route.body_type
        if body_type is None:
            return await _send_result(await self._route.handle(None), request, send)
        with self._counter:
            content = await self._read_content(request)
            with _CancelOnDisconnect(request.receive):
                if len(content) > _MAX_INLINE_BODY_BYTES:
                    body = await asyncio.to_thread(_parse_body, body_type, content, request)
                else:
                    body = _parse_body(body_type, content, request)
                return await _send_result(await self._route.handle(body), request, send)

    def _check_api_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode("latin-1"), self._api_key.encode()):
            raise HttpError(401, f"The request needs the header `Authorization: Bearer` with the {API_KEY_VARIABLE}.")

    async def _read_content(self, request: Request) -> bytes:
        self._check_body_size(int(request.headers.get("content-length", 0)))
        content = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    content += chunk
                    self._check_body_size(len(content))
        except TimeoutError:
            raise HttpError(408, f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds.") from None
        return bytes(content)

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._settings.max_body_bytes:
            limit_option = f"--max-body-mb={self._settings.max_body_mb:g}"
            raise HttpError(413, f"The body has at least {byte_count:,} bytes, and the limit is {limit_option}.")


class _CancelOnDisconnect:
    """Cancels the block when the client disconnects, and raises `ClientDisconnect`. The body must have been read."""

    def __init__(self, receive: Receive) -> None:
        self._task: Any = asyncio.current_task()
        self._watcher = asyncio.ensure_future(receive())
        self._is_active = True

    def __enter__(self) -> None:
        self._watcher.add_done_callback(self._cancel_block)

    def _cancel_block(self, watcher: object) -> None:
        if self._is_active:
            self._task.cancel()

    def __exit__(self, exception_type: type[BaseException] | None, *exception_info: object) -> None:
        self._is_active = False
        if not self._watcher.cancel() and exception_type is asyncio.CancelledError:
            self._task.uncancel()
            raise ClientDisconnect from None


def _parse_body(body_type: type[RequestBody], content: bytes, request: Request) -> RequestBody:
    """Return the validated body. An image file as the body is the only item of `inputs`."""
    if request.headers.get("content-type", "").lower().startswith("image/"):
        value = {"inputs": [content]}
    else:
        value = _parse_json(content.removeprefix(codecs.BOM_UTF8), "The body, whose Content-Type is not image/*,")
    if not isinstance(value, dict):
        raise HttpError(400, f"The body must be a JSON object, but is of type {type(value).__name__}.")
    if request.scope["query_string"] and "inputs" in body_type.model_fields:
        options = request.query_params.items()
        value = {name: _parse_json(text, f"The query parameter `{name}`") for name, text in options} | value
    return body_type.model_validate(value, context={})


def _parse_json(content: str | bytes, subject: str) -> Any:
    try:
        return pydantic_core.from_json(content, cache_strings=False)  # It limits the depth to 200 levels.
    except ValueError as error:
        raise HttpError(400, f"{subject} is not valid JSON: {error}.") from None


async def _send_result(result: Any, request: Request, send: Send) -> int:
    if isinstance(result, AsyncGenerator):
        return await _send_events(result, send)
    response = result if isinstance(result, Response) else Response(_encode_json(result), media_type="application/json")
    await response(request.scope, request.receive, send)
    return response.status_code


async def _send_events(events: EventStream, send: Send) -> int:
    """Send `events` as server-sent events. The status is already sent when one fails, so the error is an event too."""

    async def send_event(data: bytes, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not is_last})

    async with aclosing(events):
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM_HEADERS})
        try:
            async for event in events:
                await send_event(_encode_json(event))
        except Exception as error:
            http_error = convert_error(error)
            await send_event(_encode_json(http_error.to_dict()), is_last=True)
            return http_error.status
    await send_event(b"[DONE]", is_last=True)
    return 200


def build_error_response(error: HttpError) -> Response:
    headers = _ERROR_HEADERS.get(error.status)
    return Response(_encode_json(error.to_dict()), error.status, headers, media_type="application/json")


def _encode_json(value: Any) -> bytes:
    """Serialize `value`, with arrays as lists and non-finite floats as null."""
    return pydantic_core.to_json(value, inf_nan_mode="null", fallback=lambda array: array.tolist())
