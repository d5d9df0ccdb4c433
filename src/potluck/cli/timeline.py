"""A request's batches in the Trace Event format, with a track for each stage."""

from potluck.core.timing import Trace
from potluck.core.views import PlacementView


def timeline(trace: Trace, placement: PlacementView) -> dict[str, object]:
    """Only the head's clock is used, so a lap's time on the links is spread evenly over them."""
    events: list[dict[str, object]] = [
        {
            "ph": "M",
            "name": "thread_name",
            "pid": 1,
            "tid": index + 1,
            "args": {"name": f"{s.node} {s.device}, layers {s.layers[0]}-{s.layers[1] - 1}"},
        }
        for index, s in enumerate(placement.stages)
    ]
    count = len(placement.stages)
    origin_s = trace.laps[0].sent_s if trace.laps else 0.0
    hops_s = [lap.links_s / count for lap in trace.laps if len(lap.visits) == count]
    free_at_s = [0.0] * count
    for number, lap in enumerate(trace.laps):
        withdrawn = len(lap.visits) < count
        hop_s = min(hops_s, default=0.0) if withdrawn else lap.links_s / count
        at_s = lap.sent_s - origin_s
        for index, visit in enumerate(lap.visits):
            at_s = max(at_s + hop_s + visit.queued_s, free_at_s[index])
            events.append(
                {
                    "ph": "X",
                    "name": "withdrawn" if withdrawn else f"{lap.rows} rows",
                    "pid": 1,
                    "tid": index + 1,
                    "ts": round(1e6 * at_s),
                    "dur": int(1e6 * visit.compute_s) - 1,
                    "args": {"batch": number, "queued_ms": 1e3 * visit.queued_s},
                }
            )
            at_s = free_at_s[index] = at_s + visit.compute_s
    return {"traceEvents": events, "displayTimeUnit": "ms"}
