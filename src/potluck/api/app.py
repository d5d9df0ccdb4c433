"""The HTTP application: the dialects, behind the guard."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from potluck.api import cluster, openai
from potluck.api.backend import Backend
from potluck.api.bodies import BadBodyError
from potluck.api.errors import error_response
from potluck.api.guard import Guard
from potluck.api.streams import json_response
from potluck.core.errors import Failure, PotluckError


def make_app(backend: Backend, api_key: str | None) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    app.include_router(openai.routes(backend))
    app.include_router(cluster.routes(backend))

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.exception_handler(PotluckError)
    async def refused(_: Request, error: PotluckError) -> Response:
        return error_response(error.failure())

    @app.exception_handler(BadBodyError)
    async def bad_body(_: Request, error: BadBodyError) -> Response:
        return error_response(error.failure, error.param)

    @app.exception_handler(ClientDisconnect)
    async def hung_up(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=400)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        message = (
            f"There is no {request.method} {request.url.path}. Clients need a base URL that ends "
            "in /v1, and chats go to POST /v1/chat/completions."
        )
        return error_response(Failure(code, message))

    return Guard(app, api_key)
