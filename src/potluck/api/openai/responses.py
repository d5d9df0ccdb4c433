"""OpenAI's Responses API: its routes, its response object and its stream events."""

import itertools
import secrets
import time
from contextlib import suppress

from fastapi import Request, Response

from potluck.api import streams
from potluck.api.backend import Backend
from potluck.api.errors import error_body
from potluck.api.middleware import RequestStats
from potluck.api.openai.responses_request import ResponseBody, ResponseStore, item_id, model_name
from potluck.api.routes import Routes
from potluck.core.errors import Failure, InvalidRequestError, PotluckError
from potluck.core.requests import Begun, Done, Message, ToolCall

# For each kind of block: its id's prefix, its events' name, and the field for its whole text.
_NAMES = {
    "text": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "call": ("fc", "function_call_arguments", "arguments"),
}


def routes(backend: Backend) -> Routes:
    router = Routes("/v1/responses")
    store = ResponseStore()

    @router.add("POST", cancels=True, events=True)
    async def create_response(body: ResponseBody, stats: RequestStats) -> Response:
        """Answers a conversation, which may build on an earlier response of this node's."""
        history = body.history(store)
        request, own = body.request(history), {}
        with suppress(PotluckError):  # The chat meets the same error.
            own = (await backend.defaults(request.model)).parameters.given()
        events = stats.chat(backend, request)
        writer = _ResponseWriter(body, {name: own[name] for name in request.unset if name in own})

        def finish() -> streams.Json:
            response = writer.response()
            if body.store:
                store.add(response, history, writer.messages())
            return response

        def encode(event: streams.BlockEvent) -> bytes:
            if isinstance(event, Done):
                finish()  # The client may refer to the response as soon as it sees the end.
            return writer.events(event)

        if not body.stream:
            await writer.output.collect(events)
            return streams.json_response(finish())
        chunks = streams.encoded(writer.output.stream(events), encode)
        return streams.StreamResponse(chunks, streams.EVENTS, streams.SSE_COMMENT, writer.failure)

    @router.add("POST /input_tokens", cancels=True)
    async def input_tokens(body: ResponseBody) -> streams.Json:
        """Counts a request's tokens."""
        tokens = await backend.count_tokens(body.request(body.history(store)))
        return {"object": "response.input_tokens", "input_tokens": tokens}

    @router.add("GET /{id}")
    async def get_response(id: str, http: Request) -> Response:
        """A response that this node still stores."""
        if http.query_params.get("stream") == "true":
            raise InvalidRequestError("A stored response can't be streamed. Leave `stream` out.")
        return streams.json_response(store.response(id))

    @router.add("DELETE /{id}")
    async def delete_response(id: str) -> streams.Json:
        """Deletes a response. Responses that built on it keep the conversation."""
        store.delete(id)
        return {"id": id, "object": "response", "deleted": True}

    return router


