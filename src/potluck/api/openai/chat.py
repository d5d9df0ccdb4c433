"""Chat completions."""

from fastapi import APIRouter, Request, Response

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.openai.chat_request import ChatBody
from potluck.api.openai.choices import Choices
from potluck.api.openapi import documented
from potluck.api.parts import Answer, logprobs_json
from potluck.api.streams import Json
from potluck.core.requests import Begun, CallArguments, CallBegun, ChatEvent, Done, Reasoning, Text


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/chat/completions", openapi_extra=documented(ChatBody, events=True))
    async def chat_completions(http: Request) -> Response:
        """Answers a conversation."""
        body = await read_body(http, ChatBody)
        request = body.request()
        choices = Choices(backend, http, body, [request])
        answers, with_logprobs = choices.answers, request.generation.logprobs is not None
        if body.stream:
            return choices.streamed(
                "chatcmpl", "chat.completion.chunk", lambda i, event: _chunk(answers[i], event)
            )
        return choices.whole(
            "chatcmpl", "chat.completion", lambda i: _choice(answers[i], with_logprobs)
        )

    return router


def _choice(answer: Answer, with_logprobs: bool) -> Json:
    calls = [_call(part.call_id, part.name, part.text) for part in answer.calls()]
    content = answer.text() or (None if calls else "")
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if reasoning := answer.text("reasoning"):
        message |= _reasoning(reasoning)
    if calls:
        message["tool_calls"] = calls
    logprobs = {"content": logprobs_json(answer.logprobs), "refusal": None}
    return {
        "message": message,
        "logprobs": logprobs if with_logprobs else None,
        "finish_reason": answer.done.reason,
    }


def _chunk(answer: Answer, event: ChatEvent) -> Json:
    choice: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
    match event:
        case Begun():
            choice["delta"] = {"role": "assistant", "content": ""}
        case Reasoning():
            choice["delta"] = _reasoning(event.text)
        case Text():
            choice["delta"] = {"content": event.text}
            if event.logprobs:
                choice["logprobs"] = {"content": logprobs_json(event.logprobs), "refusal": None}
        case CallBegun():
            call = _call(event.id, event.name, "")
            choice["delta"] = {"tool_calls": [{"index": len(answer.calls()) - 1} | call]}
        case CallArguments():
            call = {"function": {"arguments": event.text}}
            choice["delta"] = {"tool_calls": [{"index": len(answer.calls()) - 1} | call]}
        case Done():
            choice["finish_reason"] = event.reason
    return choice


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _reasoning(text: str) -> Json:
    """OpenAI has no such field, and other servers' clients look for one of these."""
    return {"reasoning_content": text, "reasoning": text}
