"""Models and clusters to plan for, and a brute force that shares no search code with `plan`."""

import random
from collections import Counter
from itertools import combinations, pairwise, permutations, product

from potluck.core import memory
from potluck.core.hardware import CPU, RAM, Device, Link, Machine, Speed
from potluck.core.memory import GPU_RUNTIME_BYTES
from potluck.core.plan import StagePlan
from potluck.core.shape import LayerShape, ModelShape
from potluck.core.units import GIB, MIB
from potluck.planner import predict, request_s

LAYER = LayerShape(500 * MIB, active_params=490_000_000, kv_values=2048, attention_params=8192)


def model(layers=32, *, cuts=None, trained=32768):
    layers = (LAYER,) * layers if isinstance(layers, int) else tuple(layers)
    return ModelShape(
        "llama",
        layers,
        tuple(range(1, len(layers))) if cuts is None else tuple(cuts),
        width=4096,
        vocabulary=32000,
        trained_context=trained,
        family="q8",
        output_bytes=133 * MIB,
        embedding_bytes=133 * MIB,
        tied=False,
        scratch_row_bytes=200_000,
        scratch_token_bytes=768,
        kv_types=("f16", "q8_0", "q4_0"),
    )


def device(name, gb_per_s, pool=None, compute=None):
    params = gb_per_s * 1e9 * (compute or (5 if name == CPU else 40))
    speed = Speed(gb_per_s * 1e9, params, gb_per_s * 1e9, params / 2, 2e-5)
    kind = "cpu" if name == CPU else "gpu"
    return Device(name, kind, "", pool or (RAM if name == CPU else name), {"q8": speed})


def pc(name, gib, gb_per_s=40, gpus=()):
    """`gpus` are pairs of GiB and GB/s."""
    cards = [device(f"CUDA{n}", speed) for n, (_, speed) in enumerate(gpus)]
    pools = {f"CUDA{n}": int(size * GIB) for n, (size, _) in enumerate(gpus)}
    return Machine(
        f"id-{name}", name, (device(CPU, gb_per_s), *cards), {RAM: int(gib * GIB)} | pools
    )


def mesh(machines, latency_ms=0.5, bytes_per_s=110e6):
    return {(a.id, b.id): Link(latency_ms, bytes_per_s) for a, b in permutations(machines, 2)}


