import asyncio
import socket
import threading
from contextlib import ExitStack

import httpx
import pytest
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict

from potluck.api.auth import CALLER, AccessPolicy, guarded
from potluck.api.bodies import BadBodyError, read_body
from potluck.api.errors import ErrorResponse
from potluck.api.middleware import ResponseMiddleware
from potluck.node.server import LimitedConnection


class Anything(BaseModel):
    model_config = ConfigDict(extra="allow")


def echo_app():
    """Stands where the dialects would, and tells who the guard took the caller for."""
    app = FastAPI()
    app.add_exception_handler(BadBodyError, lambda _, error: ErrorResponse(error.failure))

    @app.post("/body")
    async def body(request: Request):
        return len((await read_body(request, Anything)).model_dump())

    @app.post("/endless/{size}")
    async def endless(request: Request, size: int):
        await read_body(request, Anything)

        async def chunks():
            while True:
                yield bytes(size)
                await asyncio.sleep(0.01)

        return StreamingResponse(chunks())

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def caller():
        return CALLER.get()._asdict()

    return app


@pytest.fixture
def serve():
    """Serves that app on loopback, behind the node's guard and limits, and gives a client."""

    def start(**policy):
        app = ResponseMiddleware(guarded(echo_app(), AccessPolicy(**policy)), lambda *_: None)
        config = uvicorn.Config(
            app, http=LimitedConnection, log_config=None, lifespan="off", proxy_headers=False
        )
        server = uvicorn.Server(config)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=server.run, args=([listener.dup()],), daemon=True).start()
        stack.callback(setattr, server, "should_exit", True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60)
        return stack.enter_context(client)

    with ExitStack() as stack:
        yield start
