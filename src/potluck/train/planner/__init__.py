"""Arranges a cluster's devices into data-parallel replicas, each a pipeline of one or more ranks.

It does no I/O and needs no torch. It minimises the time to a given loss, by rating each arrangement
in a lone replica's steps a second. A pipeline's steps are exactly those, and so are the steps of
synchronous replicas, which divide each batch. Replicas that average have a discount:

    steps_per_s = (sum over replicas of 1 / step_s) * worth * round_s / (round_s + exchange_s)

`--mode auto` compares the quickest single pipeline, synchronous replicas, and as many averaging
replicas as the job is long enough for. The other modes each ask for one of the three.

    memory.py    the devices that can train, and the memory that a rank takes
    replicas.py  a pipeline's cuts and step time, and which devices form which pipeline
    advice.py    why a model doesn't fit, and what would
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from potluck.core.hardware import RAM, Device
from potluck.core.training import MAX_REPLICAS, Mode, TrainingPlan, Workload
from potluck.core.units import format_size
from potluck.train.planner import memory, replicas
from potluck.train.planner.advice import does_not_fit
from potluck.train.planner.memory import (
    Footprint,
    ModelSizes,
    RankLoad,
    TrainingCluster,
    TrainingDevice,
)
from potluck.train.planner.replicas import Pipeline, PipelineBuilder, single_rank_replicas

_ROUND_STEPS = 50  # A typical round has so many steps between averages.
_AVERAGED_WORTH = 0.75  # What a token teaches with averaging, as measured on small models.
# Some of a job's progress needs steps and not tokens, and more replicas don't shorten that part.
# This is its length, in the model of arXiv 1812.06162.
_SERIAL_STEPS = 200


@dataclass(frozen=True)
class Budget:
    """How long a job is, which decides whether averaging can help it."""

    steps: float = math.inf  # Those that a lone replica would make.
    by_epochs: bool = False  # Replicas divide the data, so each makes fewer steps.
    asks_for_rounds: bool = False  # The user has set their length, and so expects averaging.

    def worth(self, replicas: float) -> float:
        """What a token teaches with so many replicas averaging, if it teaches 1 in a lone one."""
        if self.asks_for_rounds:
            return 1.0
        serial = _SERIAL_STEPS / max(self.steps, 1)
        return _AVERAGED_WORTH * (1 + serial) / (1 + replicas * serial)

    @property
    def harmless_replicas(self) -> int:
        """The most that can average and end within a few percent of a lone replica's loss.

        If they divide the data, the serial steps may take a tenth of each token's worth.
        """
        steps_for_each = _SERIAL_STEPS * (9 if self.by_epochs else 1)
        return 1 + int(min(self.steps / steps_for_each, MAX_REPLICAS))


@dataclass(frozen=True)
class _Choice:
    """One arrangement of the cluster, and its predicted rate."""

    replicas: list[Pipeline]
    averaging: bool
    steps_per_s: float
    sync: bool = False


def plan_training(
    sizes: ModelSizes, workload: Workload, mode: Mode, cluster: TrainingCluster, budget: Budget
) -> TrainingPlan:
    """The quickest arrangement that the mode allows, with its reasons. Raises DoesNotFitError."""

    def fits(workload: Workload, mode: Mode, cluster: TrainingCluster) -> bool:
        return _Planner(sizes, workload, cluster, budget).fits(mode)

    planner = _Planner(sizes, workload, cluster, budget)
    if not (choices := planner.choices(mode)):
        raise does_not_fit(fits, workload, mode, cluster, head_fits=planner.head_fits())
    best, *others = sorted(choices, key=lambda choice: -choice.steps_per_s)
    return planner.plan(best, mode, [planner.why(best, others, mode), *planner.warnings(best)])


def plan_more(
    sizes: ModelSizes, workload: Workload, mode: Mode, cluster: TrainingCluster, budget: Budget
) -> TrainingPlan:
    """Further replicas for a running job, perhaps none, from machines that it doesn't use."""
    planner = _Planner(sizes, workload, cluster, budget)
    form = single_rank_replicas if mode == "average" else replicas.most_replicas
    pipelines = [] if mode == "pipeline" else form(planner.averaged, planner.workers)
    choice = planner.rate(pipelines, averaging=True)
    return planner.plan(choice, mode, list(planner.warnings(choice, running=1)))


