"""A model's config, a workload, devices and links in; groups of seats and their reasons out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from potluck.core.hardware import RAM, Device, Links, Machine
from potluck.core.training import Mode, TrainingPlan, Workload
from potluck.core.units import format_size
from potluck.train.planner.advice import refusal
from potluck.train.planner.memory import (
    Footprint,
    Load,
    TrainingDevice,
    torch_can_use,
    training_devices,
)
from potluck.train.planner.replicas import Builder, Pipeline, alone, many, quickest, widest

_ROUND_STEPS = 50  # A typical round. Each group sends and gets a byte for each trained value.
_AVERAGED_WORTH = 0.9  # A token teaches a little less than when every step is shared.


@dataclass(frozen=True)
class _Choice:
    groups: list[Pipeline]
    averaging: bool
    steps_per_s: float


def plan_training(
    config: dict[str, Any],
    workload: Workload,
    mode: Mode,
    machines: Sequence[Machine],
    threads: Mapping[str, int],
    links: Links,
) -> TrainingPlan:
    """Raises DoesNotFitError."""

    def fits(workload: Workload, mode: Mode, machines: Sequence[Machine], links: Links) -> bool:
        return _Planner(config, workload, machines, threads, links).fits(mode)

    planner = _Planner(config, workload, machines, threads, links)
    choices = planner.choices(mode)
    if not choices:
        raise refusal(fits, workload, mode, machines, links, head_fits=planner.head_fits())
    best, *others = sorted(choices, key=lambda choice: -choice.steps_per_s)
    return planner.plan(best, mode, [planner.why(best, others, mode)])


def plan_more(
    config: dict[str, Any],
    workload: Workload,
    mode: Mode,
    machines: Sequence[Machine],
    threads: Mapping[str, int],
    links: Links,
) -> TrainingPlan:
    """Further groups, perhaps none, from machines that a plan with `averaging` doesn't use."""
    planner = _Planner(config, workload, machines, threads, links)
    form = alone if mode == "average" else many
    groups = [] if mode == "pipeline" else form(planner.averaged, planner.places)
    return planner.plan(planner.rate(groups, averaging=True), mode, [])


