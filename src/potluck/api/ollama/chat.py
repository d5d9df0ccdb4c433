"""Chat and generate, which differ in where an answer's text goes."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from potluck.api.backend import Backend
from potluck.api.bodies import read_body
from potluck.api.ollama.lines import respond
from potluck.api.ollama.request import ChatBody, GenerateBody
from potluck.api.ollama.store import load, unload
from potluck.api.openapi import documented
from potluck.api.parts import Answer, Closed, Grown, Part, arguments_of, logprobs_json
from potluck.api.streams import Json
from potluck.api.tally import Tally, tally_of
from potluck.core.requests import ChatRequest, Done, Logprob


def routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.post("/chat", openapi_extra=documented(ChatBody, answer=Json, lines=Json))
    async def chat(http: Request) -> Response:
        """Answers a conversation. An empty one loads the model, or with keep_alive 0 unloads it."""
        return _Reply(backend, tally_of(http.scope), await read_body(http, ChatBody)).response()

    @router.post("/generate", openapi_extra=documented(GenerateBody, answer=Json, lines=Json))
    async def generate(http: Request) -> Response:
        """Answers a prompt. An empty one loads the model, or with keep_alive 0 unloads it."""
        return _Reply(backend, tally_of(http.scope), await read_body(http, GenerateBody)).response()

    return router


class _Reply:
    def __init__(self, backend: Backend, tally: Tally, body: ChatBody | GenerateBody) -> None:
        self._backend = backend
        self._tally = tally
        self._body = body

    def response(self) -> Response:
        request = self._body.request()
        lines = self._answer(request) if request else self._load()
        return respond(lines, self._line(), stream=self._body.stream)

    async def _load(self) -> AsyncGenerator[Json]:
        self._tally.model = self._body.name
        await (unload if self._body.unloads else load)(self._backend, self._body.name)
        yield self._line() | {
            "done": True,
            "done_reason": "unload" if self._body.unloads else "load",
        }

    async def _answer(self, request: ChatRequest) -> AsyncGenerator[Json]:
        answer, events = Answer(), self._tally.chat(self._backend, request)
        if not self._body.stream:
            await answer.gather(events)
            calls = _calls(answer, answer.calls())
            line = self._line(answer.text(), answer.text("reasoning"), calls, answer.logprobs)
            yield line | self._ending(answer.done)
            return
        async with aclosing(answer.steps(events)) as steps:
            async for step in steps:
                match step:
                    case Grown(Part(kind="text"), text, logprobs):
                        yield self._line(text, logprobs=logprobs)
                    case Grown(Part(kind="reasoning"), text):
                        yield self._line(thinking=text)
                    case Closed(Part(kind="call") as call):
                        yield self._line(calls=_calls(answer, [call]))
                    case Done():
                        yield self._line() | self._ending(step)

    def _line(
        self,
        text: str = "",
        thinking: str = "",
        calls: Sequence[Json] = (),
        logprobs: Sequence[Logprob] = (),
    ) -> Json:
        line: Json = {"model": self._body.model, "created_at": datetime.now(UTC), "done": False}
        extras: Json = {"thinking": thinking, "tool_calls": calls}
        extras = {name: value for name, value in extras.items() if value}
        if logprobs:
            line["logprobs"] = logprobs_json(logprobs)
        if isinstance(self._body, ChatBody):
            return line | {"message": {"role": "assistant", "content": text} | extras}
        return line | {"response": text} | extras

    def _ending(self, done: Done) -> Json:
        total_s, accepted_s = self._tally.elapsed_s(), self._tally.accepted_s or 0
        first_s = self._tally.first_token_s or total_s
        return {
            "done": True,
            "done_reason": "length" if done.reason == "length" else "stop",
            "total_duration": _ns(total_s),
            "load_duration": _ns(accepted_s),
            "prompt_eval_count": done.usage.prompt_tokens,
            "prompt_eval_cached_count": done.usage.cached_tokens,
            "prompt_eval_duration": _ns(first_s - accepted_s),
            "eval_count": done.usage.completion_tokens,
            "eval_duration": _ns(total_s - first_s),
        }


def _calls(answer: Answer, parts: Sequence[Part]) -> list[Json]:
    """Ollama gives a call whole or not at all."""
    places = {call.index: place for place, call in enumerate(answer.calls())}
    return [
        {
            "id": part.call_id,
            "function": {
                "index": places[part.index],
                "name": part.name,
                "arguments": arguments_of(part),
            },
        }
        for part in parts
        if not part.cut_short
    ]


def _ns(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # Clients divide by these.
