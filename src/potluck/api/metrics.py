"""Prometheus metrics, and a log line for each request."""

import logging

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.exposition import choose_encoder
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from potluck.api.backend import Backend
from potluck.api.errors import dialect_of
from potluck.api.gauges import ClusterGauges
from potluck.api.tally import Tally, tally_of

_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_MAX_LOGGED_CHARS = 200

log = logging.getLogger(__name__)


class Metrics:
    """No label holds a client's text, so clients can't add series without end."""

    def __init__(self, backend: Backend) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(ClusterGauges(backend))

        def counter(name: str, help: str, label: str) -> Counter:
            return Counter(f"potluck_{name}", help, ["dialect", label], registry=registry)

        def seconds(name: str, help: str) -> Histogram:
            name = f"potluck_{name}_seconds"
            return Histogram(name, help, ["dialect"], registry=registry, buckets=_BUCKETS_S)

        self._requests = counter("requests", "HTTP requests that this node took.", "outcome")
        self._tokens = counter("tokens", "Tokens of the requests that this node took.", "kind")
        self._first_token = seconds("first_token", "From a request's arrival to its first token.")
        self._duration = seconds("answer", "From a request's arrival to its answer's end.")

    def page(self, accept: str) -> Response:
        encode, media_type = choose_encoder(accept)
        return Response(encode(self._registry), media_type=media_type)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def measured(scope: Scope, receive: Receive, send: Send) -> None:
            tally, status, whole = tally_of(scope), None, False

            async def watch(message: Message) -> None:
                nonlocal status, whole
                status = message.get("status", status)
                whole = message["type"] == "http.response.body" and not message.get("more_body")
                await send(message)

            try:
                await app(scope, receive, watch)
            except Exception:
                tally.failure = "error"
                raise
            finally:
                outcome = tally.failure or ("ok" if whole else "cancelled")
                self._count(dialect_of(scope["path"]), outcome, tally)
                _log(scope, status, outcome, tally)

        return measured

    def _count(self, dialect: str, outcome: str, tally: Tally) -> None:
        self._requests.labels(dialect, outcome).inc()
        if tally.prompt_tokens:
            self._tokens.labels(dialect, "prompt").inc(tally.prompt_tokens)
            self._tokens.labels(dialect, "cached").inc(tally.cached_tokens)
            self._tokens.labels(dialect, "completion").inc(tally.completion_tokens)
            self._duration.labels(dialect).observe(tally.elapsed_s())
        if tally.first_token_s is not None:
            self._first_token.labels(dialect).observe(tally.first_token_s)


def _log(scope: Scope, status: int | None, outcome: str, tally: Tally) -> None:
    method, path, seconds = scope["method"], scope["path"][:_MAX_LOGGED_CHARS], tally.elapsed_s()
    model = tally.model and tally.model[-_MAX_LOGGED_CHARS:]
    line = f"{method} {path} {status or '-'} {outcome} in {seconds:.2f} s"
    if model:
        line += f", {model}"
    if tally.prompt_tokens:
        line += f", {tally.prompt_tokens} tokens in ({tally.cached_tokens} cached)"
    if tally.completion_tokens:
        line += f", {tally.completion_tokens} out, the first at {tally.first_token_s:.2f} s"
    fields = {
        "method": method,
        "path": path,
        "status": status,
        "dialect": dialect_of(path),
        "outcome": outcome,
        "seconds": seconds,
        "model": model,
        "prompt_tokens": tally.prompt_tokens,
        "cached_tokens": tally.cached_tokens,
        "completion_tokens": tally.completion_tokens,
        "first_token_s": tally.first_token_s,
    }
    polling = method in ("GET", "HEAD") and outcome == "ok"
    # A line break in a path or a name would otherwise pass for another request's line.
    log.log(logging.DEBUG if polling else logging.INFO, "%s", " ".join(line.split()), extra=fields)
