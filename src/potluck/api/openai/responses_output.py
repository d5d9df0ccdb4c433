"""An answer as a response object, and as the events that build it."""

import itertools
import secrets
import time

from potluck.api.errors import error_body
from potluck.api.openai.responses_store import item_id
from potluck.api.parts import Answer, Closed, Grown, Opened, Part, Step, logprobs_json
from potluck.api.streams import Json, named_event
from potluck.core.errors import Failure
from potluck.core.requests import Begun, Done, Message, ToolCall

# For each kind of part: its id's prefix, its events' name, and its text's field when done.
_NAMES = {
    "text": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "call": ("fc", "function_call_arguments", "arguments"),
}


class Output:
    def __init__(self, settings: Json) -> None:
        self.answer = Answer()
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

    def events(self, step: Step) -> bytes:
        match step:
            case Begun():
                return self._begin()
            case Opened(part):
                added = self._item_event("added", part, self._item(part, begun=True))
                return added + self._part_event("added", part, begun=True)
            case Grown(part, text, logprobs):
                return self._text_event("delta", part, logprobs_json(logprobs), delta=text)
            case Closed(part):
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

    def _item(self, part: Part, *, begun: bool = False) -> Json:
        status = "in_progress" if begun else "incomplete" if part.cut_short else "completed"
        item: Json = {"id": self._item_id(part), "status": status}
        if part.kind == "call":
            call = {"call_id": part.call_id, "name": part.name}
            return item | call | {"type": "function_call", "arguments": "" if begun else part.text}
        item["content"] = [] if begun else [_content(part)]
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_id(self, part: Part) -> str:
        return item_id(_NAMES[part.kind][0], self._id, part.index)

    def _item_event(self, stage: str, part: Part, item: Json) -> bytes:
        return self._event(f"response.output_item.{stage}", output_index=part.index, item=item)

    def _part_event(self, stage: str, part: Part, *, begun: bool = False) -> bytes:
        if part.kind == "call":
            return b""
        content = _content(Part(part.index, part.kind) if begun else part)
        return self._event(f"response.content_part.{stage}", **self._place(part), part=content)

    def _text_event(self, stage: str, part: Part, logprobs: list[Json], **text: object) -> bytes:
        more = {"logprobs": logprobs} if part.kind == "text" else {}
        kind = f"response.{_NAMES[part.kind][1]}.{stage}"
        return self._event(kind, **self._place(part), **text, **more)

    def _place(self, part: Part) -> Json:
        place: Json = {"item_id": self._item_id(part), "output_index": part.index}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event({"type": kind, "sequence_number": next(self._numbers)} | fields)


def _message(part: Part) -> Message:
    if part.kind == "call":
        return Message("assistant", "", tool_calls=(ToolCall(part.call_id, part.name, part.text),))
    if part.kind == "reasoning":
        return Message("assistant", "", part.text)
    return Message("assistant", part.text)


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    logprobs = logprobs_json(part.logprobs)
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}
