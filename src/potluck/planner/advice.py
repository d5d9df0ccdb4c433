"""Why a model doesn't fit, and what would. Every suggestion has been planned with."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError
from potluck.core.hardware import RAM, Link, Machine
from potluck.core.memory import CONTEXT_STEP
from potluck.core.plan import Plan
from potluck.core.shape import KvType, ModelShape
from potluck.core.units import GIB, KIB, MIB, format_size
from potluck.planner.context import last_true, starting_contexts
from potluck.planner.problem import Job, Packing, Problem
from potluck.planner.split import Split
from potluck.planner.timing import working_link

Fits = Callable[[Job], Plan | None]

# Bits for each weight, rounded up from what such files average.
_QUANTISATIONS = {
    "Q8_0": 8.5,
    "Q6_K": 6.6,
    "Q5_K_M": 5.8,
    "Q4_K_M": 5.0,
    "Q3_K_M": 4.1,
    "Q2_K": 3.2,
}
_KV_TYPES: tuple[KvType, ...] = ("f16", "q8_0", "q4_0")
_LAST_RESORT = Link(latency_ms=1e5, bytes_per_s=1e8)  # A plan uses as few of these as it can.


def does_not_fit(job: Job, fits: Fits) -> DoesNotFitError:
    if not any(machine.devices for machine in job.machines):
        return DoesNotFitError("No node offers a device. Start one with `potluck up`.")
    context = starting_contexts(job)[-1]
    wanted = job.constraints.replicas
    copies = last_true(
        lambda count: bool(
            fits(replace(job, constraints=replace(job.constraints, replicas=count)))
        ),
        0,
        min(wanted - 1, sum(len(machine.devices) for machine in job.machines)),
    )
    options = list(_smaller(job, context, fits))
    if copies:
        cause = (
            f"{wanted} replicas don't fit at a context of {context}, as each needs devices of its "
            f"own; {copies} would."
        )
        options.insert(0, f"fewer copies (--replicas {copies})")
    else:
        one = replace(job, constraints=replace(job.constraints, replicas=1))
        cause, remedy = _missing_links(one, fits) or _missing_memory(one, context, fits)
        if remedy:
            options.append(remedy if wanted == 1 else f"for one copy, {remedy}")
    advice = f" What would fit: {'; or '.join(options)}." if options else ""
    return DoesNotFitError(cause + advice)


def _smaller(job: Job, context: int, fits: Fits) -> Iterator[str]:
    def shorter(steps: int) -> bool:
        return bool(
            fits(replace(job, constraints=replace(job.constraints, context=steps * CONTEXT_STEP)))
        )

    if context > CONTEXT_STEP and shorter(1):
        steps = last_true(shorter, 1, (context - 1) // CONTEXT_STEP)
        yield f"a shorter context (--context {steps * CONTEXT_STEP})"
    for kv_type in _KV_TYPES[_KV_TYPES.index(job.constraints.kv_type) + 1 :]:
        if kv_type in job.shape.kv_types and fits(
            replace(job, constraints=replace(job.constraints, kv_type=kv_type))
        ):
            yield f"a quantised cache (--kv-cache {kv_type})"
            break
    layers = job.shape.layers
    bits = 8 * sum(layer.active_bytes for layer in layers)
    bits_each = bits / max(sum(layer.active_params for layer in layers), 1)
    for name, smaller_bits in _QUANTISATIONS.items():
        shape = _scaled(job.shape, smaller_bits / bits_each)
        if smaller_bits < 0.93 * bits_each and fits(replace(job, shape=shape)):
            yield f"a smaller quantisation ({name}, about {format_size(shape.weight_bytes)})"
            break


def _scaled(shape: ModelShape, factor: float) -> ModelShape:
    layers = tuple(
        replace(
            layer,
            weight_bytes=int(layer.weight_bytes * factor),
            expert_bytes=int(layer.expert_bytes * factor),
            active_expert_bytes=int(layer.active_expert_bytes * factor),
        )
        for layer in shape.layers
    )
    # Small quantisations keep the output matrix at six bits or more, so it shrinks less.
    table = max(factor, min(1, 6.6 * shape.width * shape.vocabulary / 8 / shape.output_bytes))
    return replace(
        shape,
        layers=layers,
        output_bytes=int(shape.output_bytes * table),
        embedding_bytes=int(shape.embedding_bytes * table),
    )


def _missing_links(job: Job, fits: Fits) -> tuple[str, str] | None:
    names = {machine.id: machine.name for machine in job.machines}
    missing = {
        (sender, receiver): _LAST_RESORT
        for sender in names
        for receiver in names
        if sender != receiver and not working_link(job.links, sender, receiver)
    }
    plan = fits(replace(job, links=job.links | missing)) if missing else None
    if plan is None:
        return None
    ring = [stage.node for stage in (*plan.stages, plan.stages[0])]
    needed = [f"from {names[a]} to {names[b]}" for a, b in pairwise(ring) if (a, b) in missing]
    if not needed:
        return None
    return (
        "The cluster has the memory for this model, but there is no working link "
        f"{' or '.join(dict.fromkeys(needed))}.",
        "a ring over such links (`potluck doctor` on those nodes says what blocks them)",
    )


def _missing_memory(job: Job, context: int, fits: Fits) -> tuple[str, str | None]:
    problem = Problem(job)
    devices = list(range(len(problem.devices)))
    if job.constraints.split is not None:
        devices = [
            device for slot in Split(problem, job.constraints.split).slots for device in slot
        ]
    pools = {
        d: problem.pools[problem.devices[d][0].id, problem.devices[d][1].pool] for d in devices
    }
    packing = Packing(problem, context)
    largest = max(devices, key=lambda device: problem.room[pools[device]])
    need = max(
        sum(packing.taken([(problem.roles[device][0], problem.pieces)])[0].values())
        for device in (largest, devices[-1])
    )
    have = int(problem.room[list(set(pools.values()))].clip(0).sum())
    nodes = "the cluster has" if job.constraints.split is None else "the nodes in --split have"
    cause = f"At a context of {context} this model needs at least {format_size(need)}"
    if problem.pieces == 1:
        cause = f"This {job.shape.architecture} model can't be split. {cause} on one device"
    else:
        cause += f", and {nodes} {format_size(have)} free"
        if have >= need:
            cause += ", but layers can't be divided and each stage needs buffers of its own"

    # In a split any named node may be the one that is short, and so may a GPU's RAM.
    by_size = sorted(devices, key=lambda device: -problem.room[pools[device]])
    owners = [problem.devices[device] for device in by_size[: 8 if job.constraints.split else 1]]
    places = [([machine], {device.pool}) for machine, device in owners]
    places.append(([owners[0][0]], {owners[0][1].pool, RAM}))
    everyone = list({problem.devices[d][0].id: problem.devices[d][0] for d in devices}.values())
    places.append((everyone, {pool for machine in everyone for pool in machine.memory}))
    for machines, names in places:
        if extra := _extra_bytes(job, machines, names, 2 * need, fits):
            size = format_size(extra)
            where = "every device"
            if len(machines) == 1:
                where = " and ".join(
                    f"{machines[0].name}'s {'RAM' if name == RAM else name}"
                    for name in sorted(names)
                )
            short = "the largest device lacks" if problem.pieces == 1 else "it is short by"
            if problem.pieces > 1 and have < need:
                short = f"with whole layers, and buffers for each stage, {short}"
            return (
                f"{cause}: {short} {size}.",
                f"{size} more memory on {where} (close programs, unload a model or raise --memory)",
            )
    return f"{cause}. Add a node, or free memory on one.", None


def _extra_bytes(
    job: Job, grown: list[Machine], pools: set[str], most: int, fits: Fits
) -> int | None:
    """The least that these pools must each gain, as an amount that prints without rounding down."""
    ids = {machine.id for machine in grown}
    amounts: list[int] = [*range(16 * KIB, MIB, 16 * KIB), *range(MIB, GIB, MIB)]
    amounts += [-(-tenths * GIB // 10) for tenths in range(10, 11 + 10 * most // GIB)]

    def too_little(place: int) -> bool:
        machines = [
            replace(m, memory=m.memory | {p: m.memory.get(p, 0) + amounts[place] for p in pools})
            if m.id in ids
            else m
            for m in job.machines
        ]
        return not fits(replace(job, machines=machines))

    if too_little(len(amounts) - 1):
        return None
    return amounts[last_true(too_little, -1, len(amounts) - 2) + 1]
