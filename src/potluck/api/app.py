"""Builds the ASGI application from its routes, error handlers and middleware."""

import re

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from potluck.api import anthropic, cluster, dashboard, embeddings, jobs, llama_server, openapi
from potluck.api.auth import AccessPolicy, guarded
from potluck.api.backend import Backend
from potluck.api.bodies import BadBodyError
from potluck.api.errors import UNEXPECTED, ErrorResponse
from potluck.api.metrics import Metrics
from potluck.api.middleware import ResponseMiddleware
from potluck.api.ollama import chat as ollama_chat
from potluck.api.ollama import models as ollama_models
from potluck.api.openai import chat, completions, models, responses
from potluck.api.routes import Routes
from potluck.api.streams import Json
from potluck.core.errors import Failure, PotluckError

_OPENAI = (chat, completions, responses, models, llama_server)
_ROUTE_MODULES = (*_OPENAI, anthropic, ollama_chat, ollama_models, embeddings, cluster, jobs)
_WITHOUT_VERSION = re.compile(r"/(chat/completions|completions|responses|models|embeddings)(/|$)")


def make_app(backend: Backend, policy: AccessPolicy) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.allow_picture_urls = policy.allow_picture_urls
    metrics = Metrics(backend)
    own = Routes()
    declared = [own, *(module.routes(backend) for module in _ROUTE_MODULES)]
    routers = [*(each.router for each in declared), dashboard.routes()]

    @own.add("GET /health")
    async def health() -> Json:
        """Answers once the node serves. It needs no key."""
        return {"status": "ok"}

    @own.add("GET /metrics", include_in_schema=False)
    async def prometheus(http: Request) -> Response:
        return metrics.page(http.headers.get("accept", ""))

    @own.add("GET /openapi.json", include_in_schema=False)
    async def description() -> Json:
        return openapi.describe(routers)

    for router in routers:
        app.include_router(router)
    _handle_errors(app)
    served = ResponseMiddleware(guarded(app, policy), metrics.record)

    async def with_version(scope: Scope, receive: Receive, send: Send) -> None:
        if _WITHOUT_VERSION.match(scope["path"]):
            scope["path"] = f"/v1{scope['path']}"
        await served(scope, receive, send)

    return with_version


def _handle_errors(app: FastAPI) -> None:
    @app.exception_handler(PotluckError)
    async def refused(_: Request, error: PotluckError) -> Response:
        return ErrorResponse(error.failure())

    @app.exception_handler(BadBodyError)
    async def bad_body(_: Request, error: BadBodyError) -> Response:
        return ErrorResponse(error.failure, error.param)

    @app.exception_handler(ClientDisconnect)
    async def hung_up(_: Request, __: ClientDisconnect) -> Response:
        return ErrorResponse(Failure("cancelled", "The client hung up."))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        path = request.scope["path"][:200]
        message = (
            f"There is no {request.method} {path}. GET /openapi.json lists the routes."
            + " Leave /v1 out of the base URL." * path.startswith(("/v1/v1/", "/v1/api/"))
        )
        response = ErrorResponse(Failure(code, message))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def fault(_: Request, __: Exception) -> Response:
        return ErrorResponse(UNEXPECTED)
