"""How long the planner takes for a 405B-shaped model on many unequal devices and links."""

import random
import statistics
import time
from typing import Any

from potluck.core.hardware import RAM, Device, Link, Links, Machine, Speed
from potluck.core.plan import Constraints
from potluck.core.shape import LayerShape, ModelShape
from potluck.core.units import GIB
from potluck.planner import plan

_WIDTH, _FEED_FORWARD, _KV_WIDTH, _VOCABULARY = 16384, 53248, 1024, 128256


def model() -> ModelShape:
    """Q4_K_M gives some layers more bits than others."""
    params = 2 * _WIDTH * (_WIDTH + _KV_WIDTH) + 3 * _WIDTH * _FEED_FORWARD
    bits = [5.1 if index < 15 or index >= 110 or index % 3 == 2 else 4.5 for index in range(126)]
    return ModelShape(
        "llama",
        tuple(LayerShape(int(params * b / 8), params, 2 * _KV_WIDTH, 2 * _WIDTH) for b in bits),
        cuts=tuple(range(1, 126)),
        width=_WIDTH,
        vocabulary=_VOCABULARY,
        trained_context=131072,
        family="q4",
        output_bytes=int(_WIDTH * _VOCABULARY * 6.56 / 8),
        embedding_bytes=int(_WIDTH * _VOCABULARY * 4.5 / 8),
        tied=False,
        scratch_row_bytes=4 * (3 * _FEED_FORWARD + 4 * _WIDTH),
        scratch_token_bytes=768,
    )


def cluster(count: int, seed: int) -> tuple[list[Machine], Links]:
    """One GPU each, on eight switches. A fifth are on Wi-Fi, and 2% of links don't work."""
    rng = random.Random(seed)
    machines = []
    for number in range(count):
        read, compute = rng.uniform(100e9, 500e9), rng.uniform(2e12, 15e12)
        speed = Speed(read, compute, read, compute / 2, 3e-5)
        gpu = Device("CUDA0", "gpu", "", "CUDA0", {"q4": speed})
        memory = {RAM: 8 * GIB, "CUDA0": rng.choice((4, 6, 8, 8, 12, 16)) * GIB}
        machines.append(Machine(f"id{number}", f"node{number}", (gpu,), memory))
    places = [(machine.id, rng.randrange(8), rng.random() < 0.2) for machine in machines]
    links = {}
    for sender, switch, wifi in places:
        for receiver, other_switch, other_wifi in places:
            if sender != receiver and rng.random() > 0.02:
                latency_ms = 0.1 + 0.4 * (switch != other_switch) + 4 * (wifi + other_wifi)
                bytes_per_s = 25e6 if wifi or other_wifi else 115e6
                noise = rng.uniform(0.8, 1.25)
                links[sender, receiver] = Link(latency_ms * noise, bytes_per_s / noise)
    return machines, links


def _measure(count: int, clusters: int) -> dict[str, Any]:
    shape, runs = model(), []
    for seed in range(clusters):
        machines, links = cluster(count, seed)
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        chosen = plan(shape, machines, links, Constraints()).replicas[0]
        runs.append(
            {
                "seconds": time.perf_counter() - wall_s,
                "cpu_seconds": time.process_time() - cpu_s,
                "stages": len(chosen.stages),
                "context": chosen.context,
                "tokens_per_s": chosen.tokens_per_s,
            }
        )
    return {"seconds": statistics.median(run["seconds"] for run in runs), "runs": runs}


def run() -> dict[str, Any]:
    small, large = _measure(64, clusters=5), _measure(640, clusters=1)
    return {"ratio": 1 / small["seconds"], "devices_64": small, "devices_640": large}
