"""What one HTTP request cost and how it ended: for its log line, the metrics and the client."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from starlette.types import Scope

from potluck.api.backend import Backend
from potluck.core.requests import Begun, ChatEvent, ChatRequest, Done, Embeddings, EmbedRequest


@dataclass
class RequestStats:
    """Times are from the request's arrival."""

    arrived_at: float = field(default_factory=time.perf_counter)
    model: str | None = None
    accepted_s: float | None = None
    first_token_s: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    failure: str | None = None  # A code, since a message can quote the prompt.

    def elapsed_s(self) -> float:
        return time.perf_counter() - self.arrived_at

    async def chat(self, backend: Backend, request: ChatRequest) -> AsyncGenerator[ChatEvent]:
        self.model = request.model
        async with aclosing(backend.chat(request)) as events:
            async for event in events:
                if isinstance(event, Begun):
                    self.accepted_s = self.accepted_s or self.elapsed_s()
                    self.prompt_tokens += event.prompt_tokens
                elif self.first_token_s is None:
                    self.first_token_s = self.elapsed_s()
                if isinstance(event, Done):
                    self.cached_tokens += event.usage.cached_tokens
                    self.completion_tokens += event.usage.completion_tokens
                yield event

    async def embed(self, backend: Backend, request: EmbedRequest) -> Embeddings:
        self.model = request.model
        embeddings = await backend.embed(request)
        self.prompt_tokens += embeddings.prompt_tokens
        return embeddings


def stats_of(scope: Scope) -> RequestStats:
    tally: RequestStats = scope.setdefault("potluck.tally", RequestStats())
    return tally
