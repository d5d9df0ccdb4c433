"""The OpenAPI description. Routes read their own bodies, so routes.py records their types."""

from collections.abc import Iterable
from importlib.metadata import version

import msgspec
from fastapi import APIRouter
from fastapi.routing import APIRoute
from pydantic.json_schema import models_json_schema

from potluck.api.errors import STATUSES, dialect_of, error_body
from potluck.api.streams import Json
from potluck.core.errors import Failure

_SCHEMAS = "#/components/schemas/"
_SPECIFICATIONS = {
    "openai": "https://platform.openai.com/docs/api-reference",
    "anthropic": "https://platform.claude.com/docs/en/api/messages",
    "ollama": "https://docs.ollama.com/api",
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe(routers: Iterable[APIRouter]) -> Json:
    routes = [
        (route, route.openapi_extra)
        for router in routers
        for route in router.routes
        if isinstance(route, APIRoute) and route.include_in_schema and route.openapi_extra
    ]
    bodies, definitions = models_json_schema(
        [(types["body"], "validation") for _, types in routes if types["body"]],
        ref_template=_SCHEMAS + "{model}",
    )
    schemas = definitions["$defs"]
    paths: dict[str, Json] = {}
    for route, types in routes:
        responses, named = msgspec.json.schema_components(
            list(types["responses"].values()), ref_template=_SCHEMAS + "{name}"
        )
        schemas |= named
        operation = _operation(route, dict(zip(types["responses"], responses, strict=True)))
        if types["body"]:
            content = _content({"application/json": bodies[types["body"], "validation"]})
            operation["requestBody"] = {"required": True, "content": content}
        for method in route.methods or ():
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Potluck", "version": version("potluck")},
        "tags": [{"name": n, "externalDocs": {"url": url}} for n, url in _SPECIFICATIONS.items()],
        "security": [{}, *({name: []} for name in _KEYS)],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS, "responses": _errors()},
    }


def _operation(route: APIRoute, responses: Json) -> Json:
    dialect = dialect_of(route.path)
    error = {"$ref": f"#/components/responses/{dialect}_error"}
    return {
        "operationId": f"{dialect}_{route.name}",
        "tags": [dialect],
        "description": route.description,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {"200": {"description": "The response.", "content": _content(responses)}}
        | {str(status): error for status in STATUSES.values()},
    }


def _errors() -> Json:
    """Each dialect's error response, with a schema derived from a sample body."""

    def shape(value: object) -> Json:
        if not isinstance(value, dict):
            return {"type": "string" if value is not None else ["string", "null"]}
        properties = {name: shape(item) for name, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)}

    return {
        f"{dialect}_error": {
            "description": "The cause, and the next step.",
            "content": _content(
                {"application/json": shape(error_body(dialect, Failure("error", "")))}
            ),
        }
        for dialect in ("openai", "anthropic", "ollama", "potluck")
    }


def _content(schemas: Json) -> Json:
    return {media_type: {"schema": schema} for media_type, schema in schemas.items()}
