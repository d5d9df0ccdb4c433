"""Arranges a cluster's devices into data-parallel replicas, each a pipeline of one or more ranks.

It does no I/O and needs no torch. It maximises the optimiser steps that all replicas take in a
second, with a discount for averaging:

    steps_per_s = (sum over replicas of 1 / step_s) * worth * round_s / (round_s + exchange_s)

`--mode auto` compares the quickest single pipeline with as many small replicas as fit.
`--mode pipeline` makes one replica, and `--mode average` one for each device that holds the model.

    memory.py    the devices that can train, and the memory that a rank takes
    replicas.py  a pipeline's cuts and step time, and which devices form which pipeline
    advice.py    why a model doesn't fit, and what would
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from potluck.core.hardware import RAM, Device
from potluck.core.training import Mode, TrainingPlan, Workload
from potluck.core.units import format_size
from potluck.train.planner import memory, replicas
from potluck.train.planner.advice import does_not_fit
from potluck.train.planner.memory import Footprint, RankLoad, TrainingCluster, TrainingDevice
from potluck.train.planner.replicas import Pipeline, PipelineBuilder, single_rank_replicas

_ROUND_STEPS = 50  # A typical round has so many steps between averages.
_AVERAGED_WORTH = 0.9  # With averaging, a token teaches a little less than in a single replica.


@dataclass(frozen=True)
class _Choice:
    """One arrangement of the cluster, and its predicted rate."""

    replicas: list[Pipeline]
    averaging: bool
    steps_per_s: float


def plan_training(
    config: dict[str, Any], workload: Workload, mode: Mode, cluster: TrainingCluster
) -> TrainingPlan:
    """The quickest arrangement that the mode allows, with its reasons. Raises DoesNotFitError."""

    def fits(workload: Workload, mode: Mode, cluster: TrainingCluster) -> bool:
        return _Planner(config, workload, cluster).fits(mode)

    planner = _Planner(config, workload, cluster)
    if not (choices := planner.choices(mode)):
        raise does_not_fit(fits, workload, mode, cluster, head_fits=planner.head_fits())
    best, *others = sorted(choices, key=lambda choice: -choice.steps_per_s)
    return planner.plan(best, mode, [planner.why(best, others, mode)])


def plan_more(
    config: dict[str, Any], workload: Workload, mode: Mode, cluster: TrainingCluster
) -> TrainingPlan:
    """Further replicas for a running job, perhaps none, from machines that it doesn't use."""
    planner = _Planner(config, workload, cluster)
    form = single_rank_replicas if mode == "average" else replicas.most_replicas
    pipelines = [] if mode == "pipeline" else form(planner.averaged, planner.workers)
    return planner.plan(planner.rate(pipelines, averaging=True), mode, [])


