"""Prometheus metrics for requests and for the cluster's state, and a log line for each request."""

import logging
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.responses import Response
from starlette.types import Scope

from potluck.api.backend import Backend
from potluck.api.errors import dialect_of
from potluck.api.middleware import RequestStats
from potluck.core.views import ClusterView, PlacementView

_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_MAX_LOGGED_CHARS = 200

log = logging.getLogger(__name__)


class Metrics:
    """The registry behind /metrics. No label holds a client's text, so the series are bounded."""

    def __init__(self, backend: Backend) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_ClusterCollector(backend))

        def counter(name: str, help: str, label: str) -> Counter:
            return Counter(f"potluck_{name}", help, ["dialect", label], registry=registry)

        def seconds(name: str, help: str) -> Histogram:
            name = f"potluck_{name}_seconds"
            return Histogram(name, help, ["dialect"], registry=registry, buckets=_BUCKETS_S)

        self._requests = counter("requests", "HTTP requests that this node took.", "outcome")
        self._tokens = counter("tokens", "Tokens of the requests that this node took.", "kind")
        self._first_token = seconds("first_token", "From a request's arrival to its first token.")
        self._duration = seconds("answer", "From a request's arrival to its response's end.")

    def page(self, accept: str) -> Response:
        encode, media_type = choose_encoder(accept)
        return Response(encode(self._registry), media_type=media_type)

    def record(self, scope: Scope, stats: RequestStats) -> None:
        """Counts and logs a request that has ended."""
        dialect = dialect_of(scope["path"])
        self._requests.labels(dialect, stats.outcome).inc()
        if stats.prompt_tokens:
            self._tokens.labels(dialect, "prompt").inc(stats.prompt_tokens)
            self._tokens.labels(dialect, "cached").inc(stats.cached_tokens)
            self._tokens.labels(dialect, "completion").inc(stats.completion_tokens)
            self._duration.labels(dialect).observe(stats.elapsed_s())
        if stats.first_token_s is not None:
            self._first_token.labels(dialect).observe(stats.first_token_s)
        _log(scope, stats)


def _log(scope: Scope, stats: RequestStats) -> None:
    method, path, seconds = scope["method"], scope["path"][:_MAX_LOGGED_CHARS], stats.elapsed_s()
    model = stats.model and stats.model[-_MAX_LOGGED_CHARS:]
    line = f"{method} {path} {stats.status or '-'} {stats.outcome} in {seconds:.2f} s"
    if model:
        line += f", {model}"
    if stats.prompt_tokens:
        line += f", {stats.prompt_tokens} tokens in ({stats.cached_tokens} cached)"
    if stats.completion_tokens:
        line += f", {stats.completion_tokens} out, the first at {stats.first_token_s:.2f} s"
    fields = {
        "method": method,
        "path": path,
        "status": stats.status,
        "dialect": dialect_of(path),
        "outcome": stats.outcome,
        "seconds": seconds,
        "model": model,
        "prompt_tokens": stats.prompt_tokens,
        "cached_tokens": stats.cached_tokens,
        "completion_tokens": stats.completion_tokens,
        "first_token_s": stats.first_token_s,
    }
    polling = method in ("GET", "HEAD") and stats.outcome == "ok"
    # A line break in a path or a name would otherwise pass for another request's line.
    log.log(logging.DEBUG if polling else logging.INFO, "%s", " ".join(line.split()), extra=fields)


class _ClusterCollector(Collector):
    """Reads the cluster's state at each scrape."""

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
        ("memory", "What the node may take.", [(key, d.memory_bytes) for key, d in devices]),
        ("used", "What the node has taken.", [(key, d.used_bytes) for key, d in devices]),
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
        samples = [(key, value) for (key, _), value in zip(rows, values, strict=True)]
        yield _gauge(f"placement_{name}", help, labels, *samples)
    tokens = CounterMetricFamily(
        "potluck_placement_tokens",
        "Tokens prefilled and sampled.",
        labels=[*labels.split(), "kind"],
    )
    round_trip = _gauge("placement_lap_seconds", "Where a batch's time goes.", f"{labels} part")
    for key, view in rows:
        activity = view.activity
        tokens.add_metric([*key, "prompt"], activity.prompt_tokens)
        tokens.add_metric([*key, "completion"], activity.tokens)
        parts = {f"stage {index}": seconds for index, seconds in enumerate(activity.stages_s)}
        parts |= {"links": activity.links_s, "queued": activity.queued_s}
        for part, seconds in parts.items():
            round_trip.add_metric([*key, part], seconds)
    yield from (tokens, round_trip)


def _gauge(
    name: str, help: str, labels: str, *samples: tuple[list[str], float]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"potluck_{name}", help, labels=labels.split())
    for key, value in samples:
        gauge.add_metric(key, value)
    return gauge