class _Planner:
    def __init__(
        self,
        config: dict[str, Any],
        workload: Workload,
        machines: Sequence[Machine],
        threads: Mapping[str, int],
        links: Links,
    ) -> None:
        self._model = Footprint(config, workload)
        self._machines = machines
        self._lone = Builder(self._model, links, averaging=False)
        self.averaged = Builder(self._model, links, averaging=True)
        self.places = training_devices(machines, threads, self._ram_for)

    def fits(self, mode: Mode) -> bool:
        if mode == "average":
            return bool(alone(self.averaged, self.places))
        return quickest(self._lone, self.places) is not None

    def head_fits(self) -> bool:
        least = Load(1, 1, 1, last=True, recompute=True, averaging=False)
        return any(place.holds(self._model.memory(place.device, least)) for place in self.places)

    def choices(self, mode: Mode) -> list[_Choice]:
        if mode == "average":
            groups = alone(self.averaged, self.places)
            return [self.rate(groups, averaging=True)] if groups else []
        form = widest if mode == "pipeline" else quickest
        if (one := form(self._lone, self.places)) is None:
            return []
        if mode == "pipeline":
            return [self.rate([one], averaging=False)]
        # Where it costs nothing, a lone group keeps room to average with machines that join.
        ready = self.averaged.best(one.places)
        if ready and ready.step_s <= one.step_s:
            choices = [self.rate([ready], averaging=True)]
        else:
            choices = [self.rate([one], averaging=False)]
        if len(groups := many(self.averaged, self.places)) > 1:
            choices.append(self.rate(groups, averaging=True))
        return choices

    def rate(self, groups: list[Pipeline], *, averaging: bool) -> _Choice:
        groups = sorted(groups, key=lambda group: group.step_s)
        steps_per_s = sum(1 / group.step_s for group in groups)
        if len(groups) > 1:
            links = [self.averaged.link(groups[0].places[0], g.places[0]) for g in groups[1:]]
            size = 2 * self._model.trained_params(self._model.layers, last=True)
            exchange_s = max((size / link.bytes_per_s for link in links if link), default=0.0)
            round_s = _ROUND_STEPS * groups[len(groups) // 2].step_s
            steps_per_s *= _AVERAGED_WORTH * round_s / (round_s + exchange_s)
        return _Choice(groups, averaging, steps_per_s)

    def plan(self, choice: _Choice, mode: Mode, reasons: list[str]) -> TrainingPlan:
        return TrainingPlan(
            replicas=tuple(pipeline.group for pipeline in choice.groups),
            reasons=(*reasons, *_recomputing(choice), *self._left_out(choice, mode)),
            averaging=choice.averaging,
        )

    def why(self, best: _Choice, others: list[_Choice], mode: Mode) -> str:
        what = _describe(best)
        if mode != "auto":
            return f"{what[0].upper()}{what[1:]}, as `--mode {mode}` asks."
        if others:
            gain = best.steps_per_s / others[0].steps_per_s
            rival = _describe(others[0])
            return f"Chose {what}: predicted to be {gain:.1f} times as quick as {rival}."
        if len(self.places) == 1:
            return f"Chose {what}: there is no other device."
        if not alone(self._lone, self.places):
            return (
                f"Chose {what}: no device has the {self._whole(averaging=False)} that training "
                "needs, and there isn't room for two copies."
            )
        return f"Chose {what}: it is the quickest, and the others can't average with it."

    def _left_out(self, choice: _Choice, mode: Mode) -> Iterator[str]:
        used = {place for group in choice.groups for place in group.places}
        for machine in self._machines:
            for device in machine.devices:
                if not torch_can_use(device):
                    yield f"{machine.name}'s {device.name} is left out: torch can't use it."
        for place in self.places:
            if place not in used:
                yield f"{place.name} is left out: {self._obstacle(place, choice, mode)}."

    def _obstacle(self, place: TrainingDevice, choice: _Choice, mode: Mode) -> str:
        builder = self.averaged if choice.averaging else self._lone
        members = [other for group in choice.groups for other in group.places]
        free = format_size(place.free_bytes)
        if place.memory_only and any(other.machine is place.machine for other in members):
            return "it is much slower than that machine's GPU"
        if mode == "pipeline" and not members:
            return "a running pipeline takes no more machines"
        if mode == "average" or not members:
            whole = self._whole(averaging=True, device=place.device)
            return f"it has {free} free, and training the whole model takes {whole}"
        if not builder.could_hold(place):
            return f"its {free} is too little to train one layer"
        if not any(builder.link(place, other) for other in members):
            return "it has no working link to the others"
        if all(len(group.places) == self._model.layers for group in choice.groups):
            return "every seat already has just one layer"
        return "it or its link is so slow that the others would wait for it"

    def _whole(self, *, averaging: bool, device: Device | None = None) -> str:
        device = device or max(self.places, key=lambda place: place.free_bytes).device
        memory = self._model.memory(device, Load(self._model.layers, 1, 1, True, True, averaging))
        own = format_size(memory[device.pool])
        return own if device.pool == RAM else f"{own} and {format_size(memory[RAM])} of RAM"

    def _ram_for(self, card: Device, own_bytes: int) -> int:
        needs = (
            self._model.memory(card, Load(layers, 1, 1, last, True, True))
            for layers in range(1, self._model.layers + 1)
            for last in (False, True)
        )
        return max((need[RAM] for need in needs if need[card.pool] <= own_bytes), default=0)


def _describe(choice: _Choice) -> str:
    sizes = [len(group.places) for group in choice.groups]
    if sizes == [1]:
        return f"training on {choice.groups[0].places[0].name} alone"
    if len(sizes) == 1:
        return f"one pipeline of {sizes[0]} devices"
    if max(sizes) == 1:
        return f"averaging between {len(sizes)} devices that each hold the model"
    return f"averaging between {len(sizes)} groups, each a pipeline of up to {max(sizes)} devices"


def _recomputing(choice: _Choice) -> Iterator[str]:
    names = [
        place.name
        for pipeline in choice.groups
        for place, seat in zip(pipeline.places, pipeline.group.ranks, strict=True)
        if seat.recompute
    ]
    if names:
        yield f"To save memory, activations are computed twice on {', '.join(names)}."