class _Planner:
    """Lists, rates and explains the arrangements of one cluster for one model.

    Averaging takes memory, so it has one builder that leaves room for it and one that doesn't.
    """

    def __init__(self, config: dict[str, Any], workload: Workload, cluster: TrainingCluster):
        self._model = Footprint(config, workload)
        self._machines = cluster.machines
        self._unaveraged = PipelineBuilder(self._model, cluster.links, averaging=False)
        self.averaged = PipelineBuilder(self._model, cluster.links, averaging=True)
        self.workers = memory.training_devices(cluster, self._ram_for)

    def fits(self, mode: Mode) -> bool:
        if mode == "average":
            return bool(single_rank_replicas(self.averaged, self.workers))
        return replicas.quickest_pipeline(self._unaveraged, self.workers) is not None

    def head_fits(self) -> bool:
        """Whether any device can be a last rank, which holds the embedding and the LM head."""
        least = RankLoad(1, 1, 1, last=True, recompute=True, averaging=False)
        return any(one.holds(self._model.memory(one.device, least)) for one in self.workers)

    def choices(self, mode: Mode) -> list[_Choice]:
        if mode == "average":
            pipelines = single_rank_replicas(self.averaged, self.workers)
            return [self.rate(pipelines, averaging=True)] if pipelines else []
        form = replicas.widest_pipeline if mode == "pipeline" else replicas.quickest_pipeline
        if (one := form(self._unaveraged, self.workers)) is None:
            return []
        if mode == "pipeline":
            return [self.rate([one], averaging=False)]
        # Where it costs nothing, a lone replica keeps room to average with machines that join.
        ready = self.averaged.best(one.workers)
        if ready and ready.step_s <= one.step_s:
            choices = [self.rate([ready], averaging=True)]
        else:
            choices = [self.rate([one], averaging=False)]
        if len(pipelines := replicas.most_replicas(self.averaged, self.workers)) > 1:
            choices.append(self.rate(pipelines, averaging=True))
        return choices

    def rate(self, pipelines: list[Pipeline], *, averaging: bool) -> _Choice:
        pipelines = sorted(pipelines, key=lambda pipeline: pipeline.step_s)
        steps_per_s = sum(1 / pipeline.step_s for pipeline in pipelines)
        if len(pipelines) > 1:
            first, *others = (pipeline.workers[0] for pipeline in pipelines)
            links = [self.averaged.link(first, other) for other in others]
            # Each replica sends and receives one byte for each trained value.
            size = 2 * self._model.trained_params(self._model.layers, last=True)
            exchange_s = max((size / link.bytes_per_s for link in links if link), default=0.0)
            round_s = _ROUND_STEPS * pipelines[len(pipelines) // 2].step_s
            steps_per_s *= _AVERAGED_WORTH * round_s / (round_s + exchange_s)
        return _Choice(pipelines, averaging, steps_per_s)

    def plan(self, choice: _Choice, mode: Mode, reasons: list[str]) -> TrainingPlan:
        return TrainingPlan(
            replicas=tuple(pipeline.replica for pipeline in choice.replicas),
            reasons=(*reasons, *_recomputing(choice), *self._left_out(choice, mode)),
            averaging=choice.averaging,
        )

    def why(self, best: _Choice, others: list[_Choice], mode: Mode) -> str:
        what = _describe(best)
        if mode != "auto":
            return f"{what[0].upper()}{what[1:]}, as `--mode {mode}` asks."
        if others:
            gain = best.steps_per_s / others[0].steps_per_s
            runner_up = _describe(others[0])
            return f"Chose {what}: predicted to be {gain:.1f} times as quick as {runner_up}."
        if len(self.workers) == 1:
            return f"Chose {what}: there is no other device."
        if not single_rank_replicas(self._unaveraged, self.workers):
            size = self._whole_model_size(averaging=False)
            return (
                f"Chose {what}: no device has the {size} that training needs, and there isn't "
                "room for two copies."
            )
        return f"Chose {what}: it is the quickest, and the others can't average with it."

    def _left_out(self, choice: _Choice, mode: Mode) -> Iterator[str]:
        used = {worker for pipeline in choice.replicas for worker in pipeline.workers}
        for machine in self._machines:
            for device in machine.devices:
                if not memory.torch_can_use(device):
                    yield f"{machine.name}'s {device.name} is left out: torch can't use it."
        for worker in self.workers:
            if worker not in used:
                yield f"{worker.name} is left out: {self._obstacle(worker, choice, mode)}."

    def _obstacle(self, worker: TrainingDevice, choice: _Choice, mode: Mode) -> str:
        builder = self.averaged if choice.averaging else self._unaveraged
        members = [other for pipeline in choice.replicas for other in pipeline.workers]
        free = format_size(worker.free_bytes)
        if worker.memory_only and any(other.machine is worker.machine for other in members):
            return "it is much slower than that machine's GPU"
        if mode == "pipeline" and not members:
            return "a running pipeline takes no more machines"
        if mode == "average" or not members:
            whole = self._whole_model_size(averaging=True, device=worker.device)
            return f"it has {free} free, and training the whole model takes {whole}"
        if not builder.could_hold(worker):
            return f"its {free} is too little to train one layer"
        if not any(builder.link(worker, other) for other in members):
            return "it has no working link to the others"
        if all(len(pipeline.workers) == self._model.layers for pipeline in choice.replicas):
            return "every rank already has just one layer"
        return "it or its link is so slow that the others would wait for it"

    def _whole_model_size(self, *, averaging: bool, device: Device | None = None) -> str:
        device = device or max(self.workers, key=lambda worker: worker.free_bytes).device
        load = RankLoad(self._model.layers, 1, 1, last=True, recompute=True, averaging=averaging)
        needs = self._model.memory(device, load)
        own = format_size(needs[device.pool])
        return own if device.pool == RAM else f"{own} and {format_size(needs[RAM])} of RAM"

    def _ram_for(self, gpu: Device, own_bytes: int) -> int:
        """The most RAM that a rank could need on a GPU with so many bytes of its own."""
        needs = (
            self._model.memory(gpu, RankLoad(layers, 1, 1, last, True, True))
            for layers in range(1, self._model.layers + 1)
            for last in (False, True)
        )
        return max((need[RAM] for need in needs if need[gpu.pool] <= own_bytes), default=0)


def _describe(choice: _Choice) -> str:
    sizes = [len(pipeline.workers) for pipeline in choice.replicas]
    if sizes == [1]:
        return f"training on {choice.replicas[0].workers[0].name} alone"
    if len(sizes) == 1:
        return f"one pipeline of {sizes[0]} devices"
    if max(sizes) == 1:
        return f"averaging between {len(sizes)} devices that each hold the model"
    return f"averaging between {len(sizes)} replicas, each a pipeline of up to {max(sizes)} devices"


def _recomputing(choice: _Choice) -> Iterator[str]:
    names = [
        worker.name
        for pipeline in choice.replicas
        for worker, rank in zip(pipeline.workers, pipeline.replica.ranks, strict=True)
        if rank.recompute
    ]
    if names:
        yield f"To save memory, activations are computed twice on {', '.join(names)}."
