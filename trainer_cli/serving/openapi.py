"""The OpenAPI schema of a server's routes."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from pydantic.json_schema import models_json_schema

from trainer_cli import __version__
from trainer_cli.serving.errors import ERROR_SCHEMA
from trainer_cli.serving.routes import Route, ServingContext

_POST_ERRORS = {
    "400": "The body is invalid. `param` names the field.",
    "408": "The body did not arrive in time.",
    "413": "The request exceeds a limit on bytes, rows, pixels or tokens.",
    "429": "The queue is full.",
}


def build_openapi_schema(
    routes: Sequence[Route], context: ServingContext, public_paths: Collection[str]
) -> dict[str, Any]:
    """Return the OpenAPI 3.1 document of `routes`. Those outside `public_paths` need the token, if there is one."""
    body_schemas, definitions = models_json_schema(
        [(route.body_type, "validation") for route in routes if route.body_type],
        ref_template="#/components/schemas/{model}",
    )
    paths = {}
    for route in routes:
        success_response: dict[str, Any] = {"description": "Success."}
        if route.response_schema:
            success_response |= _describe_json(route.response_schema)
        operation: dict[str, Any] = {"summary": route.summary, "responses": {"200": success_response}}
        for name in re.findall(r"{(\w+)}", route.path):
            parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            operation.setdefault("parameters", []).append(parameter)
        errors = dict(_POST_ERRORS) if route.body_type else {}
        if route.body_type:
            operation["requestBody"] = {"required": True} | _describe_json(body_schemas[route.body_type, "validation"])
            if "stream" in route.body_type.model_fields:
                success_response.setdefault("content", {})["text/event-stream"] = {}
        if context.settings.api_key and route.path not in public_paths:
            operation["security"] = [{"bearer": []}]
            errors["401"] = "The bearer token is missing or wrong."
        for status, description in errors.items():
            error_content = _describe_json({"$ref": "#/components/schemas/Error"})
            operation["responses"][status] = {"description": description} | error_content
        paths[route.path] = {"post" if route.body_type else "get": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": context.model_name, "version": __version__},
        "paths": paths,
        "components": {
            "schemas": definitions.get("$defs", {}) | {"Error": ERROR_SCHEMA},
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe_json(schema: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
