"""The cluster's present state, as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from potluck.api.backend import Backend
from potluck.core.views import ClusterView, PlacementView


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
