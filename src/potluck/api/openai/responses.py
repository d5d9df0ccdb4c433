"""The Responses API's routes."""

import itertools
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.errors import error_body
from potluck.api.middleware import stats_of
from potluck.api.openai.responses_request import ResponseBody, ResponseStore, item_id
from potluck.api.openapi import documented
from potluck.api.streams import (
    COMMENT,
    EVENTS,
    Block,
    BlockDelta,
    BlockEvent,
    BlockStart,
    BlockStop,
    CancellableResponse,
    Json,
    ResponseBuilder,
    StreamResponse,
    json_response,
    logprobs_json,
    named_event,
)
from potluck.core.errors import Failure, InvalidRequestError
from potluck.core.requests import Begun, Done, Message, ToolCall


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")
    store = ResponseStore()

    @router.post("", openapi_extra=documented(ResponseBody, events=True))
    async def create_response(http: Request) -> Response:
        """Answers a conversation, which may build on an earlier response of this node's."""
        body = await read_body(http, ResponseBody)
        history = body.history(store)
        events = stats_of(http.scope).chat(backend, body.request(history))
        output = _ResponseWriter(body.settings())

        def finish() -> Json:
            response = output.response()
            if body.store:
                store.keep(response, history, output.messages())
            return response

        async def whole() -> Response:
            await output.answer.gather(events)
            return json_response(finish())

        async def chunks() -> AsyncGenerator[bytes]:
            async with aclosing(output.answer.steps(events)) as steps:
                async for step in steps:
                    if isinstance(step, Done):
                        finish()
                    yield output.events(step)

        return (
            StreamResponse(chunks(), EVENTS, COMMENT, output.failure)
            if body.stream
            else CancellableResponse(whole)
        )

    @router.post("/input_tokens", openapi_extra=documented(ResponseBody))
    async def input_tokens(http: Request) -> Response:
        """Counts a request's tokens."""
        body = await read_body(http, ResponseBody)

        async def count() -> Response:
            tokens = await backend.count_tokens(body.request(body.history(store)))
            return json_response({"object": "response.input_tokens", "input_tokens": tokens})

        return CancellableResponse(count)

    @router.get("/{id}")
    async def get_response(id: str, http: Request) -> Response:
        """A response that this node still keeps."""
        if http.query_params.get("stream") == "true":
            raise InvalidRequestError("A stored response can't be streamed. Leave `stream` out.")
        return json_response(store.response(id))

    @router.delete("/{id}")
    async def delete_response(id: str) -> Response:
        """Forgets it. Responses that built on it keep the conversation."""
        store.forget(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    return router


# JOINED: An answer as a response object, and as the events that build it.

# For each kind of part: its id's prefix, its events' name, and its text's field when done.
_NAMES = {
    "text": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "call": ("fc", "function_call_arguments", "arguments"),
}


class _ResponseWriter:
    def __init__(self, settings: Json) -> None:
        self.answer = ResponseBuilder()
        self._id = f"resp_{secrets.token_hex(16)}"
        self._head = {"id": self._id, "object": "response", "created_at": int(time.time())}
        self._settings = settings
        self._numbers = itertools.count()
        self._begun = False

    def response(self) -> Json:
        """Once the answer is done."""
        usage = self.answer.done.usage
        totals = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self.answer.done.reason == "length":
            why = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=totals, incomplete_details=why)
        return self._response("completed", usage=totals, completed_at=int(time.time()))

    def messages(self) -> dict[str, Message]:
        """Each item as later input, by its id."""
        return {self._item_id(part): _message(part) for part in self.answer.parts}

    def events(self, step: BlockEvent) -> bytes:
        match step:
            case Begun():
                return self._begin()
            case BlockStart(part):
                added = self._item_event("added", part, self._item(part, begun=True))
                return added + self._part_event("added", part, begun=True)
            case BlockDelta(part, text, logprobs):
                return self._text_event("delta", part, logprobs_json(logprobs), delta=text)
            case BlockStop(part):
                whole = {_NAMES[part.kind][2]: part.text} | (
                    {"name": part.name} if part.name else {}
                )
                return (
                    self._text_event("done", part, logprobs_json(part.logprobs), **whole)
                    + self._part_event("done", part)
                    + self._item_event("done", part, self._item(part))
                )
            case Done():
                response = self.response()
                return self._event(f"response.{response['status']}", response=response)

    def failure(self, failure: Failure) -> bytes:
        """Some clients look for the first of these events, and some for the second."""
        for part in self.answer.parts[-1:]:
            part.cut_short = True
        error = error_body("openai", failure)["error"]
        codes = {"invalid_request_error": "invalid_prompt", "server_error": "server_error"}
        cause = {"code": codes[error["type"]], "message": failure.message}
        return (
            self._begin()
            + self._event("error", code=failure.code, message=failure.message, error=error)
            + self._event("response.failed", response=self._response("failed", error=cause))
        )

    def _begin(self) -> bytes:
        if self._begun:
            return b""
        self._begun = True
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return b"".join(self._event(kind, response=response) for kind in kinds)

    def _response(self, status: str, **more: object) -> Json:
        output = [self._item(part) for part in self.answer.parts]
        state = {"status": status, "output": output, "error": None, "incomplete_details": None}
        return self._head | self._settings | state | {"usage": None} | more

    def _item(self, part: Block, *, begun: bool = False) -> Json:
        status = "in_progress" if begun else "incomplete" if part.cut_short else "completed"
        item: Json = {"id": self._item_id(part), "status": status}
        if part.kind == "call":
            call = {"call_id": part.call_id, "name": part.name}
            return item | call | {"type": "function_call", "arguments": "" if begun else part.text}
        item["content"] = [] if begun else [_content(part)]
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_id(self, part: Block) -> str:
        return item_id(_NAMES[part.kind][0], self._id, part.index)

    def _item_event(self, stage: str, part: Block, item: Json) -> bytes:
        return self._event(f"response.output_item.{stage}", output_index=part.index, item=item)

    def _part_event(self, stage: str, part: Block, *, begun: bool = False) -> bytes:
        if part.kind == "call":
            return b""
        content = _content(Block(part.index, part.kind) if begun else part)
        return self._event(f"response.content_part.{stage}", **self._place(part), part=content)

    def _text_event(self, stage: str, part: Block, logprobs: list[Json], **text: object) -> bytes:
        more = {"logprobs": logprobs} if part.kind == "text" else {}
        kind = f"response.{_NAMES[part.kind][1]}.{stage}"
        return self._event(kind, **self._place(part), **text, **more)

    def _place(self, part: Block) -> Json:
        place: Json = {"item_id": self._item_id(part), "output_index": part.index}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event({"type": kind, "sequence_number": next(self._numbers)} | fields)


def _message(part: Block) -> Message:
    if part.kind == "call":
        return Message("assistant", "", tool_calls=(ToolCall(part.call_id, part.name, part.text),))
    if part.kind == "reasoning":
        return Message("assistant", "", part.text)
    return Message("assistant", part.text)


def _content(part: Block) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    logprobs = logprobs_json(part.logprobs)
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}
