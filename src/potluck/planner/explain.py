"""Why a model doesn't fit and what would, and why a plan leaves a device unused.

Every remedy is checked by planning with it, so none is suggested that wouldn't work.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from potluck.core.errors import DiskError, DoesNotFitError
from potluck.core.hardware import CPU, DISK, RAM, Device, Link, Machine, total_bytes
from potluck.core.memory import CONTEXT_STEP, HELPER_BYTES, NODE_BYTES
from potluck.core.plan import Plan, Unused
from potluck.core.shape import KvType
from potluck.core.units import GIB, KIB, MIB, format_size
from potluck.planner.bounds import any_order
from potluck.planner.cost import request_s, working_link
from potluck.planner.problem import PlanInputs, Problem, SizedProblem
from potluck.planner.replicas import used_devices
from potluck.planner.search import search
from potluck.planner.solve import EXACT_DEVICES, best_single_stage, last_true, starting_contexts
from potluck.planner.split import SplitSolver

Fits = Callable[[PlanInputs], Plan | None]  # Finds any plan for these inputs, if there is one.

_KV_TYPES: tuple[KvType, ...] = ("f16", "q8_0", "q4_0")
# It stands in for a missing link, and is so slow that a plan uses as few of them as it can.
_IMAGINED_LINK = Link(latency_ms=1e5, bytes_per_s=1e8)


class _NoDiskError(DoesNotFitError):
    """To a client it is a DiskError, as when a download fills the disk."""

    code = DiskError.code


def does_not_fit(inputs: PlanInputs, fits: Fits) -> DoesNotFitError:
    if not any(machine.devices for machine in inputs.machines):
        return DoesNotFitError("No node offers a device. Start one with `potluck up`.")
    if error := _missing_disk(inputs, fits):
        return error
    context = starting_contexts(inputs)[-1]
    wanted = inputs.constraints.replicas
    copies = last_true(
        lambda count: bool(fits(inputs.constrained(replicas=count))),
        0,
        min(wanted - 1, sum(len(machine.devices) for machine in inputs.machines)),
    )
    remedies = list(_smaller_requests(inputs, context, fits))
    if copies:
        cause = (
            f"{wanted} replicas don't fit at a context of {context}, as each needs devices of its "
            f"own; {copies} would."
        )
        remedies.insert(0, f"fewer copies (--replicas {copies})")
    else:
        one = inputs.constrained(replicas=1)
        cause, remedy = _missing_links(one, fits) or _missing_memory(one, context, fits)
        if remedy:
            remedies.append(remedy if wanted == 1 else f"for one copy, {remedy}")
    advice = f" What would fit: {'; or '.join(remedies)}." if remedies else ""
    return DoesNotFitError(cause + advice)


def _smaller_requests(inputs: PlanInputs, context: int, fits: Fits) -> Iterator[str]:
    """The mildest context and cache type that would each fit."""

    def shorter(steps: int) -> bool:
        return bool(fits(inputs.constrained(context=steps * CONTEXT_STEP)))

    if context > CONTEXT_STEP and shorter(1):
        steps = last_true(shorter, 1, (context - 1) // CONTEXT_STEP)
        yield f"a shorter context (--context {steps * CONTEXT_STEP})"
    for kv_type in _KV_TYPES[_KV_TYPES.index(inputs.constraints.kv_type) + 1 :]:
        if kv_type in inputs.shape.kv_types and fits(inputs.constrained(kv_type=kv_type)):
            yield f"a quantised cache (--kv-cache {kv_type})"
            break


def _missing_disk(inputs: PlanInputs, fits: Fits) -> DoesNotFitError | None:
    short = {machine.id: machine.disk for machine in inputs.machines if machine.disk}
    roomy = [replace(machine, disk=None) for machine in inputs.machines]
    if not short or not (plan := fits(replace(inputs, machines=roomy))):
        return None
    used = short.keys() & {stage.node for stage in plan.stages} or short.keys()
    rooms = (f"{m.name} {format_size(short[m.id].free_bytes)}" for m in roomy if m.id in used)
    most = inputs.shape.weight_bytes + max(max(disk.spool_bytes) for disk in short.values())
    return _NoDiskError(
        f"This model fits the cluster's memory but not its disks. Fetching all of it to one node "
        f"takes {format_size(most)}. Room for models: {', '.join(sorted(rooms))}. Free some space "
        "there (`potluck rm` removes a model), or raise --disk."
    )


def _missing_links(inputs: PlanInputs, fits: Fits) -> tuple[str, str] | None:
    """A cause and a remedy, if the model would fit with every link working."""
    names = {machine.id: machine.name for machine in inputs.machines}
    missing = {
        (sender, receiver): _IMAGINED_LINK
        for sender in names
        for receiver in names
        if sender != receiver and not working_link(inputs.links, sender, receiver)
    }
    plan = fits(replace(inputs, links=inputs.links | missing)) if missing else None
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


def _missing_memory(inputs: PlanInputs, context: int, fits: Fits) -> tuple[str, str | None]:
    """A cause that says how much memory is missing, and a remedy that says where to add it."""
    problem = Problem(inputs)
    devices = list(range(len(problem.devices)))
    if inputs.constraints.split is not None:
        devices = SplitSolver(problem, inputs.constraints.split).devices
    pools = {
        d: problem.pools[problem.devices[d][0].id, problem.devices[d][1].pool] for d in devices
    }
    sized = SizedProblem(problem, context)
    largest = max(devices, key=lambda device: problem.free_bytes[pools[device]])
    wholes = ([(problem.options[device][0], problem.blocks)] for device in (largest, devices[-1]))
    need = max(total_bytes(sized.plan(whole).stages[0].memory) for whole in wholes)
    have = int(problem.free_bytes[list(set(pools.values()))].clip(0).sum())
    nodes = "the cluster has" if inputs.constraints.split is None else "the nodes in --split have"
    cause = f"At a context of {context} this model needs at least {format_size(need)}"
    if problem.blocks == 1:
        cause = f"This {inputs.shape.architecture} model can't be split. {cause} on one device"
    else:
        cause += f", and {nodes} {format_size(have)} free"
        if have >= need:
            cause += ", but layers can't be divided and each stage needs buffers of its own"

    # In a split any named node may be the one that is short, and so may a GPU's RAM.
    by_size = sorted(devices, key=lambda device: -problem.free_bytes[pools[device]])
    owners = [problem.devices[device] for device in by_size[: 8 if inputs.constraints.split else 1]]
    targets = [([machine], {device.pool}) for machine, device in owners]
    targets.append(([owners[0][0]], {owners[0][1].pool, RAM}))
    everyone = list({problem.devices[d][0].id: problem.devices[d][0] for d in devices}.values())
    targets.append((everyone, {pool for machine in everyone for pool in machine.memory}))
    most = 2 * need + NODE_BYTES + HELPER_BYTES - min(0, int(problem.free_bytes.min()))
    for machines, names in targets:
        if extra := _least_bytes(partial(_grown, inputs, machines, names), most, fits):
            size = format_size(extra)
            where = "every device"
            if len(machines) == 1:
                where = " and ".join(
                    f"{machines[0].name}'s {'RAM' if name == RAM else name}"
                    for name in sorted(names)
                )
            short = "the largest device lacks" if problem.blocks == 1 else "it is short by"
            if problem.blocks > 1 and have < need:
                short = f"with whole layers, and buffers for each stage, {short}"
            how = "close programs, unload a model or raise --memory"
            remedy = f"{size} more memory on {where} ({how})"
            joined = partial(_joined, inputs, owners[0][0])
            if not inputs.constraints.split and (new := _least_bytes(joined, most, fits)):
                remedy += f"; or another machine that gives {format_size(new)} of RAM"
            return f"{cause}: {short} {size}.", remedy
    return f"{cause}. Add a node, or free memory on one.", None


def _grown(inputs: PlanInputs, grown: list[Machine], pools: set[str], more: int) -> PlanInputs:
    machines = [
        replace(m, memory=m.memory | {pool: m.memory.get(pool, 0) + more for pool in pools})
        if m in grown
        else m
        for m in inputs.machines
    ]
    return replace(inputs, machines=machines)


def _joined(inputs: PlanInputs, like: Machine, cap: int) -> PlanInputs:
    """With a node that has this --memory, no GPU, and a link to every other."""
    cpu = Device(CPU, "cpu", "", RAM, like.devices[0].speeds)
    new = Machine("", "", (cpu,), {RAM: cap - NODE_BYTES - HELPER_BYTES})
    pairs = [pair for m in inputs.machines for pair in ((m.id, new.id), (new.id, m.id))]
    links = inputs.links | dict.fromkeys(pairs, _IMAGINED_LINK)
    return replace(inputs, machines=[*inputs.machines, new], links=links)


def _least_bytes(given: Callable[[int], PlanInputs], most: int, fits: Fits) -> int | None:
    """The least amount that makes it fit, of those that print without rounding down."""
    amounts: list[int] = [*range(16 * KIB, MIB, 16 * KIB), *range(MIB, GIB, MIB)]
    amounts += [-(-tenths * GIB // 10) for tenths in range(10, 11 + 10 * most // GIB)]
    if not fits(given(amounts[-1])):
        return None
    return amounts[last_true(lambda at: not fits(given(amounts[at])), -1, len(amounts) - 2) + 1]


def unused_devices(problem: Problem, plans: Sequence[Plan]) -> tuple[Unused, ...]:
    busy = used_devices(*plans)
    reasons = _UnusedReasons(problem, plans)
    return tuple(
        Unused(machine.id, device.name, reasons.reason(index))
        for index, (machine, device) in enumerate(problem.devices)
        if (machine.id, device.name) not in busy
    )


class _UnusedReasons:
    """Compares each unused device with the slowest replica, which has the most to gain from it."""

    def __init__(self, problem: Problem, plans: Sequence[Plan]) -> None:
        self._problem = problem
        self._one_replica = len(plans) == 1
        self._plan = plan = plans[-1]
        self._plan_s = request_s(plan.first_token_s, plan.tokens_per_s)
        self._sized = SizedProblem(problem, plan.context)
        index = {(machine.id, d.name): i for i, (machine, d) in enumerate(problem.devices)}
        self._ring = np.array([index[stage.node, stage.device] for stage in plan.stages])
        self._slowest_s = max(problem.options[device][0].cost_s[-1] for device in self._ring)

    def reason(self, device: int) -> str:
        problem = self._problem
        if problem.inputs.constraints.split is not None:
            return "not chosen by --split"
        if lack := self._too_little_memory(device):
            return lack
        whole = best_single_stage(self._sized, [device])
        whole_s = whole.request_s if whole else np.inf
        if problem.blocks == 1:
            if whole is None:
                return "the model can't be split, and this device can't hold all of it"
            return f"the model can't be split, and here it {self._slowing(whole_s)}"
        cost_s = problem.hop_cost_s
        for direction, hops_s in (
            ("from", cost_s[self._ring, device]),
            ("to", cost_s[device, self._ring]),
        ):
            if np.isinf(hops_s).all():
                return f"no working link {direction} the nodes that hold the model"
        if len(self._ring) == problem.blocks:
            return f"more devices than cuts: the model has only {problem.blocks} parts to hand out"
        with_s = min(whole_s, self._ring_s(device))
        if np.isinf(with_s):
            return "no ring through it has working links and room for every stage"
        return f"a plan with it {self._slowing(with_s)}"

    def _too_little_memory(self, device: int) -> str | None:
        """Why the device can't hold even the smallest block, if it can't."""
        problem = self._problem
        for option in reversed(problem.options[device]):
            uses = self._sized.uses(option, head=False)
            # [pool, block] is what a stage of that one block needs.
            needs = np.array([use.fixed_bytes + np.diff(use.cumulative_bytes) for use in uses])
            free_bytes = problem.free_bytes[[use.pool for use in uses]]
            if (needs <= free_bytes[:, None]).all(axis=0).any():
                return None
        # The device's first option, which was tried last, gives the reason.
        pool = int((needs.min(axis=1) > free_bytes).argmax())
        need, free = int(needs[pool].min()), max(int(free_bytes[pool]), 0)
        part = (
            "one layer"
            if problem.blocks == len(problem.inputs.shape.layers)
            else "the smallest stage"
        )
        if problem.blocks == 1:
            part = "a model that can't be split"
        is_disk = uses[pool].pool == problem.pools.get((problem.devices[device][0].id, DISK))
        kind = "disk" if is_disk else "RAM" if pool else "memory"
        return f"too little {kind} for {part}: needs {format_size(need)}, has {format_size(free)}"

    def _ring_s(self, device: int) -> float:
        """The time of a good ring that has this device.

        In a large cluster it is estimated as the plan's own ring with the device inserted, and one
        block moved to it from the slowest stage.
        """
        problem = self._problem
        if self._one_replica and len(problem.devices) <= EXACT_DEVICES:
            graph = any_order(range(len(problem.devices)), including=device)
            solution = search(self._sized, graph, exact=False)
            return solution.request_s if solution else np.inf
        cost_s, before = problem.hop_cost_s, np.roll(self._ring, 1)
        replaced_s = cost_s[before, self._ring] if len(before) > 1 else 0
        hops_s = (cost_s[before, device] + cost_s[device, self._ring] - replaced_s).min()
        option = problem.options[device][0]
        moved_s = (option.cost_s[-1] - self._slowest_s) / problem.blocks
        return float(self._plan_s + hops_s + option.fixed_s + moved_s)

    def _slowing(self, with_s: float) -> str:
        percent = 100 * (with_s / self._plan_s - 1)
        return f"would be about {percent:.0f}% slower" if percent >= 1 else "would be about as fast"
