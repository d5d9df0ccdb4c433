"""Talking to a node over HTTP."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import httpx
import msgspec
from msgspec import Struct

from potluck.core.errors import Failure, UnavailableError
from potluck.core.requests import Done, FinishReason, Message, Text, Usage
from potluck.core.timing import Trace
from potluck.core.views import ClusterView, Failed, JobEvent

T = TypeVar("T")


class _Delta(Struct):
    content: str | None = None


class _Choice(Struct):
    delta: _Delta
    finish_reason: FinishReason | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: dict[str, int]


class _Chunk(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    trace: Trace | None = None
    error: Failure | None = None


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self._http = httpx.Client(
            base_url=url,
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else None,
            timeout=httpx.Timeout(600, connect=5),
            trust_env=False,  # A proxy would not reach a node on this machine or its network.
        )

    def is_up(self) -> bool:
        try:
            return self._http.get("/health", timeout=60).content == b'{"status":"ok"}'
        except httpx.HTTPError:
            return False

    def cluster(self) -> ClusterView:
        return self.ask("GET", "/v1/cluster", None, ClusterView)

    def ask(self, method: str, path: str, body: Mapping[str, object] | None, kind: type[T]) -> T:
        with self._request(method, path, body) as response:
            return msgspec.json.decode(response.read(), type=kind)

    def job(self, path: str, body: Mapping[str, object]) -> Iterator[JobEvent]:
        decode = msgspec.json.Decoder(JobEvent).decode
        with self._request("POST", path, body) as response:
            for event in map(decode, _lines(response)):
                if isinstance(event, Failed):
                    raise event.error.error()
                yield event

    def chat(
        self, model: str, messages: Sequence[Message], **options: Any
    ) -> Iterator[Text | Done]:
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        body = {"model": model, "messages": messages, **stream, **options}
        reason: FinishReason = "stop"
        with self._request("POST", "/v1/chat/completions", body) as response:
            for line in _lines(response):
                if not line.startswith(b"data: {"):
                    continue
                chunk = msgspec.json.decode(line.removeprefix(b"data: "), type=_Chunk)
                if chunk.error:
                    raise chunk.error.error()
                for choice in chunk.choices:
                    reason = choice.finish_reason or reason
                    if choice.delta.content:
                        yield Text(choice.delta.content)
                if used := chunk.usage:
                    cached = used.prompt_tokens_details["cached_tokens"]
                    usage = Usage(used.prompt_tokens, cached, used.completion_tokens)
                    yield Done(reason, usage, chunk.trace)

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: Mapping[str, object] | None
    ) -> Iterator[httpx.Response]:
        try:
            content = None if body is None else msgspec.json.encode(body)
            with self._http.stream(method, path, content=content) as response:
                if response.is_error:
                    errors = msgspec.json.decode(response.read(), type=dict[str, Failure])
                    raise errors["error"].error()
                yield response
        except httpx.HTTPError as error:
            raise UnavailableError(
                f"The node at {self.url} stopped answering ({error}). Start it with `potluck up`, "
                "or set POTLUCK_URL to another."
            ) from None
        except (msgspec.DecodeError, KeyError):
            raise UnavailableError(
                f"What answers at {self.url} isn't a node of this version. Check POTLUCK_URL."
            ) from None


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Split at newlines alone. `iter_lines` also splits at separators that an answer may hold."""
    rest = b""
    for piece in response.iter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        yield from filter(None, lines)
