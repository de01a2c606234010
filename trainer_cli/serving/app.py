"""Building the ASGI application from the routes of the core and the domains."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import prometheus_client
from starlette import routing
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from trainer_cli import registry
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.serving.endpoint import Endpoint, RequestCounter, build_error_response
from trainer_cli.serving.errors import HttpError, suppress_input_warnings
from trainer_cli.serving.metrics import ServerMetrics
from trainer_cli.serving.openapi import build_openapi_schema
from trainer_cli.serving.prediction import PREDICT_PATH, build_default_route
from trainer_cli.serving.routes import Route, ServingContext
from trainer_cli.serving.settings import ServerSettings

_HEALTH_PATH = "/health"
_PUBLIC_PATHS = (_HEALTH_PATH,)  # An orchestrator's probe has no token.
_OPENAI_PREFIX = "/v1/"
_OBJECT_SCHEMA = {"type": "object"}


@contextmanager
def open_app(model: LoadedModel, model_name: str, settings: ServerSettings) -> Iterator[Starlette]:
    """Prepare `model` for requests, and yield its application. Raise `InputError` if the model cannot be served."""
    with ExitStack() as exit_stack:
        context = ServingContext(model, model_name, settings, ServerMetrics(), exit_stack)
        routes = _build_model_routes(context)
        routes += _build_status_routes(context, routes)
        counter = RequestCounter(settings.max_queue)
        context.metrics.requests_in_flight.set_function(lambda: counter.count)
        asgi_routes = [
            routing.Route(
                route.path,
                Endpoint(route, context, counter, is_public=route.path in _PUBLIC_PATHS),
                methods=["POST" if route.body_type else "GET"],
            )
            for route in routes
        ]
        exit_stack.enter_context(suppress_input_warnings(context.metrics))
        yield Starlette(routes=asgi_routes, exception_handlers=dict.fromkeys((404, 405), _handle_routing_error))


def _build_model_routes(context: ServingContext) -> list[Route]:
    builders = [registry.load_attribute(path) for manifest in registry.MANIFESTS for path in manifest.routes]
    routes = {route.path: route for build_routes in builders for route in build_routes(context)}
    if PREDICT_PATH not in routes:
        routes[PREDICT_PATH] = build_default_route(context)
    return list(routes.values())


def _build_status_routes(context: ServingContext, model_routes: list[Route]) -> list[Route]:
    async def export_metrics(body: None) -> Response:
        content = prometheus_client.generate_latest(context.metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    routes = [
        _build_constant_route(_HEALTH_PATH, "Report that the model is loaded.", {"status": "ok"}),
        Route("/metrics", "Return the metrics in Prometheus's text format.", export_metrics),
    ]
    if any(route.path.startswith(_OPENAI_PREFIX) for route in model_routes):
        model = {"id": context.model_name, "object": "model", "created": int(time.time()), "owned_by": "trainer"}
        routes.append(_build_constant_route("/v1/models", "List the model.", {"object": "list", "data": [model]}))
        routes.append(_build_constant_route("/v1/models/{model}", "Describe the model, under any name.", model))
    schema = build_openapi_schema([*model_routes, *routes], context, _PUBLIC_PATHS)
    return [*routes, _build_constant_route("/openapi.json", "Return this schema.", schema)]


def _build_constant_route(path: str, summary: str, content: dict[str, Any]) -> Route:
    async def get_content(body: None) -> dict[str, Any]:
        return content

    return Route(path, summary, get_content, response_schema=_OBJECT_SCHEMA)


async def _handle_routing_error(request: Request, error: Any) -> Response:
    routes = ", ".join(f"{min(route.methods)} {route.path}" for route in request.app.routes)
    response = build_error_response(HttpError(error.status_code, f"{error.detail}. This model's routes are {routes}."))
    response.headers.update(error.headers or {})
    return response
