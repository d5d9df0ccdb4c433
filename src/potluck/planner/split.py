"""A ring that the user named with --split, as in `a,b:CUDA0` or, with counts, `a=8,b=8,c`."""

from collections.abc import Sequence
from difflib import get_close_matches
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import Device, Link, Machine
from potluck.core.plan import Constraints
from potluck.core.shape import ModelShape
from potluck.planner.bounds import one_of_each, some_of_each
from potluck.planner.cost import working_link
from potluck.planner.problem import PlanInputs, Problem, SizedProblem, Solution
from potluck.planner.search import search
from potluck.planner.solve import best_single_stage

_NEARLY_EQUAL = 1.12  # Devices within this factor of each other count as equally fast.


def with_fixed_cuts(shape: ModelShape, constraints: Constraints) -> tuple[ModelShape, Constraints]:
    """Turns a split's layer counts into a model that can be cut only where the user said."""
    entries = [entry.partition("=") for entry in constraints.split or ()]
    given = [count.strip() for _, equals, count in entries if equals]
    if not given:
        return shape, constraints
    total = len(shape.layers)
    counts = [int(count) for count in given if count.isdecimal() and len(count) < 6]
    rest = total - sum(counts)
    unstated = len(entries) - len(given)
    if len(counts) < len(given) or 0 in counts or rest < 0 or unstated != (rest > 0):
        raise InvalidRequestError(
            f"--split must share out this model's {total} layers. Give every node a count, as in "
            "NODE=8, or every node but one, which takes the rest."
        )
    sizes = [int(count) if equals else rest for _, equals, count in entries]
    cuts = tuple(accumulate(sizes[:-1]))
    if shape.cuts and not set(cuts) <= set(shape.cuts):
        raise InvalidRequestError(
            f"This {shape.architecture} model can be cut only before layers "
            f"{', '.join(map(str, shape.cuts))}. Change the counts in --split, or leave them out."
        )
    names = tuple(name for name, _, _ in entries)
    return replace(shape, cuts=shape.cuts and cuts), replace(constraints, split=names)


class SplitSolver:
    """Chooses the cuts of a named ring, and the device on each node that was named without one."""

    def __init__(self, problem: Problem, names: Sequence[str]) -> None:
        if not names:
            raise InvalidRequestError("--split names no node. Write it like --split A,B,C.")
        self._groups = [_devices_named(problem, name.strip()) for name in names]
        _check(problem, names, self._groups)
        self.devices = [device for group in self._groups for device in group]
        self._equalised = Problem(equalised(problem, self.devices))

    def best(self, sized: SizedProblem, cutoff_s: float) -> Solution | None:
        """A node's other devices join in only where one stage for each name doesn't fit."""
        sized, groups = SizedProblem(self._equalised, sized.context), self._groups
        if len(groups) == 1:
            solution = best_single_stage(sized, groups[0], cutoff_s)
        else:
            solution = search(sized, one_of_each(groups), cutoff_s, balanced=True)
        if solution is None and any(len(group) > 1 for group in groups):
            solution = search(sized, some_of_each(groups), cutoff_s, balanced=True)
        return solution

    def near(self, sized: SizedProblem, cutoff_s: float, known: Solution) -> Solution | None:
        return self.best(sized, cutoff_s)

    def is_exact(self, problem: Problem) -> bool:
        return True


def equalised(problem: Problem, devices: list[int]) -> PlanInputs:
    """The inputs with nearly equal devices made equal, and no limit on any link's bandwidth.

    A split's cuts are chosen on these. Otherwise a device that measured 1% faster would take
    every layer that it can hold.
    """

    def cost_s(index: int) -> float:
        return float(problem.options[index][0].cost_s[-1])

    same: dict[tuple[str, str], Device] = {}
    fastest = None  # The fastest in the current run of nearly equal devices.
    for index in sorted(devices, key=cost_s):
        if fastest is None or cost_s(index) > _NEARLY_EQUAL * cost_s(fastest):
            fastest = index
        machine, device = problem.devices[index]
        same[machine.id, device.name] = replace(device, speeds=problem.devices[fastest][1].speeds)
    machines = [
        replace(machine, devices=tuple(same.get((machine.id, d.name), d) for d in machine.devices))
        for machine in problem.machines
    ]
    links = {pair: Link(link.latency_ms, np.inf) for pair, link in problem.inputs.links.items()}
    return replace(problem.inputs, machines=machines, links=links)


def _devices_named(problem: Problem, text: str) -> list[int]:
    for name, device in ((text, None), text.rpartition(":")[::2]):
        machines = [machine for machine in problem.machines if machine.name == name] or [
            machine for machine in problem.machines if machine.name.casefold() == name.casefold()
        ]
        if len(machines) > 1:
            raise InvalidRequestError(
                f"Several nodes are called {name!r}. Restart one with another --name."
            )
        if machines:
            return _devices_of(problem, machines[0], device)
    names = [machine.name for machine in problem.machines]
    close = get_close_matches(text.partition(":")[0], names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InvalidRequestError(
        f"--split names {text!r}, which is not in the cluster.{hint} "
        f"The nodes are: {', '.join(names)}."
    )


def _devices_of(problem: Problem, machine: Machine, name: str | None) -> list[int]:
    found = [
        index
        for index, (owner, device) in enumerate(problem.devices)
        if owner is machine and (name is None or device.name.casefold() == name.casefold())
    ]
    if not found:
        wanted = "" if name is None else f" {name!r}"
        offered = ", ".join(sorted(device.name for device in machine.devices)) or "none"
        raise InvalidRequestError(f"{machine.name} has no device{wanted}. It offers: {offered}.")
    return found


def _check(problem: Problem, names: Sequence[str], groups: list[list[int]]) -> None:
    seen: set[int] = set()
    for name, group in zip(names, groups, strict=True):
        if seen.intersection(group):
            raise InvalidRequestError(
                f"--split names {name!r} twice, and a device holds one stage. "
                "To use two devices of one node, name each as NODE:DEVICE."
            )
        seen.update(group)
    shape = problem.inputs.shape
    if len(groups) > 1 and problem.blocks == 1:
        raise InvalidRequestError(
            f"This {shape.architecture} model can't be split. Name one node, or leave out --split."
        )
    if len(groups) > problem.blocks:
        raise InvalidRequestError(
            f"--split names {len(groups)} stages, but this model's {len(shape.layers)} layers can "
            f"be cut into at most {problem.blocks}. Name fewer nodes."
        )
    ring = [problem.devices[group[0]][0] for group in groups]
    for sender, receiver in zip(ring, ring[1:] + ring[:1], strict=True):
        if sender is not receiver and not working_link(
            problem.inputs.links, sender.id, receiver.id
        ):
            raise InvalidRequestError(
                f"--split needs a link from {sender.name} to {receiver.name}, and none works. "
                "Change the order, or run `potluck doctor` on both."
            )
