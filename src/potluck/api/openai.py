"""The OpenAI dialect: chat completions and models."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.errors import error_body
from potluck.api.openai_request import ChatBody
from potluck.api.streams import Attended, Stream, json_response
from potluck.core.errors import ModelNotFoundError
from potluck.core.requests import Begun, ChatEvent, Done, Text
from potluck.core.views import ModelView

Json = dict[str, Any]


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        body = await read_body(http, ChatBody)
        events = backend.chat(body.request())
        head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.model,
        }
        if not body.stream:
            return Attended(lambda: _whole(events, head))
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return Stream(
            _chunks(events, head, with_usage=with_usage),
            "text/event-stream; charset=utf-8",
            keep_alive=b": waiting\n\n",
            on_error=lambda failure: _event(error_body(failure)),
        )

    @router.get("/models")
    async def models() -> Response:
        by_name = {view.name: _model(view) for view in backend.models()}
        return json_response({"object": "list", "data": list(by_name.values())})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        for view in backend.models():
            if view.name == name:
                return json_response(_model(view))
        raise ModelNotFoundError(f"{name} is not in the store. GET /v1/models lists what is.")

    return router


async def _whole(events: AsyncGenerator[ChatEvent], head: Json) -> Response:
    async with aclosing(events):
        *texts, done = [event async for event in events]
    assert isinstance(done, Done)
    content = "".join(event.text for event in texts if isinstance(event, Text))
    message = {"role": "assistant", "content": content, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": done.reason}
    return json_response(head | {"object": "chat.completion", "choices": [choice]} | _totals(done))


async def _chunks(
    events: AsyncGenerator[ChatEvent], head: Json, *, with_usage: bool
) -> AsyncGenerator[bytes]:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

    def chunk(delta: Json, reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return _event(head | {"choices": [choice]})

    async with aclosing(events):
        async for event in events:
            if isinstance(event, Begun):
                yield chunk({"role": "assistant", "content": ""})
            elif isinstance(event, Text):
                yield chunk({"content": event.text})
            elif isinstance(event, Done):
                usage = _event(head | {"choices": []} | _totals(event)) if with_usage else b""
                yield chunk({}, event.reason) + usage + b"data: [DONE]\n\n"


def _totals(done: Done) -> Json:
    usage = {
        "prompt_tokens": done.usage.prompt_tokens,
        "completion_tokens": done.usage.completion_tokens,
        "total_tokens": done.usage.prompt_tokens + done.usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": done.usage.cached_tokens},
    }
    return {"usage": usage, "trace": done.trace} if done.trace else {"usage": usage}


def _model(view: ModelView) -> Json:
    return {
        "id": view.name,
        "object": "model",
        "created": int(view.added_at),
        "owned_by": "potluck",
    }


def _event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"