def random_model(rng: random.Random, count, most_cuts):
    layers = []
    sparse = rng.random() < 0.4
    for _ in range(count):
        size = rng.randint(300, 700) * MIB
        experts = size * 9 // 10 if sparse and rng.random() < 0.8 else 0
        params = size - experts + experts // 8
        window = rng.choice((0, 0, 128))
        layers.append(LayerShape(size, params, 2048, 8192, experts, experts // 8, window))
    cuts = sorted(rng.sample(range(1, count), min(count - 1, most_cuts)))
    return model(layers, cuts=cuts)


def random_cluster(rng: random.Random, devices, shape):
    share = shape.weight_bytes / devices
    spread = rng.choice((1.1, 4))
    machines = []

    def size():
        return int(share * rng.uniform(0.5, rng.choice((2, 3.5)))) + 300 * MIB + GPU_RUNTIME_BYTES

    def speed(base):
        return base * rng.uniform(1, spread)

    while devices:
        kinds = {"pc": 1, "card": 1, "mac": 2, "gamer": 2, "rig": 3}
        kind = rng.choice([kind for kind, count in kinds.items() if count <= devices])
        offered = [] if kind == "card" else [device(CPU, speed(40))]
        pools = {RAM: size()}
        if kind == "mac":
            offered.append(device("MTL0", speed(60), RAM, compute=10))
        for n in range({"card": 1, "gamer": 1, "rig": 2}.get(kind, 0)):
            offered.append(device(f"CUDA{n}", speed(100)))
            pools[f"CUDA{n}"] = size()
        machines.append(
            Machine(f"id{len(machines)}", f"n{rng.random():.6f}", tuple(offered), pools)
        )
        devices -= len(offered)
    links = {
        (a.id, b.id): Link(
            rng.choice((0.1, 0.3, 5)) * rng.uniform(1, 2), rng.choice((1e7, 1e8, 1e9))
        )
        for a, b in permutations(machines, 2)
        if rng.random() < 0.9
    }
    return machines, links


def stage_memory(shape, machine, stage, context, kv_type="f16", extra=0):
    pool = {d.name: d.pool for d in machine.devices}
    layers = shape.layers[stage.first : stage.end]
    head = stage.end == len(shape.layers)
    slots = memory.sequence_slots(shape, context)
    taken = Counter()
    own = pool[stage.device]
    taken[own] = sum(memory.layer_bytes(layer, context, kv_type, slots) for layer in layers)
    taken[own] += memory.buffer_bytes(shape, context)
    if head:
        taken[own] += (
            memory.head_bytes(shape, whole=stage.first == 0, on_gpu=stage.device != CPU) + extra
        )
    if stage.device != CPU:
        taken[RAM] += memory.host_bytes(shape, context, head=head)
        if kv_type != "f16" or own == RAM:
            taken[own] += memory.cache_copy_bytes(shape, context)
    if stage.device != CPU or stage.prompt_gpu:
        taken[RAM] += memory.GPU_RUNTIME_BYTES
    taken[RAM] += shape.head_process_bytes if head else shape.process_bytes
    taken[RAM] += 0 if head else memory.kept_output_bytes(shape, context)
    if stage.experts_in_ram:
        experts = sum(layer.expert_bytes for layer in layers[: len(layers) - stage.kept_experts])
        taken[own] += max(layer.expert_bytes for layer in shape.layers) - experts
        taken[RAM] += experts
    if stage.prompt_gpu:
        largest = max(layer.weight_bytes for layer in shape.layers)
        taken[pool[stage.prompt_gpu]] += memory.buffer_bytes(shape, context) + largest
    return dict(taken)


def check(shape, machines, links, plans, extra=0, stages_on_a_device=1):
    """Everything that makes plans legal together."""
    by_id = {machine.id: machine for machine in machines}
    total = Counter()
    devices = [(stage.node, stage.device) for plan in plans for stage in plan.stages]
    assert max(Counter(devices).values()) <= stages_on_a_device
    for plan in plans:
        stages = plan.stages
        assert (stages[0].first, stages[-1].end) == (0, len(shape.layers))
        assert all(a.end == b.first and b.first in shape.cuts for a, b in pairwise(stages))
        for a, b in pairwise((*stages, stages[0])):
            assert a.first < a.end
            assert a.node == b.node or (a.node, b.node) in links
            assert a.memory == stage_memory(
                shape, by_id[a.node], a, plan.context, plan.kv_type, extra
            )
            total.update({(a.node, pool): size for pool, size in a.memory.items()})
    assert all(size <= by_id[node].memory[pool] for (node, pool), size in total.items())


def seconds(plan):
    return request_s(plan.first_token_s, plan.tokens_per_s)


def brute_force(shape, machines, links, context, prompt_tokens, extra=0):
    """The least time over every order, stage option and cut, or None."""
    sparse = any(layer.expert_bytes for layer in shape.layers)
    devices = [(machine, d) for machine in machines for d in machine.devices]
    end = len(shape.layers)

    def ways(machine, d):
        yield False, None
        cards = [other for other in machine.devices if other.pool != RAM]
        if d.name == CPU:
            yield from ((False, card.name) for card in cards)
        elif sparse and d in cards and any(other.name == CPU for other in machine.devices):
            yield True, None

    options = {}
    for (n, (machine, d)), span in product(
        enumerate(devices), combinations((0, *shape.cuts, end), 2)
    ):
        stages = [StagePlan(machine.id, d.name, *span, {}, *way) for way in ways(machine, d)]
        sized = [(s, stage_memory(shape, machine, s, context, extra=extra)) for s in stages]
        options[n, span] = [
            (stage, taken)
            for stage, taken in sized
            if all(size <= machine.memory[pool] for pool, size in taken.items())
        ]
    room = {(m.id, pool): size for m in machines for pool, size in m.memory.items()}
    times = []
    for count in range(1, len(devices) + 1):
        for order in permutations(range(len(devices)), count):
            ring = [devices[n][0].id for n in (*order, order[0])]
            if any(a != b and (a, b) not in links for a, b in pairwise(ring)):
                continue
            for cuts in combinations(shape.cuts, count - 1):
                spans = zip(order, pairwise((0, *cuts, end)), strict=True)
                for choice in product(*(options[key] for key in spans)):
                    total = Counter()
                    for stage, taken in choice:
                        for pool, size in taken.items():
                            total[stage.node, pool] += size
                    if all(size <= room[pool] for pool, size in total.items()):
                        stages = [stage for stage, _ in choice]
                        times.append(
                            request_s(*predict(shape, machines, links, stages, prompt_tokens))
                        )
    return min(times, default=None)