class _ResponseWriter:
    """Formats one request's output as a response object, and as the events that build it.

    Each block is one output item, and text and reasoning items have one content part each.
    """

    def __init__(self, body: ResponseBody, defaults: streams.Json) -> None:
        """`defaults` are the model's own values for what the body leaves out."""
        self.output = streams.ResponseBuilder()
        self._id = f"resp_{secrets.token_hex(16)}"
        self._common = {"id": self._id, "object": "response", "created_at": int(time.time())}
        self._settings = {k: defaults.get(k, v) for k, v in body.settings().items()}
        self._tools = {model_name(tool.namespace, tool.name): tool for tool in body.tools}
        self._numbers = itertools.count()
        self._begun = False

    def response(self) -> streams.Json:
        """The final response object. Call this only after the last event."""
        usage = self.output.done.usage
        totals = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self.output.done.reason == "length":
            why = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=totals, incomplete_details=why)
        return self._response("completed", usage=totals, completed_at=int(time.time()))

    def messages(self) -> dict[str, Message]:
        """The output items by id, as messages for a later request's input."""
        return {self._item_id(block): _message(block) for block in self.output.blocks}

    def events(self, event: streams.BlockEvent) -> bytes:
        match event:
            case Begun():
                return self._begin()
            case streams.BlockStart(block):
                added = self._item_event("added", block, self._item(block, begun=True))
                return added + self._part_event("added", block, begun=True)
            case streams.BlockDelta(block) if self._is_custom(block):
                return b""  # Its input is a string within JSON, and is sent whole at the end.
            case streams.BlockStop(block) if self._is_custom(block):
                return self._item_event("done", block, self._item(block))
            case streams.BlockDelta(block, text, logprobs):
                return self._text_event("delta", block, streams.logprobs_json(logprobs), delta=text)
            case streams.BlockStop(block):
                whole = {_NAMES[block.kind][2]: block.text}
                whole |= {"name": block.name} if block.name else {}
                return (
                    self._text_event("done", block, streams.logprobs_json(block.logprobs), **whole)
                    + self._part_event("done", block)
                    + self._item_event("done", block, self._item(block))
                )
            case Done():
                response = self.response()
                return self._event(f"response.{response['status']}", response=response)

    def failure(self, failure: Failure) -> bytes:
        """Sends both `error` and `response.failed`, since clients look for one or the other."""
        for block in self.output.blocks[-1:]:
            block.truncated = True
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

    def _response(self, status: str, **more: object) -> streams.Json:
        output = [self._item(block) for block in self.output.blocks]
        state = {"status": status, "output": output, "error": None, "incomplete_details": None}
        return self._common | self._settings | state | {"usage": None} | more

    def _item(self, block: streams.Block, *, begun: bool = False) -> streams.Json:
        status = "in_progress" if begun else "incomplete" if block.truncated else "completed"
        item: streams.Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            item |= {"call_id": block.call_id, "name": block.name}
            if (tool := self._tools.get(block.name)) and tool.namespace:
                item |= {"name": tool.name, "namespace": tool.namespace}
            if self._is_custom(block):
                text = "" if begun else str(block.arguments().get("input", ""))
                return item | {"type": "custom_tool_call", "input": text}
            return item | {"type": "function_call", "arguments": "" if begun else block.text}
        item["content"] = [] if begun else [_content(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _is_custom(self, block: streams.Block) -> bool:
        return block.name in self._tools and self._tools[block.name].type == "custom"

    def _item_id(self, block: streams.Block) -> str:
        return item_id(_NAMES[block.kind][0], self._id, block.index)

    def _item_event(self, phase: str, block: streams.Block, item: streams.Json) -> bytes:
        return self._event(f"response.output_item.{phase}", output_index=block.index, item=item)

    def _part_event(self, phase: str, block: streams.Block, *, begun: bool = False) -> bytes:
        if block.kind == "call":
            return b""
        content = _content(streams.Block(block.index, block.kind) if begun else block)
        return self._event(f"response.content_part.{phase}", **self._position(block), part=content)

    def _text_event(
        self, phase: str, block: streams.Block, logprobs: list[streams.Json], **text: object
    ) -> bytes:
        more = {"logprobs": logprobs} if block.kind == "text" else {}
        kind = f"response.{_NAMES[block.kind][1]}.{phase}"
        return self._event(kind, **self._position(block), **text, **more)

    def _position(self, block: streams.Block) -> streams.Json:
        position: streams.Json = {"item_id": self._item_id(block), "output_index": block.index}
        return position if block.kind == "call" else position | {"content_index": 0}

    def _event(self, kind: str, **fields: object) -> bytes:
        return streams.named_event({"type": kind, "sequence_number": next(self._numbers)} | fields)


def _message(block: streams.Block) -> Message:
    if block.kind == "call":
        call = ToolCall(block.call_id, block.name, block.text)
        return Message("assistant", "", tool_calls=(call,))
    if block.kind == "reasoning":
        return Message("assistant", "", block.text)
    return Message("assistant", block.text)


def _content(block: streams.Block) -> streams.Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = streams.logprobs_json(block.logprobs)
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
