"""Prometheus metrics, and a log line for each request."""

import logging
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from potluck.api.backend import Backend
from potluck.api.errors import dialect_of
from potluck.api.middleware import RequestStats, stats_of
from potluck.core.views import ClusterView, PlacementView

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
            tally, status, whole = stats_of(scope), None, False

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

    def _count(self, dialect: str, outcome: str, tally: RequestStats) -> None:
        self._requests.labels(dialect, outcome).inc()
        if tally.prompt_tokens:
            self._tokens.labels(dialect, "prompt").inc(tally.prompt_tokens)
            self._tokens.labels(dialect, "cached").inc(tally.cached_tokens)
            self._tokens.labels(dialect, "completion").inc(tally.completion_tokens)
            self._duration.labels(dialect).observe(tally.elapsed_s())
        if tally.first_token_s is not None:
            self._first_token.labels(dialect).observe(tally.first_token_s)


def _log(scope: Scope, status: int | None, outcome: str, tally: RequestStats) -> None:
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


# JOINED: The cluster's present state, as Prometheus metrics.


class ClusterGauges(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[Metric]:
        cluster = self._backend.cluster()
        yield from _machines(cluster)
        yield from _placements(cluster.placements)


def _machines(cluster: ClusterView) -> Iterator[Metric]:
    yield GaugeMetricFamily("potluck_nodes", "Members in reach.", len(cluster.nodes))
    yield GaugeMetricFamily("potluck_stuck_models", "Models that can't run.", len(cluster.stuck))
    devices = [([n.name, d.name], d) for n in cluster.nodes for d in n.devices]
    for name, help, values in (
        ("memory", "What stages may take.", [(at, d.memory_bytes) for at, d in devices]),
        ("used", "What stages have taken.", [(at, d.used_bytes) for at, d in devices]),
    ):
        yield _gauge(f"device_{name}_bytes", help, "node device", *values)
    delays = [([link.sender, link.receiver], link.latency_ms / 1000) for link in cluster.links]
    yield _gauge("link_latency_seconds", "One way.", "sender receiver", *delays)


def _placements(views: tuple[PlacementView, ...]) -> Iterator[Metric]:
    labels = "model placement"
    rows = [([view.model, view.id], view) for view in views]
    for name, help, values in (
        ("ready", "1 when it serves.", [v.state == "ready" for v in views]),
        ("requests", "Requests that it has now.", [v.requests for v in views]),
        ("waiting", "Requests in its queue.", [v.activity.waiting for v in views]),
        ("context_tokens", "The size of its cache.", [v.context for v in views]),
        ("held_tokens", "Tokens in its cache.", [v.activity.held_tokens for v in views]),
        ("tokens_per_second", "For all requests.", [v.activity.tokens_per_s for v in views]),
    ):
        samples = [(at, value) for (at, _), value in zip(rows, values, strict=True)]
        yield _gauge(f"placement_{name}", help, labels, *samples)
    tokens = CounterMetricFamily(
        "potluck_placement_tokens", "Tokens read and drawn.", labels=[*labels.split(), "kind"]
    )
    lap = _gauge("placement_lap_seconds", "Where a batch's time goes.", f"{labels} part")
    for at, view in rows:
        activity = view.activity
        tokens.add_metric([*at, "prompt"], activity.prompt_tokens)
        tokens.add_metric([*at, "completion"], activity.tokens)
        parts = {f"stage {index}": seconds for index, seconds in enumerate(activity.stages_s)}
        for part, seconds in (
            parts | {"links": activity.links_s, "queued": activity.queued_s}
        ).items():
            lap.add_metric([*at, part], seconds)
    yield from (tokens, lap)


def _gauge(
    name: str, help: str, labels: str, *samples: tuple[list[str], float]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"potluck_{name}", help, labels=labels.split())
    for at, value in samples:
        gauge.add_metric(at, value)
    return gauge
