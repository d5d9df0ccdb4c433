"""One request's speed against link delay, on three nodes, beside llama.cpp RPC.

It is `wifi`'s arrangement with less work at each point: one prompt of each kind, 64 tokens, greedy.
The ratio is that at 20 ms. `--chart FILE` draws the result as SVG.
"""

from pathlib import Path

from bench.rig import compare, models
from bench.rig.chart import line_chart
from bench.rig.models import Size
from bench.rig.prompts import by_turns
from bench.rig.versus_rpc import ring_and_star
from bench.rig.work import Work
from bench.wifi import JITTER_SHARE

DELAYS_MS = (20, 0, 5, 40)  # The peer is tuned at the first.
LABELS = {"ours": "Potluck", "baseline": "llama.cpp RPC"}


def run(model: Size = "1.7B", chart="", quick=False):
    works = [Work((prompt,), 16 if quick else 64) for _, prompt in by_turns(4)]
    points, peer = {}, None
    with ring_and_star(models.path(model), 3, models.draft_path()) as (ours, rpc, set_delay):
        for delay_ms in DELAYS_MS:
            set_delay(delay_ms, JITTER_SHARE * delay_ms)
            peer = peer or rpc.tuned(quick)
            runs = compare.interleave({"ours": ours, "baseline": peer}, works)
            points[delay_ms] = compare.means(runs)
    if chart:
        lines = {
            label: [(ms, points[ms]["tokens_per_s"][name]) for ms in sorted(points)]
            for name, label in LABELS.items()
        }
        Path(chart).write_text(line_chart(lines, "Link delay, one way (ms)", "Tokens a second"))
    return compare.led_by_first({f"{ms}ms": point for ms, point in points.items()})
