"""What chat completions and completions share: their options, and several answers at once."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Annotated

from fastapi import Request, Response
from msgspec.structs import replace
from pydantic import Field

from potluck.api.backend import Backend
from potluck.api.errors import error_body
from potluck.api.fields import Body, Count, ModelName, Sampled, Stops
from potluck.api.parts import Answer
from potluck.api.streams import COMMENT, EVENTS, Attended, Json, Stream, data_event, json_response
from potluck.api.tally import tally_of
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import ChatEvent, ChatRequest, Generation

MAX_CHOICES = 128
MAX_BIASES = 1024
_AT_ONCE = 8  # One client mustn't fill a head's queue.
_SEED_STEP = 0x9E3779B97F4A7C15  # So that seeds 1 and 2 share no choice.

_Token = Annotated[int, Field(ge=0, lt=1 << 31)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Numbered = tuple[int, ChatEvent]


class _StreamOptions(Body):
    include_usage: bool = False


class ChoicesBody(Sampled):
    model: ModelName
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: Count | None = None
    stop: Stops = Field(default_factory=list)
    logit_bias: Annotated[dict[_Token, _Bias], Field(max_length=MAX_BIASES)] = Field(
        default_factory=dict
    )
    repetition_penalty: Annotated[float, Field(ge=0.01, le=10)] | None = None
    ignore_eos: bool = False
    cache_prompt: bool = True
    trace: bool = False

    def generation(self, max_tokens: int | None, logprobs: int | None) -> Generation:
        sampling = replace(
            self.sampling(),
            logit_bias=tuple(self.logit_bias.items()),
            repeat_penalty=self.repetition_penalty or self.repeat_penalty,
        )
        return Generation(
            sampling, max_tokens, self.ignore_eos, self.cache_prompt, self.trace, logprobs
        )


class Choices:
    """`n` answers to each request, numbered in that order."""

    def __init__(
        self, backend: Backend, http: Request, body: ChoicesBody, requests: Sequence[ChatRequest]
    ) -> None:
        if len(requests) * body.n > MAX_CHOICES:
            raise InvalidRequestError(
                f"Prompts times `n` is over {MAX_CHOICES}. Send them in several requests."
            )
        tally = tally_of(http.scope)
        self._body = body
        self._sources = [
            tally.chat(backend, _reseeded(request, i))
            for request in requests
            for i in range(body.n)
        ]
        self.answers = [Answer() for _ in self._sources]
        self._head = {"created": int(time.time()), "model": body.model}

    def whole(self, prefix: str, kind: str, choice: Callable[[int], Json]) -> Response:
        async def respond() -> Response:
            async with aclosing(self._events()) as events:
                async for _ in events:
                    pass
            choices = [{"index": i} | choice(i) for i in range(len(self.answers))]
            return json_response(self._named(prefix, kind) | {"choices": choices} | self._totals())

        return Attended(respond)

    def streamed(
        self, prefix: str, kind: str, choice: Callable[[int, ChatEvent], Json | None]
    ) -> Response:
        options = self._body.stream_options
        with_usage = options and options.include_usage
        head = self._named(prefix, kind) | ({"usage": None} if with_usage else {})

        async def chunks() -> AsyncGenerator[bytes]:
            async with aclosing(self._events()) as events:
                async for index, event in events:
                    if fields := choice(index, event):
                        yield data_event(head | {"choices": [{"index": index} | fields]})
            if with_usage:
                yield data_event(head | {"choices": []} | self._totals())
            yield b"data: [DONE]\n\n"

        return Stream(chunks(), EVENTS, COMMENT, lambda f: data_event(error_body("openai", f)))

    def _named(self, prefix: str, kind: str) -> Json:
        return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind} | self._head

    async def _events(self) -> AsyncGenerator[_Numbered]:
        sources = self._sources
        numbered = _merged(sources) if len(sources) > 1 else _alone(sources[0])
        async with aclosing(numbered) as events:
            async for index, event in events:
                self.answers[index].add(event)
                yield index, event

    def _totals(self) -> Json:
        usages = [answer.done.usage for answer in self.answers]
        prompts = usages[:: self._body.n]  # A prompt counts once, however many answers it has.
        read = sum(usage.prompt_tokens for usage in prompts)
        made = sum(usage.completion_tokens for usage in usages)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(u.reasoning_tokens for u in usages)
            },
        }
        trace = self.answers[0].done.trace
        return {"usage": usage, "trace": trace} if trace else {"usage": usage}


def _reseeded(request: ChatRequest, index: int) -> ChatRequest:
    sampling = request.generation.sampling
    sampling = replace(sampling, seed=(sampling.seed + index * _SEED_STEP) % (1 << 63))
    return replace(request, generation=replace(request.generation, sampling=sampling))


async def _alone(source: AsyncGenerator[ChatEvent]) -> AsyncGenerator[_Numbered]:
    async with aclosing(source):
        async for event in source:
            yield 0, event


async def _merged(sources: Sequence[AsyncGenerator[ChatEvent]]) -> AsyncGenerator[_Numbered]:
    """Events as they come. The first error ends every source."""
    waiting = enumerate(sources)
    inbox: asyncio.Queue[_Numbered | Exception | None] = asyncio.Queue(_AT_ONCE)

    async def work() -> None:
        try:
            for index, source in waiting:
                async with aclosing(source):
                    async for event in source:
                        await inbox.put((index, event))
        except Exception as error:
            await inbox.put(error)
        else:
            await inbox.put(None)

    workers = [asyncio.create_task(work()) for _ in sources[:_AT_ONCE]]
    try:
        for _ in workers:
            while (item := await inbox.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