class _Planner:
    """Lists, rates and explains the arrangements of one cluster for one model.

    Averaging takes memory, so it has one builder that leaves room for it and one that doesn't.
    """

    def __init__(
        self, sizes: ModelSizes, workload: Workload, cluster: TrainingCluster, budget: Budget
    ):
        self._model, self._budget = Footprint(sizes, workload), budget
        self._machines = cluster.machines
        self._unaveraged = PipelineBuilder(self._model, cluster.links, averaging=False)
        self.averaged = PipelineBuilder(self._model, cluster.links, averaging=True)
        self.workers = memory.training_devices(cluster, self._ram_for)

    def fits(self, mode: Mode) -> bool:
        if mode in ("average", "sync"):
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
        if mode == "sync":
            return self._synchronous(every_device=True)
        form = replicas.widest_pipeline if mode == "pipeline" else replicas.quickest_pipeline
        if (one := form(self._unaveraged, self.workers)) is None:
            return []
        if mode == "pipeline":
            return [self.rate([one], averaging=False)]
        # Where it costs nothing, a lone replica keeps room to average with machines that join.
        ready = self.averaged.best(one.workers)
        most = self._most_replicas(mode)
        if most > 1 and ready and ready.step_s <= one.step_s:
            choices = [self.rate([ready], averaging=True)]
        else:
            choices = [self.rate([one], averaging=False)]
        pipelines = replicas.most_replicas(self.averaged, self.workers) if most > 1 else []
        if len(pipelines) > 1:
            pipelines.sort(key=lambda pipeline: pipeline.step_s)
            choices.append(self.rate(pipelines[:most], averaging=True))
        if not self._budget.asks_for_rounds:
            choices += self._synchronous(every_device=False)
        return choices

    def _most_replicas(self, mode: Mode) -> int:
        forced = mode == "average" or self._budget.asks_for_rounds
        return MAX_REPLICAS if forced else self._budget.harmless_replicas

    def _synchronous(self, *, every_device: bool) -> list[_Choice]:
        """The quickest group of several replicas, or the largest group, if there is any."""
        groups = [
            _Choice(group, averaging=False, steps_per_s=1 / step_s, sync=True)
            for group, step_s in replicas.synchronous_groups(self.averaged, self.workers)
            if every_device or len(group) > 1
        ]
        groups.sort(key=lambda one: (every_device * len(one.replicas), one.steps_per_s))
        return groups[-1:]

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
            worth = self._budget.worth(steps_per_s * pipelines[0].step_s)
            steps_per_s *= worth * round_s / (round_s + exchange_s)
        return _Choice(pipelines, averaging, steps_per_s)

    def plan(self, choice: _Choice, mode: Mode, reasons: list[str]) -> TrainingPlan:
        return TrainingPlan(
            replicas=tuple(pipeline.replica for pipeline in choice.replicas),
            reasons=(*reasons, *_recomputing(choice), *self._left_out(choice, mode)),
            averaging=choice.averaging,
            max_replicas=self._most_replicas(mode),
            sync=choice.sync,
        )

    def warnings(self, choice: _Choice, running: int = 0) -> Iterator[str]:
        budget, count = self._budget, running + len(choice.replicas)
        if choice.averaging and budget.by_epochs and count > budget.harmless_replicas:
            yield (
                "Expect a higher loss than on one machine: replicas that average divide the data, "
                f"and this job has only {math.ceil(budget.steps):,} batches. To avoid that, use "
                "`--mode auto` without `--round-steps` or `--round-time`."
            )
        elif choice.averaging and budget.by_epochs and count > 1:
            yield (
                "Averaging ends sooner than one machine would, at a loss that may be a few percent "
                "higher. `--mode sync` and `--mode pipeline` give one machine's result."
            )

    def why(self, best: _Choice, others: list[_Choice], mode: Mode) -> str:
        what = _describe(best)
        if mode != "auto":
            return f"{what[0].upper()}{what[1:]}, as `--mode {mode}` asks."
        if others:
            gain = best.steps_per_s / others[0].steps_per_s
            runner_up = _describe(others[0])
            return f"Chose {what}: predicted to learn {gain:.1f} times as quickly as {runner_up}."
        if len(self.workers) == 1:
            return f"Chose {what}: the job has no other device."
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
        holds_all = self.averaged.best([worker]) is not None
        if not members or (mode in ("average", "sync") and not holds_all):
            whole = self._whole_model_size(averaging=True, device=worker.device)
            return f"it has {free} free, and training the whole model takes {whole}"
        if not builder.could_hold(worker):
            return f"its {free} is too little to train one layer"
        if not any(builder.link(worker, other) for other in members):
            return "it has no working link to the others"
        if choice.sync and len(members) == self._model.workload.batch_rows:
            return "each replica already has just one row of a batch. Raise `--batch-size`"
        if holds_all and mode == "auto" and len(choice.replicas) >= self._most_replicas(mode):
            return (
                "sharing every step with it would be slower, and in so short a job averaging "
                "with it would end at a higher loss"
            )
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
    if choice.sync:
        return f"dividing each batch between {len(sizes)} devices that each hold the model"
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
