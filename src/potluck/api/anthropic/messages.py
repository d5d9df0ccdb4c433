"""Messages, and counting their tokens."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from potluck.api.anthropic.request import CountBody, MessageBody
from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.errors import error_body
from potluck.api.openapi import documented
from potluck.api.parts import Answer, Closed, Grown, Opened, Part, Step, arguments_of
from potluck.api.streams import EVENTS, Attended, Json, Stream, json_response, named_event
from potluck.api.tally import tally_of
from potluck.core.requests import Begun, Done, Generation, Usage

_PING = named_event({"type": "ping"})
_SIGNATURE = "unsigned"  # Some clients drop a thinking block whose signature is empty.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")

    @router.post("", openapi_extra=documented(MessageBody, events=True))
    async def messages(http: Request) -> Response:
        """Answers a conversation, or continues its last message if that is the assistant's."""
        body = await read_body(http, MessageBody)
        generation = Generation(body.sampling(), body.max_tokens)
        request = body.request(generation, tuple(body.stop_sequences))
        events = tally_of(http.scope).chat(backend, request)

        async def whole() -> Response:
            answer = await Answer().gather(events)
            message = _message(body, list(map(_block, answer.parts)), answer.done.usage)
            return json_response(message | _ending(body, answer.done))

        async def chunks() -> AsyncGenerator[bytes]:
            async with aclosing(Answer().steps(events)) as steps:
                async for step in steps:
                    yield b"".join(map(named_event, _events(body, step)))

        if not body.stream:
            return Attended(whole)
        return Stream(chunks(), EVENTS, _PING, lambda f: named_event(error_body("anthropic", f)))

    @router.post("/count_tokens", openapi_extra=documented(CountBody))
    async def count_tokens(http: Request) -> Response:
        """Counts a request's tokens."""
        request = (await read_body(http, CountBody)).request(Generation())

        async def count() -> Response:
            return json_response({"input_tokens": await backend.count_tokens(request)})

        return Attended(count)

    return router


def _events(body: MessageBody, step: Step) -> list[Json]:
    match step:
        case Begun():
            message = _message(body, [], Usage(step.prompt_tokens, 0, 0))
            return [{"type": "message_start", "message": message}]
        case Opened(part):
            block = _block(Part(part.index, part.kind, part.call_id, part.name))
            return [{"type": "content_block_start", "index": part.index, "content_block": block}]
        case Grown(part, text):
            kind, field = _DELTAS[part.kind]
            return [_delta(part, {"type": kind, field: text})]
        case Closed(part):
            signature = _delta(part, {"type": "signature_delta", "signature": _SIGNATURE})
            stop = {"type": "content_block_stop", "index": part.index}
            return [signature, stop] if part.kind == "reasoning" else [stop]
        case Done():
            ending = {"delta": _ending(body, step), "usage": _usage(step.usage)}
            return [{"type": "message_delta", **ending}, {"type": "message_stop"}]


def _delta(part: Part, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}


def _message(body: MessageBody, content: list[Json], usage: Usage) -> Json:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": body.model,
        "content": content,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(usage),
    }


def _block(part: Part) -> Json:
    if part.kind == "call":
        call = {"id": part.call_id, "name": part.name, "input": arguments_of(part)}
        return {"type": "tool_use"} | call
    if part.kind == "reasoning":
        signature = _SIGNATURE if part.pieces else ""
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return {"type": "text", "text": part.text}


def _ending(body: MessageBody, done: Done) -> Json:
    if done.reason == "tool_calls":
        reason = "tool_use"
    elif done.reason == "stop":
        reason = "stop_sequence" if done.stop else "end_turn"
    elif done.usage.completion_tokens < body.max_tokens:
        reason = "model_context_window_exceeded"
    else:
        reason = "max_tokens"
    return {"stop_reason": reason, "stop_sequence": done.stop if done.reason == "stop" else None}


def _usage(usage: Usage) -> Json:
    """Here the input is only what wasn't cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
