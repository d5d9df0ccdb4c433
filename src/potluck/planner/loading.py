"""How long stages take to become ready.

Machines load at the same time. The stages of one machine share its disk and its links.
"""

from collections import defaultdict

import numpy as np

from potluck.core.hardware import Links
from potluck.core.plan import Plan, Presence, StagePlan
from potluck.core.shape import ModelShape
from potluck.planner.timing import Floats, working_link

PROCESS_S = 0.7  # Starting a stage's process.
_DISK_BYTES_PER_S = 400e6  # Writing a slice, and reading it back.
_HUB_BYTES_PER_S = 12e6


class Loading:
    def __init__(self, shape: ModelShape, links: Links, presence: Presence) -> None:
        head_bytes = shape.output_bytes + (0 if shape.tied else shape.embedding_bytes)
        self._bytes = np.array([*(layer.weight_bytes for layer in shape.layers), head_bytes])
        self._links = links
        self.stored = {
            node: np.isin(np.arange(len(self._bytes)), list(layers))
            for node, layers in presence.stored.items()
        }
        self._running_s: dict[str, Floats] = {}

    def running_s(self, node: str) -> Floats:
        """By layer, the time to load all those before it. The last sum has the head's tensors."""
        if node not in self._running_s:
            rate = np.zeros(len(self._bytes))
            for peer, stored in self.stored.items():
                if peer == node:
                    rate[stored] = np.inf
                elif link := working_link(self._links, peer, node):
                    rate = np.maximum(rate, np.where(stored, link.bytes_per_s, 0))
            fetch_s = self._bytes / np.where(rate > 0, rate, _HUB_BYTES_PER_S)
            sums_s = np.append(0.0, np.cumsum(fetch_s + self._bytes / _DISK_BYTES_PER_S))
            self._running_s[node] = np.delete(sums_s, -2)
        return self._running_s[node]


def load_time_s(shape: ModelShape, links: Links, plan: Plan, presence: Presence) -> float:
    """Predicted seconds until all of the plan's stages are ready."""
    loading, hot = Loading(shape, links, presence), set(map(_identity, presence.hot))
    busy_s: defaultdict[str, float] = defaultdict(lambda: PROCESS_S)
    for stage in plan.stages:
        if _identity(stage) not in hot:
            running_s = loading.running_s(stage.node)
            busy_s[stage.node] += float(running_s[stage.end] - running_s[stage.first])
    return max(busy_s.values(), default=0.0)


def _identity(stage: StagePlan) -> tuple[object, ...]:
    return stage.node, stage.device, stage.first, stage.end, stage.experts_in_ram, stage.prompt_gpu
