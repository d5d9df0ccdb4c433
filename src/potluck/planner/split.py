"""A ring that the user named. Only the cuts, and the device on a node named alone, are ours."""

from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import Device, Link, Machine
from potluck.planner.orders import one_of_each, some_of_each
from potluck.planner.problem import Job, Layout, Packing, Problem
from potluck.planner.search import search
from potluck.planner.solve import best_whole
from potluck.planner.timing import working_link

_EQUAL = 1.12  # Devices within this factor of each other count as equally fast.


class Split:
    def __init__(self, problem: Problem, names: Sequence[str]) -> None:
        if not names:
            raise InvalidRequestError("--split names no node. Write it like --split A,B,C.")
        self.slots = [_devices_named(problem, name.strip()) for name in names]
        _check(problem, names, self.slots)
        # Cuts are chosen as if nearly equal devices were equal and links had no limit. Otherwise a
        # device that measured 1% faster would take every layer that it can hold.
        self._level = Problem(levelled(problem, [d for slot in self.slots for d in slot]))

    def exact(self, problem: Problem) -> bool:
        return True

    def near(self, packing: Packing, cutoff_s: float, known: Layout) -> Layout | None:
        return self.best(packing, cutoff_s)

    def best(self, packing: Packing, cutoff_s: float) -> Layout | None:
        """A node's other devices join in only where one stage for each name can't do."""
        level = Packing(self._level, packing.context)
        if len(self.slots) == 1:
            layout = best_whole(level, self.slots[0], cutoff_s)
        else:
            layout = search(level, one_of_each(self.slots), cutoff_s, balanced=True)
        if layout is None and any(len(slot) > 1 for slot in self.slots):
            layout = search(level, some_of_each(self.slots), cutoff_s, balanced=True)
        return layout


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


def _check(problem: Problem, names: Sequence[str], slots: list[list[int]]) -> None:
    seen: set[int] = set()
    for name, slot in zip(names, slots, strict=True):
        if seen.intersection(slot):
            raise InvalidRequestError(
                f"--split names {name!r} twice, and a device holds one stage. "
                "To use two devices of one node, name each as NODE:DEVICE."
            )
        seen.update(slot)
    shape = problem.job.shape
    if len(slots) > 1 and problem.pieces == 1:
        raise InvalidRequestError(
            f"This {shape.architecture} model can't be split. Name one node, or leave out --split."
        )
    if len(slots) > problem.pieces:
        raise InvalidRequestError(
            f"--split names {len(slots)} stages, but this model's {len(shape.layers)} layers can "
            f"be cut into at most {problem.pieces}. Name fewer nodes."
        )
    ring = [problem.devices[slot[0]][0] for slot in slots]
    for sender, receiver in zip(ring, ring[1:] + ring[:1], strict=True):
        if sender is not receiver and not working_link(problem.job.links, sender.id, receiver.id):
            raise InvalidRequestError(
                f"--split needs a link from {sender.name} to {receiver.name}, and none works. "
                "Change the order, or run `potluck doctor` on both."
            )


def levelled(problem: Problem, devices: list[int]) -> Job:
    """The job with those of these devices that are nearly equal made equal."""

    def cost_s(index: int) -> float:
        return float(problem.roles[index][0].cost_s[-1])

    same: dict[tuple[str, str], Device] = {}
    leader = None
    for index in sorted(devices, key=cost_s):
        if leader is None or cost_s(index) > _EQUAL * cost_s(leader):
            leader = index
        machine, device = problem.devices[index]
        same[machine.id, device.name] = replace(device, speeds=problem.devices[leader][1].speeds)
    machines = [
        replace(
            machine,
            devices=tuple(same.get((machine.id, d.name), d) for d in machine.devices),
        )
        for machine in problem.machines
    ]
    links = {pair: Link(link.latency_ms, np.inf) for pair, link in problem.job.links.items()}
    return replace(problem.job, machines=machines, links=links)
