"""The HTTP application: the dialects, behind the guard."""

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from potluck.api import anthropic, cluster, dashboard, embeddings, jobs, ollama, openai, openapi
from potluck.api.auth import AccessPolicy, guarded
from potluck.api.backend import Backend
from potluck.api.bodies import BadBodyError
from potluck.api.errors import UNEXPECTED, error_response
from potluck.api.metrics import Metrics
from potluck.api.streams import json_response
from potluck.core.errors import Failure, PotluckError


def make_app(backend: Backend, policy: AccessPolicy) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    metrics = Metrics(backend)
    own = APIRouter()
    dialects = [*openai.routes(backend), anthropic.routes(backend), *ollama.routes(backend)]
    dialects += [embeddings._openai_routes(backend), embeddings._ollama_routes(backend)]
    routers = [own, *dialects, cluster.routes(backend), dashboard.routes(), jobs.routes(backend)]

    @own.get("/health")
    async def health() -> Response:
        """Answers once the node serves. It needs no key."""
        return json_response({"status": "ok"})

    @own.get("/metrics", include_in_schema=False)
    async def prometheus(http: Request) -> Response:
        return metrics.page(http.headers.get("accept", ""))

    @own.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return json_response(openapi.describe(routers))

    for router in routers:
        app.include_router(router)
    _answer_errors(app)
    return metrics.around(guarded(app, policy))


def _answer_errors(app: FastAPI) -> None:
    @app.exception_handler(PotluckError)
    async def refused(_: Request, error: PotluckError) -> Response:
        return error_response(error.failure())

    @app.exception_handler(BadBodyError)
    async def bad_body(_: Request, error: BadBodyError) -> Response:
        return error_response(error.failure, error.param)

    @app.exception_handler(ClientDisconnect)
    async def hung_up(_: Request, __: ClientDisconnect) -> Response:
        return error_response(Failure("cancelled", "The client hung up."))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        message = (
            f"There is no {request.method} {request.scope['path'][:200]}. The base URL ends in /v1 "
            "for OpenAI's clients, and has no path for Anthropic's and Ollama's. "
            "GET /openapi.json lists the routes."
        )
        response = error_response(Failure(code, message))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def fault(_: Request, __: Exception) -> Response:
        return error_response(UNEXPECTED)
