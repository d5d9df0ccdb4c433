"""The outermost middleware, and the statistics that it keeps for each request."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from potluck.api.backend import Backend
from potluck.core.requests import Begun, ChatEvent, ChatRequest, Done, Embeddings, EmbedRequest

_SECURITY_HEADERS = {
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
}


@dataclass
class RequestStats:
    """What one HTTP request cost and how it ended, for the log, the metrics and the client.

    Routes call the backend through `chat` and `embed`, which count the tokens. Times are in
    seconds from the request's arrival.
    """

    arrived_at: float = field(default_factory=time.perf_counter)
    model: str | None = None
    accepted_s: float | None = None
    first_token_s: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    status: int | None = None
    complete: bool = False  # Whether the response was sent to its end.
    error_code: str | None = None  # The message is left out, because it can quote the prompt.

    @property
    def outcome(self) -> str:
        return self.error_code or ("ok" if self.complete else "cancelled")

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
    stats: RequestStats = scope.setdefault("potluck.stats", RequestStats())
    return stats


class ResponseMiddleware:
    """Adds the security headers to every response, and reports each request when it ends.

    A wrapper around `send` runs for every streamed token, so both are done in this one.
    """

    def __init__(self, app: ASGIApp, on_end: Callable[[Scope, RequestStats], None]) -> None:
        self._app = app
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stats = stats_of(scope)

        async def send_observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                stats.status = message["status"]
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            else:
                stats.complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_observed)
        except Exception:
            stats.error_code = "error"
            raise
        finally:
            self._on_end(scope, stats)
